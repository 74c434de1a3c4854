package count

import (
	"cmp"
	"slices"
)

// During a deploy two versions of a rule take turns at one key. Converting one
// counter back and forth would let the shorter period wipe the longer one's, and
// would restart a window or a refill at every turn. So a changed limit gets a
// counter of its own, which begins as a copy. The former one becomes a follower:
// it takes the same charges and refunds, for as long as its version may return.

// maxSpares bounds the counters that a key keeps for other versions of its rule.
const maxSpares = 2 * MaxLimits

// refill is the rate of the limit's bucket, which is never zero.
func (l *Limit) refill() int64 { return max(l.Count, 1) }

// changesRate reports whether l gives the bucket c another rate.
func (l *Limit) changesRate(c *counter) bool {
	return c.algorithm.isBucket() && !l.Exempt && c.rate != l.refill()
}

// slows reports whether l would lower the rate of the bucket c. Then l needs a bucket of
// its own: in a shared one, the faster version would refill slowly and the slower inherit its debt.
func (l *Limit) slows(c *counter) bool { return l.changesRate(c) && l.Count > 0 && l.Count < c.rate }

// isLike reports whether c counts in the way that the rule's limit l does.
func (c *counter) isLike(rule *Rule, l *Limit) bool {
	return c.algorithm == rule.AlgorithmOf(l) && c.per == l.length() && c.period == l.period()
}

// matches reports whether the first counters can serve the rule as they are.
func (s *State) matches(rule *Rule, setRate bool) bool {
	hasSpares := len(s.counters) > len(rule.Limits)
	for i := range s.counters {
		c := &s.counters[i]
		if i >= len(rule.Limits) {
			if c.used == 0 && c.followsUntil == 0 {
				return false
			}
			continue
		}
		l := &rule.Limits[i]
		if !c.isLike(rule, l) || c.followsUntil > 0 || s.inOtherZone(c, l) ||
			setRate && l.changesRate(c) && (hasSpares || l.slows(c)) {
			return false
		}
	}
	return len(s.counters) >= len(rule.Limits)
}

// reshape puts a counter for each limit first, and keeps the others behind them.
func (s *State) reshape(rule *Rule, setRate bool) {
	s.Changed = true
	var former []counter
	if len(s.counters) > 0 {
		former, s.counters = s.counters, nil
	}
	var indexes [MaxLimits]int
	own, unclaimed := indexes[:len(rule.Limits)], len(former)
	for i := range own {
		if own[i] = s.ownCounter(former, rule, &rule.Limits[i], setRate); own[i] >= 0 {
			unclaimed--
		}
	}

	replaced := false // a limit has taken the place of another
	for i := range own {
		l := &rule.Limits[i]
		c := s.addCounter(rule.AlgorithmOf(l), l.length())
		if c.period = l.period(); own[i] >= 0 {
			*c = former[own[i]]
		} else if unclaimed > 0 { // or else the limit was added, and starts empty
			*c, replaced = s.inherit(former, c.algorithm, l), true
		}
	}
	// Only now, since the others inherit from the followers as they were.
	for i := range own {
		if c := &s.counters[i]; c.followsUntil > 0 {
			c.stopFollowing(s.at, &rule.Limits[i])
			replaced = true
		}
	}
	for i, c := range former {
		if !slices.Contains(own, i) {
			s.keepSpare(c, replaced, len(own))
		}
	}
}

// ownCounter returns the index of the counter that l can go on with, or -1. Of
// several buckets it takes the slowest that keeps up with l, or else the fastest.
// Of a calendar's counters it takes the open one, or else the first that has ended.
func (s *State) ownCounter(counters []counter, rule *Rule, l *Limit, setRate bool) int {
	best, rate := -1, l.refill()
	// Callers pass these counts when they do not know the real one, so take the latest bucket.
	anyRate := l.Count == 0 || l.Count == MaxUnits
	for i := range counters {
		c := &counters[i]
		if !c.isLike(rule, l) || s.inOtherZone(c, l) {
			continue
		}
		if best < 0 || c.ends > s.at {
			best = i
		} else if b := counters[best].rate; !anyRate && (b < rate && c.rate > b || c.rate >= rate && c.rate < b) {
			best = i
		}
	}
	if best >= 0 && setRate && l.slows(&counters[best]) {
		return -1
	}
	return best
}

// keepSpare appends a counter that none of the rule's limits has claimed.
func (s *State) keepSpare(c counter, replaced bool, limits int) {
	if replaced && c.followsUntil == 0 {
		c.followsUntil = max(c.resetAt(s.at), s.at+c.per)
	}
	duplicate := slices.ContainsFunc(s.counters, func(o counter) bool {
		return o.algorithm == c.algorithm && o.per == c.per && o.rate == c.rate && o.period == c.period && o.ends == c.ends
	})
	if (c.used > 0 || c.followsUntil > 0) && !duplicate && len(s.counters) < limits+maxSpares {
		s.counters = append(s.counters, c)
	}
}

// stopFollowing hands a follower back to its limit. A bucket keeps no more debt
// than l could have run up, whatever a more generous version has admitted.
func (c *counter) stopFollowing(at int64, l *Limit) {
	if c.algorithm.isBucket() {
		most := cmp.Or(l.capacity(), c.rate) // an exempt or blocked call does not know the capacity
		if c.nonRefundable() > 0 {           // it may have been overdrawn before it began to follow
			owed, _ := mulDiv(max(c.followsUntil-at, 0), c.rate, c.credit, c.per)
			most = max(most, owed)
		}
		c.capDebt(most)
	}
	c.followsUntil = 0
}

// ratio says how unlike two lengths are.
func ratio(a, b int64) float64 { return float64(max(a, b)) / float64(min(a, b)) }

// inherit returns a new counter for l: the fullest copy of a former one, of the
// same period if there is any.
func (s *State) inherit(former []counter, algorithm Algorithm, l *Limit) counter {
	per, nearest := l.length(), former[0].per
	for i := range former {
		if ratio(per, former[i].per) < ratio(per, nearest) {
			nearest = former[i].per
		}
	}
	fullest := counter{used: -1}
	for i := range former {
		c := &former[i]
		if nearest == per && c.per != per {
			continue
		}
		// A day's counter says little about the last minute, if a minute's is at hand.
		var next counter
		if strict := c.per <= max(per, nearest); l.Per == 0 {
			next = s.copyForPeriod(c, l, strict)
		} else {
			next = c.copyFor(s.at, algorithm, l, strict)
		}
		if next.used > fullest.used {
			fullest = next
		}
	}
	return fullest
}

// copyFor returns a counter for l with those of c's units that l could still be
// counting. Units that may or may not be so recent count only if strict is set.
func (c *counter) copyFor(at int64, algorithm Algorithm, l *Limit, strict bool) counter {
	next := counter{algorithm: algorithm, per: l.Per.Microseconds()}
	memory, most := next.per, cmp.Or(l.capacity(), MaxUsed) // an exempt or blocked call does not know the capacity
	if algorithm.isBucket() {
		next.rate = l.refill()
		memory = next.repaidIn(most)
	}
	for _, e := range c.entries {
		if e.used == 0 { // a window that a hold has opened
			continue
		}
		if e.from+memory <= at {
			if !strict || e.to+memory <= at {
				continue
			}
			if algorithm == FixedWindow {
				e.from = e.to
			}
		}
		next.entries, next.used = append(next.entries, e), next.used+e.used
	}

	nonRefundable := c.nonRefundable() * bit(strict) // when they were taken is not known
	if !algorithm.isBucket() {
		next.mergeWindows()
		next.add(at, nonRefundable, false)
		return next
	}
	// An overdraft by final costs is worth as many periods as before. The size of
	// c is not stored, so take it to be l's burst or, without one, c's count.
	size := most
	if most == next.rate {
		size = max(c.rate, most)
	}
	if overdraft := nonRefundable - size; overdraft > 0 && c.followsUntil == 0 {
		scaled, _ := mulDiv(overdraft, next.rate, 0, c.rate)
		most += scaled
	}
	if next.used += nonRefundable; next.used > 0 && c.algorithm.isBucket() && c.per == next.per {
		next.credit = c.credit
	}
	next.capDebt(most)
	return next
}

// used is the usage to report for a limit. It includes the debt of a faster bucket
// from another version of the rule, although calls do not wait for that.
func (s *State) used(rule *Rule, limit int) int64 {
	own := &s.counters[limit]
	used := own.used
	for i := len(rule.Limits); i < len(s.counters) && rule.Limits[limit].Count > 0; i++ {
		if c := &s.counters[i]; c.algorithm == own.algorithm && c.per == own.per && c.rate > own.rate {
			used = max(used, c.used)
		}
	}
	return used
}
