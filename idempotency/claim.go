package idempotency

import (
	"context"
	"database/sql"

	"github.com/protoguard/protoguard/internal/claims"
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
type Claim struct{ claim *claims.Claim }

// Context returns the context for the function. It has the values of Begin's
// context and those that [Key], [Attempt] and [Tx] read. It outlives the caller:
// it ends after [Request.Timeout], when the claim ends, or with a cause that
// matches [ErrClaimLost].
func (c *Claim) Context() context.Context { return c.claim.Context() }

// Complete stores the result. If the store fails, the write is repeated in the
// background, the key stays taken, and Complete returns nil: the effect has
// happened, so the caller should have the result.
//
// Only a [TxStore] makes it return an error, which matches [ErrUnavailable]: the
// commit failed or was not confirmed, and the result must not reach the caller.
func (c *Claim) Complete(result []byte) error { return c.claim.Complete(result, nil) }

// Fail is Complete for a result that describes the function's failure. With a
// [TxStore] it rolls back instead, so that nothing is kept and a retry runs. For
// a failure that the end of [Claim.Context] caused, use Abandon.
func (c *Claim) Fail(result []byte) { c.claim.Fail(result) }

// Release says that this run had no effect, and frees the key. A key that was
// abandoned before this run is abandoned again. A [TxStore] rolls back.
func (c *Claim) Release() { c.claim.Release() }

// Abandon says that the outcome is unknown, as after a panic. A [TxStore] rolls
// back, which frees the key.
func (c *Claim) Abandon() { c.claim.Abandon() }

// Key returns the idempotency key of the call that ctx belongs to, to pass to
// other services, or "" if there is none. It is unique only within the
// request's Name and Scope.
func Key(ctx context.Context) string { return claims.Key(ctx) }

// Attempt returns 1 in a key's first run, more when an abandoned key is run
// again, and 0 outside an idempotent call.
func Attempt(ctx context.Context) int { return claims.Attempt(ctx) }

// Tx returns the transaction in which the call's result will be stored, or nil
// if the call has no key or its store is not a [TxStore]. Write through it, and
// leave the commit or rollback to the Runner.
func Tx(ctx context.Context) *sql.Tx { return claims.Tx(ctx) }
