package claims

import (
	"bytes"
	"context"
	"errors"
	"time"
)

// How often the store is asked while a call runs.
const (
	notifiedPoll = time.Second // only covers a lost notification
	firstPoll    = 5 * time.Millisecond
	lastPoll     = 200 * time.Millisecond
)

// A queue holds this process's duplicates of one running call. Only the one
// whose turn it is talks to the store, so their number costs the store nothing.
type queue struct {
	size    int // guarded by Runner.mu
	turn    chan struct{}
	settled chan struct{} // closed once answer holds for the whole queue
	answer  answer
}

// Tickets with equal queueKeys get the same answers from a store.
type queueKey struct {
	id, fingerprint [16]byte
	rerun           bool
}

func queueKeyOf(t Ticket) queueKey { return queueKey{t.ID.Hash, t.Fingerprint, t.RerunAbandoned} }

// wait returns when the running call has ended, or after maxWait.
func (r *Runner) wait(ctx context.Context, t Ticket, maxWait time.Duration) answer {
	key := queueKeyOf(t)
	q := r.join(key)
	if q == nil {
		return answer{err: &InProgressError{RetryAfter: retryHint, Crowded: true}}
	}
	defer r.leave(key, q)
	expired := time.NewTimer(maxWait)
	defer expired.Stop()

	select {
	case q.turn <- struct{}{}:
	case <-q.settled:
		return q.share()
	case <-expired.C:
		return answer{Record: Record{State: Running}}
	case <-ctx.Done():
		return answer{err: ctx.Err()}
	case <-r.closing:
		return answer{err: errClosed}
	}

	a := r.poll(ctx, t, expired.C)
	if a.granted || a.mustWait(t) || a.err != nil && !errors.Is(a.err, ErrUnavailable) {
		<-q.turn // the answer is this caller's alone
		return a
	}
	r.mu.Lock()
	delete(r.queues, key)
	r.mu.Unlock()
	q.answer = a
	close(q.settled)
	return q.share()
}

// poll tries to claim the key whenever the running call may have ended.
func (r *Runner) poll(ctx context.Context, t Ticket, expired <-chan time.Time) answer {
	wake, stop := r.store.Watch(t.ID)
	defer stop()
	t.Watching = true
	for pause := firstPoll; ; pause = min(2*pause, lastPoll) {
		a := r.tryClaim(ctx, t, nil)
		if !a.mustWait(t) {
			return a
		}
		if wake != nil {
			pause = notifiedPoll
		}
		select {
		case <-wake:
		case <-time.After(a.recheckAfter(pause)):
		case <-expired:
			return a
		case <-ctx.Done():
			return answer{err: ctx.Err()}
		case <-r.closing:
			return answer{err: errClosed}
		}
	}
}

func (q *queue) share() answer {
	a := q.answer
	a.Result = bytes.Clone(a.Result)
	return a
}

// join returns nil if too many are waiting.
func (r *Runner) join(key queueKey) *queue {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.waiters.Enter(key.id) {
		return nil
	}
	q := r.queues[key]
	if q == nil {
		q = &queue{turn: make(chan struct{}, 1), settled: make(chan struct{})}
		r.queues[key] = q
	}
	q.size++
	return q
}

func (r *Runner) leave(key queueKey, q *queue) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.waiters.Leave(key.id)
	if q.size--; q.size == 0 && r.queues[key] == q {
		delete(r.queues, key)
	}
}
