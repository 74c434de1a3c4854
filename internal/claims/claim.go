package claims

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/protoguard/protoguard/internal/ground/effect"
	"github.com/protoguard/protoguard/internal/ground/lease"
	"github.com/protoguard/protoguard/internal/redislink"
)

// A Claim is the right to run the function for a key. It is renewed until Complete, Fail,
// Release or Abandon ends it. Later calls of those do nothing.
type Claim struct {
	runner  *Runner
	ticket  Ticket
	key     string
	attempt int
	tx      *sql.Tx

	detached    context.Context // the caller's values, without its end
	ctx         claimContext
	cancel      context.CancelCauseFunc
	stopTimeout context.CancelFunc
	keeper      *lease.Keeper // nil in a transaction
	ended       atomic.Bool
}

func (r *Runner) newClaim(ctx context.Context, t Ticket, a answer, key string) *Claim {
	c := &Claim{runner: r, ticket: t, key: key, attempt: a.Attempt, detached: context.WithoutCancel(ctx)}
	ctx, c.stopTimeout = context.WithTimeout(c.detached, t.Timeout)
	ctx, c.cancel = context.WithCancelCause(ctx)
	c.ctx = claimContext{ctx, c}
	if r.txs != nil {
		c.tx = r.txs.Tx(t)
	} else {
		c.keeper = lease.Keep(lease.Terms{Sent: a.sent, Duration: t.Lease, Renew: c.renew, Lost: c.lose})
	}
	if r.calls.Track(c); r.revoked.Load() {
		c.revoke()
	}
	return c
}

// Context returns the context for the function, which outlives the caller's.
func (c *Claim) Context() context.Context { return &c.ctx }

// Run runs fn, and ends the claim in the way that fits how fn has ended.
func (c *Claim) Run(fn func(context.Context) ([]byte, error)) (Result, error) {
	defer c.Abandon()
	value, err := fn(c.Context())
	if effect.None(err) {
		c.Release()
		err = effect.Confine(err)
	} else if err == nil {
		err = c.Complete(value, nil)
	}
	if err != nil {
		return Result{}, err
	}
	return Result{Value: value, Attempt: c.attempt}, nil
}

// Complete stores the result, and in a [RedisStore] runs the sequel then, which may be nil.
// It fails only in a transaction. Any other failed write is repeated in the background.
func (c *Claim) Complete(result []byte, then *redislink.Sequel) error {
	if len(result) > c.runner.opts.MaxResultSize {
		return c.end(ResultDropped, nil, then)
	}
	return c.end(Completed, result, then)
}

// Fail stores a result that describes a failure. In a transaction it rolls back instead.
func (c *Claim) Fail(result []byte) {
	if c.tx != nil {
		c.Release()
	} else {
		_ = c.Complete(result, nil) // fails only in a transaction
	}
}

// Release frees the key after a run that had no effect.
func (c *Claim) Release() { _ = c.end(Absent, nil, nil) }

// Abandon records that the outcome is unknown.
func (c *Claim) Abandon() { _ = c.end(Abandoned, nil, nil) }

func (c *Claim) end(state State, result []byte, then *redislink.Sequel) error {
	if c.ended.Swap(true) {
		return nil
	}
	r := c.runner
	defer r.calls.Forget(c)
	defer c.stopTimeout()
	defer c.stopRenewal() // a large result may travel for longer than the lease lasts

	end := Ending{State: state, Attempt: c.attempt, Result: result}
	err := r.finish(c.detached, c.ticket, end, then)
	if err == nil {
		return nil
	}
	if c.tx == nil {
		r.backlog.add(c.ticket, end, nil)
		return nil
	}
	return Unavailable(err)
}

func (c *Claim) renew(ctx context.Context) (bool, error) { return c.runner.store.Renew(ctx, c.ticket) }

func (c *Claim) lose(cause error) {
	if !c.ended.Load() { // a renewal that follows the ending finds no claim
		c.cancel(fmt.Errorf("%w: %w", ErrClaimLost, cause))
	}
}

// A lost lease changes nothing here: the store decides whether a late result counts.
func (c *Claim) stopRenewal() {
	if c.keeper != nil {
		_ = c.keeper.Stop()
	}
}

func (c *Claim) revoke() {
	c.lose(errors.New("the runner is closed"))
	c.stopRenewal()
}

func (r *Runner) finish(ctx context.Context, t Ticket, end Ending, then *redislink.Sequel) error {
	applied, err := r.storeFinish(ctx, t, end, then)
	if err != nil || applied || !Finished(end.State) {
		return err
	}
	if r.txs != nil {
		return ErrClaimLost
	}
	r.opts.Logger.Warn("protoguard: an idempotent call finished after losing its key, so its result was not stored",
		"name", t.ID.Name, "attempt", end.Attempt)
	return nil
}
