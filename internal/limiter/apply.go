package limiter

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"

	"github.com/protoguard/protoguard/internal/count"
)

// applyByStore gives each operation to its own store, and returns the operations with
// their outcomes. A store that failed may still be writing to what it was given,
// so failed operations come back as copies.
func applyByStore(ctx context.Context, tx *Transaction) []operation {
	store := tx.ops[0].store
	for i := 1; i < len(tx.ops); i++ {
		if tx.ops[i].store != store {
			applySplit(ctx, tx, func(op *operation) Store { return op.store }, applyByStore)
			return tx.ops
		}
	}
	return tx.applyTo(ctx, store)
}

// A storePanic carries a store's panic from whichever goroutine met it. A call panics with
// it once it has given back its other charges. Work in the background takes it for a failure.
type storePanic struct { //nolint:errname // it is a panic first
	cause string
	stack []byte
}

func (p *storePanic) Error() string {
	return "ratelimit: the store panicked: " + p.cause + "\n\n" + string(p.stack)
}

func raisePanic(err error) {
	if p, ok := errors.AsType[*storePanic](err); ok {
		panic(p)
	}
}

// errUnknownFate marks a settlement that a user's store has failed after it ran. It cannot be sent again.
var errUnknownFate = errors.New("it may have been applied")

// applyTo returns the operations after store has applied them. After a failure it
// returns copies with err set, and reads only fields that no store writes.
func (tx *Transaction) applyTo(ctx context.Context, store Store) (ops []operation) {
	var err error
	defer func() {
		if cause := recover(); cause != nil {
			err = &storePanic{fmt.Sprint(cause), debug.Stack()}
		}
		if err == nil {
			return
		}
		ops = make([]operation, len(tx.ops))
		for i := range ops {
			op := &tx.ops[i]
			if ops[i] = op.withoutOutcome(); tx.kind == settling {
				ops[i].request, ops[i].StartAt, ops[i].PeriodEnd = op.request, op.StartAt, op.PeriodEnd
			}
			ops[i].hold, ops[i].err = op.hold, err
		}
	}()
	switch err = store.Apply(ctx, tx); {
	case err == nil || tx.kind != settling || tx.reached.Load():
	case tx.ran.Load():
		err = fmt.Errorf("%w: %w", errUnknownFate, err)
	default:
		err = notSent(err)
	}
	return tx.ops
}

// withoutOutcome returns a copy that has only the request, as the call made it.
func (op *operation) withoutOutcome() operation {
	again := operation{request: op.request}
	again.Reserve, again.provisional = op.Reserve && !op.provisional || op.callerConfirms, op.callerConfirms
	again.Usage = make([]count.Usage, len(op.rule.Limits))
	return again
}

// applySplit splits a transaction that spans several stores or slots, and applies the
// parts at the same time. Each part charges as if it were the whole call, so the
// Limiter must give back what another part turns out to refuse.
func applySplit[K comparable](ctx context.Context, tx *Transaction, partOf func(*operation) K, apply func(context.Context, *Transaction) []operation) {
	var names []K
	var parts [][]int
	for i := range tx.ops {
		name := partOf(&tx.ops[i])
		p := slices.Index(names, name)
		if p < 0 {
			p, names, parts = len(names), append(names, name), append(parts, nil)
		}
		parts[p] = append(parts[p], i)
	}
	enforcing := 0 // parts that can refuse the call
	for _, members := range parts {
		if slices.ContainsFunc(members, func(m int) bool { return !tx.ops[m].rule.Shadow }) {
			enforcing++
		}
	}
	run := func(members []int) {
		part := &Transaction{kind: tx.kind, ops: make([]operation, len(members))}
		for i, m := range members {
			part.ops[i] = tx.ops[m]
			if op := &part.ops[i]; tx.kind == taking && enforcing > 1 && op.mustBeProvisional() {
				op.Reserve, op.provisional = true, true
			}
		}
		for i, op := range apply(ctx, part) {
			tx.ops[members[i]] = op
		}
	}
	var others sync.WaitGroup
	for _, members := range parts[1:] {
		others.Go(func() { run(members) })
	}
	run(parts[0])
	others.Wait()
}

// mustBeProvisional is for a call that is decided in parts. If one part refuses it, the
// charges of the others still count until they are refunded, which could refuse or ban
// another caller. Such a charge is therefore provisional: it is made as a reservation,
// so that calls which would fit without it wait for the outcome.
func (op *operation) mustBeProvisional() bool {
	return !op.Reserve && op.Most == 0 && !op.rule.Shadow && (op.mixedKeys || op.rule.Ban > 0)
}

// confirm makes the provisional charges ordinary ones.
func (l *Limiter) confirm(ctx context.Context, charges []*operation) {
	var ops []operation
	var confirmed []*operation
	for _, op := range charges {
		if op.provisional && !op.callerConfirms {
			ops, confirmed = append(ops, op.settlement(count.Unreserve)), append(confirmed, op)
			op.provisional, op.Reserve = false, false
		}
	}
	ops, _ = l.settle(ctx, ops) // an unconfirmed charge counts all the same
	for i, op := range confirmed {
		if st := ops[i].Statement; st != nil && op.Statement != nil && st.Period == op.Statement.Period {
			op.Statement = st // only now is it known to be overage
		}
	}
}
