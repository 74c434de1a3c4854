package limiter_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/ratelimit"
)

// A faultyLink is a Limiter that reaches Redis through a proxy, and one that reaches it directly.
type faultyLink struct {
	*redistest.Proxy
	t           *testing.T
	lim, direct *ratelimit.Limiter
}

func newFaultyLink(t *testing.T) *faultyLink {
	t.Helper()
	endpoint, namespace := redistest.Shared(t, "redis"), redistest.Namespace(t)
	proxy, client := redistest.Through(t, endpoint)
	store, err := ratelimit.NewRedisStore(client, ratelimit.RedisOptions{Namespace: namespace, Logger: slog.New(slog.DiscardHandler)})
	expect.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	f := &faultyLink{proxy, t, ratelimit.New(store, ratelimit.Options{}), ratelimit.New(newRedisStore(t, endpoint.Client(t), namespace), ratelimit.Options{})}
	f.awaitRedis(true)
	takeWhenUp(t, f.lim, ratelimit.Check{Rule: named("probe", yearly(1, 0))}) // a quota's first call asks whether Redis evicts
	return f
}

func (f *faultyLink) awaitRedis(up bool) {
	f.t.Helper()
	expect.Await(f.t, fmt.Sprint("Redis to count as up: ", up), func() bool {
		_, err := f.lim.Inspect(f.t.Context(), named("probe", yearly(1, 0)), "")
		return (err == nil) == up && !errors.Is(err, ratelimit.ErrOverloaded)
	})
}

func (f *faultyLink) outage() {
	f.t.Helper()
	f.Refuse()
	f.awaitRedis(false)
}

func (f *faultyLink) used(rule *ratelimit.Rule, key string) int64 {
	f.t.Helper()
	result, err := f.direct.Inspect(f.t.Context(), rule, key)
	expect.NoError(f.t, err)
	return result.Limits[0].Used
}

func (f *faultyLink) awaitUsed(rule *ratelimit.Rule, key string, want int64) {
	f.t.Helper()
	expect.NoError(f.t, expect.Retry("the counter", func(context.Context) error {
		if got := f.used(rule, key); got != want {
			return fmt.Errorf("key %q has %d used, want %d", key, got, want)
		}
		return nil
	}))
}

func yearly(count int64, policy ratelimit.OnStoreError) *ratelimit.Rule {
	return &ratelimit.Rule{Name: "rule", Limits: []ratelimit.Limit{{Count: count, Calendar: ratelimit.CalendarYear}}, OnStoreError: policy}
}

// takeWhenUp repeats a call that a loaded machine has failed. That leaves no charge either.
func takeWhenUp(t *testing.T, lim *ratelimit.Limiter, check ratelimit.Check) (d *ratelimit.Decision) {
	t.Helper()
	expect.NoError(t, expect.Retry("an answer", func(ctx context.Context) (err error) {
		d, err = lim.Take(ctx, check)
		return err
	}))
	return d
}

func openMeter(t *testing.T, lim *ratelimit.Limiter, rule *ratelimit.Rule, key string, cost int64) *ratelimit.Meter {
	t.Helper()
	d := takeWhenUp(t, lim, ratelimit.Check{Rule: rule, Key: key, Cost: cost, Metered: true})
	if !d.Allowed {
		t.Fatalf("refused: %+v", d.Results)
	}
	return d.Results[0].Meter
}

func spends(ctx context.Context, m *ratelimit.Meter, units int64) bool {
	d, err := m.Spend(ctx, units)
	return err == nil && (d == nil || d.Allowed)
}

func inParallel(n int, f func(i int)) {
	var all errgroup.Group
	all.SetLimit(500)
	for i := range n {
		all.Go(func() error { f(i); return nil })
	}
	_ = all.Wait()
}

// Redis runs the call's script, but the answer comes late or never. The call goes on in the fallback.
func TestAChargeInDoubtIsCountedOnce(t *testing.T) {
	t.Parallel()
	rule := yearly(10_000, ratelimit.OnStoreErrorLocal)
	calls := map[string]func(*testing.T, *ratelimit.Limiter){
		"plain": func(t *testing.T, lim *ratelimit.Limiter) { takeWhenUp(t, lim, ratelimit.Check{Rule: rule, Cost: 10}) },
		"reserved": func(t *testing.T, lim *ratelimit.Limiter) {
			expect.NoError(t, takeWhenUp(t, lim, reserve(rule, 4000)).Settle(t.Context(), 10))
		},
		"metered": func(t *testing.T, lim *ratelimit.Limiter) {
			m := openMeter(t, lim, rule, "", 4000)
			expect.Equal(t, "spent", spends(t.Context(), m, 10), true)
			expect.NoError(t, m.Close(t.Context()))
		},
	}
	for name, call := range calls {
		for _, lost := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", lost ", lost), func(t *testing.T) {
				t.Parallel()
				f := newFaultyLink(t)
				f.HoldReplies()
				call(t, f.lim)
				expect.Await(t, "the charge in doubt", func() bool { return f.used(rule, "") > 0 })
				if lost {
					f.Refuse()
				}
				f.Restore()
				f.awaitRedis(true)
				f.awaitUsed(rule, "", 10)
				expect.NoError(t, f.lim.Close())
				expect.Equal(t, "used in the end", f.used(rule, ""), 10)
			})
		}
	}
}

func TestASettlementInDoubtIsAppliedOnce(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(*redistest.Proxy){"ran": (*redistest.Proxy).HoldReplies, "never ran": (*redistest.Proxy).Silence} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f, rule := newFaultyLink(t), yearly(10_000, 0)
			takeWhenUp(t, f.lim, ratelimit.Check{Rule: rule, Cost: 5000}) // so that a second refund would show
			d := takeWhenUp(t, f.lim, reserve(rule, 4000))
			fault(f.Proxy)
			expect.Equal(t, "it failed", errors.Is(d.Settle(t.Context(), 10), ratelimit.ErrUnavailable), true)
			f.Refuse()
			f.Restore()
			f.awaitUsed(rule, "", 5010)
			expect.NoError(t, f.lim.Close())
			expect.Equal(t, "used in the end", f.used(rule, ""), 5010)
		})
	}
}

func TestEveryCallThatEndsInAnOutageIsSettled(t *testing.T) {
	const calls = 12_000
	f, metered, reserved := newFaultyLink(t), named("metered", yearly(1e9, 0)), named("reserved", yearly(1e9, 0))
	meters, decisions := make([]*ratelimit.Meter, calls), make([]*ratelimit.Decision, calls)
	inParallel(calls, func(i int) {
		meters[i], decisions[i] = openMeter(t, f.lim, metered, "", 100), takeWhenUp(t, f.lim, reserve(reserved, 100))
	})
	f.outage()
	inParallel(calls, func(i int) {
		if !spends(t.Context(), meters[i], 1) || meters[i].Close(t.Context()) == nil || decisions[i].Settle(t.Context(), 1) == nil {
			t.Error("a call did not spend what it held, or did not notice the outage")
		}
	})
	f.Restore()
	f.awaitUsed(metered, "", calls)
	f.awaitUsed(reserved, "", calls)
}

func TestAKeyDoesNotGrowWithItsOpenCalls(t *testing.T) {
	client, namespace := redistest.Shared(t, "redis").Client(t), redistest.Namespace(t)
	lim, rule := ratelimit.New(newRedisStore(t, client, namespace), ratelimit.Options{}), yearly(1e9, 0)
	size := func() int64 {
		return client.StrLen(t.Context(), client.Keys(t.Context(), namespace+":r1:*").Val()[0]).Val()
	}
	openMeter(t, lim, rule, "", 100)
	want := size()
	inParallel(300, func(int) {
		openMeter(t, lim, rule, "", 100)
		take(t, lim, true, reserve(rule, 100))
	})
	expect.Equal(t, "bytes", size(), want)
	expect.NoError(t, lim.Close())
}

func TestTheFallbackKnowsOfCallsThatEndedInTheOutage(t *testing.T) {
	t.Parallel()
	for _, metered := range []bool{true, false} {
		f, rule := newFaultyLink(t), yearly(10_000, ratelimit.OnStoreErrorLocal)
		var ends []func() error
		for range 10 {
			d := takeWhenUp(t, f.lim, ratelimit.Check{Rule: rule, Cost: 1000, Metered: metered, Reserve: true})
			ends = append(ends, func() error {
				if m := d.Results[0].Meter; m != nil && spends(t.Context(), m, 10) {
					return m.Close(t.Context())
				}
				return d.Settle(t.Context(), 10)
			})
		}
		f.outage()
		for _, end := range ends {
			_ = end()
		}
		time.Sleep(300 * time.Millisecond) // attempts to repay must not bring the reservations back
		result := take(t, f.lim, true, ratelimit.Check{Rule: rule, Cost: 1000}).Results[0]
		expect.Equal(t, "used in the fallback", result.Limits[0].Used, 1100)
		f.Restore()
		f.awaitUsed(rule, "", 1100)
	}
}

func TestIdleStreamsHoldUpNoDebt(t *testing.T) {
	f, rule := newFaultyLink(t), yearly(50, ratelimit.OnStoreErrorLocal)
	f.outage()
	var meters [1000]*ratelimit.Meter
	inParallel(len(meters), func(i int) {
		meters[i] = openMeter(t, f.lim, rule, "idle"+strconv.Itoa(i), 10)
		spends(t.Context(), meters[i], 3)
	})
	inParallel(200, func(i int) { take(t, f.lim, true, ratelimit.Check{Rule: rule, Key: strconv.Itoa(i), Cost: 50}) })
	f.Restore()
	expect.Await(t, "the fallback to empty", func() bool { return inside(f.lim).FallbackKeys() == 0 })
	inParallel(200, func(i int) {
		expect.Equal(t, "a spent key", f.used(rule, strconv.Itoa(i)), 50)
		expect.Equal(t, "an open stream's key", f.used(rule, "idle"+strconv.Itoa(i)), 3)
	})
}

func TestCloseRepaysOrSaysWhatItLost(t *testing.T) {
	t.Parallel()
	for _, back := range []bool{true, false} {
		f, rule := newFaultyLink(t), yearly(1000, ratelimit.OnStoreErrorLocal)
		running, m := takeWhenUp(t, f.lim, ratelimit.Check{Rule: rule, Key: "reserved", Cost: 9, Reserve: true}), openMeter(t, f.lim, rule, "metered", 9)
		f.outage()
		inParallel(200, func(i int) { take(t, f.lim, true, ratelimit.Check{Rule: rule, Key: strconv.Itoa(i), Cost: 100}) })
		spends(t.Context(), m, 7)
		_ = running.Settle(t.Context(), 2)
		if !back {
			err := f.lim.Close()
			if text := fmt.Sprint(err); !errors.Is(err, ratelimit.ErrUnavailable) || !strings.Contains(text, "20007 units") || !strings.Contains(text, "1 settlements") {
				t.Errorf("Close returned %v", err)
			}
			continue
		}
		f.Restore()
		expect.NoError(t, f.lim.Close())
		inParallel(200, func(i int) { expect.Equal(t, "used", f.used(rule, strconv.Itoa(i)), 100) })
		expect.Equal(t, "of the running calls", [2]int64{f.used(rule, "reserved"), f.used(rule, "metered")}, [2]int64{2, 7})
	}
}

func TestIdleStreamsCannotSaveUpUnits(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		rule := waiting(ratelimit.NoWait, newRule(algorithm, 100, time.Second))
		var meters []*ratelimit.Meter
		for range 5 {
			d, err := lim.Take(t.Context(), ratelimit.Check{Rule: rule, Cost: 100, Metered: true})
			if expect.NoError(t, err); d.Allowed {
				meters = append(meters, d.Results[0].Meter)
			}
			time.Sleep(1100 * time.Millisecond)
		}
		spent := 0
		for _, m := range meters {
			for spends(t.Context(), m, 1) {
				spent++
			}
		}
		expect.Equal(t, "spent at once", spent, 100)
	}, allAlgorithms[:3]...)
}

func TestNoSpendIsRefusedForUnitsThatOthersDoNotUse(t *testing.T) {
	for replicas := 1; replicas <= 2; replicas++ {
		synctest.Test(t, func(t *testing.T) {
			store, rule := newMapStore(), yearly(5000, 0)
			lims := []*ratelimit.Limiter{ratelimit.New(store, ratelimit.Options{}), ratelimit.New(store, ratelimit.Options{})}
			large, small := openMeter(t, lims[0], rule, "", 100), openMeter(t, lims[replicas-1], rule, "", 1)
			var streams sync.WaitGroup
			stream := func(m *ratelimit.Meter, n int, units int64, pause time.Duration) {
				for i := range n {
					if time.Sleep(pause); !spends(t.Context(), m, units) {
						t.Errorf("on %d replicas, Spend %d of %d was refused", replicas, i+1, n)
						return
					}
				}
			}
			streams.Go(func() { stream(large, 34, 100, time.Second) })
			streams.Go(func() { stream(small, 1500, 1, 10*time.Millisecond) })
			streams.Wait()
			expect.NoError(t, errors.Join(large.Close(t.Context()), small.Close(t.Context())))
			wantRemaining(t, lims[0], rule, 100)
		})
	}
}

func TestALongStreamKeepsItsUnitsAndIsCountedAsItGoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, rule := newMapStore(), waiting(ratelimit.NoWait, yearly(100, 0))
		lim, other := ratelimit.New(store, ratelimit.Options{}), ratelimit.New(store, ratelimit.Options{})
		m := openMeter(t, lim, rule, "", 100)
		time.Sleep(10 * time.Minute)
		take(t, other, false, one(rule))
		expect.Equal(t, "spent", spends(t.Context(), m, 30), true)
		time.Sleep(time.Second)
		inside(lim).Die()
		time.Sleep(time.Minute)
		wantRemaining(t, other, rule, 70)
	})
}

func TestAQuotaFailsInAnOutageByDefault(t *testing.T) {
	store := newMapStore()
	store.fail(errDown)
	lim, hourly := ratelimit.New(store, ratelimit.Options{}), newRule(ratelimit.FixedWindow, 5, time.Hour)
	billing := &ratelimit.Rule{Name: "billing", Limits: []ratelimit.Limit{{Count: 5, ResetsAt: time.Now().Add(time.Hour)}}}
	for _, check := range []ratelimit.Check{one(yearly(5, 0)), one(billing), {Rule: hourly, Cost: 1, Metered: true}} {
		_, err := lim.Take(t.Context(), check)
		expect.Equal(t, fmt.Sprintf("%+v fails", check), errors.Is(err, ratelimit.ErrUnavailable), true)
	}
	expect.Equal(t, "a plain limit is degraded", take(t, lim, true, one(hourly)).Results[0].Degraded, true)
}

// A countingStore is a wrapper such as one for metrics.
type countingStore struct {
	ratelimit.Store
	calls atomic.Int64
}

func (s *countingStore) Apply(ctx context.Context, tx *ratelimit.Transaction) error {
	s.calls.Add(1)
	return s.Store.Apply(ctx, tx)
}

func TestAWrappedRedisStoreHasItsRefusalsRemembered(t *testing.T) {
	frozen := time.Now()
	store := &countingStore{Store: newRedisStore(t, redistest.Shared(t, "redis").Client(t), redistest.Namespace(t))}
	lim, rule := ratelimit.New(store, ratelimit.Options{Now: func() time.Time { return frozen }}), newRule(ratelimit.FixedWindow, 1, time.Hour)
	take(t, lim, true, one(rule))
	for range 100 {
		take(t, lim, false, one(rule))
	}
	expect.Equal(t, "transactions", store.calls.Load(), 2)
}

type panickingStore struct{}

func (*panickingStore) Apply(context.Context, *ratelimit.Transaction) error { panic("broken store") }

func TestAStoresPanicReachesTheCallerAndLeavesNoCharge(t *testing.T) {
	lim, sound, broken := ratelimit.New(nil, ratelimit.Options{}), newRule(ratelimit.FixedWindow, 5, time.Hour), named("broken", yearly(5, 0))
	broken.Store = &panickingStore{}
	for _, checks := range [][]ratelimit.Check{{one(sound), one(broken)}, {one(broken), one(sound)}, {one(broken)}} {
		func() {
			defer func() {
				expect.Equal(t, "the panic", strings.Contains(fmt.Sprint(recover()), "broken store"), true)
			}()
			_, _ = lim.Take(t.Context(), checks...)
		}()
		wantRemaining(t, lim, sound, 5)
	}
}

// busyKey has eight replicas charge one key flat out. It returns a ninth, and a function
// that stops the others and returns how many calls they were allowed.
func busyKey(t testing.TB, rule func(replica int) *ratelimit.Rule) (_ *ratelimit.Limiter, _ *redistest.Proxy, stop func() int64) {
	t.Helper()
	endpoint, namespace := redistest.Shared(t, "redis"), redistest.Namespace(t)
	var allowed atomic.Int64
	var stopping atomic.Bool
	var callers sync.WaitGroup
	for replica := range 8 {
		lim := ratelimit.New(newRedisStore(t, endpoint.Client(t), namespace), ratelimit.Options{})
		for range 8 {
			callers.Go(func() {
				for !stopping.Load() {
					if d, err := lim.Take(t.Context(), one(rule(replica))); err != nil {
						t.Error(err)
						return
					} else if d.Allowed {
						allowed.Add(1)
					}
				}
			})
		}
	}
	expect.Await(t, "traffic", func() bool { return allowed.Load() > 200 })
	proxy, client := redistest.Through(t, endpoint)
	proxy.Delay(0, time.Millisecond) // so that others surely write between its read and its write
	return ratelimit.New(newRedisStore(t, client, namespace), ratelimit.Options{}), proxy, func() int64 {
		stopping.Store(true)
		callers.Wait()
		return allowed.Load()
	}
}

func TestARewriteLandsOnAKeyThatEightReplicasAreCharging(t *testing.T) {
	const grants = 20
	rule := yearly(1e12, 0)
	lim, proxy, stop := busyKey(t, func(int) *ratelimit.Rule { return rule })
	for i := range grants {
		grant(t, lim, rule, strconv.Itoa(i), 1)
	}
	scripts, allowed := proxy.Batches(), stop()
	result, err := lim.Inspect(t.Context(), rule, "")
	expect.NoError(t, err)
	expect.Equal(t, "used and granted", [2]int64{result.Limits[0].Used, result.Limits[0].Granted}, [2]int64{allowed, grants})
	if scripts > 5*grants { // three each, unless a latch expires
		t.Errorf("%d grants took %d scripts", grants, scripts)
	}
}

func TestTwoVersionsTakeTurnsOnABusyKey(t *testing.T) {
	versions := []*ratelimit.Rule{newRule(ratelimit.FixedWindow, 1e9, time.Hour), newRule(ratelimit.SlidingWindow, 1e9, 2*time.Hour)}
	lim, _, stop := busyKey(t, func(replica int) *ratelimit.Rule { return versions[replica%2] })
	for i := range 20 {
		take(t, lim, true, one(versions[i%2]))
	}
	allowed := stop()
	for _, rule := range versions {
		wantRemaining(t, lim, rule, 1e9-allowed-20)
	}
}

func BenchmarkRewriteOnABusyKey(b *testing.B) {
	rule := yearly(1e12, 0)
	lim, _, stop := busyKey(b, func(int) *ratelimit.Rule { return rule })
	defer stop()
	var slowest time.Duration
	for i := 0; b.Loop(); i++ {
		began := time.Now()
		_, err := lim.Adjust(b.Context(), rule, "", ratelimit.Adjustment{ID: strconv.Itoa(i), Kind: ratelimit.Grant, Units: 1})
		expect.NoError(b, err)
		slowest = max(slowest, time.Since(began))
	}
	b.ReportMetric(float64(slowest.Microseconds())/1000, "slowest-ms")
}
