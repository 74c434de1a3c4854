package limiter

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/protoguard/protoguard/internal/count"
)

const (
	// A later reservation is as large as the first, unless that covers fewer than
	// minSpends like the one at hand. It is then for up to maxSpends of them, and at
	// most maxGrowth times what was spent so far, so that short calls hold little.
	minSpends, maxSpends, maxGrowth = 8, 64, 4

	// spendWait replaces defaultReservationWait, since a running call stalls meanwhile.
	spendWait = 2 * time.Second
)

// ErrMeterClosed is the error of [Meter.Spend] after [Meter.Close].
var ErrMeterClosed = errors.New("ratelimit: the meter is closed")

// A Meter charges a running call for what it spends. It holds units ahead of its
// spending, and asks the store only when those run out. The store learns within a second
// what has been spent. A Meter is safe for concurrent use, and must be closed.
type Meter struct {
	limiter *Limiter
	life    context.Context
	stop    context.CancelFunc

	turn    sync.Mutex                  // guards the fields below, and is held while the store is asked
	check   Check                       // of the later reservations, with the cost that the first asked for
	current func(context.Context) *Rule // set by Follow
	share   share
	spent   int64       // in all
	index   int         // of its check
	units   int64       // spent in the latest period
	basis   count.Basis // of the latest of those

	mu    sync.Mutex
	final []FinalCharge
}

// openMeters gives each Metered check of an admitted call its Meter.
func (d *Decision) openMeters(checks []Check) {
	for i := range checks {
		if c := &checks[i]; c.Metered && c.spends == 0 {
			m := &Meter{limiter: d.limiter, index: i, check: Check{Rule: c.Rule.forSpends(), Key: c.Key, Cost: c.Cost, Metered: true}}
			m.life, m.stop = context.WithCancel(context.Background())
			m.adopt(d, i, c.Cost, 0)
			d.Results[i].Meter = m
		}
	}
}

// forSpends returns the rule for a Meter's later reservations. It has no ban, which
// would also refuse the smaller Spends that still fit.
func (r *Rule) forSpends() *Rule {
	rule := *r
	rule.Ban, rule.reservationWait = 0, spendWait
	return &rule
}

// Follow has the Meter ask current for its rule whenever a Spend exceeds the
// reservation, so that a long call meets new counts and the next ResetsAt. The rule
// must keep its Name, Scope and Store. Other Spends and Close wait for current, whose
// context ends at Close, and which must not use the Meter.
func Follow(m *Meter, current func(context.Context) *Rule) {
	m.turn.Lock()
	defer m.turn.Unlock()
	m.current = current
}

// adopt takes over the units of check i from d, and spends some of them. Where no store
// has counted the check, the Meter has size units for nothing.
func (m *Meter) adopt(d *Decision, i int, size, units int64) {
	at := slices.IndexFunc(d.charges, func(op *operation) bool { return int(op.index) == i })
	if at < 0 {
		m.share = share{left: max(size-units, 0)}
		m.count(units, count.Basis{})
		return
	}
	op := d.charges[at]
	d.charges = slices.Delete(d.charges, at, at+1)
	var b count.Basis
	m.share, b = op.hold.pool.adopt(op, units)
	d.Results[i].Reserved = op.Taken
	m.count(units, b)
}

// count notes units that have been drawn from the share.
func (m *Meter) count(units int64, b count.Basis) {
	m.spent = min(m.spent+units, count.MaxUnits)
	if units == 0 || m.share.pool == nil || m.share.shadow {
		return
	}
	if b.PeriodEnd != m.basis.PeriodEnd {
		m.endPeriod()
	}
	m.units, m.basis = min(m.units+units, count.MaxUsed), b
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
	if units < 0 {
		return nil, fmt.Errorf("%w units: %d is negative", ErrInvalid, units)
	}
	m.turn.Lock()
	defer m.turn.Unlock()
	if m.life.Err() != nil {
		return nil, ErrMeterClosed
	}
	if units == 0 || m.draw(units, false) {
		return nil, nil
	}
	wasShadow := m.check.Rule.Shadow
	if m.current != nil {
		m.check.Rule = m.current(m.life).forSpends()
	}
	if !m.check.Rule.Shadow {
		return m.renew(ctx, units)
	}
	// A shadow rule may not delay or refuse the call, so it overdraws.
	var d *Decision
	if !wasShadow {
		d, _ = m.renew(ctx, 0)
	}
	m.draw(min(units, count.MaxUnits), true)
	return d, nil
}

func (m *Meter) draw(units int64, overdraw bool) bool {
	b, ok := m.share.draw(units, overdraw)
	if ok {
		m.count(units, b)
	}
	return ok
}

// renew replaces the share with a new one, and spends units of that. It lets go of the
// former first, so a call never waits while it holds part of the budget.
func (m *Meter) renew(ctx context.Context, units int64) (*Decision, error) {
	m.share.release()
	l, checks := m.limiter, []Check{m.check}
	checks[0].Cost, checks[0].spends = m.nextSize(units), max(units, 1)
	d, err := l.take(context.WithoutCancel(ctx), false, checks)
	if err == nil && !d.Allowed && d.onlyHeld && m.reclaim(d) {
		d, err = l.take(context.WithoutCancel(ctx), false, checks)
	}
	if err == nil && !d.Allowed && ctx.Err() == nil && (d.onlyHeld || m.check.Rule.Wait > 0) {
		waiting, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(m.life, cancel)()
		if d, err = l.take(waiting, true, checks); err != nil && m.life.Err() != nil {
			err = ErrMeterClosed
		}
	}
	if err == nil && d.Allowed {
		m.adopt(d, 0, checks[0].Cost, units)
	} else if m.check.Rule.Shadow {
		m.share = share{}
	}
	return d, err
}

// reclaim takes back what this process's other Meters hold of the key that refused d.
func (m *Meter) reclaim(d *Decision) bool {
	r := d.first.ops[0].request
	if d.Results[0].Degraded {
		r.store = m.limiter.fallback
	}
	p := m.limiter.pools.find(&r)
	return p != nil && p.reclaim()
}

func (m *Meter) nextSize(units int64) int64 {
	size := m.check.Cost
	if units > size/minSpends {
		size = max(size, min(maxSpends*min(units, count.MaxUnits), maxGrowth*m.spent))
	}
	return max(min(size, count.MaxUnits), units)
}

func (m *Meter) endPeriod() {
	if m.units == 0 {
		return
	}
	charge := FinalCharge{Check: m.index, Units: m.units}
	charge.Time, charge.PeriodEnd = count.Counting{At: m.basis.At, PeriodEnd: m.basis.PeriodEnd}.Times()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.final, m.units = append(m.final, charge), 0
}

// Close gives back what is held and not spent, and ends a Spend that is waiting. It works
// after ctx has ended. After an error, the Limiter goes on trying to tell the store.
func (m *Meter) Close(ctx context.Context) error {
	m.stop()
	m.turn.Lock()
	defer m.turn.Unlock()
	m.endPeriod()
	m.share.release()
	p := m.share.pool
	if m.share.pool = nil; p == nil {
		return nil
	}
	err := p.report(context.WithoutCancel(ctx), false)
	raisePanic(err)
	return err
}

// Charges returns those that have become final since it was last called. There is
// one for each period, once a unit is spent in another or the Meter is closed.
func (m *Meter) Charges() (final []FinalCharge) {
	m.mu.Lock()
	defer m.mu.Unlock()
	final, m.final = m.final, nil
	return final
}
