package rate

import (
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/ratelimit"
)

// WithExtra returns result as it would be had the call taken extra units more, or fewer
// if that is negative.
func WithExtra(rule *ratelimit.Rule, result ratelimit.Result, extra int64, now func() time.Time) ratelimit.Result {
	if extra == 0 {
		return result
	}
	result.Limits = slices.Clone(result.Limits)
	for i := range result.Limits {
		u, limit, extra := &result.Limits[i], rule.Limits[i], extra
		if limit.Overage > 0 { // overage is the last to be used, and the first to come back
			beyond := min(max(extra-u.Remaining, 0), u.OverageLeft) - min(max(-extra, 0), limit.Overage-u.OverageLeft)
			u.Used, u.OverageLeft, extra = u.Used+beyond, u.OverageLeft-beyond, extra-beyond
			u.Overage = limit.Overage - u.OverageLeft
		}
		u.Granted += min(max(-extra, 0), max(u.Used-u.Count, 0)) // what grants paid for comes back first
		u.Used = max(u.Used+extra, 0)
		u.Remaining = min(max(u.Remaining-extra, 0), u.Count+u.Granted)
		u.Granted = min(u.Granted, u.Remaining)

		bucket := limit.Per != 0 && (rule.Algorithm == ratelimit.TokenBucket || rule.Algorithm == ratelimit.LeakyBucket)
		switch {
		case bucket:
			refill := float64(limit.Per) * float64(extra) / float64(max(limit.Count, 1))
			u.Reset = time.Duration(min(max(float64(u.Reset)+refill, 0), math.MaxInt64/2))
		case u.Used == 0:
			u.Reset = 0
		case u.Reset == 0 && !u.PeriodEnd.IsZero(): // the call had reserved nothing
			u.Reset = max(u.PeriodEnd.Sub(now()), 0)
		case u.Reset == 0:
			u.Reset = limit.Per
		}
		if bucket && rule.Algorithm == ratelimit.LeakyBucket { // which has room for one call, or none
			if u.Remaining = 0; u.Reset == 0 {
				u.Remaining = min(u.Count, 1)
			}
		}
	}
	return result
}

// A Tally follows how much of its budget a metered call has left. It is safe for concurrent use.
type Tally struct {
	spent atomic.Int64

	mu      sync.Mutex
	latest  ratelimit.Result // of the latest reservation that read the counters
	counted int64            // how many of the call's own units latest includes
}

// Spend adds units to what the call has spent.
func (t *Tally) Spend(units int64) {
	if t.spent.Load() < override.MaxCount {
		t.spent.Add(min(units, override.MaxCount))
	}
}

// HasSpent reports whether the call has spent anything.
func (t *Tally) HasSpent() bool { return t.spent.Load() > 0 }

// Reserved takes the answer to a reservation, before any of that reservation is spent.
func (t *Tally) Reserved(result ratelimit.Result) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(result.Limits) > 0 && result.Verdict <= ratelimit.Limited {
		t.latest, t.counted = result, t.spent.Load()+result.Reserved
	}
}

// Result returns the latest result, counting only what was spent and not what is reserved.
func (t *Tally) Result(rule *ratelimit.Rule, now func() time.Time) ratelimit.Result {
	t.mu.Lock()
	defer t.mu.Unlock()
	return WithExtra(rule, t.latest, t.spent.Load()-t.counted, now)
}
