package limiter

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

// With a ledger, every call on a billed quota brings the key's balance to its store, which
// restores the key if it has less. A balance serves for balanceLife. That is shorter than a
// failover, so the first call after one has a balance from after the loss. A key that is missing
// altogether is never begun on a remembered balance.
//
// Only the ledger makes up for units that a store could not take at the time. If they were also
// sent late, they could count twice.

const (
	balanceLife = time.Second
	// A commit renews a balance with its period's total, but the rest is read again after maxBalanceLife.
	maxBalanceLife = 10 * time.Second
	// checkpointLife is how long a checkpoint serves a key that has only a count.
	checkpointLife = 600 * count.OneSecond
	// restoreInterval is how often keys are restored that may lack what was just committed.
	restoreInterval = 250 * time.Millisecond
)

// A Ledger has what was billed, apart from the stores.
type Ledger interface {
	Balance(ctx context.Context, id keyhash.ID) (count.Balance, error)
}

// noBalance marks an operation on a key that is in the ledger, until it gets the key's own.
var noBalance = &count.Balance{}

// balances has what a Limiter has lately read from its ledger.
type balances struct {
	ledger Ledger

	mu       sync.Mutex
	known    map[keyhash.ID]knownBalance
	due      map[keyhash.ID]dueKey
	sweeping bool
}

// A dueKey's store may have less than the ledger.
type dueKey struct {
	*request
	// missed says that the store was down for some units, so that no report will bring them.
	missed bool
}

type knownBalance struct {
	*count.Balance
	until, readAt time.Time
}

// UseLedger has the keys of Billed checks with a period restored from ledger. Call it before any other method.
func (l *Limiter) UseLedger(ledger Ledger) {
	l.balances = &balances{ledger: ledger, known: map[keyhash.ID]knownBalance{}, due: map[keyhash.ID]dueKey{}}
}

// attachBalances gives the operations their keys' balances. With fresh they are all read now,
// and an operation that is marked Fresh fails without one.
func (l *Limiter) attachBalances(ctx context.Context, ops []operation, fresh bool) {
	for i := range ops {
		op := &ops[i]
		if op.Balance == nil {
			continue
		}
		needed := fresh && op.Fresh
		if op.Balance, op.Fresh = l.balances.recall(op.id), false; op.Balance != nil && !fresh {
			continue
		}
		balance, err := l.readBalance(ctx, op.id)
		if op.Balance, op.Fresh = balance, err == nil; err != nil && needed {
			op.store = &failedStore{notSent(err)}
		}
	}
}

func (b *balances) recall(id keyhash.ID) *count.Balance {
	b.mu.Lock()
	defer b.mu.Unlock()
	if known := b.known[id]; time.Now().Before(known.until) {
		return known.Balance
	}
	return nil
}

// readBalance returns noBalance with an error.
func (l *Limiter) readBalance(ctx context.Context, id keyhash.ID) (*count.Balance, error) {
	b, now := l.balances, time.Now()
	balance, err := b.ledger.Balance(ctx, id)
	if err != nil {
		return noBalance, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if _, known := b.known[id]; known || len(b.known) < maxSeenKeys {
		b.known[id] = knownBalance{&balance, now.Add(balanceLife), now}
		l.startRestoring()
	}
	return &balance, nil
}

// NeedsCheckpoint is false if the ledger's latest checkpoint and the period's total would restore
// the item's key as well as a new one: it has one limit, and neither grants nor overage.
func (l *Limiter) NeedsCheckpoint(it *Item) bool {
	st, limits := &it.Statement, it.key.rule.Limits
	if !it.key.recorded || len(limits) > 1 || limits[0].Overage > 0 || st.Included != limits[0].Count || st.Checkpoint.Seq > 0 {
		return true
	}
	b := l.balances.recall(it.key.id)
	return b == nil || st.Checkpoint.At-b.Checkpoint.At > checkpointLife ||
		!slices.ContainsFunc(b.Use, func(u count.PeriodUse) bool { return u.Period == st.Period })
}

// Committed tells the Limiter what the ledger has for an item's key and period, now that it has the item.
// The commit began after the time posted.
func (l *Limiter) Committed(it *Item, seq, total int64, posted time.Time) {
	b, id, use := l.balances, it.key.id, count.PeriodUse{Period: it.Statement.Period, Units: total}
	if !it.key.recorded || use.End == 0 {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if known, ok := b.known[id]; ok && seq > known.Seq {
		delete(b.known, id)
	} else if ok && seq == known.Seq {
		raised := *known.Balance // calls are reading it
		raised.Use = append(slices.DeleteFunc(slices.Clone(raised.Use), func(u count.PeriodUse) bool { return u.Period == use.Period }), use)
		if known.Balance = &raised; it.Current && posted.After(known.readAt) && posted.Sub(known.readAt) < maxBalanceLife {
			known.until = posted.Add(balanceLife)
		}
		b.known[id] = known
	}
	if (!it.Current || it.Statement.Used-it.Statement.Unrecorded < total) && len(b.due) < maxSeenKeys { // or else its next call restores it
		b.due[id] = dueKey{it.key, !it.Current || b.due[id].missed}
		l.startRestoring()
	}
}

// startRestoring needs l.balances.mu.
func (l *Limiter) startRestoring() {
	if b := l.balances; !b.sweeping {
		b.sweeping = true
		repeat(l, restoreInterval, (*Limiter).sweepBalances)
	}
}

func (l *Limiter) sweepBalances() bool {
	ctx, cancel := context.WithTimeout(context.Background(), backgroundTimeout)
	defer cancel()
	l.restoreDue(ctx)
	b, now := l.balances, time.Now()
	b.mu.Lock()
	defer b.mu.Unlock()
	maps.DeleteFunc(b.known, func(_ keyhash.ID, known knownBalance) bool { return !now.Before(known.until) })
	b.sweeping = len(b.known)+len(b.due) > 0
	return b.sweeping
}

// restoreDue stops at the first batch with a failure, so that an outage costs little.
func (l *Limiter) restoreDue(ctx context.Context) {
	b := l.balances
	b.mu.Lock()
	due := slices.Collect(maps.Values(b.due))
	b.mu.Unlock()
	for keys := range slices.Chunk(due, atOnce) {
		var all errgroup.Group
		for _, key := range keys {
			all.Go(func() error {
				b.mu.Lock()
				delete(b.due, key.id) // first, since a commit may make it due again meanwhile
				b.mu.Unlock()
				done, err := l.restore(ctx, l.keyOperation(key.request))
				if err != nil && !isFinal(err) || err == nil && key.missed && done.Lagging {
					b.mu.Lock()
					defer b.mu.Unlock()
					b.due[key.id] = key
				}
				return err
			})
		}
		if all.Wait() != nil {
			return
		}
	}
}

// keyOperation returns an operation of cost 1 on a request's key, at its own store.
func (l *Limiter) keyOperation(r *request) operation {
	op := operation{request: request{rule: r.rule, limiter: l, store: l.storeOf(r.rule), id: r.id, valueHash: r.valueHash}}
	op.Cost = 1
	return op
}

func (l *Limiter) restore(ctx context.Context, op operation) (*operation, error) {
	balance, err := l.readBalance(ctx, op.id)
	if err != nil {
		return nil, err
	}
	op.Balance, op.Fresh, op.Itemized, op.Usage = balance, true, true, make([]count.Usage, len(op.rule.Limits))
	done := &(&Transaction{kind: restoring, ops: []operation{op}}).applyTo(ctx, op.store)[0]
	if done.err != nil {
		return nil, done.err
	}
	if len(balance.Pending) > 0 {
		l.settled(done)
	}
	return done, nil
}

// Restored is a key as [Limiter.Restore] has left it.
type Restored struct {
	Result    Result
	Statement count.Statement
	Counter   keyhash.ID
	// Units is what the latest of the ledger's adjustments came to, if this call applied it.
	Units int64
}

// Restore brings a key up to the Limiter's ledger, and inspects it as [Limiter.Recall] does.
func (l *Limiter) Restore(ctx context.Context, rule *Rule, key string) (Restored, error) {
	if err := rule.Validate(); err != nil {
		return Restored{}, err
	}
	op := l.newOperation(Check{Rule: rule, Key: key, Cost: 1})
	op.RecallsCounts = true
	done, err := l.restore(ctx, op)
	if err != nil {
		raisePanic(err)
		return Restored{}, &StoreError{Rule: rule, Err: err}
	}
	return Restored{Result: done.inspection(), Statement: *done.Statement, Counter: op.id, Units: done.Moved}, nil
}
