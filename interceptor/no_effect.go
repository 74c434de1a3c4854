package interceptor

import (
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/internal/ground/effect"
)

// NoEffect marks a handler's error as one after which nothing has changed. That
// frees the call's idempotency key, so a retry runs the handler again.
//
// The result wraps both err and [idempotency.ErrNoEffect]. Callers get err's own
// code, message and details, over gRPC and Connect alike. NoEffect(nil) is nil.
func NoEffect(err error) error {
	if err == nil {
		return nil
	}
	return keepStatus(effect.Mark(err), err)
}

// confine hides the mark of [NoEffect] on an error that Do returns. It speaks only for Do's own
// function, and must not free the key of the handler that called Do.
func confine(err error) error {
	if !effect.None(err) {
		return err
	}
	return keepStatus(effect.Confine(err), err)
}

type hasStatus interface{ GRPCStatus() *status.Status }

// keepStatus gives wrapper the status of the error that it wraps. gRPC would find the
// code anyway, but would send all of the wrapper's text as the message.
func keepStatus(wrapper, wrapped error) error {
	if st, ok := wrapped.(hasStatus); ok {
		return &wrappedStatusError{wrapper, st}
	}
	return wrapper
}

type wrappedStatusError struct {
	error
	hasStatus
}

func (e *wrappedStatusError) Unwrap() error { return e.error }
