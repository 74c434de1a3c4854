package limiter

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/count"
)

// A call is one Take on its way to a Decision. Each of its rounds goes to
// the stores once, and then admits, refuses, or waits for the next round.
type call struct {
	*Decision
	mayWait bool
	rounds  int
	started time.Time // set once a wait is possible
	waiting bool      // StopWaiting waits for it
	waiter  *waiter   // its place among those who wait for reservations
}

func (l *Limiter) take(ctx context.Context, mayWait bool, checks []Check) (*Decision, error) {
	d := &Decision{limiter: l}
	if err := d.prepare(checks); err != nil {
		return nil, err
	}
	if !d.Allowed {
		return d, nil
	}
	if len(d.first.ops) == 0 {
		d.openMeters(checks)
		return d, nil
	}
	miss := l.refusals.lookup(d)
	if !d.Allowed {
		return d, nil
	}
	c := call{Decision: d, mayWait: mayWait}
	defer c.endWaiting()
	if err := c.decide(ctx); err != nil {
		_ = l.refund(ctx, d.charges) // what cannot be given back counts
		raisePanic(err)
		return nil, err
	}
	if c.rounds == 1 {
		l.refusals.remember(miss, d)
	}
	if d.Allowed {
		d.openMeters(checks)
	}
	return d, nil
}

// prepare validates the checks, answers those that need no store, and makes the
// others the first transaction.
func (d *Decision) prepare(checks []Check) error {
	if len(checks) > maxChecks {
		return fmt.Errorf("%w call: %d checks, want at most %d", ErrInvalid, len(checks), maxChecks)
	}
	limits := 0
	for _, c := range checks {
		if err := c.Rule.Validate(); err != nil {
			return err
		}
		if c.Cost < 0 {
			return fmt.Errorf("%w cost for rule %q: %d is negative", ErrInvalid, c.Rule.Name, c.Cost)
		}
		if c.Metered && c.Rule.Algorithm == count.LeakyBucket {
			return fmt.Errorf("%w call: rule %q is a LeakyBucket, which spaces calls and so cannot be metered", ErrInvalid, c.Rule.Name)
		}
		limits += len(c.Rule.Limits)
	}
	d.Allowed = true
	d.Results = slices.Grow(d.oneResult[:0], len(checks))[:len(checks)]
	d.charges = slices.Grow(d.oneCharge[:0], len(checks))
	ops := slices.Grow(d.oneOp[:0], len(checks))
	usages := slices.Grow(d.fewUsages[:0], limits)[:limits]

	for i, c := range checks {
		n := len(c.Rule.Limits)
		usage := usages[:n:n]
		usages = usages[n:]
		if c.Reserve && !c.Metered {
			d.reserved |= 1 << i
		}
		if forced := c.Billed && c.Rule.Shadow; !forced && (c.Rule.terms().MarkTooCostly(c.least(), usage) || c.Blocked) {
			c.Rule.terms().DescribeTooCostly(c.least(), usage)
			d.Results[i] = Result{Verdict: TooCostly, Limits: usage}
			d.Allowed = d.Allowed && c.Rule.Shadow
			continue
		}
		if c.Rule.terms().Exempt() == n {
			continue
		}
		op := d.limiter.newOperation(c)
		op.index, op.Usage, op.keyed = uint8(i), usage, c.Key != ""
		for j := range ops {
			if ops[j].id == op.id {
				return fmt.Errorf("%w call: rule %q is checked twice with one key", ErrInvalid, c.Rule.Name)
			}
		}
		ops = append(ops, op)
	}
	for i := 0; i < len(ops) && len(ops) > 1; i++ {
		// Of a rule without a key, some callers may never meet the other rule.
		key := checks[ops[i].index].Key
		ops[i].mixedKeys = key == "" || slices.ContainsFunc(checks, func(c Check) bool { return c.Key != "" && c.Key != key && !c.Rule.Shadow })
	}
	d.first.kind, d.first.ops = taking, ops
	return nil
}

func (c *call) decide(ctx context.Context) error {
	tx := &c.first
	if op := c.limiter.waiters.firstWithWaiters(tx.ops); op != nil {
		if _, err := c.awaitReservations(ctx, op, 0); err != nil { // no overtaking
			return err
		}
	}
	for {
		ops, err := c.round(ctx, tx)
		if err != nil {
			return err
		}
		overall, slowest := worst(ops)
		if overall == count.Fits {
			return nil
		}
		if overall >= count.Limited {
			c.refuse(ctx, ops)
			return nil
		}
		tx = &Transaction{kind: taking, ops: c.releaseLeakyPlaces(ctx, slowest)}
		var waited bool
		if overall == count.Queued {
			precharges, refusal := c.precharge(ctx, ops, slowest.Delay)
			if refusal != nil {
				c.refuse(ctx, refusal)
				return nil
			}
			waited, err = c.awaitStart(ctx, slowest)
			_ = c.limiter.refund(ctx, precharges) // what cannot be given back counts
		} else { // held
			op := &ops[slices.IndexFunc(ops, func(op operation) bool { return op.Status == count.Held && !op.rule.Shadow })]
			waited, err = c.awaitReservations(ctx, op, op.Delay)
		}
		if err != nil {
			return err
		}
		if !waited {
			c.refuse(ctx, ops)
			return nil
		}
		for i := range ops {
			if op := &ops[i]; !op.Charged {
				tx.ops = append(tx.ops, c.limiter.retry(op))
			}
		}
		if len(tx.ops) == 0 {
			return nil
		}
	}
}

// retry returns the operation for another round, back at its own store.
func (l *Limiter) retry(op *operation) operation {
	again := op.withoutOutcome()
	again.store, again.degraded = l.storeOf(op.rule), false
	if op.recorded {
		again.Balance = noBalance
	}
	return again
}

// round applies tx, and refunds what one store charged if another refused or delayed the call.
func (c *call) round(ctx context.Context, tx *Transaction) ([]operation, error) {
	for i := range tx.ops {
		op := &tx.ops[i]
		if c.Waited > 0 { // room is scarce, so a meter takes only what it needs
			op.Most = min(op.Most, op.Cost)
		}
		if op.rule.Shadow {
			op.WaitBudget = max(op.rule.Wait.Microseconds(), 0)
		} else if op.rule.Wait > 0 {
			op.WaitBudget = c.waitBudget(ctx, op, op.rule.Wait).Microseconds()
		}
	}
	c.rounds++
	ops := c.limiter.takeInStores(ctx, tx)
	err := c.limiter.fallBack(ctx, ops)
	overall, slowest := worst(ops)
	var surplus []*operation
	for i := range ops {
		op := &ops[i]
		if op.provisional && op.Status == count.Held && overall >= count.Limited { // only provisional charges are likely in its way, so report the other rule
			op.Status, op.Delay = count.Fits, 0
			for j := range op.Usage {
				op.Usage[j].Full = false
			}
		}
		if c.Results[op.index] = op.result(); op.rule.Shadow && op.rule.Ban > 0 && op.Status != count.TooCostly {
			c.limiter.shadowBans.report(op, &c.Results[op.index], c.limiter.refusals.now())
		}
		if op.Charged && err == nil && op.shouldCharge(overall, slowest) {
			c.charges = append(c.charges, op)
		} else if op.Charged {
			surplus = append(surplus, op)
		}
	}
	if len(surplus) > 0 {
		c.undo(ctx, surplus)
	}
	c.limiter.confirm(ctx, c.charges)
	return ops, err
}

// takeInStores applies a transaction that takes, and returns its operations with their outcomes.
func (l *Limiter) takeInStores(ctx context.Context, tx *Transaction) []operation {
	ops := l.takeOnce(ctx, tx, false)
	if l.balances == nil || !slices.ContainsFunc(ops, func(op operation) bool { return op.Status == count.NeedsBalance }) {
		return ops
	}
	var charges []*operation
	again := &Transaction{kind: taking}
	for i := range ops {
		again.ops = append(again.ops, l.retry(&ops[i]))
		if again.ops[i].Fresh = ops[i].Status == count.NeedsBalance; ops[i].Charged {
			charges = append(charges, &ops[i])
		}
	}
	_ = l.refund(ctx, charges) // what cannot be given back counts
	return l.takeOnce(ctx, again, true)
}

func (l *Limiter) takeOnce(ctx context.Context, tx *Transaction, freshBalances bool) []operation {
	l.pools.ask(tx.ops)
	if l.balances != nil {
		l.attachBalances(ctx, tx.ops, freshBalances)
	}
	l.fallback.repayFirst(ctx, tx.ops)
	ops := applyByStore(ctx, tx)
	l.pools.answer(ops)
	return ops
}

// undo gives charges back, and takes them out of the usage reported.
func (c *call) undo(ctx context.Context, charges []*operation) {
	_ = c.limiter.refund(ctx, charges) // what cannot be given back counts
	for _, op := range charges {
		units := op.Cost
		if op.Charged = false; op.hold != nil {
			units = op.Taken
		}
		for i := range op.Usage {
			u := &op.Usage[i]
			if !op.rule.Limits[i].Exempt {
				u.Used = max(u.Used-units, 0)
			}
			if op.rule.terms().TakesGrants(i) {
				u.Granted += op.Moved
			}
			if op.Status == count.Fits && op.rule.terms().AlgorithmOf(&op.rule.Limits[i]) != count.LeakyBucket {
				u.Remaining = min(u.Remaining+units, u.Count+u.Granted)
			}
		}
	}
}

func (c *call) refuse(ctx context.Context, ops []operation) {
	c.Allowed = false
	overall, slowest := worst(ops)
	if c.onlyHeld = overall == count.Held; overall == count.Queued { // there was room in the store's queue, but not in ours
		c.Results[slowest.index].Verdict, c.Results[slowest.index].RetryAfter = Limited, slowest.Delay
		for i := range slowest.Usage {
			slowest.Usage[i].Full = !slowest.rule.Limits[i].Exempt
		}
	}
	for i := range ops {
		if op := &ops[i]; !op.rule.Shadow && overall != count.TooCostly {
			c.RetryAfter = max(c.RetryAfter, op.Delay)
		}
	}
	c.undo(ctx, c.charges)
	c.charges = nil
}

// waitBudget returns what is left of wait, within the caller's deadline.
func (c *call) waitBudget(ctx context.Context, op *operation, wait time.Duration) time.Duration {
	if !c.mayWait || c.waiter == nil && !c.limiter.waiters.room.HasPlace(op.id) {
		return 0
	}
	now := time.Now()
	if c.started.IsZero() {
		c.started = now
	}
	wait -= now.Sub(c.started)
	if deadline, ok := ctx.Deadline(); ok {
		wait = min(wait, deadline.Sub(now))
	}
	return max(wait, 0)
}
