package interceptor

import (
	"context"
	"time"

	"github.com/protoguard/protoguard/internal/engine/telemetry"
)

// A UsageEvent is a charge to a rate limit that has become final.
type UsageEvent struct {
	// ID is unique to the event. Store it, so that a write which you repeat counts once.
	ID string
	// Method is the full method name, as in "/shop.v1.Orders/Create".
	Method, Rule string
	// Key holds the values of the rule's key, in order, as text. An enum is given
	// as its number; a list, a map or a message as a digest.
	Key []string
	// Units is never zero, and negative only for an operator's refund.
	Units int64
	// PeriodEnd is the end of the period or fixed window that counts the units, in
	// the rule's longest limit. It is zero for sliding windows and buckets, and for
	// an operator's adjustment to a resets_at key before a call has brought its end.
	// Those units count in the key's first period.
	PeriodEnd time.Time
	// Time is when the store counted them: for a metered call, their last reservation.
	Time time.Time
}

// WithUsageHook has hook told of every charge to a rate limit, once it is final.
// Refused, refunded, shadow and zero charges have no event.
//
// The hook runs in the call's goroutine after the charge is made, and the call
// waits for it. Its context has the call's values, but no deadline, and is never
// cancelled. A panic in it is reported as an incident. The option may be repeated.
func WithUsageHook(hook func(ctx context.Context, e UsageEvent)) Option {
	return func(c *config) {
		c.require(hook != nil, "WithUsageHook: the function is nil")
		c.engine.UsageHooks = append(c.engine.UsageHooks, func(ctx context.Context, e telemetry.UsageEvent) { hook(ctx, UsageEvent(e)) })
	}
}
