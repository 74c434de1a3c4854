package admin

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/policy"
)

// A Tally counts the calls that a trial has met since it was set, on all replicas.
// Another replica's calls show within about two seconds.
type Tally struct {
	// Allowed and Refused are what the trial would have done.
	Allowed int64 `json:"allowed"`
	Refused int64 `json:"refused"`
	// Skipped calls were not judged, as when Redis failed or was slow.
	Skipped int64 `json:"skipped"`
}

// Trial returns the trial that was set for exactly this target. If there is none, the
// error is [ErrNotFound]. Its ID is for [Admin.PromoteTrial] and [Admin.ClearOverrideByID].
func (a *Admin) Trial(ctx context.Context, t Target) (Override, error) {
	target, _, err := a.findOverrideTarget(t)
	if err != nil {
		return Override{}, err
	}
	target.Trial = true
	all, err := a.Overrides(ctx)
	if err != nil {
		return Override{}, err
	}
	if i := slices.IndexFunc(all, func(o Override) bool { return o.ID == target.ID() }); i >= 0 {
		return all[i], nil
	}
	return Override{}, fail(ErrNotFound, "%q has no trial for exactly this method and key", target.Rule)
}

// PromoteTrial ends a trial and, in the same step, makes an override of its counts and note. The
// override ends after lasts, or with zero when it is cleared. The results are those of
// [Admin.SetOverride]. The live counters stay as they are, and the trial's are left to expire.
func (a *Admin) PromoteTrial(ctx context.Context, id string, lasts time.Duration) (set Override, replaced *Override, err error) {
	if id, err = cleanID(id); err != nil {
		return set, nil, err
	}
	if err := checkLasts(lasts); err != nil {
		return set, nil, err
	}
	stored, err := a.writeOverrides(ctx, func(s *override.Store) (override.Listing, error) {
		listing, err := s.List(ctx)
		i := slices.IndexFunc(listing.Overrides, func(o *override.Override) bool { return o.Trial && o.ID == id })
		if i < 0 {
			return override.Listing{}, err
		}
		return s.Promote(ctx, listing.Overrides[i], lasts)
	})
	if err != nil {
		return set, nil, err
	}
	if len(stored) == 0 {
		return set, nil, fail(ErrNotFound, "there is no trial with the ID %q", id)
	}
	set, replaced = setAndReplaced(stored)
	return set, replaced, nil
}

// problemOfTrial says so if other overrides leave the trial no calls to judge.
func (s overrides) problemOfTrial(trial *override.Override) (problem string) {
	if s.table == nil { // only a whole listing can tell
		return ""
	}
	for _, plan := range s.admin.backend().Rules.Plans() {
		has := slices.ContainsFunc(plan.RateLimits, func(r *policy.RateLimit) bool { return r.Name == trial.Rule })
		if !has || trial.Method != "" && trial.Method != plan.FullMethod {
			continue
		}
		set := s.table.For(plan.FullMethod, trial.Rule)
		switch live := cmp.Or(set.ByKey[trial.Key], set.Everyone); {
		case set.TrialFor(trial.Key) != trial:
			problem = "an override for the method comes first"
		case live != nil && live.Off:
			problem = "the rule is switched off, so no call reaches the trial"
		default:
			return ""
		}
	}
	return problem
}
