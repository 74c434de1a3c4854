package override

import (
	"cmp"
	"slices"
)

// A Table holds the overrides in force. It never changes, and nil is the empty Table.
type Table struct{ sets map[Target]Set } // by rule, and by rule and method

// A Set is the overrides that govern one rule of one method.
type Set struct {
	// Everyone is for the keys that have none of their own. It may be nil.
	Everyone *Override
	// ByKey is indexed by [Target.Key].
	ByKey map[string]*Override

	// promoted is the Set that making every trial live would give. It is nil without trials.
	promoted *Set
}

// NewTable leaves out what is unreadable. A method's own override replaces that
// for all methods with the same key.
func NewTable(overrides []*Override) *Table {
	t := &Table{sets: map[Target]Set{}}
	var live, trials []*Override
	for _, o := range overrides {
		switch {
		case o.Unreadable:
			continue
		case o.Trial:
			trials = append(trials, o)
		default:
			live = append(live, o)
		}
		t.sets[Target{Rule: o.Rule, Method: o.Method}] = Set{}
	}
	for target := range t.sets {
		set := newSet(target, live)
		if slices.ContainsFunc(trials, func(o *Override) bool { return o.Rule == target.Rule && (o.Method == target.Method || o.Method == "") }) {
			set.promoted = new(newSet(target, slices.Concat(live, trials)))
		}
		t.sets[target] = set
	}
	return t
}

// newSet prefers the later of two overrides that are equally specific.
func newSet(target Target, overrides []*Override) Set {
	byKey := map[string]*Override{}
	for _, method := range slices.Compact([]string{"", target.Method}) {
		for _, o := range overrides {
			if o.Rule == target.Rule && o.Method == method {
				byKey[o.Key] = o
			}
		}
	}
	everyone := byKey[""]
	delete(byKey, "")
	return Set{Everyone: everyone, ByKey: byKey}
}

// For returns the overrides of a method's rule.
func (t *Table) For(method, rule string) Set {
	if t == nil || len(t.sets) == 0 {
		return Set{}
	}
	if set, ok := t.sets[Target{Rule: rule, Method: method}]; ok {
		return set
	}
	return t.sets[Target{Rule: rule}]
}

// For returns the override that governs a key of the rule, or nil.
func (s Set) For(rule, key string) *Override { return cmp.Or(s.ByKey[HashKey(rule, key)], s.Everyone) }

// Permits returns the number that replaces a lock's own for a key, if any.
func (s Set) Permits(rule, key string) (permits int, overridden bool) {
	o := s.Everyone
	if len(s.ByKey) > 0 {
		o = s.For(rule, key)
	}
	if o == nil || o.Permits == nil {
		return 0, false
	}
	return *o.Permits, true
}

// HasTrials reports whether [Set.TrialFor] can find any.
func (s Set) HasTrials() bool { return s.promoted != nil }

// TrialFor returns the trial that would govern a key once it is live, or nil. keyHash
// is from [HashKey], or empty for the keys that have no override of their own.
func (s Set) TrialFor(keyHash string) *Override {
	if s.promoted == nil {
		return nil
	}
	if o := cmp.Or(s.promoted.ByKey[keyHash], s.promoted.Everyone); o != nil && o.Trial {
		return o
	}
	return nil
}
