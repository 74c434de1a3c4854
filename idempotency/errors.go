package idempotency

import (
	"errors"
	"time"

	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/ground/effect"
	"github.com/protoguard/protoguard/internal/redislink"
)

// Reasons for which a call neither ran nor was replayed. Test with [errors.Is].
var (
	// ErrInvalid means that the Request is malformed.
	ErrInvalid = claims.ErrInvalid
	// ErrKeyReused means that the key belongs to a request with another fingerprint.
	ErrKeyReused = claims.ErrKeyReused
	// ErrInProgress means that the first call is still running. It comes as an
	// [*InProgressError].
	ErrInProgress = claims.ErrInProgress
	// ErrTooManyWaiters means that the first call is still running and that
	// [Options.MaxWaiters] duplicates are waiting already. It comes inside an
	// [*InProgressError], so it also matches ErrInProgress.
	ErrTooManyWaiters = claims.ErrTooManyWaiters
	// ErrOutcomeUnknown means that the first call ended without a result, or that
	// its record is unreadable. It may have had its effect.
	ErrOutcomeUnknown = claims.ErrOutcomeUnknown
	// ErrResultNotStored means that the first call finished, but only that fact was kept.
	ErrResultNotStored = claims.ErrResultNotStored
	// ErrUnavailable means that the store failed or the Runner is closed. It wraps
	// the cause. A retry with the same key is safe.
	ErrUnavailable = claims.ErrUnavailable
	// ErrOverloaded comes with ErrUnavailable where Redis is up, but the call has
	// waited too long for it.
	ErrOverloaded = redislink.ErrOverloaded
)

// ErrNoEffect is for a guarded handler, or the function given to [Runner.Do], to wrap
// in its error. It says that the function changed nothing, which frees the key.
// interceptor.NoEffect wraps it without changing what the handler's caller gets.
var ErrNoEffect = effect.ErrNone

// ErrClaimLost is the [context.Cause] of a function's context once its claim
// could not be renewed, was taken over, or outlived the Runner.
var ErrClaimLost = claims.ErrClaimLost

// ErrNotAbandoned is the answer of [Runner.Resolve] for any other record.
var ErrNotAbandoned = claims.ErrNotAbandoned

// An InProgressError refuses a duplicate of a call that is still running.
type InProgressError struct {
	// RetryAfter is when to ask again. It is always positive.
	RetryAfter time.Duration

	crowded bool
}

func (e *InProgressError) Error() string { return e.internal().Error() }

// Is matches [ErrInProgress], and [ErrTooManyWaiters] if the call could not wait.
func (e *InProgressError) Is(target error) bool { return e.internal().Is(target) }

func (e *InProgressError) internal() *claims.InProgressError {
	return &claims.InProgressError{RetryAfter: e.RetryAfter, Crowded: e.crowded}
}

// exportError gives a refusal the type that this package documents.
func exportError(err error) error {
	if running, ok := errors.AsType[*claims.InProgressError](err); ok {
		return &InProgressError{RetryAfter: running.RetryAfter, crowded: running.Crowded}
	}
	return err
}
