package limiter_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/ratelimit"
)

func waiting(wait time.Duration, rule *ratelimit.Rule) *ratelimit.Rule {
	rule.Wait = wait
	return rule
}

// A crowd makes calls in a known order, and notes when each one starts.
type crowd struct {
	lim    *ratelimit.Limiter
	began  time.Time
	mu     sync.Mutex
	starts []time.Duration // -1: refused; -2: failed
	done   sync.WaitGroup
}

func (c *crowd) call(ctx context.Context, checks ...ratelimit.Check) {
	c.mu.Lock()
	i := len(c.starts)
	if c.starts = append(c.starts, -1); i == 0 {
		c.began = time.Now()
	}
	c.mu.Unlock()
	c.done.Go(func() {
		d, err := c.lim.Take(ctx, checks...)
		c.mu.Lock()
		defer c.mu.Unlock()
		if err != nil {
			c.starts[i] = -2
		} else if d.Allowed {
			c.starts[i] = time.Since(c.began)
		}
	})
	synctest.Wait()
}

func (c *crowd) want(t *testing.T, starts ...time.Duration) {
	t.Helper()
	if c.done.Wait(); !slices.Equal(c.starts, starts) {
		t.Fatalf("calls started at %v, want %v", c.starts, starts)
	}
}

const sec = time.Second

func TestQueueServesInOrderWithOneRoundTripEach(t *testing.T) {
	for algorithm, want := range [][]time.Duration{
		ratelimit.FixedWindow:   {0, 0, 2 * sec, 2 * sec, -1, -1},
		ratelimit.SlidingWindow: {0, 0, 2 * sec, 2 * sec, -1, -1},
		ratelimit.TokenBucket:   {0, 0, sec, 2 * sec, 3 * sec, -1},
		ratelimit.LeakyBucket:   {0, sec, 2 * sec, 3 * sec, -1, -1},
	} {
		synctest.Test(t, func(t *testing.T) {
			store := newMapStore()
			c := crowd{lim: ratelimit.New(store, ratelimit.Options{})}
			for range want {
				c.call(t.Context(), one(waiting(3*sec, newRule(allAlgorithms[algorithm], 2, 2*sec))))
			}
			if c.want(t, want...); store.applied != len(want) {
				t.Errorf("%d calls reached the store %d times", len(want), store.applied)
			}
		})
	}
}

func TestCallThatWouldMissItsDeadlineIsRefusedAtOnceAndNotBanned(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		rule := waiting(time.Minute, newRule(algorithm, 1, 10*sec))
		rule.Ban = time.Hour
		take(t, lim, true, one(rule))
		ctx, cancel := context.WithTimeout(t.Context(), 9*sec)
		defer cancel()
		start := time.Now()
		if err := lim.Wait(ctx, rule, "", 1); !errors.Is(err, ratelimit.ErrLimited) || time.Since(start) != 0 {
			t.Fatalf("after %v: %v", time.Since(start), err)
		}
		if d := take(t, lim, true, one(rule)); d.Waited != 10*sec {
			t.Fatalf("the next call waited %v", d.Waited)
		}
	}, allAlgorithms...)
}

func TestPlaceInTheMiddleGoesToTheNextCaller(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		c, check := crowd{lim: lim}, one(waiting(time.Minute, newRule(algorithm, 1, sec)))
		leaver, leave := context.WithCancel(t.Context())
		c.call(t.Context(), check)
		c.call(leaver, check)
		c.call(t.Context(), check)
		leave()
		synctest.Wait()
		c.call(t.Context(), check)
		c.call(t.Context(), check)
		c.want(t, 0, -2, 2*sec, sec, 3*sec)
	}, allAlgorithms...)
}

// A slowStore takes a second over each transaction once it is told to.
type slowStore struct {
	*mapStore
	slow atomic.Bool
}

func (s *slowStore) Apply(ctx context.Context, tx *ratelimit.Transaction) error {
	if s.slow.Load() {
		time.Sleep(sec)
	}
	return s.mapStore.Apply(ctx, tx)
}

func TestStopWaitingReturnsOnceTheWaitersAreRefunded(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		store := &slowStore{mapStore: newMapStore()}
		lim, other := ratelimit.New(store, ratelimit.Options{}), ratelimit.New(store.mapStore, ratelimit.Options{})
		queue := waiting(10*time.Hour, newRule(algorithm, 1, time.Hour))
		perUser := ratelimit.Check{Rule: named("user", newRule(ratelimit.FixedWindow, 5, 24*time.Hour)), Key: "u", Cost: 1}
		take(t, lim, true, one(queue))
		c := &crowd{lim: lim}
		c.call(t.Context(), one(queue), perUser)
		used := func() int64 {
			result, err := other.Inspect(t.Context(), perUser.Rule, perUser.Key)
			expect.NoError(t, err)
			return result.Limits[0].Used
		}
		expect.Equal(t, "charged while it waits", used(), 1)

		store.slow.Store(true)
		lim.StopWaiting()
		expect.Equal(t, "charged after StopWaiting", used(), 0)
		// A shadow rule takes a place without waiting for it, and this one can reach only the first.
		next := *queue
		next.Wait, next.Shadow = 90*time.Minute, true
		expect.Equal(t, "the waiter's place", take(t, other, true, one(&next)).Results[0].Verdict, ratelimit.Allowed)
		c.want(t, -2)

		store.slow.Store(false)
		_, err := lim.Take(t.Context(), one(queue))
		expect.Equal(t, "a later call that must wait fails", errors.Is(err, ratelimit.ErrUnavailable), true)
		take(t, lim, true, perUser)
		lim.StopWaiting()
	}, allAlgorithms...)
}

func TestQueueIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := crowd{lim: ratelimit.New(nil, ratelimit.Options{MaxWaiters: 2})}
		check := one(waiting(time.Hour, newRule(ratelimit.LeakyBucket, 1, sec)))
		for range 5 {
			c.call(t.Context(), check)
		}
		time.Sleep(sec)
		synctest.Wait()
		c.call(t.Context(), check)
		c.want(t, 0, sec, 2*sec, -1, -1, 3*sec)
	})
}

func TestOneKeysQueueHoldsUpNoOtherKey(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		perUser, global := waiting(time.Minute, newRule(algorithm, 1, 10*sec)), named("global", newRule(ratelimit.SlidingWindow, 2, time.Hour))
		c := crowd{lim: lim}
		for _, user := range []string{"greedy", "greedy", "other"} {
			c.call(t.Context(), ratelimit.Check{Rule: perUser, Key: user, Cost: 1}, one(global))
		}
		// When the queued call's turn comes, the global limit is full, and refuses it.
		c.want(t, 0, -1, 0)
		take(t, lim, true, ratelimit.Check{Rule: newRule(algorithm, 1, 10*sec), Key: "greedy", Cost: 1})
	}, allAlgorithms...)
}

func TestCallWaitsForReservations(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		rule := newRule(algorithm, 1, time.Hour)
		rule.Ban = time.Hour
		running := take(t, lim, true, reserve(rule, 1))
		c := crowd{lim: lim}
		c.call(t.Context(), reserve(rule, 1))
		c.call(t.Context(), reserve(rule, 1))
		time.Sleep(3 * sec)
		expect.NoError(t, running.Settle(t.Context(), 0))
		c.want(t, 3*sec, -1)
		if waited := time.Since(c.began); waited != 10*sec {
			t.Errorf("the last call gave up after %v", waited)
		}

		rule = waiting(ratelimit.NoWait, rule)
		if d := take(t, lim, false, one(rule)); d.Waited != 0 || d.Results[0].Verdict != ratelimit.Limited {
			t.Errorf("with NoWait, and no ban for what may yet be given back: %+v", d)
		}
		time.Sleep(time.Minute) // the holder is presumed dead
		if d := take(t, lim, false, one(newRule(algorithm, 1, time.Hour))); d.Waited != 0 {
			t.Errorf("waited %v for a stale reservation", d.Waited)
		}
	}, allAlgorithms...)
}

func TestWaitingForAnotherReplicasReservationIsQuietAndEndsBeforeTheDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, rule := newMapStore(), newRule(ratelimit.FixedWindow, 1, time.Hour)
		running := take(t, ratelimit.New(store, ratelimit.Options{}), true, reserve(rule, 1))
		c := crowd{lim: ratelimit.New(store, ratelimit.Options{})}
		ctx, cancel := context.WithTimeout(t.Context(), 2*sec)
		defer cancel()
		for range 50 {
			c.call(ctx, reserve(rule, 1))
		}
		time.Sleep(sec)
		store.mu.Lock()
		polls := store.applied
		store.mu.Unlock()
		expect.NoError(t, running.Settle(t.Context(), 0))
		c.done.Wait()
		if polls > 30 || c.starts[0] < sec || c.starts[0] > sec+50*time.Millisecond || slices.Contains(c.starts, -2) {
			t.Errorf("%d polls in a second; calls started at %v", polls, c.starts)
		}
	})
}

func TestShadowRuleNeverDelays(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		rule := waiting(time.Minute, newRule(algorithm, 1, time.Minute))
		rule.Shadow = true
		start := time.Now()
		take(t, lim, true, one(rule))
		take(t, lim, true, one(rule))
		if d := take(t, lim, true, reserve(rule, 1)); d.Results[0].Verdict != ratelimit.Limited || time.Since(start) != 0 {
			t.Errorf("after %v: %+v", time.Since(start), d.Results)
		}
	}, allAlgorithms...)
}

func TestLineForReservationsIsBoundedAndInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lim, rule := ratelimit.New(nil, ratelimit.Options{MaxWaiters: 2}), newRule(ratelimit.FixedWindow, 10, time.Hour)
		for range 2 { // those who have left take up no room
			running, c := take(t, lim, true, reserve(rule, 5)), crowd{lim: lim}
			c.call(t.Context(), reserve(rule, 6))
			c.call(t.Context(), one(rule)) // would fit, but may not overtake
			c.call(t.Context(), reserve(rule, 6))
			time.Sleep(sec)
			expect.NoError(t, running.Settle(t.Context(), 0))
			c.want(t, sec, sec, -1)
			expect.NoError(t, lim.Reset(t.Context(), rule, ""))
		}
	})
}

func TestWaitForReservationsEndsWhenRoomComesBack(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		const per = 1003 * time.Millisecond // between two polls
		rule := newRule(algorithm, 1, per)
		take(t, lim, true, reserve(rule, 1))
		c := crowd{lim: lim}
		c.call(t.Context(), one(rule))

		shadow := *rule
		shadow.Shadow = true
		c.call(t.Context(), one(&shadow)) // stands in no line
		c.want(t, per, 0)
	}, allAlgorithms...)
}

func TestAllowNeverWaits(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		for _, reserved := range []bool{false, true} {
			rule := waiting(time.Minute, newRule(algorithm, 1, sec))
			take(t, lim, true, ratelimit.Check{Rule: rule, Cost: 1, Reserve: reserved})
			if d, err := lim.Allow(t.Context(), rule, ""); err != nil || d.Allowed || d.Waited != 0 {
				t.Fatalf("%+v, %v", d, err)
			}
			time.Sleep(sec)
		}
	}, allAlgorithms...)
}

func TestWaitIsForAllOfACallsQueuesTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first := waiting(5*sec, newRule(ratelimit.LeakyBucket, 1, 3*sec))
		second := waiting(5*sec, named("second", newRule(ratelimit.LeakyBucket, 1, 4*sec)))
		c := crowd{lim: ratelimit.New(nil, ratelimit.Options{})}
		c.call(t.Context(), one(first))
		c.call(t.Context(), one(first), one(second)) // its turn comes at 3s; second has room at 6s
		time.Sleep(2 * sec)
		c.call(t.Context(), one(second))
		c.want(t, 0, -1, 2*sec)
	})
}
