package lock

import (
	"context"
	"time"

	"github.com/protoguard/protoguard/internal/locking"
)

// A Store keeps the holders and the queue of each lock. Most programs use
// [RedisStore] or [MemoryStore] and never call these methods; package locktest
// checks a store of your own.
//
// Each method is atomic, and returns within a timeout of the store's own or when
// its context ends. Acquire, Renew and Release drop the lock's lapsed claims, and
// hand each free permit to the earliest waiter that may have it. A hand-over leaves the
// claim's expiry as it is: the waiter then knows how long its lease lasts without asking,
// and a dead waiter keeps the lock no longer than it would have kept its place.
type Store interface {
	// Acquire grants the claim for c.Lease if a permit is free for it.
	// Otherwise it queues the claim for c.QueueLease if fewer than c.MaxQueue wait,
	// or answers [Absent]. For an owner that is already there, it acts as Renew.
	Acquire(ctx context.Context, c Claim) (Place, error)
	// Renew extends a held claim to c.Lease from now, and a queued one to
	// c.QueueLease. It never shortens a claim or revives a lapsed one.
	Renew(ctx context.Context, c Claim) (Place, error)
	// Release removes the owner's claim, held or queued, and reports whether it
	// was there. It also follows an Acquire that failed; should that Acquire
	// arrive afterwards, it ought to have no effect.
	Release(ctx context.Context, c Claim) (found bool, err error)
	// Inspect lists the claims that have not lapsed, and changes nothing.
	Inspect(ctx context.Context, id ID) (State, error)
	// Watch delivers the token, in decimal, when the lock is handed to the owner.
	// Any other message makes the waiter call Renew. Messages may be lost and the
	// channel may be nil, since waiters also poll.
	Watch(owner string) (wake <-chan string, stop func())
}

// An ID identifies a lock in a [Store].
type ID = struct {
	// Name is the request's.
	Name string
	// Hash stands for the key: 22 characters of base64url.
	Hash string
}

// A Claim is one attempt to hold one lock.
type Claim = struct {
	ID
	// Owner is unique to the attempt, in printable ASCII without spaces.
	Owner string
	// Permits is at least 1. A permit is free for this claim while the holders are
	// fewer than that, whatever they and the waiters asked for.
	Permits int
	// Lease is how long a held claim lasts unless renewed.
	Lease time.Duration
	// QueueLease is the same for a queued claim, and never above Lease.
	QueueLease time.Duration
	// MaxQueue is zero for a claim that will not wait.
	MaxQueue int
}

// Status says where a claim stands: one of the constants below.
type Status = locking.Status

// The places of a claim.
const (
	// Absent is a claim that was refused, was released or has lapsed.
	Absent Status = locking.Absent
	// Queued is a claim that waits for its turn.
	Queued Status = locking.Queued
	// Held is a claim that has a permit.
	Held Status = locking.Held
)

// A Place is a store's answer about one claim.
type Place = struct {
	Status Status
	// Token, for a held claim, is above zero and above that of every claim that
	// held the lock before, even if the store has since forgotten the lock.
	Token int64
	// Ahead is how many wait in front of a queued or refused claim.
	Ahead int
	// Age, for such a claim, is the time since the lock was last granted to
	// anyone. It only shapes retry hints, and may be left zero.
	Age time.Duration
}

// State is a snapshot of one lock.
type State = struct {
	// Holders is ordered by token.
	Holders []Entry
	// Queue is in order of arrival.
	Queue []Entry
}

// An Entry is a holder or a waiter.
type Entry = struct {
	// Owner begins with the host name and the process ID, each before a slash.
	Owner string
	// Token is zero for a waiter.
	Token int64
	// Permits is what the owner asked for.
	Permits int
	// Age is how long it has held, or waited.
	Age time.Duration
	// ExpiresIn is how long it lasts unless renewed.
	ExpiresIn time.Duration
}
