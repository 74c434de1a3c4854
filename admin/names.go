package admin

import (
	"fmt"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/policy/describe"
)

const (
	maxNameBytes = 1024
	// An error lists the choices only while they fit on a line or two.
	maxChoices = 12
)

// A Target names the state of a rate limit or a lock.
type Target struct {
	// Rule is the rule's name.
	Rule string
	// Method narrows it to one method. Empty means all that have the rule.
	Method string
	// Key has the plain value of each part of the rule's key, in order, such as
	// "+15550100" or "203.0.113.7". Strings must match exactly; lists, maps and
	// messages are written in JSON. For an override, no values mean everyone.
	Key []string
	// RawKey is a [TopKey.RawKey], given in place of Key. Locks and adjustments do not take it.
	RawKey string
}

// A match is a rule, as one method has it.
type match[R any] struct {
	plan *policy.Plan
	rule R
	key  string // set by withKeys
}

func (a *Admin) findRateLimits(t Target) ([]match[*policy.RateLimit], error) {
	return find(a, t, describe.RateLimit, func(p *policy.Plan) []*policy.RateLimit { return p.RateLimits },
		func(r *policy.RateLimit) string { return r.Name })
}

// rateLimitsOn returns those of a method or, given "", of all.
func (a *Admin) rateLimitsOn(method string) (all []match[*policy.RateLimit], err error) {
	plans, err := a.findPlans(method)
	if err != nil {
		return nil, err
	}
	for _, plan := range plans {
		for _, rule := range plan.RateLimits {
			all = append(all, match[*policy.RateLimit]{plan: plan, rule: rule})
		}
	}
	return all, nil
}

// find returns at least one match. All have the same name.
func find[R any](a *Admin, t Target, kind string, rulesOf func(*policy.Plan) []R, nameOf func(R) string) ([]match[R], error) {
	plans, err := a.findPlans(t.Method)
	if err != nil {
		return nil, err
	}
	var all []match[R]
	var names []string
	for _, plan := range plans {
		for _, rule := range rulesOf(plan) {
			all, names = append(all, match[R]{plan: plan, rule: rule}), append(names, nameOf(rule))
		}
	}
	found := pick(t.Rule, names, func(name string) []string { return []string{name} })
	switch {
	case len(found) == 1:
		return slices.DeleteFunc(all, func(m match[R]) bool { return nameOf(m.rule) != found[0] }), nil
	case len(found) > 1:
		return nil, fail(ErrInvalid, "%q could be any of %q", t.Rule, found)
	}
	for _, plan := range plans {
		for _, rule := range describe.Plan(plan, strings.TrimSpace) {
			if fold(rule.Name) != fold(t.Rule) {
				continue
			}
			var advice string
			if rule.Kind == describe.Shed {
				advice = ": each replica finds that limit itself, so set the rule's min or max and deploy, or override a lock or a rate limit of the method"
			}
			return nil, fail(ErrInvalid, "%q is no %s but the %s rule of %s%s", rule.Name, kind, rule.Kind, plan.FullMethod, advice)
		}
	}
	if strings.TrimSpace(t.Method) != "" {
		return nil, fail(ErrInvalid, "%s has no %s %.100q%s", plans[0].FullMethod, kind, t.Rule, hint(t.Rule, names))
	}
	return nil, fail(ErrInvalid, "there is no %s %.100q%s", kind, t.Rule, hint(t.Rule, names))
}

// findPlans returns every plan, or the one of a method that is named.
func (a *Admin) findPlans(method string) ([]*policy.Plan, error) {
	if strings.TrimSpace(method) == "" {
		return a.backend().Rules.Plans(), nil
	}
	plan, err := a.findPlan(method)
	return []*policy.Plan{plan}, err
}

// findPlan prefers methods with rules, and gives any other an empty plan.
func (a *Admin) findPlan(typed string) (*policy.Plan, error) {
	set := a.backend().Rules
	var guarded, all []string
	for _, plan := range set.Plans() {
		guarded = append(guarded, plan.FullMethod)
	}
	for file := range a.backend().Files.RangeFiles {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			for j := range service.Methods().Len() {
				all = append(all, fmt.Sprintf("/%s/%s", service.FullName(), service.Methods().Get(j).Name()))
			}
		}
	}
	found := pick(dotted(typed), guarded, methodSpellings)
	if len(found) == 0 {
		found = pick(dotted(typed), all, methodSpellings)
	}
	switch {
	case len(found) > 1:
		return nil, fail(ErrInvalid, "%q could be any of %q", typed, found)
	case len(found) == 0:
		return nil, fail(ErrInvalid, "there is no method %.100q%s", typed, hintAmong(dotted(typed), guarded, methodSpellings))
	case set.Plan(found[0]) == nil:
		return &policy.Plan{FullMethod: found[0]}, nil
	}
	return set.Plan(found[0]), nil
}

func dotted(method string) string {
	return strings.TrimLeft(strings.ReplaceAll(strings.TrimSpace(method), "/", "."), ".")
}

// methodSpellings returns "a.B.C", "B.C" and "C" for "/a.B/C".
func methodSpellings(method string) (spellings []string) {
	for rest, more := dotted(method), true; more; _, rest, more = strings.Cut(rest, ".") {
		spellings = append(spellings, rest)
	}
	return spellings
}

var separators = strings.NewReplacer("-", "", "_", "", " ", "")

func fold(name string) string { return separators.Replace(strings.ToLower(strings.TrimSpace(name))) }

// pick returns the names that typed stands for. It tries exact spellings first, and looser ones
// only if those find nothing.
func pick(typed string, names []string, spellings func(string) []string) []string {
	folded := fold(typed)
	for _, matches := range []func([]string) bool{
		func(s []string) bool { return s[0] == typed },
		func(s []string) bool { return slices.Contains(s, typed) },
		func(s []string) bool {
			return slices.ContainsFunc(s, func(name string) bool { return fold(name) == folded })
		},
	} {
		found := slices.DeleteFunc(distinct(names), func(name string) bool { return !matches(spellings(name)) })
		if len(found) > 0 {
			return found
		}
	}
	return nil
}

func distinct(names []string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }

func hint(typed string, names []string) string {
	return hintAmong(typed, names, func(name string) []string { return []string{name} })
}

// hintAmong suggests the nearest name or, failing that, lists them.
func hintAmong(typed string, names []string, spellings func(string) []string) string {
	if names = distinct(names); len(names) == 0 || len(typed) > maxNameBytes {
		return ""
	}
	best, bound := "", min(max(2, len(typed)/3)+1, len(typed))
	for _, name := range names {
		for _, spelling := range spellings(name) {
			if distance := levenshtein.ComputeDistance(fold(typed), fold(spelling)); distance < bound {
				best, bound = name, distance
			}
		}
	}
	switch {
	case best != "":
		return fmt.Sprintf("; did you mean %q?", best)
	case len(names) <= maxChoices:
		return fmt.Sprintf("; the choices are %q", names)
	}
	return ""
}

// withKeys gives each match the target's key.
func withKeys(matches []match[*policy.RateLimit], t Target) error {
	if t.RawKey != "" {
		return withRawKey(matches, t)
	}
	for i := range matches {
		m := &matches[i]
		var err error
		if m.key, err = m.rule.KeyFromText(t.Key...); err == nil {
			continue
		}
		if slices.ContainsFunc(matches, func(o match[*policy.RateLimit]) bool { return !slices.Equal(o.rule.KeySource, m.rule.KeySource) }) {
			return fail(ErrInvalid, "the key of %q on %s: %w; other methods have another key, so name a method", m.rule.Name, m.plan.FullMethod, err)
		}
		return fail(ErrInvalid, "the key of %q: %w", m.rule.Name, err)
	}
	return nil
}
