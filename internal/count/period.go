package count

import (
	"slices"
	"time"
)

// A period is a fixed window whose end is given, by a calendar or by the calls. A
// calendar's counter empties itself at its end. A billing period's stays as it is
// until a call brings the next end.

const (
	// billingLife is how long a billing period that is not renewed is remembered, after
	// its end or its last charge.
	billingLife = 400 * OneDay
	// renewalRetry is the hint once a billing period is overdue, since nothing tells when
	// it will be renewed.
	renewalRetry = 60 * OneSecond
	// An end that is later by a hundredth of the time in use, up to an hour, is the same
	// end as another replica sees it. Taken for a renewal, it would reset the counter twice.
	sameEndDivisor, maxSameEnd = 100, 3600 * OneSecond
	// For so long into a new cycle, a call with the former start comes from a replica that has yet
	// to learn of it. Later, the customer has more likely been put back on the former plan.
	staleFor = OneHour
)

// period returns the kind of the limit's period, or zero if it has a Per.
func (l *Limit) period() Calendar {
	if l.Per == 0 && l.Calendar == 0 {
		return billingPeriod
	}
	return l.Calendar
}

// length is the limit's Per, or the usual length of its period.
func (l *Limit) length() int64 {
	if l.Per == 0 {
		return periodLengths[l.period()]
	}
	return l.Per.Microseconds()
}

func (l *Limit) resetsAt() int64 { return periodBound(l.ResetsAt) }

func (l *Limit) startsAt() int64 { return periodBound(l.StartsAt) }

// periodBound returns t rounded up to a millisecond, or zero if it is not known.
func periodBound(t time.Time) int64 {
	switch seconds := t.Unix(); {
	case seconds <= 0:
		return 0
	case seconds >= MaxTime/OneSecond:
		return MaxTime
	default:
		return t.Add(time.Millisecond-1).UnixMilli() * Millisecond
	}
}

// AlgorithmOf returns the algorithm by which one of the rule's limits counts.
func (r *Rule) AlgorithmOf(l *Limit) Algorithm {
	if l.Per == 0 {
		return FixedWindow
	}
	return r.Algorithm
}

// HasPeriod reports whether some limit follows a calendar or a billing period.
func (r *Rule) HasPeriod() bool {
	for i := range r.Limits {
		if r.Limits[i].Per == 0 {
			return true
		}
	}
	return false
}

// inOtherZone reports whether c is open, and ends at another time than l's period.
func (s *State) inOtherZone(c *counter, l *Limit) bool {
	return l.Calendar != 0 && c.ends > s.at && c.ends != l.periodEnd(s.at)
}

// openPeriods begins the periods that are due by the counters' clock.
func (s *State) openPeriods(rule *Rule) {
	if l := &rule.Limits[rule.Longest()]; s.billing == nil && !l.Exempt && (l.Overage > 0 || l.startsAt() > 0) {
		s.billing, s.Changed = &billing{}, true
	}
	for i := range rule.Limits {
		switch l, c := &rule.Limits[i], &s.counters[i]; {
		case c.period == billingPeriod:
			s.followPlan(c, l)
		case c.period == 0 || c.ends > s.at:
		default:
			// A follower has gone on counting since its end, perhaps for longer than a period.
			if n := len(c.entries); n > 0 && c.entries[n-1].to < l.periodStart(s.at) {
				c.used, c.entries = 0, c.entries[:0]
			}
			c.ends, s.Changed = l.periodEnd(s.at), true
		}
	}
	if s.billing != nil {
		s.updateBilling(rule)
	}
	if s.grants != nil {
		s.updateGrants(rule)
	}
}

// followPlan lets the bounds that a call brings change a billing period.
func (s *State) followPlan(c *counter, l *Limit) {
	start, end := l.startsAt()*bit(s.billing != nil), l.resetsAt()
	if start > 0 && start < s.billing.Start { // the caller has yet to learn of the current period
		return
	}
	if start > 0 && start > s.billing.Start && end > 0 {
		if s.isNewCycle(c, start, end) {
			s.endCycle(c)
		}
		s.billing.Start, s.billing.opening, s.Changed = start, c.committed(), true
	}
	if c.ends <= s.at {
		s.renew(c, end)
	} else if s.at < end && end < c.ends {
		c.ends, s.Changed = end, true
		if g := s.grants; g != nil {
			g.endsAt = min(g.endsAt, end)
		}
	}
}

// upToDate returns the rule, unless that is of an earlier cycle. Its count and overage are then
// those of the former plan, and the key's own take their place.
func (s *State) upToDate(rule *Rule) *Rule {
	b, i := s.billing, rule.Longest()
	if b == nil || i >= len(s.counters) {
		return rule
	}
	c, start, opened := &s.counters[i], rule.Limits[i].startsAt(), b.Start
	if len(c.entries) > 0 {
		opened = max(opened, c.entries[0].from)
	}
	if start == 0 || b.Start-start < OneSecond || c.seenPlusOne == 0 || s.at-opened >= staleFor {
		return rule
	}
	current := *rule
	current.Limits = slices.Clone(rule.Limits)
	current.Limits[i].Count, current.Limits[i].Overage = c.seenPlusOne-1, b.allowance
	return &current
}

// isNewCycle tells a later start from the same one, known for the first time or rounded another way.
func (s *State) isNewCycle(c *counter, start, end int64) bool {
	sameEnd := max(end-c.ends, c.ends-end) < OneSecond
	if s.billing.Start > 0 {
		return !sameEnd || start-s.billing.Start >= OneSecond
	}
	return c.ends > 0 && !sameEnd && (len(c.entries) == 0 || c.entries[0].from < start)
}

// endCycle ends a billing period now. What meters have yet to report was spent in it, so their holds go too.
func (s *State) endCycle(c *counter) {
	if g := s.grants; g != nil && c.ends > s.at {
		g.periodEnd, g.endsAt, g.late = s.at, min(g.endsAt, s.at), 0
	}
	c.ends, c.used, c.entries, s.holds, s.billing.overage = 0, 0, c.entries[:0], s.holds[:0], 0
}

// renew offers the next end to a billing period that is over, or has no end yet.
func (s *State) renew(c *counter, next int64) {
	if next == 0 {
		return
	}
	next = min(next, s.at-s.at%Millisecond+MaxSpan.Microseconds())
	switch {
	case c.ends == 0:
		c.ends, s.Changed = next, true
	case next-c.ends > c.sameEnd(s.at, next):
		c.ends, c.used, c.entries, s.Changed = next, 0, c.entries[:0], true
	}
}

// sameEnd returns by how much next may be later than c's end, and still be that end.
func (c *counter) sameEnd(at, next int64) int64 {
	if len(c.entries) == 0 {
		return 0
	}
	if inUse := c.ends - c.entries[0].from; inUse > 0 {
		return min(inUse/sameEndDivisor, maxSameEnd)
	}
	return maxSameEnd * bit(next <= at) // it was over at its first charge, so its length is not known
}

// renewalAt is when to expect the renewal of a billing period.
func (c *counter) renewalAt(at int64) int64 {
	if c.ends > at {
		return c.ends
	}
	return at + renewalRetry
}

// periodEnd returns the end of the open window or period, or zero if there is none.
func (c *counter) periodEnd() int64 {
	switch n := len(c.entries); {
	case c.period != 0:
		return c.ends
	case c.algorithm == FixedWindow && n > 0:
		return c.end(&c.entries[n-1])
	default:
		return 0
	}
}

// movedOn reports whether c counts another period than one that is over, and ended at end.
func (c *counter) movedOn(at, end int64) bool {
	return c.period != 0 && end > 0 && end <= at && c.ends != end
}

// copyForPeriod is copyFor for a limit with a period.
func (s *State) copyForPeriod(c *counter, l *Limit, strict bool) counter {
	next := counter{per: l.length(), period: l.period()}
	start := s.at - next.per
	if l.Calendar != 0 {
		start, next.ends = l.periodStart(s.at), l.periodEnd(s.at)
	}
	// A billing period's start is not known, nor is the time of a fixed window's last charge.
	unknown := l.Calendar == 0 || c.algorithm == FixedWindow && c.period == 0
	for _, e := range c.entries {
		if e.from < start && (!strict || !unknown && e.to < start) {
			continue
		}
		if len(next.entries) == 0 {
			next.entries = []entry{{from: e.from}}
		}
		all := &next.entries[0]
		all.to, all.used, all.held = e.to, all.used+e.used, all.held+e.held
		next.used += e.used
	}
	next.add(s.at, c.nonRefundable()*bit(strict), false)
	return next
}
