package admin_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/ratelimit"
)

func (s *site) usage(target admin.Target) admin.Usage {
	s.t.Helper()
	usages, err := s.Usage(s.t.Context(), target)
	expect.NoError(s.t, err)
	return usages[0]
}

// counters returns the stored value of each.
func (s *site) counters() map[string]string {
	values := map[string]string{}
	for _, key := range s.client.Keys(s.t.Context(), s.namespace+":r1:*").Val() {
		values[key] = s.client.Get(s.t.Context(), key).Val()
	}
	return values
}

func TestUsageAndResetOfABan(t *testing.T) {
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		s := newSite(t, client, `rate_limit: {name: "per-phone" key: ["request.phone", "request.n"] ban: "1d"
			limit: {count: 2, per: "1h"} limit: {count: 5, per: "2h"}}`)
		r, target := s.replica(), phone("+15550100", " 0")
		expect.NoError(t, errorOf(r.call("A", &request{Phone: "+15550100"})))
		expect.NoError(t, errorOf(r.call("A", &request{Phone: "+15550100"})))
		u := s.usage(target)
		expect.Equal(t, "full, and not banned by looking", fmt.Sprint(u.Limited, u.BannedFor, s.usage(target).BannedFor), "true 0s 0s")
		expect.Equal(t, "the second limit", []int64{u.Limits[1].Used, u.Limits[1].Count, u.Limits[1].Remaining}, []int64{2, 5, 3})

		r.admits("A", "+15550100")
		r.admits("B", "+15550100")
		expect.Equal(t, "ban", s.usage(target).BannedFor.Round(time.Hour), 24*time.Hour)
		before, err := s.Reset(t.Context(), on("A", target))
		expect.NoError(t, err)
		expect.Equal(t, "used before", before[0].Limits[0].Used, 2)
		expect.Eventually(t, func() bool { return errorOf(r.call("A", &request{Phone: "+15550100"})) == nil })
		expect.Equal(t, "the other method", r.admits("B", "+15550100"), 0)
	})
}

func TestWindowOutlastsABan(t *testing.T) {
	s := newSite(t, sharedRedis(t), `rate_limit: {name: "per-phone" key: "request.phone" ban: "1h" limit: {count: 1, per: "1d"}}`)
	s.replica().admits("A", "1")
	u := s.usage(phone("1"))
	expect.Equal(t, "ban and wait", fmt.Sprint(u.BannedFor.Round(time.Hour), u.RetryAfter.Round(time.Hour)), "1h0m0s 24h0m0s")
}

func TestUsageUnderCountFromChangesNothing(t *testing.T) {
	for _, algorithm := range []string{"FIXED_WINDOW", "SLIDING_WINDOW", "TOKEN_BUCKET", "LEAKY_BUCKET"} {
		s := newSite(t, sharedRedis(t), `rate_limit: {name: "per-phone" key: "request.phone" cost: "7" algorithm: ALGORITHM_`+algorithm+`
			limit: {count_from: "request.n", per: "30d"}}`)
		expect.NoError(t, errorOf(s.replica().call("A", &request{Phone: "1", N: 10})))
		before := s.counters()
		u := s.usage(phone("1"))
		expect.Equal(t, algorithm, fmt.Sprint(u.Limits[0].Used, " ", u.Limits[0].Count, " ", u.Limits[0].CountFrom), "7 10 request.n")
		expect.Equal(t, "keys", len(before), 1)
		expect.Equal(t, "state", s.counters(), before)

		s.set(phone("1"), count(3))
		u = s.usage(phone("1"))
		expect.Equal(t, algorithm+" beyond a lowered count", fmt.Sprint(u.Limits[0].Used, u.Limits[0].Count, u.Limited, u.Override != nil), "7 3 true true")
		expect.Equal(t, "state", s.counters(), before)
	}
}

func TestACountIsNullUntilACallBringsIt(t *testing.T) {
	for _, algorithm := range []string{"FIXED_WINDOW", "TOKEN_BUCKET"} {
		s := newSite(t, sharedRedis(t), `rate_limit: {name: "per-phone" key: "request.phone" algorithm: ALGORITHM_`+algorithm+`
			limit: {count_from: "request.n > 0 ? 9 : 2", per: "30d"} limit: {count: 3, per: "60d"}}`)
		r := s.replica()
		s.Admin = r.Admin()
		encoded := func() (u struct {
			Limited    json.RawMessage
			RetryAfter json.RawMessage `json:"retry_after_ns"`
			Limits     []map[string]json.RawMessage
		}) {
			usage := s.usage(phone("1"))
			text, err := json.Marshal(usage)
			var again admin.Usage
			expect.NoError(t, errors.Join(err, json.Unmarshal(text, &u), json.Unmarshal(text, &again)))
			expect.Equal(t, "read back", again, usage)
			return u
		}
		figures := func(l map[string]json.RawMessage) string {
			return fmt.Sprintf("%s of %s, %s left", l["used"], l["count"], l["remaining"])
		}

		u := encoded()
		expect.Equal(t, "limited", fmt.Sprintf("%s %s", u.Limited, u.RetryAfter), "null null")
		expect.Equal(t, "the unknown count", figures(u.Limits[0]), "0 of null, null left")
		expect.Equal(t, "the declared count", figures(u.Limits[1]), "0 of 3, 3 left")

		expect.Equal(t, "admitted", r.admits("A", "1"), 2)
		u = encoded()
		expect.Equal(t, "limited, with a time", fmt.Sprintf("%s %t", u.Limited, len(u.RetryAfter) > 10), "true true")
		expect.Equal(t, "the count last seen", figures(u.Limits[0]), "2 of 2, 0 left")

		expect.NoError(t, errorOf(r.call("A", &request{Phone: "1", N: 1})))
		expect.Equal(t, "after an upgrade", figures(encoded().Limits[0]), "3 of 9, 6 left")
	}
}

func TestUsageShowsOverageAndABlock(t *testing.T) {
	everywhere(t, strings.Replace(billed, "resets_at", `overage_from: "10" resets_at`, 1), func(t *testing.T, s *site, r *replica) {
		figures := func(u admin.Usage) string {
			return fmt.Sprint(u.Limited, u.Limits[0].Count, u.Limits[0].Remaining, u.Limits[0].Overage, u.Limits[0].OverageLeft)
		}
		end := time.Now().Add(time.Hour)
		expect.Equal(t, "before any call", figures(s.usage(phone("1"))), "false 0 0 0 0")
		expect.Equal(t, "admitted", r.admitsUntil(end), 10)
		expect.Equal(t, "in overage", figures(s.usage(phone("1"))), "false 2 0 8 2")
		expect.Equal(t, "admitted", r.admitsUntil(end), 2)
		expect.Equal(t, "past it", figures(s.usage(phone("1"))), "true 2 0 10 0")
		expect.Equal(t, "after a refund", figures(s.adjust(s.Refund, admin.Adjustment{ID: "refund", Units: 3}).Usage), "false 2 0 7 3")
		if s.client != nil {
			s.adjust(s.Grant, admin.Adjustment{ID: "grant", Units: 50})
			s.set(phone("1"), count(0))
			expect.Equal(t, "blocked", figures(s.usage(phone("1"))), "true 0 0 7 0")
		}
	})
}

func TestOneKeyAcrossAllRules(t *testing.T) {
	s := newSite(t, sharedRedis(t), yearly+`
		rate_limit: {name: "burst" key: "request.phone" shared: true cost: "3" limit: {count: 9, per: "1h"}}
		rate_limit: {name: "pair" key: ["request.phone", "request.n"] shared: true limit: {count: 9, per: "1h"}}
		rate_limit: {name: "number" key: "request.n" limit: {count: 9, per: "1h"}}
		rate_limit: {name: "local" key: "request.phone" store: "memory" limit: {count: 9, per: "1h"}}`)
	s.replica().admits("A", "ada")
	used := func(key ...string) map[string]int64 {
		usages, err := s.UsageOfKey(t.Context(), "", key...)
		expect.NoError(t, err)
		byRule := map[string]int64{}
		for _, u := range usages {
			byRule[u.Rule] += u.Limits[0].Used
		}
		return byRule
	}
	expect.Equal(t, "one value", used("ada"), map[string]int64{"per-phone": 2, "burst": 6})
	expect.Equal(t, "two values", used("ada", "0"), map[string]int64{"pair": 2})
	fails(t, errorOf(s.UsageOfKey(t.Context(), "", "a", "b", "c")), admin.ErrInvalid, "no rate limit")
}

func TestUsageBehindAQueue(t *testing.T) {
	s := newSite(t, sharedRedis(t), `rate_limit: {name: "per-phone" key: "request.phone" wait: "2h" limit: {count_from: "request.n", per: "1h"}}`)
	r := s.replica()
	expect.NoError(t, errorOf(r.call("A", &request{N: 1})))
	go func() { _, _ = r.call("A", &request{N: 1}) }()
	expect.Eventually(t, func() bool { return s.usage(phone("")).Limited })
	expect.Equal(t, "used", s.usage(phone("")).Limits[0].Used, 1)
}

func TestSharedRuleAndIPv6(t *testing.T) {
	s := newSite(t, sharedRedis(t), `rate_limit: {name: "per-ip" key: "client_ip" shared: true limit: {count: 9, per: "1h"}}`)
	r := s.replica()
	expect.NoError(t, errorOf(r.call("A", &request{Id: "2001:db8::1"})))
	expect.NoError(t, errorOf(r.call("B", &request{Id: "2001:db8::2"})))
	u := s.usage(admin.Target{Rule: "Per_IP", Key: []string{"2001:DB8::ffff"}})
	expect.Equal(t, "methods", u.Methods, []string{"/test.v1.S/A", "/test.v1.S/B"})
	expect.Equal(t, "used", u.Limits[0].Used, 2)
}

func TestAnEmbeddedIPv4AddressHasItsOwnCounter(t *testing.T) {
	for _, key := range []string{"client_ip", "request.phone != '' ? request.phone : client_ip"} {
		s := newSite(t, sharedRedis(t), `rate_limit: {name: "per-ip" key: "`+key+`" limit: {count: 9, per: "1h"}
			when: "client_ip != '203.0.113.9'" allow: {key: "client_ip" values: "198.51.100.0/24"}}`)
		r := s.replica()
		spellings := []string{"192.0.2.1", "64:ff9b::192.0.2.1", "2002:c000:201:7::1", "2001:0:cb00:7101:8000:63bf:3fff:fdfe"}
		for _, addr := range append(spellings, "2002:c633:6407::1", "64:ff9b::203.0.113.9") {
			expect.NoError(t, errorOf(r.call("A", &request{Id: addr})))
		}
		used := func(addr string) int64 {
			return s.usage(admin.Target{Rule: "per-ip", Key: []string{addr}}).Limits[0].Used
		}
		for _, addr := range spellings {
			expect.Equal(t, addr, used(addr), 4)
		}
		expect.Equal(t, "the allowlist sees the whole address", used("198.51.100.7"), 1)
		expect.Equal(t, "so does a condition", used("203.0.113.9"), 1)
	}
}

func TestResetCuresADamagedValue(t *testing.T) {
	s := newSite(t, sharedRedis(t), perPhone)
	s.replica().admits("A", "1")
	for key := range s.counters() {
		expect.NoError(t, s.client.Set(t.Context(), key, "rubbish", time.Hour).Err())
	}
	fails(t, errorOf(s.Usage(t.Context(), phone("1"))), admin.ErrUnavailable, "not a counter")
	expect.NoError(t, errorOf(s.Reset(t.Context(), phone("1"))))
	expect.Equal(t, "used", s.usage(phone("1")).Limits[0].Used, 0)
}

type ownStore struct{ ratelimit.Store }

func TestOnlyAGuardReachesItsOwnStores(t *testing.T) {
	for _, store := range []string{"memory", "own"} {
		s := newSite(t, sharedRedis(t), `store: "`+store+`"`+perPhone)
		r := s.replica(interceptor.WithRateLimitStore("own", &ownStore{ratelimit.NewMemoryStore(ratelimit.MemoryOptions{})}))
		r.admits("A", "1")
		fails(t, errorOf(s.Reset(t.Context(), phone("1"))), admin.ErrInvalid, `the store "`+store+`", which only the server can reach`)
		s.Admin = r.Admin()
		expect.Equal(t, "used", s.usage(phone("1")).Limits[0].Used, 2)
		expect.NoError(t, errorOf(s.Reset(t.Context(), phone("1"))))
		expect.NoError(t, r.Admin().Close())
		expect.Equal(t, "after a reset", r.admits("A", "1"), 2)
	}
}

func TestWithoutRedis(t *testing.T) {
	s := newSite(t, nil, perPhone)
	fails(t, errorOf(s.Usage(t.Context(), phone("1"))), admin.ErrInvalid, "needs Redis")
	_, _, err := s.replica().Admin().SetOverride(t.Context(), phone(), count(1))
	fails(t, err, admin.ErrInvalid, "needs Redis")
}

func TestCheckNamespace(t *testing.T) {
	for _, deployment := range []string{"redis", "cluster"} {
		s := newSite(t, redistest.Shared(t, deployment).Client(t), perPhone)
		s.replica()
		expect.Eventually(t, func() bool { return s.CheckNamespace(t.Context()) == nil })
		typo := *s
		typo.namespace += "x"
		mistaken := typo.with(s.files)
		mistaken.set(phone(), count(1)) // a tool's own traces are no sign
		fails(t, mistaken.CheckNamespace(t.Context()), admin.ErrNotFound, fmt.Sprintf("did you mean %q", s.namespace))

		records := newSite(t, s.client, `idempotency: {key: "request.id"}`)
		expect.NoError(t, errorOf(records.replica().call("A", &request{Id: "1"})))
		expect.NoError(t, records.CheckNamespace(t.Context()))
	}
}

func TestMethodNames(t *testing.T) {
	const guarded = `(Request) returns (Response) { option (protoguard.v1.method) = {` + perPhone + `}; }`
	s := newSite(t, nil, "").with(prototest.File(t, messages+`
		service Sms { rpc SendCode`+guarded+` rpc Get`+guarded+` rpc Ping(Request) returns (Response); }
		service Mail { rpc Get`+guarded+` }`))
	explain := func(typed string) ([]admin.Method, error) { return s.Explain(context.Background(), typed) }
	for _, typed := range []string{"/test.v1.Sms/SendCode", "test.v1.Sms/SendCode", ".test.v1.Sms.SendCode", "sms/sendcode", " SENDCODE ", "send_code"} {
		methods, err := explain(typed)
		expect.NoError(t, err)
		expect.Equal(t, typed, methods[0].Name, "/test.v1.Sms/SendCode")
	}
	methods, err := explain("ping")
	expect.NoError(t, err)
	expect.Equal(t, "a method without rules", methods, []admin.Method{{Name: "/test.v1.Sms/Ping", Rules: []admin.Rule{}}})
	fails(t, errorOf(explain("get")), admin.ErrInvalid, `any of ["/test.v1.Mail/Get" "/test.v1.Sms/Get"]`)
	fails(t, errorOf(explain("SndCode")), admin.ErrInvalid, `did you mean "/test.v1.Sms/SendCode"?`)
	fails(t, errorOf(explain("Code")), admin.ErrInvalid, "there is no method")
}
