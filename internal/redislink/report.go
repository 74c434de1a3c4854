package redislink

import (
	"log/slog"
	"sync/atomic"
	"time"
)

// An Observer is told how the way to Redis fares. It must be quick.
type Observer interface {
	// RoundTrip follows each round trip, with its error if it failed.
	RoundTrip(took time.Duration, err error)
	// Queued says for how long the oldest operation of a batch waited to be sent.
	Queued(waited time.Duration)
	// Shed follows each operation that failed with [ErrOverloaded].
	Shed()
}

// Observe replaces the link's Observer.
func (l *Link) Observe(o Observer) { l.reporter.observer.Store(&o) }

// QueueDepth returns how many operations are waiting to be sent.
func (l *Link) QueueDepth() (n int) {
	for i := range l.lanes {
		n += l.lanes[i].depth()
	}
	return n
}

// A reporter tells the Observer, if there is one, and the log.
type reporter struct {
	observer           atomic.Pointer[Observer]
	logger             *slog.Logger
	failures, shedding throttle
}

func (r *reporter) roundTrip(took time.Duration, err error) {
	if o := r.observer.Load(); o != nil {
		(*o).RoundTrip(took, err)
	}
}

func (r *reporter) queued(waited time.Duration) {
	if o := r.observer.Load(); o != nil {
		(*o).Queued(waited)
	}
}

func (r *reporter) shed(cause error) {
	if o := r.observer.Load(); o != nil {
		(*o).Shed()
	}
	if r.shedding.due() {
		r.logger.Warn("protoguard: Redis is up, but calls wait too long for it and are shed", "error", cause)
	}
}

// logFailure logs a failure that opens no breaker. Otherwise a wrong ACL would leave
// every replica counting alone, unnoticed.
func (r *reporter) logFailure(cause error) {
	if r.failures.due() {
		r.logger.Warn("protoguard: Redis is up, but calls fail in it", "error", cause)
	}
}

// A throttle is due once a minute.
type throttle struct{ next atomic.Int64 }

func (t *throttle) due() bool {
	now, next := int64(sinceEpoch()), t.next.Load()
	return now >= next && t.next.CompareAndSwap(next, now+int64(time.Minute))
}
