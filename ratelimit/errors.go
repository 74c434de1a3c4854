package ratelimit

import "github.com/protoguard/protoguard/internal/limiter"

// Errors to test for with [errors.Is].
var (
	// ErrInvalid marks a rule or a cost that is out of bounds.
	ErrInvalid = limiter.ErrInvalid
	// ErrUnavailable marks every [StoreError].
	ErrUnavailable = limiter.ErrUnavailable
	// ErrOverloaded marks a [StoreError] of a Redis that is up, but for which the call has waited too long.
	ErrOverloaded = limiter.ErrOverloaded
	// ErrLimited is how [Limiter.Wait] refuses.
	ErrLimited = limiter.ErrLimited
	// ErrMeterClosed is the error of a Spend on a [Meter] that is closed.
	ErrMeterClosed = limiter.ErrMeterClosed
)

// A StoreError reports that a rule's store failed. Its fields are Rule and Err, the store's own error.
type StoreError = limiter.StoreError
