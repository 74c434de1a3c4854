package ratelimit

import "slices"

// maxFreePlaces bounds a key's free places. Further ones are refunded like any other charge.
const maxFreePlaces = 256

// A freePlace is a place in the queue that its caller gave up.
type freePlace struct {
	at, units int64
}

// A state is all that a store keeps for one key of one rule.
//
// A queue is not a list. A call that must wait is charged at the time when it
// will start, which moves the counters' clock ahead of the store's; later calls
// are evaluated from there, and so line up behind it on every replica.
type state struct {
	now         int64 // the latest time seen, so that time never runs backwards
	at          int64 // the counters' clock
	bannedUntil int64
	freePlaces  []freePlace // earliest first
	// The first counters belong to the rule's limits, in order. Any others were
	// left by another version of the rule, which may still be running.
	counters []counter
	grants   *grants // nil for most keys
	holds    []hold
	wantedAt int64 // when a Spend last found only held units in its way
	// skew is how far the key's own store is ahead of the clock of the store that has
	// this state. It is zero except in a fallback.
	skew int64

	changed bool // since it was loaded
}

func (s *state) clear() {
	*s = state{freePlaces: s.freePlaces[:0], counters: s.counters[:0], holds: s.holds[:0]}
}

func (s *state) clone() *state {
	c := *s
	c.grants, c.holds = s.grants.clone(), slices.Clone(s.holds)
	c.freePlaces, c.counters = slices.Clone(s.freePlaces), slices.Clone(s.counters)
	for i := range c.counters {
		c.counters[i].entries = slices.Clone(c.counters[i].entries)
	}
	return &c
}

// addCounter appends an empty counter, reusing the memory of a former one.
func (s *state) addCounter(algorithm Algorithm, per int64) *counter {
	n := len(s.counters)
	s.counters = slices.Grow(s.counters, 1)[:n+1]
	c := &s.counters[n]
	*c = counter{algorithm: algorithm, per: per, entries: c.entries[:0]}
	return c
}

// expiry is when nothing in the state counts any more, so that the key can be deleted.
func (s *state) expiry() int64 {
	end := max(s.at, s.bannedUntil)
	if s.grants != nil {
		end = max(end, s.grantsExpiry())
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

func (s *state) advance(to int64) {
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
func (s *state) refresh(rule *Rule, now int64, setRate bool) {
	s.now = max(s.now, now)
	s.advance(s.now)
	if s.expiry() <= s.now {
		s.bannedUntil, s.freePlaces, s.counters, s.holds = 0, s.freePlaces[:0], s.counters[:0], s.holds[:0]
	}
	s.dropLapsedHolds()
	if !s.matches(rule, setRate) {
		s.reshape(rule, setRate)
	}
	for i := range rule.Limits {
		l, c := &rule.Limits[i], &s.counters[i]
		if c.algorithm.isBucket() && c.rate == 0 || setRate && l.changesRate(c) {
			c.rate, s.changed = l.refill(), true
		}
	}
	if s.grants != nil || rule.hasPeriod() {
		s.openPeriods(rule)
	}
	for len(s.freePlaces) > 0 && s.freePlaces[0].at < s.now {
		for i := range s.counters {
			if c := &s.counters[i]; i < len(rule.Limits) || c.followsUntil > 0 {
				before := c.used
				c.settle(s.at, s.freePlaces[0].at, s.freePlaces[0].units, 0)
				s.account(rule, i, before, false)
			}
		}
		s.freePlaces, s.changed = slices.Delete(s.freePlaces, 0, 1), true
	}
}

// counts reports whether the counter with index i takes the rule's charges.
func (s *state) counts(rule *Rule, i int) bool {
	if i < len(rule.Limits) {
		return !rule.Limits[i].Exempt
	}
	return s.counters[i].followsUntil > 0 && rule.exempt() == 0
}

// readyAt returns the first time when cost fits limit i, or never, and the time from
// which the call must not be queued to start.
func (s *state) readyAt(rule *Rule, i int, cost int64) (ready, closes int64) {
	c := &s.counters[i]
	if rule.Limits[i].needsGrant(cost) && rule.takesGrants(i) {
		ready, closes = s.readyBeyondCount(rule, i, cost)
	} else {
		ready, closes = s.readyWithin(c, s.capacity(rule, i), rule.Limits[i].capacity(), cost)
	}
	if ready > s.at && c.period == billingPeriod { // the renewal may not come
		closes = 0
	}
	return ready, closes
}

// readyWithin is readyAt for a counter that may reach capacity now, and size in any later period.
func (s *state) readyWithin(c *counter, capacity, size, cost int64) (ready, closes int64) {
	onHold := s.onHold()
	if ready = c.readyAt(s.at, capacity-onHold, cost); ready > s.at && onHold > 0 && cost+onHold > size {
		// Time alone frees no held unit.
		return max(c.readyAt(s.at, capacity, cost), s.at+reservationRetry), 0
	}
	return ready, never
}

// evaluate sets the operation's status and startAt, the time when it could start.
// It charges nothing, but may begin a ban.
func (s *state) evaluate(op *operation) {
	rule := op.rule
	op.startAt, op.freePlace = s.at, -1
	onlyHeld, queueCloses := s.at == s.now, int64(never)
	for i := range rule.Limits {
		if rule.Limits[i].Exempt {
			continue
		}
		ready, closes := s.readyAt(rule, i, op.cost)
		if ready == never {
			op.status = tooCostly
			return
		}
		if queueCloses = min(queueCloses, closes); ready > s.at {
			op.startAt = max(op.startAt, ready)
			onlyHeld = onlyHeld && s.counters[i].fitsIfReleased(s.at, s.capacity(rule, i), op.cost)
		}
	}
	lastPlace := op.startAt
	if op.cost > 0 && len(s.freePlaces) > 0 && op.hold == nil && rule.exempt() == 0 {
		if op.freePlace = int16(slices.IndexFunc(s.freePlaces, func(v freePlace) bool { return v.units >= op.cost })); op.freePlace >= 0 {
			op.startAt, queueCloses = s.freePlaces[op.freePlace].at, never
		}
	}

	wait := op.startAt - s.now
	switch {
	case rule.Ban > 0 && s.bannedUntil > s.now:
		op.status = banned
	case wait == 0:
		op.status = fits
	case onlyHeld:
		op.status = held
	case wait <= op.waitBudget && op.startAt < queueCloses:
		op.status = queued
	case rule.Ban > 0 && !rule.Shadow && wait > rule.Wait.Microseconds(): // a caller's short deadline is no reason for a ban
		op.status, s.bannedUntil, s.changed = banned, s.now+rule.Ban.Microseconds(), true
	default:
		op.status = limited
	}
	if op.status >= limited { // a free place expires at its time, so a retry could not get it
		op.startAt = lastPlace
	}
}

// charge takes the operation's cost at its startAt.
func (s *state) charge(op *operation) {
	op.charged, s.changed = true, true
	if op.freePlace >= 0 {
		v := &s.freePlaces[op.freePlace]
		// Calls that shared a leaky bucket's place would start together.
		if v.units -= op.cost; v.units == 0 || op.rule.Algorithm == LeakyBucket {
			s.freePlaces = slices.Delete(s.freePlaces, int(op.freePlace), int(op.freePlace)+1)
		}
	}
	if op.startAt > s.at {
		s.advance(op.startAt)
		s.openPeriods(op.rule)
	}
	// A follower ends only at a charge. Otherwise its version could inherit the
	// same units again and again, and keep a caller out beyond its own period.
	for i := len(s.counters) - 1; i >= len(op.rule.Limits); i-- {
		if until := s.counters[i].followsUntil; until > 0 && until <= s.now {
			s.counters = slices.Delete(s.counters, i, i+1)
		}
	}
	if op.hold != nil {
		s.topUp(op)
		return
	}
	for i := range s.counters {
		switch {
		case !s.counts(op.rule, i):
		case op.freePlace < 0:
			before := s.counters[i].used
			s.counters[i].add(s.at, op.cost, op.reserve)
			s.account(op.rule, i, before, false)
		case op.reserve:
			s.counters[i].hold(op.startAt, op.cost)
		}
	}
}

// settle replaces the operation's cost with its final one.
func (s *state) settle(op *operation) {
	if op.hold != nil {
		s.applyReport(op.rule, &op.hold.report)
		return
	}
	if s.changed = true; op.startAt == spendGrants {
		s.grants.spend(op.final)
		s.openPeriods(op.rule)
		return
	}
	// The calls behind a cancelled one keep their times, so its place stays
	// charged, for the next caller to take.
	freed := op.final == 0 && op.cost > 0 && s.now < op.startAt && op.startAt <= s.at &&
		op.rule.exempt() == 0 && s.addFreePlace(op.startAt, op.cost)
	for i := range s.counters {
		if !s.counts(op.rule, i) {
			continue
		}
		c, startAt, longest := &s.counters[i], op.startAt, op.periodEnd > 0 && i == op.rule.longest()
		if startAt == 0 && c.movedOn(s.at, op.periodEnd) { // a fallback's debt ends with its period
			continue
		}
		if longest && c.movedOn(s.at, op.periodEnd) { // a renewal can come in the microsecond of the charge
			startAt = noStart
		}
		if op.reserve {
			c.hold(startAt, -op.cost)
		}
		if freed || op.final == unreserve {
			continue
		}
		before := c.used
		c.settle(s.at, startAt, op.cost, op.final)
		if g := s.grants; g != nil && longest && op.periodEnd == g.formerEnd && c.used == before {
			move(&g.formerDrawn, &g.lasting, max(op.cost-op.final, 0))
		}
		s.account(op.rule, i, before, op.reserve)
	}
}

func (s *state) addFreePlace(at, units int64) bool {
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
