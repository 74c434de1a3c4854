package engine

import (
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/override"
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
				result = c.afterSpending(m, ended != nil)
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
	check ratelimit.Check
	spent atomic.Int64

	mu      sync.Mutex
	base    ratelimit.Result
	counted int64 // the call's own units in base
	// unsure says that counted is only the least that was reserved, since the meter may
	// have got less than it asked for. The limiter does not say how much.
	unsure bool
	latest ratelimit.Result // of a later reservation
}

func (t *tally) open(check ratelimit.Check, result ratelimit.Result, waited bool) {
	t.check, t.base, t.counted = check, result, 1
	tookTheRest := slices.ContainsFunc(result.Limits, func(u ratelimit.Usage) bool { return u.Remaining == 0 })
	switch {
	case waited || check.Cost <= 1:
	case tookTheRest:
		t.unsure = true
	default:
		t.counted = check.Cost
	}
}

func (t *tally) spend(units int64) {
	if t.spent.Load() < override.MaxCount {
		t.spent.Add(min(units, override.MaxCount))
	}
}

// reserved takes the answer to a later reservation.
func (t *tally) reserved(result ratelimit.Result) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case len(result.Limits) != len(t.base.Limits):
	case result.Verdict == ratelimit.Allowed:
		t.latest = result
	case result.Verdict == ratelimit.Limited: // so it counts just what was spent
		t.base, t.counted, t.unsure, t.latest = result, t.spent.Load(), false, ratelimit.Result{}
	}
}

// afterSpending returns the result of the meter's rule with only what was spent.
func (c *call) afterSpending(m *meter, closed bool) ratelimit.Result {
	t := &m.tally
	t.mu.Lock()
	base, counted, latest, unsure := t.base, t.counted, t.latest, t.unsure
	t.mu.Unlock()
	spent, rule := t.spent.Load(), m.terms.Load().rule
	if unsure && spent == t.check.Cost && latest.Limits == nil {
		counted = spent
	} else if unsure && !base.Degraded && closed {
		if current, err := c.method.engine.Limiter.Inspect(c.Context, rule, t.check.Key); err == nil {
			return current
		}
	}
	if unsure && latest.Limits == nil {
		counted = max(counted, spent)
	}
	result := c.withExtra(t.check.Rule, base, spent-counted)
	for i, u := range latest.Limits {
		if u.Remaining > result.Limits[i].Remaining { // room has come back meanwhile
			result.Limits = slices.Replace(slices.Clone(result.Limits), i, i+1, u)
		}
	}
	return result
}
