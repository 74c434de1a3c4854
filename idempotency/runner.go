package idempotency

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/ground/drain"
	"github.com/protoguard/protoguard/internal/ground/effect"
	"github.com/protoguard/protoguard/internal/ground/retry"
	"github.com/protoguard/protoguard/internal/ground/waitroom"
	"github.com/protoguard/protoguard/internal/redislink"
)

// Options configures a [Runner]. A field that is not positive takes its default.
type Options struct {
	// MaxResultSize is the largest result that is kept. A larger one reaches its
	// own caller, and duplicates get [ErrResultNotStored]. Default 4 MiB.
	MaxResultSize int
	// MaxWaiters bounds the duplicates that wait in this Runner, of which one key
	// may have four fifths. Default 10,000.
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
type Runner struct {
	store Store
	txs   TxStore // store, if it is one
	opts  Options

	closing   chan struct{} // closed when Close begins
	closeOnce sync.Once
	calls     drain.Set[*Claim] // those inside Begin, and the open claims
	revoked   atomic.Bool       // Close has stopped waiting for them
	backlog   backlog

	mu      sync.Mutex
	queues  map[queueKey]*queue
	waiters *waitroom.Room[[16]byte]
}

// New returns a Runner on store. Close the Runner before the store.
func New(store Store, opts Options) *Runner {
	opts.MaxResultSize = positiveOr(opts.MaxResultSize, 4<<20)
	opts.MaxWaiters = positiveOr(opts.MaxWaiters, 10_000)
	opts.RetryFor = positiveOr(opts.RetryFor, 5*time.Minute)
	opts.CloseTimeout = positiveOr(opts.CloseTimeout, 5*time.Second)
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	r := &Runner{
		store:   store,
		opts:    opts,
		closing: make(chan struct{}),
		queues:  map[queueKey]*queue{},
		waiters: waitroom.New[[16]byte](opts.MaxWaiters),
	}
	r.txs, _ = store.(TxStore)
	r.backlog.runner, r.backlog.retries, r.backlog.writes = r, retry.NewPool(), map[[16]byte][]*write{}
	return r
}

func positiveOr[T int | time.Duration](value, fallback T) T { return cmp.Or(max(value, 0), fallback) }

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
	claim, replay, err := r.Begin(ctx, req)
	if claim == nil {
		return replay, err
	}
	defer claim.Abandon()

	value, err := fn(claim.Context())
	if effect.None(err) {
		claim.Release()
		err = effect.Confine(err)
	} else if err == nil {
		err = claim.Complete(value)
	}
	if err != nil {
		return Result{}, err
	}
	return Result{Value: value, Attempt: claim.attempt}, nil
}

// Begin returns one of three things: a Claim, which the caller must end; the
// Result of an earlier call, for which it may wait; or an error.
//
// The error is ctx's, or matches [ErrInvalid], [ErrKeyReused], [ErrInProgress],
// [ErrOutcomeUnknown], [ErrResultNotStored] or [ErrUnavailable].
func (r *Runner) Begin(ctx context.Context, req Request) (*Claim, Result, error) {
	return r.begin(ctx, req, nil)
}

func (r *Runner) begin(ctx context.Context, req Request, then *redislink.Sequel) (*Claim, Result, error) {
	t, err := req.ticket()
	if err != nil {
		return nil, Result{}, err
	}
	wait := cmp.Or(req.Wait, defaultWait)
	if !r.calls.Enter() {
		return nil, Result{}, errClosed
	}
	var claim *Claim
	defer func() {
		if claim == nil { // otherwise the call lasts until the claim ends
			r.calls.Leave()
		}
	}()

	// Where duplicates wait already, one of them is asking the store for all.
	a := answer{Record: Record{State: Running}}
	if wait < 0 || !r.hasWaiters(t) {
		a = r.tryClaim(ctx, t, then)
	}
	if wait > 0 && a.mustWait(t) {
		a = r.wait(ctx, t, wait)
	}
	if a.granted {
		claim = r.newClaim(ctx, t, a, cmp.Or(req.PlainKey, req.Key))
		return claim, Result{}, nil
	}
	replay, err := a.replay(t)
	return nil, replay, err
}

// hasWaiters reports whether duplicates of a call are waiting in this Runner.
func (r *Runner) hasWaiters(t Ticket) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.queues[queueKeyOf(t)] != nil
}

// tryClaim asks the store for the key, once.
func (r *Runner) tryClaim(ctx context.Context, t Ticket, then *redislink.Sequel) answer {
	if err := ctx.Err(); err != nil {
		return answer{err: err}
	}
	a := answer{sent: time.Now()}
	// What this process still owes the key comes first, or the record would mislead.
	err := r.backlog.flush(ctx, t.ID)
	if err == nil {
		if a.Record, a.granted, err = r.storeClaim(ctx, t, then); err == nil {
			return a
		}
		// The claim may have been made all the same, and nobody would ever end it.
		if r.txs == nil && !errors.Is(err, redislink.ErrNotSent) && !errors.Is(err, errFull) {
			r.backlog.add(t, Ending{State: Absent}, then)
		}
	}
	if ctx.Err() != nil {
		return answer{err: ctx.Err()}
	}
	return answer{err: unavailable(err)}
}
