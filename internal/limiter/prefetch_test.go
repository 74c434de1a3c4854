package limiter_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/ratelimit"
)

func prefetching(count int64, per time.Duration) *ratelimit.Rule {
	rule := newRule(ratelimit.FixedWindow, count, per)
	rule.Prefetch = 100
	return rule
}

// A distantStore takes its time before and after each transaction.
type distantStore struct {
	*mapStore
	there, back atomic.Int64
}

func (s *distantStore) Apply(ctx context.Context, tx *ratelimit.Transaction) error {
	time.Sleep(time.Duration(s.there.Load()))
	defer time.Sleep(time.Duration(s.back.Load()))
	return s.mapStore.Apply(ctx, tx)
}

// A prefetchRig is two limiters on one store and a fake clock. Only lim is to prefetch.
type prefetchRig struct {
	*testing.T
	store             *distantStore
	lim, other        *ratelimit.Limiter
	fetched, returned atomic.Int64
}

func withPrefetch(t *testing.T, f func(r *prefetchRig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &prefetchRig{T: t, store: &distantStore{mapStore: newMapStore()}}
		r.lim, r.other = ratelimit.New(r.store, ratelimit.Options{}), ratelimit.New(r.store, ratelimit.Options{})
		inside(r.lim).ObservePrefetch(func(e limiter.PrefetchEvent) {
			r.fetched.Add(e.Fetched)
			r.returned.Add(e.Returned)
		})
		f(r)
		expect.NoError(t, errors.Join(r.lim.Close(), r.other.Close()))
	})
}

func (r *prefetchRig) trips() int {
	r.store.mu.Lock()
	defer r.store.mu.Unlock()
	return r.store.applied
}

// stockUp makes calls until the last has fetched a full stock, and returns their number.
func (r *prefetchRig) stockUp(rule *ratelimit.Rule) (calls int64) {
	r.Helper()
	for before := r.fetched.Load(); r.fetched.Load()-before < rule.Prefetch; calls++ {
		before = r.fetched.Load()
		take(r, r.lim, true, one(rule))
	}
	return calls
}

func (r *prefetchRig) wantCharged(rule *ratelimit.Rule, want int64) {
	r.Helper()
	result, err := r.other.Inspect(r.Context(), rule, "")
	expect.NoError(r, err)
	expect.Equal(r, "charged to "+rule.Name, result.Limits[0].Used, want)
}

func TestPrefetchSavesTripsAndCountsDown(t *testing.T) {
	withPrefetch(t, func(r *prefetchRig) {
		rule := prefetching(10_000, time.Hour)
		for i := range int64(10_000) {
			d, err := r.lim.Allow(r.Context(), rule, "")
			if expect.NoError(r, err); !d.Allowed || d.Results[0].Limits[0].Remaining != 9_999-i || d.Results[0].Limits[0].Used != i+1 {
				r.Fatalf("call %d: %+v", i, d.Results)
			}
		}
		expect.Equal(r, "the hint", take(r, r.lim, false, one(rule)).RetryAfter, time.Hour)
		if r.trips() > 200 {
			r.Errorf("%d trips", r.trips())
		}
	})
}

func TestColdKeysAreNotPrefetched(t *testing.T) {
	withPrefetch(t, func(r *prefetchRig) {
		rule := prefetching(10_000, time.Hour)
		call := func(key string) { take(r, r.lim, true, ratelimit.Check{Rule: rule, Key: key, Cost: 1}) }
		for i := range 1000 {
			call(strconv.Itoa(i))
			call(strings.Repeat("long", 300))
		}
		expect.Equal(r, "keys in memory", inside(r.lim).HotKeys(), 0)
		for range 20 {
			call("slow")
			time.Sleep(time.Second)
		}
		expect.Equal(r, "fetched", r.fetched.Load(), 0)
		rule = prefetching(0, time.Hour) // which spares the store
		rule.Limits[0].Exempt = true
		for i := range 2 * 10_100 {
			call(strconv.Itoa(i / 2))
		}
		expect.Equal(r, "busy keys in memory", inside(r.lim).HotKeys(), 10_000)
		time.Sleep(2 * time.Second)
		expect.Equal(r, "idle keys in memory", inside(r.lim).HotKeys(), 0)
	})
}

func TestUnusedUnitsGoBack(t *testing.T) {
	for name, end := range map[string]func(*prefetchRig, *ratelimit.Rule){
		"when idle": func(*prefetchRig, *ratelimit.Rule) { time.Sleep(time.Second) },
		"at Close":  func(r *prefetchRig, _ *ratelimit.Rule) { expect.NoError(r, r.lim.Close()) },
		"at Inspect": func(r *prefetchRig, rule *ratelimit.Rule) {
			_, err := r.lim.Inspect(r.Context(), rule, "")
			expect.NoError(r, err)
		},
	} {
		t.Run(name, func(t *testing.T) {
			withPrefetch(t, func(r *prefetchRig) {
				rule := prefetching(10_000, time.Hour)
				calls := r.stockUp(rule)
				r.wantCharged(rule, calls+99)
				end(r, rule)
				r.wantCharged(rule, calls)
				expect.Equal(r, "returned", r.returned.Load(), 99)
			})
		})
	}
}

func TestCloseAwaitsAFetchAndEndsPrefetching(t *testing.T) {
	withPrefetch(t, func(r *prefetchRig) {
		rule := prefetching(10_000, time.Hour)
		calls := r.stockUp(rule)
		take(r, r.lim, true, ratelimit.Check{Rule: rule, Cost: 99})
		r.store.back.Store(int64(10 * time.Millisecond))
		ctx, cancel := context.WithTimeout(r.Context(), time.Millisecond)
		defer cancel()
		d, err := r.lim.Take(ctx, one(rule)) // it leaves the fetch, and this store answers it all the same
		expect.NoError(r, errors.Join(err, d.Cancel(ctx), r.lim.Close()))
		r.wantCharged(rule, calls+99)
		take(r, r.lim, true, one(rule))
		r.wantCharged(rule, calls+100)
	})
}

func TestPrefetchedUnitsEndWithTheirWindow(t *testing.T) {
	soon := func() time.Time { return time.Now().Add(300 * time.Millisecond) }
	for name, limit := range map[string]func() ratelimit.Limit{
		"per":      func() ratelimit.Limit { return ratelimit.Limit{Count: 10_000, Per: 300 * time.Millisecond} },
		"billing":  func() ratelimit.Limit { return ratelimit.Limit{Count: 10_000, ResetsAt: soon()} },
		"calendar": func() ratelimit.Limit { return ratelimit.Limit{Count: 10_000, Calendar: ratelimit.CalendarHour} },
	} {
		t.Run(name, func(t *testing.T) {
			withPrefetch(t, func(r *prefetchRig) {
				time.Sleep(time.Hour - 300*time.Millisecond)
				rule := &ratelimit.Rule{Name: "rule", Prefetch: 100, Limits: []ratelimit.Limit{limit(), {Count: 50_000, Per: 48 * time.Hour}}}
				end, calls := soon(), r.stockUp(rule)
				take(r, r.lim, true, ratelimit.Check{Rule: rule, Cost: 99})
				r.store.back.Store(int64(200 * time.Millisecond)) // the reply's delay must not lengthen the stock's life
				take(r, r.lim, true, one(rule))
				r.store.back.Store(0)
				time.Sleep(time.Until(end))

				next := *rule
				next.Limits = []ratelimit.Limit{limit(), rule.Limits[1]}
				take(r, r.other, true, ratelimit.Check{Rule: &next, Cost: 10_000})
				take(r, r.lim, false, one(rule))
				result, err := r.other.Inspect(r.Context(), &next, "")
				expect.NoError(r, err)
				expect.Equal(r, "the new window", result.Limits[0].Used, 10_000)
				expect.Equal(r, "the long window", result.Limits[1].Used, calls+100+10_000)
			})
		})
	}
}

func TestNothingIsPrefetchedFromGrantsOrAnOverduePeriod(t *testing.T) {
	withPrefetch(t, func(r *prefetchRig) {
		granted, overdue := prefetching(5, time.Hour), named("overdue", prefetching(10_000, 0))
		overdue.Limits[0].ResetsAt = time.Now().Add(-time.Hour)
		_, err := r.lim.Adjust(r.Context(), granted, "", ratelimit.Adjustment{ID: "a", Kind: ratelimit.Grant, Units: 10_000})
		expect.NoError(r, err)
		for range 100 {
			take(r, r.lim, true, one(granted))
			take(r, r.lim, true, one(overdue))
		}
		expect.Equal(r, "fetched", r.fetched.Load(), 0)
	})
}

func TestAResetGetsNoRefund(t *testing.T) {
	withPrefetch(t, func(r *prefetchRig) {
		rule := prefetching(10_000, time.Hour)
		take(r, r.lim, true, one(rule))
		time.Sleep(5500 * time.Microsecond)
		r.stockUp(rule)
		expect.NoError(r, r.other.Reset(r.Context(), rule, "")) // in the millisecond of the fetch
		take(r, r.other, true, ratelimit.Check{Rule: rule, Cost: 500})
		time.Sleep(time.Second)
		r.wantCharged(rule, 500)

		r.stockUp(rule)
		expect.NoError(r, r.lim.Reset(r.Context(), rule, ""))
		expect.Equal(r, "after its own reset", take(r, r.lim, true, one(rule)).Results[0].Limits[0].Used, 1)
	})
}

func TestABusyLimiterMeetsAChargeWithinASecond(t *testing.T) {
	withPrefetch(t, func(r *prefetchRig) {
		rule := prefetching(10_000, time.Hour)
		r.stockUp(rule)
		_, err := r.other.Adjust(r.Context(), rule, "", ratelimit.Adjustment{ID: "a", Kind: ratelimit.Charge, Units: 10_000})
		expect.NoError(r, err)
		for range 7 {
			time.Sleep(100 * time.Millisecond)
			take(r, r.lim, true, one(rule))
		}
		time.Sleep(100 * time.Millisecond)
		take(r, r.lim, false, one(rule))
	})
}

func TestALimitersOwnChargeTakesHoldAtOnce(t *testing.T) {
	withPrefetch(t, func(r *prefetchRig) {
		rule := prefetching(10_000, time.Hour)
		calls := r.stockUp(rule)
		done, err := r.lim.Adjust(r.Context(), rule, "", ratelimit.Adjustment{ID: "a", Kind: ratelimit.Charge, Units: 10_000 - calls})
		expect.NoError(r, err)
		expect.Equal(r, "used", done.Result.Limits[0].Used, 10_000)
		take(r, r.lim, false, one(rule))
	})
}

func TestAChangedRuleIsNotServedFromTheStock(t *testing.T) {
	withPrefetch(t, func(r *prefetchRig) {
		calls := r.stockUp(prefetching(10_000, time.Hour))
		trips := r.trips()
		take(r, r.lim, true, one(prefetching(10_000, time.Hour)))
		expect.Equal(r, "trips for an equal rule", r.trips(), trips)
		lowered := prefetching(calls+2, time.Hour)
		take(r, r.lim, true, one(lowered)) // the stock is not in its way
		take(r, r.lim, false, one(lowered))
	})
}

func TestPrefetchIsAllOrNothingWithOtherRules(t *testing.T) {
	withPrefetch(t, func(r *prefetchRig) {
		rule, plain, outcome := prefetching(10_000, time.Hour), named("plain", newRule(0, 1, time.Hour)), named("outcome", newRule(0, 50, time.Hour))
		calls := r.stockUp(rule)
		checks := []ratelimit.Check{{Rule: rule, Cost: 7}, one(plain), reserve(outcome, 20)}
		expect.NoError(r, take(r, r.lim, true, checks...).Cancel(r.Context()))
		d := take(r, r.lim, true, checks...)
		expect.NoError(r, d.Settle(r.Context(), 3))
		units := map[int]int64{}
		for _, charge := range d.Charges() {
			units[charge.Check] += charge.Units
		}
		expect.Equal(r, "charges", units, map[int]int64{0: 7, 1: 1, 2: 3})
		d = take(r, r.lim, false, checks...)
		expect.Equal(r, "verdicts", fmt.Sprint(d.Results[0].Verdict, d.Results[1].Verdict, d.Results[2].Verdict), "allowed limited allowed")
		expect.Equal(r, "used, in the refusal", d.Results[0].Limits[0].Used, calls+7)
		r.wantCharged(rule, calls+99)

		late := take(r, r.lim, true, one(rule))
		time.Sleep(time.Second)
		expect.NoError(r, late.Cancel(r.Context()))
		r.wantCharged(rule, calls+7)
		r.wantCharged(plain, 1)
		r.wantCharged(outcome, 3)
	})
}

func TestACallThatWaitsIsChargedToTheWindowThatAdmitsIt(t *testing.T) {
	for name, wait := range map[string]time.Duration{"for a reservation": 0, "in a queue": time.Minute} {
		t.Run(name, func(t *testing.T) {
			withPrefetch(t, func(r *prefetchRig) {
				rule, slow := prefetching(10_000, time.Second), named("slow", waiting(wait, newRule(0, 1, 2*time.Second)))
				r.stockUp(rule)
				take(r, r.other, true, ratelimit.Check{Rule: slow, Cost: 1, Reserve: wait == 0})
				take(r, r.lim, true, one(rule), one(slow))
				r.wantCharged(rule, 1)
				r.wantCharged(slow, 1)
			})
		})
	}
}

func TestWaitQueuesOnlyWithoutRoom(t *testing.T) {
	withPrefetch(t, func(r *prefetchRig) {
		rule, start := prefetching(1000, time.Hour), time.Now()
		for range 1001 {
			expect.NoError(r, r.lim.Wait(r.Context(), rule, "", 1))
		}
		expect.Equal(r, "waited", time.Since(start), time.Hour)
		expect.Equal(r, "prefetched", r.fetched.Load() > 0, true)
	})
}

func TestTheFallbackIsNotPrefetchedFrom(t *testing.T) {
	withPrefetch(t, func(r *prefetchRig) {
		rule := prefetching(2000, time.Hour)
		calls := r.stockUp(rule)
		fetched := r.fetched.Load()
		r.store.fail(errDown)
		for i := range 2000 - calls {
			expect.Equal(r, "degraded", take(r, r.lim, true, one(rule)).Results[0].Degraded, i >= 99)
		}
		take(r, r.lim, false, one(rule))
		expect.Equal(r, "fetched", r.fetched.Load(), fetched)
		r.store.fail(nil)
		take(r, r.lim, false, one(rule))
		r.wantCharged(rule, 2000)
	})
}

func TestASmallPrefetchHoldsNoCallUp(t *testing.T) {
	withPrefetch(t, func(r *prefetchRig) {
		rule := prefetching(10_000, time.Hour)
		rule.Prefetch = 5
		r.stockUp(rule)
		r.store.back.Store(int64(10 * time.Millisecond))
		start, fetched := time.Now(), r.fetched.Load()
		var all sync.WaitGroup
		for range 100 {
			all.Go(func() { take(r, r.lim, true, one(rule)) })
		}
		all.Wait()
		expect.Equal(r, "took", time.Since(start), 10*time.Millisecond)
		expect.Equal(r, "fetched", r.fetched.Load()-fetched, 5)
	})
}

func TestPrefetchMistakes(t *testing.T) {
	withPrefetch(t, func(r *prefetchRig) {
		r.stockUp(prefetching(10_000, time.Hour))
		for want, change := range map[string]func(c *ratelimit.Check){
			"Prefetch is -1":      func(c *ratelimit.Check) { c.Rule.Prefetch = -1 },
			"want 0 to 1e15":      func(c *ratelimit.Check) { c.Rule.Prefetch = 1e15 + 1 },
			"needs a FixedWindow": func(c *ratelimit.Check) { c.Rule.Algorithm = ratelimit.TokenBucket },
			"Prefetch and Wait":   func(c *ratelimit.Check) { c.Rule.Wait = time.Second },
			"Prefetch and Ban":    func(c *ratelimit.Check) { c.Rule.Ban = time.Second },
			"cannot be reserved":  func(c *ratelimit.Check) { c.Reserve = true },
			"or metered":          func(c *ratelimit.Check) { c.Metered = true },
			"is negative":         func(c *ratelimit.Check) { c.Cost = -1 },
			"checked twice":       func(c *ratelimit.Check) { c.Key = "" },
			"rule: nil":           func(c *ratelimit.Check) { c.Rule = nil },
		} {
			c := ratelimit.Check{Rule: prefetching(10_000, time.Hour), Key: "other", Cost: 1}
			change(&c)
			if _, err := r.lim.Take(r.Context(), one(prefetching(10_000, time.Hour)), c); !errors.Is(err, ratelimit.ErrInvalid) || !strings.Contains(err.Error(), want) {
				r.Errorf("got %v, want %q", err, want)
			}
		}
	})
}

func TestOneLimiterAdmitsExactlyTheCount(t *testing.T) {
	for seed := range uint64(20) {
		withPrefetch(t, func(r *prefetchRig) {
			rule := prefetching(1000+int64(seed), time.Hour)
			r.store.there.Store(int64(time.Millisecond))
			var admitted, refused atomic.Int64
			var all sync.WaitGroup
			for caller := range 1 + 2*seed {
				all.Go(func() {
					for dice := rand.New(rand.NewPCG(seed, caller)); ; time.Sleep(time.Duration(dice.IntN(500)) * time.Microsecond) {
						cost := 1 + dice.Int64N(1+int64(seed%2)*30)
						d, err := r.lim.Take(r.Context(), ratelimit.Check{Rule: rule, Cost: cost})
						if err != nil || !d.Allowed {
							refused.CompareAndSwap(0, cost)
							return
						}
						admitted.Add(cost)
					}
				})
			}
			all.Wait()
			if left := rule.Limits[0].Count - admitted.Load(); left < 0 || left >= refused.Load() {
				r.Errorf("seed %d: a cost of %d was refused, and %d are left", seed, refused.Load(), left)
			}
		})
	}
}

// Replicas call with random costs, pauses, delays and cancellations. A plain count of what
// they admit must keep to each window, and be what the store has once they are idle.
func TestPrefetchAgainstAPlainCount(t *testing.T) {
	const replicas, per = 3, 200 * time.Millisecond
	for seed := range uint64(12) {
		synctest.Test(t, func(t *testing.T) {
			shared, start := newMapStore(), time.Now()
			rule := &ratelimit.Rule{Name: "rule", Prefetch: 10 + 5*int64(seed), Limits: []ratelimit.Limit{
				{Count: 1500 + 300*int64(seed), Per: time.Hour}, {Count: 300 + 40*int64(seed), Per: per},
			}}
			var mu sync.Mutex
			var total int64
			var fetched atomic.Int64
			windows := map[time.Time]int64{}
			var all sync.WaitGroup

			for replica := range uint64(replicas) {
				store := &distantStore{mapStore: shared}
				store.there.Store(int64(replica) * int64(time.Millisecond))
				lim := ratelimit.New(store, ratelimit.Options{})
				inside(lim).ObservePrefetch(func(e limiter.PrefetchEvent) { fetched.Add(e.Fetched) })
				call := func(dice *rand.Rand) {
					cost, sent := dice.Int64N(5), time.Now()
					d, err := lim.Take(t.Context(), ratelimit.Check{Rule: rule, Cost: cost})
					if err == nil && d.Allowed && dice.IntN(10) == 0 {
						time.Sleep(time.Duration(dice.IntN(30)) * time.Millisecond)
						err, cost = d.Cancel(t.Context()), 0
					}
					if err != nil {
						t.Error(err)
					} else if d.Allowed && cost > 0 {
						end := d.Results[0].Limits[1].PeriodEnd
						if !sent.Before(end) || time.Now().Before(end.Add(-per)) {
							t.Errorf("seed %d: a call at %v counts in the window that ends at %v", seed, sent.Sub(start), end.Sub(start))
						}
						mu.Lock()
						defer mu.Unlock()
						total, windows[end] = total+cost, windows[end]+cost
					}
				}
				for caller := range uint64(3) {
					dice := rand.New(rand.NewPCG(seed, replica*3+caller))
					all.Go(func() {
						for time.Since(start) < 1500*time.Millisecond {
							store.back.Store(int64(dice.IntN(3)) * int64(time.Millisecond))
							call(dice)
							time.Sleep(time.Duration(dice.IntN(8000)+max(dice.IntN(200)-197, 0)*300_000) * time.Microsecond)
						}
					})
				}
			}
			all.Wait()
			time.Sleep(time.Second + 10*time.Millisecond)
			wantRemaining(t, ratelimit.New(shared, ratelimit.Options{}), rule, rule.Limits[0].Count-total)
			for end, units := range windows {
				if units > rule.Limits[1].Count {
					t.Errorf("seed %d: %d units in the window that ends at %v", seed, units, end.Sub(start))
				}
			}
			if total > rule.Limits[0].Count || fetched.Load() == 0 {
				t.Errorf("seed %d: %d units admitted, %d fetched", seed, total, fetched.Load())
			}
		})
	}
}

func BenchmarkPrefetched(b *testing.B) {
	lim, rule := ratelimit.New(newMapStore(), ratelimit.Options{}), prefetching(1e15, time.Hour)
	rule.Prefetch = 1000
	b.ReportAllocs()
	for b.Loop() {
		if d, err := lim.Allow(b.Context(), rule, "key"); err != nil || !d.Allowed {
			b.Fatal(d, err)
		}
	}
}
