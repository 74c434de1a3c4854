package shed

import "time"

const (
	// missedCalls is how many quick calls must have failed to come before that is more than chance.
	missedCalls = 12
	// aloneTime is how long one key's quick call speaks against another key's slow ones.
	aloneTime = 2 * time.Second
	// A pile shows overload only if it has this many calls, and is this old.
	smallestPile, youngestPile = 32, 200 * time.Millisecond
)

// A health follows the quick calls: those that succeed in their method's normal time.
//
// A caller chooses its job and its deadline, so it can make its own calls late or slow. It cannot
// do that to the others' without overloading the back end. While quick calls keep coming, all is well.
type health struct {
	slowShare float64 // of the latest successes
	quickAt   time.Duration
	gap       time.Duration // the usual time between two quick calls
	quickKey  string
	// suspect is the key of the latest slow or late call. Until aloneUntil, only that key's calls
	// are taken to be so, since another key's call has been quick.
	suspect               string
	suspectAt, aloneUntil time.Duration
	// Until excusedUntil, long-running calls are taken to be those of a key that alone is late.
	excusedUntil time.Duration
	pile         pile
}

// A pile is the calls that have started since the latest quick one ended.
type pile struct {
	calls int
	began time.Duration
	due   time.Duration // when the first of them should have ended
	rate  float64       // of the calls that ended before, per second
	// slow counts the successes in that time.
	slow int
}

// succeeded reports whether the call's time says anything about the load. It does not if only
// the calls of its key are slow.
func (h *health) succeeded(now time.Duration, t *Ticket) (counts bool) {
	took, p := now-t.began, t.Pace
	switch {
	case took.Seconds() < harmlessTime:
		// Beside longer calls, such a call may not have needed the back end, as with a cache.
		if h.pile = (pile{}); p.successes == 0 || now-p.succeededAt > quietTime {
			h.quick(now, t)
		}
		return true
	case p.successes == 0, took <= p.slow() && took <= (t.deadline-t.began)/3*2: // near its deadline, a call cannot get much slower
		h.quick(now, t)
	case h.alone(now, t.Key) && took > 4*p.slow(): // another kind of job, and not the tail of the normal ones
		return false
	default:
		h.pile.slow++
		h.slowShare += (1 - h.slowShare) / 16
	}
	p.succeeded(now, took)
	return true
}

func (h *health) quick(now time.Duration, t *Ticket) {
	gap := min(now-h.quickAt, time.Second)
	if h.gap > 0 {
		gap = h.gap + (gap-h.gap)/16
	}
	if t.Key != h.suspect && now-t.began <= t.deadline-now {
		h.aloneUntil = now + aloneTime
	}
	h.quickAt, h.quickKey, h.gap, h.pile = now, t.Key, max(gap, 1), pile{}
	h.slowShare -= h.slowShare / 16
}

// alone notes a slow or late call, and reports whether only the calls of its key are so.
func (h *health) alone(now time.Duration, key string) bool {
	if key != h.suspect && (key == h.quickKey || h.suspectAt > h.quickAt) {
		h.aloneUntil = 0
	}
	h.suspect, h.suspectAt = key, now
	return now < h.aloneUntil
}

// ailing reports whether the calls that succeed have become slower, or none does.
func (h *health) ailing(now time.Duration) bool {
	return h.slowShare > 1.0/3 || now-h.quickAt > missedCalls*h.gap
}

// swamped notes the start of a call, given how many have lately ended each second. It reports
// whether calls pour in far faster than they end or used to end, and are overdue. That shows
// long before most of them end. A mere surge has quick calls, and a mere slowdown has no more calls.
func (h *health) swamped(now time.Duration, p *Pace, rate float64) bool {
	if !p.warm() || rate == 0 {
		return false
	}
	l := &h.pile
	if l.calls++; l.calls == 1 {
		l.began, l.due, l.rate = now, now+max(p.slow(), youngestPile), rate
	}
	age := now - l.began
	return now >= l.due && age >= time.Duration(missedCalls-l.slow)*h.gap &&
		l.calls >= smallestPile+2*max(l.slow, int(l.rate*age.Seconds()))
}
