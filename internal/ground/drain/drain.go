// Package drain lets a Close refuse new work and wait for the work that is running.
package drain

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

const closed = 1 << 62

// A Group counts running work. The zero value is open and empty.
type Group struct {
	state       atomic.Int64  // the count, plus closed
	empty       chan struct{} // made by Close
	close, done sync.Once
}

// Enter counts one piece of work until Leave. After Close it reports false, and counts nothing.
func (g *Group) Enter() bool {
	if g.state.Add(1) >= closed {
		g.Leave()
		return false
	}
	return true
}

// Leave ends the work that Enter counted.
func (g *Group) Leave() { g.add(-1) }

// Go runs f in a goroutine that is counted, unless the Group is closed.
func (g *Group) Go(f func()) bool {
	if !g.Enter() {
		return false
	}
	go func() {
		defer g.Leave()
		f()
	}()
	return true
}

// Len returns how much work is running.
func (g *Group) Len() int { return int(g.state.Load() % closed) }

// Closed reports whether Close has been called.
func (g *Group) Closed() bool { return g.state.Load() >= closed }

// Close refuses new work. It may be called more than once.
func (g *Group) Close() {
	g.close.Do(func() {
		g.empty = make(chan struct{})
		g.add(closed)
	})
}

// Wait closes the Group, and reports whether its work ended before ctx did.
func (g *Group) Wait(ctx context.Context) bool {
	g.Close()
	select {
	case <-g.empty:
		return true
	case <-ctx.Done():
		return g.Len() == 0
	}
}

func (g *Group) add(n int64) {
	if g.state.Add(n) == closed {
		g.done.Do(func() { close(g.empty) })
	}
}

// A Set is a Group that knows its members, so that Close can cancel them.
type Set[T comparable] struct {
	Group
	mu      sync.Mutex
	members map[T]struct{}
}

// Track names the work that a call of Enter has counted. Members may have run
// in between, so the caller must then check whether it is to cancel m itself.
func (s *Set[T]) Track(m T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.members == nil {
		s.members = map[T]struct{}{}
	}
	s.members[m] = struct{}{}
}

// Forget is Leave for work that was tracked.
func (s *Set[T]) Forget(m T) {
	s.mu.Lock()
	delete(s.members, m)
	s.mu.Unlock()
	s.Leave()
}

// Members returns what is tracked now.
func (s *Set[T]) Members() []T {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.members))
}
