package locking

import (
	"slices"
	"sync"
	"time"
)

// A waiter keeps its place in Redis by polling, which for thousands would fill
// Redis's core. So only a process's first few waiters for a key poll. Those behind
// them are parked: they take their places like any other, but with a long lease,
// and are called to poll as the line moves up.
//
// Redis knows their owners by a mark. When a claim of the process lapses, it takes
// the process for dead and drops the parked ones too, so dead waiters hold up a
// queue for one short lease. If the process had only stalled, they all queue again.
const (
	pollingWaiters = 4
	parkedMark     = "~"
	// A parked waiter renews its place only this rarely. It bounds how long a dead
	// process's claims stay in Redis if it had no polling one left to lapse.
	parkedLease = 30 * time.Second
)

// A lineID has the permits, since waiters with another number may enter in another order.
type lineID struct {
	ID
	permits int
}

// lines holds this process's waiters for each key, in order of arrival.
type lines struct {
	mu    sync.Mutex
	byKey map[lineID][]*turn
}

// A turn is one waiter's place in a line. Its channels are nil if it was never parked.
type turn struct {
	called   chan struct{} // closed when the waiter is to poll
	calledAt time.Time     // zero if the waiter before it lost its place in an outage, since this one has too
	dropped  chan struct{} // Redis may have dropped the waiter's claim
}

func (t *turn) parked() bool {
	select {
	case <-t.called:
		return false
	default:
		return t.called != nil
	}
}

func (l *lines) join(key lineID) *turn {
	l.mu.Lock()
	defer l.mu.Unlock()
	t := &turn{}
	if len(l.byKey[key]) >= pollingWaiters {
		t.called, t.dropped = make(chan struct{}), make(chan struct{}, 1)
	}
	l.byKey[key] = append(l.byKey[key], t)
	return t
}

// leave calls the next parked waiter, if t was polling.
func (l *lines) leave(key lineID, t *turn, outlasted bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	at := slices.Index(l.byKey[key], t)
	line := slices.Delete(l.byKey[key], at, at+1)
	if l.byKey[key] = line; len(line) == 0 {
		delete(l.byKey, key)
	} else if at < pollingWaiters && len(line) >= pollingWaiters {
		next := line[pollingWaiters-1]
		if !outlasted {
			next.calledAt = time.Now()
		}
		close(next.called)
	}
}

// lapsed has the parked waiters check their claims, after a polling one has lost its own.
func (l *lines) lapsed(key lineID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, t := range l.byKey[key] {
		select {
		case t.dropped <- struct{}{}:
		default:
		}
	}
}
