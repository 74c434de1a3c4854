package idempotency

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/ground/expiry"
	"github.com/protoguard/protoguard/internal/ground/wake"
)

// MemoryOptions configures a [MemoryStore]. The zero value is ready for use.
type MemoryOptions struct {
	// MaxKeys bounds the records. At the bound a new key is refused with
	// [ErrUnavailable], because evicting a record would allow a second run.
	// Default 1,000,000, at about 200 bytes each beside their results.
	MaxKeys int
	// MaxBytes bounds the results. One that does not fit is dropped, and its
	// duplicates get [ErrResultNotStored]. Default 256 MiB.
	MaxBytes int
	// Now replaces the clock.
	Now func() time.Time
}

// A MemoryStore keeps records in this process. It starts no goroutine: expired
// records are removed as it is used.
type MemoryStore struct {
	opts MemoryOptions

	mu       sync.Mutex
	entries  map[[16]byte]*entry
	expiry   expiry.Heap[*entry]
	bytes    int
	watchers wake.Topics[[16]byte]
}

// NewMemoryStore returns an empty store.
func NewMemoryStore(opts MemoryOptions) *MemoryStore {
	opts.MaxKeys = cmp.Or(max(opts.MaxKeys, 0), 1_000_000)
	opts.MaxBytes = cmp.Or(max(opts.MaxBytes, 0), 256<<20)
	if opts.Now == nil {
		opts.Now = time.Now
	}
	return &MemoryStore{opts: opts, entries: map[[16]byte]*entry{}, watchers: wake.Topics[[16]byte]{}}
}

// Claim implements [Store].
func (s *MemoryStore) Claim(_ context.Context, t Ticket) (Record, bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e, now := s.find(t.ID)
	switch {
	case e == nil:
		var err error
		if e, err = s.insert(t); err != nil {
			return Record{}, false, err
		}
	case e.heldBy(t):
	case t.RerunAbandoned && e.fillableBy(t, now):
		e.attempt++
	default:
		return e.record(now), false, nil
	}
	e.state, e.token, e.fingerprintVersion = Running, t.Token, t.FingerprintVersion
	s.lease(e, now.Add(t.Lease), t.TTL)
	return e.record(now), true, nil
}

// Renew implements [Store].
func (s *MemoryStore) Renew(_ context.Context, t Ticket) (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e, now := s.find(t.ID)
	if !e.heldBy(t) {
		return false, nil
	}
	s.lease(e, now.Add(t.Lease), t.TTL)
	return true, nil
}

// Finish implements [Store].
func (s *MemoryStore) Finish(_ context.Context, t Ticket, end Ending) (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e, now := s.find(t.ID)
	if claims.Finished(end.State) {
		return s.complete(e, t, end, now)
	}
	if !e.heldBy(t) {
		return false, nil
	}
	if end.State == Absent && e.attempt == 1 {
		s.remove(e)
	} else {
		e.state = Abandoned
		s.lease(e, now, t.TTL)
	}
	s.watchers.Notify(t.ID.Hash, "")
	return true, nil
}

func (s *MemoryStore) complete(e *entry, t Ticket, end Ending, now time.Time) (applied bool, err error) {
	if e == nil {
		if e, err = s.insert(t); err != nil {
			return false, err
		}
	} else if !e.heldBy(t) && !e.fillableBy(t, now) {
		return e.token == t.Token, nil
	}
	e.state, e.token, e.attempt, e.fingerprintVersion = end.State, t.Token, end.Attempt, t.FingerprintVersion
	s.lease(e, now, t.TTL)
	for s.bytes+len(end.Result) > s.opts.MaxBytes && s.expireOne(now) { //nolint:revive // the condition does the work
	}
	if s.bytes+len(end.Result) > s.opts.MaxBytes {
		e.state = ResultDropped
	} else {
		e.result = bytes.Clone(end.Result)
		s.bytes += len(e.result)
	}
	s.watchers.Notify(t.ID.Hash, "")
	return true, nil
}

// Get implements [Store].
func (s *MemoryStore) Get(_ context.Context, id ID) (Record, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if e, now := s.find(id); e != nil {
		return e.record(now), nil
	}
	return Record{}, nil
}

// Delete implements [Store].
func (s *MemoryStore) Delete(_ context.Context, id ID) (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if e, now := s.find(id); e != nil {
		if e.stateAt(now) == Running {
			return false, nil
		}
		s.remove(e)
	}
	return true, nil
}

// Watch implements [Store].
func (s *MemoryStore) Watch(id ID) (wake <-chan string, stop func()) {
	return s.watchers.Listen(&s.mu, id.Hash)
}

// find returns the live entry or nil. It removes expired entries faster than
// new ones can come, a few at a time so that no call pays for many.
func (s *MemoryStore) find(id ID) (*entry, time.Time) {
	now := s.opts.Now()
	for range 2 {
		s.expireOne(now)
	}
	e := s.entries[id.Hash]
	if e != nil && !e.expires.After(now) {
		s.remove(e)
		return nil, now
	}
	return e, now
}

func (s *MemoryStore) expireOne(now time.Time) bool {
	if len(s.expiry) == 0 || s.expiry[0].expires.After(now) {
		return false
	}
	s.remove(s.expiry[0])
	return true
}

// insert adds an entry, which the caller must then lease.
func (s *MemoryStore) insert(t Ticket) (*entry, error) {
	if len(s.entries) >= s.opts.MaxKeys {
		return nil, fmt.Errorf("%w: it holds %d live records", claims.ErrStoreFull, len(s.entries))
	}
	e := &entry{id: t.ID.Hash, fingerprint: t.Fingerprint, attempt: 1}
	s.entries[e.id] = e
	return e, nil
}

func (s *MemoryStore) lease(e *entry, end time.Time, ttl time.Duration) {
	e.leaseEnd, e.expires = end, end.Add(ttl)
	s.expiry.Put(e)
}

func (s *MemoryStore) remove(e *entry) {
	s.expiry.Remove(e)
	delete(s.entries, e.id)
	s.bytes -= len(e.result)
}
