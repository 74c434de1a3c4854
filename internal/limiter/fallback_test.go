package limiter_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/ratelimit"
)

var errDown = errors.New("down")

func (m *mapStore) fail(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.broken = err
}

// With one replica, an outage changes no answer, and the store then has every count.
func TestTheFallbackGoesOnWhereTheStoreStopped(t *testing.T) {
	inBubble(t, func(t *testing.T, sound *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		for seed := range uint64(60) {
			dice, store := rand.New(rand.NewPCG(seed, 0)), newMapStore()
			// The process's clock is not the store's.
			lim := ratelimit.New(store, ratelimit.Options{Now: func() time.Time { return time.Now().Add(-7 * time.Hour) }})
			rule := named(strconv.FormatUint(seed, 10), newRule(algorithm, 6, time.Minute))
			rule.Limits = append(rule.Limits, ratelimit.Limit{Count: 40, Per: time.Hour})
			rule.Ban = time.Duration(dice.IntN(2)) * 3 * time.Minute
			for call := range 60 {
				if call == 25 {
					store.fail(errDown)
				}
				time.Sleep(time.Duration(dice.IntN(12_000)) * time.Millisecond)
				check := ratelimit.Check{Rule: rule, Cost: dice.Int64N(3)}
				want, err := sound.Take(t.Context(), check)
				expect.NoError(t, err)
				got := take(t, lim, want.Allowed, check)
				if got.RetryAfter != want.RetryAfter || got.Results[0].Verdict != want.Results[0].Verdict || got.Results[0].Degraded != (call >= 25) {
					t.Fatalf("seed %d, call %d: %+v, want %+v", seed, call, got.Results, want.Results)
				}
			}
			store.fail(nil)
			want, err := sound.Inspect(t.Context(), rule, "")
			expect.NoError(t, err)
			for range 2 { // the second time there is nothing to add
				_, err := lim.Inspect(t.Context(), rule, "")
				expect.NoError(t, err)
			}
			got, err := ratelimit.New(store, ratelimit.Options{}).Inspect(t.Context(), rule, "")
			expect.NoError(t, err)
			for i, usage := range got.Limits {
				// A sliding window keeps its latest slice together.
				if extra := usage.Used - want.Limits[i].Used; extra < 0 || extra > 0 && algorithm != ratelimit.SlidingWindow || extra > 2 {
					t.Fatalf("seed %d: the store has %+v, want %+v", seed, got.Limits, want.Limits)
				}
			}
			if inside(lim).FallbackKeys() != 0 {
				t.Fatalf("seed %d: the key is still in the fallback", seed)
			}
		}
	}, allAlgorithms...)
}

func TestAFloodOfKeysLeavesSpentOnesRemembered(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		store, rule := newMapStore(), newRule(algorithm, 5, time.Hour)
		lim := ratelimit.New(store, ratelimit.Options{MaxLocalKeys: 100})
		spent := func(i int) ratelimit.Check {
			return ratelimit.Check{Rule: rule, Key: "spent" + strconv.Itoa(i), Cost: 5}
		}
		for i := range 50 {
			take(t, lim, true, spent(i))
		}
		for i := range 5000 {
			take(t, lim, true, ratelimit.Check{Rule: rule, Key: strconv.Itoa(i), Cost: 1})
		}
		if store.fail(errDown); inside(lim).SeenKeys() != 100 {
			t.Errorf("%d keys are remembered", inside(lim).SeenKeys())
		}
		for i := range 50 {
			take(t, lim, false, spent(i))
		}
		if time.Sleep(time.Hour + 2*time.Second); inside(lim).SeenKeys()+inside(lim).FallbackKeys() != 0 {
			t.Errorf("%d and %d keys outlive their expiry", inside(lim).SeenKeys(), inside(lim).FallbackKeys())
		}
	}, allAlgorithms[:3]...)
}

func TestRedisGetsTheFallbacksCountsOnceWithoutAnotherCall(t *testing.T) {
	const keys = 600
	proxy, lim, direct := proxied(t, ratelimit.Options{})
	rule := newRule(ratelimit.FixedWindow, 5, time.Hour)
	each := func(f func(key string)) {
		var all sync.WaitGroup
		for i := range keys {
			all.Go(func() { f(strconv.Itoa(i)) })
		}
		all.Wait()
	}
	charge := func(key string) {
		if d, err := lim.Take(t.Context(), ratelimit.Check{Rule: rule, Key: key, Cost: 2}); err != nil || !d.Allowed {
			t.Errorf("%+v, %v", d, err)
		}
	}
	each(charge)
	proxy.Refuse()
	expect.Await(t, "the outage", func() bool {
		_, err := lim.Inspect(t.Context(), rule, "")
		return errors.Is(err, ratelimit.ErrUnavailable)
	})
	each(charge)
	proxy.Restore()
	proxy.LoseReply(6)
	expect.Await(t, "the fallback to empty", func() bool { return inside(lim).FallbackKeys() == 0 })
	each(func(key string) {
		if result, err := direct.Inspect(t.Context(), rule, key); err != nil || result.Limits[0].Used != 4 {
			t.Errorf("key %s: %+v, %v", key, result, err)
		}
	})
}

// An unsureStore loses the answer to one transaction, which it has applied.
type unsureStore struct {
	*mapStore
	loseIn atomic.Int64
}

func (s *unsureStore) Apply(ctx context.Context, tx *ratelimit.Transaction) error {
	if err := s.mapStore.Apply(ctx, tx); err != nil || s.loseIn.Add(-1) != 0 {
		return err
	}
	return errDown
}

func TestAPaymentInDoubtIsNotRepeated(t *testing.T) {
	store, rule := &unsureStore{mapStore: newMapStore()}, newRule(ratelimit.FixedWindow, 10, time.Hour)
	lim := ratelimit.New(store, ratelimit.Options{})
	store.fail(errDown)
	take(t, lim, true, ratelimit.Check{Rule: rule, Cost: 3})
	store.fail(nil)
	store.loseIn.Store(2) // the first is the question whether it is back
	if !take(t, lim, true, one(rule)).Results[0].Degraded {
		t.Fatal("no answer was lost")
	}
	take(t, lim, true, one(rule))
	wantRemaining(t, lim, rule, 5)
}

// A hookedStore calls after once, when a transaction has succeeded.
type hookedStore struct {
	ratelimit.Store
	after atomic.Pointer[func()]
}

func (s *hookedStore) Apply(ctx context.Context, tx *ratelimit.Transaction) error {
	if err := s.Store.Apply(ctx, tx); err != nil {
		return err
	}
	if after := s.after.Swap(nil); after != nil {
		(*after)()
	}
	return nil
}

// The Redis store retries a settlement that it could not send. It must leave a payment
// to the fallback, which sends that again itself.
func TestAPaymentThatWasNotSentArrivesOnce(t *testing.T) {
	proxy, client := redistest.Through(t, redistest.Shared(t, "redis"))
	store := &hookedStore{Store: newRedisStore(t, client, redistest.Namespace(t))}
	lim, direct := ratelimit.New(store, ratelimit.Options{}), ratelimit.New(store.Store, ratelimit.Options{})
	rule, control := newRule(ratelimit.FixedWindow, 10, time.Hour), named("control", newRule(ratelimit.FixedWindow, 1, time.Hour))
	reservation := take(t, direct, true, reserve(control, 1))
	outage := func() {
		proxy.Refuse()
		expect.Await(t, "the outage", func() bool {
			_, err := direct.Inspect(t.Context(), rule, "")
			return errors.Is(err, ratelimit.ErrUnavailable)
		})
	}
	outage()
	take(t, lim, true, ratelimit.Check{Rule: rule, Cost: 3})
	proxy.Restore()
	expect.Await(t, "Redis", remains(t, direct, rule, 10))

	store.after.Store(&outage) // between the check that Redis is back and the payment
	take(t, lim, true, one(rule))
	expect.Equal(t, "the refund is put off", errors.Is(reservation.Cancel(t.Context()), ratelimit.ErrUnavailable), true)
	proxy.Restore()
	expect.Await(t, "the store's retries", remains(t, direct, control, 1))
	time.Sleep(200 * time.Millisecond) // a retry of the payment would come at about the same time
	wantRemaining(t, lim, rule, 6)
}

func TestADamagedKeyLeavesTheCallsOtherRulesInRedis(t *testing.T) {
	client, namespace := redistest.Shared(t, "redis").Client(t), redistest.Namespace(t)
	lim := ratelimit.New(newRedisStore(t, client, namespace), ratelimit.Options{})
	damaged, sound := named("damaged", newRule(ratelimit.FixedWindow, 9, time.Hour)), newRule(ratelimit.FixedWindow, 2, time.Hour)
	damaged.Shadow, sound.OnStoreError = true, ratelimit.OnStoreErrorRefuse
	take(t, lim, true, one(damaged), one(sound))
	expect.NoError(t, client.Set(t.Context(), client.Keys(t.Context(), namespace+":r1:damaged:*").Val()[0], "x", time.Hour).Err())
	if d := take(t, lim, true, one(damaged), one(sound)); !d.Results[0].Degraded || d.Results[1].Degraded {
		t.Errorf("%+v", d.Results)
	}
	take(t, lim, false, one(damaged), one(sound))
}

// A running reservation keeps the key in the fallback from one outage to the next.
func TestASecondOutageStartsFromWhatTheStoreCountedBetween(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		store, rule := newMapStore(), newRule(algorithm, 100, time.Hour)
		lim := ratelimit.New(store, ratelimit.Options{})
		rule.Wait = ratelimit.NoWait
		store.fail(errDown)
		take(t, lim, true, ratelimit.Check{Rule: rule, Cost: 1, Reserve: true})
		store.fail(nil)
		take(t, lim, true, ratelimit.Check{Rule: rule, Cost: 97})
		store.fail(errDown)
		take(t, lim, true, ratelimit.Check{Rule: rule, Cost: 2})
		take(t, lim, false, one(rule))
		store.fail(nil)
		result, err := lim.Inspect(t.Context(), rule, "")
		expect.NoError(t, err)
		expect.Equal(t, "used in the store", result.Limits[0].Used, 99)
	}, allAlgorithms[:3]...)
}

func TestACallThatQueuedInTheFallbackIsAddedWhenItStarts(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		store, rule := newMapStore(), newRule(algorithm, 1, time.Minute)
		lim := ratelimit.New(store, ratelimit.Options{})
		rule.Wait = time.Hour
		take(t, lim, true, one(rule))
		store.fail(errDown)
		time.AfterFunc(time.Second, func() {
			store.fail(nil)
			_, _ = lim.Inspect(t.Context(), rule, "")
		})
		take(t, lim, true, one(rule))
		result, err := lim.Inspect(t.Context(), rule, "")
		expect.NoError(t, err)
		expect.Equal(t, "used in the store", result.Limits[0].Used, 1)
	}, allAlgorithms[:3]...)
}

// A hangingStore returns from one transaction only when its context ends.
type hangingStore struct {
	*mapStore
	hang atomic.Bool
}

func (s *hangingStore) Apply(ctx context.Context, tx *ratelimit.Transaction) error {
	if s.hang.Swap(false) {
		<-ctx.Done()
		return ctx.Err()
	}
	return s.mapStore.Apply(ctx, tx)
}

func TestARepaymentHangsNoLongerThanTheCallThatBeganIt(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		store, rule := &hangingStore{mapStore: newMapStore()}, newRule(algorithm, 5, time.Hour)
		lim := ratelimit.New(store, ratelimit.Options{})
		store.fail(errDown)
		take(t, lim, true, one(rule))
		store.fail(nil)
		store.hang.Store(true)
		brief, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		go func() { _, _ = lim.Take(brief, one(rule)) }()
		time.Sleep(time.Millisecond)
		result := take(t, lim, true, one(rule)).Results[0]
		expect.Equal(t, "degraded", result.Degraded, false)
		expect.Equal(t, "used", result.Limits[0].Used, 2)
	}, ratelimit.FixedWindow)
}
