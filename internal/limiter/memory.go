package limiter

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/expiry"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

const (
	defaultMaxKeys = 1_000_000
	// Each call clears a few expired keys, so the store needs no goroutine.
	sweepPerCall = 4
)

var errFull = errors.New("ratelimit: the memory store holds its maximum of live keys")

// MemoryOptions is as ratelimit.MemoryOptions.
type MemoryOptions struct {
	MaxKeys int
	Now     func() time.Time
}

// A MemoryStore keeps counters within one process. It is safe for concurrent use.
type MemoryStore struct {
	maxKeys    int
	now        func() int64
	prepareKey func(*storedKey, *operation) // set in a fallback

	mu       sync.Mutex
	byID     map[keyhash.ID]*storedKey
	byExpiry expiry.Heap[*storedKey]
	shadows  int // keys that only shadow rules have used; they have a cap of their own
}

type storedKey struct {
	count.State
	expiry.Index
	id      keyhash.ID
	checkAt int64 // no later than its expiry
	shadow  bool
	debt    *debt // in a fallback
}

func (r *storedKey) ExpiresBefore(other *storedKey) bool { return r.checkAt < other.checkAt }

// NewMemoryStore returns an empty store.
func NewMemoryStore(opts MemoryOptions) *MemoryStore {
	start := time.Now()
	now := func() int64 { return start.UnixMicro() + time.Since(start).Microseconds() }
	if opts.Now != nil {
		now = func() int64 { return opts.Now().UnixMicro() }
	}
	return &MemoryStore{maxKeys: cmp.Or(max(opts.MaxKeys, 0), defaultMaxKeys), now: now, byID: map[keyhash.ID]*storedKey{}}
}

// Apply implements [Store].
func (m *MemoryStore) Apply(_ context.Context, tx *Transaction) error {
	tx.reached.Store(true)
	keys, states := make([]*storedKey, 0, 4), make([]*count.State, 0, 4)
	m.mu.Lock()
	defer m.mu.Unlock()
	now := m.now()
	for n := 0; n < sweepPerCall || max(len(m.byID)-m.shadows, m.shadows)+len(tx.ops) > m.maxKeys; n++ {
		if !m.sweep(now) {
			break
		}
	}

	missing := 0
	for i := range tx.ops {
		op := &tx.ops[i]
		r := m.byID[op.id]
		if r == nil {
			r = &storedKey{id: op.id, shadow: op.rule.Shadow}
			if !r.shadow && (tx.kind == taking || tx.kind == adjusting || op.Final > op.Cost) {
				missing++
			}
		} else if r.shadow && !op.rule.Shadow { // its rule has gone live
			r.shadow, m.shadows = false, m.shadows-1
		}
		if m.prepareKey != nil {
			m.prepareKey(r, op)
		}
		keys, states = append(keys, r), append(states, &r.State)
	}
	if missing > 0 && len(m.byID)-m.shadows+missing > m.maxKeys {
		return errFull
	}
	tx.run(now, states)
	for _, r := range keys {
		if r.Changed {
			m.keep(r)
		}
	}
	return nil
}

// sweep looks at the key that is due first, and reports whether one was due.
func (m *MemoryStore) sweep(now int64) bool {
	if len(m.byExpiry) == 0 || m.byExpiry[0].checkAt > now {
		return false
	}
	r := m.byExpiry[0]
	if r.checkAt = r.Expiry() - r.Skew; r.checkAt > now {
		m.byExpiry.Put(r)
	} else {
		m.remove(r)
	}
	return true
}

// keep stores or removes a changed key. Usually its expiry has moved later, and then
// the heap is left as it is: sweep moves the key when its old time comes.
func (m *MemoryStore) keep(r *storedKey) {
	r.Changed = false
	switch end := r.Expiry() - r.Skew; {
	case end <= r.Now-r.Skew:
		if r.InHeap() {
			m.remove(r)
		}
	case !r.InHeap() && r.shadow && m.shadows >= m.maxKeys: // it goes uncounted
	case !r.InHeap():
		m.shadows += int(bit(r.shadow))
		r.checkAt, m.byID[r.id] = end, r
		m.byExpiry.Put(r)
	case end < r.checkAt:
		r.checkAt = end
		m.byExpiry.Put(r)
	}
}

func (m *MemoryStore) remove(r *storedKey) {
	m.byExpiry.Remove(r)
	delete(m.byID, r.id)
	m.shadows -= int(bit(r.shadow))
	if mostlyEmpty(m.byExpiry) { // a map never shrinks by itself
		m.byExpiry, m.byID = append(expiry.Heap[*storedKey](nil), m.byExpiry...), make(map[keyhash.ID]*storedKey, len(m.byExpiry))
		for _, r := range m.byExpiry {
			m.byID[r.id] = r
		}
	}
}
