package count

import (
	"math"
	"time"
)

// Releases before format 2 stored text, in one of two forms: a JSON array of integers for
// any state, or packed digits for fixed windows with nothing else to remember. This file
// reads both. A key that is read so is written in the present format.

const (
	// The packed form has a cell for each limit: a period code of 4 digits, then 10
	// digits for the window's start and 5 for the units used.
	cellWidth, codePeriods = 19, 1000
	// The start is in milliseconds modulo cellEpoch, which is more than twice the
	// longest period that can be packed.
	cellEpoch = 10_000_000_000
	cellUsed  = 100_000

	// A mark holds a counter's followsUntil in milliseconds, doubled, and partlyRepaid.
	maxMark = (MaxTime+MaxQuotient)/Millisecond*2 + 1

	// Periods and grants were stored as windows, with their own numbers in the rate that
	// windows do not use. A period's rate is its end in milliseconds times periodKinds, plus its kind.
	periodKinds = 8
	// Each field of the grants is the rate of a sliding window, whose length in
	// milliseconds is this less the field's index. A time is split at the millisecond,
	// and the rest is the window's credit.
	firstGrantField = int64(MaxSpan/time.Millisecond) - 1
)

var cellUnits = [...]int64{Millisecond, OneSecond, 60 * OneSecond, OneHour}

// r1Fields lists the grants' fields in their stored order. The first r1GrantUnits are units, and the others times.
func (g *grants) r1Fields() []*int64 {
	return []*int64{
		&g.ending, &g.lasting, &g.late, &g.drawnEnding, &g.drawnLasting, &g.overdrawn, &g.undecided, &g.formerDrawn,
		&g.heldDrawn, &g.used, &g.countPlusOne, &g.periodEnd, &g.formerEnd, &g.endsAt,
	}
}

const r1GrantUnits, r1GrantFields = 11, 14

// outruns reports whether c is a faster bucket for the same limit.
func (c *counter) outruns(other *counter) bool {
	return c.rate > other.rate && c.per == other.per && c.algorithm == other.algorithm
}

func (s *State) decodeR1(value string, now int64) (ok bool) {
	if len(value) > 2 && value[0] == '[' && value[len(value)-1] == ']' {
		ok = s.decodeArray(value[1 : len(value)-1])
	} else {
		ok = s.decodeCells(value, now)
	}
	ok = ok && len(s.counters) <= MaxLimits+maxSpares
	for i := 0; ok && i < len(s.counters); i++ {
		c := &s.counters[i]
		c.advance(s.at, s.at) // entries may have ended before the value was written
		c.mergeWindows()
		ok = len(c.entries) <= maxEntries
	}
	s.Changed = true
	return ok
}

func (s *State) decodeCells(value string, now int64) bool {
	if len(value)%cellWidth != 0 {
		return false
	}
	for ; value != ""; value = value[cellWidth:] {
		cell, rest := cutNumber(value[:cellWidth])
		code, used := cell/cellUsed/cellEpoch, cell%cellUsed
		unit, n := code/codePeriods, code%codePeriods
		if rest != "" || unit < 1 || unit > int64(len(cellUnits)) || n == 0 || used == 0 {
			return false
		}
		// Of all the times that these digits can mean, take the nearest to now.
		age := (now/Millisecond-cell/cellUsed%cellEpoch+cellEpoch*3/2)%cellEpoch - cellEpoch/2
		from := (now/Millisecond - age) * Millisecond
		s.addCounter(FixedWindow, n*cellUnits[unit-1]).add(from, used, false)
		s.Now, s.at = max(s.Now, from), max(s.at, from)
	}
	return true
}

// A numberReader reads integers that are separated by commas.
type numberReader struct {
	rest   string
	more   bool
	failed bool
}

// next returns the next number, which must lie between least and most.
func (r *numberReader) next(least, most int64) int64 {
	n, rest := cutNumber(r.rest)
	if r.more = rest != ""; len(rest) == len(r.rest) || r.more && rest[0] != ',' || n < least || n > most {
		r.failed = true
		return least
	}
	r.rest = rest[bit(r.more):]
	return n
}

// cutNumber reads the digits that text begins with, and stops before it could overflow.
func cutNumber(text string) (n int64, rest string) {
	i := 0
	for ; i < len(text) && text[i]-'0' <= 9 && n < math.MaxInt64/10; i++ {
		n = n*10 + int64(text[i]-'0')
	}
	return n, text[i:]
}

func (s *State) decodeArray(numbers string) bool {
	r := numberReader{rest: numbers}
	s.Now = r.next(0, MaxTime)
	s.at = s.Now + r.next(0, MaxTime-s.Now)
	s.bannedUntil = r.next(0, MaxTime)
	var earliest int64
	for n := r.next(0, maxFreePlaces); n > 0 && !r.failed; n-- {
		earliest = s.at - r.next(0, s.at-earliest)
		s.freePlaces = append(s.freePlaces, freePlace{at: earliest, units: r.next(0, MaxUsed)})
	}
	for r.more && !r.failed {
		s.decodeCounter(&r)
	}
	// Of two versions' buckets the faster was written first, even if it was the follower.
	for i := range s.counters {
		for j := i + 1; j < len(s.counters); j++ {
			if a, b := &s.counters[i], &s.counters[j]; a.outruns(b) && a.followsUntil > 0 && b.followsUntil == 0 {
				*a, *b = *b, *a
			}
		}
	}
	return !r.failed
}

func (s *State) decodeCounter(r *numberReader) {
	c := s.addCounter(Algorithm(r.next(0, int64(LeakyBucket))), r.next(1, MaxSpan.Milliseconds())*Millisecond)
	bucket := c.algorithm.isBucket()
	c.used, c.rate, c.credit = r.next(0, MaxUsed), r.next(bit(bucket), MaxUnits), r.next(0, c.per-1)
	mark := r.next(0, maxMark)
	c.followsUntil, c.partlyRepaid = mark/2*Millisecond, mark%2 == 1
	earliest, left := int64(0), c.used
	for n := r.next(0, MaxUsed); n > 0 && !r.failed; n-- {
		var e entry
		e.to = s.at - r.next(0, s.at-earliest)
		e.from = e.to - r.next(0, e.to-earliest)
		e.used = r.next(1, left)
		e.held = r.next(0, e.used)
		c.entries, earliest, left = append(c.entries, e), e.to, left-e.used
	}
	r.failed = r.failed || !bucket && left != 0
	switch {
	case r.failed || bucket || c.rate == 0:
	case c.algorithm == FixedWindow:
		r.failed = !c.decodePeriod()
	default:
		s.counters = s.counters[:len(s.counters)-1]
		r.failed = !s.decodeGrant(firstGrantField-c.per/Millisecond, c.rate, c.credit)
	}
}

func (c *counter) decodePeriod() bool {
	period, ends := Calendar(c.rate%periodKinds), c.rate/periodKinds*Millisecond
	if period == 0 || period > billingPeriod || ends > MaxTime {
		return false
	}
	c.period, c.ends, c.per, c.rate, c.credit = period, ends, periodLengths[period], 0, 0
	return true
}

func (s *State) decodeGrant(field, value, micros int64) bool {
	if field >= r1GrantUnits {
		value = value*Millisecond + micros
	}
	if field < 0 || field >= r1GrantFields || value > MaxTime {
		return false
	}
	if s.grants == nil {
		s.grants = &grants{}
	}
	*s.grants.r1Fields()[field] = value
	return true
}
