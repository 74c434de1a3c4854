package admin_test

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

// Each call brings its count in n, and its period's end in id.
const billed = `rate_limit: {name: "per-phone" key: "request.phone" shared: true limit: {count_from: "request.n" resets_at: "request.id"}}`

const yearly = `rate_limit: {name: "per-phone" key: "request.phone" shared: true
	limit: {count: 2 calendar: CALENDAR_YEAR time_zone: "Asia/Kathmandu"} limit: {count: 100 per: "1h"}}`

// admitsUntil returns how many of ten calls pass, on a plan of two until end.
func (r *replica) admitsUntil(end time.Time) (n int) {
	for range 10 {
		if _, err := r.call("A", &request{Phone: "1", N: 2, Id: end.Format(time.RFC3339)}); err == nil {
			n++
		}
	}
	return n
}

type adjustFunc func(context.Context, admin.Target, admin.Adjustment) (admin.Adjusted, error)

func (s *site) adjust(with adjustFunc, change admin.Adjustment) admin.Adjusted {
	s.t.Helper()
	done, err := with(s.t.Context(), phone("1"), change)
	expect.NoError(s.t, err)
	return done
}

func describe(done admin.Adjusted) string {
	l := done.Usage.Limits[0]
	return fmt.Sprintf("moved %d, duplicate %t: %d used, %d granted", done.Units, done.Duplicate, l.Used, l.Granted)
}

// everywhere runs f with an Admin outside the server on each Redis, and with a Guard's in memory.
func everywhere(t *testing.T, policy string, f func(*testing.T, *site, *replica)) {
	t.Helper()
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		s := newSite(t, client, policy)
		f(t, s, s.replica())
	})
	t.Run("memory", func(t *testing.T) {
		s := newSite(t, nil, policy)
		r := s.replica()
		s.Admin = r.Admin()
		f(t, s, r)
	})
}

func TestEachAdjustmentCountsOnce(t *testing.T) {
	everywhere(t, billed, func(t *testing.T, s *site, r *replica) {
		end := time.Now().Add(time.Hour).Truncate(time.Second).UTC()
		expect.NoError(t, errorOf(r.call("A", &request{Phone: "1", N: 2, Id: end.Format(time.RFC3339)})))
		for _, step := range []struct {
			with  adjustFunc
			units int64
			moved int64
			after string
		}{
			{s.Refund, 5, 1, "0 used, 0 granted"},
			{s.Charge, 1, 1, "1 used, 0 granted"},
			{s.Grant, 3, 3, "1 used, 3 granted"},
		} {
			change := admin.Adjustment{ID: step.after, Units: step.units}
			expect.Equal(t, "first", describe(s.adjust(step.with, change)), fmt.Sprintf("moved %d, duplicate false: %s", step.moved, step.after))
			expect.Equal(t, "second", describe(s.adjust(step.with, change)), "moved 0, duplicate true: "+step.after)
			change.Units++
			fails(t, errorOf(step.with(t.Context(), phone("1"), change)), admin.ErrInvalid, "a different one")
			expect.Equal(t, "the period's end", s.usage(phone("1")).Limits[0].PeriodEnd, end)
		}
		expect.Equal(t, "admitted", r.admitsUntil(end), 4)
	})
}

func TestParallelDeliveriesGrantOnce(t *testing.T) {
	everywhere(t, yearly, func(t *testing.T, s *site, r *replica) {
		var granted atomic.Int64
		var deliveries sync.WaitGroup
		for i := range 8 {
			deliveries.Go(func() {
				done, err := []*admin.Admin{s.Admin, r.Admin()}[i%2].Grant(t.Context(), phone("1"), admin.Adjustment{ID: "pay_1", Units: 3})
				expect.Equal(t, "error", err, nil)
				granted.Add(done.Units)
			})
		}
		deliveries.Wait()
		expect.Equal(t, "granted", granted.Load(), 3)
		expect.Equal(t, "admitted", r.admits("B", "1"), 5)
	})
}

func TestAdjustingBeforeTheFirstCallOpensNoPeriod(t *testing.T) {
	everywhere(t, billed, func(t *testing.T, s *site, r *replica) {
		s.adjust(s.Grant, admin.Adjustment{ID: "grant", Units: 4})
		l := s.adjust(s.Charge, admin.Adjustment{ID: "charge", Units: 3}).Usage.Limits[0]
		expect.Equal(t, "no end yet", l.PeriodEnd.IsZero() && l.AwaitsRenewal, true)
		end := time.Now().Add(time.Hour).Truncate(time.Second).UTC()
		expect.Equal(t, "admitted", r.admitsUntil(end), 3)
		l = s.usage(phone("1")).Limits[0]
		expect.Equal(t, "the call's period", fmt.Sprint(l.Used, l.PeriodEnd, l.AwaitsRenewal), fmt.Sprint(6, end, false))
	})
}

func TestAnOperatorRenewsNoPeriod(t *testing.T) {
	everywhere(t, strings.Replace(billed, `count_from: "request.n"`, "count: 2", 1), func(t *testing.T, s *site, r *replica) {
		ended := time.Now().Add(-time.Hour).Truncate(time.Second).UTC()
		expect.Equal(t, "admitted", r.admitsUntil(ended), 2)
		u := s.usage(phone("1"))
		text, err := json.Marshal(u)
		expect.NoError(t, err)
		for _, want := range []string{`"limited":true`, `"retry_after_ns":null`, `"reset_ns":null`, `"awaits_renewal":true`, `"period":"billing"`, ended.Format(time.RFC3339)} {
			expect.Equal(t, want+" in "+string(text), strings.Contains(string(text), want), true)
		}
		s.adjust(s.Charge, admin.Adjustment{ID: "charge", Units: 1})
		s.adjust(s.Refund, admin.Adjustment{ID: "refund", Units: 1})
		expect.Equal(t, "afterwards", s.usage(phone("1")), u)
		expect.Equal(t, "admitted before the renewal", r.admitsUntil(ended), 0)

		// The customer may have been renewed already, and would lose a grant for the old period.
		s.adjust(s.Grant, admin.Adjustment{ID: "grant", Units: 3})
		expect.Equal(t, "admitted after it", r.admitsUntil(ended.AddDate(0, 1, 0)), 5)
	})
}

func TestOnlyALastingGrantOutlivesItsPeriod(t *testing.T) {
	s, now := newSite(t, nil, billed), time.Date(2020, 1, 10, 0, 0, 0, 0, time.UTC)
	r := s.replica(interceptor.WithClock(func() time.Time { return now }))
	s.Admin = r.Admin()
	expect.Equal(t, "admitted", r.admitsUntil(now.AddDate(0, 1, 0)), 2)
	s.adjust(s.Grant, admin.Adjustment{ID: "ending", Units: 5})
	l := s.adjust(s.Grant, admin.Adjustment{ID: "lasting", Units: 3, UntilUsed: true}).Usage.Limits[0]
	expect.Equal(t, "granted, and running by the Guard's clock", fmt.Sprint(l.Granted, l.AwaitsRenewal), "8 false")
	now = now.AddDate(0, 1, 0)
	expect.Equal(t, "admitted in the next period", r.admitsUntil(now.AddDate(0, 1, 0)), 5)
}

func TestGrantsExpireAndAreRevoked(t *testing.T) {
	s, now := newSite(t, nil, yearly), time.Date(2020, 12, 10, 0, 0, 0, 0, time.UTC)
	r := s.replica(interceptor.WithClock(func() time.Time { return now }))
	s.Admin = r.Admin()
	s.adjust(s.Grant, admin.Adjustment{ID: "lasting", Units: 20, UntilUsed: true})
	s.adjust(s.Grant, admin.Adjustment{ID: "trial", Units: 30, Expires: now.AddDate(0, 2, 0)})
	expect.Equal(t, "admitted", r.admits("A", "1"), 10)
	now = now.AddDate(0, 1, 0)
	expect.Equal(t, "granted in the next period", s.usage(phone("1")).Limits[0].Granted, 42)
	now = now.AddDate(0, 1, 0)
	expect.Equal(t, "granted after the expiry", s.usage(phone("1")).Limits[0].Granted, 20)
	for _, units := range []int{20, 0} {
		done, err := s.Revoke(t.Context(), phone("1"), "lasting")
		expect.NoError(t, err)
		expect.Equal(t, "revoked", describe(done), fmt.Sprintf("moved %d, duplicate false: 0 used, 0 granted", units))
	}
	fails(t, errorOf(s.Revoke(t.Context(), phone("1"), " ")), admin.ErrInvalid, "the ID of its grant")
	fails(t, errorOf(s.Charge(t.Context(), phone("1"), admin.Adjustment{ID: "1", Units: 1, Expires: now})), admin.ErrInvalid, "only a grant can expire")
	fails(t, errorOf(s.Grant(t.Context(), phone("1"), admin.Adjustment{ID: "1", Units: 1, Expires: now, UntilUsed: true})), admin.ErrInvalid, "either")
}

func TestAdjustmentKeepsABucketWithCountFrom(t *testing.T) {
	const bucket = `rate_limit: {name: "per-phone" key: "request.phone" shared: true algorithm: ALGORITHM_TOKEN_BUCKET limit: {count_from: "request.n" per: "1d"}`
	end := time.Now().Add(time.Hour)
	everywhere(t, bucket+`limit: {count: 100 resets_at: "request.id"}}`, func(t *testing.T, s *site, r *replica) {
		s.adjust(s.Charge, admin.Adjustment{ID: "before", Units: 1})
		expect.Equal(t, "admitted", r.admitsUntil(end), 2)
		u := s.adjust(s.Grant, admin.Adjustment{ID: "after", Units: 1}).Usage
		expect.Equal(t, "the bucket and the period", fmt.Sprint(u.Limits[0].Used, u.Limits[1].Used, u.Limits[1].Reset > 0), "2 3 true")
		expect.Equal(t, "admitted afterwards", r.admitsUntil(end), 0)
	})
	everywhere(t, bucket+"}", func(t *testing.T, s *site, r *replica) {
		fails(t, errorOf(s.Charge(t.Context(), phone("1"), admin.Adjustment{ID: "charge", Units: 1})), admin.ErrInvalid, "bucket")
		fails(t, errorOf(s.Grant(t.Context(), phone("1"), admin.Adjustment{ID: "grant", Units: 1})), admin.ErrInvalid, "fixed window")
		expect.Equal(t, "admitted", r.admitsUntil(end), 2)
		s.adjust(s.Refund, admin.Adjustment{ID: "refund", Units: 1})
		expect.Eventually(t, func() bool { return r.admitsUntil(end) == 1 })
	})
}

func TestOnlyAGuardsAdjustmentsReachItsHook(t *testing.T) {
	s := newSite(t, sharedRedis(t), yearly)
	var events []string
	ops := s.replica(interceptor.WithUsageHook(func(_ context.Context, e interceptor.UsageEvent) {
		id, _, _ := strings.Cut(e.ID, "/")
		events = append(events, fmt.Sprint(id, " ", e.Rule, e.Key, e.Units, e.PeriodEnd.Equal(s.usage(phone("1")).Limits[0].PeriodEnd)))
	})).Admin()
	for range 2 {
		s.adjust(ops.Grant, admin.Adjustment{ID: "grant", Units: 9})
		s.adjust(ops.Charge, admin.Adjustment{ID: "charge", Units: 4})
		fails(t, errorOf(s.Charge(t.Context(), phone("1"), admin.Adjustment{ID: "unheard", Units: 1})), admin.ErrConflict, "usage hook")
		fails(t, errorOf(s.Refund(t.Context(), phone("1"), admin.Adjustment{ID: "unheard", Units: 1})), admin.ErrConflict, "usage hook")
		done := s.adjust(s.Charge, admin.Adjustment{ID: "outside", Units: 1, SkipHook: true})
		expect.Equal(t, "the hook missed it", done.MissedHook, !done.Duplicate)
		expect.Equal(t, "a hook misses no grant", s.adjust(s.Grant, admin.Adjustment{ID: "gift", Units: 1}).MissedHook, false)
		s.adjust(ops.Refund, admin.Adjustment{ID: "refund", Units: 7})
	}
	expect.Equal(t, "events", events, []string{"charge per-phone[1] 4 true", "refund per-phone[1] -5 true"})
}

func TestMistakenAdjustmentsChangeNothing(t *testing.T) {
	s := newSite(t, sharedRedis(t), perPhone)
	valid, target := admin.Adjustment{ID: "1", Units: 1}, on("A", phone("1"))
	for _, with := range []adjustFunc{s.Grant, s.Charge, s.Refund} {
		for change, text := range map[admin.Adjustment]string{
			{Units: 1}:          "needs an ID",
			{ID: " ", Units: 1}: "needs an ID",
			{ID: strings.Repeat("x", 1025), Units: 1}: "more than 1024 bytes",
			{ID: "1"}:                       "between 1 and 10^15",
			{ID: "1", Units: -1}:            "between 1 and 10^15",
			{ID: "1", Units: math.MaxInt64}: "between 1 and 10^15",
		} {
			fails(t, errorOf(with(t.Context(), target, change)), admin.ErrInvalid, text)
		}
		fails(t, errorOf(with(t.Context(), phone("1"), valid)), admin.ErrInvalid, `["/test.v1.S/A" "/test.v1.S/B"]: name a method`)
		fails(t, errorOf(with(t.Context(), on("A", phone()), valid)), admin.ErrInvalid, "need 1")
	}
	fails(t, errorOf(s.Charge(t.Context(), target, admin.Adjustment{ID: "1", Units: 1, UntilUsed: true})), admin.ErrInvalid, "only a grant")
	expect.Equal(t, "keys", len(s.counters()), 0)

	expect.NoError(t, errorOf(s.Grant(t.Context(), target, valid)))
	r := s.replica()
	expect.Equal(t, "admitted on each method", fmt.Sprint(r.admits("A", "1"), r.admits("B", "1")), "3 2")
}

func TestOverrideOfANamedPeriod(t *testing.T) {
	s := newSite(t, sharedRedis(t), yearly)
	set := func(counts ...admin.Count) (admin.Override, error) {
		o, _, err := s.SetOverride(t.Context(), phone("1"), admin.Change{Counts: counts})
		return o, err
	}
	fails(t, errorOf(set(admin.Count{Count: 5})), admin.ErrInvalid, "limits per year and 1h: say which the count is for, as in 5/year")
	fails(t, errorOf(set(admin.Count{Count: 5, Period: "month"})), admin.ErrInvalid, "no limit per month")
	fails(t, errorOf(set(admin.Count{Count: 5, Period: "year", Per: time.Hour})), admin.ErrInvalid, "either")
	o, err := set(admin.Count{Count: 5, Period: "year"}, admin.Count{Count: 50, Period: "hour"})
	expect.NoError(t, err)
	expect.Equal(t, "counts", o.Counts, []admin.Count{{Count: 5, Period: "year"}, {Count: 50, Per: time.Hour}})
	expect.Equal(t, "admitted", s.replica().admits("A", "1"), 5)
	l := s.usage(phone("1")).Limits[0]
	expect.Equal(t, "usage", fmt.Sprint(l.Count, " ", l.Period, " ", l.PeriodEnd.Format("01-02 15:04Z07:00")), "5 year 01-01 00:00+05:45")

	o, err = set(admin.Count{Count: 5, Period: "year"})
	expect.NoError(t, err)
	expect.Equal(t, "problem", o.Problem, "")
	list, err := s.with(service(t, billed)).Overrides(t.Context())
	expect.NoError(t, err)
	expect.Equal(t, "problem after a deploy", list[0].Problem, "the rule has no limit of that period")
}
