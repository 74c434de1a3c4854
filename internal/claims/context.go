package claims

import (
	"cmp"
	"context"
	"database/sql"
)

type claimKey struct{}

// claimContext is [context.WithValue] without an allocation of its own.
type claimContext struct {
	context.Context
	claim *Claim
}

func (c *claimContext) Value(key any) any {
	if key == (claimKey{}) {
		return c.claim
	}
	return c.Context.Value(key)
}

// noClaim stands in outside an idempotent call.
var noClaim Claim

func claimOf(ctx context.Context) *Claim {
	c, _ := ctx.Value(claimKey{}).(*Claim)
	return cmp.Or(c, &noClaim)
}

// Key returns the key of ctx's claim, or "".
func Key(ctx context.Context) string { return claimOf(ctx).key }

// Attempt returns the number of the run that ctx's claim is for, or 0.
func Attempt(ctx context.Context) int { return claimOf(ctx).attempt }

// Tx returns the transaction of ctx's claim, or nil.
func Tx(ctx context.Context) *sql.Tx { return claimOf(ctx).tx }
