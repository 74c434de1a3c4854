package ratelimit

import (
	"context"
	"time"

	"github.com/protoguard/protoguard/internal/limiter"
)

// An AdjustmentKind says what an [Adjustment] does.
type AdjustmentKind = limiter.AdjustmentKind

const (
	// Grant lets the key use units beyond the limit's Count. The Count is used first,
	// and then the grant that ends soonest.
	Grant = limiter.Grant
	// Charge counts units as used now, whether or not there is room.
	Charge = limiter.Charge
	// Refund takes units off what is used now, down to what running calls have
	// reserved, however long ago. So it cannot return the reservation of a Reserve
	// check whose process crashed, but a Grant makes up for one. Units that a grant paid for go back to it.
	Refund = limiter.Refund
	// Revoke takes away what is left of the Grant with the same ID, and has no Units. A key tells
	// up to 32 unspent grants apart. Past that it merges those that end closest together, which can
	// then no longer be revoked.
	Revoke = limiter.Revoke
)

// An Adjustment is a credit or a correction for one key.
type Adjustment struct {
	// ID makes the adjustment count once for its rule and key, however often it is
	// repeated within 90 days. Stores see only its hash.
	ID   string
	Kind AdjustmentKind
	// Units is from 1 to 1e15.
	Units int64
	// UntilUsed makes a Grant outlast the period, for up to 3660 days after the key's
	// last charge. Any other ends with the period or, if it is made after a limit's
	// ResetsAt has passed, with the one that follows.
	UntilUsed bool
	// Expires, in place of UntilUsed, ends a Grant at that time, whatever the period.
	Expires time.Time
}

// Adjusted is the outcome of [Limiter.Adjust].
type Adjusted struct {
	// Result is what [Limiter.Inspect] would return afterwards.
	Result Result
	// Duplicate reports that the ID had been applied before, so that nothing changed.
	Duplicate bool
	// Units is by how much the use fell or rose, or the grants grew. It is less than
	// asked for where a Refund found less to give back, and zero for a duplicate.
	Units int64
	// Overage is the part of a Refund that had been overage.
	Overage int64
	// PeriodEnd and Time are as in a [FinalCharge], and zero for a duplicate.
	PeriodEnd, Time time.Time
}

// Adjust applies an adjustment to the rule's longest limit. That is the one with
// ResetsAt, if there is one. A Grant needs it to be a period or a fixed window.
// A caller who does not know the key's Count passes 1e15, and the next call then
// decides how much of a Charge falls on grants. If the period ends first, the last Count
// seen since the key had grants decides. A bucket cannot be charged that way.
//
// Adjust ignores OnStoreError. After a [StoreError] the adjustment may or may not have
// been applied, so repeat it. An ID that was used for another change is an [ErrInvalid].
func (l *Limiter) Adjust(ctx context.Context, rule *Rule, key string, a Adjustment) (Adjusted, error) {
	done, err := l.internal().Adjust(ctx, rule, key, limiter.Adjustment(a))
	return Adjusted(done), err
}
