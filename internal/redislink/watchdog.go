package redislink

import (
	"cmp"
	"runtime"
	"slices"
	"time"
)

// What the link's own traffic adds to the time that Redis may take.
const (
	timePerWeight = 100 * time.Microsecond
	// A node may be quiet while the bytes in flight pass at 40 Mbit/s. A large
	// value itself may travel as slowly as 2 Mbit/s.
	quietPerByte, allowancePerByte = 200 * time.Nanosecond, 4 * time.Microsecond
	// Redis looks at the timeout of a WAIT only this often.
	redisTick = 100 * time.Millisecond
	// A new connection takes up to this many round trips.
	handshakeTrips = 6
)

// A watchdog is a goroutine that looks at a lane several times in a store timeout,
// for as long as the lane has work. It keeps a clock of its own, which all but
// stands still while this process is paused or short of CPU: a reply that nobody
// could read is no evidence against Redis. The lane's mutex guards the fields.
type watchdog struct {
	watching bool
	wakeup   chan struct{}

	clock time.Duration
	quiet time.Duration // for how long the node has left every question unanswered
	heard bool          // since the last check
	// When the youngest flight that has been answered began.
	youngestAnswered time.Duration
	served           bool // a call has been answered, so start-up is over
	breaker
}

func (l *Link) tick() time.Duration {
	return min(max(l.opts.Timeout/8, time.Millisecond), 50*time.Millisecond)
}

// The caller of startWatching and of answered holds l.mu.

func (l *lane) startWatching() {
	if l.watching {
		return
	}
	if l.wakeup == nil {
		l.wakeup = make(chan struct{}, 1)
	}
	l.watching = l.link.goroutines.Go(l.watch)
}

// answered notes that Redis has replied to a flight.
func (l *lane) answered(f *flight, now time.Duration, succeeded bool) {
	l.heard, l.quiet, l.served = true, 0, l.served || len(f.commands) > 0
	l.youngestAnswered = max(l.youngestAnswered, f.started)
	if succeeded {
		l.failures = 0
	}
	if at := f.writtenAt(); succeeded && at > 0 && f.class == small && f.state == active {
		l.window.sample(max(now-at, 1), f.alone && f.weight <= 4)
	}
}

func (l *lane) watch() {
	tick := l.link.tick()
	timer := time.NewTimer(tick)
	defer timer.Stop()
	for last := sinceEpoch(); ; timer.Reset(tick) {
		select {
		case <-timer.C:
		case <-l.wakeup:
		case <-l.link.life.Done():
			return
		}
		runtime.Gosched() // a timer jumps the run queue, in which the goroutines that read replies wait
		now := sinceEpoch()
		passed := now - last
		if late := passed - tick; late > 0 {
			passed = max(tick-2*late, tick/8)
		}
		last = now
		if !l.check(now, passed) {
			return
		}
	}
}

// check reports whether there is more to watch.
func (l *lane) check(now, passed time.Duration) bool {
	l.mu.Lock()
	l.clock += passed
	if l.quiet += passed; l.heard {
		l.heard, l.quiet = false, 0
	}
	report := l.updateBreaker()
	stalled := l.connectionOverdue()
	shed := func(j *job) error {
		switch waited := now - j.queued; {
		case stalled && waited >= l.link.opts.Timeout:
			return errNoConnection
		case now >= j.expires && waited >= l.link.tick():
			return errQueueTime
		default:
			return nil
		}
	}
	for _, f := range slices.Clone(l.flights) {
		l.checkFlight(f, shed)
	}
	l.dequeue(func(j *job) bool {
		if err := shed(j); err != nil {
			j.finish(notSent(err))
		}
		return j.decided.Load()
	})
	l.wakeSender(now)
	more := len(l.flights) > 0 || l.waiting() > 0 || l.wantsProbe()
	if !more {
		l.watching, l.quiet = false, 0
		l.stopPing()
	}
	l.mu.Unlock()
	if report != nil {
		report()
	}
	return more
}

// connectionOverdue reports whether Redis is up, and the client has been without a
// connection for longer than it usually takes to make one. During start-up that is not known.
func (l *lane) connectionOverdue() bool {
	usual := max(handshakeTrips*l.window.base, time.Duration(l.link.handshake.Load()))
	return l.served && l.link.warming.Load() == 0 && l.pingAnswered() && l.quiet >= l.link.opts.Timeout+usual
}

// allowance is how long a flight may take once it is written.
func (l *Link) allowance(f *flight) time.Duration {
	d := l.opts.Timeout + time.Duration(f.weight)*timePerWeight + time.Duration(f.bytes)*allowancePerByte
	if f.class != small && l.opts.Replicas > 0 {
		d += l.replicaWait() + redisTick
	}
	return d
}

// checkFlight deals with trouble that is one flight's own. shed says why a job is to wait no longer.
func (l *lane) checkFlight(f *flight, shed func(*job) error) {
	timeout, allowance := l.link.opts.Timeout, l.link.allowance(f)
	if f.writtenAt() > 0 {
		f.sent = cmp.Or(f.sent, l.clock)
	}
	overdue := f.sent > 0 && l.clock-f.sent >= allowance
	switch {
	case f.state != active:
		if f.state != finished && (overdue || l.clock-f.started > queueTimeouts*timeout) {
			l.retire(f)
		}
	case f.sent == 0 && l.shouldRequeue(f, shed) && f.withdraw():
		l.requeue(f)
		l.connections = 0
		for _, other := range l.flights {
			if other.writtenAt() > 0 {
				l.connections++
			}
		}
	case overdue && l.youngestAnswered >= f.sent+timeout/2: // overtaken, so its connection is at fault
		l.replace(f)
	case overdue || f.sent == 0:
		for _, j := range f.jobs {
			if err := shed(j); err != nil {
				j.finish(err)
			}
		}
	}
}

// shouldRequeue reports whether a flight's jobs are better off in the queue,
// where a connection that is ready may serve them. They try that once: the delay
// may be one that every command meets.
func (l *lane) shouldRequeue(f *flight, shed func(*job) error) bool {
	if f.class == large { // its bytes would be sent twice
		return false
	}
	return l.clock-f.started > l.link.opts.Timeout/8 && !slices.ContainsFunc(f.jobs, func(j *job) bool { return j.requeued }) ||
		slices.ContainsFunc(f.jobs, func(j *job) bool { return shed(j) != nil })
}

// replace gives a flight's commands to a new sender, and so to another connection.
func (l *lane) replace(f *flight) {
	l.retire(f)
	if f.class == large || f.attempt+1 >= maxRefusedCopies {
		f.abandon(errReplyLate)
		return
	}
	next := f.repeat(f.commands)
	for _, c := range next.commands {
		c.inDoubt, next.inDoubt = true, true
	}
	f.state, f.jobs = superseded, nil
	l.launch(next, sinceEpoch())
	l.link.goroutines.Go(func() { newSender(l).run(next) })
}

// maxSilence is how long the node may be quiet, given what it has been sent.
func (l *lane) maxSilence() time.Duration {
	timeout := l.link.opts.Timeout
	d := timeout + min(2*l.window.latency, timeout)
	for _, f := range l.flights {
		if f.writtenAt() > 0 {
			d += time.Duration(f.weight)*timePerWeight + time.Duration(f.bytes)*quietPerByte
		}
	}
	return d
}
