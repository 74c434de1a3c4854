package adapt

import (
	"context"
	"net/http"
	"strconv"
	"time"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/transport/httpapi"
)

// Headers returns the HTTP response headers that report on r.
func Headers(r engine.Reply, quotas []engine.Quota) http.Header {
	h := http.Header{}
	engine.Metadata(r, quotas, h.Set)
	if r.Refusal != nil {
		quotas = engine.TightestFirst(r.Refusal.AppendQuotas(nil))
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
		l.EffectiveWindow = engine.UnitsUp(q.Reset, time.Second)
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
	ms := engine.UnitsUp(wait, time.Millisecond)
	deadline, ok := ctx.Deadline()
	if ms <= 0 || ms > maxPushback || ok && time.Until(deadline).Milliseconds() <= ms {
		return "-1"
	}
	return strconv.FormatInt(ms, 10)
}
