package main_test

import (
	"maps"
	"net/netip"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

var loopback = netip.MustParsePrefix("127.0.0.0/8")

func TestUsageAndReset(t *testing.T) {
	s := openShop(t, "redis")
	expect.NoError(t, s.sendCode("+15550100"))
	s.run("usage", "per-phone", "+15550100").exits(0, `per-phone "+15550100" on /test.v1.Shop/SendCode: has room`, "per 1h: 1 of 2 used, 1 left, all back in ")
	expect.NoError(t, s.sendCode("+15550100"))
	s.run("usage", "PER_PHONE", "+15550100", "-m", "sendcode").exits(0, "LIMITED for ")
	_ = s.sendCode("+15550100")
	s.run("usage", "per-phone", "+15550100").exits(0, "BANNED for ")
	if r := s.run("override", "set", "per-phone", "+15550100", "--count=9").exits(0); !strings.Contains(r.stderr, "the key is banned") {
		t.Errorf("no word of the ban: %q", r.stderr)
	}
	s.run("reset", "per-phone", "+15550100 ").exits(0, `"+15550100 " on …: nothing to reset`)
	s.run("reset", "per-phone", "+15550100").exits(0, ": reset", "lifted a ban", "cleared 2 used per 1h")
	expect.Eventually(t, func() bool { return s.sendCode("+15550100") == nil })

	_, err := s.call("Pay", &request{N: -1}, "x-forwarded-for", "2001:db8:1:2::3")
	expect.NoError(t, err)
	s.run("usage", "budget", "--", "alice", "-1").exits(0, "has room", "per 1d: 1 of 8 used, 7 left, …; the count is the last that a call brought")
	s.run("usage", "budget", "bob", "1").exits(0, "per 1d: 0 used of (request.n + 9)")
	s.run("usage", "budget", "--json", "--", "alice", "-1").exits(0, `"limited": false`, `"used": 1`, `"count": 8`, `"count_seen": true`)
	s.run("usage", "budget", "--json", "bob", "1").exits(0, `"limited": null`, `"count": null`)
	s.run("usage", "per-phone", "+15550199", "--json").exits(0, `"limited": false`, `"retry_after_ns": 0`, `"count": 2`, `"reset_ns": 0`)
	var usages []admin.Usage
	s.run("usage", "per-ip", "2001:db8:1:ffff::1", "--ipv6-prefix=48", "--json").decode(&usages)
	if len(usages) != 1 || len(usages[0].Methods) != 2 || usages[0].Limits[0].Remaining != 999 {
		t.Errorf("usage of a shared rule: %+v", usages)
	}

	s.run("usage", "budget", "alice").exits(2, `need 2: one for each of ["user" "request.n"]`)
	s.run("usage", "local").exits(2, `the store "memory", which only the server can reach`)
	s.run("usage", "per-fone", "1").exits(2, `did you mean "per-phone"?`)
	s.run("usage", "per-phone", "a,\x1b[2J").exits(0, `"a,\x1b[2J"`, "nothing used")
}

func TestOverrides(t *testing.T) {
	for _, deployment := range []string{"redis", "cluster"} {
		s := openShop(t, deployment)
		expect.NoError(t, s.sendCode("+15550100"))
		s.run("override", "list").exits(0, "No overrides.")
		s.run("override", "set", "per-phone", "+15550100", "--count", "0", "--for", "2 Hours", "--note", "fraud \x1b[2J\u009b").
			exits(0, `Set per-phone: 0 per 1h for one key on all methods, ends in 2h (id …) "fraud \x1b`)
		// A call that comes before the override may start a ban.
		expect.Eventually(t, func() bool { return strings.Contains(status.Convert(s.sendCode("+15550100")).Message(), "0 per 1h") })
		expect.NoError(t, s.sendCode("+15550199"))
		s.run("usage", "per-phone", "+15550100").exits(0, "OVERRIDE 0 per 1h")
		s.run("override", "set", "per-phone", "+15550100", "--count", "10,000 per hour").exits(0, "10000 per 1h", "It replaces: 0 per 1h")
		s.run("reset", "per-phone", "+15550100").exits(0, "OVERRIDE 10000 per 1h")
		for range 3 {
			expect.Eventually(t, func() bool { return s.sendCode("+15550100") == nil })
		}

		s.run("override", "set", "per-ip", "--everyone", "--off", "-m", "Pay", "--note", "\u202e").exits(0, "off for everyone on /test.v1.Shop/Pay, until cleared")
		s.run("explain", "pay").exits(0, "OVERRIDE off for everyone")
		var list []admin.Override
		s.run("override", "list", "--json").decode(&list)
		if len(list) != 2 || !list[0].Off || list[0].Note != "\u202e" {
			t.Fatalf("overrides: %+v", list)
		}
		s.run("override", "clear", "per-phone").exits(4, "no override", "--id")
		s.run("override", "clear", "per-phone", "+15550100").exits(0, "Cleared per-phone: 10000 per 1h")

		s.env = s.env[2:] // as while the servers are down
		s.run("override", "list").exits(0, "until cleared (id "+list[0].ID+`) "\u202e"`+"\n")
		s.run("override", "clear", "--id", list[0].ID).exits(0, "Cleared per-ip")
		s.run("override", "clear", "--all").exits(0, "No overrides.")
	}
}

func TestOverrideOfPermits(t *testing.T) {
	s := openShop(t, "redis")
	expect.NoError(t, s.sendCode("1"))
	r := s.run("override", "set", "account", "--everyone", "--permits", "3").exits(0, "Set account: 3 at a time for everyone")
	expect.Equal(t, "a warning", strings.Contains(r.stderr, "declared with one permit"), true)
	s.run("explain", "pay").exits(0, "OVERRIDE 3 at a time")
	s.run("lock", "account", "bob").exits(0, "0 of 3 held")
	s.run("override", "set", "account", "--everyone", "--count", "0").exits(0, "0 at a time", "It replaces: 3 at a time")
	s.run("override", "clear", "account").exits(0, "Cleared account: 0 at a time")
	s.run("lock", "account", "bob").exits(0, "0 of 1 held")
}

func TestOverrideOfAShedRuleSaysWhatToDo(t *testing.T) {
	withShed := maps.Clone(sources)
	withShed["shop.proto"] = strings.Replace(sources["shop.proto"], "lock: {", `shed: {name: "gpu"} lock: {`, 1)
	openShopWith(t, "redis", withShed).run("override", "set", "gpu", "--everyone", "--permits", "4").exits(2, "the shed rule", "min or max")
}

func TestMistakenOverrides(t *testing.T) {
	s := openShop(t, "redis")
	expect.NoError(t, s.sendCode("1"))
	for args, text := range map[string]string{
		"set per-phone --off":                  "--everyone",
		"set per-phone 1 --everyone --off":     "--everyone",
		"set per-phone 1 --off --for 30":       "lacks a unit",
		"set per-phone 1 --off --for 0s":       "not above zero",
		"set per-phone 1 --count 1.5":          "not a count",
		"set per-phone 1 --count 5/min":        "no limit per 1m",
		"set account --everyone --off":         "is a lock: give one number of permits",
		"set account --everyone --permits=-1":  "between 0 and",
		"set account --everyone --count 5/min": "no period",
		"set per-phone 1 --permits 2":          "no lock but the rate limit rule",
		"clear":                                "exactly one of",
		"clear per-phone --all":                "exactly one of",
		"set per-phone 1 --off --method Pay":   `/test.v1.Shop/Pay has no rate limit "per-phone"`,
		"set per-phone 1 --off --method Pay.x": "there is no method",
	} {
		s.run(strings.Fields("override "+args)...).exits(2, text)
	}
	s.run("override", "list").exits(0, "No overrides.")
}

func TestMistypedNamespace(t *testing.T) {
	s := openShop(t, "redis")
	expect.NoError(t, s.sendCode("1"))
	right := s.namespace
	s.env = append(s.env, "PROTOGUARD_NAMESPACE="+right+"x")
	for _, args := range []string{"usage per-phone 1", "reset per-phone 1", "override set per-phone 1 --off", "override list", "override clear --all", "idempotency show pay 1"} {
		if r := s.run(strings.Fields(args)...).exits(4, `did you mean "`+right+`"?`); r.stdout != "" {
			t.Errorf("%s printed %s", args, r.stdout)
		}
	}
	s.run("override", "set", "per-phone", "1", "--off", "--no-namespace-check").exits(0, "Set per-phone")
}

func TestIdempotency(t *testing.T) {
	s := openShop(t, "redis")
	record := func(verb, id string, args ...string) result {
		t.Helper()
		return s.run(append([]string{"idempotency", verb, "Pay", id, "--scope", "alice"}, args...)...)
	}
	retry := func(id string) (*response, error) { return s.call("Pay", &request{Id: id, Phone: "crash"}) }
	for _, id := range []string{"paid", "failed", "never"} {
		_, _ = retry(id)
	}
	record("show", "paid").exits(0, `/test.v1.Shop/Pay "paid": abandoned, attempt 1`)
	s.run("idempotency", "show", "Pay", "paid").exits(4, "no record", "--scope")
	record("resolve", "paid").exits(2, "--response")
	record("resolve", "paid", "--response", `{"txet": "x"}`).exits(2, "not test.v1.Response", "txet")
	record("resolve", "paid", "--status", "OK").exits(2, "use --response")
	record("resolve", "paid", "--response", "@"+write(t, []byte("\ufeff"+`{"text": "done", "used": 3}`))).exits(0, "completed", `response {"text":"done","used":"3"}`)
	if out, err := retry("paid"); err != nil || out.GetText() != "done" {
		t.Errorf("a retry got %v, %v", out, err)
	}
	record("resolve", "paid", "--status", "5").exits(1, "it is completed")

	record("resolve", "failed", "--status", "not-found", "--message", "No account.").exits(0, `status NOT_FOUND "No account."`)
	if _, err := retry("failed"); status.Code(err) != codes.NotFound {
		t.Errorf("a retry got %v", err)
	}

	record("delete", "never").exits(0, "deleted the abandoned record")
	_, err := s.call("Pay", &request{Id: "never"})
	expect.NoError(t, err)
	record("inspect", "never").exits(0, `response {"text":"ran `, `trailer receipt: ["r1"]`)
	var view struct{ Response struct{ Text string } }
	if record("show", "never", "--json").decode(&view); view.Response.Text != "ran \x1b[2J\u009b" {
		t.Errorf("the response in JSON: %q", view.Response.Text)
	}
	record("delete", "never").exits(1, "--force")
	record("delete", "never", "--force").exits(0, "deleted the completed record")
	record("delete", "never").exits(4, "no record")
}

func TestUnreadableRecordNeedsForce(t *testing.T) {
	s := openShop(t, "redis")
	_, err := s.call("Pay", &request{Id: "1"})
	expect.NoError(t, err)
	rdb := redistest.Shared(t, "redis").Client(t)
	expect.NoError(t, rdb.Set(t.Context(), rdb.Keys(t.Context(), s.namespace+":i1:*").Val()[0], "2 a later format", time.Hour).Err())
	s.run("idempotency", "delete", "Pay", "1", "--scope=alice").exits(1, "is unreadable", "--force")
	s.run("idempotency", "delete", "Pay", "1", "--scope=alice", "--force").exits(0, "deleted the unreadable record")
}

func TestWhatWouldMislead(t *testing.T) {
	s := openShop(t, "redis")
	for range 3 {
		_ = s.sendCode("1")
	}
	redeployed := func(old, replacement string) string {
		changed := maps.Clone(sources)
		changed["shop.proto"] = strings.Replace(changed["shop.proto"], old, replacement, 1)
		return "--image=" + write(t, marshal(t, proto.Marshal, prototest.DescriptorSet(t, changed)))
	}
	s.run("usage", "per-phone", "1", redeployed(`per: "1h"`, `per: "9d"`)).exits(0, "BANNED for …, LIMITED for ")
	r := s.run("override", "set", "per-phone", "2", "--count=0", redeployed(`ban: "1d"`, "shadow: true")).exits(0)
	if !strings.Contains(r.stderr, "declared as a shadow") {
		t.Errorf("no word that it blocks nobody: %q", r.stderr)
	}
}

func TestLock(t *testing.T) {
	s := openShop(t, "redis")
	done := make(chan error)
	for _, id := range []string{"1", "2"} {
		go func() {
			_, err := s.call("Pay", &request{Id: id, Phone: "slow", List: []string{"bob"}})
			done <- err
		}()
	}
	expect.Eventually(t, func() bool { return strings.Contains(s.run("lock", "account", "bob").stdout, "1 waiting") })
	s.run("lock", "Account", "bob").exits(0, `account "bob": 1 of 1 held, 1 waiting`, "held by … token ", "1. … waiting for ")
	s.run("lock", "account", "carol", "--json").exits(0, `"holders": []`)
	s.run("idempotency", "delete", "pay", "1", "--scope=alice", "--force").exits(1, "still running")
	s.release()
	expect.NoError(t, <-done)
	expect.NoError(t, <-done)
}

func TestRedisIsDown(t *testing.T) {
	s := openShop(t, "redis")
	server := redistest.Start(t)
	server.Freeze(t)
	s.env = append(s.env, "PROTOGUARD_REDIS=redis://:secret@"+server.Addr, "PROTOGUARD_TIMEOUT=100ms")
	image := "--image=" + write(t, image(t))
	if r := s.run("usage", "per-phone", "1", image).exits(3, "no reply from Redis"); strings.Contains(r.stderr, "secret") {
		t.Errorf("the password is shown: %s", r.stderr)
	}
	if r := s.run("explain", image).exits(3, "overrides are not shown"); !strings.Contains(r.stdout, "per-phone") {
		t.Errorf("explain printed %q", r.stdout)
	}
	s.run("usage", "per-phone", "1", "--redis=").exits(2, "--redis")
	s.run("usage", "per-phone", "1", image, "--redis=memcache://").exits(2, "invalid Redis URL")
}
