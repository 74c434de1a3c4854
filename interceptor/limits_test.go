package interceptor_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

const onceAMinute = ` limit: {count: 1, per: "1m"}`

func limit(name, fields string) string { return `rate_limit: {name: "` + name + `" ` + fields + `} ` }

func TestKeysCountApart(t *testing.T) {
	for _, dynamic := range []bool{false, true} {
		r := rig{service: rpc(unary, limit("a", `key: ["user", "request.phone", "metadata['Tenant']"]`+onceAMinute)), dynamic: dynamic}.start(t)
		for range 2 {
			for _, call := range []func() result{
				func() result { return r.call(&request{}) },
				func() result { return r.call(&request{Phone: "x"}) },
				func() result { return r.call(&request{}, "user", "x") },
				func() result { return r.call(&request{}, "tenant", "x") },
			} {
				call().ok()
				call().limited("a")
			}
			r.advance(time.Minute)
		}
	}
}

func TestRefusalNamesEveryFullLimit(t *testing.T) {
	r := start(t, limit("short", `key: "request.phone" message: "Не так быстро." limit: {count: 1, per: "1s"} limit: {count: 9, per: "1m"}`)+
		limit("long", `limit: {count: 1, per: "1h", message: "One an hour."} limit: {count: 1, per: "1m"}`))
	r.call(&request{Phone: "+15550100"}).ok().trails("ratelimit-limit", "")
	r.advance(500 * time.Microsecond)

	got := r.call(&request{Phone: "+15550100"}).limited("long").trails("grpc-retry-pushback-ms", "3600000",
		"retry-after", "3600", "ratelimit-limit", "1", "ratelimit-remaining", "0", "ratelimit-reset", "3600")
	expect.Equal(t, "RetryInfo", got.retryAfter(), time.Hour)
	expect.Equal(t, "message", got.message(), "Не так быстро.; One an hour.; rate limit exceeded (long: 1 per 1m)")
	var ids []string
	for _, v := range detail[*errdetails.QuotaFailure](got).GetViolations() {
		ids = append(ids, v.GetQuotaId())
	}
	expect.Equal(t, "violations", ids, []string{"short/1s", "long/1h", "long/1m"})
	expect.Equal(t, "shows the key", strings.Contains(status.Convert(got.err).Proto().String(), "5550100"), false)
}

func TestAMessageHasThePeriodAsWritten(t *testing.T) {
	for per, id := range map[string]string{"1d": "long/24h", "30d": "long/720h"} {
		r := start(t, limit("long", `limit: {count: 1, per: "`+per+`"}`))
		r.call(&request{}).ok()
		got := r.call(&request{})
		expect.Equal(t, "message", got.message(), "rate limit exceeded (long: 1 per "+per+")")
		expect.Equal(t, "quota_id", detail[*errdetails.QuotaFailure](got).GetViolations()[0].GetQuotaId(), id)
	}
}

func TestCountOfZeroSaysSo(t *testing.T) {
	r := start(t, limit("tier", `limit: {count_from: "request.n", per: "1m"}`))
	expect.Equal(t, "message", r.call(&request{}).message(), "the rate limit allows no calls (tier: 0 per 1m)")
}

func TestRefusalLeavesOutShadows(t *testing.T) {
	r := start(t, limit("trial", `shadow: true message: "Hidden." limit: {count: 1, per: "1d"}`)+limit("real", `message: "Shown."`+onceAMinute))
	r.call(&request{}).ok()
	got := r.call(&request{}).limited("real")
	expect.Equal(t, "message", got.message(), "Shown.")
	expect.Equal(t, "RetryInfo", got.retryAfter(), time.Minute)
}

func TestHintsAreTrue(t *testing.T) {
	for algorithm, admitted := range map[string]int{
		`FIXED_WINDOW limit: {count: 3, per: "10s"}`:           3,
		`SLIDING_WINDOW limit: {count: 3, per: "10s"}`:         3,
		`TOKEN_BUCKET limit: {count: 3, per: "10s", burst: 5}`: 5,
		`LEAKY_BUCKET limit: {count: 3, per: "10s"}`:           1,
	} {
		r := start(t, limit("a", "algorithm: ALGORITHM_"+algorithm))
		for range admitted {
			r.call(&request{}).ok()
		}
		wait := r.call(&request{}).limited("a").retryAfter()
		expect.Equal(t, "waits a whole period", wait >= 10*time.Second, strings.Contains(algorithm, "WINDOW"))
		r.advance(wait - 2*time.Millisecond)
		r.call(&request{}).limited("a")
		r.advance(2 * time.Millisecond)
		r.call(&request{}).ok()
	}
}

func TestARefusedCallIsChargedByNone(t *testing.T) {
	for _, idempotency := range []string{"", `idempotency: {key: "request.id"}`} {
		r := start(t, idempotency+limit("all", `limit: {count: 2, per: "1m"}`)+
			limit("phone", `key: "request.phone" count_if: "true"`+onceAMinute))
		r.call(&request{Id: "1", Phone: "a"}).ok()
		for range 3 {
			r.call(&request{Id: "2", Phone: "a"}).limited("phone")
		}
		r.call(&request{Id: "2", Phone: "b"}).says("run 2") // the key is free too
		r.call(&request{Id: "3", Phone: "c"}).limited("all")
	}
}

func TestWhenAndAllowlists(t *testing.T) {
	r := start(t, limit("a", `key: "request.phone" when: "request.n == 0" allow: {key: "user", values: "root"}
		limit: {count: 1, per: "1m", allow: {values: "vip"}} limit: {count: 2, per: "1h"}`))
	r.call(&request{}).ok()
	r.call(&request{}).limited("a")
	r.call(&request{N: 1}).ok()
	r.call(&request{}, "user", "root").ok()
	r.call(&request{Phone: "vip"}).ok()
	r.call(&request{Phone: "vip"}).ok()
	expect.Equal(t, "wait", r.call(&request{Phone: "vip"}).limited("a").retryAfter(), time.Hour)
}

func TestSharedRulesSpanMethods(t *testing.T) {
	policy := limit("own", `limit: {count: 2, per: "1m"}`) + limit("shared", `shared: true limit: {count: 3, per: "1m"}`)
	r := rig{service: rpc(unary, policy) + rpc(otherUnary, policy)}.start(t)
	r.call(&request{}).ok()
	r.call(&request{}).ok()
	r.invoke(t.Context(), "Other", &request{}).ok()
	r.invoke(t.Context(), "Other", &request{}).limited("shared")
}

func TestCostsAndTiers(t *testing.T) {
	var lookups atomic.Int64
	r := start(t, limit("a", `key: "vars.plan" cost: "request.n" limit: {count_from: "vars.plan == 'pro' ? 100 : 10", per: "1m"}`)+
		limit("unread", `when: "false" key: "vars.unread"`+onceAMinute),
		interceptor.WithVar("plan", func(_ context.Context, req proto.Message) (string, error) {
			lookups.Add(1)
			return req.(*request).GetId(), nil
		}),
		interceptor.WithVar("unread", func(context.Context, proto.Message) (string, error) { panic("was read") }))
	tooCostly := r.call(&request{N: 11}).refused(codes.ResourceExhausted, interceptor.ReasonCostExceedsLimit, "a")
	expect.Equal(t, "hint", tooCostly.retryAfter(), 0)
	tooCostly.trails("ratelimit-limit", "10", "ratelimit-remaining", "", "ratelimit-reset", "")
	r.call(&request{N: 10}).ok()
	r.call(&request{N: 1}).limited("a")
	r.call(&request{N: 100, Id: "pro"}).ok()
	expect.Equal(t, "lookups", lookups.Load(), 4)
	contains(t, r.call(&request{N: -1}).refused(codes.InvalidArgument, interceptor.ReasonRuleEvaluationFailed, "a").message(), "cost")
}

func TestFailingVariables(t *testing.T) {
	r := start(t, limit("a", `key: "vars.v"`+onceAMinute),
		interceptor.WithVar("v", func(_ context.Context, req proto.Message) (string, error) {
			if req.(*request).GetN() == 1 {
				return "", status.Error(codes.Unauthenticated, "who are you?")
			}
			return "", errors.New("secret dsn")
		}))
	expect.Equal(t, "message", r.call(&request{N: 1}).fails(codes.Unauthenticated).trails("grpc-retry-pushback-ms", "").message(), "who are you?")
	got := r.call(&request{}).refused(codes.Unavailable, interceptor.ReasonRuleEvaluationFailed, "a")
	expect.Equal(t, "shows the cause", strings.Contains(got.message(), "secret"), false)
}

func TestBan(t *testing.T) {
	r := start(t, limit("a", `ban: "1h" message: "Go away."`+onceAMinute))
	r.call(&request{}).ok()
	r.call(&request{}).fails(codes.ResourceExhausted)
	r.advance(30 * time.Minute)
	got := r.call(&request{}).refused(codes.ResourceExhausted, interceptor.ReasonBanned, "a").
		trails("retry-after", "1800", "ratelimit-remaining", "0", "ratelimit-reset", "1800")
	expect.Equal(t, "message", got.message(), "Go away.")
	expect.Equal(t, "violations", len(detail[*errdetails.QuotaFailure](got).GetViolations()), 1)
	r.advance(30 * time.Minute)
	r.call(&request{}).ok()
}

func TestWaitQueues(t *testing.T) {
	r := start(t, limit("a", `algorithm: ALGORITHM_LEAKY_BUCKET wait: "20s" limit: {count: 50, per: "1s"}`), interceptor.WithClock(time.Now))
	begin := time.Now()
	for range 4 {
		r.call(&request{}).ok()
	}
	expect.Equal(t, "calls were spaced", time.Since(begin) >= 60*time.Millisecond, true)
}

func TestShadowRulesNeverRefuse(t *testing.T) {
	var seen decisions
	r := start(t, limit("full", `shadow: true`+onceAMinute)+
		limit("queue", `shadow: true wait: "1h"`+onceAMinute)+
		limit("broken", `shadow: true cost: "1 / request.n"`+onceAMinute)+
		limit("var", `shadow: true key: "vars.v"`+onceAMinute),
		seen.option(), interceptor.WithQuotaTrailers(),
		interceptor.WithVar("v", func(context.Context, proto.Message) (string, error) {
			return "", status.Error(codes.NotFound, "no")
		}))
	r.call(&request{}).ok()
	seen.take()
	r.call(&request{}).ok().trails("ratelimit-limit", "", "retry-after", "")
	expect.Equal(t, "decisions", seen.take(), []string{
		"broken refused RULE_EVALUATION_FAILED shadow", "var refused RULE_EVALUATION_FAILED shadow",
		"full refused RATE_LIMITED shadow", "queue allowed shadow",
	})
	expect.NoError(t, r.guard.Close())
	r.call(&request{}).ok()
}

func TestQuotas(t *testing.T) {
	r := start(t, `idempotency: {key: "request.id"}`+limit("wide", `limit: {count: 9, per: "1s"}`)+
		limit("tight", `count_if: "true" limit: {count: 3, per: "1m"}`), interceptor.WithQuotaTrailers())
	r.handle = func(ctx context.Context, _ *request) (*response, error) {
		expect.Equal(t, "quotas", interceptor.Quotas(ctx), []interceptor.Quota{
			{Rule: "tight", Count: 3, Per: time.Minute, Remaining: 2, Reset: time.Minute},
			{Rule: "wide", Count: 9, Per: time.Second, Remaining: 8, Reset: time.Second},
		})
		return &response{}, nil
	}
	r.call(&request{Id: "1"}).ok().trails("ratelimit-limit", "3", "ratelimit-remaining", "2", "ratelimit-reset", "60", "grpc-retry-pushback-ms", "")
	r.call(&request{Id: "1"}).ok().replayed().trails("ratelimit-remaining", "7")
	expect.Equal(t, "quotas outside a call", interceptor.Quotas(t.Context()), nil)
}
