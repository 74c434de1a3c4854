package compat_test

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

func limit(fields string) string { return `rate_limit: {name: "quota" ` + fields + `}` }

func quota(method string) admin.Target { return admin.Target{Rule: "quota", Method: method} }

// billedUntil is a request with the end of its caller's billing period. It has a value for each kind of key too.
func billedUntil(end string) *rig.Request {
	return &rig.Request{Id: strings.Repeat("long ", 60), Phone: "+1 ☎", List: []string{end, ""}}
}

var (
	call     = billedUntil("2026-06-20T08:30:00Z")
	ending   = admin.Adjustment{ID: "ending", Units: 3}
	lasting  = admin.Adjustment{ID: "lasting", Units: 5, UntilUsed: true}
	charged  = admin.Adjustment{ID: "charged", Units: 6}
	refunded = admin.Adjustment{ID: "refunded", Units: 2}
)

// A limitCase is one method's counter.
type limitCase struct {
	since release
	rule  string
	// The release had this rule first, and this tree has that one. Both default to rule.
	formerRule, todaysRule string
	// write uses the counter, through a server with rule and one with formerRule.
	write func(d, former *driver, method string)
	// So many calls then pass, and the next is refused for about so long.
	left       int
	retryAfter time.Duration
	banned     bool
}

func calls(n int) func(_, _ *driver, _ string) {
	return func(d, _ *driver, method string) { d.pass(n, method, call) }
}

// queue makes calls of which some pass and the rest wait, until the next would wait about so long.
func queue(passing, waiting int, until time.Duration) func(_, _ *driver, _ string) {
	return func(d, _ *driver, method string) {
		d.pass(passing, method, call)
		for range waiting {
			d.enqueue(method, call)
		}
		expect.Await(d.t, "the queue", func() bool { return d.usage(method).RetryAfter > until-time.Minute })
	}
}

func grants(n int) func(_, _ *driver, _ string) {
	return func(d, _ *driver, method string) {
		d.pass(1, method, call)
		d.admin(nil, "Grant", quota(method), ending)
		d.admin(nil, "Grant", quota(method), lasting)
		d.pass(n-1, method, call)
	}
}

func (d *driver) usage(method string) admin.Usage {
	var usage []admin.Usage
	d.admin(&usage, "Usage", quota(method))
	return usage[0]
}

const (
	day     = 24 * time.Hour
	sliding = ` algorithm: ALGORITHM_SLIDING_WINDOW`
	tokens  = ` algorithm: ALGORITHM_TOKEN_BUCKET`
	leaky   = ` algorithm: ALGORITHM_LEAKY_BUCKET`
	monthly = `limit: {count: 4 calendar: CALENDAR_MONTH}`
	billing = `limit: {count: 4 resets_at: "request.list[0]"}`

	restOfMonth   = 15*day + 12*time.Hour
	restOfBilling = 4*day + 20*time.Hour + 30*time.Minute
)

func limitCases(r release) map[string]limitCase {
	reserve := func(d, _ *driver, method string) { d.hold(method, &rig.Request{N: 7, List: call.GetList()}) }
	const reserving = ` cost: "request.n > 0 ? request.n : 1" wait: "0s"`
	cases := map[string]limitCase{
		// Small fixed windows were stored as packed digits, and all else as an array.
		"Packed":     {rule: `limit: {count: 4 per: "1h"}`, write: calls(3), left: 1, retryAfter: time.Hour},
		"TwoPacked":  {rule: `limit: {count: 9 per: "1h"} limit: {count: 4 per: "1d"}`, write: calls(3), left: 1, retryAfter: day},
		"LargeCount": {rule: `limit: {count: 4000000000 per: "1h"} cost: "1000000000"`, write: calls(3), left: 1, retryAfter: time.Hour},
		"OddPeriod":  {rule: `limit: {count: 4 per: "1h1ms"}`, write: calls(3), left: 1, retryAfter: time.Hour},
		"Sliding":    {rule: `limit: {count: 4 per: "10m"} limit: {count: 9 per: "1d"}` + sliding, write: calls(3), left: 1, retryAfter: 10 * time.Minute},
		"Tokens":     {rule: `limit: {count: 2 per: "1d" burst: 4}` + tokens, write: calls(3), left: 1, retryAfter: 12 * time.Hour},
		"Leaky":      {rule: `limit: {count: 4 per: "1d"}` + leaky, write: calls(1), retryAfter: 6 * time.Hour},

		"WindowQueue": {rule: `limit: {count: 2 per: "1h"} wait: "24h"`, write: queue(2, 4, 3*time.Hour), retryAfter: 3 * time.Hour},
		"LeakyQueue":  {rule: `limit: {count: 4 per: "1d"} wait: "24h"` + leaky, write: queue(1, 2, 18*time.Hour), retryAfter: 18 * time.Hour},

		"ChangedByTheRelease": {
			formerRule: `limit: {count: 9 per: "1h"}`, rule: `limit: {count: 6 per: "20m"}` + sliding, left: 2,
			write: func(d, former *driver, method string) { former.pass(3, method, call); d.pass(1, method, call) },
		},
		"ChangedBucket": {
			formerRule: `limit: {count: 9 per: "1d"}` + tokens, rule: `limit: {count: 6 per: "1d"}` + tokens, left: 2,
			write: func(d, former *driver, method string) { former.pass(3, method, call); d.pass(1, method, call) },
		},
		"ChangedSince": {rule: `limit: {count: 9 per: "1h"}`, todaysRule: `limit: {count: 5 per: "1d"}` + tokens, write: calls(3), left: 2},

		"Calendar": {
			since: second, rule: `limit: {count: 9 calendar: CALENDAR_DAY} limit: {count: 4 calendar: CALENDAR_MONTH time_zone: "Europe/Berlin"}`,
			write: calls(3), left: 1, retryAfter: restOfMonth - 2*time.Hour,
		},
		"Billing":        {since: second, rule: billing, write: calls(3), left: 1, retryAfter: restOfBilling},
		"Grants":         {since: second, rule: monthly, write: grants(6), left: 6, retryAfter: restOfMonth},
		"GrantsInUse":    {since: second, rule: billing, write: grants(9), left: 3, retryAfter: restOfBilling},
		"GrantsOnWindow": {since: second, rule: `limit: {count: 4 per: "1d"}`, write: grants(2), left: 10, retryAfter: day},
		"Metered":        {since: second, rule: `limit: {count: 7 calendar: CALENDAR_MONTH} metered: true cost: "7" wait: "0s"`, write: reserve},
		"Adjusted": {since: second, rule: monthly, retryAfter: restOfMonth, write: func(d, _ *driver, method string) {
			d.admin(nil, "Charge", quota(method), charged)
			d.admin(nil, "Refund", quota(method), refunded)
		}},
	}
	for _, algorithm := range rig.Algorithms {
		cases["Ban_"+algorithm] = limitCase{
			rule: `limit: {count: 1 per: "1h"} ban: "1d" algorithm: ` + algorithm, banned: true, retryAfter: day,
			write: func(d, _ *driver, method string) { d.pass(1, method, call); d.Call(method, call) },
		}
	}
	for _, algorithm := range rig.Algorithms[:3] { // the reservation of a process that died still counts
		cases["Reserved_"+algorithm] = limitCase{
			rule: `limit: {count: 10 per: "1w"} count_if: "status.code == OK" algorithm: ` + algorithm + reserving, write: reserve, left: 3,
		}
	}
	for method, c := range cases {
		if !r.has(c.since) {
			delete(cases, method)
		}
	}
	return cases
}

func limitMethods(r release, other func(limitCase) string) rig.Methods {
	methods := rig.Methods{}
	for method, c := range limitCases(r) {
		methods[method] = limit(cmp.Or(other(c), c.rule))
	}
	return methods
}

func (u *upgrade) startLimits() rig.Replica {
	return u.start("limits", limitMethods(u.release, func(c limitCase) string { return c.todaysRule }))
}

// keyMethods has a limit of one call for each kind of key.
func keyMethods() rig.Methods {
	const once = ` limit: {count: 1 per: "1h"}`
	methods := rig.Methods{"Shared": `rate_limit: {name: "a name: {escaped}" shared: true` + once + `}`}
	for i, key := range []string{
		`"client_ip"`, `"user"`, `"request.phone"`, `"request.n - 7"`, `"request.n > 0"`, `"double(request.n)"`, `"request.list"`,
		`"{'id': request.id}"`, `"request"`, `["user", "request.id"]`,
	} {
		methods[fmt.Sprint("Key", i)] = limit("key: " + key + once)
	}
	return methods
}

func writeLimits(c *capture) {
	d := c.start("limits", limitMethods(c.release, func(limitCase) string { return "" }), 0)
	former := c.start("limits", limitMethods(c.release, func(l limitCase) string { return l.formerRule }), 0)
	c.Usage = map[string]admin.Usage{}
	for method, l := range limitCases(c.release) {
		l.write(d, former, method)
		c.Usage[method] = d.usage(method)
	}
	d = c.start("keys", keyMethods(), 0)
	for method := range keyMethods() {
		d.Call(method, call, "user", "ann").Is(rig.OK)
	}
}

func usage(t *testing.T, r rig.Replica, method string) admin.Usage {
	t.Helper()
	usage, err := r.Guard.Admin().Usage(t.Context(), quota(method))
	expect.NoError(t, err)
	return usage[0]
}

func expectUsage(t *testing.T, got, want admin.Usage) {
	t.Helper()
	expect.Equal(t, "limited", got.Limited, want.Limited)
	expectAbout(t, "the ban", got.BannedFor, want.BannedFor)
	expectAbout(t, "the retry hint", got.RetryAfter, want.RetryAfter)
	for i, w := range want.Limits {
		g := got.Limits[i]
		expect.Equal(t, "used, remaining and granted", []int64{g.Used, g.Remaining, g.Granted}, []int64{w.Used, w.Remaining, w.Granted})
		expectAbout(t, "the reset", g.Reset, w.Reset)
		if !w.PeriodEnd.IsZero() && !g.PeriodEnd.Equal(w.PeriodEnd) {
			t.Errorf("the period ends at %v, want %v", g.PeriodEnd, w.PeriodEnd)
		}
	}
}

func TestLimitsAreReadWholeAndConverted(t *testing.T) {
	eachRelease(t, first, func(t *testing.T, u *upgrade) {
		r := u.startLimits()
		for method, c := range limitCases(u.release) {
			t.Run(method, func(t *testing.T) {
				if c.todaysRule == "" {
					expectUsage(t, usage(t, r, method), u.Usage[method])
				}
				client, refusal := rig.Dial(t, r.Addr), rig.Limited
				if c.banned {
					refusal = "BANNED"
				}
				for range c.left {
					client.Call(method, call).Is(rig.OK)
				}
				if hint := client.Call(method, call).Is(refusal).RetryAfter; c.retryAfter > 0 {
					expectAbout(t, "the refusal's hint", hint, c.retryAfter)
				}
				if c.left == 0 { // the refusal has changed nothing but the format
					expectUsage(t, usage(t, r, method), u.Usage[method])
				}
			})
		}
		for _, k := range u.Keys {
			isCounter := strings.HasPrefix(k.Key, "limits:r1:") && !strings.Contains(k.Key, "{")
			if value := u.redis.Get(t.Context(), k.Key).Val(); isCounter && !strings.HasPrefix(value, "\x02") {
				t.Errorf("%s was used, and is not in format 2: %q", k.Key, value)
			}
			if isCounter && u.redis.PTTL(t.Context(), k.Key).Val() < 9*time.Minute {
				t.Errorf("%s has lost its expiry, or is about to expire", k.Key)
			}
		}
	})
}

func TestKeysAreDerivedAsBefore(t *testing.T) {
	eachRelease(t, first, func(t *testing.T, u *upgrade) {
		r := u.start("keys", keyMethods())
		for method, rule := range keyMethods() {
			expect.Equal(t, rule, r.Call(method, call, "user", "ann").Outcome, rig.Limited)
		}
	})
}

func TestAdjustmentsStillCountOnce(t *testing.T) {
	eachRelease(t, second, func(t *testing.T, u *upgrade) {
		r := u.startLimits()
		ops := r.Guard.Admin()
		for range 2 { // before and after the conversion
			duplicate := func(done admin.Adjusted, err error) {
				t.Helper()
				expect.NoError(t, err)
				expect.Equal(t, "a duplicate", done.Duplicate, true)
			}
			duplicate(ops.Grant(t.Context(), quota("Grants"), ending))
			duplicate(ops.Grant(t.Context(), quota("Grants"), lasting))
			duplicate(ops.Charge(t.Context(), quota("Adjusted"), charged))
			duplicate(ops.Refund(t.Context(), quota("Adjusted"), refunded))
			if _, err := ops.Grant(t.Context(), quota("Grants"), admin.Adjustment{ID: ending.ID, Units: 99}); !errors.Is(err, admin.ErrInvalid) {
				t.Errorf("another grant under a used ID: %v", err)
			}
		}
		for _, method := range []string{"Grants", "Adjusted"} {
			expectUsage(t, usage(t, r, method), u.Usage[method])
		}
	})
}

func TestOnlyLastingGrantsReachTheNextPeriod(t *testing.T) {
	for name, convertFirst := range map[string]bool{"converted before": true, "converted after": false} {
		t.Run(name, func(t *testing.T) {
			eachRelease(t, second, func(t *testing.T, u *upgrade) {
				// Grants has 1 of the ending units and all 5 lasting ones. GrantsInUse has 3 lasting ones.
				r, left := u.startLimits(), map[string]int64{"Grants": 5, "GrantsInUse": 3}
				if convertFirst {
					r.Call("Grants", call).Is(rig.OK)
					r.Call("GrantsInUse", call).Is(rig.OK)
					left["GrantsInUse"]--
				}
				u.later.Store(int64(20 * day))
				for method, granted := range left {
					r.Call(method, billedUntil("2026-07-20T08:30:00Z")).Is(rig.OK)
					l := usage(t, r, method).Limits[0]
					expect.Equal(t, method+": used, remaining and granted", []int64{l.Used, l.Remaining, l.Granted}, []int64{1, 3 + granted, granted})
				}
			})
		})
	}
}
