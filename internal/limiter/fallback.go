package limiter

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/redislink"
)

// A fallback is a memory store that decides calls while their own store is down. A key
// starts there from the state that this process last saw. It leaves once the units
// admitted meanwhile have been added to its own store, which repay.go does.
type fallback struct {
	memory   *MemoryStore
	seen     *lastSeen
	standard Store       // of the rules that name none
	ending   atomic.Bool // the Limiter is closing, so what running calls have reserved is owed too
	inUse    atomic.Bool // written under memory.mu

	// These belong to maintain.
	repayAt time.Time
	pause   time.Duration
}

func newFallback(standard Store, opts Options) *fallback {
	f := &fallback{memory: NewMemoryStore(MemoryOptions{MaxKeys: opts.MaxLocalKeys, Now: opts.Now}), standard: standard}
	f.seen = &lastSeen{max: min(f.memory.maxKeys, maxSeenKeys), now: f.memory.now, index: map[uint64]int32{}, skews: map[Store]int64{}}
	f.memory.prepareKey = f.prepareKey
	return f
}

// Apply implements [Store].
func (f *fallback) Apply(ctx context.Context, tx *Transaction) error { return f.memory.Apply(ctx, tx) }

// prepareKey starts a new key from its last snapshot, and notes which store its
// admissions are owed to. The caller holds f.memory.mu.
func (f *fallback) prepareKey(r *storedKey, op *operation) {
	if r.debt == nil {
		f.seen.restore(op.id, cmp.Or(op.rule.Store, f.standard), &r.State)
		r.debt = &debt{Debt: count.NewDebt(&r.State)}
	}
	r.debt.BeforeCall(op.rule.terms(), f.memory.now())
	r.debt.key = request{
		rule: op.rule, limiter: op.limiter, store: cmp.Or(op.rule.Store, f.standard), seen: f.seen, id: op.id, valueHash: op.valueHash, recorded: op.recorded,
	}
	if !f.inUse.Swap(true) {
		repeat(f, repayInterval, (*fallback).maintain)
	}
}

// mirror applies a settlement or a report that its store has failed to take to what the
// fallback knows of that store. It is no debt, since the store will get it by itself.
func (f *fallback) mirror(failed *operation) {
	if failed.seen == nil || failed.degraded || failed.Final == count.Unreserve {
		return
	}
	op := failed.settlement(failed.Final)
	if op.Reserve, op.Balance = false, nil; failed.hold != nil { // reservations are plain charges here
		op.hold = &holding{Holding: count.Holding{Report: failed.hold.Report}}
	}
	settle := func(s *count.State) { s.ApplySettlement(op.arithmetic(), f.memory.now()) }
	f.memory.mu.Lock()
	defer f.memory.mu.Unlock()
	f.seen.update(&op, settle)
	if r := f.memory.byID[op.id]; r != nil {
		r.debt.Paid(op.arithmetic(), f.memory.now())
		settle(&r.State)
	}
}

// isOutage reports whether the store is down. One that is only overloaded still counts
// other calls, so admitting more locally would exceed the limit.
func isOutage(err error) bool {
	return !errors.Is(err, redislink.ErrOverloaded) && !errors.Is(err, redislink.ErrUnsupported)
}

// assumesNoGrant reports whether a failed operation is refused for its cost alone. An outage
// must not admit what the count forbids. A quota that may fail the call does so instead,
// since its callers are likely to have grants, and should try again.
func (op *operation) assumesNoGrant() bool {
	if !op.rule.terms().NeedsGrant(op.Cost) || op.seen != nil && isOutage(op.err) {
		return false
	}
	return op.rule.Limits[op.rule.terms().Longest()].Per != 0 || op.rule.OnStoreError == OnStoreErrorAllow
}

// uncounted is the store of a charge that is billed although its own store has failed.
var uncounted Store = &failedStore{}

// fallBack decides the failed operations as their rules' OnStoreError says.
func (l *Limiter) fallBack(ctx context.Context, ops []operation) error {
	for i := range ops {
		op := &ops[i]
		if p, ok := errors.AsType[*storePanic](op.err); ok {
			return p
		}
		if op.err != nil && !op.Forced && op.assumesNoGrant() {
			op.err, op.degraded, op.Status = nil, true, count.TooCostly
			op.rule.terms().DescribeTooCostly(op.Cost, op.Usage)
		}
	}
	var local []operation
	for i := range ops {
		op := &ops[i]
		switch {
		case op.err == nil:
		case ctx.Err() != nil:
			return ctx.Err()
		case op.seen != nil && isOutage(op.err):
			again := op.withoutOutcome()
			again.store, again.degraded, again.Balance = l.fallback, true, nil
			local = append(local, again)
		default:
			// If another rule has refused the call, report that refusal rather than the error.
			if overall, _ := worst(ops); overall < count.Limited && !op.rule.Shadow && op.rule.OnStoreError != OnStoreErrorAllow {
				return &StoreError{Rule: op.rule, Err: op.err}
			}
			if op.err, op.degraded, op.Usage = nil, true, nil; op.Forced || op.billed && l.balances != nil {
				op.Charged, op.store, op.hold = true, uncounted, nil
				op.guessStatement()
			}
		}
	}
	if len(local) == 0 {
		return nil
	}
	tx := &Transaction{kind: taking, ops: local}
	if overall, _ := worst(ops); overall >= count.Limited { // the call is refused already, so charge nothing
		tx.kind = inspecting
	}
	if tx.kind == taking {
		l.pools.ask(local)
	}
	local = tx.applyTo(ctx, l.fallback)
	if l.pools.answer(local); local[0].err != nil {
		return &StoreError{Rule: local[0].rule, Err: local[0].err}
	}
	for i := range ops {
		if ops[i].err != nil {
			ops[i], local = local[0], local[1:]
		}
	}
	return nil
}

// isFinal reports whether an operation that has failed would do so for ever.
func isFinal(err error) bool {
	return errors.Is(err, redislink.ErrClosed) || errors.Is(err, count.ErrCorrupt)
}
