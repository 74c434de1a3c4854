package count

import "slices"

// reservationRetry is the hint for a cost that only the end of a reservation can let through.
const reservationRetry = OneSecond

// grants are the units that a key may use beyond the count of its rule's longest limit.
//
// That limit's counter counts all use, and grants records how much of it they paid
// for. So a later change of the count neither spends a grant nor restores one.
type grants struct {
	grantSums
	lots []lot // the grants one by one: see lots.go
}

type grantSums struct {
	ending, lasting int64 // what is left of those that end with the period, and of the others
	late            int64 // granted while a billing period was overdue, and so to outlive its renewal
	// Of the use in this period: what each kind paid for, what nothing was left for, and
	// what was charged by a caller who did not know the count.
	drawnEnding, drawnLasting, overdrawn, undecided int64
	// heldDrawn is the part of the grants that running calls have reserved. It returns to the
	// grants if they use less. formerDrawn is the lasting grants' part of it in the period before.
	heldDrawn, formerDrawn int64
	// The period's use, and one more than the count that a call last brought, or zero if none has.
	used, countPlusOne int64
	// formerRoom is what the period before had left without the lasting grants. Those pay for
	// any more that a meter reports after the period's end.
	formerRoom int64
	// owed is what a wallet was overdrawn by at the end of earlier periods.
	owed int64

	periodEnd, formerEnd int64
	// endsAt is when the ending grants do. Unlike periodEnd, it does not move forward for
	// a version of the rule with a shorter limit.
	endsAt int64
	// lotsDue is when the lots must next be looked at. It is zero until they have been.
	lotsDue int64
}

// fields lists them in the stored order, with when the key expires. The script copies the last five.
func (g *grants) fields(expires *int64) [18]*int64 {
	return [...]*int64{
		&g.ending, &g.lasting, &g.drawnEnding, &g.drawnLasting, &g.overdrawn, &g.heldDrawn, &g.used, &g.countPlusOne,
		&g.periodEnd, &g.undecided, &g.late, &g.lotsDue, expires,
		&g.formerDrawn, &g.formerRoom, &g.formerEnd, &g.endsAt, &g.owed,
	}
}

func (g *grants) clone() *grants {
	if g == nil {
		return nil
	}
	return &grants{grantSums: g.grantSums, lots: slices.Clone(g.lots)}
}

func (g *grants) left() int64 {
	if g == nil {
		return 0
	}
	return g.ending + g.lasting
}

// unspent is what the lasting grants held when the period began, and have gained since.
func (g *grants) unspent() int64 {
	if g == nil {
		return 0
	}
	return g.lasting + g.drawnLasting
}

// SpendGrants is the StartAt of a settlement that takes its final cost from the lasting grants and
// counts it nowhere. A fallback pays so for what it drew in periods that have ended.
const SpendGrants = -2

func (g *grants) spend(units int64) {
	if g != nil {
		g.lasting = max(g.lasting-units, 0)
	}
}

// total is what is left, and what refunds could bring back.
func (g *grants) total() int64 { return g.left() + g.drawnEnding + g.drawnLasting + g.formerDrawn }

// grantsExpiry is until when the key must be kept for its grants.
func (s *State) grantsExpiry() int64 {
	g := s.grants
	if g.unspent()+g.formerDrawn+g.owed > 0 || g.total() == 0 { // with no total, there is only a debt
		return s.at + MaxSpan.Microseconds()
	}
	billed := len(s.counters) == 0 // after a reset, nothing tells
	for i := range s.counters {
		billed = billed || s.counters[i].period == billingPeriod
	}
	return max(g.endsAt, s.at) + billingLife*bit(billed)
}

// Longest returns the index of the limit that adjustments apply to.
func (r *Rule) Longest() (longest int) {
	for i := 1; i < len(r.Limits); i++ {
		l, best := &r.Limits[i], &r.Limits[longest]
		if l.period() == billingPeriod || best.period() != billingPeriod && l.length()+bit(l.Per == 0) > best.length() {
			longest = i
		}
	}
	return longest
}

// TakesGrants reports whether grants add to the limit with index i.
func (r *Rule) TakesGrants(i int) bool {
	return i < len(r.Limits) && r.AlgorithmOf(&r.Limits[i]) == FixedWindow && i == r.Longest()
}

// isWallet reports whether only grants pay for the limit with index i.
func (r *Rule) isWallet(i int) bool {
	return i < len(r.Limits) && r.Limits[i].Count+r.Limits[i].Overage == 0 && r.TakesGrants(i)
}

// needsGrant reports whether the limit's own count and overage could never admit cost.
func (l *Limit) needsGrant(cost int64) bool {
	return !l.Exempt && (l.Count+l.Overage == 0 || cost > l.capacity()+l.Overage)
}

// updateGrants ends what ends with the period, and ties the rest to the current one.
func (s *State) updateGrants(rule *Rule) {
	i, g, before := rule.Longest(), s.grants, s.grants.grantSums
	l, c, count := &rule.Limits[i], &s.counters[i], s.paidCount(rule, i)
	if g.lotsDue <= s.at {
		g.shareOut(s.at)
	}
	overdue := c.period == billingPeriod && c.ends <= s.at
	knowsCount := !l.Exempt && l.Count < MaxUnits && c.algorithm == FixedWindow
	if !overdue || g.periodEnd > 0 && g.periodEnd < c.ends { // a renewal's own end may have passed
		if g.periodEnd > 0 && g.periodEnd <= s.at {
			if g.countPlusOne > 0 {
				g.draw(g.used, g.countPlusOne-1, g.undecided)
			} else if knowsCount {
				g.draw(g.used, count, g.undecided)
			}
			g.shareOut(s.at)
			g.formerRoom = max(g.countPlusOne-1+g.drawnEnding+g.drawnLasting-g.used, 0) + g.ending
			g.formerDrawn, g.formerEnd = min(g.drawnLasting, g.heldDrawn), g.periodEnd
			g.owed = min(g.owed+g.overdrawn*bit(g.isWallet()), MaxUnits)
			g.drawnEnding, g.drawnLasting, g.overdrawn, g.undecided, g.periodEnd = 0, 0, 0, 0, 0
			if g.formerDrawn == 0 {
				g.dropUsedLots()
			}
		}
		if g.endsAt > 0 && g.endsAt <= s.at {
			g.ending, g.endsAt = min(g.ending, g.late), 0
			g.share(withPeriod, g.ending)
			g.lots = slices.DeleteFunc(g.lots, func(l lot) bool { return l.expires == withPeriod && l.left == 0 })
		}
		g.late = 0
	}
	if end := c.periodEnd(); end > 0 {
		g.periodEnd = end
	} else if g.periodEnd == 0 && !overdue { // the next call opens a window, and moves this to its end
		g.periodEnd = s.at - s.at%Millisecond + c.per
	}
	if g.ending+g.drawnEnding > 0 {
		g.endsAt = max(g.endsAt, g.periodEnd)
	}
	if knowsCount {
		g.draw(c.used, count, g.undecided)
		g.undecided, g.countPlusOne = 0, count+1
	}
	g.used = min(c.used, MaxUnits)
	g.heldDrawn = min(g.heldDrawn, g.drawnEnding+g.drawnLasting, c.reserved())
	if s.Changed = s.Changed || g.grantSums != before; g.total()+g.owed+g.overdrawn*bit(g.isWallet()) == 0 {
		s.grants, s.Changed = nil, true
	}
}

// isWallet reports whether the count is zero, so that all use is prepaid.
func (g *grants) isWallet() bool { return g.countPlusOne == 1 }

// payDebts lets a new grant pay for what a wallet was overdrawn by. On a plan, use beyond the
// count is billed with the period, so a grant does not pay for it.
func (g *grants) payDebts() {
	var paid int64
	g.owed -= move(&g.ending, &paid, g.owed)
	g.owed -= move(&g.lasting, &paid, g.owed)
	overdrawn := g.overdrawn * bit(g.isWallet())
	g.overdrawn = 0
	g.draw(g.used, 0, overdrawn)
}

// draw pays for those of the units, the latest of used, that exceed count.
func (g *grants) draw(used, count, units int64) {
	units = max(min(units, used-g.drawnEnding-g.drawnLasting-count), 0)
	paid := move(&g.ending, &g.drawnEnding, units)
	paid += move(&g.lasting, &g.drawnLasting, units-paid)
	g.heldDrawn, g.overdrawn = g.heldDrawn+paid, min(g.overdrawn+units-paid, MaxUnits)
}

// giveBack undoes draw for units that were refunded, in the opposite order. The grants
// get no more than most, and it returns how many they got.
func (g *grants) giveBack(units, most int64) int64 {
	var forgiven int64
	units -= move(&g.undecided, &forgiven, units)
	units -= move(&g.overdrawn, &forgiven, units)
	return g.restore(min(units, most))
}

func (g *grants) restore(units int64) int64 {
	n := move(&g.drawnLasting, &g.lasting, units)
	return n + move(&g.drawnEnding, &g.ending, units-n)
}

// move moves up to most units, and returns how many.
func move(from, to *int64, most int64) int64 {
	n := min(*from, most)
	*from, *to = *from-n, *to+n
	return n
}

// account tells the grants that the use of counter i has changed from before, by a
// call, or by the end of a reservation.
//
// Units that come back go to the grants first, since the count is to be used before them.
// But once the count has been raised, its units must not restore what was spent earlier.
func (s *State) account(rule *Rule, i int, before int64, reserved bool) {
	if s.grants == nil && s.counters[i].used > before && rule.isWallet(i) {
		s.grants = &grants{} // an empty wallet is overdrawn too
	}
	g := s.grants
	if g == nil || !rule.TakesGrants(i) {
		return
	}
	c, count := &s.counters[i], s.paidCount(rule, i)
	countUsedUp := before-g.drawnEnding-g.drawnLasting >= count
	switch back := before - c.used; {
	case back < 0:
		g.draw(c.used, count, -back)
	case !reserved:
		g.giveBack(back, back*bit(countUsedUp))
	case countUsedUp:
		g.heldDrawn -= g.giveBack(back, g.heldDrawn)
	default: // only what no other reservation can have drawn
		g.heldDrawn -= g.giveBack(back, max(g.heldDrawn-c.reserved(), 0))
	}
	s.updateGrants(rule)
}

// capacity is the most that counter i may reach now.
func (s *State) capacity(rule *Rule, i int) int64 {
	return s.included(rule, i) + s.overageLeft(rule, i)
}

// included is the most that counter i may reach without further overage.
func (s *State) included(rule *Rule, i int) int64 {
	g := s.grants
	if g == nil || !rule.TakesGrants(i) {
		return s.paidCount(rule, i)
	}
	paid := s.paidCount(rule, i) + g.drawnEnding + g.drawnLasting
	if g.left() == 0 {
		return paid
	}
	return max(paid, s.counters[i].used) + g.left() // use beyond a lowered count is not taken from a grant
}

// readyBeyondCount is readyAt for a cost that needs a grant. It returns never if no
// wait helps, and else also the time from which the call must not start.
func (s *State) readyBeyondCount(rule *Rule, i int, cost int64) (ready, closes int64) {
	c, g, capacity, onHold := &s.counters[i], s.grants, s.capacity(rule, i), s.onHold()
	size := rule.Limits[i].Count + rule.Limits[i].Overage
	switch {
	case g == nil:
		return never, 0
	case g.lasting > 0 && cost <= size+g.lasting: // it fits the next period too
		return s.readyWithin(c, capacity, size+g.lasting, cost)
	case g.left() > 0 && c.used+onHold+cost <= capacity:
		return s.at, g.endsAt
	case c.held(s.at)+onHold > 0 && cost <= capacity && c.fitsIfReleased(s.at, capacity, cost):
		return s.at + reservationRetry, 0
	default:
		return never, 0
	}
}
