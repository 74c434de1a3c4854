package lock

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/ground/expiry"
)

// A memoryLock is one key of a [MemoryStore].
type memoryLock struct {
	id      ID
	claims  map[string]*memoryClaim // held and queued, by owner
	queue   []*memoryClaim          // in order of token
	waiting map[int]int             // how many waiters ask for each number of permits
	holders int
	token   int64 // of the latest grant
	granted time.Time
}

type memoryClaim struct {
	expiry.Index
	lock          *memoryLock
	owner         string
	permits       int
	token         int64 // given on arrival, and again if the claim has been overtaken
	held          bool
	since, expiry time.Time
}

func (m *memoryClaim) ExpiresBefore(other *memoryClaim) bool { return m.expiry.Before(other.expiry) }

// next returns the earliest waiter that may enter, or nil.
func (l *memoryLock) next() *memoryClaim {
	for permits := range l.waiting {
		if permits > l.holders {
			return l.queue[slices.IndexFunc(l.queue, func(m *memoryClaim) bool { return m.permits > l.holders })]
		}
	}
	return nil
}

func (l *memoryLock) grant(m *memoryClaim, now time.Time) {
	m.held, m.since, l.granted, l.token = true, now, now, m.token
	l.holders++
}

func (l *memoryLock) enqueue(m *memoryClaim) {
	if l.queue = append(l.queue, m); l.waiting == nil {
		l.waiting = map[int]int{}
	}
	l.waiting[m.permits]++
}

func (l *memoryLock) dequeue(m *memoryClaim) {
	if at := l.position(m); at == 0 {
		l.queue[0], l.queue = nil, l.queue[1:]
	} else {
		l.queue = slices.Delete(l.queue, at, at+1)
	}
	if l.waiting[m.permits]--; l.waiting[m.permits] == 0 {
		delete(l.waiting, m.permits)
	}
}

func (l *memoryLock) remove(m *memoryClaim) {
	if delete(l.claims, m.owner); m.held {
		l.holders--
	} else {
		l.dequeue(m)
	}
}

func (l *memoryLock) position(m *memoryClaim) int {
	at, _ := slices.BinarySearchFunc(l.queue, m, byToken)
	return at
}

func (l *memoryLock) state(now time.Time) State {
	var state State
	for _, m := range slices.SortedFunc(maps.Values(l.claims), byToken) {
		entry := Entry{Owner: m.owner, Permits: m.permits, Age: now.Sub(m.since), ExpiresIn: m.expiry.Sub(now)}
		switch {
		case entry.ExpiresIn <= 0:
		case m.held:
			entry.Token = m.token
			state.Holders = append(state.Holders, entry)
		default:
			state.Queue = append(state.Queue, entry)
		}
	}
	return state
}

func byToken(a, b *memoryClaim) int { return cmp.Compare(a.token, b.token) }
