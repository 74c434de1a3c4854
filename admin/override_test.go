package admin_test

import (
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func sharedRedis(t *testing.T) redis.UniversalClient {
	t.Helper()
	return redistest.Shared(t, "redis").Client(t)
}

func TestOverridesReachEveryReplica(t *testing.T) {
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		s := newSite(t, client, perPhone)
		first, second := s.replica(), s.replica()
		expect.Equal(t, "as declared", first.admits("A", "+15550100"), 2)

		s.set(phone("+15550100"), count(5))
		first.awaitLog("override applied", 1)
		second.awaitLog("override applied", 1)
		expect.Equal(t, "what was used stays used", first.admits("A", "+15550100")+second.admits("A", "+15550100"), 3)
		expect.Equal(t, "another key", second.admits("A", "+15550199"), 2)
		expect.Equal(t, "a new replica, from its first call", s.replica().admits("B", "+15550100"), 5)

		s.set(phone("blocked"), count(0))
		expect.Equal(t, "a restart opens no gap", s.replica().admits("A", "blocked"), 0)

		first.awaitLog("override applied", 2)
		expect.NoError(t, errorOf(s.ClearOverride(t.Context(), phone("blocked"))))
		expect.Eventually(t, func() bool { return first.admits("A", "blocked") > 0 })
		expect.NoError(t, errorOf(s.ClearAllOverrides(t.Context())))
		second.awaitLog(`effect="5 per 1h"`, 2)
		expect.Equal(t, "one line to apply and one to drop", second.logged(`effect="5 per 1h"`), 2)
		expect.Equal(t, "the value in the log", second.logged("5550100"), 0)
		expect.NoError(t, errorOf(s.Reset(t.Context(), phone("+15550100"))))
		expect.Eventually(t, func() bool { return second.admits("B", "+15550100") == 2 })
		expect.NoError(t, s.CheckNamespace(t.Context()))
	})
}

func TestPrecedence(t *testing.T) {
	s := newSite(t, sharedRedis(t), perPhone)
	r := s.replica()
	s.Admin = r.Admin() // whose changes hold at once
	s.set(on("A", phone("1")), count(6))
	s.set(phone("1"), count(5))
	s.set(phone("2"), count(7))
	s.set(on("A", phone()), count(4))
	s.set(phone(), count(3))
	expect.Equal(t, "key and method", r.admits("A", "1"), 6)
	expect.Equal(t, "key", r.admits("B", "1"), 5)
	expect.Equal(t, "key before method", r.admits("A", "2"), 7)
	expect.Equal(t, "method", r.admits("A", "3"), 4)
	expect.Equal(t, "everyone", r.admits("B", "3"), 3)

	methods, err := s.Explain(t.Context(), "a")
	expect.NoError(t, err)
	var shown int64
	for _, o := range methods[0].Rules[0].Overrides {
		shown += 1 << o.Counts[0].Count
	}
	expect.Equal(t, "counts that govern somebody on A", shown, 1<<6|1<<7|1<<4)

	_, replaced, err := s.SetOverride(t.Context(), phone(), admin.Change{Off: true})
	expect.NoError(t, err)
	expect.Equal(t, "replaced", replaced.Counts, []admin.Count{{Count: 3, Per: time.Hour}})
	expect.Equal(t, "off", r.admits("B", "3"), 10)
	expect.Equal(t, "a key's own still holds", r.admits("B", "1"), 0)
}

func TestZeroBlocksWhateverTheLimits(t *testing.T) {
	s := newSite(t, sharedRedis(t), "").with(prototest.File(t, messages+`service S {
		rpc A(Request) returns (Response) { option (protoguard.v1.method) = {`+perPhone+`}; }
		rpc B(Request) returns (Response) { option (protoguard.v1.method).rate_limit = {name: "per-phone" key: "request.phone"
			algorithm: ALGORITHM_TOKEN_BUCKET limit: {count: 1, per: "1m", allow: {values: "1"}} limit: {count: 9, per: "1d", burst: 5}}; } }`))
	s.set(phone("1"), count(0))
	r := s.replica()
	expect.Equal(t, "admitted", r.admits("A", "1")+r.admits("B", "1"), 0)
	expect.Equal(t, "another key", r.admits("A", "2"), 2)
}

func TestShadowCountsAndOffDoesNot(t *testing.T) {
	s := newSite(t, sharedRedis(t), perPhone)
	s.set(phone("shadow"), admin.Change{Shadow: true})
	s.set(phone("off"), admin.Change{Off: true})
	r := s.replica()
	for key, used := range map[string]int64{"shadow": 2, "off": 0} {
		expect.Equal(t, key, r.admits("A", key), 10)
		usage, err := s.Usage(t.Context(), on("A", phone(key)))
		expect.NoError(t, err)
		expect.Equal(t, key+" used", usage[0].Limits[0].Used, used)
		expect.Equal(t, key+" is enforced", usage[0].Enforced, false)
	}
}

func TestOverrideRescuesAFailingExpression(t *testing.T) {
	const tiers = `limit: {count_from: "int(vars.broken)", per: "1h"}`
	for _, tc := range []struct {
		rule   string
		change admin.Change
		want   int
	}{
		{tiers, count(3), 3},
		{tiers, admin.Change{Shadow: true}, 10},
		{`when: "vars.broken == ''"` + tiers, admin.Change{Off: true}, 10},
		{`when: "vars.broken == ''"` + tiers, count(3), 0},
		{`limit: {count: 1, per: "1h", allow: {values: "1"}}`, count(0), 10}, // allowlists stay
	} {
		s := newSite(t, sharedRedis(t), `rate_limit: {name: "per-phone" key: "request.phone" `+tc.rule+`}`)
		s.set(phone(), tc.change)
		s.set(phone("another"), count(1))
		expect.Equal(t, tc.rule, s.replica().admits("A", "1"), tc.want)
	}
}

func TestOverridesHoldThroughAnOutageAndStillEnd(t *testing.T) {
	server := redistest.Start(t)
	proxy := redistest.NewProxy(t, server.Addr)
	s := newSite(t, server.Client(t), `store: "memory"`+perPhone) // so that no call waits out the silence
	r := s.replica(interceptor.WithRedis(proxy.Client(t)))
	s.set(phone(), count(4))
	r.awaitLog("override applied", 1)
	s.set(phone("timed"), admin.Change{Off: true, For: 2 * time.Second})
	r.awaitLog("override applied", 2)

	proxy.Silence() // the poll now hangs for longer than this test waits
	expect.Equal(t, "timed", r.admits("A", "timed"), 10)
	r.awaitLog("cause=ended", 1)
	expect.Equal(t, "ended", r.admits("A", "timed"), 4)
	proxy.Refuse()
	proxy.Cut()
	r.awaitLog("Redis is unavailable", 1)
	expect.Equal(t, "held", r.admits("A", "other"), 4)

	list, err := s.Overrides(t.Context())
	expect.NoError(t, err)
	expect.Equal(t, "overrides listed", len(list), 1)
	expect.NoError(t, errorOf(s.ClearOverrideByID(t.Context(), " "+strings.ToUpper(list[0].ID))))
	proxy.Restore()
	r.awaitLog("cause=cleared", 1)
	expect.Equal(t, "lines", r.logged("override "), 4)
}

func TestOverridesCostACallNoRoundTrip(t *testing.T) {
	proxy := redistest.NewProxy(t, redistest.Start(t).Addr)
	s := newSite(t, proxy.Client(t), `store: "memory"`+perPhone)
	s.set(phone("1"), count(7))
	r, before, began := s.replica(), proxy.Scripts(), time.Now()
	for range 100 {
		r.admits("A", "1")
	}
	if scripts, polls := proxy.Scripts()-before, 3+int(time.Since(began)/(250*time.Millisecond)); scripts > polls {
		t.Errorf("%d scripts in the time of %d polls", scripts, polls)
	}
}

func TestAnIdleGuardLeavesASignThatExpires(t *testing.T) {
	s := newSite(t, sharedRedis(t), `lock: {name: "l"}`)
	fails(t, s.CheckNamespace(t.Context()), admin.ErrNotFound, s.namespace)
	s.replica()
	expect.Await(t, "the sign", func() bool { return s.CheckNamespace(t.Context()) == nil })
	if ttl := s.client.TTL(t.Context(), s.namespace+":o1:seen:{"+s.namespace+":o1:overrides}").Val(); ttl <= 0 {
		t.Errorf("the sign's TTL is %v", ttl)
	}
}

func TestOverridesAreValidated(t *testing.T) {
	s := newSite(t, sharedRedis(t), perPhone+`lock: {name: "account"} idempotency: {}
		rate_limit: {name: "two" key: "client_ip" limit: {count: 1, per: "1m"} limit: {count: 9, per: "1d"}}
		rate_limit: {name: "all" shared: true limit: {count: 1, per: "1m"}}`)
	off := admin.Change{Off: true}
	for text, tc := range map[string]struct {
		target admin.Target
		change admin.Change
	}{
		"changes nothing":           {phone(), admin.Change{For: time.Hour}},
		"choose one":                {phone(), admin.Change{Off: true, Shadow: true}},
		"between 0 and 10^15":       {phone(), count(-1)},
		"no limit per 1m, only per": {phone(), admin.Change{Counts: []admin.Count{{Count: 1, Per: time.Minute}}}},
		"two counts":                {phone(), admin.Change{Counts: []admin.Count{{Count: 1}, {Count: 2, Per: time.Hour}}}},
		"lasts from":                {phone(), admin.Change{Off: true, For: -time.Hour}},
		"note":                      {phone(), admin.Change{Off: true, Note: strings.Repeat("x", 201)}},
		"as in 5/1m":                {admin.Target{Rule: "two"}, count(5)},
		"not an IP address":         {admin.Target{Rule: "two", Key: []string{"1.2.3"}}, off},
		"got 2 values":              {phone("a", "b"), off},
		"shares its counters":       {admin.Target{Rule: "all", Method: "A"}, count(5)},
		"is a lock":                 {admin.Target{Rule: "account"}, off},
		"but the idempotency rule":  {admin.Target{Rule: "idempotency"}, off},
		`did you mean "per-phone"`:  {admin.Target{Rule: "per-fone"}, off},
	} {
		_, _, err := s.SetOverride(t.Context(), tc.target, tc.change)
		fails(t, err, admin.ErrInvalid, text)
	}
	list, err := s.Overrides(t.Context())
	expect.NoError(t, err)
	expect.Equal(t, "stored", len(list), 0)
	fails(t, errorOf(s.ClearOverride(t.Context(), phone())), admin.ErrNotFound, "no override")
	fails(t, errorOf(s.ClearOverrideByID(t.Context(), "*")), admin.ErrInvalid, "not the ID")

	mixed := s.with(prototest.File(t, messages+`service S {
		rpc A(Request) returns (Response) { option (protoguard.v1.method) = {`+perPhone+`}; }
		rpc B(Request) returns (Response) { option (protoguard.v1.method) = {`+strings.Replace(perPhone, "request.phone", "request.n", 1)+`}; } }`))
	_, _, err = mixed.SetOverride(t.Context(), phone("42"), off)
	fails(t, err, admin.ErrInvalid, "name a method")
}

func TestOverrideOutlivesItsRule(t *testing.T) {
	s := newSite(t, sharedRedis(t), perPhone)
	expect.Equal(t, "problem", s.set(phone(), count(5)).Problem, "")
	for problem, policy := range map[string]string{
		"the rule has no limit of that period": strings.Replace(perPhone, "1h", "2h", 1),
		"the rules have no such rate limit":    strings.Replace(perPhone, "per-phone", "renamed", 1),
	} {
		later := s.with(service(t, policy))
		list, err := later.Overrides(t.Context())
		expect.NoError(t, err)
		expect.Equal(t, "problem", list[0].Problem, problem)
		expect.Equal(t, "admitted", later.replica().admits("A", problem), 2)
	}
}

func TestOverridesAreBounded(t *testing.T) {
	s := newSite(t, sharedRedis(t), perPhone)
	// Each change reads the whole hash, so a thousand of them would be slow.
	fields := map[string]string{"ended": `1 2 {"rule":"ended","off":true}`}
	for i := range 999 {
		fields[override.Target{Rule: strconv.Itoa(i)}.ID()] = `1 0 {"rule":"` + strconv.Itoa(i) + `","off":true}`
	}
	expect.NoError(t, s.client.HSet(t.Context(), s.namespace+":o1:overrides", fields).Err())
	s.set(phone("999"), count(1))
	_, _, err := s.SetOverride(t.Context(), phone("one more"), count(1))
	fails(t, err, admin.ErrConflict, "already 1000")
	s.set(phone("999"), count(3))
	expect.Equal(t, "a replacement still fits", s.replica().admits("A", "999"), 3)
}
