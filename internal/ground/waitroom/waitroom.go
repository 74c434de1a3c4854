// Package waitroom bounds the calls that wait in a process, so that no key can take
// all the places.
package waitroom

import (
	"sync"
	"sync/atomic"
)

const (
	// A key may have this many times the places that are left: four fifths of them all.
	keyShare = 4
	// One place in this many is kept for keys that have none.
	reserveDivisor = 64
)

// A Room counts waiters by key. It is safe for concurrent use.
type Room[K comparable] struct {
	size  int64
	total atomic.Int64 // written under mu

	mu    sync.Mutex
	byKey map[K]int64
}

// New returns a Room with size places.
func New[K comparable](size int) *Room[K] {
	return &Room[K]{size: int64(size), byKey: map[K]int64{}}
}

// HasPlace reports whether Enter would succeed at the moment.
func (r *Room[K]) HasPlace(key K) bool {
	if r.total.Load() <= r.size/2 { // spares most calls the mutex
		return true
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.hasPlace(key)
}

func (r *Room[K]) hasPlace(key K) bool {
	free, own := r.size-r.total.Load(), r.byKey[key]
	return free > 0 && (own == 0 || own < keyShare*free && free > r.size/reserveDivisor)
}

// Enter takes a place for key if it may have one. Leave must follow.
func (r *Room[K]) Enter(key K) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.hasPlace(key) {
		return false
	}
	r.byKey[key]++
	r.total.Add(1)
	return true
}

// Leave gives a place back.
func (r *Room[K]) Leave(key K) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byKey[key]--; r.byKey[key] == 0 {
		delete(r.byKey, key)
	}
	r.total.Add(-1)
}

// Len returns how many places are taken.
func (r *Room[K]) Len() int { return int(r.total.Load()) }
