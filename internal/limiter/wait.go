package limiter

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/ground/drain"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/ground/waitroom"
)

// Settlements in this process wake a waiter at once. Those of other replicas are
// found by polling, by one call for each key, ever more slowly.
const (
	firstPoll = 2 * time.Millisecond
	lastPoll  = 50 * time.Millisecond

	defaultReservationWait = 10 * time.Second
	// A provisional charge mostly lasts only two round trips, so calls wait for it even under NoWait.
	provisionalWait = time.Second
)

// waiters bounds the calls that wait, and lines up those that wait for
// reservations.
type waiters struct {
	room *waitroom.Room[keyhash.ID]

	lineCount atomic.Int64 // lets calls skip the mutex while there is no line
	mu        sync.Mutex
	lines     map[keyhash.ID]*line

	stopping chan struct{} // closed by StopWaiting
	stopOnce sync.Once
	calls    drain.Group // those that have begun to wait, until they return
}

var errStopped = errors.New("the limiter lets no call wait any more")

// StopWaiting fails the calls that wait, now or later, and returns once their charges are given back.
func (l *Limiter) StopWaiting() {
	w := &l.waiters
	w.stopOnce.Do(func() { close(w.stopping) })
	w.calls.Wait(context.Background())
}

func (c *call) endWaiting() {
	if c.leaveLine(); c.waiting {
		c.limiter.waiters.calls.Leave()
	}
}

// A line is the calls of this process that wait for one key's reservations.
type line struct {
	members int
	head    chan struct{} // holds a token while a member is at the head
	woken   chan struct{}
}

// A waiter is one call in a line.
type waiter struct {
	*line
	id     keyhash.ID
	atHead bool
	poll   time.Duration
}

func (w *waiters) line(id keyhash.ID) *line {
	if w.lineCount.Load() == 0 {
		return nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.lines[id]
}

// firstWithWaiters returns an operation for whose key others already wait, or nil.
func (w *waiters) firstWithWaiters(ops []operation) *operation {
	for i := range ops {
		if op := &ops[i]; !op.rule.Shadow && w.line(op.id) != nil {
			return op
		}
	}
	return nil
}

func (w *waiters) wake(id keyhash.ID) {
	if l := w.line(id); l != nil {
		select {
		case l.woken <- struct{}{}:
		default:
		}
	}
}

func (w *waiters) join(id keyhash.ID) *waiter {
	if !w.room.Enter(id) {
		return nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	l := w.lines[id]
	if l == nil {
		l = &line{head: make(chan struct{}, 1), woken: make(chan struct{}, 1)}
		w.lines[id] = l
		w.lineCount.Add(1)
	}
	l.members++
	return &waiter{line: l, id: id, poll: firstPoll}
}

func (c *call) leaveLine() {
	t, w := c.waiter, &c.limiter.waiters
	if t == nil {
		return
	}
	c.waiter = nil
	if t.atHead {
		<-t.head
	}
	w.room.Leave(t.id)
	w.mu.Lock()
	defer w.mu.Unlock()
	if t.members--; t.members == 0 {
		delete(w.lines, t.id)
		w.lineCount.Add(-1)
	}
}

// awaitStart sleeps until the place that op was given. It reports false if too
// many calls wait already.
func (c *call) awaitStart(ctx context.Context, op *operation) (bool, error) {
	c.leaveLine()
	if !c.limiter.waiters.room.Enter(op.id) {
		return false, nil
	}
	defer c.limiter.waiters.room.Leave(op.id)
	return true, c.sleep(ctx, op, op.Delay, nil, nil)
}

// awaitReservations waits until another try is worthwhile, and at most until
// room comes back by itself. It reports false if the call may wait no longer.
func (c *call) awaitReservations(ctx context.Context, op *operation, roomIn time.Duration) (bool, error) {
	wait := max(cmp.Or(op.rule.Wait, op.rule.reservationWait, defaultReservationWait), 0)
	if op.callerConfirms { // the others may last as long as their calls wait for something else
		wait = max(op.rule.Wait, provisionalWait)
	} else if op.provisional { // most likely it is behind the provisional charges of others
		wait = max(wait, provisionalWait)
	}
	left := c.waitBudget(ctx, op, wait)
	if deadline, ok := ctx.Deadline(); ok && left > 0 {
		// Stop before the deadline, so that the caller gets a refusal and not a timeout.
		left = min(left, time.Until(deadline)-deadline.Sub(c.started)/10)
	}
	if left <= 0 {
		return false, nil
	}
	if c.waiter == nil || c.waiter.id != op.id {
		c.leaveLine()
		if c.waiter = c.limiter.waiters.join(op.id); c.waiter == nil {
			return false, nil
		}
	}
	t := c.waiter
	if !t.atHead {
		return true, c.sleep(ctx, op, left, t.head, nil)
	}
	pause := min(left, t.poll, roomIn)
	t.poll = min(2*t.poll, lastPoll)
	return true, c.sleep(ctx, op, pause, nil, t.woken)
}

// sleep ends after d, on reaching the head of the line, or when a settlement wakes the line.
func (c *call) sleep(ctx context.Context, op *operation, d time.Duration, head chan<- struct{}, woken <-chan struct{}) error {
	w := &c.limiter.waiters
	if c.waiting = c.waiting || w.calls.Enter(); w.calls.Closed() {
		return &StoreError{Rule: op.rule, Err: errStopped}
	}
	start, timer := time.Now(), time.NewTimer(d)
	defer timer.Stop()
	select {
	case head <- struct{}{}:
		c.waiter.atHead = true
	case <-woken:
	case <-timer.C:
	case <-ctx.Done():
	case <-w.stopping:
		return &StoreError{Rule: op.rule, Err: errStopped}
	}
	c.Waited += time.Since(start)
	return ctx.Err()
}
