package admin

import (
	"slices"
	"strings"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/policy/describe"
)

func (a *Admin) findLocks(t Target) ([]match[*policy.Lock], error) {
	return find(a, t, describe.Lock, func(p *policy.Plan) []*policy.Lock { return p.Locks }, func(l *policy.Lock) string { return l.Name })
}

// namesOnlyLock reports whether t names a lock, and no rate limit.
func (a *Admin) namesOnlyLock(t Target) bool {
	_, noLimit := a.findRateLimits(t)
	_, noLock := a.findLocks(t)
	return noLimit != nil && noLock == nil
}

func (a *Admin) findLockTarget(t Target) (target override.Target, _ error) {
	matches, err := a.findLocks(t)
	if err != nil {
		return target, err
	}
	target.Rule = matches[0].rule.Name
	if strings.TrimSpace(t.Method) != "" {
		target.Method = matches[0].plan.FullMethod
	}
	switch {
	case t.RawKey != "":
		return target, fail(ErrInvalid, "a lock takes the plain values of its key, not a raw key")
	case len(t.Key) == 0:
		return target, nil
	case slices.ContainsFunc(matches, func(m match[*policy.Lock]) bool { return m.rule.ForEach }):
		return target, fail(ErrInvalid, "%q has for_each, whose keys share one number of permits: set it for everyone", target.Rule)
	}
	for _, m := range matches { // all methods share the lock, so any that can read the values will do
		var key string
		if key, err = m.rule.KeyFromText(t.Key...); err == nil {
			target.Key = override.HashKey(target.Rule, key)
			return target, nil
		}
	}
	return target, fail(ErrInvalid, "the key of %q: %w", target.Rule, err)
}

// overridePermits returns the change of a lock as it is stored.
func (a *Admin) overridePermits(t Target, c Change) (o override.Override, err error) {
	if o.Target, err = a.findLockTarget(t); err != nil {
		return o, err
	}
	counts := slices.Clone(c.Counts)
	if c.Permits != nil {
		counts = append(counts, Count{Count: int64(*c.Permits)})
	}
	switch {
	case len(counts) != 1 || counts[0] != Count{Count: counts[0].Count} || c.Shadow || c.Off || c.Trial:
		return o, fail(ErrInvalid, "%q is a lock: give one number of permits, and no period, shadow, off or trial", o.Rule)
	case counts[0].Count < 0 || counts[0].Count > override.MaxPermits:
		return o, fail(ErrInvalid, "permits lie between 0 and %d, and %d does not", override.MaxPermits, counts[0].Count)
	}
	o.Permits, o.Note = new(int(counts[0].Count)), strings.TrimSpace(c.Note)
	return o, c.checkTerms()
}

func (a *Admin) problemOfPermits(o *override.Override) string {
	for _, plan := range a.backend().Rules.Plans() {
		if (o.Method == "" || o.Method == plan.FullMethod) && slices.ContainsFunc(plan.Locks, func(l *policy.Lock) bool { return l.Name == o.Rule }) {
			return ""
		}
	}
	return "the rules have no such lock"
}
