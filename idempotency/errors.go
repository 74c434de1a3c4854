package idempotency

import (
	"errors"
	"fmt"
	"time"

	"github.com/protoguard/protoguard/internal/ground/effect"
	"github.com/protoguard/protoguard/internal/redislink"
)

// Reasons for which a call neither ran nor was replayed. Test with [errors.Is].
var (
	// ErrInvalid means that the Request is malformed.
	ErrInvalid = errors.New("idempotency: invalid request")
	// ErrKeyReused means that the key belongs to a request with another fingerprint.
	ErrKeyReused = errors.New("idempotency: the key was used for a different request")
	// ErrInProgress means that the first call is still running. It comes as an
	// [*InProgressError].
	ErrInProgress = errors.New("idempotency: the first call with this key is still running")
	// ErrTooManyWaiters means that the first call is still running and that
	// [Options.MaxWaiters] duplicates are waiting already. It comes inside an
	// [*InProgressError], so it also matches ErrInProgress.
	ErrTooManyWaiters = errors.New("idempotency: too many duplicates are waiting")
	// ErrOutcomeUnknown means that the first call ended without a result, or that
	// its record is unreadable. It may have had its effect.
	ErrOutcomeUnknown = errors.New("idempotency: the outcome of the first call with this key is unknown")
	// ErrResultNotStored means that the first call finished, but only that fact was kept.
	ErrResultNotStored = errors.New("idempotency: the first call with this key finished, but its result was not kept")
	// ErrUnavailable means that the store failed or the Runner is closed. It wraps
	// the cause. A retry with the same key is safe.
	ErrUnavailable = errors.New("idempotency: the store is unavailable")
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
var ErrClaimLost = errors.New("idempotency: the claim on the key was lost")

// ErrNotAbandoned is the answer of [Runner.Resolve] for any other record.
var ErrNotAbandoned = errors.New("idempotency: the record is not abandoned")

var (
	errClosed = fmt.Errorf("%w: the runner is closed", ErrUnavailable)
	errFull   = errors.New("the memory store is full")
)

// An InProgressError refuses a duplicate of a call that is still running.
type InProgressError struct {
	// RetryAfter is when to ask again. It is always positive.
	RetryAfter time.Duration

	crowded bool
}

func (e *InProgressError) Error() string {
	if e.crowded {
		return ErrInProgress.Error() + ", and too many duplicates are waiting"
	}
	return ErrInProgress.Error()
}

// Is matches [ErrInProgress], and [ErrTooManyWaiters] if the call could not wait.
func (e *InProgressError) Is(target error) bool {
	return target == ErrInProgress || e.crowded && target == ErrTooManyWaiters
}

func unavailable(cause error) error { return fmt.Errorf("%w: %w", ErrUnavailable, cause) }
