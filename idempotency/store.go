package idempotency

import (
	"context"
	"database/sql"
	"time"

	"github.com/protoguard/protoguard/internal/claims"
)

// A Store keeps records. Programs call a [Runner]; this interface is for those
// who write a store, and package idempotencytest checks one.
//
// Each method is atomic, safe for concurrent use, harmless to repeat with the
// same arguments, and returns within a timeout of the store's own. Time comes
// from the store's clock. A store copies the bytes that it takes and returns.
type Store interface {
	// Claim grants the key to t if it has no record, if t holds it already, or if
	// t.RerunAbandoned and the record is Abandoned with t's fingerprint; that last
	// case raises Attempt by one. A granted record is Running, becomes Abandoned
	// after t.Lease, and expires t.TTL after that. Either way Claim returns the
	// record as it now stands.
	Claim(ctx context.Context, t Ticket) (record Record, granted bool, err error)
	// Renew starts t's lease again. It reports false if t's claim has ended or
	// has been replaced.
	Renew(ctx context.Context, t Ticket) (held bool, err error)
	// Finish ends t's claim, and reports whether the record says so afterwards.
	// end.State is one of:
	//
	//   - Completed or ResultDropped: the record takes that state, end.Attempt and
	//     end.Result for t.TTL. This also fills in a key that has no record, or an
	//     Abandoned one with t's fingerprint, but never touches any other.
	//   - Abandoned: if t holds the claim, its lease ends now.
	//   - Absent: if t holds the claim, the record is removed; or, where an
	//     earlier attempt may have had an effect, it becomes Abandoned again.
	Finish(ctx context.Context, t Ticket, end Ending) (applied bool, err error)
	// Watch signals on wake, until stop is called, when a claim that refused a
	// Watching ticket has ended. The values mean nothing and may be lost. A store
	// that cannot notify returns a nil channel, and is polled faster.
	Watch(id ID) (wake <-chan string, stop func())
	// Get returns the record, which may be Absent.
	Get(ctx context.Context, id ID) (Record, error)
	// Delete removes the record unless it is Running, and reports whether the key is free.
	Delete(ctx context.Context, id ID) (free bool, err error)
}

// A TxStore makes each claim a transaction. Finish commits it for Completed and
// ResultDropped, and otherwise rolls it back, which leaves no record. Such a
// claim is never renewed or abandoned, and a failed Finish is not repeated.
type TxStore interface {
	Store
	// Tx returns the transaction of a granted ticket.
	Tx(t Ticket) *sql.Tx
}

// An ID names a record.
type ID = struct {
	// Name is the request's.
	Name string
	// Hash covers the request's Name, Scope and Key, so it is unique by itself.
	Hash [16]byte
}

// A Ticket is one call's request for a key.
type Ticket = struct {
	ID ID
	// Token is random, and tells this call from every other.
	Token [16]byte
	// Fingerprint is a hash of the request's.
	Fingerprint [16]byte
	// TTL, Lease, Timeout and RerunAbandoned are the request's, with defaults filled in.
	TTL, Lease, Timeout time.Duration
	RerunAbandoned      bool
	// Watching says that the caller has called [Store.Watch] and will wait.
	Watching bool
	// FingerprintVersion is the request's. A store may keep it for [Record], and never compares it.
	FingerprintVersion uint32
}

// An Ending is how a claim ends. See [Store.Finish].
type Ending = struct {
	State   State
	Attempt int
	Result  []byte
}

// A Record is what a store knows about a key.
type Record = struct {
	State State
	// Fingerprint is that of the ticket that made the record. It is zero where the
	// store cannot see it, as in another's open transaction.
	Fingerprint [16]byte
	// Attempt counts the key's claims, from 1.
	Attempt int
	// Result is set when the State is Completed.
	Result []byte
	// LeaseLeft is the time until a Running record is Abandoned, or zero if unknown.
	LeaseLeft time.Duration
	// FingerprintVersion is that of the ticket that last wrote the record, or zero
	// if the store does not keep it.
	FingerprintVersion uint32
}

// A State is a stage in a record's life: one of the constants below. It prints as a word.
type State = claims.State

// The states of a [Record].
const (
	// Absent means that there is no record: the key is free.
	Absent State = claims.Absent
	// Running means that a call holds the claim.
	Running State = claims.Running
	// Abandoned means that the call crashed, panicked or lost its lease.
	Abandoned State = claims.Abandoned
	// Completed means that the result is stored.
	Completed State = claims.Completed
	// ResultDropped means that the call finished, but its result was not kept.
	ResultDropped State = claims.ResultDropped
	// Unreadable means that the record is damaged or in an unknown format. Only
	// its expiry or a deletion frees the key.
	Unreadable State = claims.Unreadable
)
