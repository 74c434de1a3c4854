// Package rate translates between a compiled rate limit and the limiter: from a call to
// the limiter's check, and from its result to the quotas that callers are told.
package rate

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/engine/safeguard"
	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/ground/duration"
	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/internal/policy"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
	"github.com/protoguard/protoguard/ratelimit"
)

var algorithms = map[protoguardv1.Algorithm]ratelimit.Algorithm{
	protoguardv1.Algorithm_ALGORITHM_FIXED_WINDOW:   ratelimit.FixedWindow,
	protoguardv1.Algorithm_ALGORITHM_SLIDING_WINDOW: ratelimit.SlidingWindow,
	protoguardv1.Algorithm_ALGORITHM_TOKEN_BUCKET:   ratelimit.TokenBucket,
	protoguardv1.Algorithm_ALGORITHM_LEAKY_BUCKET:   ratelimit.LeakyBucket,
}

var storeErrorPolicies = map[protoguardv1.OnStoreError]ratelimit.OnStoreError{
	protoguardv1.OnStoreError_ON_STORE_ERROR_LOCAL:  ratelimit.OnStoreErrorLocal,
	protoguardv1.OnStoreError_ON_STORE_ERROR_ALLOW:  ratelimit.OnStoreErrorAllow,
	protoguardv1.OnStoreError_ON_STORE_ERROR_REFUSE: ratelimit.OnStoreErrorRefuse,
}

var calendars = map[string]ratelimit.Calendar{
	duration.Hour:  ratelimit.CalendarHour,
	duration.Day:   ratelimit.CalendarDay,
	duration.Week:  ratelimit.CalendarWeek,
	duration.Month: ratelimit.CalendarMonth,
	duration.Year:  ratelimit.CalendarYear,
}

// unknownEnd stands for resets_at where there is no call to evaluate it for. It
// neither begins nor renews a period.
var unknownEnd = time.Unix(0, 0)

// A Limit is a rate limit of one method, both as it was declared and as the limiter knows it.
type Limit struct {
	*policy.RateLimit
	// Bound is the limiter's rule, before overrides and without what depends on the call:
	// its count is zero for count_from, and its end is unknownEnd for resets_at.
	Bound *ratelimit.Rule

	// Billed says that someone may pay for the units, so that no override stops their counting.
	Billed bool
	// Varies says that some count, period or exemption depends on the call.
	Varies bool
	// Provisional says that a later limit may refund the charge, and that other calls
	// could be refused because of it until then.
	Provisional bool
	Safeguard   *safeguard.Safeguard // nil for most
	// ReadLate is what the rule reads of the call after the handler has run.
	ReadLate expr.Inputs
}

// Bind ties a rule of plan to a store. Nil means the limiter's own.
func Bind(plan *policy.Plan, r *policy.RateLimit, store ratelimit.Store) *Limit {
	l := &Limit{RateLimit: r, Billed: (r.Quota || r.Metered) && !r.Shadow, ReadLate: r.LateInputs(), Bound: &ratelimit.Rule{
		Name:         r.Name,
		Scope:        plan.FullMethod,
		Algorithm:    algorithms[r.Algorithm],
		Wait:         r.Wait,
		Ban:          r.Ban,
		Shadow:       r.Shadow,
		OnStoreError: storeErrorPolicies[r.OnStoreError],
		Store:        store,
		Prefetch:     r.Prefetch,
	}}
	if r.Shared {
		l.Bound.Scope = ""
	}
	if r.WaitSet && r.Wait == 0 {
		l.Bound.Wait = ratelimit.NoWait
	}
	for _, limit := range r.Limits {
		bound := ratelimit.Limit{Count: limit.Count, Per: limit.Per, Burst: limit.Burst, Calendar: calendars[limit.Period], Location: limit.Location}
		if limit.ResetsAt != "" {
			bound.ResetsAt = unknownEnd
		}
		l.Bound.Limits = append(l.Bound.Limits, bound)
		l.Varies = l.Varies || limit.Varies
	}
	return l
}

// Check returns the call's request to the limiter, unless the rule does not apply
// to it. With an error, the check's Rule still says whether it is a shadow.
func (l *Limit) Check(call expr.Call, overrides override.Set) (check limiter.Check, applies bool, err error) {
	if check, applies, err = l.Counter(call, overrides); applies {
		check.Cost, err = l.Cost(call)
	}
	return check, applies && err == nil, err
}

// Counter is Check without the cost.
func (l *Limit) Counter(call expr.Call, overrides override.Set) (check limiter.Check, applies bool, err error) {
	o := overrides.Everyone
	if l.skips(o) && len(overrides.ByKey) == 0 {
		return check, false, nil
	}
	if applies, err = l.Applies(call); applies && len(overrides.ByKey) > 0 {
		// If the key fails, it does so again below, unless the call turns out to be exempt.
		if key, err := l.Key(call); err == nil {
			check.Key, o = key, overrides.For(l.Name, key)
		}
	}
	if l.skips(o) || !applies && err == nil {
		return check, false, nil
	}

	check.Rule, check.Reserve, check.Provisional, check.Billed = l.Under(o), l.Outcome, l.Provisional, l.Billed
	if err == nil && l.Varies {
		if check.Rule, applies, err = l.ForCall(call, *check.Rule, o); !applies && err == nil {
			return check, false, nil
		}
	}
	if rule, blocked := l.BlockedBy(o, check.Rule); blocked {
		check.Rule, check.Blocked = rule, true
	}
	if err == nil && check.Key == "" {
		check.Key, err = l.Key(call)
	}
	return check, err == nil, err
}

// skips reports whether an override switches the rule off. A billed rule goes on counting, as if in shadow.
func (l *Limit) skips(o *override.Override) bool { return o != nil && o.Off && !l.Billed }

// BlockedBy reports whether the override sets a count to zero that applies to a call under rule. It
// then returns the rule that says so.
func (l *Limit) BlockedBy(o *override.Override, rule *ratelimit.Rule) (*ratelimit.Rule, bool) {
	if o == nil || o.Off || o.Shadow || l.Shadow {
		return nil, false
	}
	for i, limit := range l.Limits {
		if count, ok := o.CountFor(limit.Per, limit.Period); ok && count == 0 && !rule.Limits[i].Exempt {
			blocked := *rule
			blocked.Limits, blocked.Shadow, blocked.Prefetch = slices.Clone(rule.Limits), false, 0
			blocked.Limits[i].Count, blocked.Limits[i].Overage = 0, 0
			return &blocked, true
		}
	}
	return nil, false
}

// Under returns the rule as the override changes it. For nil that is Bound itself.
func (l *Limit) Under(o *override.Override) *ratelimit.Rule {
	if o == nil {
		return l.Bound
	}
	rule := *l.Bound
	rule.Shadow, rule.Limits = rule.Shadow || o.Shadow || o.Off, slices.Clone(rule.Limits)
	for i, limit := range l.Limits {
		if count, ok := o.CountFor(limit.Per, limit.Period); ok {
			rule.Limits[i].Count = count
		}
	}
	return &rule
}

// ForCall returns the rule with the call's own counts and period, and whether any
// of its limits applies to the call.
func (l *Limit) ForCall(call expr.Call, rule ratelimit.Rule, o *override.Override) (_ *ratelimit.Rule, limited bool, _ error) {
	rule.Limits = slices.Clone(rule.Limits)
	for i, limit := range l.Limits {
		count, exempt, err := limit.Resolve(call)
		if fixed, ok := o.CountFor(limit.Per, limit.Period); ok && (err == nil || inCountFrom(err)) {
			count, err = fixed, nil // so an override also helps while the source of count_from is down
		}
		if err == nil && !exempt {
			err = forPlan(call, limit, &rule.Limits[i])
		}
		if err != nil && rule.Shadow && l.Billed { // an override lets the call through, and it is billed without its plan
			count, err = override.MaxCount, nil
			rule.Limits[i] = l.Bound.Limits[i]
			if limit.CountFrom == "" {
				count = limit.Count
			}
		}
		if err != nil {
			return &rule, false, err
		}
		rule.Limits[i].Count, rule.Limits[i].Exempt = count, exempt
		limited = limited || !exempt
	}
	return &rule, limited, nil
}

// forPlan sets the bounds of the call's billing period, and its overage.
func forPlan(call expr.Call, limit *policy.Limit, into *ratelimit.Limit) (err error) {
	if into.ResetsAt, err = limit.PeriodEnd(call); err != nil {
		return err
	}
	if into.StartsAt, err = limit.PeriodStart(call, into.ResetsAt); err != nil {
		return err
	}
	into.Overage, err = limit.Overage(call)
	return err
}

func inCountFrom(err error) bool {
	failure, ok := errors.AsType[*expr.EvalError](err)
	return ok && strings.HasSuffix(failure.Field, ".count_from")
}

// MayBeRefundedBy reports whether one of the later limits could refuse a call and so refund
// its charge to l, after that charge has kept other calls out or begun a ban.
func (l *Limit) MayBeRefundedBy(limits []*Limit) bool {
	return slices.ContainsFunc(limits, func(later *Limit) bool {
		return !later.Shadow && (l.Ban > 0 || len(l.KeySource) == 0 || !slices.Equal(l.KeySource, later.KeySource))
	})
}
