package count

// A Change is what an adjustment does to a key.
type Change uint8

// The numbers are part of the hash that is stored for an adjustment's ID.
const (
	Granting Change = iota + 5
	GrantingUntilUsed
	Charging
	Refunding
	Revoking
	Resetting
)

// ApplyAdjustment changes the key by the operation's final cost, and describes it as inspect does.
func (s *State) ApplyAdjustment(op *Op, change Change, clock int64) {
	s.Age(op.Rule, clock)
	op.Counted = s.counting(op.Rule) // a refund may close the window, and a charge open it
	if op.Moved = s.adjust(op.Rule, change, op.Final); op.Counted.PeriodEnd == 0 {
		op.Counted = s.counting(op.Rule)
	}
	s.Inspect(op, clock)
}

// MarkOnce stores the operation's final cost in a key that is unused, and sets charged if it
// was. moved is then whichever number came first. That is how an adjustment's ID is remembered.
func (s *State) MarkOnce(op *Op, clock int64) {
	s.Age(op.Rule, clock)
	if op.Charged = s.counters[0].used == 0; op.Charged {
		s.counters[0].add(s.at, op.Final, false)
		s.Changed = true
	}
	op.Moved = s.counters[0].used
}

// Reset forgets all but the grants and the holds. The grants get back what running calls
// have reserved of them, whose settlements will find nothing to refund.
// A fallback does not keep the grants, since it gets them from its store again.
func (s *State) Reset(clock int64, keepGrants bool) {
	now, g, holds := clock+s.Skew, s.grants, s.holds
	s.Clear()
	s.Now, s.at, s.holds, s.Changed = now, now, holds, true
	if g == nil || !keepGrants {
		return
	}
	if g.restore(g.heldDrawn); g.left()+g.formerDrawn > 0 {
		s.grants = &grants{
			ending: g.ending, lasting: g.lasting, late: g.late, endsAt: g.endsAt,
			formerDrawn: g.formerDrawn, formerRoom: g.formerRoom, formerEnd: g.formerEnd, countPlusOne: g.countPlusOne,
		}
	}
}

// adjust applies an adjustment, and returns how many of its units took effect.
func (s *State) adjust(rule *Rule, change Change, units int64) int64 {
	s.Changed = true
	longest := rule.Longest()
	c := &s.counters[longest]
	if change == Granting || change == GrantingUntilUsed {
		if s.grants == nil {
			s.grants = &grants{}
		}
		g := s.grants
		units = max(min(units, MaxUnits-g.total()), 0)
		if g.overdrawn = 0; change == GrantingUntilUsed {
			g.lasting += units
		} else {
			g.ending, g.late = g.ending+units, min(g.late+units, MaxUnits) // late only counts while overdue
		}
		s.updateGrants(rule)
		return units
	}

	before := c.used
	for i := range s.counters {
		switch {
		case i != longest && !s.followsLongest(rule, i):
		case change == Charging:
			s.counters[i].settle(s.at, noStart, 0, units)
		default:
			s.counters[i].forgive(units)
		}
	}
	if change == Refunding {
		if s.grants != nil && rule.TakesGrants(longest) {
			s.grants.giveBack(before-c.used, MaxUsed)
			s.updateGrants(rule)
		}
		return before - c.used
	}
	if g := s.grants; g != nil {
		g.undecided = min(g.undecided+c.used-before, MaxUnits)
		s.updateGrants(rule)
	}
	return c.used - before
}

// followsLongest reports whether counter i is a follower that is nearer in length
// to the longest limit than to any other.
func (s *State) followsLongest(rule *Rule, i int) bool {
	c, longest := &s.counters[i], s.counters[rule.Longest()].per
	for j := range rule.Limits {
		if ratio(c.per, s.counters[j].per) < ratio(c.per, longest) {
			return false
		}
	}
	return c.followsUntil > 0
}
