package ratelimit

import (
	"math"
	"strconv"
	"time"
)

// A Verdict is what one rule says of a call.
type Verdict uint8

const (
	// Allowed means that the rule has room.
	Allowed Verdict = iota
	// Limited means that a limit is full.
	Limited
	// Banned means that the key hit a limit and its ban has not ended.
	Banned
	// TooCostly means that the cost would not fit even an unused limit, with the key's grants.
	TooCostly
)

func (v Verdict) String() string {
	if v > TooCostly {
		return "Verdict(" + strconv.Itoa(int(v)) + ")"
	}
	return [...]string{"allowed", "limited", "banned", "too costly"}[v]
}

// A Result is one rule's part in a [Decision].
type Result struct {
	Verdict Verdict
	// RetryAfter is the time until this rule has room, other traffic aside. If the rule has
	// a period or the check is Metered, and only reservations are in the way, it is a guess
	// at their end: at most a second, or a minute if they are older than that.
	RetryAfter time.Duration
	// BannedFor is what is left of a ban. A full limit can outlast it.
	BannedFor time.Duration
	// Limits has an element for each of the rule's limits, or none if the
	// counters were not read. It may be shared, and must not be changed.
	Limits []Usage
	// Degraded reports that the store failed, so that OnStoreError decided.
	Degraded bool
	// Meter is set for a Metered check of a call that was allowed.
	Meter *Meter
	// Reserved is what a Metered check has set aside, which can be less than its Cost. Limits count it as used.
	Reserved int64
}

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
}

func (op *operation) result() Result {
	r := Result{Limits: op.usage, Degraded: op.degraded}
	switch op.status {
	case fits, queued:
	case held, limited:
		r.Verdict, r.RetryAfter = Limited, op.delay
	case banned:
		r.Verdict, r.RetryAfter, r.BannedFor = Banned, op.delay, op.banLeft
	case tooCostly:
		r.Verdict, r.BannedFor = TooCostly, op.banLeft
	}
	return r
}

// inspection is the result of an operation that was inspected.
func (op *operation) inspection() Result {
	result := op.result()
	if markTooCostly(op.rule, op.cost, result.Limits) {
		result.Verdict, result.RetryAfter = TooCostly, 0
	}
	return result
}

// setDelay works out how long the evaluated operation must wait. It counts from the
// store's clock, now, which is behind s.now if it was set back.
func (s *state) setDelay(op *operation, now int64) {
	switch op.status {
	case fits:
		op.delay = 0
	case banned:
		op.delay, op.banLeft = duration(max(s.retryAt(op), s.bannedUntil)-now), duration(s.bannedUntil-now)
	case tooCostly:
		op.delay, op.banLeft = 0, duration(max(s.bannedUntil-now, 0)*bit(op.rule.Ban > 0))
	case queued:
		op.delay = duration(op.startAt - now)
	default:
		op.delay = duration(s.retryAt(op) - now)
	}
}

// retryAt returns when a refused operation is worth another try. Its startAt supposes that
// all reservations will be spent, which would send the caller of a quota away for weeks.
func (s *state) retryAt(op *operation) int64 {
	rule := op.rule
	if op.most == 0 && !rule.hasPeriod() {
		return op.startAt
	}
	at := s.at
	for i := range rule.Limits {
		if rule.Limits[i].Exempt {
			continue
		}
		c, capacity := &s.counters[i], s.capacity(rule, i)
		ready, _ := s.readyAt(rule, i, op.cost)
		if c.fitsIfReleased(s.at, capacity, op.cost) {
			ready = min(ready, s.at+reservationRetry)
		} else if c.fitsIfReleased(beforeAll, capacity, op.cost) { // a long call's, or lost with its process
			ready = min(ready, s.at+staleReservation)
		}
		at = max(at, ready)
	}
	return min(at, op.startAt)
}

// beforeAll is a time at which no reservation is stale.
const beforeAll = math.MinInt64

// describe fills in the operation's usage, as of its start if it was charged.
func (s *state) describe(op *operation) {
	rule, from, onHold := op.rule, s.now, s.onHold()
	if op.hold != nil {
		op.hold.view = s.viewOf(rule, op.hold.owner)
	}
	if op.charged {
		from = op.startAt
		s.noteCharge(op)
	}
	refused := op.status > queued
	var tightest *Usage
	for i := range rule.Limits {
		l, c, u := &rule.Limits[i], &s.counters[i], &op.usage[i]
		*u = Usage{Count: l.capacity(), Used: s.used(rule, i), Remaining: l.capacity()}
		if end := c.periodEnd(); op.charged && op.startAt < s.at && l.Calendar != 0 { // it took a free place
			u.PeriodEnd = time.UnixMicro(l.periodEnd(op.startAt)).UTC()
		} else if end > 0 {
			u.PeriodEnd = time.UnixMicro(end).UTC()
		}
		if s.grants != nil && rule.takesGrants(i) {
			u.Granted = s.grants.left()
		}
		if l.Exempt {
			continue
		}
		if u.Used += onHold; c.used > 0 || len(c.entries) > 0 {
			u.Reset = duration(c.resetAt(s.at) - from)
		}
		u.Remaining = max(s.capacity(rule, i)-c.used-onHold, 0)
		u.Granted = min(u.Granted, u.Remaining)
		if c.algorithm == LeakyBucket {
			u.Remaining = min(u.Count, 1)
			if c.readyAt(s.at, u.Count, 1) > s.at {
				u.Remaining = 0
			}
		}
		if refused {
			ready, _ := s.readyAt(rule, i, op.cost)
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
func (s *state) noteCharge(op *operation) {
	longest := op.rule.longest()
	l, c, g := &op.rule.Limits[longest], &s.counters[longest], s.grants
	if op.moved, op.periodEnd = 0, 0; c.period != 0 || g != nil {
		op.periodEnd = c.periodEnd()
	}
	if g != nil && !l.Exempt && op.hold == nil {
		op.moved = max(min(op.cost, c.used-l.Count, g.drawnEnding+g.drawnLasting), 0)
	}
}

// inspect reports the result that a call would get. It changes s, so pass a copy.
func (s *state) inspect(op *operation, now int64) {
	s.refresh(op.rule, now, true)
	bannedUntil := s.bannedUntil
	s.evaluate(op)
	if s.bannedUntil != bannedUntil { // an inspection begins no ban
		s.bannedUntil, op.status = bannedUntil, limited
	}
	s.setDelay(op, now)
	s.describe(op)
}
