package engine

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/ground/duration"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
	"github.com/protoguard/protoguard/ratelimit"
	"github.com/protoguard/protoguard/rules"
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

// A RateLimit is a rate limit of one method, as declared and as the limiter knows it.
type RateLimit struct {
	*rules.RateLimit
	// Bound has a count of zero where the limit has count_from, and unknownEnd
	// where it has resets_at.
	Bound *ratelimit.Rule

	varies bool // some count, period or exemption depends on the call
	// provisional says that step 3 may refund the charge, and that others could suffer from it until then.
	provisional bool
	safeguard   *safeguard // nil for most
	lateInputs  rules.Inputs
}

// NewRateLimit binds a rule of plan to a store; nil means the limiter's own.
func NewRateLimit(plan *rules.Plan, r *rules.RateLimit, store ratelimit.Store) *RateLimit {
	l := &RateLimit{RateLimit: r, lateInputs: r.LateInputs(), Bound: &ratelimit.Rule{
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
		l.varies = l.varies || limit.Varies
	}
	return l
}

// check returns the call's request to the limiter, unless the rule does not apply
// to it. With an error, the check's Rule still says whether it is a shadow.
func (l *RateLimit) check(call rules.Call, overrides override.Set) (check ratelimit.Check, applies bool, err error) {
	if check, applies, err = l.counter(call, overrides); applies {
		check.Cost, err = l.Cost(call)
	}
	return check, applies && err == nil, err
}

// counter is check without the cost.
func (l *RateLimit) counter(call rules.Call, overrides override.Set) (check ratelimit.Check, applies bool, err error) {
	o := overrides.Everyone
	if isOff(o) && len(overrides.ByKey) == 0 {
		return check, false, nil
	}
	if applies, err = l.Applies(call); applies && len(overrides.ByKey) > 0 {
		// If the key fails, it does so again below, unless the call turns out to be exempt.
		if key, err := l.Key(call); err == nil {
			check.Key, o = key, overrides.For(l.Name, key)
		}
	}
	if isOff(o) || !applies && err == nil {
		return check, false, nil
	}

	check.Rule, check.Reserve, check.Provisional = l.Under(o), l.Outcome, l.provisional
	if err == nil && l.varies {
		if check.Rule, applies, err = l.resolve(call, *check.Rule, o); !applies && err == nil {
			return check, false, nil
		}
	}
	if err == nil && check.Key == "" {
		check.Key, err = l.Key(call)
	}
	return check, err == nil, err
}

func isOff(o *override.Override) bool { return o != nil && o.Off }

// Under returns the rule as the override changes it. For nil that is Bound itself.
func (l *RateLimit) Under(o *override.Override) *ratelimit.Rule {
	if o == nil {
		return l.Bound
	}
	rule := *l.Bound
	rule.Shadow, rule.Limits = rule.Shadow || o.Shadow, slices.Clone(rule.Limits)
	for i, limit := range l.Limits {
		if count, ok := o.CountFor(limit.Per, limit.Period); ok {
			rule.Limits[i].Count = count
		}
	}
	return &rule
}

// resolve returns the rule with the call's own counts and period, and whether any
// of its limits applies to the call.
func (l *RateLimit) resolve(call rules.Call, rule ratelimit.Rule, o *override.Override) (_ *ratelimit.Rule, limited bool, _ error) {
	rule.Limits = slices.Clone(rule.Limits)
	for i, limit := range l.Limits {
		count, exempt, err := limit.Resolve(call)
		if fixed, ok := o.CountFor(limit.Per, limit.Period); ok && (err == nil || inCountFrom(err)) {
			count, err = fixed, nil // so an override also helps while the source of count_from is down
		}
		if err == nil && !exempt && limit.ResetsAt != "" {
			rule.Limits[i].ResetsAt, err = limit.PeriodEnd(call)
		}
		if err != nil {
			return &rule, false, err
		}
		rule.Limits[i].Count, rule.Limits[i].Exempt = count, exempt
		limited = limited || !exempt
	}
	return &rule, limited, nil
}

func inCountFrom(err error) bool {
	failure, ok := errors.AsType[*rules.EvalError](err)
	return ok && strings.HasSuffix(failure.Field, ".count_from")
}
