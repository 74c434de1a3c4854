package count

import "slices"

// maxFreePlaces bounds a key's free places. Further ones are refunded like any other charge.
const maxFreePlaces = 256

// A freePlace is a place in the queue that its caller gave up.
type freePlace struct {
	at, units int64
}

// A State is all that a store keeps for one key of one rule.
//
// A queue is not a list. A call that must wait is charged at the time when it
// will start, which moves the counters' clock ahead of the store's; later calls
// are evaluated from there, and so line up behind it on every replica.
type State struct {
	Now         int64 // the latest time seen, so that time never runs backwards
	at          int64 // the counters' clock
	bannedUntil int64
	freePlaces  []freePlace // earliest first
	// The first counters belong to the rule's limits, in order. Any others were
	// left by another version of the rule, which may still be running.
	counters []counter
	grants   *grants  // nil for most keys
	billing  *billing // nil for most keys
	holds    []hold
	wantedAt int64 // when a Spend last found only held units in its way
	// Skew is how far the key's own store is ahead of the clock of the store that has
	// this state. It is zero except in a fallback.
	Skew int64

	Changed bool // since it was loaded

	// Decoding uses these again, so that a state that is reused allocates nothing.
	spareGrants  *grants
	spareBilling *billing
}

// Clear makes s an unused key, and keeps its memory for the next.
func (s *State) Clear() {
	*s = State{freePlaces: s.freePlaces[:0], counters: s.counters[:0], holds: s.holds[:0], spareGrants: s.spareGrants, spareBilling: s.spareBilling}
}

func (s *State) clone() *State {
	c := *s
	c.grants, c.holds = s.grants.clone(), slices.Clone(s.holds)
	c.billing, c.spareGrants, c.spareBilling = s.billing.clone(), nil, nil
	c.freePlaces, c.counters = slices.Clone(s.freePlaces), slices.Clone(s.counters)
	for i := range c.counters {
		c.counters[i].entries = slices.Clone(c.counters[i].entries)
	}
	return &c
}

// addCounter appends an empty counter, reusing the memory of a former one.
func (s *State) addCounter(algorithm Algorithm, per int64) *counter {
	n := len(s.counters)
	s.counters = slices.Grow(s.counters, 1)[:n+1]
	c := &s.counters[n]
	*c = counter{algorithm: algorithm, per: per, entries: c.entries[:0]}
	return c
}

// Expiry is when nothing in the state counts any more, so that the key can be deleted.
func (s *State) Expiry() int64 {
	end := max(s.at, s.bannedUntil)
	if s.grants != nil {
		end = max(end, s.grantsExpiry())
	}
	if s.billing != nil {
		end = max(end, s.billing.expiry())
	}
	if len(s.holds) > 0 {
		end = max(end, s.holdsExpiry())
	}
	for i := range s.counters {
		c := &s.counters[i]
		empty := c.emptyAt(s.at)
		if c.period == billingPeriod { // even unused, it keeps a replica with the former end from going back
			empty = max(empty, c.ends)
		}
		if c.followsUntil > 0 {
			empty = min(empty, c.followsUntil)
		}
		end = max(end, empty)
	}
	return end
}

func (s *State) advance(to int64) {
	if to <= s.at {
		return
	}
	for i := range s.counters {
		s.counters[i].advance(s.at, to)
	}
	s.at = to
}

// refresh brings the state up to now and in line with the rule. Buckets refill at
// their former rate until now, and with setRate at the rule's from here on.
func (s *State) refresh(rule *Rule, now int64, setRate bool) {
	s.Now = max(s.Now, now)
	s.advance(s.Now)
	if s.Expiry() <= s.Now {
		s.bannedUntil, s.freePlaces, s.counters, s.holds = 0, s.freePlaces[:0], s.counters[:0], s.holds[:0]
		s.billing = nil
	}
	s.dropLapsedHolds()
	if !s.matches(rule, setRate) {
		s.reshape(rule, setRate)
	}
	for i := range rule.Limits {
		l, c := &rule.Limits[i], &s.counters[i]
		if c.algorithm.isBucket() && c.rate == 0 || setRate && l.changesRate(c) {
			c.rate, s.Changed = l.refill(), true
		}
	}
	if s.grants != nil || s.billing != nil || rule.HasPeriod() {
		s.openPeriods(s.upToDate(rule))
	}
	for len(s.freePlaces) > 0 && s.freePlaces[0].at < s.Now {
		for i := range s.counters {
			if c := &s.counters[i]; i < len(rule.Limits) || c.followsUntil > 0 {
				before := c.used
				c.settle(s.at, s.freePlaces[0].at, s.freePlaces[0].units, 0)
				s.account(rule, i, before, false)
			}
		}
		s.freePlaces, s.Changed = slices.Delete(s.freePlaces, 0, 1), true
	}
}

// counts reports whether the counter with index i takes the rule's charges.
func (s *State) counts(rule *Rule, i int) bool {
	if i < len(rule.Limits) {
		return !rule.Limits[i].Exempt
	}
	return s.counters[i].followsUntil > 0 && rule.Exempt() == 0
}

// readyAt returns the first time when cost fits limit i, or never, and the time from
// which the call must not be queued to start.
func (s *State) readyAt(rule *Rule, i int, cost int64) (ready, closes int64) {
	c := &s.counters[i]
	if rule.Limits[i].needsGrant(cost) && rule.TakesGrants(i) {
		ready, closes = s.readyBeyondCount(rule, i, cost)
	} else {
		ready, closes = s.readyWithin(c, s.capacity(rule, i), rule.Limits[i].capacity()+rule.Limits[i].Overage, cost)
	}
	if ready > s.at && c.period == billingPeriod { // the renewal may not come
		closes = 0
	}
	return ready, closes
}

// readyWithin is readyAt for a counter that may reach capacity now, and size in any later period.
func (s *State) readyWithin(c *counter, capacity, size, cost int64) (ready, closes int64) {
	onHold := s.onHold()
	if ready = c.readyAt(s.at, capacity-onHold, cost); ready > s.at && onHold > 0 && cost+onHold > size {
		// Time alone frees no held unit.
		return max(c.readyAt(s.at, capacity, cost), s.at+reservationRetry), 0
	}
	return ready, never
}

// evaluate sets the operation's status and startAt, the time when it could start.
// It charges nothing, but may begin a ban.
func (s *State) evaluate(op *Op) {
	rule := op.Rule
	op.StartAt, op.freePlace = s.at, -1
	onlyHeld, queueCloses := s.at == s.Now, int64(never)
	for i := range rule.Limits {
		if rule.Limits[i].Exempt {
			continue
		}
		ready, closes := s.readyAt(rule, i, op.Cost)
		if ready == never {
			op.Status = TooCostly
			return
		}
		if queueCloses = min(queueCloses, closes); ready > s.at {
			op.StartAt = max(op.StartAt, ready)
			onlyHeld = onlyHeld && s.counters[i].fitsIfReleased(s.at, s.capacity(rule, i), op.Cost)
		}
	}
	lastPlace := op.StartAt
	if op.Cost > 0 && len(s.freePlaces) > 0 && op.Hold == nil && rule.Exempt() == 0 {
		if op.freePlace = int16(slices.IndexFunc(s.freePlaces, func(v freePlace) bool { return v.units >= op.Cost })); op.freePlace >= 0 {
			op.StartAt, queueCloses = s.freePlaces[op.freePlace].at, never
		}
	}

	wait := op.StartAt - s.Now
	switch {
	case rule.Ban > 0 && s.bannedUntil > s.Now:
		op.Status = Banned
	case wait == 0:
		op.Status = Fits
	case onlyHeld:
		op.Status = Held
	case wait <= op.WaitBudget && op.StartAt < queueCloses:
		op.Status = Queued
	case rule.Ban > 0 && !rule.Shadow && wait > rule.Wait.Microseconds(): // a caller's short deadline is no reason for a ban
		op.Status, s.bannedUntil, s.Changed = Banned, s.Now+rule.Ban.Microseconds(), true
	default:
		op.Status = Limited
	}
	if op.Status >= Limited { // a free place expires at its time, so a retry could not get it
		op.StartAt = lastPlace
	}
}

// Charge takes the operation's cost at its startAt.
func (s *State) Charge(op *Op) {
	op = op.under(s.upToDate(op.Rule))
	if op.Charged, s.Changed = true, true; op.Status > Queued { // it is forced
		op.StartAt, op.freePlace = s.at, -1
	}
	if op.freePlace >= 0 {
		v := &s.freePlaces[op.freePlace]
		// Calls that shared a leaky bucket's place would start together.
		if v.units -= op.Cost; v.units == 0 || op.Rule.Algorithm == LeakyBucket {
			s.freePlaces = slices.Delete(s.freePlaces, int(op.freePlace), int(op.freePlace)+1)
		}
	}
	if op.StartAt > s.at {
		s.advance(op.StartAt)
		s.openPeriods(op.Rule)
	}
	// A follower ends only at a charge. Otherwise its version could inherit the
	// same units again and again, and keep a caller out beyond its own period.
	for i := len(s.counters) - 1; i >= len(op.Rule.Limits); i-- {
		if until := s.counters[i].followsUntil; until > 0 && until <= s.Now {
			s.counters = slices.Delete(s.counters, i, i+1)
		}
	}
	if op.Hold != nil {
		s.topUp(op)
		return
	}
	committed := s.counters[op.Rule.Longest()].committed()
	for i := range s.counters {
		switch {
		case !s.counts(op.Rule, i):
		case op.freePlace < 0:
			before := s.counters[i].used
			s.counters[i].add(s.at, op.Cost, op.Reserve)
			s.account(op.Rule, i, before, false)
		case op.Reserve:
			s.counters[i].hold(op.StartAt, op.Cost)
		}
	}
	op.overage = s.markOverage(op.Rule, committed)
}

// settle replaces the operation's cost with its final one.
func (s *State) settle(op *Op) {
	if op.Hold != nil {
		s.report(op)
		return
	}
	if s.Changed = true; op.StartAt == SpendGrants {
		s.grants.spend(op.Final)
		s.openPeriods(op.Rule)
		return
	}
	// The calls behind a cancelled one keep their times, so its place stays
	// charged, for the next caller to take.
	freed := op.Final == 0 && op.Cost > 0 && s.Now < op.StartAt && op.StartAt <= s.at &&
		op.Rule.Exempt() == 0 && s.addFreePlace(op.StartAt, op.Cost)
	committed := s.counters[op.Rule.Longest()].committed()
	for i := range s.counters {
		if !s.counts(op.Rule, i) {
			continue
		}
		c, startAt, longest := &s.counters[i], op.StartAt, op.PeriodEnd > 0 && i == op.Rule.Longest()
		if startAt == 0 && c.movedOn(s.at, op.PeriodEnd) { // a fallback's debt ends with its period
			continue
		}
		if longest && c.movedOn(s.at, op.PeriodEnd) { // a renewal can come in the microsecond of the charge
			startAt = noStart
		}
		if op.Reserve {
			c.hold(startAt, -op.Cost)
		}
		if freed || op.Final == Unreserve {
			continue
		}
		before := c.used
		c.settle(s.at, startAt, op.Cost, op.Final)
		if g := s.grants; g != nil && longest && op.PeriodEnd == g.formerEnd && c.used == before {
			move(&g.formerDrawn, &g.lasting, max(op.Cost-op.Final, 0))
		}
		if longest && c.used < before {
			before -= s.unmarkOverage(min(op.CancelledOverage, before-c.used))
		}
		s.account(op.Rule, i, before, op.Reserve)
	}
	op.overage = s.markOverage(op.Rule, committed)
}

func (s *State) addFreePlace(at, units int64) bool {
	i := 0
	for i < len(s.freePlaces) && s.freePlaces[i].at < at {
		i++
	}
	switch {
	case i < len(s.freePlaces) && s.freePlaces[i].at == at:
		s.freePlaces[i].units += units
	case len(s.freePlaces) < maxFreePlaces:
		s.freePlaces = slices.Insert(s.freePlaces, i, freePlace{at, units})
	default:
		return false
	}
	return true
}
