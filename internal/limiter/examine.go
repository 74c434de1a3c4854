package limiter

import (
	"context"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/count"
)

// An Examined key is what its store and the ledger each have of one period.
type Examined struct {
	Period count.Period
	// Final is the store's final use, and Held adds what running calls have reserved. Both leave
	// out the use that the ledger was never to have, such as that from before it was in use.
	Final, Held, Recorded int64
	// The grants include what they have paid for in the period.
	StoredGrants, RecordedGrants int64
	// Overage is the store's, and Unrecorded the use that Final leaves out.
	Overage, Unrecorded int64
}

// Examine reads a key from the ledger and then from its store, whose time is now. It restores nothing.
func (l *Limiter) Examine(ctx context.Context, rule *Rule, key string, now time.Time) (e Examined, err error) {
	if err := rule.Validate(); err != nil {
		return e, err
	}
	op := l.newOperation(Check{Rule: rule, Key: key, Cost: 1, Itemized: true})
	op.RecallsCounts = true
	restored := op
	op.Usage, restored.Usage = make([]count.Usage, len(rule.Limits)), make([]count.Usage, len(rule.Limits))
	balance, err := l.balances.ledger.Balance(ctx, op.id)
	if err != nil {
		return e, &StoreError{Rule: rule, Err: err}
	}
	stored := &(&Transaction{kind: inspecting, ops: []operation{op}}).applyTo(ctx, op.store)[0]
	if stored.err != nil {
		raisePanic(stored.err)
		return e, &StoreError{Rule: rule, Err: stored.err}
	}
	restored.Balance, restored.Fresh = &balance, true
	var state count.State
	state.Restore(restored.arithmetic(), now.UnixMicro())

	longest, st := rule.terms().Longest(), stored.Statement
	if was := restored.Statement.Period; !rule.Limits[longest].ResetsAt.IsZero() && (st.Period.End > was.End || st.Period.Start > was.Start) {
		// A call that is refused can renew the key, and leaves nothing in the ledger.
		renewed := restored.arithmetic()
		renewed.Rule.Limits = slices.Clone(rule.Limits)
		limit := &renewed.Rule.Limits[longest]
		limit.StartsAt, limit.ResetsAt = time.UnixMicro(st.Period.Start), time.UnixMicro(st.Period.End)
		state.Restore(renewed, now.UnixMicro())
	}
	e.StoredGrants = st.Included - stored.Usage[longest].Count
	e.RecordedGrants = restored.Statement.Included - restored.Usage[longest].Count
	// The store may have lost the key, or its renewal.
	if e.Period = restored.Statement.Period; st.Period.End > 0 && st.Period.End >= min(e.Period.End, now.UnixMicro()) {
		e.Period, e.Final, e.Held = st.Period, st.Used-st.Unrecorded, stored.Usage[longest].Used-st.Unrecorded
		e.Overage, e.Unrecorded = stored.Usage[longest].Overage, st.Unrecorded
	}
	for _, use := range balance.Use {
		if use.Period == e.Period {
			e.Recorded = use.Units
		}
	}
	return e, nil
}
