package ratelimit

import "slices"

// A hold is the units that one process has set aside on a key, for its meters to spend.
//
// Held units are in no window. They count against every limit until their owner reports
// them as spent or released, or its lease ends. Only spent units enter the counters, so
// nothing needs refunding, and a process that dies is charged only what it had reported.
type hold struct {
	owner    int64
	leaseEnd int64
	totals
}

// totals only ever rise, so a report of them is harmless to repeat or to overtake.
type totals struct {
	taken    int64
	released int64 // the part of taken that is no longer held, whether spent or not
	spent    int64
}

const (
	// holdLease is how long a hold counts after its owner's last report.
	holdLease = 45 * oneSecond
	// A lapsed hold stays, so that an owner that was only cut off can still report to it.
	lapsedHoldLife = oneDay
	// For wantedFor after a Spend found only held units in its way, owners give back what
	// they have not spent, and get no more than they need at once.
	wantedFor = 2 * oneSecond
)

// A basis says in which fixed windows spent units count: those that were open when their
// owner last heard from the store.
type basis struct {
	at        int64
	firstEnd  int64 // the earliest end of those windows, which is past for an overdue period
	nextEnd   int64 // the earliest that is still to come
	periodEnd int64 // of the longest limit, or zero
}

// A report is what an operation tells the store of its owner's hold.
type report struct {
	owner int64
	totals
	basis  basis
	closes bool // the hold is to be removed
}

// A holdView is what an operation has learnt of its owner's hold.
type holdView struct {
	found  bool
	taken  int64
	wanted bool
	roomy  bool // every limit is less than half full
	now    int64
	basis  basis
}

// onHold is what meters hold and may yet spend.
func (s *state) onHold() (units int64) {
	for _, h := range s.holds {
		if h.leaseEnd > s.now {
			units = min(units+max(h.taken-h.released, 0), maxUsed)
		}
	}
	return units
}

func (s *state) holdOf(owner int64) int {
	return slices.IndexFunc(s.holds, func(h hold) bool { return h.owner == owner })
}

func (s *state) wanted() bool { return s.now-s.wantedAt < wantedFor }

// applyReport counts what has been spent since the hold's last report, and renews its lease.
// Without the hold it does nothing, since the report may be a late copy of the last one.
func (s *state) applyReport(rule *Rule, r *report) {
	i := s.holdOf(r.owner)
	if i < 0 {
		return
	}
	h := s.holds[i]
	spent := max(r.spent-h.spent, 0)
	h.released, h.spent = max(h.released, r.released), h.spent+spent
	s.holds, s.changed = slices.Delete(s.holds, i, i+1), true
	for i := range s.counters {
		if spent > 0 && s.counts(rule, i) {
			s.countSpent(rule, i, spent, r.basis)
		}
	}
	if !r.closes {
		s.renewHold(rule, h)
	}
}

func (s *state) countSpent(rule *Rule, i int, units int64, b basis) {
	c := &s.counters[i]
	late := c.algorithm == FixedWindow && s.at >= b.firstEnd && (len(c.entries) == 0 || c.entries[0].from > b.at)
	if c.period != 0 && i == rule.longest() {
		late = c.movedOn(s.at, b.periodEnd)
	}
	if g := s.grants; !late {
		before := c.used
		c.settle(s.at, noStart, 0, units)
		s.account(rule, i, before, false)
	} else if g != nil && rule.takesGrants(i) && g.formerEnd == b.periodEnd {
		var covered int64
		g.spend(units - move(&g.formerRoom, &covered, units))
		s.updateGrants(rule)
	}
}

// renewHold stores h with a new lease. It opens the fixed windows, so that its owner can
// tell to which of them a unit belongs.
func (s *state) renewHold(rule *Rule, h hold) {
	h.leaseEnd = s.at + holdLease
	s.holds = append(s.holds, h)
	for i := range s.counters {
		if c := &s.counters[i]; c.algorithm == FixedWindow && len(c.entries) == 0 && s.counts(rule, i) {
			c.open(s.at)
		}
	}
	if s.grants != nil {
		s.updateGrants(rule)
	}
}

// topUp adds the operation's cost to its owner's hold, and more up to op.most if there is room.
func (s *state) topUp(op *operation) {
	op.taken = op.cost
	if op.status == fits && !s.wanted() {
		room := op.most
		for i := range op.rule.Limits {
			if !op.rule.Limits[i].Exempt {
				room = min(room, s.capacity(op.rule, i)-s.counters[i].used-s.onHold())
			}
		}
		op.taken = max(room, op.cost)
	}
	h := hold{owner: op.hold.owner, totals: op.hold.totals} // not zero if the store has lost the hold
	if i := s.holdOf(h.owner); i >= 0 {
		h = s.holds[i]
		s.holds = slices.Delete(s.holds, i, i+1)
	}
	h.taken += op.taken
	s.renewHold(op.rule, h)
}

// want asks the owners of the holds to give back what they have not spent.
func (s *state) want() {
	if s.onHold() > 0 && s.now-s.wantedAt >= wantedFor/2 {
		s.wantedAt, s.changed = s.now, true
	}
}

func (s *state) viewOf(rule *Rule, owner int64) holdView {
	v := holdView{wanted: s.wanted(), roomy: true, now: s.now, basis: basis{at: s.at, firstEnd: never, nextEnd: never}}
	if i := s.holdOf(owner); i >= 0 {
		v.found, v.taken = true, s.holds[i].taken
	}
	for i := range rule.Limits {
		if rule.Limits[i].Exempt {
			continue
		}
		v.roomy = v.roomy && s.counters[i].used+s.onHold() < s.capacity(rule, i)/2
		end := s.counters[i].periodEnd()
		if end == 0 {
			continue
		}
		if v.basis.firstEnd = min(v.basis.firstEnd, end); end > s.at {
			v.basis.nextEnd = min(v.basis.nextEnd, end)
		}
		if i == rule.longest() {
			v.basis.periodEnd = end
		}
	}
	return v
}

// dropLapsedHolds forgets the owners that have been silent for too long to return.
func (s *state) dropLapsedHolds() {
	n := len(s.holds)
	s.holds = slices.DeleteFunc(s.holds, func(h hold) bool { return h.leaseEnd+lapsedHoldLife <= s.now })
	if s.changed = s.changed || len(s.holds) < n; len(s.holds) == 0 {
		s.wantedAt = 0
	}
}

// holdsExpiry is until when the key must be kept for a report that would still count.
func (s *state) holdsExpiry() (end int64) {
	var longest int64
	for i := range s.counters {
		if c := &s.counters[i]; c.algorithm != FixedWindow {
			longest = max(longest, c.per)
		}
	}
	for _, h := range s.holds {
		end = max(end, h.leaseEnd+longest)
	}
	return end
}
