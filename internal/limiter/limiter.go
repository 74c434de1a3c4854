package limiter

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/ground/waitroom"
	"github.com/protoguard/protoguard/internal/redislink"
)

const defaultMaxWaiters = 10_000

// Options is as ratelimit.Options.
type Options struct {
	MaxWaiters, MaxLocalKeys int
	Now                      func() time.Time
}

// A Limiter decides calls. It is safe for concurrent use, and one serves any
// number of rules. Close it at shutdown, so that its stores get what they still lack.
type Limiter struct {
	store      Store
	fallback   *fallback
	waiters    waiters
	refusals   refusalCache
	shadowBans shadowBans
	prefetcher *prefetcher
	pools      *pools
	outbox     outbox
	balances   *balances // nil without a ledger
}

// New returns a Limiter that counts in store or, if that is nil, in memory.
func New(store Store, opts Options) *Limiter {
	if store == nil {
		store = NewMemoryStore(MemoryOptions{MaxKeys: opts.MaxLocalKeys, Now: opts.Now})
	}
	l := &Limiter{store: store, fallback: newFallback(store, opts)}
	l.waiters.room = waitroom.New[keyhash.ID](cmp.Or(max(opts.MaxWaiters, 0), defaultMaxWaiters))
	l.waiters.lines, l.waiters.stopping = map[keyhash.ID]*line{}, make(chan struct{})
	l.refusals.now = l.fallback.memory.now
	age := agingClock(opts.Now)
	l.prefetcher, l.pools = newPrefetcher(l, age), newPools(age)
	return l
}

// agingClock returns the clock by which units that this process holds grow old. The store
// may go by the system's clock or by now, so they age by both.
func agingClock(now func() time.Time) func() int64 {
	start := time.Now()
	if now == nil {
		return func() int64 { return time.Since(start).Microseconds() }
	}
	return func() int64 { return time.Since(start).Microseconds() + now().UnixMicro() }
}

// A Check requests units from one rule.
type Check struct {
	Rule *Rule
	// Key selects the counter, such as a user's ID. Stores see only its hash.
	Key string
	// Cost is the units to take. Note that zero takes none.
	Cost int64
	// Reserve marks the cost as an estimate until [Decision.Settle]. Calls that would
	// fit without it wait for the outcome. If it is never settled, it stays charged.
	Reserve bool
	// Provisional marks a cost that may be cancelled in a moment. Until [Confirm],
	// calls that would fit without it wait for up to a second, or the rule's Wait, and start no ban.
	// It is ignored with Reserve.
	Provisional bool
	// Metered makes Cost the first reservation of the result's [Meter], which Settle and
	// Cancel leave alone. If less is left it takes that; a call that waits takes one unit.
	Metered bool
	// Billed says that someone pays for the units. They count even while the rule is a Shadow,
	// and a key with a period is restored from the Limiter's ledger.
	Billed bool
	// Itemized has the store give a Statement for [Items] and [Spent].
	Itemized bool
	// Blocked refuses the call whatever the key has been granted.
	Blocked bool

	spends int64 // for a Meter's later reservations, the units that its Spend needs
}

// least is the cost by which the call waits, is refused or begins a ban.
func (c *Check) least() int64 {
	if c.Metered {
		return max(c.spends, 1)
	}
	return c.Cost
}

// fallsBack reports whether the process counts by itself while the store is down.
func (c *Check) fallsBack() bool {
	policy := c.Rule.OnStoreError
	return policy == OnStoreErrorLocal || policy == OnStoreErrorDefault && !c.Metered && !c.Rule.terms().HasPeriod()
}

// Allow takes one unit if there is room now, and never waits.
func (l *Limiter) Allow(ctx context.Context, rule *Rule, key string) (*Decision, error) {
	return l.takeAny(ctx, false, []Check{{Rule: rule, Key: key, Cost: 1}})
}

// Reserve takes cost until [Decision.Settle] tells the true one. It waits as the
// rule allows.
func (l *Limiter) Reserve(ctx context.Context, rule *Rule, key string, cost int64) (*Decision, error) {
	return l.Take(ctx, Check{Rule: rule, Key: key, Cost: cost, Reserve: true})
}

// Wait takes cost, queueing for up to the rule's Wait or, where that is zero, for up to 24 hours.
func (l *Limiter) Wait(ctx context.Context, rule *Rule, key string, cost int64) error {
	if rule != nil && rule.Wait == 0 {
		if rule.Prefetch != 0 { // only a call that finds no room queues
			if d, err := l.Take(ctx, Check{Rule: rule, Key: key, Cost: cost}); err != nil || d.Allowed {
				return err
			}
		}
		waiting := *rule
		waiting.Wait, waiting.Prefetch, rule = maxWait, 0, &waiting
	}
	d, err := l.Take(ctx, Check{Rule: rule, Key: key, Cost: cost})
	switch {
	case err != nil || d.Allowed:
		return err
	case d.RetryAfter == 0:
		return fmt.Errorf("%w: rule %q never has room for a cost of %d", ErrLimited, rule.Name, cost)
	default:
		return fmt.Errorf("%w: rule %q has room in %v", ErrLimited, rule.Name, d.RetryAfter)
	}
}

// Take charges the checks, all or none, waiting as their rules allow.
func (l *Limiter) Take(ctx context.Context, checks ...Check) (*Decision, error) {
	return l.takeAny(ctx, true, checks)
}

func (l *Limiter) takeAny(ctx context.Context, mayWait bool, checks []Check) (*Decision, error) {
	for i := range checks {
		if rule := checks[i].Rule; rule != nil && rule.Prefetch != 0 {
			return l.takePrefetched(ctx, mayWait, checks)
		}
	}
	return l.take(ctx, mayWait, checks)
}

// Inspect returns the result that a call of cost 1 would get, and charges nothing.
// Units that other Limiters have prefetched count as used.
func (l *Limiter) Inspect(ctx context.Context, rule *Rule, key string) (Result, error) {
	op, err := l.single(ctx, inspecting, rule, key, false)
	if err != nil {
		return Result{}, err
	}
	return op.inspection(), nil
}

// Recall is Inspect for an operator, who has no call to take a count from. A Count or an Overage of
// 1e15 stands for the one that a call last brought. If none has, the result's Count is still 1e15.
func (l *Limiter) Recall(ctx context.Context, rule *Rule, key string) (Result, error) {
	op, err := l.single(ctx, inspecting, rule, key, true)
	if err != nil {
		return Result{}, err
	}
	return op.inspection(), nil
}

// Reset forgets what a key has used, and lifts its ban. Its grants stay.
func (l *Limiter) Reset(ctx context.Context, rule *Rule, key string) error {
	op, err := l.single(ctx, resetting, rule, key, false)
	if err != nil {
		return err
	}
	l.prefetcher.flush(ctx, rule, key) // what other calls have fetched meanwhile
	l.refusals.forget(op.id)
	l.waiters.wake(op.id)
	l.shadowBans.lift(op.id)
	op.degraded = true
	return l.fallback.Apply(ctx, &Transaction{kind: resetting, ops: []operation{*op}})
}

func (l *Limiter) single(ctx context.Context, kind kind, rule *Rule, key string, recall bool) (*operation, error) {
	if err := rule.Validate(); err != nil {
		return nil, err
	}
	l.prefetcher.flush(ctx, rule, key)
	tx := &Transaction{kind: kind, ops: []operation{l.newOperation(Check{Rule: rule, Key: key, Cost: 1})}}
	op := &tx.ops[0]
	if p := l.pools.find(&op.request); p != nil && kind == resetting {
		_ = p.report(ctx, false) // or what was spent before the reset would count after it
	}
	op.Usage, op.RecallsCounts = make([]count.Usage, len(rule.Limits)), recall
	if kind == inspecting {
		l.fallback.repayFirst(ctx, tx.ops)
	}
	if err := op.store.Apply(ctx, tx); err != nil {
		return nil, &StoreError{Rule: rule, Err: err}
	}
	return op, nil
}

func (l *Limiter) storeOf(rule *Rule) Store { return cmp.Or(rule.Store, l.store) }

func (l *Limiter) newOperation(c Check) operation {
	op := operation{request: request{
		rule: c.Rule, limiter: l, store: l.storeOf(c.Rule), billed: c.Billed,
		Request: count.Request{Cost: c.least(), Running: c.spends > 0, Forced: c.Billed && c.Rule.Shadow, Itemized: c.Itemized},
		id:      keyhash.Sum(c.Rule.Scope, c.Rule.Name, c.Key), valueHash: redislink.ValueHash(c.Key),
	}}
	if c.Billed && l.balances != nil && c.Rule.terms().HasPeriod() {
		op.Balance, op.recorded = noBalance, true
	}
	switch {
	case c.Metered && c.Rule.Shadow && !c.Billed: // it overdraws
		op.Most = op.Cost
	case c.Metered:
		op.Most = max(min(c.Cost, count.MaxUnits), op.Cost)
	case c.Reserve:
		op.Reserve = true
	case c.Provisional && !c.Rule.Shadow:
		op.Reserve, op.provisional, op.callerConfirms = true, true, true
	}
	// A memory store fails only when it is full, and a fallback would only double its cap.
	if _, inMemory := op.store.(*MemoryStore); c.fallsBack() && !c.Rule.Shadow && !inMemory {
		op.seen = l.fallback.seen
	}
	return op
}
