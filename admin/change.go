package admin

import (
	"cmp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/ground/duration"
	"github.com/protoguard/protoguard/internal/policy"
)

const (
	maxNote  = 200
	maxLasts = 3660 * 24 * time.Hour
)

// A Change is what an override does to a rule. For a rate limit, set Counts, Shadow or both, or
// set Off alone. For a lock, set Permits.
type Change struct {
	// Counts replace those of some of the rule's limits. What was used stays used.
	Counts []Count `json:"counts,omitempty"`
	// Permits replaces a lock's permits or permits_from, for the calls that come afterwards. Zero
	// refuses them all. One Count without a period means the same.
	Permits *int `json:"permits,omitempty"`
	// Shadow keeps counting and reporting, but refuses no call.
	Shadow bool `json:"shadow,omitempty"`
	// Off refuses no call and counts none, except that a quota or a metered rule is still counted and billed.
	Off bool `json:"off,omitempty"`
	// Trial runs the Counts beside the live limit, on counters of their own that start
	// at zero, and changes no answer. See [Override.Tally] and [Admin.PromoteTrial].
	Trial bool `json:"trial,omitempty"`
	// For is how long it lasts, from 1ms to 3660 days. Zero means until it is cleared.
	For time.Duration `json:"for_ns,omitempty"`
	// Note tells other operators why, in up to 200 characters. It is stored and
	// logged as it is.
	Note string `json:"note,omitempty"`
}

// A Count replaces the count or count_from of one limit. A declared burst stays.
type Count struct {
	// Count is at most 1e15. Zero refuses every call, whatever its grants, and stops running metered calls.
	Count int64 `json:"count"`
	// Per picks the limit by its period. Leave it zero if the rule has only one limit. With both Per
	// and Count zero, all of the rule's limits are set to zero.
	Per time.Duration `json:"per_ns"`
	// Period picks a limit with a calendar or resets_at, in place of Per: see
	// [LimitUsage]. Where the rule has no such calendar, "day" stands for a Per of
	// one day, and likewise "hour" and "week".
	Period string `json:"period,omitempty"`
}

func (a *Admin) findOverrideTarget(t Target) (target override.Target, matches []match[*policy.RateLimit], err error) {
	if matches, err = a.findRateLimits(t); err != nil {
		return target, nil, err
	}
	target.Rule = matches[0].rule.Name
	if strings.TrimSpace(t.Method) != "" {
		target.Method = matches[0].plan.FullMethod
	}
	if len(t.Key) == 0 && t.RawKey == "" {
		return target, matches, nil
	}
	if err := withKeys(matches, t); err != nil {
		return target, nil, err
	}
	for _, m := range matches {
		if m.key != matches[0].key {
			return target, nil, fail(ErrInvalid, "the key of %q has another type on %s than on %s: name a method",
				target.Rule, m.plan.FullMethod, matches[0].plan.FullMethod)
		}
	}
	target.Key = override.HashKey(target.Rule, matches[0].key)
	return target, matches, nil
}

// validate returns the change as it is stored, if it suits every match.
func (c Change) validate(target override.Target, matches []match[*policy.RateLimit]) (override.Override, error) {
	target.Trial = c.Trial
	o := override.Override{Target: target, Shadow: c.Shadow, Off: c.Off, Note: strings.TrimSpace(c.Note)}
	switch changes := c.Shadow || len(c.Counts) > 0; {
	case c.Trial && (len(c.Counts) == 0 || c.Shadow || c.Off):
		return o, fail(ErrInvalid, "a trial tries a count: give one, and neither shadow nor off")
	case !changes && !c.Off:
		return o, fail(ErrInvalid, "the override changes nothing: give a count, shadow or off")
	case changes && c.Off:
		return o, fail(ErrInvalid, "a rule that is off has no count and no shadow: choose one")
	case changes && target.Method != "" && matches[0].rule.Shared:
		return o, fail(ErrInvalid, "%q shares its counters between methods, so a count or shadow must be for all of them: name no method", target.Rule)
	}
	if err := c.checkTerms(); err != nil {
		return o, err
	}
	for _, count := range c.Counts {
		periods, err := count.periods(matches)
		if err != nil {
			return o, err
		}
		if count.Count < 0 || count.Count > override.MaxCount {
			return o, fail(ErrInvalid, "a count lies between 0 and 10^15, and %d does not", count.Count)
		}
		for _, p := range periods {
			if _, twice := o.CountFor(p.per, p.name); twice {
				return o, fail(ErrInvalid, "there are two counts for the limit per %s", p)
			}
			o.Counts = append(o.Counts, override.NewCount(p.per, p.name, count.Count))
		}
	}
	return o, nil
}

// checkTerms checks what overrides of all kinds have.
func (c Change) checkTerms() error {
	if utf8.RuneCountInString(strings.TrimSpace(c.Note)) > maxNote {
		return fail(ErrInvalid, "the note has more than %d characters", maxNote)
	}
	return checkLasts(c.For)
}

func checkLasts(d time.Duration) error {
	if d != 0 && (d < time.Millisecond || d > maxLasts) {
		return fail(ErrInvalid, "an override lasts from 1ms to 3660 days, not %v", d)
	}
	return nil
}

// A period tells a rule's limits apart. It has either a length or a name.
type period struct {
	per  time.Duration
	name string
}

func (p period) String() string { return duration.FormatPeriod(p.per, p.name) }

func periodsOf(r *policy.RateLimit) (periods []period) {
	for _, l := range r.Limits {
		periods = append(periods, period{l.Per, l.Period})
	}
	return periods
}

// periods returns the periods of the limits that c is for. A count of zero without a period is for
// all of them, so that it blocks a caller whatever limits each method has.
func (c Count) periods(matches []match[*policy.RateLimit]) ([]period, error) {
	if c != (Count{}) {
		p, err := c.period(matches)
		return []period{p}, err
	}
	var all []period
	for _, m := range matches {
		all = append(all, periodsOf(m.rule)...)
	}
	slices.SortFunc(all, func(a, b period) int { return cmp.Or(cmp.Compare(a.name, b.name), cmp.Compare(a.per, b.per)) })
	return slices.Compact(all), nil
}

// period returns the period of the limit that c is for. Every match must have that limit.
func (c Count) period(matches []match[*policy.RateLimit]) (period, error) {
	p, first := period{c.Per, c.Period}, periodsOf(matches[0].rule)
	bare := p == period{}
	switch {
	case bare:
		p = first[0]
	case p.per != 0 && p.name != "":
		return p, fail(ErrInvalid, "a count has either a Per or a Period")
	case p.name != "" && !slices.Contains(first, p):
		if per, err := duration.Parse("1" + p.name); err == nil {
			p = period{per: per}
		}
	}
	for _, m := range matches {
		periods := periodsOf(m.rule)
		var names []string
		for _, p := range periods {
			names = append(names, p.String())
		}
		if bare && len(periods) > 1 {
			return p, fail(ErrInvalid, "%q on %s has limits per %s: say which the count is for, as in %d/%s",
				m.rule.Name, m.plan.FullMethod, strings.Join(names, " and "), c.Count, cmp.Or(periods[0].name, names[0]))
		}
		if !slices.Contains(periods, p) {
			return p, fail(ErrInvalid, "%q on %s has no limit per %.100s, only per %s: an override changes a count, not a period",
				m.rule.Name, m.plan.FullMethod, p, strings.Join(names, " and "))
		}
	}
	return p, nil
}

// problemOf says why a stored override has no effect under these rules, if so.
func (a *Admin) problemOf(o *override.Override) string {
	if o.Unreadable {
		return "the stored value is unreadable"
	}
	if o.Permits != nil {
		return a.problemOfPermits(o)
	}
	problem := "the rules have no such rate limit"
	for _, plan := range a.backend().Rules.Plans() {
		for _, r := range plan.RateLimits {
			if r.Name != o.Rule || o.Method != "" && o.Method != plan.FullMethod {
				continue
			}
			if o.Off || o.Shadow || slices.ContainsFunc(o.Counts, func(c override.Count) bool {
				return slices.Contains(periodsOf(r), period{c.Per(), c.Period})
			}) {
				return ""
			}
			problem = "the rule has no limit of that period"
		}
	}
	return problem
}
