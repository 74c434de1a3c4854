package admin

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/protoguard/protoguard/internal/engine/override"
)

// An Override is a [Change] that is in force.
//
// If several overrides match a call, only the most specific applies. An override for the call's
// key beats one for everyone. Between those that are equal in that, one for the call's method
// beats one for all methods. A trial replaces no override: it judges the calls that it would
// govern if it were live.
type Override struct {
	// ID depends only on the target, so an override that replaces another has the same ID. A trial
	// of that target has a different one.
	ID   string `json:"id"`
	Rule string `json:"rule"`
	// Method is empty for all that have the rule.
	Method string `json:"method,omitempty"`
	// KeyHash is empty for everyone. The key's values are not stored.
	KeyHash string `json:"key_hash,omitempty"`
	// In Change, For is the time that is left.
	Change
	// Set and Ends are by Redis's clock. Ends is zero if it lasts until cleared.
	Set  time.Time `json:"set,omitzero"`
	Ends time.Time `json:"ends,omitzero"`
	// Problem says why it has no effect, as when a deploy has removed its rule.
	Problem string `json:"problem,omitempty"`
	// Tally is nil unless it is a trial.
	Tally *Tally `json:"tally,omitempty"`
}

// SetOverride changes a rate limit or a lock on every replica, within a second. It returns
// the override, and any earlier one of the same target, which it replaces whole.
// With 1,000 in force, one more fails with [ErrConflict].
func (a *Admin) SetOverride(ctx context.Context, t Target, change Change) (set Override, replaced *Override, err error) {
	o, err := a.newOverride(t, change)
	if err != nil {
		return set, nil, err
	}
	stored, err := a.writeOverrides(ctx, func(s *override.Store) (override.Listing, error) { return s.Set(ctx, o, change.For) })
	if err != nil {
		return set, nil, err
	}
	set, replaced = setAndReplaced(stored)
	return set, replaced, nil
}

func (a *Admin) newOverride(t Target, change Change) (override.Override, error) {
	if change.Permits != nil || a.namesOnlyLock(t) {
		return a.overridePermits(t, change)
	}
	target, matches, err := a.findOverrideTarget(t)
	if err != nil {
		return override.Override{}, err
	}
	return change.validate(target, matches)
}

func setAndReplaced(stored []Override) (set Override, replaced *Override) {
	// A damaged one is sorted first.
	if stored = slices.DeleteFunc(stored, func(o Override) bool { return o.Rule == "" }); len(stored) > 1 {
		replaced = &stored[1]
	}
	return stored[0], replaced
}

// Overrides returns all that are in force, trials included, by rule and method.
func (a *Admin) Overrides(ctx context.Context) ([]Override, error) {
	if _, inRedis := a.host().Redis(); !inRedis {
		return nil, errNoRedis
	}
	a.host().Flush(ctx)
	inForce, err := a.readOverrides(ctx)
	if err != nil {
		return nil, err
	}
	return inForce.exportAll(), nil
}

// ClearOverride removes and returns the override that was set for exactly this
// target, and leaves its trial. If there is none, the error is [ErrNotFound].
func (a *Admin) ClearOverride(ctx context.Context, t Target) (Override, error) {
	target, _, err := a.findOverrideTarget(t)
	if a.namesOnlyLock(t) {
		target, err = a.findLockTarget(t)
	}
	if err != nil {
		return Override{}, err
	}
	cleared, err := a.ClearOverrideByID(ctx, target.ID())
	if errors.Is(err, ErrNotFound) {
		err = fail(ErrNotFound, "%q has no override for exactly this method and key", target.Rule)
	}
	return cleared, err
}

// ClearOverrideByID removes and returns an override or a trial. Use it if the override's key is
// not known, or its rule is gone.
func (a *Admin) ClearOverrideByID(ctx context.Context, id string) (Override, error) {
	id, err := cleanID(id)
	if err != nil {
		return Override{}, err
	}
	cleared, err := a.writeOverrides(ctx, func(s *override.Store) (override.Listing, error) { return s.Clear(ctx, id) })
	if err != nil {
		return Override{}, err
	}
	if len(cleared) == 0 {
		return Override{}, fail(ErrNotFound, "there is no override with the ID %q", id)
	}
	return cleared[0], nil
}

func cleanID(id string) (string, error) {
	if id = strings.ToLower(strings.TrimSpace(id)); id == override.All || id == "" || len(id) > maxNameBytes {
		return "", fail(ErrInvalid, "%.100q is not the ID of an override", id)
	}
	return id, nil
}

// ClearAllOverrides removes and returns every override and trial of the namespace.
func (a *Admin) ClearAllOverrides(ctx context.Context) ([]Override, error) {
	return a.writeOverrides(ctx, func(s *override.Store) (override.Listing, error) { return s.Clear(ctx, override.All) })
}

func (a *Admin) writeOverrides(ctx context.Context, write func(*override.Store) (override.Listing, error)) ([]Override, error) {
	r, inRedis := a.host().Redis()
	if !inRedis {
		return nil, errNoRedis
	}
	listing, err := write(r.Overrides)
	switch {
	case errors.Is(err, override.ErrFull):
		return nil, fail(ErrConflict, "%w", err)
	case err != nil:
		return nil, unavailable(err)
	}
	a.host().PollOverrides(ctx) // the server that makes a change has it at once
	return overrides{Listing: listing, admin: a}.exportAll(), nil
}

// overrides is what Redis held at one moment.
type overrides struct {
	override.Listing
	table *override.Table
	admin *Admin
}

// readOverrides finds none without Redis.
func (a *Admin) readOverrides(ctx context.Context) (overrides, error) {
	r, inRedis := a.host().Redis()
	if !inRedis {
		return overrides{}, nil
	}
	listing, err := r.Overrides.List(ctx)
	if err != nil {
		return overrides{}, unavailable(err)
	}
	return overrides{Listing: listing, table: override.NewTable(listing.Overrides), admin: a}, nil
}

// on returns the overrides that govern some caller of a method's rule.
func (s overrides) on(method, rule string) []Override {
	var found []Override
	set := s.table.For(method, rule)
	for _, o := range s.Overrides {
		if o == set.Everyone || o == set.ByKey[o.Key] || o == set.TrialFor(o.Key) {
			found = append(found, s.export(o))
		}
	}
	return found
}

func (s overrides) exportAll() []Override {
	all := make([]Override, len(s.Overrides))
	for i, o := range s.Overrides {
		all[i] = s.export(o)
	}
	return all
}

func (s overrides) export(o *override.Override) Override {
	exported := Override{
		ID: o.ID, Rule: o.Rule, Method: o.Method, KeyHash: o.Key, Set: o.Set, Ends: o.Ends,
		Change: Change{Permits: o.Permits, Shadow: o.Shadow, Off: o.Off, Trial: o.Trial, Note: o.Note}, Problem: s.admin.problemOf(o),
	}
	for _, c := range o.Counts {
		exported.Counts = append(exported.Counts, Count{Count: c.Count, Per: c.Per(), Period: c.Period})
	}
	if o.Trial {
		exported.Tally = new(Tally(o.Tally))
		exported.Problem = cmp.Or(exported.Problem, s.problemOfTrial(o))
	}
	if !o.Ends.IsZero() {
		exported.For = o.Ends.Sub(s.Now)
	}
	return exported
}
