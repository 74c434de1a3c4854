package admin

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/protoguard/protoguard/internal/engine/keyscheme"
	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/ratelimit"
)

// An Adjustment is a grant, a charge or a refund for one key. It applies to the rule's longest
// limit. It also works for a rule with count_from or resets_at, without their values.
type Adjustment struct {
	// ID, such as a payment's, makes the adjustment count once for its rule and key,
	// however often it is repeated within 90 days or, with a ledger, ever. A different
	// adjustment with the same ID fails with [ErrInvalid].
	ID string
	// Units is from 1 to 10^15.
	Units int64
	// UntilUsed makes a grant outlast the period.
	UntilUsed bool
	// Expires, in place of UntilUsed, ends a grant at that time, whatever the period.
	Expires time.Time
	// SkipHook lets an Admin from [New] make a charge or a refund that neither the servers' usage
	// hook nor a ledger will hear of. Without it, that fails with [ErrConflict].
	SkipHook bool
}

// Adjusted is the outcome of an [Adjustment].
type Adjusted struct {
	// Duplicate says that the ID had been applied before, so nothing changed.
	Duplicate bool `json:"duplicate"`
	// Units is how many took effect: none for a duplicate, and fewer than were asked
	// for where a refund found less to give back.
	Units int64 `json:"units"`
	// Expires is when a new grant ends. It is zero for one that lasts until it is used, and for one
	// that ends with a period or a window whose end only the next call will bring.
	Expires time.Time `json:"expires,omitzero"`
	// PaidDebt is the part of a grant that went to what a wallet was overdrawn by.
	PaidDebt int64 `json:"paid_debt,omitempty"`
	// MissedHook says that the servers have a usage hook, which has got no event for this charge or refund.
	MissedHook bool `json:"missed_hook,omitempty"`
	// Usage is where the key stands afterwards.
	Usage Usage `json:"usage"`
}

// Grant lets a key use units beyond its count. The rule's longest limit must have
// a calendar, resets_at or a fixed window. No usage hook hears of a grant.
func (a *Admin) Grant(ctx context.Context, t Target, change Adjustment) (Adjusted, error) {
	return a.adjust(ctx, t, ratelimit.Grant, change)
}

// Charge counts units as used in the current period, whether or not there is room. On a Guard's
// Admin, that Guard's usage hooks get an event for it. The event is lost if Charge fails with
// [ErrUnavailable] after it took effect, since the repeat is then a duplicate.
func (a *Admin) Charge(ctx context.Context, t Target, change Adjustment) (Adjusted, error) {
	return a.adjust(ctx, t, ratelimit.Charge, change)
}

// Refund takes units off what a key has used in the current period, but leaves what running calls
// have reserved. Usage hooks get an event as they do for [Admin.Charge].
func (a *Admin) Refund(ctx context.Context, t Target, change Adjustment) (Adjusted, error) {
	return a.adjust(ctx, t, ratelimit.Refund, change)
}

// Revoke takes away what is left of the grant with this ID, and is safe to repeat. Units is zero if
// the grant is spent, has expired or was never made. A key tells up to 32 unspent grants apart. Past
// that it merges those that end closest together, which can then no longer be revoked.
func (a *Admin) Revoke(ctx context.Context, t Target, grantID string) (Adjusted, error) {
	return a.adjust(ctx, t, ratelimit.Revoke, Adjustment{ID: grantID})
}

func (a *Admin) adjust(ctx context.Context, t Target, kind ratelimit.AdjustmentKind, change Adjustment) (Adjusted, error) {
	if err := change.validate(kind); err != nil {
		return Adjusted{}, err
	}
	if t.RawKey != "" {
		return Adjusted{}, fail(ErrInvalid, "an adjustment needs the key's values, for its usage event, and not a raw key")
	}
	c, err := a.findOneCounter(ctx, t)
	if err != nil {
		return Adjusted{}, err
	}
	if err := a.compareKeys(ctx, c.usage.Methods[0], c.limit.RateLimit); errors.Is(err, keyscheme.ErrChanged) {
		return Adjusted{}, fail(ErrInvalid, "%w. The adjustment would reach no caller: use the servers' rules, policy files and IPv6 prefix", err)
	} else if err != nil {
		return Adjusted{}, unavailable(err)
	}
	missesHook, err := a.checkRecorded(ctx, c)
	if err != nil {
		return Adjusted{}, err
	}
	missesHook = missesHook && (kind == ratelimit.Charge || kind == ratelimit.Refund)
	if missesHook && !change.SkipHook && !c.books.Records(c.limit) {
		return Adjusted{}, fail(ErrConflict, "the servers have a usage hook, which would not hear of this: make it with Guard.Admin in a server, "+
			"or go on with --skip-hook or Adjustment.SkipHook and correct the invoice yourself")
	}
	var before Usage
	if kind == ratelimit.Grant {
		before, _ = c.read(ctx, t) // only to tell of a debt
	}
	adjustment := limiter.Adjustment{ID: change.ID, Kind: kind, Units: change.Units, UntilUsed: change.UntilUsed, Expires: change.Expires}
	done, err := c.books.Adjust(ctx, c.target(t), adjustment)
	switch {
	case errors.Is(err, ratelimit.ErrInvalid):
		return Adjusted{}, fail(ErrInvalid, "%w", err)
	case err != nil:
		return Adjusted{}, unavailable(err)
	}
	adjusted := Adjusted{Duplicate: done.Duplicate, Units: done.Units, MissedHook: missesHook && done.Units > 0, Usage: c.usageOf(done.Result)}
	if c.limit.Varies && !c.books.Restores(c.limit) { // only an inspection recalls the count
		if recalled, err := c.read(ctx, t); err == nil {
			adjusted.Usage = recalled
		}
	}
	if kind == ratelimit.Grant && !done.Duplicate {
		c.describeGrant(&adjusted, change, before)
	}
	return adjusted, nil
}

// describeGrant sets when a new grant ends, and what it has paid of a debt.
func (c *counter) describeGrant(done *Adjusted, change Adjustment, before Usage) {
	i := c.limit.LongestIndex()
	is := done.Usage.Limits[i]
	if done.Expires = change.Expires; change.Expires.IsZero() && !change.UntilUsed && !is.AwaitsRenewal {
		done.Expires = is.PeriodEnd
	}
	if len(before.Limits) == 0 || !done.Expires.IsZero() && !done.Expires.After(c.now) {
		return
	}
	// A key in debt has no grants. What it has used meanwhile was no debt.
	if was := before.Limits[i]; is.Count == 0 && was.Granted == 0 {
		done.PaidDebt = max(done.Units-is.Granted-max(is.Used-was.Used, 0), 0)
	}
}

func (a Adjustment) validate(kind ratelimit.AdjustmentKind) error {
	switch {
	case strings.TrimSpace(a.ID) == "" && kind == ratelimit.Revoke:
		return fail(ErrInvalid, "a revocation needs the ID of its grant")
	case strings.TrimSpace(a.ID) == "":
		return fail(ErrInvalid, "an adjustment needs an ID, such as the payment's, so that a repeat counts once")
	case len(a.ID) > maxNameBytes:
		return fail(ErrInvalid, "the ID has more than %d bytes", maxNameBytes)
	case kind != ratelimit.Revoke && (a.Units < 1 || a.Units > override.MaxCount):
		return fail(ErrInvalid, "the units lie between 1 and 10^15, and %d does not", a.Units)
	case a.UntilUsed && kind != ratelimit.Grant:
		return fail(ErrInvalid, "only a grant can last until it is used")
	case !a.Expires.IsZero() && kind != ratelimit.Grant:
		return fail(ErrInvalid, "only a grant can expire")
	case !a.Expires.IsZero() && a.UntilUsed:
		return fail(ErrInvalid, "a grant either expires or lasts until it is used")
	}
	return nil
}

// findOneCounter refuses a target with several counters, each of which would get all the units.
func (a *Admin) findOneCounter(ctx context.Context, t Target) (*counter, error) {
	counters, err := a.findCounters(ctx, t)
	if err != nil {
		return nil, err
	}
	first := counters[0]
	if slices.ContainsFunc(counters[1:], func(c *counter) bool { return !c.limit.Shared || !first.limit.Shared || c.key != first.key }) {
		var methods []string
		for _, c := range counters {
			methods = append(methods, c.usage.Methods...)
		}
		return nil, fail(ErrInvalid, "%q counts apart on each of %q: name a method", first.usage.Rule, methods)
	}
	return first, nil
}

// compareKeys is [engine.Redis.CompareKeys]. Without Redis there is no record to compare with.
func (a *Admin) compareKeys(ctx context.Context, method string, l *policy.RateLimit) error {
	if r, inRedis := a.host().Redis(); inRedis {
		return r.CompareKeys(ctx, method, l)
	}
	return nil
}
