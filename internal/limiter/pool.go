package limiter

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/redislink"
)

// usableLease is how long after asking the store an owner trusts its lease. The rest is
// a margin, so that no unit is spent once others may have taken it.
const usableLease = count.HoldLease - 5*count.OneSecond

// A pool is this process's side of its hold on one key. Each meter on the key has a share
// of it, so the stored value does not grow with the number of calls.
type pool struct {
	pools *pools
	name  poolName
	owner int64
	// reporting lines up the reports of a pool with overage. The one that closes the hold learns no totals.
	reporting sync.Mutex

	mu           sync.Mutex
	request      *request     // of the latest top-up
	count.Totals              // as far as this process knows
	stored       count.Totals // what the store is known to have
	// earlier has the totals at which the basis changed, until the store has them.
	earlier []count.Report
	basis   count.Basis

	period    count.Period    // of the basis, if the store gives statements
	statement count.Statement // the latest
	// unreported has the spending that may yet turn out to be overage, in order.
	unreported []spentUnits
	// unsent is what [Record] has charged since the statement, while the store was down.
	unsent int64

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
	count.Holding
	pool       *pool
	sentAt     int64
	generation uint64
}

// The caller of each of the following methods holds p.mu.

// nextReport returns what to tell the store now.
func (p *pool) nextReport(now int64) *holding {
	if p.lapsed(now) {
		p.recall()
	}
	h := &holding{Holding: count.Holding{Report: count.Report{Owner: p.owner, Totals: p.Totals, Basis: p.basis}}, pool: p, sentAt: now}
	if len(p.earlier) > 0 {
		h.Released, h.Spent, h.Basis = p.earlier[0].Released, p.earlier[0].Spent, p.earlier[0].Basis
	}
	return h
}

func (p *pool) lapsed(now int64) bool { return now >= p.heardAt+usableLease }

// recall takes back what the meters have not spent.
func (p *pool) recall() {
	if p.Released < p.Taken-p.pinned {
		p.Released = p.Taken - p.pinned
		p.generation++
	}
}

// hear takes in the store's answer to op, by which this process has taken so many units.
func (p *pool) hear(op *operation, taken int64) {
	h, st := op.hold, op.Statement
	if st != nil {
		if h.View.Found { // its totals hold whatever the order of the answers
			p.shareOverage(h.View.Spent, max(h.View.Overage-p.Overage, 0))
		} else {
			p.shareOverage(h.Spent, st.Overage)
		}
		if st.Checkpoint.At >= p.statement.Checkpoint.At && (h.sentAt >= p.heardAt || st.Used > p.statement.Used) {
			p.statement, p.unsent = *st, 0
		}
	}
	v, now := &h.View, p.pools.now()
	if v.Wanted || p.lapsed(now) || !v.Found && h.Taken > 0 {
		p.recall()
	}
	p.Taken += taken
	if unclaimed := v.Taken - p.Taken - p.asking; unclaimed > 0 { // from a top-up that failed
		p.Taken, p.Released = p.Taken+unclaimed, p.Released+unclaimed
	}
	p.stored.Released, p.stored.Spent = max(p.stored.Released, h.Released), max(p.stored.Spent, h.Spent)
	for len(p.earlier) > 0 && p.earlier[0].Spent <= p.stored.Spent {
		p.earlier = p.earlier[1:]
	}
	if !v.Found || h.sentAt < p.heardAt {
		return
	}
	if old, n := p.basis, len(p.earlier); (old.NextEnd != v.Basis.NextEnd || old.PeriodEnd != v.Basis.PeriodEnd) &&
		p.Spent > p.stored.Spent && (n == 0 || p.Spent > p.earlier[n-1].Spent) {
		p.earlier = append(p.earlier, count.Report{Totals: p.Totals, Basis: old})
	}
	// The store answered at some moment after the request, so counting from that never outlasts a window.
	life := min(v.Basis.NextEnd-v.Now, usableLease)
	p.basis, p.heardAt, p.usableUntil = v.Basis, h.sentAt, h.sentAt+life-life/clockDrift
	if st != nil {
		p.period = st.Period
	}
	p.reportAt = time.Now().Add(reportInterval)
	if p.quiet() && v.Roomy && taken == 0 && !p.request.degraded {
		p.reportAt = time.Now().Add(quietReportInterval)
	}
}

// quiet reports whether the store knows all that has happened here.
func (p *pool) quiet() bool { return p.stored.Released == p.Released && p.stored.Spent == p.Spent }

func (p *pool) unused(now int64) bool {
	return p.users == 0 && p.Released >= p.Taken && now >= p.doubtUntil
}

func (p *pool) refresh(s *share) {
	if s.generation != p.generation {
		s.generation, s.left = p.generation, 0
	}
}

// spend takes units from the share as far as it goes, and counts them all.
func (p *pool) spend(s *share, units int64) {
	if p.quiet() {
		if soon := time.Now().Add(reportInterval); soon.Before(p.reportAt) {
			p.reportAt = soon
		}
	}
	n := min(units, s.left)
	s.left, p.Released, p.Spent = s.left-n, p.Released+n, min(p.Spent+units, count.MaxExact)
	if s.tabs == nil || units == 0 {
		return
	}
	tab := s.tabs.add(units, count.Counting{At: p.basis.At, PeriodEnd: p.basis.PeriodEnd}, p.period, p.request, p)
	if p.request.hasOverage() {
		p.awaitOverage(tab, units)
	}
}

// The following take the lock themselves.

// answer ends a top-up that pools.ask began.
func (p *pool) answer(op *operation) {
	p.mu.Lock()
	p.asking -= op.Most
	switch h := op.hold; {
	case op.err != nil:
		if p.users--; !errors.Is(op.err, redislink.ErrNotSent) {
			p.doubtUntil = p.pools.now() + count.HoldLease
		}
	case op.Charged:
		p.hear(op, op.Taken)
		p.pinned, h.generation = p.pinned+op.Cost, p.generation
	default:
		p.users--
		p.hear(op, 0)
	}
	empty := p.Taken == 0 && p.unused(p.pools.now())
	p.closing = p.closing || empty
	p.mu.Unlock()
	if empty {
		p.pools.remove(p)
	}
}

// adopt turns a top-up into a share, and spends units of it that the top-up was asked for.
func (p *pool) adopt(op *operation, billed *tabs, units int64) share {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := share{pool: p, generation: p.generation, left: op.Cost, tabs: billed, shadow: op.rule.Shadow && !op.Forced}
	if p.pinned -= op.Cost; op.hold.generation == p.generation {
		s.left = op.Taken
	}
	if !s.shadow {
		p.users--
	}
	p.spend(&s, units)
	return s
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
	p.mu.Lock()
	hasOverage := p.request.hasOverage()
	p.mu.Unlock()
	if hasOverage {
		p.reporting.Lock()
		defer p.reporting.Unlock()
	}
	for {
		now := p.pools.now()
		p.mu.Lock()
		h, last := p.nextReport(now), len(p.earlier) == 0
		p.closing = p.closing || p.unused(now)
		h.Closes = p.closing && last
		op, needless := operation{request: *p.request, hold: h}, p.quiet() && !renew && !h.Closes
		// A hold that has lapsed counts for nothing, and is not worth closing.
		over := h.Closes && (p.Taken == 0 || p.quiet() && p.lapsed(now-(count.HoldLease-usableLease)))
		p.mu.Unlock()

		if !needless && !over {
			if err := p.send(ctx, op); err != nil {
				return err
			}
		}
		if h.Closes {
			p.pools.remove(p)
		}
		if renew = false; h.Closes || needless || last && !p.hasNews(h) {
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
	op.Cost, op.Most = 0, 0
	op = applyByStore(ctx, &Transaction{kind: settling, ops: []operation{op}})[0]
	if op.err != nil {
		l.fallback.mirror(&op)
		if isFinal(op.err) {
			p.pools.abandon(p)
		}
		return &StoreError{Rule: op.rule, Err: op.err}
	}
	p.mu.Lock()
	freed := h.Released > p.stored.Released
	h.generation = p.generation
	p.hear(&op, 0)
	p.mu.Unlock()
	if freed {
		l.settled(&op)
	}
	return nil
}
