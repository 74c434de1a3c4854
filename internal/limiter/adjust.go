package limiter

import (
	"context"
	"encoding/binary"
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
)

// adjustmentLife is how long an adjustment's ID is remembered.
const adjustmentLife = 90 * 24 * time.Hour

// An Adjustment is as ratelimit.Adjustment.
type Adjustment struct {
	ID        string
	Kind      AdjustmentKind
	Units     int64
	UntilUsed bool
}

// Adjusted is as ratelimit.Adjusted.
type Adjusted struct {
	Result          Result
	Duplicate       bool
	Units           int64
	PeriodEnd, Time time.Time
}

// Adjust applies an adjustment to the rule's longest limit, once for its ID.
func (l *Limiter) Adjust(ctx context.Context, rule *Rule, key string, a Adjustment) (Adjusted, error) {
	if err := rule.Validate(); err != nil {
		return Adjusted{}, err
	}
	change, err := a.change(rule)
	if err != nil {
		return Adjusted{}, err
	}
	l.prefetcher.flush(ctx, rule, key)
	op := l.newOperation(Check{Rule: rule, Key: key, Cost: 1})
	op.Final, op.Usage = a.Units, make([]count.Usage, len(rule.Limits))
	tx := newAdjustment(change, op, key, a.ID)
	l.fallback.repayFirst(ctx, tx.ops[:1])
	err = tx.ops[0].store.Apply(ctx, tx)
	l.refusals.forget(op.id)
	l.waiters.wake(op.id)
	if err != nil {
		return Adjusted{}, &StoreError{Rule: rule, Err: err}
	}
	op, record := tx.ops[0], tx.ops[1]
	if record.Moved != record.Final {
		return Adjusted{}, fmt.Errorf("%w adjustment for rule %q: ID %q was used for a different one", ErrInvalid, rule.Name, a.ID)
	}
	done := Adjusted{Result: op.inspection(), Duplicate: !record.Charged, Units: op.Moved}
	if !done.Duplicate {
		done.Time, done.PeriodEnd = op.Counted.Times()
	}
	return done, nil
}

// newAdjustment adds the operation for the ID. That is a key of its own, so that calls
// never read it, and its counter holds a hash of the change.
func newAdjustment(change count.Change, op operation, key, id string) *Transaction {
	sum := keyhash.Sum(fmt.Sprint(change, op.Final))
	return &Transaction{kind: adjusting, change: change, ops: []operation{op, {request: request{
		rule:      &Rule{Name: op.rule.Name, Limits: []count.Limit{{Count: count.MaxUnits, Per: adjustmentLife}}},
		id:        keyhash.Sum(op.rule.Scope, op.rule.Name, key, id),
		limiter:   op.limiter,
		beside:    &op.id,
		valueHash: op.valueHash,
		Request:   count.Request{Final: int64(binary.BigEndian.Uint64(sum[:])%count.MaxUnits) + 1},
	}}}}
}

// change validates the adjustment.
func (a *Adjustment) change(rule *Rule) (count.Change, error) {
	var problem string
	switch longest := &rule.Limits[rule.terms().Longest()]; {
	case a.ID == "":
		problem = "ID is empty"
	case a.Kind < Grant || a.Kind > Refund:
		problem = fmt.Sprintf("unknown Kind %d", a.Kind)
	case a.Units < 1 || a.Units > count.MaxUnits:
		problem = fmt.Sprintf("Units is %d, want 1 to 1e15", a.Units)
	case a.UntilUsed && a.Kind != Grant:
		problem = "UntilUsed is set, but only a Grant can last"
	case a.Kind == Grant && !rule.terms().TakesGrants(rule.terms().Longest()):
		problem = "a grant needs the longest limit to be a fixed window, a calendar period or a billing period"
	case a.Kind == Charge && rule.terms().AlgorithmOf(longest) >= count.TokenBucket && longest.Count == count.MaxUnits:
		problem = "a charge to a bucket needs its count, which sets how fast the units come back"
	case a.UntilUsed:
		return count.GrantingUntilUsed, nil
	default:
		return [...]count.Change{Grant: count.Granting, Charge: count.Charging, Refund: count.Refunding}[a.Kind], nil
	}
	return 0, fmt.Errorf("%w adjustment for rule %q: %s", ErrInvalid, rule.Name, problem)
}

// adjust runs an adjustment on s, unless the state of its ID shows that it has run.
func (tx *Transaction) adjust(now int64, s, id *count.State) {
	op, record := &tx.ops[0], &tx.ops[1]
	if id.MarkOnce(record.arithmetic(), now); record.Charged {
		s.ApplyAdjustment(op.arithmetic(), tx.change, now)
	} else {
		op.Moved = 0
		s.Inspect(op.arithmetic(), now)
	}
}
