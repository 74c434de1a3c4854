package interceptor_test

import (
	"testing"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func TestPermitsByPlan(t *testing.T) {
	const policy = `lock: {name: "streams" key: "user" permits_from: "request.n" wait: "0s"}`
	check := func(t *testing.T, opts ...interceptor.Option) {
		r := rig{service: rpc(unary, policy) + rpc(otherUnary, policy), opts: opts}.start(t)
		release := r.block()
		var holders []func() result
		hold := func(user string, permits int64) {
			runs := r.runs.Load()
			holders = append(holders, r.background(&request{Id: "slow", N: permits}, "user", user))
			r.awaitRuns(runs + 1)
		}
		full := func(user string, permits int64) {
			t.Helper()
			refused := r.invoke(t.Context(), "Other", &request{N: permits}, "user", user).refused(codes.ResourceExhausted, interceptor.ReasonLockBusy, "streams")
			expect.Equal(t, "has a hint", refused.retryAfter() > 0, true)
		}
		hold("free", 1)
		full("free", 1)
		hold("free", 2) // an upgrade applies at once
		full("free", 2)

		hold("pro", 3)
		hold("pro", 3)
		full("pro", 2) // a downgrade applies at once
		hold("pro", 3)
		full("pro", 3)

		release()
		for _, holder := range holders {
			holder().ok()
		}
		release = r.block()
		hold("free", 3)
		r.call(&request{N: 3}, "user", "free").ok()
		release()
		holders[len(holders)-1]().ok()
	}
	t.Run("memory", func(t *testing.T) { check(t) })
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) { check(t, onRedis(t, client)...) })
}

func TestPermitsOutOfRange(t *testing.T) {
	r := start(t, `lock: {name: "l" permits_from: "int(request.id)" allow: {key: "user", values: "root"}}`)
	none := r.call(&request{Id: "0"}).refused(codes.ResourceExhausted, interceptor.ReasonLockBusy, "l")
	expect.Equal(t, "hint", none.retryAfter(), 0)
	for value, want := range map[string]string{"-1": "the value is negative", "many": "a value cannot be converted"} {
		refused := r.call(&request{Id: value}).refused(codes.InvalidArgument, interceptor.ReasonRuleEvaluationFailed, "l")
		contains(t, refused.message(), "permits_from: "+want)
	}
	expect.Equal(t, "runs", r.runs.Load(), 0)
	r.call(&request{Id: "9000000000"}).ok()
	r.call(&request{Id: "0"}, "user", "root").ok()
}
