package lock

import (
	"time"

	"github.com/protoguard/protoguard/internal/locking"
	"github.com/protoguard/protoguard/internal/redislink"
)

// Match these with [errors.Is]. No error of this package holds a key.
var (
	// ErrBusy means that others held the lock for all of [Request.Wait]. The
	// error is a [*BusyError].
	ErrBusy = locking.ErrBusy
	// ErrTooManyWaiters means that the lock is taken and a bound in [Options]
	// left no room to wait for it.
	ErrTooManyWaiters = locking.ErrTooManyWaiters
	// ErrInvalid means that the [Request] is wrong, and a retry will not help.
	ErrInvalid = locking.ErrInvalid
	// ErrUnavailable means that the store failed or the Locker is closed. The
	// caller holds nothing. The error's text includes the store's.
	ErrUnavailable = locking.ErrUnavailable
	// ErrOverloaded comes with ErrUnavailable where Redis is up, but the call has
	// waited too long for it.
	ErrOverloaded = redislink.ErrOverloaded
	// ErrLost is the [context.Cause] of a lease's context when the lock may soon
	// be, or already is, another's.
	ErrLost = locking.ErrLost
)

// A BusyError is [ErrBusy] with a hint.
type BusyError struct {
	// Name is the lock's.
	Name string
	// RetryAfter, always above zero, is an estimate that grows with the queue and
	// with the time since the lock last changed hands. It reserves nothing.
	RetryAfter time.Duration
}

func (e *BusyError) Error() string { return (*locking.BusyError)(e).Error() }

// Unwrap returns [ErrBusy].
func (e *BusyError) Unwrap() error { return ErrBusy }
