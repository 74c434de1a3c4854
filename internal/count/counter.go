package count

import (
	"math/bits"
	"slices"
)

const (
	// Millisecond is in microseconds, as all times are.
	Millisecond     = 1000
	slicesPerWindow = 30
	bucketEntries   = 4
	// No counter has more entries, even one that has taken over another's.
	maxEntries = 200
	// A reservation this old probably belongs to a dead process. It still counts,
	// but nobody waits for it.
	staleReservation = 60_000_000

	never   = MaxExact // later than any time
	noStart = -1       // a startAt that no entry holds
)

// Lua counts in doubles, which are exact below MaxExact. Sums and quotients
// saturate early enough to stay so when they are added to a time.
const (
	MaxExact    = 9 * MaxUnits
	MaxUsed     = 2 * MaxUnits
	MaxQuotient = 3 * MaxUnits
)

// An entry sums the units taken between two times. A refund looks for the entry of
// its charge, and gives nothing back if that has expired.
type entry struct {
	from, to int64
	used     int64
	held     int64 // the part of used that running calls may yet give back
}

// A counter is what one key has used of one limit.
//
// In a window, the entries add up to used. In a bucket, used is the debt in whole
// units, and the entries are the part of it that can still be refunded: giving
// back a unit that the refill has already repaid would overfill the bucket.
type counter struct {
	algorithm Algorithm
	period    Calendar // set if the window's end is given, as period.go explains
	per       int64    // of a period, its usual length
	ends      int64    // of a period, or of windows that were merged; zero until it is known
	used      int64
	entries   []entry

	rate         int64 // a bucket's refill in each per
	credit       int64 // progress toward the next unit, out of per
	partlyRepaid bool  // the refill has reached entries[0]

	// followsUntil is set on a counter that another version of the rule has
	// replaced, as reshape.go explains. By then all its own charges have ended.
	followsUntil int64
	// seenPlusOne is one more than the capacity that a call last brought, or zero if none has.
	seenPlusOne int64
}

// mulDiv divides a*b+add by c without overflow. The quotient stops at maxQuotient.
func mulDiv(a, b, add, c int64) (quotient, remainder int64) {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	lo, carry := bits.Add64(lo, uint64(add), 0)
	if hi += carry; hi >= uint64(c) {
		return MaxQuotient, 0
	}
	q, r := bits.Div64(hi, lo, uint64(c))
	return int64(min(q, MaxQuotient)), int64(r)
}

// end is when a window's entry stops counting.
func (c *counter) end(e *entry) int64 {
	switch {
	case c.algorithm != FixedWindow:
		return e.to + c.per
	case c.period == billingPeriod:
		return max(c.ends, e.to) + billingLife
	case e.from < c.ends:
		return c.ends
	default: // also for a calendar's follower, whose next end only its own version knows
		return e.from + c.per
	}
}

func (c *counter) drop(i int) {
	c.entries = slices.Delete(c.entries, i, i+1)
	c.partlyRepaid = c.partlyRepaid && i > 0
}

// advance expires a window's entries, or refills a bucket, from one time to another.
func (c *counter) advance(from, to int64) {
	if !c.algorithm.isBucket() {
		for len(c.entries) > 0 && c.end(&c.entries[0]) <= to {
			c.used -= c.entries[0].used
			c.drop(0)
		}
		return
	}
	if c.used == 0 || to == from {
		return
	}
	repaid, credit := mulDiv(to-from, c.rate, c.credit, c.per)
	if c.used, c.credit = c.used-repaid, credit; c.used <= 0 {
		c.used, c.credit = 0, 0
	}
	c.trimEntries()
}

// nonRefundable is the part of a bucket's debt that can no longer be refunded.
func (c *counter) nonRefundable() int64 {
	nonRefundable := c.used
	for i := range c.entries {
		nonRefundable -= c.entries[i].used
	}
	return nonRefundable
}

// capDebt forgives what a bucket owes beyond most.
func (c *counter) capDebt(most int64) {
	if c.used > most {
		c.used = most
		c.trimEntries()
	}
}

// trimEntries shrinks the entries after a bucket's debt has fallen. The fall comes
// out of the non-refundable debt first, and then out of the oldest entries.
func (c *counter) trimEntries() {
	excess := -c.nonRefundable()
	reached := excess >= 0
	for excess > 0 {
		e := &c.entries[0]
		n := min(excess, e.used)
		excess, e.used = excess-n, e.used-n
		if e.held = min(e.held, e.used); e.used == 0 {
			c.drop(0)
		}
	}
	c.partlyRepaid = len(c.entries) > 0 && (c.partlyRepaid || reached)
}

// repaidIn is how long a bucket takes to repay units, rounded up.
func (c *counter) repaidIn(units int64) int64 {
	wait, _ := mulDiv(units-1, c.per, c.per-c.credit+c.rate-1, c.rate)
	return wait
}

// readyAt returns the first time, from at on, when cost fits.
func (c *counter) readyAt(at, capacity, cost int64) int64 {
	if c.algorithm == LeakyBucket {
		if c.used == 0 {
			return at
		}
		// Rounded down, or no rate above one call a microsecond could be met.
		wait, _ := mulDiv(c.used-1, c.per, c.per-c.credit, c.rate)
		return at + wait
	}
	short := c.used + cost - capacity
	if short <= 0 {
		return at
	}
	if c.algorithm == TokenBucket {
		return at + c.repaidIn(short)
	}
	if c.period == billingPeriod {
		return c.renewalAt(at)
	}
	for i := range c.entries {
		if short -= c.entries[i].used; short <= 0 {
			return c.end(&c.entries[i])
		}
	}
	return at + MaxQuotient
}

// held is what running calls have reserved, and may yet give back.
func (c *counter) held(at int64) (units int64) {
	for i := range c.entries {
		if e := &c.entries[i]; e.to+staleReservation > at {
			units += e.held
		}
	}
	return units
}

// reserved is held, however old.
func (c *counter) reserved() int64 { return c.held(0) }

// fitsIfReleased reports whether cost would fit without the held units.
func (c *counter) fitsIfReleased(at, capacity, cost int64) bool {
	used := c.used - c.held(at)
	if c.algorithm == LeakyBucket {
		return used == 0
	}
	return used+cost <= capacity
}

// emptyAt returns when all the room is back.
func (c *counter) emptyAt(at int64) int64 {
	switch {
	case c.used == 0 && len(c.entries) == 0:
		return at
	case c.algorithm.isBucket():
		return at + c.repaidIn(c.used)
	default:
		return c.end(&c.entries[len(c.entries)-1])
	}
}

// resetAt is when to expect all the room back. Unlike emptyAt, it counts on a renewal.
func (c *counter) resetAt(at int64) int64 {
	if c.period == billingPeriod {
		return c.renewalAt(at)
	}
	return c.emptyAt(at)
}

// add takes units at a time no earlier than any before.
func (c *counter) add(at, units int64, reserve bool) {
	if units = min(units, MaxUsed-c.used); units == 0 {
		return
	}
	c.used += units
	if !c.extendsLast(at) {
		c.open(at)
	}
	e := &c.entries[len(c.entries)-1]
	e.used += units
	if reserve {
		e.held += units
	}
	if reserve || c.algorithm != FixedWindow || c.period != 0 {
		e.to = at
	}
}

// open begins an empty entry.
func (c *counter) open(at int64) {
	if c.algorithm == FixedWindow && c.period == 0 {
		at -= at % Millisecond // so that the window ends on one
	}
	c.entries = append(c.entries, entry{from: at, to: at})
}

// mergeWindows leaves a fixed window that has taken over several entries with one, which
// ends with the last of them.
func (c *counter) mergeWindows() {
	if n := len(c.entries); c.algorithm == FixedWindow && n > 1 {
		if c.period == 0 {
			c.ends = c.end(&c.entries[n-1])
		}
		c.entries = append(c.entries[:0], entry{from: c.entries[0].from, to: c.entries[n-1].to, used: c.used, held: c.reserved()})
	}
}

func (c *counter) extendsLast(at int64) bool {
	n := len(c.entries)
	switch {
	case n == 0:
		return false
	case c.algorithm == FixedWindow:
		return true
	case c.algorithm == SlidingWindow:
		return at-c.entries[n-1].from < c.per/slicesPerWindow
	default:
		return n >= bucketEntries || c.entries[n-1].to == at
	}
}

// find returns the index of the entry for what was taken at startAt, or -1.
func (c *counter) find(startAt int64) int {
	for i, e := range slices.Backward(c.entries) {
		if e.from <= startAt {
			if startAt <= e.to || c.algorithm == FixedWindow {
				return i
			}
			break
		}
	}
	return -1
}

// hold marks units of what was taken at startAt as reserved or, if negative, releases them.
func (c *counter) hold(startAt, units int64) {
	if i := c.find(startAt); i >= 0 {
		e := &c.entries[i]
		e.held = max(0, min(e.held+units, e.used))
	}
}

// forgive takes up to units off the latest use, but leaves what running calls hold.
func (c *counter) forgive(units int64) {
	if c.algorithm.isBucket() {
		if c.capDebt(max(c.used-units, c.reserved())); c.used == 0 {
			c.credit = 0
		}
		return
	}
	for i := range slices.Backward(c.entries) {
		e := &c.entries[i]
		n := min(units, e.used-e.held)
		units, c.used, e.used = units-n, c.used-n, e.used-n
		if e.used == 0 {
			c.drop(i)
		}
	}
}

// settle replaces what was taken at startAt with the final cost.
func (c *counter) settle(at, startAt, taken, final int64) {
	bucket := c.algorithm.isBucket()
	if i := c.find(startAt); i >= 0 {
		e := &c.entries[i]
		back := min(max(taken-final, 0), e.used)
		c.used -= back
		if c.used == 0 || i == 0 && c.partlyRepaid && back == e.used {
			c.credit = 0 // that progress was toward repaying the refunded units
		}
		if bucket {
			back = min(taken, e.used)
		}
		e.used -= back
		if e.held = min(e.held, e.used); e.used == 0 {
			c.drop(i)
		}
	}
	if extra := final - taken; extra > 0 && bucket {
		c.used = min(c.used+extra, MaxUsed)
	} else if extra > 0 {
		c.add(at, extra, false)
	}
}
