package shed

import (
	"math"
	"time"
)

const (
	// precision is the relative error of a cohort's mean time that is aimed for.
	precision = 0.08
	// A cohort takes in calls for at most this long, unless they are very slow.
	longestIntake = 1500 * time.Millisecond
	fewestCalls   = 8
)

// A cohort is the calls that started in one stretch of time, under one limit. It is judged when
// they have ended. The calls that merely ended in that time would be the fast ones, and those
// of the limit before.
type cohort struct {
	id             uint64
	began, closed  time.Duration
	members, alive int
	full           bool
	aliveSince     time.Duration // the sum of the start times of those alive, from began
	tally
	// pressed says that the limit has held a call back.
	pressed bool
}

// A shape is what recent cohorts have shown of how the calls' times vary.
type shape struct {
	spread float64 // see tally.spread
	long   float64 // the time of the calls that make up most of the work
}

func (s *shape) learn(t *tally) {
	s.spread += (t.spread() - s.spread) / 3
	s.long += (t.squares/t.sum - s.long) / 3
}

// join adds a call, and closes the cohort once it has enough of them.
func (c *cohort) join(now time.Duration, least int, s shape) {
	if c.members == 0 {
		c.began = now
	}
	c.members, c.alive, c.aliveSince = c.members+1, c.alive+1, c.aliveSince+now-c.began
	age, long := now-c.began, s.long
	if c.calls >= max(fewestCalls, c.alive) { // the earlier calls may have stood in a long queue
		long = min(long, c.squares/c.sum)
	}
	enough := float64(c.members) >= max(c.variety(s)/(precision*precision), float64(least)) || age >= max(longestIntake, seconds(4*long))
	if enough && c.members >= fewestCalls && age >= shortestWindow {
		c.full, c.closed = true, now
	}
}

func (c *cohort) leave(started, took time.Duration, outcome Outcome) {
	c.alive, c.aliveSince = c.alive-1, c.aliveSince-(started-c.began)
	c.add(took, outcome)
}

// complete reports whether the cohort can be judged. A few stragglers count with their time so
// far, unless they are excused.
func (c *cohort) complete(now time.Duration, s shape, excused bool) bool {
	if !c.full || c.alive > 0 && (c.alive > c.members/10 || now-c.closed < seconds(s.long)) {
		return false
	}
	for i := 0; i < c.alive && !excused; i++ {
		c.add(now-c.began-c.aliveSince/time.Duration(c.alive), Done)
	}
	return true
}

// noise is the relative error of the cohort's mean time.
func (c *cohort) noise(s shape) float64 { return math.Sqrt(c.variety(s) / float64(c.calls)) }

// variety is the spread to reckon with. Earlier cohorts understate it if their calls all waited in one queue.
func (c *cohort) variety(s shape) float64 {
	if c.calls < 2 {
		return s.spread
	}
	return max(s.spread, c.spread())
}
