package ratelimit

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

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
	key request
	// known is the key as its store has it. It ages as the fallback's state does, so
	// the difference between them is what was admitted here and still counts.
	known   state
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
		owed, open := r.owed(key.rule, f.memory.now())
		if r.InHeap() && (p.err == nil && !open && owed == [maxLimits]sumOwed{} && r.owedToGrants() == 0 || errors.Is(p.err, redislink.ErrClosed)) {
			f.memory.remove(r)
		}
	}()
	return p
}

// catchUp adds what the store has been seen to count since the key entered the
// fallback, so that the next outage starts from there. The caller holds f.memory.mu.
func (f *fallback) catchUp(r *storedKey, rule *Rule) {
	var seen state
	found := f.seen.restore(r.id, r.debt.key.store, &seen)
	now, known, longest := f.memory.now(), &r.debt.known, rule.longest()
	seen.refresh(rule, now+seen.skew, false)
	now += r.skew
	for _, s := range []*state{known, &r.state} {
		s.refresh(rule, now, false)
		if c, end := &s.counters[longest], seen.counters[longest].ends; c.period == billingPeriod && c.ends <= s.at && end > 0 {
			s.renew(c, end) // another replica may have renewed it
			s.openPeriods(rule)
		}
	}
	if a, b := &seen.counters[longest], &known.counters[longest]; a.period == billingPeriod && a.ends != b.ends && min(a.ends, b.ends) <= now {
		a.used, found = 0, false // one of them has missed a renewal
	}
	if seen.bannedUntil > 0 {
		seen.bannedUntil += r.skew - seen.skew
	}
	r.bannedUntil = max(r.bannedUntil, seen.bannedUntil)
	for i := range rule.Limits {
		if more := seen.counters[i].used - known.counters[i].used; more > 0 {
			known.counters[i].settle(known.at, 0, 0, more)
			r.counters[i].settle(r.at, 0, 0, more)
		}
	}
	if found && seen.counters[longest].used == known.counters[longest].used { // or else a payment is in doubt
		r.adoptGrants(rule, seen.grants)
	}
}

// adoptGrants replaces the key's grants with the store's, less what is owed to them.
func (r *storedKey) adoptGrants(rule *Rule, stored *grants) {
	known, ours, owed, longest := &r.debt.known, r.grants, r.owedToGrants(), rule.longest()
	known.grants, r.grants = stored, stored.clone()
	if r.grants.spend(owed); r.grants != nil && ours != nil {
		r.grants.formerDrawn, r.grants.formerRoom, r.grants.formerEnd = ours.formerDrawn, ours.formerRoom, ours.formerEnd
	}
	r.account(rule, longest, min(known.counters[longest].used, r.counters[longest].used), false)
}

// owedToGrants is what the fallback drew from lasting grants in periods that have ended.
func (r *storedKey) owedToGrants() int64 {
	return max(r.debt.known.grants.unspent()-r.grants.unspent(), 0)
}

// pay adds the debt to the store. A payment counts as made once it is sent: Redis gets it
// in the end, and a user's store that fails may have applied it.
func (f *fallback) pay(ctx context.Context, r *storedKey, key operation) error {
	look := &Transaction{kind: inspecting, ops: []operation{key.withoutOutcome()}}
	if err := look.applyTo(ctx, key.store)[0].err; err != nil { // it is not back yet
		return err
	}
	f.memory.mu.Lock()
	if key.rule.hasPeriod() { // the read may have shown a renewal
		f.catchUp(r, key.rule)
	}
	charges := r.repayments(key, f.memory.now())
	f.memory.mu.Unlock()

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), backgroundTimeout)
	defer cancel()
	for _, charge := range charges {
		err := key.limiter.deliver(ctx, []operation{charge})[0].err
		f.memory.mu.Lock()
		r.debt.known.refresh(charge.rule, f.memory.now()+r.skew, false)
		r.debt.known.settle(&charge)
		f.memory.mu.Unlock()
		if err != nil {
			return err
		}
	}
	return nil
}

// repayments returns the settlements that add the debt to the store.
func (r *storedKey) repayments(key operation, now int64) (charges []operation) {
	owed, _ := r.owed(key.rule, now)
	if units := r.owedToGrants(); units > 0 {
		charge := key
		charge.startAt, charge.final = spendGrants, units
		charges = append(charges, charge)
	}
	for i, sum := range owed {
		if sum.units == 0 || slices.Contains(owed[:i], sum) {
			continue
		}
		// One charge adds the same units to every limit, so exempt those that are owed another sum.
		rule := *key.rule
		rule.Limits = slices.Clone(rule.Limits)
		for j := range rule.Limits {
			rule.Limits[j].Exempt = owed[j] != sum
		}
		charge := key
		charge.rule, charge.final, charge.periodEnd = &rule, sum.units, sum.periodEnd
		charges = append(charges, charge)
	}
	return charges
}

// A sumOwed is the debt to one limit.
type sumOwed struct{ units, periodEnd int64 }

// owed returns the debt for each of the rule's limits. It leaves out what running
// calls have reserved, and reports whether they or queued ones may yet add to it.
func (r *storedKey) owed(rule *Rule, now int64) (owed [maxLimits]sumOwed, open bool) {
	now += r.skew
	r.refresh(rule, now, false)
	r.debt.known.refresh(rule, now, false)
	open = r.at > now || slices.ContainsFunc(r.holds, func(h hold) bool { return h.leaseEnd > now && r.debt.known.holdOf(h.owner) < 0 })
	for i := range rule.Limits {
		held := r.counters[i].held(now)
		open = open || held > 0
		owed[i].units = min(max(r.counters[i].used-held-r.debt.known.counters[i].used, 0), maxUnits)
		if end := r.counters[i].ends; end > 0 && owed[i].units > 0 {
			owed[i].periodEnd = end
		}
	}
	return owed, open
}

// unitsOwed is the debt of the limit that is owed most.
func (r *storedKey) unitsOwed(now int64) (units int64, open bool) {
	owed, open := r.owed(r.debt.key.rule, now)
	for _, sum := range owed {
		units = max(units, sum.units)
	}
	return units + r.owedToGrants(), open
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
			sum = min(sum+units, maxExact)
		}
		f.memory.mu.Unlock()
	}
	return sum
}
