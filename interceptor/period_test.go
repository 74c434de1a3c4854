package interceptor_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

// headerVar provides vars.<name> from the header of that name.
func headerVar(name string) interceptor.Option {
	return interceptor.WithVar(name, func(ctx context.Context, _ proto.Message) (string, error) {
		return strings.Join(metadata.ValueFromIncomingContext(ctx, name), ""), nil
	})
}

// startAt is start with a clock that begins at a time in RFC 3339.
func startAt(t *testing.T, begin, policy string, opts ...interceptor.Option) *rig {
	t.Helper()
	epoch, err := time.Parse(time.RFC3339, begin)
	expect.NoError(t, err)
	elapsed := new(atomic.Int64)
	r := start(t, policy, append(opts, interceptor.WithClock(func() time.Time { return epoch.Add(time.Duration(elapsed.Load())) }))...)
	r.elapsed = elapsed
	return r
}

func (r result) quotaID() string {
	return detail[*errdetails.QuotaFailure](r).GetViolations()[0].GetQuotaId()
}

func TestEachCalendarUnitEndsInItsZone(t *testing.T) {
	// A Wednesday, 12:45 in Kathmandu.
	const now, untilMidnight, day = "2030-01-16T07:00:00Z", 11*time.Hour + 15*time.Minute, 24 * time.Hour
	for unit, left := range map[string]time.Duration{
		"hour": 15 * time.Minute, "day": untilMidnight, "week": untilMidnight + 4*day, "month": untilMidnight + 15*day, "year": untilMidnight + 349*day,
	} {
		r := startAt(t, now, limit("q", `limit: {count: 1, calendar: CALENDAR_`+strings.ToUpper(unit)+`, time_zone: "Asia/Kathmandu"}`))
		r.call(&request{}).ok()
		refused := r.call(&request{}).limited("q")
		expect.Equal(t, "hint", refused.retryAfter(), left)
		expect.Equal(t, "message", refused.message(), "rate limit exceeded (q: 1 per "+unit+")")
		expect.Equal(t, "quota_id", refused.quotaID(), "q/"+unit)
		r.advance(left - time.Millisecond)
		r.call(&request{}).limited("q")
		r.advance(time.Millisecond)
		r.call(&request{}).ok()
	}
}

func TestACalendarBesideABucket(t *testing.T) {
	r := startAt(t, "2030-01-31T23:00:00Z", limit("q", `algorithm: ALGORITHM_TOKEN_BUCKET
		limit: {count: 1, per: "1m", burst: 2} limit: {count: 3, calendar: CALENDAR_MONTH}`), interceptor.WithQuotaTrailers())
	r.call(&request{}).ok().trails("ratelimit-limit", "2", "ratelimit-remaining", "1", "ratelimit-reset", "60")
	r.call(&request{}).ok()
	expect.Equal(t, "quota_id", r.call(&request{}).limited("q").quotaID(), "q/1m")
	r.advance(10 * time.Minute)
	r.call(&request{}).ok().trails("ratelimit-limit", "3", "ratelimit-remaining", "0", "ratelimit-reset", "3000")
	r.call(&request{}).limited("q").trails("ratelimit-limit", "3", "ratelimit-remaining", "0", "ratelimit-reset", "3000", "retry-after", "3000")
}

const twoUntilTheEnd = `limit: {count: 2, resets_at: "vars.end" allow: {key: "user", values: "root"}}`

func TestABillingPeriod(t *testing.T) {
	const january, february = "2030-01-31T00:00:00Z", "2030-02-28T00:00:00Z"
	r := startAt(t, "2030-01-30T23:00:00Z", limit("q", twoUntilTheEnd), headerVar("end"), interceptor.WithQuotaTrailers())
	r.call(&request{}, "end", january).ok().trails("ratelimit-limit", "2", "ratelimit-remaining", "1", "ratelimit-reset", "3600")
	r.call(&request{}, "end", january).ok()
	refused := r.call(&request{}, "end", january).limited("q").trails("retry-after", "3600", "ratelimit-reset", "3600")
	expect.Equal(t, "message", refused.message(), "rate limit exceeded (q: 2 per billing period)")
	expect.Equal(t, "quota_id", refused.quotaID(), "q/billing")
	r.call(&request{}, "end", february).limited("q") // renewed early

	r.advance(2 * time.Hour)
	r.call(&request{}, "end", january).limited("q") // not renewed yet
	r.call(&request{}, "end", february).ok().trails("ratelimit-remaining", "1")
	r.call(&request{}, "end", january).ok().trails("ratelimit-remaining", "0") // from a stale cache
	r.call(&request{}, "end", february).limited("q")
}

func TestABadPeriodEndRefusesTheCall(t *testing.T) {
	r := start(t, limit("q", twoUntilTheEnd+`limit: {count: 9, per: "1m"} on_store_error: ON_STORE_ERROR_ALLOW`), headerVar("end"))
	for end, want := range map[string]string{
		"": "the value is empty", "soon": "the value is not a time in RFC 3339", "0001-01-01T00:00:00Z": "the time is unset",
	} {
		refused := r.call(&request{}, "end", end).refused(codes.Internal, interceptor.ReasonRuleEvaluationFailed, "q")
		contains(t, refused.message(), "limit[0].resets_at: "+want)
	}
	expect.Equal(t, "runs", r.runs.Load(), 0)
	r.call(&request{}, "user", "root").ok() // an exempt caller needs no period
}

func TestReplicasShareAPeriodAndItsOverride(t *testing.T) {
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		end := time.Now().Add(time.Hour).Format(time.RFC3339)
		for period, fields := range map[string]string{"year": `limit: {count: 2, calendar: CALENDAR_YEAR}`, "billing": twoUntilTheEnd} {
			both := rig{service: rpc(unary, limit("q", fields+`limit: {count: 99, per: "365d"}`)), opts: append(onRedis(t, client), headerVar("end"))}
			a, b := both.start(t), both.start(t)
			a.call(&request{}, "end", end).ok()
			b.call(&request{}, "end", end).ok()
			expect.Equal(t, "quota_id", b.call(&request{}, "end", end).limited("q").quotaID(), "q/"+period)

			_, _, err := a.guard.Admin().SetOverride(t.Context(), admin.Target{Rule: "q"}, admin.Change{Counts: []admin.Count{{Count: 3, Period: period}}})
			expect.NoError(t, err)
			expect.Equal(t, "the balance", balance(a.peek(nil, "end", end)), []string{"q: 2 of 3 used, 1 left", "q: 2 of 99 used, 97 left"})
			a.call(&request{}, "end", end).ok()
			a.call(&request{}, "end", end).limited("q").trails("ratelimit-limit", "3")
		}
	})
}
