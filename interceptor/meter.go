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
// While a call spends, its rule's limits are evaluated again about once a second, with fresh
// variables and overrides. So a change of plan, or a block, reaches a running stream.
//
// Spend succeeds if the rule does not apply to the call, or is a shadow rule. It also
// works after the client has left, so that finished work can still be charged.
func Spend(ctx context.Context, rule string, units int64) error {
	return engine.Spend(ctx, rule, units)
}

// SpendAll is [Spend] on several metered rules at once, such as an organisation's budget and its
// project's. It spends from all of them or from none.
func SpendAll(ctx context.Context, units map[string]int64) error {
	return engine.SpendAll(ctx, units)
}

// RecordUsage charges metered rules for units that have been used already, such as those that a
// model reports after it has answered. It charges them even beyond the budget, which then refuses
// later calls, and even while the store is down. It fails only where [Spend] would report misuse,
// or after the Guard has closed.
func RecordUsage(ctx context.Context, units map[string]int64) error {
	return engine.RecordUsage(ctx, units)
}
