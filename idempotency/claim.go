package idempotency

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/protoguard/protoguard/internal/ground/lease"
	"github.com/protoguard/protoguard/internal/redislink"
)

// A Claim is the right to run the function for a key. It is renewed until one of
// Complete, Fail, Release and Abandon ends it; later calls of those do nothing.
// Each makes one call to the store, whatever became of the caller's context.
//
//	claim, replay, err := runner.Begin(ctx, req)
//	if claim == nil {
//		return replay.Value, err
//	}
//	defer claim.Abandon() // in case of a panic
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

// Context returns the context for the function. It has the values of Begin's
// context and those that [Key], [Attempt] and [Tx] read. It outlives the caller:
// it ends after [Request.Timeout], when the claim ends, or with a cause that
// matches [ErrClaimLost].
func (c *Claim) Context() context.Context { return &c.ctx }

// Complete stores the result. If the store fails, the write is repeated in the
// background, the key stays taken, and Complete returns nil: the effect has
// happened, so the caller should have the result.
//
// Only a [TxStore] makes it return an error, which matches [ErrUnavailable]: the
// commit failed or was not confirmed, and the result must not reach the caller.
func (c *Claim) Complete(result []byte) error { return c.complete(result, nil) }

func (c *Claim) complete(result []byte, then *redislink.Sequel) error {
	if len(result) > c.runner.opts.MaxResultSize {
		return c.end(ResultDropped, nil, then)
	}
	return c.end(Completed, result, then)
}

// Fail is Complete for a result that describes the function's failure. With a
// [TxStore] it rolls back instead, so that nothing is kept and a retry runs. For
// a failure that the end of [Claim.Context] caused, use Abandon.
func (c *Claim) Fail(result []byte) {
	if c.tx != nil {
		c.Release()
	} else {
		_ = c.Complete(result) // fails only in a transaction
	}
}

// Release says that this run had no effect, and frees the key. A key that was
// abandoned before this run is abandoned again. A [TxStore] rolls back.
func (c *Claim) Release() { _ = c.end(Absent, nil, nil) }

// Abandon says that the outcome is unknown, as after a panic. A [TxStore] rolls
// back, which frees the key.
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
	return unavailable(err)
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
	if err != nil || applied || !end.State.finished() {
		return err
	}
	if r.txs != nil {
		return ErrClaimLost
	}
	r.opts.Logger.Warn("protoguard: an idempotent call finished after losing its key, so its result was not stored",
		"name", t.ID.Name, "attempt", end.Attempt)
	return nil
}
