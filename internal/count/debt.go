package count

import "slices"

// A Debt is what a process has admitted on a key while the key's store was down.
//
// It compares two states. One takes the calls. The other is the key as its store has it, and
// only ages. So the difference between them is what was admitted here and still counts.
type Debt struct {
	local *State
	known State
	// Final says that running calls will not settle in time, so that their reservations are owed.
	Final bool
}

// NewDebt follows a state that Recall has set, or an empty one.
func NewDebt(local *State) *Debt { return &Debt{local: local, known: *local.clone()} }

// Recall sets s to a key as its store showed it at a time, by a clock that is skew ahead of
// ours. It leaves out free places, which the store may give away. Reservations become plain
// charges, since nothing here waits for their end.
func (s *State) Recall(value string, at, skew int64) {
	_ = s.Decode(value, at) // it has been decoded before
	s.Skew, s.freePlaces = skew, nil
	for i := range s.counters {
		for j := range s.counters[i].entries {
			s.counters[i].entries[j].held = 0
		}
	}
}

// BeforeCall lets the store's side see every renewal that a call brings.
func (d *Debt) BeforeCall(rule *Rule, clock int64) {
	if rule.HasPeriod() {
		d.known.Age(rule, clock)
	}
}

// Paid notes a settlement that the store gets.
func (d *Debt) Paid(op *Op, clock int64) {
	d.known.Age(op.Rule, clock)
	d.known.settle(op)
}

// CatchUp adds what the store has been seen to count since the debt began, so that the next
// outage starts from there. seen is the key as last seen, if it was found.
func (d *Debt) CatchUp(rule *Rule, seen *State, found bool, clock int64) {
	local, known, longest := d.local, &d.known, rule.Longest()
	seen.Age(rule, clock)
	now := clock + local.Skew
	for _, s := range []*State{known, local} {
		s.refresh(rule, now, false)
		if c, end := &s.counters[longest], seen.counters[longest].ends; c.period == billingPeriod && c.ends <= s.at && end > 0 {
			s.renew(c, end) // another replica may have renewed it
			s.openPeriods(rule)
		}
	}
	if a, b := &seen.counters[longest], &known.counters[longest]; a.period == billingPeriod && a.ends != b.ends && min(a.ends, b.ends) <= now {
		a.used, found = 0, false // one of them has missed a renewal
	}
	if seen.bannedUntil > 0 {
		seen.bannedUntil += local.Skew - seen.Skew
	}
	local.bannedUntil = max(local.bannedUntil, seen.bannedUntil)
	for i := range rule.Limits {
		if more := seen.counters[i].used - known.counters[i].used; more > 0 {
			known.counters[i].settle(known.at, 0, 0, more)
			local.counters[i].settle(local.at, 0, 0, more)
		}
	}
	if found && seen.counters[longest].used == known.counters[longest].used { // or else a payment is in doubt
		d.adoptGrants(rule, seen.grants)
	}
}

// adoptGrants replaces the key's grants with the store's, less what is owed to them.
func (d *Debt) adoptGrants(rule *Rule, stored *grants) {
	local, ours, owed, longest := d.local, d.local.grants, d.toGrants(), rule.Longest()
	d.known.grants, local.grants = stored, stored.clone()
	if local.grants.spend(owed); local.grants != nil && ours != nil {
		local.grants.formerDrawn, local.grants.formerRoom, local.grants.formerEnd = ours.formerDrawn, ours.formerRoom, ours.formerEnd
	}
	local.account(rule, longest, min(d.known.counters[longest].used, local.counters[longest].used), false)
}

// toGrants is what was drawn from lasting grants in periods that have ended.
func (d *Debt) toGrants() int64 { return max(d.known.grants.unspent()-d.local.grants.unspent(), 0) }

// A sumOwed is the debt to one limit.
type sumOwed struct{ units, periodEnd int64 }

// toLimits returns the debt for each of the rule's limits. It leaves out what running
// calls have reserved, and reports whether they or queued ones may yet add to it.
func (d *Debt) toLimits(rule *Rule, clock int64) (owed [MaxLimits]sumOwed, open bool) {
	local, now := d.local, clock+d.local.Skew
	local.refresh(rule, now, false)
	d.known.refresh(rule, now, false)
	open = local.at > now || slices.ContainsFunc(local.holds, func(h hold) bool { return h.leaseEnd > now && d.known.holdOf(h.owner) < 0 })
	for i := range rule.Limits {
		c := &local.counters[i]
		held := c.reserved() * bit(!d.Final)
		open = open || held > 0
		owed[i].units = min(max(c.used-held-d.known.counters[i].used, 0), MaxUnits)
		if c.ends > 0 && owed[i].units > 0 {
			owed[i].periodEnd = c.ends
		}
	}
	return owed, open
}

// Owed returns the debt to the grants and to the limit that is owed most, and whether it may yet grow.
func (d *Debt) Owed(rule *Rule, clock int64) (units int64, open bool) {
	owed, open := d.toLimits(rule, clock)
	for _, sum := range owed {
		units = max(units, sum.units)
	}
	return units + d.toGrants(), open
}

// A Repayment has the fields of a settlement that adds part of a debt to its store.
type Repayment struct {
	Limits                    []Limit // of which those that it is not for are exempt
	StartAt, Final, PeriodEnd int64
}

// Repayments returns the settlements that add the whole debt to the store.
func (d *Debt) Repayments(rule *Rule, clock int64) (all []Repayment) {
	owed, _ := d.toLimits(rule, clock)
	if units := d.toGrants(); units > 0 {
		all = append(all, Repayment{Limits: rule.Limits, StartAt: SpendGrants, Final: units})
	}
	for i, sum := range owed {
		if sum.units == 0 || slices.Contains(owed[:i], sum) {
			continue
		}
		limits := slices.Clone(rule.Limits)
		for j := range limits {
			limits[j].Exempt = owed[j] != sum
		}
		all = append(all, Repayment{Limits: limits, Final: sum.units, PeriodEnd: sum.periodEnd})
	}
	return all
}
