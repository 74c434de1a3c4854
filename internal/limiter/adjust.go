package limiter

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

// An AdjustmentKind says what an [Adjustment] does.
type AdjustmentKind uint8

// Package ratelimit documents the kinds.
const (
	Grant AdjustmentKind = iota + 1
	Charge
	Refund
	Revoke
)

// adjustmentLife is how long an adjustment's ID is remembered.
const adjustmentLife = 90 * 24 * time.Hour

// An Adjustment is as ratelimit.Adjustment.
type Adjustment struct {
	ID        string
	Kind      AdjustmentKind
	Units     int64
	UntilUsed bool
	Expires   time.Time
}

// Adjusted is as ratelimit.Adjusted.
type Adjusted struct {
	Result          Result
	Duplicate       bool
	Units, Overage  int64
	PeriodEnd, Time time.Time
}

// Adjust applies an adjustment to the rule's longest limit, once for its ID.
func (l *Limiter) Adjust(ctx context.Context, rule *Rule, key string, a Adjustment) (Adjusted, error) {
	if err := rule.Validate(); err != nil {
		return Adjusted{}, err
	}
	change, err := a.Change(rule)
	if err != nil {
		return Adjusted{}, err
	}
	l.prefetcher.flush(ctx, rule, key)
	op := l.newOperation(Check{Rule: rule, Key: key, Cost: 1})
	op.Usage = make([]count.Usage, len(rule.Limits))
	if a.Kind == Revoke { // which is harmless to repeat, and has its grant's ID
		a.ID = rand.Text()
	}
	tx := newAdjustment(&change, op, key, a.ID)
	l.fallback.repayFirst(ctx, tx.ops[:1])
	err = tx.ops[0].store.Apply(ctx, tx)
	l.refusals.forget(op.id)
	l.waiters.wake(op.id)
	if err != nil {
		return Adjusted{}, &StoreError{Rule: rule, Err: err}
	}
	op, record := tx.ops[0], tx.ops[1]
	if record.Moved != record.Final {
		return Adjusted{}, IDReused(rule, a.ID)
	}
	done := Adjusted{Result: op.inspection(), Duplicate: !record.Charged, Units: op.Moved, Overage: op.Taken}
	if !done.Duplicate {
		done.Time, done.PeriodEnd = op.Counted.Times()
	}
	return done, nil
}

// newAdjustment adds the operation for the ID. That is a key of its own, so that calls
// never read it, and its counter holds a hash of the change.
func newAdjustment(change *count.Adjustment, op operation, key, id string) *Transaction {
	text := fmt.Sprint(change.Change, change.Units)
	if change.Expires != 0 {
		text += fmt.Sprint(" until ", change.Expires)
	}
	sum := keyhash.Sum(text)
	return &Transaction{kind: adjusting, change: change, ops: []operation{op, {request: request{
		rule:      &Rule{Name: op.rule.Name, Limits: []count.Limit{{Count: count.MaxUnits, Per: adjustmentLife}}},
		id:        keyhash.Sum(op.rule.Scope, op.rule.Name, key, id),
		limiter:   op.limiter,
		beside:    &op.id,
		valueHash: op.valueHash,
		Request:   count.Request{Final: int64(binary.BigEndian.Uint64(sum[:])%count.MaxUnits) + 1},
	}}}}
}

// Change validates the adjustment, and returns it as a key takes it.
func (a *Adjustment) Change(rule *Rule) (count.Adjustment, error) {
	var problem string
	switch longest := &rule.Limits[rule.terms().Longest()]; {
	case a.ID == "":
		problem = "ID is empty"
	case a.Kind < Grant || a.Kind > Revoke:
		problem = fmt.Sprintf("unknown Kind %d", a.Kind)
	case a.Kind == Revoke && a.Units != 0:
		problem = "Units is set, but a Revoke takes all that is left of its grant"
	case a.Kind != Revoke && a.Units < 1 || a.Units > count.MaxUnits:
		problem = fmt.Sprintf("Units is %d, want 1 to 1e15", a.Units)
	case a.UntilUsed && a.Kind != Grant:
		problem = "UntilUsed is set, but only a Grant can last"
	case !a.Expires.IsZero() && (a.Kind != Grant || a.UntilUsed):
		problem = "Expires is set, but only a Grant without UntilUsed can expire"
	case !a.Expires.IsZero() && (a.Expires.Unix() <= 0 || a.Expires.Unix() >= count.MaxTime/count.OneSecond):
		problem = fmt.Sprintf("Expires is %v, want a time between 1970 and 2160", a.Expires)
	case (a.Kind == Grant || a.Kind == Revoke) && !rule.terms().TakesGrants(rule.terms().Longest()):
		problem = "a grant needs the longest limit to be a fixed window, a calendar period or a billing period"
	case a.Kind == Charge && rule.terms().AlgorithmOf(longest) >= count.TokenBucket && longest.Count == count.MaxUnits:
		problem = "a charge to a bucket needs its count, which sets how fast the units come back"
	default:
		id := keyhash.Sum(a.ID)
		change := count.Adjustment{Units: a.Units, Grant: int64(binary.BigEndian.Uint64(id[:])%(count.MaxExact-1)) + 1}
		change.Change = [...]count.Change{Grant: count.Granting, Charge: count.Charging, Refund: count.Refunding, Revoke: count.Revoking}[a.Kind]
		if a.UntilUsed || !a.Expires.IsZero() {
			change.Change, change.Expires = count.GrantingUntilUsed, a.Expires.UnixMicro()*bit(!a.UntilUsed)
		}
		return change, nil
	}
	return count.Adjustment{}, fmt.Errorf("%w adjustment for rule %q: %s", ErrInvalid, rule.Name, problem)
}

// Adjusted reports whether Adjust has applied an adjustment with this ID to the key, in the 90 days
// for which the store remembers. A ledger does not know of those from before it was in use.
func (l *Limiter) Adjusted(ctx context.Context, rule *Rule, key, id string, change *count.Adjustment) (bool, error) {
	tx := newAdjustment(change, l.newOperation(Check{Rule: rule, Key: key}), key, id)
	record := tx.ops[1]
	record.Usage = make([]count.Usage, 1)
	done := (&Transaction{kind: inspecting, ops: []operation{record}}).applyTo(ctx, tx.ops[0].store)[0]
	switch {
	case done.err != nil:
		return false, &StoreError{Rule: rule, Err: done.err}
	case done.Usage[0].Used != 0 && done.Usage[0].Used != record.Final:
		return false, IDReused(rule, id)
	}
	return done.Usage[0].Used != 0, nil
}

// ErrIDReused ends the error of [IDReused].
var ErrIDReused = errors.New("was used for a different one")

// IDReused is the error for an ID that two different adjustments have.
func IDReused(rule *Rule, id string) error {
	return fmt.Errorf("%w adjustment for rule %q: ID %q %w", ErrInvalid, rule.Name, id, ErrIDReused)
}

// adjust runs an adjustment on s, unless the state of its ID shows that it has run.
func (tx *Transaction) adjust(now int64, s, id *count.State) {
	op, record := &tx.ops[0], &tx.ops[1]
	if id.MarkOnce(record.arithmetic(), now); record.Charged {
		s.ApplyAdjustment(op.arithmetic(), tx.change, now)
	} else {
		op.Moved, op.Taken = 0, 0
		s.Inspect(op.arithmetic(), now)
	}
}
