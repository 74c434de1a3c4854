package shed

import (
	"math"
	"time"
)

const (
	// A call whose other rules take longer than this is waiting for something, and gives up its slot.
	prepareTime = 25 * time.Millisecond
	// The calls that are being prepared are averaged over this long.
	allowancePeriod = 100 * time.Millisecond
	// shortQueue is the least that an overrun level may hold.
	shortQueue = 16
	// briefWait is a wait that is too short to show an overrun, unless calls are quicker still.
	briefWait = 250 * time.Millisecond
	never     = time.Duration(math.MaxInt64)
)

type state uint8

const (
	idle      state = iota
	queued          // for a slot
	preparing       // has a slot, and is passing the method's other rules
	away            // waits for another rule, without a slot
	ready           // has passed the other rules, and waits to run
	running
	dropped
)

// A Ticket is one call's way through a [Shedder]. The caller sets the exported fields.
type Ticket struct {
	Priority int64
	Key      string
	// Wait is how long the call may queue.
	Wait time.Duration
	// Pace is that of the call's method.
	Pace *Pace

	state         state
	deadline      time.Duration
	since         time.Duration // when it came into its state
	began         time.Duration // when its handler did
	cohort        uint64
	share         *share
	before, after *Ticket
	// wake is called when the ticket stops being queued or ready.
	wake func()
}

// slots decides who runs, who waits and who is shed. It never blocks and reads no clock:
// times are given, from any fixed moment.
type slots struct {
	control
	maxQueue int

	queue            queue
	preparing, ready line
	running          int

	// allowance is how many calls are usually being prepared. So many more get a slot, or
	// the back end would idle during their round trips.
	allowance              int
	prepared, preparedFrom time.Duration
}

func newSlots(c Config) slots {
	s := slots{maxQueue: c.MaxQueue, queue: queue{shares: map[shareID]*share{}}}
	s.least, s.most, s.observes = max(c.Min, 1), Unlimited, c.Shadow
	if c.Max > 0 {
		s.most = c.Max
	}
	s.setLimit(Unlimited)
	return s
}

func (s *slots) taken() int { return s.running + s.ready.len + s.preparing.len }

// enter leaves t preparing, queued or dropped.
func (s *slots) enter(now time.Duration, t *Ticket) {
	s.liftIfQuiet(now)
	s.dispatch(now)
	if t.since = now; s.taken() < s.limit || t.Wait > 0 && s.taken() < s.room() {
		t.state = preparing
		s.preparing.push(t)
		return
	}
	s.pressed(now)
	if t.patience() <= now || s.limit == 0 {
		t.state = dropped
		return
	}
	t.state = queued
	l := s.queue.push(t)
	// A queue that never drains only adds delay. Two go for each that comes, until it is short.
	for range 2 {
		if l.overrun && l.len > max(shortQueue, 2*s.limit) {
			s.drop(l.victim())
		}
	}
	if s.queue.len > s.maxQueue {
		s.drop(s.queue.levels[len(s.queue.levels)-1].victim())
	}
}

func (s *slots) room() int { return s.limit + min(s.allowance, 8*s.limit) }

// wouldShed is enter for a shadow rule. The calls that would queue are running instead.
func (s *slots) wouldShed(now time.Duration, t *Ticket) bool {
	s.liftIfQuiet(now)
	t.state = away
	queueing := float64(s.limit) * t.Wait.Seconds() / max(t.Pace.recent.mean.Seconds(), t.Wait.Seconds()/float64(s.maxQueue), 1e-9)
	if float64(s.running) < float64(s.limit)+queueing {
		return false
	}
	s.pressed(now)
	return true
}

// patience returns when a waiting ticket must give up. It keeps a third of its time in any case:
// if the pace were too low, every call would start too late, and none would correct it.
func (t *Ticket) patience() time.Duration {
	return min(t.since+t.Wait, t.deadline-max(t.Pace.need(t.Key), (t.deadline-t.since)/3))
}

func (t *Ticket) tooLate(now time.Duration) bool { return t.deadline-t.Pace.need(t.Key) < now }

// start leaves t running, ready or dropped.
func (s *slots) start(now time.Duration, t *Ticket) {
	// A call that has waited for another rule may have no time left, even if a slot is free.
	waited := now-t.since >= prepareTime
	if t.state == preparing {
		s.endPreparing(now, t)
	}
	switch t.since = now; {
	case waited && !s.observes && t.tooLate(now):
		s.drop(t)
		s.dispatch(now)
	case s.running < s.limit && s.ready.len == 0, s.observes:
		s.run(now, t)
	case t.patience() <= now:
		s.pressed(now)
		s.drop(t)
	default:
		s.pressed(now)
		t.state = ready
		s.ready.push(t)
	}
}

func (s *slots) run(now time.Duration, t *Ticket) {
	s.running++
	t.state, t.since, t.began, t.cohort = running, now, now, s.started(now, s.running, t.Pace)
}

func (s *slots) endPreparing(now time.Duration, t *Ticket) {
	s.preparing.remove(t)
	t.state = away
	s.prepared += min(now-t.since, prepareTime)
	if period := now - s.preparedFrom; period >= allowancePeriod {
		s.allowance, s.prepared, s.preparedFrom = int((s.prepared+period/2)/period), 0, now
	}
}

// expire sheds a waiting ticket whose patience has run out.
func (s *slots) expire(now time.Duration, t *Ticket) {
	// One caller's short deadline does not show that the queue is too long.
	if t.state == queued && now-t.since >= min(t.Wait, 2*t.Pace.recent.mean, briefWait) {
		s.queue.levelOf(t).overrun = true
	}
	s.drop(t)
}

func (s *slots) drop(t *Ticket) {
	switch t.state {
	case queued:
		s.queue.remove(t)
	case ready:
		s.ready.remove(t)
	default:
	}
	s.queue.release(t)
	t.state = dropped
	t.notify()
}

func (t *Ticket) notify() {
	if wake := t.wake; wake != nil {
		t.wake = nil
		wake()
	}
}

// leave ends a ticket in any state, and may be repeated.
func (s *slots) leave(now time.Duration, t *Ticket, outcome Outcome) {
	switch t.state {
	case preparing:
		s.endPreparing(now, t)
	case running:
		s.running--
		s.ended(now, s.running, t, s.weigh(now, t, outcome))
	default:
	}
	s.drop(t)
	s.dispatch(now)
}

// weigh learns from a call's time, and returns what the call says about the load.
func (s *slots) weigh(now time.Duration, t *Ticket, outcome Outcome) Outcome {
	switch took := now - t.began; {
	case outcome == Done, outcome == Failed && took.Seconds() >= harmlessTime:
		t.Pace.add(t.Key, took)
		// Under a limit every success counts, or the measurements would leave out the slow ones.
		if s.health.succeeded(now, t) || s.phase != open {
			return Done
		}
		return Unknown
	case outcome != Late, took < min(t.Pace.normal.mean, t.Pace.recent.mean): // such a deadline is too short for a healthy back end too
		return Unknown
	case s.health.alone(now, t.Key):
		s.health.excusedUntil = now + took
		return Unknown
	case s.phase == open && !s.health.ailing(now):
		return Unknown
	case t.Pace.recent.mean > 0: // it would have taken at least this long
		t.Pace.add(t.Key, max(took, t.Pace.recent.mean))
	}
	return Late
}

// dispatch hands out the free slots.
func (s *slots) dispatch(now time.Duration) {
	for t := s.preparing.first; t != nil && now-t.since >= prepareTime; t = s.preparing.first {
		s.endPreparing(now, t)
		s.queue.release(t)
	}
	for s.ready.len > 0 && s.running < s.limit {
		t := s.ready.first
		s.ready.remove(t)
		s.run(now, t)
		t.notify()
	}
	for s.queue.len > 0 && s.taken() < s.room() {
		t := s.queue.pop()
		t.state = away
		if t.tooLate(now) {
			s.drop(t)
			continue
		}
		t.state, t.since = preparing, now
		s.preparing.push(t)
		t.notify()
	}
	if s.queue.len > 0 {
		s.pressed(now)
	}
}
