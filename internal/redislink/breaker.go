package redislink

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/redislink/deployment"
	"github.com/protoguard/protoguard/internal/redislink/failure"
)

const (
	probeInterval = 100 * time.Millisecond
	// Each probe of a silent server pins one of the user's connections.
	maxProbesInFlight = 3
	// It takes several failed probes to open the breaker: a refusal may come from a
	// former master, and one connection may break while the node is well.
	refusalsToOpen, breaksToOpen = 2, 4
	// The first connection gets more time, since it may need DNS, Sentinels and TLS.
	firstDialTimeouts = 4
)

// A breaker says whether the node is down. A late or failed call never opens it,
// since the delay may be ours: it only starts a probe, which is timed from its own
// sending. While probes wait for a connection, a ping decides in their place.
type breaker struct {
	unconfirmed error // a call's failure that no probe has confirmed or cleared yet
	probes      []*probe
	nextProbe   time.Duration
	failures    int // of probes, since anything succeeded
	ping        *ping
}

// suspect has a probe find out whether a failure is the node's.
func (l *lane) suspect(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.unconfirmed == nil {
		l.unconfirmed = cause
		l.checkNow()
	}
}

// The caller of each of the following methods holds l.mu.

// checkNow wakes the watchdog before its next tick.
func (l *lane) checkNow() {
	l.startWatching()
	select {
	case l.wakeup <- struct{}{}:
	default:
	}
}

// probeAfter is how long the node may be quiet before a probe is sent.
func (l *lane) probeAfter() time.Duration {
	timeout := l.link.opts.Timeout
	return min(timeout/4+2*l.window.base, timeout/2)
}

func (l *lane) wantsProbe() bool { return l.unconfirmed != nil || l.down.Load() != nil }

// updateBreaker reads and sends probes, and opens or closes the breaker. It
// returns what is to be logged, if anything, for after the mutex is released.
func (l *lane) updateBreaker() (report func()) {
	for _, p := range l.probes {
		if p.writtenAt() > 0 {
			p.sent = cmp.Or(p.sent, l.clock)
		}
	}
	if i := slices.IndexFunc(l.probes, func(p *probe) bool { return p.state == finished }); i >= 0 {
		p := l.probes[i]
		l.probes = slices.Delete(l.probes, i, i+1)
		wasDown, took := l.down.Load() != nil, l.clock-p.started
		report = l.applyProbe(p)
		// No call is sent in an outage, so only probes can show that it goes on.
		if report == nil && wasDown && p.err != nil && !errors.Is(p.err, deployment.ErrTryAgain) {
			report = func() { l.link.reporter.roundTrip(took, p.err) }
		}
	}
	if (l.wantsProbe() || l.quiet >= l.probeAfter()) && l.clock >= l.nextProbe && len(l.probes) < maxProbesInFlight {
		l.nextProbe = l.clock + l.link.opts.Timeout + probeInterval
		l.sendProbe()
	}
	if l.down.Load() != nil || l.quiet < l.probeAfter() {
		l.stopPing()
	} else if cause := l.silence(); cause != nil && report == nil {
		return l.openBreaker(cause)
	}
	return report
}

// applyProbe updates the breaker with a probe's result. While it is open, only a
// prompt success closes it.
func (l *lane) applyProbe(p *probe) (report func()) {
	link, down := l.link, l.down.Load() != nil
	l.nextProbe = l.clock
	switch {
	case errors.Is(p.err, deployment.ErrTryAgain):
		l.quiet = 0
	case p.err == nil && (!down || !link.ready.Load() || l.clock-p.sent < link.opts.Timeout || p.sent == 0):
		return l.closeBreaker()
	case p.err == nil || isInconclusive(p.err):
		l.nextProbe += link.tick()
	case errors.Is(p.err, ErrUnsupported) && l.failures > 0:
		l.nextProbe += monitorInterval
		return l.openBreaker(p.err)
	default:
		if l.failures++; down || l.failures >= breaksToOpen || l.failures >= refusalsToOpen && failure.IsReply(p.err) {
			l.nextProbe += probeInterval
			return l.openBreaker(p.err)
		}
		l.unconfirmed = cmp.Or(l.unconfirmed, p.err)
	}
	return nil
}

// silence returns an error if the node has been quiet for too long, and has also
// left a probe or a ping unanswered that was sent during that silence.
func (l *lane) silence() error {
	timeout, known := l.link.opts.Timeout, l.window.base > 0
	grace := timeout
	if known {
		grace = min(timeout/2+2*l.window.base, timeout)
	}
	var asked time.Duration
	cause := errTimeout
	if i := slices.IndexFunc(l.probes, func(p *probe) bool { return p.sent > 0 && p.sent >= l.clock-l.quiet }); i >= 0 {
		asked = l.probes[i].sent
		l.stopPing()
	} else if l.ping == nil {
		if l.quiet >= l.probeAfter()+l.link.tick() { // the probe has had its chance
			l.startPing()
		}
		return nil
	} else {
		asked, cause = l.ping.heard, cmp.Or(l.ping.err, cause)
		if !known && !l.ping.connected && l.ping.err == nil {
			grace *= firstDialTimeouts
		}
	}
	if l.quiet < l.maxSilence() || l.clock-asked < grace {
		return nil
	}
	return cause
}

// openBreaker fails the lane's calls, now and until a probe succeeds.
func (l *lane) openBreaker(cause error) (report func()) {
	link, before := l.link, l.down.Load()
	if errors.Is(cause, ErrUnsupported) {
		if before != nil && errors.Is(*before, ErrUnsupported) {
			return nil
		}
		err := notSent(cause)
		l.down.Store(&err)
		l.failAll(err, cause)
		return func() { link.opts.Logger.Error("protoguard: calls that need Redis are refused", "error", cause) }
	}
	if before != nil {
		return nil
	}
	// An old context error must not pass for a caller's, so the cause is not wrapped.
	sent := fmt.Errorf("Redis is unavailable: %v", cause)                   //nolint:errorlint,staticcheck // as above; Redis is a name
	unsent := fmt.Errorf("%w, which is unavailable: %v", ErrNotSent, cause) //nolint:errorlint // as above
	lost, quiet := len(l.flights), l.quiet
	l.down.Store(&unsent)
	l.failAll(unsent, sent)
	return func() {
		for range lost {
			link.reporter.roundTrip(quiet, cause)
		}
		link.opts.Logger.Warn("protoguard: Redis is unavailable", "error", cause)
	}
}

// closeBreaker follows a probe that succeeded.
func (l *lane) closeBreaker() (report func()) {
	link, cause := l.link, l.unconfirmed
	l.unconfirmed, l.failures, l.quiet, l.nextProbe = nil, 0, 0, l.clock+link.tick()
	if !link.ready.Swap(true) {
		l.dequeue(func(j *job) bool { return j.program == nil && j.finish(nil) })
	}
	switch {
	case l.down.Swap(nil) != nil:
		return func() { link.opts.Logger.Info("protoguard: Redis is available again") }
	case failure.IsReply(cause) && !isFailover(cause):
		return func() { link.reporter.logFailure(cause) }
	default:
		return nil
	}
}
