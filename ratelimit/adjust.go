package ratelimit

import (
	"context"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

// An AdjustmentKind says what an [Adjustment] does.
type AdjustmentKind uint8

const (
	// Grant lets the key use units beyond the limit's Count. The Count is used first,
	// then grants that end with the period, then those that last.
	Grant AdjustmentKind = iota + 1
	// Charge counts units as used now, whether or not there is room.
	Charge
	// Refund takes units off what is used now, down to what running calls have
	// reserved, however long ago. So it cannot return the reservation of a Reserve
	// check whose process crashed, but a Grant makes up for one. Units that a grant paid for go back to it.
	Refund
)

// adjustmentLife is how long an adjustment's ID is remembered.
const adjustmentLife = 90 * 24 * time.Hour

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
	if err := rule.Validate(); err != nil {
		return Adjusted{}, err
	}
	kind, err := a.transactionKind(rule)
	if err != nil {
		return Adjusted{}, err
	}
	l.prefetcher.flush(ctx, rule, key)
	op := l.newOperation(Check{Rule: rule, Key: key, Cost: 1})
	op.final, op.usage = a.Units, make([]Usage, len(rule.Limits))
	tx := newAdjustment(kind, op, key, a.ID)
	l.fallback.repayFirst(ctx, tx.ops[:1])
	err = tx.ops[0].store.Apply(ctx, tx)
	l.refusals.forget(op.id)
	l.waiters.wake(op.id)
	if err != nil {
		return Adjusted{}, &StoreError{Rule: rule, Err: err}
	}
	op, record := tx.ops[0], tx.ops[1]
	if record.moved != record.final {
		return Adjusted{}, fmt.Errorf("%w adjustment for rule %q: ID %q was used for a different one", ErrInvalid, rule.Name, a.ID)
	}
	done := Adjusted{Result: op.inspection(), Duplicate: !record.charged, Units: op.moved}
	if !done.Duplicate {
		done.Time, done.PeriodEnd = op.counted.times()
	}
	return done, nil
}

// newAdjustment adds the operation for the ID. That is a key of its own, so that calls
// never read it, and its counter holds a hash of the change.
func newAdjustment(kind kind, op operation, key, id string) *Transaction {
	sum := keyhash.Sum(fmt.Sprint(kind, op.final))
	return &Transaction{kind: kind, ops: []operation{op, {request: request{
		rule:      &Rule{Name: op.rule.Name, Limits: []Limit{{Count: maxUnits, Per: adjustmentLife}}},
		id:        keyhash.Sum(op.rule.Scope, op.rule.Name, key, id),
		limiter:   op.limiter,
		beside:    &op.id,
		valueHash: op.valueHash,
		final:     int64(binary.BigEndian.Uint64(sum[:])%maxUnits) + 1,
	}}}}
}

// transactionKind validates the adjustment.
func (a *Adjustment) transactionKind(rule *Rule) (kind, error) {
	var problem string
	switch longest := &rule.Limits[rule.longest()]; {
	case a.ID == "":
		problem = "ID is empty"
	case a.Kind < Grant || a.Kind > Refund:
		problem = fmt.Sprintf("unknown Kind %d", a.Kind)
	case a.Units < 1 || a.Units > maxUnits:
		problem = fmt.Sprintf("Units is %d, want 1 to 1e15", a.Units)
	case a.UntilUsed && a.Kind != Grant:
		problem = "UntilUsed is set, but only a Grant can last"
	case a.Kind == Grant && !rule.takesGrants(rule.longest()):
		problem = "a grant needs the longest limit to be a fixed window, a calendar period or a billing period"
	case a.Kind == Charge && rule.algorithmOf(longest).isBucket() && longest.Count == maxUnits:
		problem = "a charge to a bucket needs its count, which sets how fast the units come back"
	case a.UntilUsed:
		return grantingUntilUsed, nil
	default:
		return [...]kind{Grant: granting, Charge: charging, Refund: refunding}[a.Kind], nil
	}
	return 0, fmt.Errorf("%w adjustment for rule %q: %s", ErrInvalid, rule.Name, problem)
}

// adjust runs an adjustment on s, unless the state of its ID shows that it has run.
func (tx *Transaction) adjust(now int64, s, id *state) {
	op, record := &tx.ops[0], &tx.ops[1]
	id.refresh(record.rule, now, false)
	op.moved, record.charged = 0, id.counters[0].used == 0
	if record.charged {
		id.counters[0].add(id.at, record.final, false)
		id.changed = true
		s.refresh(op.rule, now, false)
		op.counted = s.counting(op.rule) // a refund may close the window, and a charge open it
		if op.moved = s.adjust(op.rule, tx.kind, op.final); op.counted.periodEnd == 0 {
			op.counted = s.counting(op.rule)
		}
	}
	record.moved = id.counters[0].used
	s.clone().inspect(op, now)
}
