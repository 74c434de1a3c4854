package count

import "slices"

// A hold is the units that one process has set aside on a key, for its meters to spend.
//
// Held units are in no window. They count against every limit until their owner reports
// them as spent or released, or its lease ends. Only spent units enter the counters, so
// nothing needs refunding, and a process that dies is charged only what it had reported.
type hold struct {
	owner    int64
	leaseEnd int64
	Totals
}

// Totals only ever rise, so a report of them is harmless to repeat or to overtake.
type Totals struct {
	Taken    int64
	Released int64 // the part of taken that is no longer held, whether spent or not
	Spent    int64
	Overage  int64 // the part of Spent that the store has marked so
}

const (
	// HoldLease is how long a hold counts after its owner's last report.
	HoldLease = 45 * OneSecond
	// A lapsed hold stays, so that an owner that was only cut off can still report to it.
	lapsedHoldLife = OneDay
	// For wantedFor after a Spend found only held units in its way, owners give back what
	// they have not spent, and get no more than they need at once.
	wantedFor = 2 * OneSecond
)

// A Basis says in which fixed windows spent units count: those that were open when their
// owner last heard from the store.
type Basis struct {
	At        int64
	firstEnd  int64 // the earliest end of those windows, which is past for an overdue period
	NextEnd   int64 // the earliest that is still to come
	PeriodEnd int64 // of the longest limit, or zero
}

// A Report is what an operation tells the store of its owner's hold.
type Report struct {
	Owner int64
	Totals
	Basis  Basis
	Closes bool // the hold is to be removed
}

// A holdView is what an operation has learnt of its owner's hold.
type holdView struct {
	Found bool
	Totals
	Wanted bool // another meter needs the units, or the key no longer has them
	Roomy  bool // every limit is less than half full
	Now    int64
	Basis  Basis
}

// onHold is what meters hold and may yet spend.
func (s *State) onHold() (units int64) {
	for _, h := range s.holds {
		if h.leaseEnd > s.Now {
			units = min(units+max(h.Taken-h.Released, 0), MaxUsed)
		}
	}
	return units
}

func (s *State) holdOf(owner int64) int {
	return slices.IndexFunc(s.holds, func(h hold) bool { return h.owner == owner })
}

func (s *State) wanted() bool { return s.Now-s.wantedAt < wantedFor }

// report applies the report of a meter's operation.
func (s *State) report(op *Op) {
	committed := s.counters[op.Rule.Longest()].committed()
	s.applyReport(op.Rule, &op.Hold.Report)
	op.overage = s.markOverage(op.Rule, committed)
	if i := s.holdOf(op.Hold.Owner); i >= 0 {
		s.holds[i].Overage += op.overage
	}
}

// applyReport counts what has been spent since the hold's last report, and renews its lease.
// Without the hold it does nothing, since the report may be a late copy of the last one.
func (s *State) applyReport(rule *Rule, r *Report) {
	i := s.holdOf(r.Owner)
	if i < 0 {
		return
	}
	h := s.holds[i]
	spent := max(r.Spent-h.Spent, 0)
	h.Released, h.Spent = max(h.Released, r.Released), h.Spent+spent
	s.holds, s.Changed = slices.Delete(s.holds, i, i+1), true
	for i := range s.counters {
		if spent > 0 && s.counts(rule, i) {
			s.countSpent(rule, i, spent, r.Basis)
		}
	}
	if !r.Closes {
		s.renewHold(rule, h)
	}
}

func (s *State) countSpent(rule *Rule, i int, units int64, b Basis) {
	c := &s.counters[i]
	late := c.algorithm == FixedWindow && s.at >= b.firstEnd && (len(c.entries) == 0 || c.entries[0].from > b.At)
	if c.period != 0 && i == rule.Longest() {
		late = c.movedOn(s.at, b.PeriodEnd)
	}
	if g := s.grants; !late {
		before := c.used
		c.settle(s.at, noStart, 0, units)
		s.account(rule, i, before, false)
	} else if g != nil && rule.TakesGrants(i) && g.formerEnd == b.PeriodEnd {
		var covered int64
		g.spend(units - move(&g.formerRoom, &covered, units))
		s.updateGrants(rule)
	}
}

// renewHold stores h with a new lease. It opens the fixed windows, so that its owner can
// tell to which of them a unit belongs.
func (s *State) renewHold(rule *Rule, h hold) {
	h.leaseEnd = s.at + HoldLease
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
func (s *State) topUp(op *Op) {
	op.Taken = op.Cost
	if op.Forced {
		op.Taken = op.Most
	} else if op.Status == Fits && !s.wanted() {
		room := op.Most
		for i := range op.Rule.Limits {
			if !op.Rule.Limits[i].Exempt {
				room = min(room, s.capacity(op.Rule, i)-s.counters[i].used-s.onHold())
			}
		}
		op.Taken = max(room, op.Cost)
	}
	h := hold{owner: op.Hold.Owner, Totals: op.Hold.Totals} // not zero if the store has lost the hold
	if i := s.holdOf(h.owner); i >= 0 {
		h = s.holds[i]
		s.holds = slices.Delete(s.holds, i, i+1)
	}
	h.Taken += op.Taken
	s.renewHold(op.Rule, h)
}

// want asks the owners of the holds to give back what they have not spent.
func (s *State) want() {
	if s.onHold() > 0 && s.Now-s.wantedAt >= wantedFor/2 {
		s.wantedAt, s.Changed = s.Now, true
	}
}

func (s *State) viewOf(rule *Rule, owner int64) holdView {
	v := holdView{Wanted: s.wanted(), Roomy: true, Now: s.Now, Basis: Basis{At: s.at, firstEnd: never, NextEnd: never}}
	if i := s.holdOf(owner); i >= 0 {
		v.Found, v.Totals = true, s.holds[i].Totals
	}
	for i := range rule.Limits {
		if rule.Limits[i].Exempt {
			continue
		}
		taken, capacity := s.counters[i].used+s.onHold(), s.capacity(rule, i)
		v.Roomy, v.Wanted = v.Roomy && taken < capacity/2, v.Wanted || taken > capacity && !rule.Shadow
		end := s.counters[i].periodEnd()
		if end == 0 {
			continue
		}
		if v.Basis.firstEnd = min(v.Basis.firstEnd, end); end > s.at {
			v.Basis.NextEnd = min(v.Basis.NextEnd, end)
		}
		if i == rule.Longest() {
			v.Basis.PeriodEnd = end
		}
	}
	return v
}

// dropLapsedHolds forgets the owners that have been silent for too long to return.
func (s *State) dropLapsedHolds() {
	n := len(s.holds)
	s.holds = slices.DeleteFunc(s.holds, func(h hold) bool { return h.leaseEnd+lapsedHoldLife <= s.Now })
	if s.Changed = s.Changed || len(s.holds) < n; len(s.holds) == 0 {
		s.wantedAt = 0
	}
}

// holdsExpiry is until when the key must be kept for a report that would still count.
func (s *State) holdsExpiry() (end int64) {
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
