package claims

import (
	"errors"
	"fmt"
	"time"
)

// Package idempotency exports and documents these.
var (
	ErrInvalid         = errors.New("idempotency: invalid request")
	ErrKeyReused       = errors.New("idempotency: the key was used for a different request")
	ErrInProgress      = errors.New("idempotency: the first call with this key is still running")
	ErrTooManyWaiters  = errors.New("idempotency: too many duplicates are waiting")
	ErrOutcomeUnknown  = errors.New("idempotency: the outcome of the first call with this key is unknown")
	ErrResultNotStored = errors.New("idempotency: the first call with this key finished, but its result was not kept")
	ErrUnavailable     = errors.New("idempotency: the store is unavailable")
	ErrClaimLost       = errors.New("idempotency: the claim on the key was lost")
	ErrNotAbandoned    = errors.New("idempotency: the record is not abandoned")
)

// ErrStoreFull is how a store refuses a claim for which it has no room. Nothing needs undoing after it.
var ErrStoreFull = errors.New("the memory store is full")

var errClosed = fmt.Errorf("%w: the runner is closed", ErrUnavailable)

// An InProgressError refuses a duplicate of a call that is still running.
type InProgressError struct {
	RetryAfter time.Duration
	// Crowded says that the duplicate could not wait, because too many others do.
	Crowded bool
}

func (e *InProgressError) Error() string {
	if e.Crowded {
		return ErrInProgress.Error() + ", and too many duplicates are waiting"
	}
	return ErrInProgress.Error()
}

// Is matches [ErrInProgress], and [ErrTooManyWaiters] if the call could not wait.
func (e *InProgressError) Is(target error) bool {
	return target == ErrInProgress || e.Crowded && target == ErrTooManyWaiters
}

// A MismatchError refuses a request whose key has a record with another fingerprint.
// It carries the record, since the caller may know how to compare the two.
type MismatchError struct {
	Err    error // ErrKeyReused or ErrOutcomeUnknown
	Record Record
}

func (e *MismatchError) Error() string { return e.Err.Error() }
func (e *MismatchError) Unwrap() error { return e.Err }

// Unavailable wraps a store's failure in [ErrUnavailable].
func Unavailable(cause error) error { return fmt.Errorf("%w: %w", ErrUnavailable, cause) }
