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

// ApplyAdjustment changes the key, and describes it as Inspect does.
func (s *State) ApplyAdjustment(op *Op, a *Adjustment, clock int64) {
	s.Age(op.Rule, clock)
	op.Counted = s.counting(op.Rule) // a refund may close the window, and a charge open it
	before := s.paidCount(op.Rule, op.Rule.Longest())
	if op.Moved = s.adjust(op.Rule, a); op.Counted.PeriodEnd == 0 {
		op.Counted = s.counting(op.Rule)
	}
	op.Taken = before - s.paidCount(op.Rule, op.Rule.Longest())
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
		s.grants = &grants{lots: g.lots, grantSums: grantSums{
			ending: g.ending, lasting: g.lasting, late: g.late, endsAt: g.endsAt,
			formerDrawn: g.formerDrawn, formerRoom: g.formerRoom, formerEnd: g.formerEnd, countPlusOne: g.countPlusOne,
		}}
	}
}

// adjust applies an adjustment, and returns how many of its units took effect.
func (s *State) adjust(rule *Rule, a *Adjustment) int64 {
	s.Changed = true
	switch a.Change {
	case Granting, GrantingUntilUsed, Revoking:
		return s.adjustGrants(rule, a)
	case Resetting:
		s.Reset(s.Now-s.Skew, true)
		return 0
	case Charging, Refunding:
	}
	longest, change, units := rule.Longest(), a.Change, a.Units
	c := &s.counters[longest]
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
		if overage := s.unmarkOverage(before - c.used); s.grants != nil && rule.TakesGrants(longest) {
			s.grants.giveBack(before-c.used-overage, MaxUsed)
			s.grants.shareOut(s.at)
			s.updateGrants(rule)
		}
		return before - c.used
	}
	if s.grants == nil && rule.isWallet(longest) {
		s.grants = &grants{}
	}
	if g := s.grants; g != nil {
		g.undecided = min(g.undecided+c.used-before, MaxUnits)
		s.updateGrants(rule)
	}
	return c.used - before
}

func (s *State) adjustGrants(rule *Rule, a *Adjustment) (units int64) {
	if s.grants == nil {
		s.grants = &grants{}
	}
	if a.Change == Revoking {
		units = s.grants.revoke(a.Grant, s.at)
	} else {
		units = s.grants.grant(a, s.at)
	}
	s.updateGrants(rule)
	return units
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
