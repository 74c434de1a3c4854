package locking

import (
	"errors"
	"fmt"
	"time"
)

// Package lock exports and documents these.
var (
	ErrBusy           = errors.New("lock: busy")
	ErrTooManyWaiters = errors.New("lock: too many waiters")
	ErrInvalid        = errors.New("lock: invalid request")
	ErrUnavailable    = errors.New("lock: store unavailable")
	ErrLost           = errors.New("lock: lease lost")
)

var (
	errClosed  = fmt.Errorf("%w: the Locker is closed", ErrUnavailable)
	errClosing = fmt.Errorf("%w: the Locker is closed", ErrLost)
)

// A BusyError is [ErrBusy] with a hint.
type BusyError struct {
	Name       string
	RetryAfter time.Duration
}

func (e *BusyError) Error() string {
	return fmt.Sprintf("lock: %q is busy; retry in %v", e.Name, e.RetryAfter)
}

// Unwrap returns [ErrBusy].
func (e *BusyError) Unwrap() error { return ErrBusy }

const minRetryAfter = 20 * time.Millisecond

// busy guesses that each turn ahead takes as long as the present one has so far,
// which makes retries against one long holder back off exponentially.
func busy(c Claim, p Place) error {
	turns := float64(p.Ahead/c.Permits + 1)
	guess := time.Duration(min(float64(p.Age)*turns, float64(c.Lease)))
	return &BusyError{Name: c.Name, RetryAfter: max(guess, minRetryAfter).Round(time.Millisecond)}
}

func unavailable(name string, cause error) error {
	return fmt.Errorf("%w: %q: %w", ErrUnavailable, name, cause)
}
