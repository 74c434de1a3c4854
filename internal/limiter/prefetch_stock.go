package limiter

import (
	"context"
	"errors"

	"github.com/protoguard/protoguard/internal/count"
)

// clockDrift is the part of a window that is left unused, in case the store's clock runs faster than ours.
const clockDrift = 1000

// A stock is the units of one fetch. It is also the [Store] of the calls that have
// drawn on it, so that [Decision.Cancel] finds its way back.
type stock struct {
	key                *hotKey
	charge             operation
	fetchedAt, expires int64 // by the prefetcher's clock
	left               int64 // guarded by key.mu
}

// fetch returns nil if the store fails or has too little room. It never turns to the
// fallback, whose room is a guess.
func (k *hotKey) fetch(ctx context.Context, c Check) (_ *stock, room int64) {
	p := k.prefetcher
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), backgroundTimeout)
	defer cancel()
	tx := &Transaction{kind: taking, ops: []operation{p.limiter.newOperation(c)}}
	tx.ops[0].Usage = make([]count.Usage, len(c.Rule.Limits))
	requestedAt := p.now()
	op := &p.limiter.takeInStores(ctx, tx)[0]
	if op.err != nil || !op.Charged {
		return nil, 0
	}
	p.report(PrefetchEvent{Rule: c.Rule, Fetched: c.Cost})
	s := &stock{key: k, charge: *op, fetchedAt: p.now()}
	s.expires, room = op.outlook(requestedAt, s.fetchedAt)
	return s, room
}

// outlook returns until when the units of a charge may be handed out, and how many more
// could be prefetched. The store charged them at some moment after the request, so
// counting from the request never outlasts a window.
func (op *operation) outlook(requestedAt, now int64) (expires, room int64) {
	life, room := int64(stockLife), int64(count.MaxUnits)
	for i, u := range op.Usage {
		if !op.rule.Limits[i].Exempt {
			left := u.PeriodEnd.UnixMicro() - op.StartAt // negative if a billing period is overdue, or has no end
			life, room = min(life, left-left/clockDrift), min(room, u.Remaining-u.Granted)
		}
	}
	// Grants were paid for, and units that a period's end finds unused would be lost.
	if expires = requestedAt + life; expires <= now || op.Moved > 0 {
		return requestedAt, 0
	}
	return expires, room
}

// Apply implements [Store], for the refund of calls that were cancelled.
func (s *stock) Apply(ctx context.Context, tx *Transaction) error {
	tx.reached.Store(true)
	var units int64
	for i := range tx.ops {
		units += tx.ops[i].Cost
	}
	if err := s.putBack(ctx, units); err != nil {
		return errors.New(err.Error()) // the refund is sent again already, so its cause must not show
	}
	return nil
}

// putBack returns drawn units to the stock or, if that is gone, to the store.
func (s *stock) putBack(ctx context.Context, units int64) error {
	k := s.key
	k.mu.Lock()
	if k.stock != s {
		k.mu.Unlock()
		return s.refund(ctx, units)
	}
	defer k.mu.Unlock()
	s.left += units
	k.changes++
	return nil
}

// refund gives units back to those of the charge's windows that are still open.
func (s *stock) refund(ctx context.Context, units int64) error {
	if units == 0 {
		return nil
	}
	p, op := s.key.prefetcher, s.charge.settlement(0)
	op.Cost, op.StartAt = units, s.refundTime()
	var err error
	if sent := &p.limiter.deliver(context.WithoutCancel(ctx), []operation{op})[0]; sent.err != nil {
		err = &StoreError{Rule: op.rule, Err: sent.err}
	}
	p.report(PrefetchEvent{Rule: op.rule, Returned: units * bit(err == nil), Err: err})
	return err
}

// refundTime is the time that a refund gives for the charge. A window takes refunds for
// any time since it opened, which is rounded down to the millisecond. So the true time
// would also match a window that followed a reset within the charge's millisecond.
func (s *stock) refundTime() int64 {
	op := &s.charge
	if op.rule.terms().HasPeriod() { // which keeps the exact time of its first charge, and does not report it
		return op.StartAt
	}
	at := op.StartAt - op.StartAt%count.Millisecond - 1
	for i, l := range op.rule.Limits {
		if !l.Exempt {
			at = max(at, op.Usage[i].PeriodEnd.Add(-l.Per).UnixMicro())
		}
	}
	return at
}

// describe fills in the usage as of the fetch, less the units that are left of it.
func (s *stock) describe(usage []count.Usage, left, now int64) {
	age := duration(max(now-s.fetchedAt, 0))
	for i := range usage {
		u := &usage[i]
		if *u = s.charge.Usage[i]; !s.charge.rule.Limits[i].Exempt {
			u.Used, u.Remaining, u.Reset = u.Used-left, u.Remaining+left, max(u.Reset-age, 0)
		}
	}
}
