package interceptor_test

import (
	"context"
	"fmt"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

// resetting makes a call whose handler returns its request to a pool.
func (r *rig) resetting(req *request, handle func(context.Context) error) {
	_, _ = r.guard.Do(r.t.Context(), callMethod, req, func(ctx context.Context) (proto.Message, error) {
		r.runs.Add(1)
		req.Reset()
		return &response{}, handle(ctx)
	})
}

func succeed(context.Context) error { return nil }

var nVar = interceptor.WithVar("n", func(_ context.Context, req proto.Message) (string, error) {
	return fmt.Sprint(convert(req, &request{}).GetN()), nil
})

func TestExpressionsSeeTheRequestAsItArrived(t *testing.T) {
	for _, fields := range []string{
		`final_cost: "request.n"`, `final_cost: "int(vars.n)"`, `cost: "200" count_if: "request.n > 0"`,
	} {
		r := start(t, limit("a", fields+plenty), nVar)
		r.resetting(&request{N: 200}, succeed)
		expect.Equal(t, fields, r.used("a"), 200)
	}

	r := start(t, `idempotency: {key: "request.id" store_if: "request.n > 0"}`)
	for range 2 {
		r.resetting(&request{Id: "a", N: 1}, succeed)
	}
	expect.Equal(t, "runs", r.runs.Load(), 1)

	r = rig{service: rpc(serverStream, limit("a", `cost: "1" final_cost: "request.n"`+plenty)), stream: func(s grpc.ServerStream) error {
		req := &request{}
		defer req.Reset()
		return s.RecvMsg(req)
	}}.start(t)
	r.converse(&request{N: 200}).ok()
	expect.Equal(t, "a stream's", r.used("a"), 200)
}

func TestOnRejectSeesTheRequestAsItArrived(t *testing.T) {
	var seen string
	r := start(t, tokens(5, `on_reject: "note"`), interceptor.WithRejectHandler("note", func(_ context.Context, r interceptor.Rejection) (proto.Message, error) {
		seen = convert(r.Request, &request{}).GetId()
		return nil, r.Err
	}))
	r.resetting(&request{Id: "a"}, func(ctx context.Context) error { return spend(ctx, 6) })
	expect.Equal(t, "the id", seen, "a")
}

func TestARequestThatNothingReadsAgainIsNotCopied(t *testing.T) {
	allocations := func(policy string, list int) float64 {
		r, req := start(t, policy, nVar), &request{Phone: "a", List: make([]string, list)}
		return testing.AllocsPerRun(20, func() {
			_, _ = r.guard.Do(t.Context(), callMethod, req, func(context.Context) (proto.Message, error) { return nil, nil })
		})
	}
	// A copy of a request with a list takes more allocations than one without.
	for policy, copies := range map[string]bool{
		limit("a", `key: "request.phone" final_cost: "response.used"`+plenty): false,
		limit("a", `when: "request.n == 1" final_cost: "request.n"`+plenty):   false,
		limit("a", `key: "request.phone" final_cost: "request.n"`+plenty):     true,
	} {
		expect.Equal(t, policy, allocations(policy, 1) > allocations(policy, 0), copies)
	}
}

func TestSpendAndQuotasReachTheOuterCall(t *testing.T) {
	r := rig{service: rpc(unary, tokens(10, "")) + rpc(otherUnary, limit("inner", plenty)+`lock: {name: "l"}`)}.start(t)
	r.handle = func(ctx context.Context, req *request) (*response, error) {
		res := &response{}
		_, err := r.guard.Do(ctx, "/test.v1.S/Other", req, func(ctx context.Context) (proto.Message, error) {
			for _, q := range interceptor.Quotas(ctx) {
				res.Text += q.Rule + " "
			}
			contains(t, fmt.Sprint(interceptor.Spend(ctx, "inner", 1)), "lacks metered")
			return nil, spend(ctx, 7)
		})
		return res, err
	}
	r.call(&request{}).says("tokens inner ")
	r.call(&request{}).limited("tokens")
	expect.Equal(t, "used", r.used("tokens"), 7)
}

func TestAVariableThatFailsIsTheServersFault(t *testing.T) {
	value := interceptor.WithVar("v", func(_ context.Context, req proto.Message) (string, error) {
		switch id := convert(req, &request{}).GetId(); id {
		case "down":
			return "", context.DeadlineExceeded // its own, not the caller's
		case "unknown":
			return "", status.Error(codes.NotFound, "no such account")
		default:
			return id, nil
		}
	})
	for _, policy := range []string{
		limit("a", `limit: {count_from: "int(vars.v)", per: "1m"}`),
		limit("a", `cost: "request.n * int(vars.v)"`+plenty),
		limit("a", `limit: {count: 1, resets_at: "vars.v"}`),
		limit("a", `limit: {count: 1, resets_at: "request.n == 0 ? vars.v : ''"}`),
		`lock: {name: "a" permits_from: "int(vars.v)"}`,
	} {
		r := start(t, policy, value)
		down := r.call(&request{Id: "down"}).refused(codes.Unavailable, interceptor.ReasonRuleEvaluationFailed, "a")
		expect.Equal(t, "has a hint", down.retryAfter() > 0, true)
		r.call(&request{Id: "many"}).refused(codes.Internal, interceptor.ReasonRuleEvaluationFailed, "a")
		r.call(&request{Id: "unknown"}).fails(codes.NotFound)
	}
	r := start(t, limit("a", `cost: "int(vars.v) * int(request.phone)"`+plenty), value)
	for _, phone := range []string{"many", "-1"} {
		r.call(&request{Id: "2", Phone: phone}).refused(codes.InvalidArgument, interceptor.ReasonRuleEvaluationFailed, "a")
	}
}

func TestUnknownFieldsGiveNoCounterOrLock(t *testing.T) {
	padded := &request{}
	padded.ProtoReflect().SetUnknown([]byte{0xf8, 0x07, 0x01})
	for _, key := range []string{"request", "[request]", "{'a': request}"} {
		r := start(t, limit("a", `key: "`+key+`"`+onceAMinute))
		r.call(&request{}).ok()
		r.call(padded).limited("a")
	}
	for _, key := range []string{`key: "request"`, `for_each: "[request]"`, `for_each: "[request].map(r, r)"`} {
		r := start(t, `lock: {name: "l" wait: "0s" `+key+`}`)
		_, end := r.hold(0)
		r.call(padded).busy("l")
		end()
	}

	// For idempotency the field may be one that the next build knows.
	r := start(t, `idempotency: {key: ["request", "1"]}`)
	r.call(&request{}).says("run 1")
	r.call(padded).says("run 2")
}
