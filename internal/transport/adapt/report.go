package adapt

import (
	"context"
	"net/http"
	"strconv"
	"time"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/transport/httpapi"
)

// Metadata calls set with each name and value that a transport reports for r.
func Metadata(r engine.Reply, quotas []rate.Quota, set func(name, value string)) {
	if r.Replayed {
		set("idempotency-replayed", "true")
	}
	if r.Refusal != nil {
		quotas = r.Refusal.AppendQuotas(make([]rate.Quota, 0, 8)) // on the stack
		if r.Refusal.RetryAfter > 0 {
			set("retry-after", strconv.FormatInt(UnitsUp(r.Refusal.RetryAfter, time.Second), 10))
		}
	}
	if len(quotas) > 0 {
		q := rate.TightestFirst(quotas)[0]
		set("ratelimit-limit", strconv.FormatInt(q.Count+q.Granted, 10)) // or more could remain than the limit
		if r.Refusal.ReadCounters() {
			set("ratelimit-remaining", strconv.FormatInt(q.Remaining, 10))
			set("ratelimit-reset", strconv.FormatInt(UnitsUp(q.Reset, time.Second), 10))
		}
	}
}

// UnitsUp rounds up, so that a caller who waits as told is not early.
func UnitsUp(d, unit time.Duration) int64 { return int64(d/unit + min(d%unit, 1)) }

// Headers returns the HTTP response headers that report on r.
func Headers(r engine.Reply, quotas []rate.Quota) http.Header {
	h := http.Header{}
	Metadata(r, quotas, h.Set)
	if r.Refusal != nil {
		quotas = rate.TightestFirst(r.Refusal.AppendQuotas(nil))
	}
	limits := make([]httpapi.Limit, len(quotas))
	for i, q := range quotas {
		l := httpapi.Limit{ID: q.ID(), Quota: q.Count + q.Granted, Available: max(q.Remaining, 0)}
		if q.Period == "" && q.Per%time.Second == 0 {
			l.Window = int64(q.Per / time.Second)
		}
		if !r.Refusal.ReadCounters() {
			l.Available = -1
		} else if r.Refusal != nil && r.Refusal.RetryAfter > 0 {
			q.Reset = min(q.Reset, r.Refusal.RetryAfter) // a bucket has room long before it is full
		}
		l.EffectiveWindow = UnitsUp(q.Reset, time.Second)
		limits[i] = l
	}
	httpapi.SetRateLimit(h, limits)
	return h
}

// PushbackTrailer tells a gRPC client with a retry policy when to retry, or with -1 not to.
const PushbackTrailer = "grpc-retry-pushback-ms"

// gRPC's clients read the value as a 32-bit integer: almost 25 days.
const maxPushback = 1<<31 - 1

// Pushback returns the value of [PushbackTrailer].
func Pushback(ctx context.Context, wait time.Duration) string {
	ms := UnitsUp(wait, time.Millisecond)
	deadline, ok := ctx.Deadline()
	if ms <= 0 || ms > maxPushback || ok && time.Until(deadline).Milliseconds() <= ms {
		return "-1"
	}
	return strconv.FormatInt(ms, 10)
}
