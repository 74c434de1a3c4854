// Package shed keeps a back end from being given more calls at once than it can work on. It
// finds that number from the calls' own times, queues the calls beyond it, and sheds those that
// cannot be served soon.
//
// A call takes a slot with Enter before it meets any other rule, so that a shed call has cost
// nothing. It calls Start just before its handler, and only the time from there to Leave is
// evidence. If another rule makes it wait in between, its slot goes to the next call, and Start
// gets it one again ahead of the queue.
package shed

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"
)

const defaultMaxQueue = 16384

// The errors of a call that gets no slot, besides its context's.
var (
	ErrShed   = errors.New("the server is overloaded")
	ErrClosed = errors.New("the shedder is closed")
)

// Config is what the methods of one rule agree on. Zero means no bound, or the default.
type Config struct {
	Min, Max, MaxQueue int
	// Shadow makes no call wait. Enter only says whether it would have been shed.
	Shadow bool
}

// A Shedder is safe for concurrent use.
type Shedder struct {
	epoch time.Time

	mu     sync.Mutex
	slots  slots
	closed bool
	// lapse frees the slots of calls that are away, in case no other call comes or goes.
	lapse *time.Timer
}

// New returns a Shedder that has no limit yet.
func New(c Config) *Shedder {
	c.MaxQueue = cmp.Or(max(c.MaxQueue, 0), defaultMaxQueue)
	return &Shedder{epoch: time.Now(), slots: newSlots(c)}
}

// lock returns the time, which thus never runs backwards for the slots.
func (s *Shedder) lock() time.Duration {
	s.mu.Lock()
	return time.Since(s.epoch)
}

func (s *Shedder) unlock() {
	if s.lapse == nil && s.slots.queue.len > 0 && s.slots.preparing.len > 0 {
		s.lapse = time.AfterFunc(prepareTime, func() {
			now := s.lock()
			defer s.unlock()
			s.lapse = nil
			s.slots.dispatch(now)
		})
	}
	s.mu.Unlock()
}

// Enter waits for a slot. Call [Shedder.Leave] afterwards, also after an error.
func (s *Shedder) Enter(ctx context.Context, t *Ticket) (waited time.Duration, _ error) {
	t.deadline = never
	if deadline, ok := ctx.Deadline(); ok {
		t.deadline = max(deadline.Sub(s.epoch), 0)
	}
	now := s.lock()
	defer s.unlock()
	if !s.slots.observes {
		s.slots.enter(now, t)
		return s.await(ctx, now, t)
	}
	if s.slots.wouldShed(now, t) {
		return 0, ErrShed
	}
	return 0, nil
}

// Start begins the handler's time. It waits if the call has lost its slot, or the limit has fallen.
func (s *Shedder) Start(ctx context.Context, t *Ticket) (waited time.Duration, _ error) {
	now := s.lock()
	defer s.unlock()
	s.slots.start(now, t)
	return s.await(ctx, now, t)
}

// Restart begins the handler's time again, for a call that has waited for something else since Start.
func (s *Shedder) Restart(t *Ticket) {
	t.began = s.lock()
	s.unlock()
}

// await is called with the mutex held, and lets go of it while t waits.
func (s *Shedder) await(ctx context.Context, from time.Duration, t *Ticket) (waited time.Duration, _ error) {
	waits := func() bool { return t.state == queued || t.state == ready }
	if waits() && !s.closed {
		woken, timer := make(chan struct{}), time.NewTimer(t.patience()-from)
		defer timer.Stop()
		t.wake = func() { close(woken) }
		s.unlock()
		select {
		case <-woken:
		case <-timer.C:
		case <-ctx.Done():
		}
		now := s.lock()
		if waited = now - from; ctx.Err() != nil {
			s.slots.leave(now, t, Unknown)
			return waited, ctx.Err()
		}
		if waits() {
			s.slots.expire(now, t)
		}
	}
	switch {
	case t.state != dropped && !waits():
		return waited, nil
	case s.closed:
		s.slots.drop(t)
		return waited, ErrClosed
	}
	return waited, ErrShed
}

// Leave frees the call's slot, if it has one. Only the first Leave counts.
func (s *Shedder) Leave(t *Ticket, outcome Outcome) {
	now := s.lock()
	defer s.unlock()
	s.slots.leave(now, t, outcome)
}

// Usual returns how long calls of this pace have lately taken.
func (s *Shedder) Usual(p *Pace) time.Duration {
	s.lock()
	defer s.unlock()
	return p.recent.mean
}

// Learn adds the time of a call that gave up its slot before it was done. It is no evidence of load.
func (s *Shedder) Learn(t *Ticket, took time.Duration) {
	s.lock()
	defer s.unlock()
	t.Pace.add(t.Key, took)
}

// Runs reports whether t is between Start and Leave.
func (s *Shedder) Runs(t *Ticket) bool {
	s.lock()
	defer s.unlock()
	return t.state == running
}

// Pin fixes the limit until unpin is called, for tests. With 0, every call is shed at once.
func (s *Shedder) Pin(limit int) (unpin func()) {
	least, most := s.bound(limit, limit)
	return func() { s.bound(least, most) }
}

func (s *Shedder) bound(least, most int) (oldLeast, oldMost int) {
	now := s.lock()
	defer s.unlock()
	oldLeast, oldMost, s.slots.least, s.slots.most = s.slots.least, s.slots.most, least, most
	s.slots.lift(now)
	s.slots.dispatch(now)
	return oldLeast, oldMost
}

// Stats is a Shedder's state at one moment.
type Stats struct {
	// Limit may be [Unlimited].
	Limit, Running, Queued int
	Shadow                 bool
}

// Stats returns the present state.
func (s *Shedder) Stats() Stats {
	now := s.lock()
	defer s.unlock()
	s.slots.liftIfQuiet(now)
	s.slots.dispatch(now)
	return Stats{s.slots.limit, s.slots.running, s.slots.queue.len + s.slots.ready.len, s.slots.observes}
}

// Close ends the waits of calls, now and later.
func (s *Shedder) Close() {
	s.lock()
	defer s.unlock()
	s.closed = true
	for s.slots.queue.len > 0 {
		s.slots.drop(s.slots.queue.levels[0].victim())
	}
	for s.slots.ready.len > 0 {
		s.slots.drop(s.slots.ready.first)
	}
}
