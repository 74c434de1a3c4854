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
	permits map[int]int             // how many holders asked for each number of permits
	holders int
	granted time.Time
}

type memoryClaim struct {
	expiry.Index
	lock          *memoryLock
	owner         string
	permits       int
	token         int64 // given on arrival, since grants keep that order
	held          bool
	since, expiry time.Time
}

func (m *memoryClaim) ExpiresBefore(other *memoryClaim) bool { return m.expiry.Before(other.expiry) }

func (l *memoryLock) hasRoom(permits int) bool {
	for asked := range l.permits {
		permits = min(permits, asked)
	}
	return l.holders < permits
}

func (l *memoryLock) grant(m *memoryClaim, now time.Time) {
	m.held, m.since, l.granted = true, now, now
	l.holders++
	l.permits[m.permits]++
}

func (l *memoryLock) remove(m *memoryClaim) {
	delete(l.claims, m.owner)
	if !m.held {
		at := l.position(m)
		l.queue = slices.Delete(l.queue, at, at+1)
		return
	}
	l.holders--
	if l.permits[m.permits]--; l.permits[m.permits] == 0 {
		delete(l.permits, m.permits)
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
