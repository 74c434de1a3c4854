package interceptor

import (
	"context"

	"github.com/protoguard/protoguard/internal/engine"
)

// Spend charges units to the metered rate limit named rule, for the call whose
// handler has ctx. Most Spends draw on a reservation and make no round trip. It is
// safe for concurrent use until the handler returns. Inside a nested [Guard.Do], it
// charges the nearest call that has the rule.
//
// With any error, nothing was spent. If the budget cannot cover the units, or its
// store fails, the error is a [*Refusal]: return it to refuse the client, or go on
// with fewer units. Any other error means that ctx ended during a wait, or that Spend
// was misused: the method has no such metered rule, units is negative, or ctx is not
// that of a running handler.
//
// Each new reservation is under the current override. Once the call's resets_at has
// passed, it also evaluates the rule's limits again, with fresh variables.
//
// Spend succeeds if the rule does not apply to the call, or is a shadow rule. It also
// works after the client has left, so that finished work can still be charged.
func Spend(ctx context.Context, rule string, units int64) error {
	return engine.Spend(ctx, rule, units)
}
