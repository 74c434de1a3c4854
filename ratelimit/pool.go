package ratelimit

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/protoguard/protoguard/internal/redislink"
)

// usableLease is how long after asking the store an owner trusts its lease. The rest is
// a margin, so that no unit is spent once others may have taken it.
const usableLease = holdLease - 5*oneSecond

// A pool is this process's side of its hold on one key. Each meter on the key has a share
// of it, so the stored value does not grow with the number of calls.
type pool struct {
	pools *pools
	name  poolName
	owner int64

	mu      sync.Mutex
	request request // of the latest top-up
	totals          // as far as this process knows
	stored  totals  // what the store is known to have
	// earlier has the totals at which the basis changed, until the store has them.
	earlier []report
	basis   basis

	asking int64 // the most that top-ups on their way may add
	pinned int64 // what calls were admitted with, until their meters take it over
	users  int   // top-ups on their way, pinned calls and shadow meters
	// generation rises when all shares are taken back.
	generation uint64
	closing    bool

	// By the pools' clock.
	heardAt, usableUntil int64
	doubtUntil           int64 // a top-up has failed, and may yet add units that nobody has

	reportAt time.Time // when the next report is due
}

// A holding is an operation's part in a pool.
type holding struct {
	report
	view       holdView // from the store
	pool       *pool
	sentAt     int64
	generation uint64
}

// A share is the part of a pool that one meter may spend. Without a pool it is uncounted.
type share struct {
	pool       *pool
	generation uint64
	left       int64
	shadow     bool // it may overdraw, and so keeps the pool open
}

// The caller of each of the following methods holds p.mu.

// nextReport returns what to tell the store now.
func (p *pool) nextReport(now int64) *holding {
	if p.lapsed(now) {
		p.recall()
	}
	h := &holding{report: report{owner: p.owner, totals: p.totals, basis: p.basis}, pool: p, sentAt: now}
	if len(p.earlier) > 0 {
		h.released, h.spent, h.basis = p.earlier[0].released, p.earlier[0].spent, p.earlier[0].basis
	}
	return h
}

func (p *pool) lapsed(now int64) bool { return now >= p.heardAt+usableLease }

// recall takes back what the meters have not spent.
func (p *pool) recall() {
	if p.released < p.taken-p.pinned {
		p.released = p.taken - p.pinned
		p.generation++
	}
}

// hear takes in the store's answer to h, by which this process has taken so many units.
func (p *pool) hear(h *holding, taken int64) {
	v, now := &h.view, p.pools.now()
	if v.wanted || p.lapsed(now) || !v.found && h.taken > 0 {
		p.recall()
	}
	p.taken += taken
	if unclaimed := v.taken - p.taken - p.asking; unclaimed > 0 { // from a top-up that failed
		p.taken, p.released = p.taken+unclaimed, p.released+unclaimed
	}
	p.stored.released, p.stored.spent = max(p.stored.released, h.released), max(p.stored.spent, h.spent)
	for len(p.earlier) > 0 && p.earlier[0].spent <= p.stored.spent {
		p.earlier = p.earlier[1:]
	}
	if !v.found || h.sentAt < p.heardAt {
		return
	}
	if old, n := p.basis, len(p.earlier); (old.nextEnd != v.basis.nextEnd || old.periodEnd != v.basis.periodEnd) &&
		p.spent > p.stored.spent && (n == 0 || p.spent > p.earlier[n-1].spent) {
		p.earlier = append(p.earlier, report{totals: p.totals, basis: old})
	}
	// The store answered at some moment after the request, so counting from that never outlasts a window.
	life := min(v.basis.nextEnd-v.now, usableLease)
	p.basis, p.heardAt, p.usableUntil = v.basis, h.sentAt, h.sentAt+life-life/clockDrift
	p.reportAt = time.Now().Add(reportInterval)
	if p.quiet() && v.roomy && taken == 0 && !p.request.degraded {
		p.reportAt = time.Now().Add(quietReportInterval)
	}
}

// quiet reports whether the store knows all that has happened here.
func (p *pool) quiet() bool { return p.stored.released == p.released && p.stored.spent == p.spent }

func (p *pool) unused(now int64) bool {
	return p.users == 0 && p.released >= p.taken && now >= p.doubtUntil
}

func (p *pool) refresh(s *share) {
	if s.generation != p.generation {
		s.generation, s.left = p.generation, 0
	}
}

// spend takes units from the share as far as it goes, and counts them all.
func (p *pool) spend(s *share, units int64) basis {
	if p.quiet() {
		if soon := time.Now().Add(reportInterval); soon.Before(p.reportAt) {
			p.reportAt = soon
		}
	}
	n := min(units, s.left)
	s.left, p.released, p.spent = s.left-n, p.released+n, min(p.spent+units, maxExact)
	return p.basis
}

// The following take the lock themselves.

// answer ends a top-up that pools.ask began.
func (p *pool) answer(op *operation) {
	p.mu.Lock()
	p.asking -= op.most
	switch h := op.hold; {
	case op.err != nil:
		if p.users--; !errors.Is(op.err, redislink.ErrNotSent) {
			p.doubtUntil = p.pools.now() + holdLease
		}
	case op.charged:
		p.hear(h, op.taken)
		p.pinned, h.generation = p.pinned+op.cost, p.generation
	default:
		p.users--
		p.hear(h, 0)
	}
	empty := p.taken == 0 && p.unused(p.pools.now())
	p.closing = p.closing || empty
	p.mu.Unlock()
	if empty {
		p.pools.remove(p)
	}
}

// adopt turns a top-up into a share, and spends units of it that the top-up was asked for.
func (p *pool) adopt(op *operation, units int64) (share, basis) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := share{pool: p, generation: p.generation, left: op.cost, shadow: op.rule.Shadow}
	if p.pinned -= op.cost; op.hold.generation == p.generation {
		s.left = op.taken
	}
	if !s.shadow {
		p.users--
	}
	return s, p.spend(&s, units)
}

// draw spends units if the share covers them, or else nothing. With overdraw it always does.
func (s *share) draw(units int64, overdraw bool) (_ basis, ok bool) {
	p := s.pool
	if p == nil {
		ok = units <= s.left || overdraw
		s.left -= min(units, s.left) * bit(ok)
		return basis{}, ok
	}
	now := p.pools.now()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.refresh(s); !overdraw && (units > s.left || now >= p.usableUntil) {
		return basis{}, false
	}
	return p.spend(s, units), true
}

// release gives up what is left of the share. The store learns of it with the next report.
func (s *share) release() {
	if p := s.pool; p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.refresh(s)
		p.released, p.users = p.released+s.left, p.users-int(bit(s.shadow))
	}
	s.left, s.shadow = 0, false
}

// reclaim takes back what the meters have not spent, and reports whether there was any.
func (p *pool) reclaim() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	before := p.generation
	p.recall()
	return p.generation != before
}

// report tells the store the totals, and closes the hold if nobody uses it. Unless it
// is to renew the lease, it sends nothing that the store knows already.
func (p *pool) report(ctx context.Context, renew bool) error {
	for {
		now := p.pools.now()
		p.mu.Lock()
		h, last := p.nextReport(now), len(p.earlier) == 0
		p.closing = p.closing || p.unused(now)
		h.closes = p.closing && last
		op, needless := operation{request: p.request, hold: h}, p.quiet() && !renew && !h.closes
		// A hold that has lapsed counts for nothing, and is not worth closing.
		over := h.closes && (p.taken == 0 || p.quiet() && p.lapsed(now-(holdLease-usableLease)))
		p.mu.Unlock()

		if !needless && !over {
			if err := p.send(ctx, op); err != nil {
				return err
			}
		}
		if h.closes {
			p.pools.remove(p)
		}
		if renew = false; h.closes || needless || last && !p.hasNews(h) {
			return nil
		}
	}
}

// hasNews reports whether the answer to h has itself released units.
func (p *pool) hasNews(h *holding) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.generation != h.generation
}

func (p *pool) send(ctx context.Context, op operation) error {
	l, h := op.limiter, op.hold
	op.cost, op.most = 0, 0
	op = applyByStore(ctx, &Transaction{kind: settling, ops: []operation{op}})[0]
	if op.err != nil {
		l.fallback.mirror(&op)
		if errors.Is(op.err, redislink.ErrClosed) || errors.Is(op.err, errCorrupt) {
			p.pools.abandon(p)
		}
		return &StoreError{Rule: op.rule, Err: op.err}
	}
	p.mu.Lock()
	freed := h.released > p.stored.released
	h.generation = p.generation
	p.hear(h, 0)
	p.mu.Unlock()
	if freed {
		l.settled(&op)
	}
	return nil
}
