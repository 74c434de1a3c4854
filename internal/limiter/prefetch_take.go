package limiter

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/protoguard/protoguard/internal/count"
)

// maxReclaims is how often a refused call is tried again, because units had been held here.
const maxReclaims = 4

// A draw is what the prefetcher did for one check.
type draw struct {
	key     *hotKey // nil if it is not in demand
	changes uint64  // of the key
	stock   *stock  // nil if the store is to decide
	left    int64   // in the stock afterwards
	at      int64
}

// prefetches reports whether the rule's units are worth holding. A memory store has no
// round trip to save, and a shadow rule would report refusals that are not the limit's.
func (l *Limiter) prefetches(rule *Rule) bool {
	if rule == nil || rule.Prefetch <= 0 || rule.Shadow {
		return false
	}
	_, inMemory := cmp.Or(rule.Store, l.store).(*MemoryStore)
	return !inMemory
}

// takePrefetched is Take for a call with a rule that has Prefetch. A stock only ever
// admits: refusals, and answers in an outage, come from the usual path.
func (l *Limiter) takePrefetched(ctx context.Context, mayWait bool, checks []Check) (*Decision, error) {
	for _, c := range checks {
		if (c.Reserve || c.Metered) && c.Rule != nil && c.Rule.Prefetch != 0 {
			return nil, fmt.Errorf("%w call: rule %q has Prefetch, so its cost cannot be reserved or metered", ErrInvalid, c.Rule.Name)
		}
	}
	var space [4]draw
	draws, drawing := slices.Grow(space[:0], len(checks))[:len(checks)], mayDraw(checks)
	for reclaims := 0; ; reclaims++ {
		for i, c := range checks {
			if l.prefetches(c.Rule) {
				draws[i] = l.prefetcher.draw(ctx, c, drawing)
			}
		}
		d, err := l.takeRest(ctx, mayWait, checks, draws)
		switch {
		case err != nil:
			return nil, err
		case d.Allowed && d.Waited > 0 && l.prefetcher.anyExpired(draws): // its window may have ended meanwhile
			_ = d.Cancel(ctx) // what cannot be given back counts
			drawing = false
		case d.Allowed || reclaims >= maxReclaims || !l.reclaim(ctx, checks, draws, d):
			return d, nil
		}
	}
}

func (p *prefetcher) draw(ctx context.Context, c Check, drawing bool) draw {
	now := p.now()
	k := p.track(c.Rule, c.Key, now)
	switch {
	case k == nil:
		return draw{}
	case drawing:
		return k.draw(ctx, c, now)
	default:
		return draw{changes: k.changesSoFar()}
	}
}

// mayDraw reports whether stocks may serve the call. One that can queue would hold
// their units while it waits, and one that is invalid is for take to report.
func mayDraw(checks []Check) bool {
	for i, c := range checks {
		if c.Rule == nil || c.Cost < 0 || c.Metered || c.Rule.Wait > 0 && !c.Rule.Shadow || i == maxChecks {
			return false
		}
		for _, earlier := range checks[:i] {
			if nameOf(earlier.Rule, earlier.Key) == nameOf(c.Rule, c.Key) {
				return false
			}
		}
	}
	return true
}

// takeRest has the store decide the checks that no stock has served, and returns the
// decision on them all. Unless that admits the call, it puts the drawn units back.
func (l *Limiter) takeRest(ctx context.Context, mayWait bool, checks []Check, draws []draw) (d *Decision, err error) {
	var space [4]Check
	rest := space[:0]
	for i, c := range checks {
		if draws[i].stock == nil {
			rest = append(rest, c)
		}
	}
	if len(rest) == 0 {
		d = &Decision{limiter: l, Allowed: true}
		d.Results, d.charges = slices.Grow(d.oneResult[:0], len(checks))[:len(checks)], d.oneCharge[:0]
		d.addDraws(checks, draws, d.oneOp[:], d.fewUsages[:])
		return d, nil
	}
	d, err = l.take(ctx, mayWait, rest)
	for i := range draws {
		if s := draws[i].stock; s != nil && (err != nil || !d.Allowed) {
			_ = s.putBack(ctx, checks[i].Cost) // what cannot be given back counts
			draws[i].left += checks[i].Cost
		}
	}
	if err != nil {
		return nil, err
	}
	if len(rest) < len(checks) {
		d.spread(draws)
		d.addDraws(checks, draws, nil, nil)
	}
	l.prefetcher.noteRoom(checks, draws, d)
	return d, nil
}

// spread moves the results of the checks that the store decided to their places among all.
func (d *Decision) spread(draws []draw) {
	var places [maxChecks]int
	results, n := make([]Result, len(draws)), 0
	var reserved uint32
	for i := range draws {
		if draws[i].stock == nil {
			results[i], places[n] = d.Results[n], i
			reserved |= (d.reserved >> n & 1) << i
			n++
		}
	}
	d.Results, d.reserved = results, reserved
	for _, op := range d.charges {
		op.index = uint8(places[op.index])
	}
}

// addDraws adds the results and the charges of the checks that stocks have served. It
// uses up ops and usages before it allocates.
func (d *Decision) addDraws(checks []Check, draws []draw, ops []operation, usages []count.Usage) {
	for i, c := range checks {
		s := draws[i].stock
		if s == nil {
			continue
		}
		n := len(c.Rule.Limits)
		if len(usages) < n {
			usages = make([]count.Usage, n)
		}
		d.Results[i].Limits, usages = usages[:n:n], usages[n:]
		if s.describe(d.Results[i].Limits, draws[i].left, draws[i].at); !d.Allowed {
			continue
		}
		if len(ops) == 0 {
			ops = make([]operation, 1)
		}
		op := &ops[0]
		op.rule, op.id, op.store, op.index = c.Rule, s.charge.id, s, uint8(i)
		op.Cost, op.Charged, op.StartAt, op.Usage = c.Cost, true, s.charge.StartAt, d.Results[i].Limits
		d.charges, ops = append(d.charges, op), ops[1:]
	}
}

// noteRoom learns from the store's answers how much may be prefetched.
func (p *prefetcher) noteRoom(checks []Check, draws []draw, d *Decision) {
	for i, r := range d.Results {
		if k := draws[i].key; k != nil && (r.Degraded || r.Verdict == Limited) {
			k.setRoom(checks[i].Rule, 0)
		}
	}
	for _, op := range d.charges {
		if drawn := &draws[op.index]; drawn.key != nil && drawn.stock == nil && !op.degraded && op.Cost > 0 {
			_, room := op.outlook(drawn.at, p.now())
			drawn.key.setRoom(op.rule, room)
		}
	}
}

func (p *prefetcher) anyExpired(draws []draw) bool {
	return slices.ContainsFunc(draws, func(d draw) bool { return d.stock != nil && p.now() >= d.stock.expires })
}

// reclaim gives back what is held here of the limits that have refused a call. It reports
// whether such units may have been in its way, so that it is worth another try.
func (l *Limiter) reclaim(ctx context.Context, checks []Check, draws []draw, d *Decision) (again bool) {
	for i, c := range checks {
		if d.Results[i].Verdict != Limited || !l.prefetches(c.Rule) {
			continue
		}
		if k := l.prefetcher.find(c.Rule, c.Key); k != nil {
			k.flush(ctx)
			again = again || k.changesSoFar() != draws[i].changes
		}
	}
	return again && ctx.Err() == nil
}
