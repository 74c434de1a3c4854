package interceptor

import (
	"context"
	"time"

	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/journal"
	"github.com/protoguard/protoguard/ledger"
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
	// Overage is the part of Units that was served under overage_from.
	Overage int64
	// Labels has the values of the rule's labels. It is nil for an operator's adjustment.
	Labels map[string]string
}

// WithUsageHook has hook told of every charge to a rate limit, once it is final.
// Refused, refunded, shadow and zero charges have no event.
//
// The hook runs after the charge is made, and the call waits for it. A metered call that runs
// for longer than a second has an event about once a second, for what it has spent since the
// last. Those come from another goroutine, one at a time. [Guard.Close] waits for the hook,
// and its error counts the events that it did not take.
//
// The hook's context has the call's values, but no deadline, and is never
// cancelled. A panic in it is reported as an incident. The option may be repeated.
func WithUsageHook(hook func(ctx context.Context, e UsageEvent)) Option {
	return func(c *config) {
		c.require(hook != nil, "WithUsageHook: the function is nil")
		c.engine.UsageHooks = append(c.engine.UsageHooks, func(ctx context.Context, e telemetry.UsageEvent) { hook(ctx, UsageEvent(e)) })
	}
}

// A ThresholdEvent says that a key's usage has reached one of the shares in notify_at.
type ThresholdEvent struct {
	// Method is that of the call which reached it. Key is as in a [UsageEvent].
	Method, Rule string
	Key          []string
	// Percent is the share, as notify_at has it.
	Percent int
	// Used is the usage at that moment, and Included what the count and the grants come to.
	Used, Included int64
	PeriodEnd      time.Time
}

// WithThresholdHook has hook called when a key's usage reaches a share in notify_at. One replica
// calls it, once for each share and period. It runs as a usage hook does. The option may be repeated.
func WithThresholdHook(hook func(ctx context.Context, e ThresholdEvent)) Option {
	return func(c *config) {
		c.require(hook != nil, "WithThresholdHook: the function is nil")
		c.engine.ThresholdHooks = append(c.engine.ThresholdHooks, func(ctx context.Context, e telemetry.ThresholdEvent) { hook(ctx, ThresholdEvent(e)) })
	}
}

// WithLedger records in PostgreSQL every charge to a rule with a period or a meter, and every
// adjustment. A call's row is committed before its answer ends. If Redis loses a quota's usage or
// grants, they come back from the ledger before the key's next call. Run the ledger's Migrate first.
func WithLedger(l *ledger.Postgres) Option {
	return func(c *config) {
		c.require(l != nil, "WithLedger: the ledger is nil")
		c.engine.Ledger = (*journal.Ledger)(l)
	}
}
