package limiter_test

import (
	"errors"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/ratelimit"
)

func quota(limit ratelimit.Limit) *ratelimit.Rule {
	return &ratelimit.Rule{Name: "rule", Limits: []ratelimit.Limit{limit}, OnStoreError: ratelimit.OnStoreErrorLocal}
}

func grant(t *testing.T, lim *ratelimit.Limiter, rule *ratelimit.Rule, id string, units int64) ratelimit.Adjusted {
	t.Helper()
	adjusted, err := lim.Adjust(t.Context(), rule, "", ratelimit.Adjustment{ID: id, Kind: ratelimit.Grant, Units: units, UntilUsed: true})
	expect.NoError(t, err)
	return adjusted
}

// skewed returns a limiter whose clock is not the store's.
func skewed(store ratelimit.Store) *ratelimit.Limiter {
	return ratelimit.New(store, ratelimit.Options{Now: func() time.Time { return time.Now().Add(-1000*time.Hour - 1234567*time.Microsecond) }})
}

// With one replica, an outage changes no answer, and the store then has the period's use.
func TestTheFallbackGoesOnWithPeriodsAndGrants(t *testing.T) {
	for seed := range uint64(14) {
		synctest.Test(t, func(t *testing.T) {
			dice, store := rand.New(rand.NewPCG(seed, 0)), newMapStore()
			lim, sound := skewed(store), ratelimit.New(nil, ratelimit.Options{})
			rule := func() *ratelimit.Rule {
				if seed%2 == 0 {
					return quota(ratelimit.Limit{Count: 9, Calendar: ratelimit.CalendarHour})
				}
				return quota(ratelimit.Limit{Count: 9, ResetsAt: time.Now().Add(-10 * time.Minute).Truncate(time.Hour).Add(time.Hour)})
			}
			grant(t, lim, rule(), "id", 40)
			grant(t, sound, rule(), "id", 40)
			for call := 0; call < 45 || time.Now().Minute() < 10; call++ { // until no renewal is overdue
				if call == 15 {
					store.fail(errDown)
				}
				time.Sleep(time.Duration(dice.IntN(500_000)) * time.Millisecond)
				check := ratelimit.Check{Rule: rule(), Cost: dice.Int64N(4)}
				want, err := sound.Take(t.Context(), check)
				expect.NoError(t, err)
				got := take(t, lim, want.Allowed, check)
				if got.Results[0].Limits[0] != want.Results[0].Limits[0] || got.RetryAfter != want.RetryAfter {
					t.Fatalf("seed %d, call %d: %+v, want %+v", seed, call, got.Results, want.Results)
				}
			}
			store.fail(nil)
			want, err := sound.Inspect(t.Context(), rule(), "")
			expect.NoError(t, err)
			got, err := lim.Inspect(t.Context(), rule(), "")
			expect.NoError(t, err)
			expect.Equal(t, "seed "+strconv.FormatUint(seed, 10), got, want)
			expect.Equal(t, "keys in the fallback", inside(lim).FallbackKeys(), 0)
		})
	}
}

func TestADebtStaysOutOfAPeriodThatAnotherReplicaBegan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newMapStore()
		lim, other := skewed(store), ratelimit.New(store, ratelimit.Options{})
		former := quota(ratelimit.Limit{Count: 9, ResetsAt: time.Now().Add(time.Hour)})
		next := quota(ratelimit.Limit{Count: 9, ResetsAt: time.Now().Add(9 * time.Hour)})
		take(t, lim, true, one(former))
		store.fail(errDown)
		take(t, lim, true, ratelimit.Check{Rule: former, Cost: 5})
		time.Sleep(2 * time.Hour)
		store.fail(nil)
		take(t, other, true, ratelimit.Check{Rule: next, Cost: 2})
		wantRemaining(t, lim, former, 7)
	})
}

func TestAKeyThatTheFallbackHasNotSeenGoesByTheStoresClock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, rule := newMapStore(), quota(ratelimit.Limit{Count: 9, Calendar: ratelimit.CalendarDay})
		lim := skewed(store)
		want := take(t, lim, true, one(rule)).Results[0].Limits
		store.fail(errDown)
		expect.Equal(t, "usage", take(t, lim, true, ratelimit.Check{Rule: rule, Key: "new", Cost: 1}).Results[0].Limits, want)
	})
}

func TestAnOutageAdmitsNoCostThatNeedsAGrant(t *testing.T) {
	store := newMapStore()
	store.fail(errDown)
	lim := ratelimit.New(store, ratelimit.Options{})
	for policy := range ratelimit.OnStoreErrorLocal + 1 {
		window, month := newRule(ratelimit.FixedWindow, 0, time.Hour), quota(ratelimit.Limit{Calendar: ratelimit.CalendarMonth})
		window.OnStoreError, month.OnStoreError = policy, policy
		expect.Equal(t, "the verdict", take(t, lim, false, one(window)).Results[0].Verdict, ratelimit.TooCostly)
		if d, err := lim.Take(t.Context(), one(month)); (err != nil) != (policy == ratelimit.OnStoreErrorRefuse || policy == ratelimit.OnStoreErrorDefault) || err == nil && d.Allowed {
			t.Errorf("policy %d: %+v, %v", policy, d, err)
		}
		_, err := lim.Adjust(t.Context(), month, "", ratelimit.Adjustment{ID: "id", Kind: ratelimit.Grant, Units: 1})
		expect.Equal(t, "Adjust fails", errors.Is(err, ratelimit.ErrUnavailable), true)
	}
}

func TestARememberedRefusalEndsWithAGrantOrARenewal(t *testing.T) {
	proxy, lim, _ := proxied(t, ratelimit.Options{Now: func() time.Time { return time.Unix(1e9, 0) }})
	overdue := quota(ratelimit.Limit{Count: 1, ResetsAt: time.Now().Add(-time.Hour)})
	take(t, lim, true, one(overdue))
	for cost := range int64(2) { // limited, and too costly
		check := ratelimit.Check{Rule: overdue, Cost: cost + 1}
		want, before := take(t, lim, false, check).Results, proxy.Batches()
		expect.Equal(t, "the remembered refusal", take(t, lim, false, check).Results, want)
		expect.Equal(t, "scripts", proxy.Batches(), before)
		grant(t, lim, overdue, strconv.FormatInt(cost, 10), check.Cost)
		take(t, lim, true, check)
	}
	take(t, lim, false, one(overdue))
	take(t, lim, true, one(quota(ratelimit.Limit{Count: 1, ResetsAt: time.Now().Add(time.Hour)})))
}

func TestAnAdjustmentWhoseReplyIsLostCountsOnce(t *testing.T) {
	proxy, lim, direct := proxied(t, ratelimit.Options{})
	rule := quota(ratelimit.Limit{Calendar: ratelimit.CalendarMonth})
	proxy.LoseReply(1)
	got := grant(t, lim, rule, "id", 7)
	expect.Equal(t, "lost, duplicate and units", []any{proxy.Lost() == 1, got.Duplicate, got.Units}, []any{true, false, int64(7)})
	wantRemaining(t, direct, rule, 7)
}

func TestAnAdjustmentsIDIsAHashInAKeyOfItsOwn(t *testing.T) {
	client, namespace := redistest.Shared(t, "redis").Client(t), redistest.Namespace(t)
	lim, rule := ratelimit.New(newRedisStore(t, client, namespace), ratelimit.Options{}), quota(ratelimit.Limit{Calendar: ratelimit.CalendarMonth})
	for i := range 50 {
		grant(t, lim, rule, "invoice-"+strconv.Itoa(i), 1)
	}
	keys := client.Keys(t.Context(), namespace+":r1:*").Val()
	expect.Equal(t, "keys", len(keys), 51)
	for _, key := range keys {
		value := client.Get(t.Context(), key).Val()
		if strings.Contains(key+value, "invoice") || len(value) > 250+32*32 || client.TTL(t.Context(), key).Val() < 89*24*time.Hour {
			t.Errorf("%s is %q", key, value) // a key tells 32 grants apart, in 32 bytes each
		}
	}
}

func TestBadAdjustmentsAreInvalid(t *testing.T) {
	lim, rule := ratelimit.New(nil, ratelimit.Options{}), newRule(ratelimit.TokenBucket, 5, time.Hour)
	for want, a := range map[string]ratelimit.Adjustment{
		"ID":           {Kind: ratelimit.Charge, Units: 1},
		"Kind":         {ID: "id", Units: 1},
		"Units is 0":   {ID: "id", Kind: ratelimit.Charge},
		"Units is 2":   {ID: "id", Kind: ratelimit.Charge, Units: 2e15},
		"UntilUsed":    {ID: "id", Kind: ratelimit.Refund, Units: 1, UntilUsed: true},
		"fixed window": {ID: "id", Kind: ratelimit.Grant, Units: 1},
	} {
		if _, err := lim.Adjust(t.Context(), rule, "", a); !errors.Is(err, ratelimit.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: %v", a, err)
		}
	}
}
