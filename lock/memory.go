package lock

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/protoguard/protoguard/internal/ground/expiry"
)

const defaultMaxKeys = 100_000

// MemoryOptions configures a [MemoryStore]. The zero value is ready to use.
type MemoryOptions struct {
	// MaxKeys bounds the keys that are held or waited for at once. At the bound a
	// new key gets [ErrUnavailable]; none is ever evicted. Default 100,000.
	MaxKeys int
	// Now replaces time.Now, for tests.
	Now func() time.Time
}

// A MemoryStore keeps locks in this process. It runs no goroutine, and keeps
// nothing for a key that nobody holds or waits for.
type MemoryStore struct {
	opts MemoryOptions

	mu       sync.Mutex
	locks    map[ID]*memoryLock
	lapsing  expiry.Heap[*memoryClaim]
	token    int64 // one counter for all locks, so that it outlives each
	watchers map[string]chan string
}

// NewMemoryStore returns an empty store.
func NewMemoryStore(opts MemoryOptions) *MemoryStore {
	opts.MaxKeys = cmp.Or(max(opts.MaxKeys, 0), defaultMaxKeys)
	if opts.Now == nil {
		opts.Now = time.Now
	}
	return &MemoryStore{opts: opts, locks: map[ID]*memoryLock{}, watchers: map[string]chan string{}}
}

// Acquire implements [Store].
func (s *MemoryStore) Acquire(_ context.Context, c Claim) (Place, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.sweep()
	l := s.locks[c.ID]
	if l == nil {
		if len(s.locks) >= s.opts.MaxKeys {
			return Place{}, fmt.Errorf("the memory store is full: MaxKeys is %d", s.opts.MaxKeys)
		}
		l = &memoryLock{id: c.ID, claims: map[string]*memoryClaim{}}
		s.locks[c.ID] = l
	}
	m := l.claims[c.Owner]
	if m == nil {
		free := l.holders < c.Permits // whoever waits has a smaller number
		if !free && len(l.queue) >= c.MaxQueue {
			return Place{Ahead: len(l.queue), Age: now.Sub(l.granted)}, nil
		}
		m = &memoryClaim{lock: l, owner: c.Owner, permits: c.Permits, token: s.newToken(now), since: now, expiry: now}
		l.claims[c.Owner] = m
		s.lapsing.Put(m)
		if free {
			l.grant(m, now)
		} else {
			l.enqueue(m)
		}
	}
	return s.extend(m, c, now), nil
}

// Renew implements [Store].
func (s *MemoryStore) Renew(_ context.Context, c Claim) (Place, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.sweep()
	if m := s.find(c); m != nil {
		return s.extend(m, c, now), nil
	}
	return Place{}, nil
}

// Release implements [Store].
func (s *MemoryStore) Release(_ context.Context, c Claim) (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.sweep()
	m := s.find(c)
	if m != nil {
		s.remove(m)
		s.handOver(m.lock, now)
	}
	return m != nil, nil
}

// Inspect implements [Store].
func (s *MemoryStore) Inspect(_ context.Context, id ID) (State, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l := s.locks[id]; l != nil {
		return l.state(s.opts.Now()), nil
	}
	return State{}, nil
}

// Watch implements [Store].
func (s *MemoryStore) Watch(owner string) (wake <-chan string, stop func()) {
	ch := make(chan string, 1)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watchers[owner] = ch
	return ch, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.watchers, owner)
	}
}

func (s *MemoryStore) newToken(now time.Time) int64 {
	s.token = max(s.token+1, now.UnixMicro()) // also rises across restarts
	return s.token
}

func (s *MemoryStore) find(c Claim) *memoryClaim {
	if l := s.locks[c.ID]; l != nil {
		return l.claims[c.Owner]
	}
	return nil
}

func (s *MemoryStore) extend(m *memoryClaim, c Claim, now time.Time) Place {
	place, term := Place{Status: Held, Token: m.token}, c.Lease
	if !m.held {
		place, term = Place{Status: Queued, Ahead: m.lock.position(m), Age: now.Sub(m.lock.granted)}, c.QueueLease
	}
	if end := now.Add(term); end.After(m.expiry) {
		m.expiry = end
		s.lapsing.Put(m)
	}
	return place
}

// sweep drops every lapsed claim, and returns the time. Hand-overs come last, so
// that none goes to a waiter that has lapsed too.
func (s *MemoryStore) sweep() time.Time {
	now := s.opts.Now()
	var changed []*memoryLock
	for len(s.lapsing) > 0 && !s.lapsing[0].expiry.After(now) {
		changed = append(changed, s.lapsing[0].lock)
		s.remove(s.lapsing[0])
	}
	for _, l := range changed {
		s.handOver(l, now)
	}
	return now
}

func (s *MemoryStore) remove(m *memoryClaim) {
	s.lapsing.Remove(m)
	if m.lock.remove(m); len(m.lock.claims) == 0 {
		delete(s.locks, m.lock.id)
	}
}

func (s *MemoryStore) handOver(l *memoryLock, now time.Time) {
	for m := l.next(); m != nil; m = l.next() {
		if l.dequeue(m); m.token < l.token {
			m.token = s.newToken(now)
		}
		l.grant(m, now)
		select {
		case s.watchers[m.owner] <- strconv.FormatInt(m.token, 10):
		default:
		}
	}
}
