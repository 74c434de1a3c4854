package limiter

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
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
	// followInterval is how often a Meter that is spending looks for a change of its rule, in microseconds.
	followInterval = 750_000
)

// ErrMeterClosed is the error of [Meter.Spend] after [Meter.Close].
var ErrMeterClosed = errors.New("ratelimit: the meter is closed")

// A Meter charges a running call for what it spends. It holds units ahead of its
// spending, and asks the store only when those run out. The store learns within a second
// what has been spent. A Meter is safe for concurrent use, and must be closed.
type Meter struct {
	limiter *Limiter
	serial  uint64 // Meters that spend together take their turns in this order
	life    context.Context
	stop    context.CancelFunc

	turn     sync.Mutex // guards the fields below, and is held while the store is asked
	check    Check      // of the later reservations, with the cost that the first asked for
	current  Follower
	followAt int64
	share    share
	spent    int64 // in all

	tabs tabs
}

var meterSerials atomic.Uint64

// openMeters gives each Metered check of an admitted call its Meter.
func (d *Decision) openMeters(checks []Check) {
	for i := range checks {
		if c := &checks[i]; c.Metered && c.spends == 0 {
			m := &Meter{limiter: d.limiter, serial: meterSerials.Add(1), check: *c}
			m.check.Rule, m.tabs.index = c.Rule.forSpends(), i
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

// A Follower returns a running call's rule as it is now, with the same Name, Scope and Store.
// With refresh it reads again what the rule depends on. Its context ends when the Meter closes.
// Spends and Close wait for it, so it must not use the Meter.
type Follower func(ctx context.Context, refresh bool) *Rule

// Follow has the Meter ask for its rule while it spends, so that a long call meets a new plan
// within a second, and before any Spend is refused.
func Follow(m *Meter, current Follower) {
	m.turn.Lock()
	defer m.turn.Unlock()
	m.current, m.followAt = current, m.limiter.pools.now()+followInterval
}

// follow reports whether the rule has changed. What was reserved under the former goes back.
func (m *Meter) follow(refresh bool) bool {
	if m.current == nil {
		return false
	}
	rule := m.current(m.life, refresh).forSpends()
	if refresh {
		m.followAt = m.limiter.pools.now() + followInterval
	}
	if rule.decidesLike(m.check.Rule) {
		return false
	}
	m.check.Rule = rule
	m.share.release()
	return true
}

// dryRun reports whether the Meter only tries a rule out. It then overdraws its first
// reservation, since it may not delay the call, and bills nothing.
func (m *Meter) dryRun() bool { return m.check.Rule.Shadow && !m.check.Billed }

// adopt takes over the units of check i from d, and spends some of them. Where no store
// has counted the check, the Meter has size units for nothing.
func (m *Meter) adopt(d *Decision, i int, size, units int64) {
	m.share, m.spent = share{left: max(size-units, 0)}, min(m.spent+units, count.MaxUnits)
	at := slices.IndexFunc(d.charges, func(op *operation) bool { return int(op.index) == i })
	if at < 0 {
		return
	}
	op := d.charges[at]
	d.charges = slices.Delete(d.charges, at, at+1)
	var billed *tabs
	if !m.dryRun() {
		billed = &m.tabs
	}
	if op.hold == nil { // it is billed all the same
		m.share.tabs, m.share.uncounted = billed, op
		m.share.bill(units)
		return
	}
	m.share = op.hold.pool.adopt(op, billed, units)
	d.Results[i].Reserved = op.Taken
}

func (m *Meter) nextSize(units int64) int64 {
	size := m.check.Cost
	if units > size/minSpends {
		size = max(size, min(maxSpends*min(units, count.MaxUnits), maxGrowth*m.spent))
	}
	return max(min(size, count.MaxUnits), units)
}

// Close gives back what is held and not spent, and ends a Spend that is waiting. It works
// after ctx has ended. After an error, the Limiter goes on trying to tell the store.
func (m *Meter) Close(ctx context.Context) error {
	m.stop()
	m.turn.Lock()
	defer m.turn.Unlock()
	defer m.tabs.close()
	m.share.release()
	p := m.share.pool
	if m.share.pool = nil; p == nil {
		return nil
	}
	err := p.report(context.WithoutCancel(ctx), false)
	if err != nil {
		p.guessOverage(&m.tabs)
	}
	raisePanic(err)
	return err
}

// Charges returns those that have become final since it was last called. There is
// one for each period, once a unit is spent in another or the Meter is closed.
func (m *Meter) Charges() []FinalCharge { return finalCharges(m.tabs.take(false)) }

// Spent returns what the Meter has spent since this was last called, for each period. An item
// may have no units. It waits for no Spend.
func Spent(m *Meter) []Item { return m.tabs.take(true) }
