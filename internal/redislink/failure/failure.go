// Package failure has the errors that the link and its parts share, and tells Redis's refusals apart.
package failure

import (
	"errors"
	"fmt"

	"github.com/redis/go-redis/v9"
)

var (
	// ErrNotSent marks a failure after which the call has certainly not run. After
	// any other failure it may have.
	ErrNotSent = errors.New("not sent to Redis")
	// ErrOverloaded marks a call that waited too long for a Redis that is up.
	ErrOverloaded = errors.New("the way to Redis is overloaded")
	// ErrUnsupported marks a deployment on which no answer could be trusted.
	ErrUnsupported = errors.New("this Redis deployment is not supported")
	// ErrClosed is the failure of every call after Close.
	ErrClosed = errors.New("the store is closed")
)

// Overloaded returns an [ErrOverloaded] that says why.
func Overloaded(why string) error { return fmt.Errorf("%w: %s", ErrOverloaded, why) }

// NotSent marks cause with [ErrNotSent], unless it has that mark.
func NotSent(cause error) error {
	if errors.Is(cause, ErrNotSent) {
		return cause
	}
	return fmt.Errorf("%w: %w", ErrNotSent, cause)
}

// IsReply reports whether Redis itself sent the error, and so is reachable.
func IsReply(err error) bool {
	_, ok := errors.AsType[redis.Error](err)
	return ok
}

// IsCrossSlot reports whether Redis refused a command because its keys lie in different slots.
func IsCrossSlot(err error) bool { return redis.HasErrorPrefix(err, "CROSSSLOT") }

// IsRedirect reports whether Redis has sent a command on to another node.
func IsRedirect(err error) bool {
	_, moved := redis.IsMovedError(err)
	_, ask := redis.IsAskError(err)
	return moved || ask
}

// IsMigration reports whether Redis turned a command away because of its slot alone.
func IsMigration(err error) bool { return redis.IsTryAgainError(err) || IsRedirect(err) }
