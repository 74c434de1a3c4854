package idempotency

import (
	"time"

	"github.com/protoguard/protoguard/internal/claims"
)

// NoWait is the [Request.Wait] that refuses a duplicate of a running call at once.
const NoWait time.Duration = claims.NoWait

// A Request names one operation. Only Key is required. Durations other than
// Wait lie between 1ms and 3660 days; zero takes the default.
type Request struct {
	// Name is the kind of operation, such as a method's full name: at most 1024
	// bytes. Stores keep it as it is, so it must not come from a caller.
	Name string
	// Scope says whose key it is, such as a user. Stores see only a hash of it.
	Scope string
	// Key is any non-empty bytes. Stores see only a hash of it. Requests are
	// duplicates when their Name, Scope and Key are all equal.
	Key string
	// Fingerprint is what a duplicate must repeat, such as the request's body.
	Fingerprint []byte
	// FingerprintVersion, unless zero, numbers the way in which Fingerprint is made.
	// Change it when that changes: a record with another version and fingerprint then
	// gives [ErrOutcomeUnknown], not [ErrKeyReused]. The memory and Redis stores keep it.
	FingerprintVersion uint32

	// TTL is how long the record is kept once the call has ended. Default 24h.
	TTL time.Duration
	// Wait is how long a duplicate waits for the running call. Zero means the
	// default, 10s; [NoWait] means not at all.
	Wait time.Duration
	// Lease is how long a claim lasts without renewal. Default 10s.
	Lease time.Duration
	// Timeout is the function's deadline, in place of its caller's. Default 60s.
	Timeout time.Duration
	// RerunAbandoned runs the function again where the answer would be
	// [ErrOutcomeUnknown] because an earlier run left no result.
	RerunAbandoned bool
}

// A Result is what the function returned.
type Result struct {
	Value []byte
	// Replayed says that Value comes from an earlier call.
	Replayed bool
	// Attempt is the number of the run that produced Value, from 1.
	Attempt int
}

func (r *Request) forRunner() claims.Request {
	return claims.Request{
		Name: r.Name, Scope: r.Scope, Key: r.Key, Fingerprint: r.Fingerprint, FingerprintVersion: r.FingerprintVersion,
		TTL: r.TTL, Wait: r.Wait, Lease: r.Lease, Timeout: r.Timeout, RerunAbandoned: r.RerunAbandoned,
	}
}
