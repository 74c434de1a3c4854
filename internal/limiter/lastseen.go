package limiter

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"sync"
	"time"
	"weak"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

const (
	maxSeenKeys = 100_000
	// A new key in a full cache replaces the least used of this many keys.
	evictionSamples = 4
	seenSweep       = time.Second
	// A reply older than the snapshot by less than this, in microseconds, arrived out
	// of order and is ignored. A larger gap means that the store's clock was set back.
	maxReordering = 1_000_000
)

// lastSeen keeps each key as its store last showed it to this process, for the
// fallback to start from.
type lastSeen struct {
	max int
	now func() int64

	mu        sync.Mutex
	index     map[uint64]int32 // by shortID, which makes a smaller and faster map
	snapshots []snapshot
	sweeping  bool
	skews     map[Store]int64 // how far each store with periods was last ahead of our clock
}

// shortID is half of an ID. Of two keys that share it, only the latest is remembered.
func shortID(id keyhash.ID) uint64 { return binary.LittleEndian.Uint64(id[:]) }

// A snapshot is a key's value at one moment. Every call makes one and few are read, so a
// usual one is copied into short, with no allocation.
type snapshot struct {
	id          keyhash.ID
	at, localAt int64   // the moment, by the store's clock and by ours
	expires     int64   // by ours
	fullness    float32 // of its fullest limit; above 1 for a ban
	length      uint8
	short       [75]byte
	long        []byte
}

func (snap *snapshot) setValue(value string) {
	if len(value) > len(snap.short) {
		snap.long = append(snap.long[:0], value...)
	} else {
		snap.long, snap.length = nil, uint8(copy(snap.short[:], value))
	}
}

// unpack sets s to the key as the fallback is to see it.
func (snap *snapshot) unpack(s *count.State) {
	value := snap.long
	if value == nil {
		value = snap.short[:snap.length]
	}
	s.Recall(string(value), snap.at, snap.at-snap.localAt)
}

func (snap *snapshot) priority(now int64) float32 {
	if snap.expires <= now {
		return 0
	}
	return snap.fullness
}

// A snapshotSaver saves several keys under one lock. Call done afterwards.
type snapshotSaver struct {
	locked *lastSeen
	now    int64
}

// save takes a value, its state, and the time by the store's clock.
func (v *snapshotSaver) save(op *operation, s *count.State, value string, at int64) {
	if op.seen != v.locked {
		v.done()
		v.locked, v.now = op.seen, op.seen.now()
		v.locked.mu.Lock()
	}
	v.locked.put(op, s, value, at, v.now)
}

func (v *snapshotSaver) done() {
	if v.locked != nil {
		v.locked.mu.Unlock()
	}
}

// update changes a key's snapshot, if it has one.
func (c *lastSeen) update(op *operation, change func(*count.State)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if i, known := c.index[shortID(op.id)]; known && c.snapshots[i].id == op.id {
		var s count.State
		snap := &c.snapshots[i]
		snap.unpack(&s)
		change(&s)
		snap.expires = s.Expiry() - s.Skew
		snap.setValue(string(s.Encode(nil, 0)))
	}
}

func (c *lastSeen) put(op *operation, s *count.State, value string, at, now int64) {
	expires, fullness := s.Expiry()-at+now, s.Fullness(op.rule.terms(), at)
	if op.rule.terms().HasPeriod() {
		c.skews[op.store] = at - now
	}
	i, known := c.index[shortID(op.id)]
	switch {
	case known:
		if behind := c.snapshots[i].at - at; behind > 0 && behind < maxReordering {
			return
		}
	case expires <= now:
		return
	case len(c.snapshots) < c.max:
		i, c.snapshots = int32(len(c.snapshots)), append(c.snapshots, snapshot{})
	default:
		// Evict only an emptier key, so that a flood of new keys cannot push out full ones.
		if i = int32(c.leastUsed(now)); c.snapshots[i].priority(now) > fullness {
			return
		}
		delete(c.index, shortID(c.snapshots[i].id))
	}
	if !known {
		c.index[shortID(op.id)] = i
	}
	if !c.sweeping {
		c.sweeping = true
		repeat(c, seenSweep, (*lastSeen).sweep)
	}
	seen := &c.snapshots[i]
	seen.id, seen.at, seen.localAt, seen.expires, seen.fullness = op.id, at, now, expires, fullness
	seen.setValue(value)
}

func (c *lastSeen) leastUsed(now int64) int {
	least := rand.N(len(c.snapshots))
	for range evictionSamples - 1 {
		if i := rand.N(len(c.snapshots)); c.snapshots[i].priority(now) < c.snapshots[least].priority(now) {
			least = i
		}
	}
	return least
}

// sweep frees the keys that have expired, and reports whether any remain.
func (c *lastSeen) sweep() bool {
	now := c.now()
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range slices.Backward(c.snapshots) {
		if last := len(c.snapshots) - 1; c.snapshots[i].expires <= now {
			c.index[shortID(c.snapshots[last].id)] = int32(i)
			delete(c.index, shortID(c.snapshots[i].id))
			c.snapshots[i], c.snapshots[last] = c.snapshots[last], snapshot{}
			c.snapshots = c.snapshots[:last]
		}
	}
	if mostlyEmpty(c.snapshots) {
		c.snapshots, c.index = append([]snapshot(nil), c.snapshots...), make(map[uint64]int32, len(c.snapshots))
		for i := range c.snapshots {
			c.index[shortID(c.snapshots[i].id)] = int32(i)
		}
	}
	c.sweeping = len(c.snapshots) > 0
	return c.sweeping
}

// restore sets s to the key as it was last seen, and reports whether it was.
func (c *lastSeen) restore(id keyhash.ID, store Store, s *count.State) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if i, known := c.index[shortID(id)]; known && c.snapshots[i].id == id && c.snapshots[i].expires > c.now() {
		c.snapshots[i].unpack(s)
		return true
	}
	s.Skew = c.skews[store]
	return false
}

// mostlyEmpty reports whether a slice, and the map that indexes it, should be rebuilt to free memory.
func mostlyEmpty[T any](s []T) bool { return cap(s) > 1024 && len(s) < cap(s)/4 }

// repeat calls f after each pause until it reports false. It does not keep owner
// alive, so a Limiter that is dropped needs no closing.
func repeat[T any](owner *T, pause time.Duration, f func(*T) bool) {
	ref := weak.Make(owner)
	time.AfterFunc(pause, func() {
		if owner := ref.Value(); owner != nil && f(owner) {
			repeat(owner, pause, f)
		}
	})
}
