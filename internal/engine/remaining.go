package engine

import (
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/ratelimit"
)

// A decision counts a call's reservations in full. What the call is told remains has
// its true cost in their place. Other calls since the decision are not seen.

// settledQuotas returns the quotas to report, with as much of the cost as is known.
func (c *call) settledQuotas(buffer []Quota) []Quota {
	for _, ch := range [...]*charge{&c.admitted, c.afterRead, c.reserved} {
		buffer = c.appendSettled(buffer, ch)
	}
	return TightestFirst(buffer)
}

func (c *call) appendSettled(quotas []Quota, ch *charge) []Quota {
	if !ch.granted() {
		return quotas
	}
	costs := ch.costs
	for i, check := range ch.checks {
		result := ch.decision.Results[i]
		switch {
		case check.Reserve && len(costs) > 0:
			result, costs = c.withExtra(check.Rule, result, costs[0]-check.Cost), costs[1:]
		case check.Metered && !check.Rule.Shadow:
			if m, ended := c.metering.find(ch.limits[i].Name); ended != nil || m.tally.spent.Load() > 0 {
				result = c.afterSpending(m)
			}
		}
		quotas = ch.appendResult(quotas, i, result)
	}
	return quotas
}

// withExtra returns result as it would be had the call taken extra units more, or fewer if that is negative.
func (c *call) withExtra(rule *ratelimit.Rule, result ratelimit.Result, extra int64) ratelimit.Result {
	if extra == 0 {
		return result
	}
	result.Limits = slices.Clone(result.Limits)
	for i := range result.Limits {
		u, limit := &result.Limits[i], rule.Limits[i]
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
			u.Reset = max(u.PeriodEnd.Sub(c.method.engine.now()), 0)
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

func (e *Engine) now() time.Time {
	if e.Now != nil {
		return e.Now()
	}
	return time.Now()
}

// A tally follows what a meter leaves of its budget.
type tally struct {
	spent atomic.Int64

	mu      sync.Mutex
	latest  ratelimit.Result // the latest that has read the counters
	counted int64            // the call's own units in it
}

func (t *tally) spend(units int64) {
	if t.spent.Load() < override.MaxCount {
		t.spent.Add(min(units, override.MaxCount))
	}
}

// reserved takes the answer to a reservation, before any of that is spent.
func (t *tally) reserved(result ratelimit.Result) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(result.Limits) > 0 && result.Verdict <= ratelimit.Limited {
		t.latest, t.counted = result, t.spent.Load()+result.Reserved
	}
}

// afterSpending returns the result of the meter's rule with only what was spent.
func (c *call) afterSpending(m *meter) ratelimit.Result {
	t := &m.tally
	t.mu.Lock()
	defer t.mu.Unlock()
	return c.withExtra(m.terms.Load().rule, t.latest, t.spent.Load()-t.counted)
}
