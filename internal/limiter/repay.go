package limiter

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/redislink"
)

const (
	repayInterval = 100 * time.Millisecond
	// A RedisStore that is down fails at once. A user's store may not, so it is asked ever less often.
	maxRepayPause = time.Minute
	// So many keys are tried to see whether a store is back, before all the others are.
	probes       = 4
	sweepPerLock = 1024
)

// A debt is what the fallback has admitted on a key, and its store has yet to count.
type debt struct {
	*count.Debt
	key     request
	payment *payment // under way
}

type payment struct {
	done chan struct{}
	err  error
	// abandoned says that the call which began it has left, so err is not the store's.
	abandoned bool
}

// A failedStore gives its error for every transaction.
type failedStore struct{ err error }

func (s *failedStore) Apply(context.Context, *Transaction) error { return s.err }

// repayFirst pays the debts on the operations' keys, so that no store decides on too
// low a count. If a payment fails, its operation fails with the same error.
func (f *fallback) repayFirst(ctx context.Context, ops []operation) {
	if !f.inUse.Load() {
		return
	}
	var payments [maxChecks]*payment
	for i := range ops {
		payments[i] = f.paymentFor(ctx, &ops[i])
	}
	for i, p := range payments[:len(ops)] {
		for p != nil {
			select {
			case <-p.done:
				if p.abandoned && ctx.Err() == nil {
					p = f.paymentFor(ctx, &ops[i])
					continue
				}
				if p.err != nil {
					ops[i].store = &failedStore{p.err}
				}
			case <-ctx.Done():
				ops[i].store = &failedStore{ctx.Err()}
			}
			break
		}
	}
}

// paymentFor returns nil if the operation's key is not in the fallback.
func (f *fallback) paymentFor(ctx context.Context, op *operation) *payment {
	f.memory.mu.Lock()
	defer f.memory.mu.Unlock()
	if r := f.memory.byID[op.id]; r != nil && op.seen != nil {
		return f.startPayment(ctx, r)
	}
	return nil
}

// startPayment joins the key's payment, or begins one. The caller holds f.memory.mu.
func (f *fallback) startPayment(ctx context.Context, r *storedKey) *payment {
	if r.debt.payment != nil {
		return r.debt.payment
	}
	p := &payment{done: make(chan struct{})}
	r.debt.payment = p
	key := operation{request: r.debt.key}
	go func() {
		defer close(p.done)
		p.err = f.pay(ctx, r, key)
		p.abandoned = p.err != nil && ctx.Err() != nil
		f.memory.mu.Lock()
		defer f.memory.mu.Unlock()
		r.debt.payment = nil
		f.catchUp(r, key.rule)
		owed, open := r.unitsOwed(f.memory.now())
		if r.InHeap() && (p.err == nil && !open && owed == 0 || errors.Is(p.err, redislink.ErrClosed)) {
			f.memory.remove(r)
		}
	}()
	return p
}

// catchUp brings the debt up to what was last seen of its key. The caller holds f.memory.mu.
func (f *fallback) catchUp(r *storedKey, rule *Rule) {
	var seen count.State
	found := f.seen.restore(r.id, r.debt.key.store, &seen)
	r.debt.CatchUp(rule.terms(), &seen, found, f.memory.now())
}

// pay adds the debt to the store. A payment counts as made once it is sent: Redis gets it
// in the end, and a user's store that fails may have applied it.
func (f *fallback) pay(ctx context.Context, r *storedKey, key operation) error {
	look := &Transaction{kind: inspecting, ops: []operation{key.withoutOutcome()}}
	if err := look.applyTo(ctx, key.store)[0].err; err != nil { // it is not back yet
		return err
	}
	f.memory.mu.Lock()
	if key.rule.terms().HasPeriod() { // the read may have shown a renewal
		f.catchUp(r, key.rule)
	}
	repayments := r.debt.Repayments(key.rule.terms(), f.memory.now())
	f.memory.mu.Unlock()

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), backgroundTimeout)
	defer cancel()
	for _, part := range repayments {
		charge, rule := key, *key.rule
		rule.Limits = part.Limits
		charge.rule, charge.StartAt, charge.Final, charge.PeriodEnd = &rule, part.StartAt, part.Final, part.PeriodEnd
		var err error
		if rest := charge.besideLedger(); rest.rule.terms().Exempt() < len(rule.Limits) {
			err = key.limiter.deliver(ctx, []operation{rest})[0].err
		}
		f.memory.mu.Lock()
		r.debt.Paid(charge.arithmetic(), f.memory.now())
		f.memory.mu.Unlock()
		if err != nil {
			return err
		}
	}
	return nil
}

// besideLedger returns the part of a repayment that the key will not get from its ledger.
func (op operation) besideLedger() operation {
	if op.recorded {
		rule := *op.rule
		rule.Limits = slices.Clone(rule.Limits)
		for i := range rule.Limits {
			rule.Limits[i].Exempt = rule.Limits[i].Exempt || i == op.rule.terms().Longest() || op.StartAt == count.SpendGrants
		}
		op.rule, op.recorded = &rule, false
	}
	return op
}

func (r *storedKey) unitsOwed(now int64) (units int64, open bool) {
	return r.debt.Owed(r.debt.key.rule.terms(), now)
}

// maintain frees the keys that have expired, and repays the others whether or not they
// are called again. It reports whether any remain.
func (f *fallback) maintain() bool {
	m := f.memory
	for more := true; more; {
		m.mu.Lock()
		for n := 0; more && n < sweepPerLock; n++ {
			more = m.sweep(m.now())
		}
		m.mu.Unlock()
	}
	if now := time.Now(); !now.Before(f.repayAt) {
		ctx, cancel := context.WithTimeout(context.Background(), backgroundTimeout)
		defer cancel()
		if err := f.repayAll(ctx); err == nil || errors.Is(err, redislink.ErrNotSent) {
			f.pause = 0
		} else {
			f.pause = min(2*f.pause+repayInterval, maxRepayPause)
		}
		f.repayAt = now.Add(f.pause)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	f.inUse.Store(len(m.byID) > 0)
	return f.inUse.Load()
}

// repayAll repays every key, if a few of them show that their store is back.
func (f *fallback) repayAll(ctx context.Context) error {
	m := f.memory
	var sample []*storedKey
	m.mu.Lock()
	for range min(len(m.byExpiry), probes) {
		sample = append(sample, m.byExpiry[rand.N(len(m.byExpiry))])
	}
	m.mu.Unlock()
	if err := f.repay(ctx, sample, true); err != nil {
		return err
	}
	for keys := range slices.Chunk(f.keys(), atOnce) {
		_ = f.repay(ctx, keys, false) // the next round tries again
	}
	return nil
}

func (f *fallback) keys() []*storedKey {
	f.memory.mu.Lock()
	defer f.memory.mu.Unlock()
	return slices.Clone(f.memory.byExpiry)
}

// repay fails if every payment does. Unless it is to probe, it passes
// over keys that owe nothing yet and must stay.
func (f *fallback) repay(ctx context.Context, keys []*storedKey, probe bool) (err error) {
	var payments []*payment
	f.memory.mu.Lock()
	for _, r := range keys {
		r.debt.Final = f.ending.Load()
		if units, open := r.unitsOwed(f.memory.now()); r.InHeap() && ctx.Err() == nil && (probe || units > 0 || !open) {
			payments = append(payments, f.startPayment(ctx, r))
		}
	}
	f.memory.mu.Unlock()
	for i, p := range payments {
		select {
		case <-p.done:
			if i == 0 || p.err == nil {
				err = p.err
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return err
}

// owed returns the units that the stores lack.
func (f *fallback) owed() (sum int64) {
	for keys := range slices.Chunk(f.keys(), sweepPerLock) {
		f.memory.mu.Lock()
		for _, r := range keys {
			units, _ := r.unitsOwed(f.memory.now())
			sum = min(sum+units, count.MaxExact)
		}
		f.memory.mu.Unlock()
	}
	return sum
}
