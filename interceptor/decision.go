package interceptor

import (
	"context"
	"time"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/rate"
)

// A Result is what one rule made of a call.
type Result string

// The results of a [Decision].
const (
	ResultAllowed  Result = "allowed"
	ResultRefused  Result = "refused"
	ResultReplayed Result = "replayed"
)

// A Decision is one rule's verdict on one call or stream message. A call runs
// only if all its rules allow it.
type Decision struct {
	// Method is the full method name, as in "/shop.v1.Orders/Create".
	Method string
	Rule   string
	Result Result
	// Reason is set with ResultRefused.
	Reason Reason
	// Shadow marks the verdict of a shadow rule, which had no effect.
	Shadow bool
	// Degraded marks a verdict that on_store_error gave in the store's place.
	Degraded bool
	// Waited is how long the call spent in the queue of a rate limit or a shed
	// rule, or claiming its idempotency key, or getting its locks.
	Waited time.Duration
	// Err is the failure of a store or an expression that led to the verdict.
	// It may quote the caller's values.
	Err error
}

// A Quota is the state of one limit, just after the decision on a call or as
// [Guard.Peek] found it.
type Quota struct {
	Rule string
	// Count units are allowed in each Per or Period, for this caller. For a token
	// bucket, Count is its capacity.
	Count int64
	Per   time.Duration
	// Remaining is what is left. What running calls have reserved counts as used.
	Remaining int64
	// Reset is the time until all of it is back.
	Reset time.Duration
	// Used is what counts against the limit. It can exceed Count. For a limit with a
	// Per, only Peek sets it and PeriodEnd.
	Used int64
	// Granted is what is left of grants. Remaining includes it.
	Granted int64
	// Period is set in place of Per: "hour", "day", "week", "month" or "year" for
	// a calendar, and "billing" for resets_at.
	Period string
	// PeriodEnd is when the period or the fixed window ends, by the store's clock.
	// It is zero for other algorithms, and in the past while a renewal is overdue.
	PeriodEnd time.Time
	// Overage is the part of Used that was served under overage_from, and OverageLeft how
	// much more may be. Remaining does not include that.
	Overage, OverageLeft int64
}

// Quotas returns the limits that admitted the call whose handler has ctx, the
// one with the least remaining first. On a stream, each_message limits are those
// of the latest message. Shadow rules are left out. Inside a nested [Guard.Do], the
// limits of the calls around it are included.
func Quotas(ctx context.Context) (quotas []Quota) {
	for _, q := range engine.Quotas(ctx, make([]rate.Quota, 0, 8)) {
		quotas = append(quotas, Quota(q))
	}
	return quotas
}
