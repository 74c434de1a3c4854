package limiter

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

const (
	// A pool is reported at the first sweep after reportInterval, so within a second. That
	// bounds what a crash leaves uncounted, and how long a Spend waits for another
	// process's units. An idle pool on a key that is far from full can wait longer.
	poolSweep, reportInterval, quietReportInterval = 250 * time.Millisecond, 700 * time.Millisecond, 5 * time.Second
)

// A poolName tells pools apart. Calls that are exempt from different limits spend apart.
type poolName struct {
	store  Store
	id     keyhash.ID
	exempt uint8 // a bit for each limit
}

// pools has a Limiter's pools, and keeps their leases.
type pools struct {
	now func() int64

	mu       sync.Mutex
	open     map[poolName]*pool
	all      map[*pool]struct{} // with those that are closing
	lost     int64              // spent units of abandoned pools
	sweeping bool
}

func newPools(now func() int64) *pools {
	return &pools{now: now, open: map[poolName]*pool{}, all: map[*pool]struct{}{}}
}

func (r *request) poolName() poolName {
	name := poolName{store: r.store, id: r.id}
	for i := range r.rule.Limits {
		name.exempt |= uint8(bit(r.rule.Limits[i].Exempt)) << i
	}
	return name
}

// ask makes each metered operation a top-up of its pool. Pass the outcomes to answer.
func (ps *pools) ask(ops []operation) {
	for i := range ops {
		if op := &ops[i]; op.Most > 0 {
			ps.askFor(op)
		}
	}
}

func (ps *pools) askFor(op *operation) {
	name, now := op.poolName(), ps.now()
	ps.mu.Lock()
	defer ps.mu.Unlock()
	p := ps.open[name]
	if p != nil {
		p.mu.Lock()
		if p.closing || max(p.Taken+p.asking, p.Spent) > count.MaxUsed { // totals must stay exact
			p.mu.Unlock()
			p = nil
		}
	}
	if p == nil {
		p = &pool{pools: ps, name: name, owner: 1 + rand.Int64N(count.MaxExact-1), heardAt: now, reportAt: time.Now().Add(reportInterval)}
		p.mu.Lock()
		if ps.open[name], ps.all[p] = p, struct{}{}; !ps.sweeping {
			ps.sweeping = true
			repeat(ps, poolSweep, (*pools).sweep)
		}
	}
	defer p.mu.Unlock()
	p.request, p.asking, p.users = new(op.request), p.asking+op.Most, p.users+1
	op.hold = p.nextReport(now)
}

func (ps *pools) answer(ops []operation) {
	for i := range ops {
		if op := &ops[i]; op.hold != nil {
			if op.hold.pool.answer(op); op.err != nil {
				op.limiter.fallback.mirror(op)
			}
		}
	}
}

// find returns nil if the request has no pool.
func (ps *pools) find(r *request) *pool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ps.open[r.poolName()]
}

func (ps *pools) remove(p *pool) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if delete(ps.all, p); ps.open[p.name] == p {
		delete(ps.open, p.name)
	}
}

// abandon drops a pool whose store can never take its report.
func (ps *pools) abandon(p *pool) {
	ps.remove(p)
	p.mu.Lock()
	lost := p.Spent - p.stored.Spent
	p.recall()
	p.closing, p.stored = true, p.Totals
	p.mu.Unlock()
	ps.mu.Lock()
	defer ps.mu.Unlock()
	ps.lost += lost
}

func (ps *pools) list() []*pool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return slices.Collect(maps.Keys(ps.all))
}

// sweep reports the pools that are due, and whether any remain.
func (ps *pools) sweep() bool {
	ctx, cancel := context.WithTimeout(context.Background(), backgroundTimeout)
	defer cancel()
	ps.reportAll(ctx, false)
	ps.mu.Lock()
	defer ps.mu.Unlock()
	ps.sweeping = len(ps.all) > 0
	return ps.sweeping
}

// reportAll reports the pools that are due or, for a process that is ending, gives up all.
func (ps *pools) reportAll(ctx context.Context, ending bool) {
	var all errgroup.Group
	all.SetLimit(atOnce)
	now := time.Now()
	for _, p := range ps.list() {
		p.mu.Lock()
		due := ending || !now.Before(p.reportAt)
		if due {
			p.reportAt = now.Add(reportInterval)
			// Units from the fallback go back soon, so that none are out when the store returns.
			if ending || p.request.degraded {
				p.recall()
			}
		}
		if ending {
			p.doubtUntil = 0
		}
		p.mu.Unlock()
		if due {
			all.Go(func() error { return p.report(ctx, !ending) })
		}
	}
	_ = all.Wait() // a pool that fails is due again
}

// unreported returns the spent units that the stores lack.
func (ps *pools) unreported() (units int64) {
	for _, p := range ps.list() {
		p.mu.Lock()
		units = min(units+p.Spent-p.stored.Spent, count.MaxExact)
		p.mu.Unlock()
	}
	return units
}

func (ps *pools) lostUnits() int64 {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ps.lost
}
