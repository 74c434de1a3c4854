package shed

import (
	"cmp"
	"time"
)

const (
	// A window lasts at least this long, and has this many calls. After a second, fewer will do.
	shortestWindow           = 20 * time.Millisecond
	windowCalls, sparseCalls = 16, 6
	// Calls faster than this, or fewer at once than this, are never taken for overload.
	harmlessTime    = 0.01
	harmlessRunning = 4
)

// An onset watches a back end that has no limit for the start of overload.
//
// Slow calls are no sign of it: a healthy back end may be slow, or become slower. The sign is
// that calls become slower again and again as they pile up, or that many begin to miss their deadlines.
type onset struct {
	from           time.Duration
	window         tally
	started, ended int
	rate           float64 // calls that end per second, over the latest windows

	// queue climbs when even the fastest call is slower than the average one was, as behind a queue.
	// crowd climbs when more calls run, and take longer, but no more of them end. It is less
	// sure, but sees a back end that shares its time among calls, or that some calls bypass.
	queue, crowd ladder

	usualLate   float64 // the share of late calls that has proved to have nothing to do with load
	lateWindows int
}

// A reading describes one window.
type reading struct {
	tally
	at      time.Duration
	running int
	rate    float64 // calls that ended, per second
	inflow  float64 // calls that started, for each that ended
}

// A ladder counts how often in a row things have become worse.
type ladder struct {
	steps      int
	foot, rung reading
}

func (l *ladder) restart(r reading) { *l = ladder{foot: r, rung: r} }

// climb takes a step if r is worse than the last one, and starts afresh if it is better or long after.
func (l *ladder) climb(r reading, worse, better bool) {
	switch {
	case l.rung.calls == 0, better, r.at-l.rung.at > 10*time.Second+seconds(50*l.rung.mean()):
		l.restart(r)
	case worse:
		l.steps, l.rung = l.steps+1, r
	}
}

// read ends the window, if it is full.
func (o *onset) read(now time.Duration, running int) (r reading, full bool) {
	length := now - o.from
	if length < shortestWindow || o.window.calls < sparseCalls || o.window.calls < windowCalls && length < time.Second {
		return r, false
	}
	r = reading{o.window, now, running, float64(o.ended) / length.Seconds(), float64(o.started) / float64(o.ended)}
	o.rate = (3*cmp.Or(o.rate, r.rate) + r.rate) / 4
	o.from, o.window, o.started, o.ended = now, tally{}, 0, 0
	return r, true
}

// overloaded reports whether r completes a sign of overload, and how long calls took before it.
func (o *onset) overloaded(r reading) (before tally, _ bool) {
	draining := r.inflow < 0.8
	q := o.queue.rung
	// A back end that is given 18% more than it can do gets slower by 0.15 s in each second.
	steep := r.mean()-q.mean() > 0.15*(r.at-q.at).Seconds()
	o.queue.climb(r, r.fastest > 1.25*q.mean() && !draining, r.mean() < q.mean()/1.5)
	c := &o.crowd.rung
	o.crowd.climb(r, r.mean() > 1.4*c.mean() && float64(r.running) > 1.4*float64(c.running),
		float64(r.running) < float64(c.running)/1.4 || r.rate > 2*o.crowd.foot.rate)

	if o.lateWindows++; r.lateShare() < o.usualLate+0.25 {
		o.lateWindows = 0
		o.usualLate += (r.lateShare() - o.usualLate) / 256
	}
	switch {
	case r.mean() < harmlessTime || r.running < harmlessRunning:
		return tally{}, false
	case r.fastest >= harmlessTime && (o.queue.steps >= 3 && steep || o.queue.steps >= 5):
		return o.queue.foot.tally, true
	case o.crowd.steps >= 5, o.lateWindows >= 3:
		return o.crowd.foot.tally, true
	}
	return tally{}, false
}
