package faults_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

func pay(fields string) string { return "idempotency: {" + fields + "} " }

func TestADeployThatChangesTheKeysIsRefused(t *testing.T) {
	t.Parallel()
	client := redistest.Shared(t, "redis").Client(t)
	own := interceptor.WithIdempotencyStore("sql", idempotency.NewMemoryStore(idempotency.MemoryOptions{}))
	const billing = `rate_limit: {name: "plan", limit: {count: 1, resets_at: "'2099-01-01T00:00:00Z'"} `
	for _, tc := range []struct {
		before, after, says string
		prefix              int
	}{
		{before: pay(byID), after: pay(`key: "request.phone"`), says: "key was `request.id` (string), and is now `request.phone`"},
		{before: pay(""), after: pay(byID), says: "Retries of earlier calls would run again"},
		{before: pay(byID), after: pay(byID + `scope: ["user", "request.phone"]`), says: "scope was `user`"},
		{before: pay(byID), after: pay(byID + `store: "sql"`), says: `store was "redis", and is now "sql"`},
		{before: pay(byID), after: pay(byID + `store: "memory"`), says: `store was "redis"`},
		{before: pay(byID + `store: "sql"`), after: pay(`store: "sql"`), says: "key was"},
		{before: pay(`key: "'a b' + user"`), after: pay(`key: "'a  b' + user"`), says: "key was"},
		{before: pay(byID + "key_version: 1"), after: pay("key_version: 1"), says: "key_version above 1"},
		{before: yearly(1, byID), after: yearly(1, byID+"shared: true"), says: "shared was false, and is now true"},
		{before: yearly(1, `key: ["user", "request.id"]`), after: yearly(1, `key: ["request.id", "user"]`), says: "usage and grants would vanish"},
		{before: billing + "}", after: billing + byID + "}", says: "key was none"},
		{before: yearly(1, `key: "client_ip"`), after: yearly(1, `key: "client_ip"`), prefix: 56, says: "IPv6 prefix of 56"},
	} {
		opts := []interceptor.Option{ownNamespace(t), own}
		start(t, client, rig.Methods{"Call": tc.before}, done, opts...)
		if tc.prefix != 0 {
			opts = append(opts, interceptor.WithIPv6Prefix(tc.prefix))
		}
		wantNoStart(t, client, rig.Methods{"Call": tc.after}, opts, "/test.v1.S/Call", "key_version", tc.says)
	}
}

func TestADeployThatKeepsTheKeysIsServed(t *testing.T) {
	t.Parallel()
	client := redistest.Shared(t, "redis").Client(t)
	for _, tc := range []struct{ before, after, second string }{
		{pay(`key: "request.id + 'x'"`), pay(`key: " ( request . id+\"x\" ) // as before\n"`), rig.Replayed},
		{pay(""), pay(`key: "metadata['Idempotency-Key']", scope: "user", store: "redis", ttl: "1h"`), rig.Replayed},
		{pay(byID), pay(`key: "string(request.id)", key_version: 1`), rig.Replayed}, // the version is no part of the key
		{yearly(1, byID), yearly(1, byID+`message: "Upgrade."`), rig.Limited},
		// These have nothing that must last.
		{hourly("a", 1, byID), hourly("a", 1, ""), rig.OK},
		{yearly(1, byID+"shadow: true"), yearly(1, ""), rig.OK},
		{pay(byID + `store: "memory"`), pay(""), rig.OK},
	} {
		namespace := ownNamespace(t)
		start(t, client, rig.Methods{"Call": tc.before}, done, namespace).Call("Call", id(1), "idempotency-key", "1").Is(rig.OK)
		r := start(t, client, rig.Methods{"Call": tc.after}, done, namespace, interceptor.WithIPv6Prefix(48))
		expect.Equal(t, tc.after, r.Call("Call", id(1), "idempotency-key", "1").Outcome, tc.second)
	}
}

func TestANewKeyVersionRollsOutAndBack(t *testing.T) {
	t.Parallel()
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		namespace, req := ownNamespace(t), &rig.Request{Id: "1", Phone: "2"}
		release := func(fields string) rig.Methods { return rig.Methods{"Pay": pay(fields), "Quota": yearly(1, fields)} }
		first := start(t, client, release(byID), done, namespace)
		first.Call("Pay", req).Is(rig.OK)
		first.Call("Quota", req).Is(rig.OK)

		// A server that is refused leaves no entry, not even for its new rule.
		refused := release(`key: "request.phone"`)
		refused["Added"] = pay(`key: "request.n"`)
		wantNoStart(t, client, refused, []interceptor.Option{namespace}, "/Pay", "/Quota")

		next := release(`key: "request.phone", key_version: 1`)
		next["Added"] = pay(byID)
		second := start(t, client, next, done, namespace)
		second.Call("Pay", req).Is(rig.OK)
		second.Call("Quota", req).Is(rig.OK)
		for _, r := range []rig.Replica{first, start(t, client, release(byID), done, namespace), start(t, client, next, done, namespace)} {
			r.Call("Pay", req).Is(rig.Replayed)
			r.Call("Quota", req).Is(rig.Limited)
		}
	})
}

func TestChangedKeysAreRefusedWhereRedisWasDownAtStartUp(t *testing.T) {
	t.Parallel()
	server, req := redistest.Start(t), &rig.Request{Id: "1", Phone: "2"}
	release := func(key string) rig.Methods {
		return rig.Methods{
			"Pay": pay(key), "Quota": yearly(1, key+refusing), "Local": yearly(1, key+"on_store_error: ON_STORE_ERROR_LOCAL"),
			"Elsewhere": pay(key + `store: "sql"`), "Same": pay(byID),
		}
	}
	own := interceptor.WithIdempotencyStore("sql", idempotency.NewMemoryStore(idempotency.MemoryOptions{}))
	start(t, server.Client(t), release(byID), done, own)

	proxy, client := redistest.Through(t, server.Endpoint)
	proxy.Refuse()
	logged := &journal{}
	r := start(t, client, release(`key: "request.phone" `), done, own, logged.option())
	for name, want := range map[string]string{"Pay": rig.Unavailable, "Quota": rig.Unavailable, "Local": rig.OK, "Elsewhere": rig.OK} {
		expect.Equal(t, name+" without Redis", r.Call(name, req).Outcome, want)
	}

	proxy.Restore()
	expect.Await(t, "the unchanged rule", func() bool {
		r.Call("Pay", req).Is(rig.Unavailable)
		return r.Call("Same", req).Outcome == rig.OK
	})
	for _, name := range []string{"Pay", "Quota", "Local", "Elsewhere"} {
		r.Call(name, req).Is(rig.Unavailable)
	}
	if _, err := r.Guard.Peek(t.Context(), rig.FullMethod("Quota"), req); err == nil {
		t.Error("Peek gave the balance of the wrong key")
	}
	expect.Equal(t, "refusals in the log", strings.Count(fmt.Sprint(logged.lines()), "a rule refuses its calls"), 4)
}
