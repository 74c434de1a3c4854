package policy

import (
	"time"

	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/ground/duration"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

// RateLimit is a compiled protoguard.v1.RateLimit.
type RateLimit struct {
	Rule
	// Algorithm and OnStoreError are never UNSPECIFIED.
	Algorithm    protoguardv1.Algorithm
	OnStoreError protoguardv1.OnStoreError
	Limits       []*Limit
	// WaitSet says that the rule sets wait. With "0s" a call never waits. Without wait, it still
	// waits for running calls to settle their reservations.
	Wait    time.Duration
	WaitSet bool
	Ban     time.Duration
	Shadow  bool
	Shared  bool
	// EachMessage is false on a unary method, and never true with Outcome.
	EachMessage bool
	// Outcome says that the cost is reserved, then settled with FinalCost or, if
	// Metered is set too, with what the handler has spent.
	Outcome bool
	Metered bool
	// Quota says that some limit has a Period. Only calls whose handler runs count.
	Quota bool
	// Prefetch is zero unless the rule is a fixed window with no Wait, Ban or Outcome.
	Prefetch int64
	// TrackTop allows the values of the busiest keys to be stored.
	TrackTop bool

	// SpendSource is the text of the expression that Spend evaluates, if any.
	SpendSource string
	// Labels has the text of each label's expression, by its name.
	Labels map[string]string
	// NotifyAt has the longest limit's thresholds in percent, rising.
	NotifyAt []int64

	cost, countIf, finalCost, spend *expr.Expression
	labelNames                      []string
	labels                          expr.Key
}

// Limit is a compiled protoguard.v1.Limit.
type Limit struct {
	// Count is zero where CountFrom, the expression's text, is set.
	Count     int64
	CountFrom string
	// Exactly one of Per and Period is set. Period is "hour", "day", "week", "month"
	// or "year" for a calendar, and "billing" for resets_at.
	Per    time.Duration
	Period string
	// Location is a calendar's time zone, and nil for other limits.
	Location *time.Location
	// ResetsAt is the text of the expression that PeriodEnd evaluates, if any.
	ResetsAt string
	// StartsAt and OverageFrom are the texts of those expressions, if any.
	StartsAt, OverageFrom string
	// Burst is zero where it follows the count.
	Burst int64
	// Message is the limit's own, or else the rule's.
	Message string
	// Varies says that its count, period, overage or exemption depends on the call.
	Varies bool

	countFrom, resetsAt, startsAt, overageFrom *expr.Expression
	allow                                      allowlist
}

// Key returns the key of the counter that the call draws on.
func (r *RateLimit) Key(call expr.Call) (string, error) { return r.key.Build(call) }

// Cost returns what the call takes on admission, from 0 to 10^15.
func (r *RateLimit) Cost(call expr.Call) (int64, error) {
	if r.cost == nil {
		return 1, nil
	}
	cost, err := r.cost.Units(call)
	if cost > expr.MaxUnits {
		return 0, r.cost.Fail("the value is above 10^15")
	}
	return cost, err
}

// FinalCost returns what a finished call is charged: 0 where count_if is false,
// else final_cost (at most 10^15), else reserved. With an error it returns
// reserved, because a call of unknown outcome counts.
func (r *RateLimit) FinalCost(call expr.Call, reserved int64) (int64, error) {
	if r.countIf != nil {
		counts, err := r.countIf.Bool(call)
		if err != nil {
			return reserved, err
		}
		if !counts {
			return 0, nil
		}
	}
	if r.finalCost == nil {
		return reserved, nil
	}
	cost, err := r.finalCost.Units(call)
	if err != nil {
		return reserved, err
	}
	return min(cost, expr.MaxUnits), nil
}

// LateInputs returns what count_if, final_cost and spend read. The handler, which runs
// before them, could change that.
func (r *RateLimit) LateInputs() expr.Inputs { return expr.InputsOf(r.countIf, r.finalCost, r.spend) }

// Resolve returns the limit's count for the call, at most 10^15, and whether
// its allowlist exempts the call. For an exempt call, count is Count.
func (l *Limit) Resolve(call expr.Call) (count int64, exempt bool, err error) {
	exempt, err = l.allow.matches(call)
	if exempt || err != nil || l.countFrom == nil {
		return l.Count, exempt, err
	}
	count, err = l.countFrom.Units(call)
	return min(count, expr.MaxUnits), false, err
}

// PeriodEnd returns what resets_at gives for the call, which is after 1970. For
// a limit without resets_at it returns the zero Time.
func (l *Limit) PeriodEnd(call expr.Call) (time.Time, error) {
	if l.resetsAt == nil {
		return time.Time{}, nil
	}
	return l.resetsAt.Time(call)
}

// PeriodStart returns what starts_at gives for a call whose period ends at end, or else the zero Time.
func (l *Limit) PeriodStart(call expr.Call, end time.Time) (time.Time, error) {
	if l.startsAt == nil {
		return time.Time{}, nil
	}
	start, err := l.startsAt.Time(call)
	if err == nil && !start.Before(end) {
		return start, l.startsAt.Fail("the period does not start before resets_at")
	}
	return start, err
}

// Overage returns what overage_from gives for the call, at most 10^15, or else zero.
func (l *Limit) Overage(call expr.Call) (int64, error) {
	if l.overageFrom == nil {
		return 0, nil
	}
	units, err := l.overageFrom.Units(call)
	return min(units, expr.MaxUnits), err
}

// Spends reports whether the rule has `spend`.
func (r *RateLimit) Spends() bool { return r.spend != nil }

// Spend returns what a response message costs.
func (r *RateLimit) Spend(call expr.Call) (int64, error) { return r.spend.Units(call) }

// LabelValues returns the rule's labels for a call, or nil if it has none.
func (r *RateLimit) LabelValues(call expr.Call) (map[string]string, error) {
	if len(r.labels) == 0 {
		return nil, nil
	}
	values, err := r.labels.Values(call)
	labels := make(map[string]string, len(values))
	for i, value := range values {
		labels[r.labelNames[i]] = value
	}
	return labels, err
}

// periodLengths compares periods with each other and with a Per. A billing period is the longest of all.
var periodLengths = map[string]time.Duration{
	duration.Hour: time.Hour, duration.Day: 24 * time.Hour, duration.Week: 7 * 24 * time.Hour, duration.Month: 31 * 24 * time.Hour,
	duration.Year: 366 * 24 * time.Hour, duration.Billing: 2 * maxDuration,
}

// LongestIndex returns the index of the limit that grants, overage and billing apply to, as the limiter chooses it.
func (r *RateLimit) LongestIndex() (longest int) {
	length := func(l *Limit) time.Duration { return max(l.Per, periodLengths[l.Period]+1) }
	for i, l := range r.Limits {
		if length(l) > length(r.Limits[longest]) {
			longest = i
		}
	}
	return longest
}

// Longest returns the limit at LongestIndex.
func (r *RateLimit) Longest() *Limit { return r.Limits[r.LongestIndex()] }
