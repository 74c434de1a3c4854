package limiter

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/count"
)

// A Spending is units to spend from one Meter.
type Spending struct {
	Meter *Meter
	Units int64
}

// Spend spends units, all or none. The Decision is nil if the reservation covered
// them. Otherwise it is the answer to the next reservation, and nothing was spent
// unless it is Allowed. Nothing was spent after an error either.
//
// A Spend that fits succeeds even if ctx has ended, since the work may be done
// already. If only other Meters' unspent units keep it out, they give those back: at once
// in this process, and within a second in others. It waits for the rule's Wait, or else
// for 2 seconds, and the Meter's other Spends wait behind it. Bans play no part.
func (m *Meter) Spend(ctx context.Context, units int64) (*Decision, error) {
	return SpendAll(ctx, []Spending{{m, units}})
}

// SpendAll is [Meter.Spend] for distinct Meters of one Limiter: it spends from all of them, or from
// none. A Decision has a result for each Spending.
func SpendAll(ctx context.Context, all []Spending) (*Decision, error) {
	var few [4]*Meter
	meters := few[:0]
	for _, s := range all {
		if s.Units < 0 {
			return nil, fmt.Errorf("%w units: %d is negative", ErrInvalid, s.Units)
		}
		meters = append(meters, s.Meter)
	}
	slices.SortFunc(meters, func(a, b *Meter) int { return cmp.Compare(a.serial, b.serial) })
	for _, m := range meters {
		m.turn.Lock()
	}
	defer func() {
		for _, m := range meters {
			m.turn.Unlock()
		}
	}()
	if len(all) == 0 {
		return nil, nil
	}
	now := all[0].Meter.limiter.pools.now()
	for _, s := range all {
		if s.Meter.life.Err() != nil {
			return nil, ErrMeterClosed
		}
		if s.Meter.current != nil && now >= s.Meter.followAt && s.Units > 0 {
			s.Meter.follow(true)
			now = s.Meter.limiter.pools.now()
		}
	}
	if drawAll(all, now) {
		return nil, nil
	}
	d, err := renewAll(ctx, all)
	for _, s := range all {
		if s.Meter.dryRun() && err == nil && d.Allowed {
			s.Meter.share.draw(min(s.Units, count.MaxUnits), now, true)
		}
	}
	return d, err
}

// asks reports whether the Spending needs room.
func (s Spending) asks() bool { return s.Units > 0 && !s.Meter.dryRun() }

// drawAll spends from the Meters' shares if every one covers its units.
func drawAll(all []Spending, now int64) bool {
	last := len(all) - 1
	pinned := 0 // the shares before the last are set aside first, so that nothing takes them back meanwhile
	for pinned < last && (!all[pinned].asks() || all[pinned].Meter.share.pin(all[pinned].Units, now)) {
		pinned++
	}
	s := all[last]
	covered := pinned == last && (s.Units == 0 || s.Meter.share.draw(min(s.Units, count.MaxUsed), now, s.Meter.dryRun()))
	for _, s := range all[:pinned] {
		if s.asks() {
			s.Meter.share.unpin(s.Units, covered)
		} else if covered && s.Units > 0 {
			s.Meter.share.draw(min(s.Units, count.MaxUnits), now, true)
		}
	}
	for i := 0; covered && i < len(all); i++ {
		all[i].Meter.spent = min(all[i].Meter.spent+min(all[i].Units, count.MaxUnits), count.MaxUnits)
	}
	return covered
}

// renewAll replaces the shares with new ones in one decision, and spends from those. It lets go of
// the former first, so a call never waits while it holds part of a budget.
func renewAll(ctx context.Context, all []Spending) (*Decision, error) {
	asking := slices.DeleteFunc(slices.Clone(all), func(s Spending) bool { return !s.asks() })
	for _, s := range asking {
		s.Meter.share.release()
		s.Meter.follow(false)
	}
	d, checks, err := reserve(ctx, asking)
	if err != nil {
		return nil, err
	}
	results, n := make([]Result, len(all)), 0
	for i, s := range all {
		if !s.asks() {
			continue
		}
		if d.Allowed {
			s.Meter.adopt(d, n, checks[n].Cost, s.Units)
		}
		results[i], n = d.Results[n], n+1
	}
	d.Results = results
	return d, nil
}

// reserve asks the stores for the next reservations, and tries harder before it gives up.
func reserve(ctx context.Context, asking []Spending) (d *Decision, checks []Check, err error) {
	first := asking[0].Meter
	try := func(ctx context.Context, mayWait bool) {
		checks = checks[:0]
		for _, s := range asking {
			check := s.Meter.check
			check.Cost, check.spends = s.Meter.nextSize(s.Units), s.Units
			checks = append(checks, check)
		}
		d, err = first.limiter.take(ctx, mayWait, checks)
	}
	refused := func() bool { return err == nil && !d.Allowed }
	// some calls f for each Meter that has refused, and reports whether any call did something.
	some := func(f func(m *Meter, degraded bool) bool) (did bool) {
		for i, s := range asking {
			did = d.Results[i].Verdict != Allowed && f(s.Meter, d.Results[i].Degraded) || did
		}
		return did
	}

	try(context.WithoutCancel(ctx), false)
	if refused() && some(func(m *Meter, _ bool) bool { return m.follow(true) }) { // the customer may have just upgraded
		try(context.WithoutCancel(ctx), false)
	}
	if refused() && d.onlyHeld && some((*Meter).reclaim) {
		try(context.WithoutCancel(ctx), false)
	}
	if refused() && ctx.Err() == nil && (d.onlyHeld || some(func(m *Meter, _ bool) bool { return m.check.Rule.Wait > 0 })) {
		waiting, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(first.life, cancel)()
		if try(waiting, true); err != nil && first.life.Err() != nil {
			err = ErrMeterClosed
		}
	}
	return d, checks, err
}

// reclaim takes back what this process's other Meters hold of the key.
func (m *Meter) reclaim(degraded bool) bool {
	r := m.limiter.newOperation(m.check).request
	if degraded {
		r.store = m.limiter.fallback
	}
	p := m.limiter.pools.find(&r)
	return p != nil && p.reclaim()
}

// Record charges units that have been used already, whether or not there is room. They are
// billed even after a [StoreError], and the store gets them later.
func Record(ctx context.Context, m *Meter, units int64) error {
	m.turn.Lock()
	defer m.turn.Unlock()
	l := m.limiter
	if m.life.Err() != nil {
		return ErrMeterClosed
	}
	if m.current != nil && l.pools.now() >= m.followAt {
		m.follow(true)
	}
	units = min(units, count.MaxUnits)
	if units == 0 || m.share.draw(units, l.pools.now(), m.dryRun()) || m.check.Rule.terms().Exempt() == len(m.check.Rule.Limits) {
		return nil
	}
	m.share.release()  // the budget may have no room for it any more
	const noCharge = 1 // a time at which no charge can have been made
	sent := []operation{l.newOperation(m.check)}
	sent[0].Cost, sent[0].Most, sent[0].Final, sent[0].StartAt = 0, 0, units, noCharge
	sent, err := l.settle(ctx, sent)
	op := &sent[0]
	at, end := op.Counted.Times()
	if err != nil {
		op.guessStatement()
		at = time.UnixMicro(op.StartAt).UTC()
	}
	if p := m.share.pool; p != nil {
		p.recorded(op)
	}
	it := op.item(units, at, op.Statement)
	if it.Check = m.tabs.index; err == nil {
		it.PeriodEnd = end
	}
	m.tabs.addFinished(it)
	return err
}
