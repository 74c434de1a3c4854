// Package effect reads and writes an error's claim that its call changed nothing.
package effect

import (
	"errors"
	"slices"
)

// ErrNone is idempotency.ErrNoEffect.
var ErrNone = errors.New("idempotency: the call had no effect")

// Mark returns err as an error that also matches [ErrNone], with the same text.
func Mark(err error) error { return &markedError{err} }

type markedError struct{ error }

func (e *markedError) Unwrap() error      { return e.error }
func (*markedError) Is(target error) bool { return target == ErrNone }

// Confine returns err as an error for which [None] is false, though errors.Is finds
// all that it did. That an inner call changed nothing says nothing of the function
// that made the call and passes its error on.
func Confine(err error) error { return &confinedError{err} }

type confinedError struct{ error }

func (e *confinedError) Unwrap() error { return e.error }

// None is errors.Is(err, ErrNone), except that it does not look inside a confined error.
func None(err error) bool {
	if _, confined := err.(*confinedError); confined || err == nil { //nolint:errorlint // this is the walk
		return false
	}
	if e, ok := err.(interface{ Is(error) bool }); err == ErrNone || ok && e.Is(ErrNone) { //nolint:errorlint // likewise
		return true
	}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return slices.ContainsFunc(joined.Unwrap(), None)
	}
	return None(errors.Unwrap(err))
}
