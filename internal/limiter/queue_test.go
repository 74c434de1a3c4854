package limiter_test

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/protoguard/protoguard/ratelimit"
)

func TestOneCallerCannotFillASharedQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sale := waiting(3*sec, newRule(ratelimit.LeakyBucket, 1, sec))
		perUser := named("per-user", newRule(ratelimit.FixedWindow, 1, time.Hour))
		c := crowd{lim: ratelimit.New(nil, ratelimit.Options{})}
		for _, user := range []string{"first", "bot", "bot", "bot", "second", "third"} {
			c.call(t.Context(), one(sale), ratelimit.Check{Rule: perUser, Key: user, Cost: 1})
		}
		c.want(t, 0, sec, -1, -1, 2*sec, 3*sec)
	})
}

func TestASecondQueueDoesNotBunchStarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		leaky := waiting(time.Minute, newRule(ratelimit.LeakyBucket, 1, sec))
		quota := waiting(time.Minute, named("quota", newRule(ratelimit.FixedWindow, 3, 10*sec)))
		c := crowd{lim: ratelimit.New(nil, ratelimit.Options{})}
		for range 6 {
			c.call(t.Context(), one(leaky), one(quota))
		}
		c.done.Wait()
		slices.Sort(c.starts) // those whom one window admits reach the leaky bucket together
		c.want(t, 0, sec, 2*sec, 10*sec, 11*sec, 12*sec)
	})
}

func TestHintToACancelledPlaceIsTrue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rule := waiting(time.Minute, newRule(ratelimit.LeakyBucket, 1, sec))
		c := crowd{lim: ratelimit.New(nil, ratelimit.Options{})}
		leaver, leave := context.WithCancel(t.Context())
		c.call(t.Context(), one(rule))
		c.call(leaver, one(rule))
		c.call(t.Context(), one(rule))
		leave()
		synctest.Wait()
		d, _ := c.lim.Allow(t.Context(), rule, "")
		time.Sleep(d.RetryAfter + time.Millisecond)
		if again, _ := c.lim.Allow(t.Context(), rule, ""); !again.Allowed {
			t.Errorf("after the hint of %v, refused again for %v", d.RetryAfter, again.RetryAfter)
		}
		c.done.Wait()
	})
}

func TestQueuedCallsAreNotCountedTwiceByAShortLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		leaky := waiting(time.Minute, newRule(ratelimit.LeakyBucket, 1, sec))
		perUser := ratelimit.Check{Rule: named("per-user", newRule(ratelimit.SlidingWindow, 1, sec/2)), Key: "steady", Cost: 1}
		c := crowd{lim: ratelimit.New(nil, ratelimit.Options{})}
		c.call(t.Context(), one(leaky))
		c.call(t.Context(), one(leaky), perUser)
		c.call(t.Context(), one(leaky), perUser)
		c.want(t, 0, sec, 2*sec)
	})
}

func TestTwoLeakyBucketsDoNotStarveACaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shared := waiting(30*sec, newRule(ratelimit.LeakyBucket, 10, sec))
		perUser := ratelimit.Check{Rule: waiting(30*sec, named("per-user", newRule(ratelimit.LeakyBucket, 1, sec))), Key: "u", Cost: 1}
		c := crowd{lim: ratelimit.New(nil, ratelimit.Options{})}
		var stop atomic.Bool
		var others sync.WaitGroup
		for range 3 { // keep the shared queue 300 ms long
			others.Go(func() {
				for !stop.Load() {
					_, _ = c.lim.Take(t.Context(), one(shared))
				}
			})
		}
		synctest.Wait()
		for range 5 {
			c.call(t.Context(), one(shared), perUser)
		}
		c.done.Wait()
		stop.Store(true)
		others.Wait()
		if slices.Contains(c.starts, -1) || slices.Max(c.starts) > 10*sec {
			t.Errorf("five calls at one a second started at %v (-1ns: refused)", c.starts)
		}
	})
}

func TestRightPasswordsBehindALeakyBucketAllSucceed(t *testing.T) {
	_, _, lim := proxied(t, ratelimit.Options{})
	leaky := waiting(10*sec, named("leaky", newRule(ratelimit.LeakyBucket, 50, sec)))
	wrong := ratelimit.Check{Rule: named("wrong", newRule(ratelimit.FixedWindow, 5, 15*time.Minute)), Key: "u", Cost: 1, Reserve: true}
	var refused, hint atomic.Int64
	var all sync.WaitGroup
	for range 40 {
		all.Go(func() {
			d, err := lim.Take(t.Context(), one(leaky), wrong)
			switch {
			case err != nil:
				t.Error(err)
			case d.Allowed:
				_ = d.Settle(t.Context(), 0)
			default:
				refused.Add(1)
				hint.Store(int64(d.RetryAfter))
			}
		})
	}
	if all.Wait(); refused.Load() > 0 {
		t.Errorf("%d of 40 right passwords were refused, with a hint of %v", refused.Load(), time.Duration(hint.Load()))
	}
}
