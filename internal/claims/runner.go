// Package claims runs a function once for an idempotency key. A Runner claims the key
// in a Store, renews the claim while the function runs, makes duplicates wait, and
// stores the result.
//
// Package idempotency is its public face, and documents what callers may rely on. The
// engine uses it directly, to have a call's locks travel in the scripts of its claim.
package claims

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/ground/drain"
	"github.com/protoguard/protoguard/internal/ground/retry"
	"github.com/protoguard/protoguard/internal/ground/waitroom"
	"github.com/protoguard/protoguard/internal/redislink"
)

// Options is idempotency.Options.
type Options struct {
	MaxResultSize, MaxWaiters int
	RetryFor, CloseTimeout    time.Duration
	Logger                    *slog.Logger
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

// Begin returns a Claim, which the caller must end, or an earlier call's Result, or an error.
// In a [RedisStore], the sequel then runs if the first try wins the key. It may be nil.
func (r *Runner) Begin(ctx context.Context, req Request, then *redislink.Sequel) (*Claim, Result, error) {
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

	// If duplicates are waiting already, one of them is asking the store for them all.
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
	// An ending that this process has failed to store goes first, or the record would be out of date.
	err := r.backlog.flush(ctx, t.ID)
	if err == nil {
		if a.Record, a.granted, err = r.storeClaim(ctx, t, then); err == nil {
			return a
		}
		// The claim may have been made all the same, and nobody would ever end it.
		if r.txs == nil && !errors.Is(err, redislink.ErrNotSent) && !errors.Is(err, ErrStoreFull) {
			r.backlog.add(t, Ending{State: Absent}, then)
		}
	}
	if ctx.Err() != nil {
		return answer{err: ctx.Err()}
	}
	return answer{err: Unavailable(err)}
}

// A Load is what a Runner holds for single keys. At rest all of it is zero.
type Load struct {
	Claims          int // that have not ended
	Waiters, Queues int // duplicates, and the running calls that they wait for
	// The keys with an ending that the store has failed to take, and the size of the results in those.
	UnstoredKeys, UnstoredBytes int
}

// Load returns what r holds now.
func (r *Runner) Load() Load {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.backlog.mu.Lock()
	defer r.backlog.mu.Unlock()
	return Load{
		Claims: len(r.calls.Members()), Waiters: r.waiters.Len(), Queues: len(r.queues),
		UnstoredKeys: len(r.backlog.writes), UnstoredBytes: r.backlog.bytes,
	}
}
