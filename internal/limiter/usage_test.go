package limiter_test

import (
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/ratelimit"
)

func TestUsedGoesBeyondTheCount(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		rule := newRule(algorithm, 10, time.Hour)
		expect.NoError(t, take(t, lim, true, reserve(rule, 4)).Settle(t.Context(), 25))
		result, err := lim.Inspect(t.Context(), rule, "")
		if expect.NoError(t, err); result.Limits[0].Used != 25 || result.Limits[0].Remaining != 0 {
			t.Errorf("usage = %+v, want 25 used and none left", result.Limits[0])
		}
	}, ratelimit.FixedWindow, ratelimit.SlidingWindow, ratelimit.TokenBucket, ratelimit.LeakyBucket)
}

func TestBannedForLeavesOutTheWindow(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		rule := newRule(algorithm, 1, time.Hour)
		rule.Ban = 10 * time.Minute
		take(t, lim, true, one(rule))
		take(t, lim, false, one(rule))
		time.Sleep(time.Minute)
		if got := take(t, lim, false, one(rule)).Results[0]; got.BannedFor != 9*time.Minute || got.RetryAfter != 59*time.Minute {
			t.Errorf("result = %+v, want 9m of ban within a wait of 59m", got)
		}
	}, ratelimit.FixedWindow, ratelimit.TokenBucket)
}
