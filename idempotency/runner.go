package idempotency

import (
	"context"
	"log/slog"
	"time"

	"github.com/protoguard/protoguard/internal/claims"
)

// Options configures a [Runner]. A field that is not positive takes its default.
type Options struct {
	// MaxResultSize is the largest result that is kept. A larger one reaches its
	// own caller, and duplicates get [ErrResultNotStored]. Default 4 MiB.
	MaxResultSize int
	// MaxWaiters bounds the duplicates that wait in this Runner. The duplicates of
	// one key may take four fifths of those places. Default 10,000.
	MaxWaiters int
	// RetryFor is how long a write that the store failed to take is tried again
	// in the background. Default 5 minutes.
	RetryFor time.Duration
	// CloseTimeout is how long Close waits for running calls and for those
	// writes. Default 5s.
	CloseTimeout time.Duration
	// Logger hears of results that were lost. Default: [slog.Default].
	Logger *slog.Logger
}

// A Runner runs functions once for a key. It is safe for concurrent use.
type Runner struct{ runner *claims.Runner }

// New returns a Runner on store. Close the Runner before the store.
func New(store Store, opts Options) *Runner {
	return &Runner{runner: claims.New(store, claims.Options(opts))}
}

// Do runs fn unless it has run for req's key, and returns the first result.
//
// fn runs in the calling goroutine, with the context that [Claim.Context]
// describes. If it returns no error, its result is stored. An error is returned
// and never stored: if it wraps [ErrNoEffect] the key is free again, and
// after any other error or a panic the key is abandoned, since fn may have had its
// effect. To replay a failure, encode it in the result. With a [TxStore], any
// error or panic rolls back and frees the key.
//
// The returned error still matches ErrNoEffect, but frees no other key: a function
// or a handler that passes it on may have had an effect of its own.
//
// Other errors are those of [Runner.Begin] and [Claim.Complete].
func (r *Runner) Do(ctx context.Context, req Request, fn func(context.Context) ([]byte, error)) (Result, error) {
	claim, replay, err := r.runner.Begin(ctx, req.forRunner(), nil)
	if claim == nil {
		return Result(replay), exportError(err)
	}
	result, err := claim.Run(fn)
	return Result(result), err
}

// Begin returns one of three things: a Claim, which the caller must end; the
// Result of an earlier call, for which it may wait; or an error.
//
// The error is ctx's, or matches [ErrInvalid], [ErrKeyReused], [ErrInProgress],
// [ErrOutcomeUnknown], [ErrResultNotStored] or [ErrUnavailable].
func (r *Runner) Begin(ctx context.Context, req Request) (*Claim, Result, error) {
	claim, replay, err := r.runner.Begin(ctx, req.forRunner(), nil)
	if claim == nil {
		return nil, Result(replay), exportError(err)
	}
	return &Claim{claim: claim}, Result{}, nil
}

// Inspect returns the record for req's Name, Scope and Key, and changes nothing.
func (r *Runner) Inspect(ctx context.Context, req Request) (Record, error) {
	return r.runner.Inspect(ctx, req.forRunner())
}

// Resolve stores result for an abandoned call that proves to have had its effect.
// Retries of the original request then get it, for req.TTL; req.Fingerprint is
// not needed. For a record in any other state the error matches [ErrNotAbandoned].
func (r *Runner) Resolve(ctx context.Context, req Request, result []byte) error {
	return r.runner.Resolve(ctx, req.forRunner(), result)
}

// Delete frees the key, so that the next call with it runs. While a call is
// running it changes nothing, and the error matches [ErrInProgress].
func (r *Runner) Delete(ctx context.Context, req Request) error {
	return exportError(r.runner.Delete(ctx, req.forRunner()))
}

// Close refuses new calls, ends the waits of duplicates, and waits up to
// [Options.CloseTimeout] for running calls and for results that are not yet
// stored. It then cancels what is left and says so in its error. It does not
// close the store.
func (r *Runner) Close() error { return r.runner.Close() }
