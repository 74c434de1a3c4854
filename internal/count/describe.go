package count

import (
	"math"
	"slices"
	"time"
)

// Usage is where a key stands with one limit.
type Usage struct {
	// Count is the limit's size; for a token bucket, its capacity.
	Count int64
	// Used is what counts against the limit, reservations, meters' units and queued
	// calls included, and what grants paid for. It can exceed Count.
	Used int64
	// Remaining is what could be taken at once, Granted included; for a leaky bucket, 0 or 1.
	Remaining int64
	// Reset is the time until all the room is back. For a billing period that is
	// overdue, it is a minute.
	Reset time.Duration
	// Full reports that this limit had no room for the call.
	Full bool
	// PeriodEnd is the end of the fixed window or the period that the call counts in,
	// in UTC by the store's clock. It is past if a billing period is overdue. It is zero
	// for other algorithms, before a window opens, and while no call has brought an end.
	PeriodEnd time.Time
	// Granted is what is left of the key's grants.
	Granted int64
	// Overage is the part of Used that is overage, and OverageLeft how much more may be. Remaining leaves that out.
	Overage, OverageLeft int64
}

// setDelay works out how long the evaluated operation must wait. It counts from the
// store's clock, now, which is behind s.now if it was set back.
func (s *State) setDelay(op *Op, now int64) {
	switch op.Status {
	case Fits:
		op.Delay = 0
	case Banned:
		op.Delay, op.BanLeft = duration(max(s.retryAt(op), s.bannedUntil)-now), duration(s.bannedUntil-now)
	case TooCostly:
		op.Delay, op.BanLeft = 0, duration(max(s.bannedUntil-now, 0)*bit(op.Rule.Ban > 0))
	case Queued:
		op.Delay = duration(op.StartAt - now)
	default:
		op.Delay = duration(s.retryAt(op) - now)
	}
}

// retryAt returns when a refused operation is worth another try. Its startAt supposes that
// all reservations will be spent, which would send the caller of a quota away for weeks.
func (s *State) retryAt(op *Op) int64 {
	rule := op.Rule
	if op.Most == 0 && !rule.HasPeriod() {
		return op.StartAt
	}
	at := s.at
	for i := range rule.Limits {
		if rule.Limits[i].Exempt {
			continue
		}
		c, capacity := &s.counters[i], s.capacity(rule, i)
		ready, _ := s.readyAt(rule, i, op.Cost)
		if c.fitsIfReleased(s.at, capacity, op.Cost) {
			ready = min(ready, s.at+reservationRetry)
		} else if c.fitsIfReleased(beforeAll, capacity, op.Cost) { // a long call's, or lost with its process
			ready = min(ready, s.at+staleReservation)
		}
		at = max(at, ready)
	}
	return min(at, op.StartAt)
}

// beforeAll is a time at which no reservation is stale.
const beforeAll = math.MinInt64

// Describe fills in the operation's usage, as of its start if it was charged.
func (s *State) Describe(op *Op) {
	op = op.under(s.upToDate(op.Rule))
	rule, from, onHold := op.Rule, s.Now, s.onHold()
	if op.Hold != nil {
		op.Hold.View = s.viewOf(rule, op.Hold.Owner)
	}
	if s.itemize(op); op.Charged {
		from = op.StartAt
		s.noteCharge(op)
	}
	refused := op.Status > Queued
	var tightest *Usage
	for i := range rule.Limits {
		l, c, u := &rule.Limits[i], &s.counters[i], &op.Usage[i]
		*u = Usage{Count: l.capacity(), Used: s.used(rule, i), Remaining: l.capacity()}
		if end := c.periodEnd(); op.Charged && op.StartAt < s.at && l.Calendar != 0 { // it took a free place
			u.PeriodEnd = time.UnixMicro(l.periodEnd(op.StartAt)).UTC()
		} else if end > 0 {
			u.PeriodEnd = time.UnixMicro(end).UTC()
		}
		if s.grants != nil && rule.TakesGrants(i) {
			u.Granted = s.grants.left()
		}
		if l.Exempt {
			continue
		}
		if u.Used += onHold; c.used > 0 || len(c.entries) > 0 {
			u.Reset = duration(c.resetAt(s.at) - from)
		}
		room, overageLeft := s.capacity(rule, i)-c.used-onHold, s.overageLeft(rule, i)
		u.Remaining, u.OverageLeft = max(room-overageLeft, 0), max(min(room, overageLeft), 0)
		if s.billing != nil && rule.TakesGrants(i) {
			u.Overage = s.billing.overage
		}
		u.Granted = min(u.Granted, u.Remaining)
		if c.algorithm == LeakyBucket {
			u.Remaining = min(u.Count, 1)
			if c.readyAt(s.at, u.Count, 1) > s.at {
				u.Remaining = 0
			}
		}
		if refused {
			ready, _ := s.readyAt(rule, i, op.Cost)
			u.Full = ready > s.at
		}
		if tightest == nil || !tightest.Full && (u.Full || u.Remaining < tightest.Remaining) {
			tightest = u
		}
	}
	if s.at > from && tightest != nil { // calls are queued, so nothing can be taken at once
		tightest.Remaining, tightest.Full = 0, refused
	}
}

// noteCharge keeps what the end of an operation that has just been charged needs to know.
func (s *State) noteCharge(op *Op) {
	longest := op.Rule.Longest()
	l, c, g := &op.Rule.Limits[longest], &s.counters[longest], s.grants
	if op.Moved, op.PeriodEnd = 0, 0; c.period != 0 || g != nil {
		op.PeriodEnd = c.periodEnd()
	}
	if g != nil && !l.Exempt && op.Hold == nil && c.used-g.drawnEnding-g.drawnLasting >= s.paidCount(op.Rule, longest) {
		op.Moved = max(min(op.Cost, c.used-s.paidCount(op.Rule, longest), g.drawnEnding+g.drawnLasting), 0)
	}
}

// Inspect reports the result that a call would get.
func (s *State) Inspect(op *Op, clock int64) {
	s = s.clone()
	now := clock + s.Skew
	if op.RecallsCounts {
		s.refresh(op.Rule, now, false)
		op = op.under(s.withSeenCounts(op.Rule))
	}
	s.refresh(op.Rule, now, true)
	op = op.under(s.upToDate(op.Rule))
	bannedUntil := s.bannedUntil
	s.evaluate(op)
	if s.bannedUntil != bannedUntil { // an inspection begins no ban
		s.bannedUntil, op.Status = bannedUntil, Limited
	}
	s.setDelay(op, now)
	s.Describe(op)
}

// withSeenCounts returns the rule with the counts that calls last brought, where it has MaxUnits.
func (s *State) withSeenCounts(rule *Rule) *Rule {
	seen := *rule
	seen.Limits = slices.Clone(rule.Limits)
	for i := range seen.Limits {
		l, c := &seen.Limits[i], &s.counters[i]
		if l.Count == MaxUnits && c.algorithm.isBucket() && c.seenPlusOne > 0 {
			l.Count, l.Burst = c.rate, (c.seenPlusOne-1)*bit(c.algorithm == TokenBucket)
		} else if l.Count == MaxUnits && c.seenPlusOne > 0 {
			l.Count = c.seenPlusOne - 1
		}
		if l.Overage == MaxUnits && s.billing != nil {
			l.Overage = s.billing.allowance
		}
	}
	return &seen
}

// DescribeCharged is Describe for an operation that the script has applied, on the value that
// its batch has left. Call it from the last operation to the first: it takes each charge out
// of the state, for those before it.
func (s *State) DescribeCharged(op *Op, now int64) {
	s = s.asOf(op.Rule, now)
	s.Describe(op)
	s.rewind(op)
}

// DescribeSettled is DescribeCharged for a settlement.
func (s *State) DescribeSettled(op *Op, now int64) { s.asOf(op.Rule, now).noteSettlement(op) }

// asOf returns s, or a copy that suits the rule if a later operation has emptied or rewritten the key.
func (s *State) asOf(rule *Rule, now int64) *State {
	if s.Now < now || !s.matches(rule, false) {
		s = s.clone()
		s.refresh(rule, now, false)
	}
	return s
}

// rewind takes a charge out of the figures that Describe reads.
func (s *State) rewind(op *Op) {
	if op.Hold != nil {
		if i := s.holdOf(op.Hold.Owner); i >= 0 {
			s.holds[i].Taken -= op.Taken
		}
		return
	}
	for i := range s.counters {
		if c := &s.counters[i]; s.counts(op.Rule, i) {
			c.used = max(c.used-op.Cost, 0)
		}
	}
	if op.Moved > 0 {
		s.grants.restore(op.Moved)
	}
}

// Fullness says how much of the rule's room the key has used.
func (s *State) Fullness(rule *Rule, now int64) (most float32) {
	if s.bannedUntil > now {
		return math.MaxFloat32
	}
	if s.grants != nil || s.billing != nil && s.billing.overage > 0 { // without its snapshot, the fallback would not know of them
		return 1
	}
	for i := range min(len(s.counters), len(rule.Limits)) {
		capacity := max(rule.Limits[i].capacity(), 1)
		if rule.AlgorithmOf(&rule.Limits[i]) == LeakyBucket {
			capacity = 1
		}
		most = max(most, min(float32(s.counters[i].used+s.onHold())/float32(capacity), 1))
	}
	return most
}

// MarkTooCostly reports whether cost can never fit, and marks the limits at fault.
// It leaves out the limit that takes grants, of which only the store knows.
func (r *Rule) MarkTooCostly(cost int64, usage []Usage) (marked bool) {
	for i := range r.Limits {
		if l := &r.Limits[i]; l.needsGrant(cost) && (!r.TakesGrants(i) || cost > l.Count+l.Overage+MaxUnits) {
			usage[i].Full, marked = true, true
		}
	}
	return marked
}

// NeedsGrant reports whether only a grant can let cost through.
func (r *Rule) NeedsGrant(cost int64) bool { return r.Limits[r.Longest()].needsGrant(cost) }

// DescribeTooCostly fills in the usage of a cost that is refused without the counters.
func (r *Rule) DescribeTooCostly(cost int64, usage []Usage) {
	for i := range r.Limits {
		usage[i] = Usage{Count: r.Limits[i].capacity(), Full: r.Limits[i].needsGrant(cost)}
	}
}
