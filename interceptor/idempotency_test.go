package interceptor_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

const byID = `idempotency: {key: "request.id"}`

func TestReplayIsTheFirstAnswer(t *testing.T) {
	declined, err := status.New(codes.FailedPrecondition, "declined").WithDetails(&errdetails.ErrorInfo{Reason: "NO_FUNDS"})
	expect.NoError(t, err)
	for _, dynamic := range []bool{false, true} {
		r := rig{service: rpc(unary, byID), dynamic: dynamic, handle: func(ctx context.Context, req *request) (*response, error) {
			err := errors.Join(
				grpc.SetHeader(ctx, metadata.Pairs("h", "1", "h-bin", "\x00\xff")),
				grpc.SendHeader(ctx, metadata.Pairs("h", "2")),
				grpc.SetTrailer(ctx, metadata.Pairs("t", "3")))
			expect.Equal(t, "a header after SendHeader fails", grpc.SetHeader(ctx, metadata.Pairs("h", "late")) != nil, true)
			switch req.GetId() {
			case "empty":
				return nil, err
			case "declined":
				return nil, declined.Err()
			case "not UTF-8":
				return nil, status.Error(codes.NotFound, "a\xff\xfeb")
			}
			return &response{Text: "paid"}, err
		}}.start(t)
		for _, id := range []string{"paid", "empty", "declined", "not UTF-8"} {
			first := r.call(&request{Id: id}).trails("idempotency-replayed", "", "t", "3")
			again := r.call(&request{Id: id}).replayed().trails("t", "3", "grpc-retry-pushback-ms", "")
			expect.Equal(t, id+": response", proto.Equal(again.response, first.response), true)
			expect.Equal(t, id+": status", proto.Equal(status.Convert(again.err).Proto(), status.Convert(first.err).Proto()), true)
			expect.Equal(t, id+": header", again.header, first.header)
			expect.Equal(t, id+": h", again.header["h"], []string{"1", "2"})
		}
		expect.Equal(t, "runs", r.runs.Load(), 4)
	}
}

func TestOuterMetadataIsNotReplayed(t *testing.T) {
	outer := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		_ = grpc.SetTrailer(ctx, metadata.MD{"trace": metadata.ValueFromIncomingContext(ctx, "trace")})
		return next(ctx, req)
	}
	r := rig{service: rpc(unary, byID), server: []grpc.ServerOption{grpc.ChainUnaryInterceptor(outer)}}.start(t)
	r.call(&request{Id: "1"}, "trace", "a").ok()
	r.call(&request{Id: "1"}, "trace", "b").replayed().trails("trace", "b")
}

func TestRecordingKeepsCompressionWorking(t *testing.T) {
	r := start(t, byID+`lock: {name: "l"}`)
	r.handle = func(ctx context.Context, _ *request) (*response, error) {
		offered, err := grpc.ClientSupportedCompressors(ctx)
		method, _ := grpc.Method(ctx)
		return &response{Text: fmt.Sprint(method, slices.Contains(offered, gzip.Name))},
			errors.Join(err, grpc.SetSendCompressor(ctx, gzip.Name), grpc.SetTrailer(ctx, metadata.Pairs("t", "1")))
	}
	r.call(&request{Id: "1"}).says("/test.v1.S/Calltrue")
	r.call(&request{Id: "1"}).replayed().trails("t", "1")
}

func TestHandlerOutlivesItsCaller(t *testing.T) {
	var caller context.Context
	outer := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		if caller == nil {
			caller = ctx
		}
		return next(ctx, req)
	}
	r := rig{service: rpc(unary, byID+`lock: {name: "l"}`), server: []grpc.ServerOption{grpc.ChainUnaryInterceptor(outer)}}.start(t)
	ctx, leave := context.WithCancel(t.Context())
	r.handle = func(ctx context.Context, _ *request) (*response, error) {
		leave()
		<-caller.Done()
		return &response{Text: "done"}, errors.Join(ctx.Err(),
			grpc.SendHeader(ctx, metadata.Pairs("h", "1")), grpc.SetTrailer(ctx, metadata.Pairs("t", "2")))
	}
	r.invoke(ctx, "Call", &request{Id: "1"}).fails(codes.Canceled)
	r.awaitEnded(1)
	expect.Equal(t, "header", r.call(&request{Id: "1"}).says("done").replayed().trails("t", "2").header["h"], []string{"1"})
}

func TestDefaultKeyAndScope(t *testing.T) {
	r := rig{service: rpc(unary, `idempotency: {}`) + rpc(otherUnary, `idempotency: {}`)}.start(t)
	r.call(&request{}).says("run 1")
	r.call(&request{}).says("run 2")
	r.call(&request{}, "Idempotency-Key", "k").says("run 3")
	r.call(&request{}, "idempotency-key", "k").says("run 3")
	r.call(&request{}, "idempotency-key", "k", "user", "b").says("run 4")
	r.invoke(t.Context(), "Other", &request{}, "idempotency-key", "k").says("run 5")
	r.call(&request{N: 1}, "idempotency-key", "k").refused(codes.InvalidArgument, interceptor.ReasonIdempotencyKeyReused, "idempotency")
}

func TestBlankKeyIsNoKey(t *testing.T) {
	r := start(t, byID)
	r.call(&request{Id: " "}).says("run 1")
	r.call(&request{Id: " "}).says("run 2")
	start(t, `idempotency: {required: true}`).call(&request{}, "idempotency-key", "  ").
		refused(codes.InvalidArgument, interceptor.ReasonIdempotencyKeyMissing, "idempotency")
}

func TestIdempotencyOptions(t *testing.T) {
	r := start(t, `idempotency: {key: "request.id" required: true scope: "request.phone" fingerprint: "request.n" ttl: "1h"
		when: "request.n >= 0" allow: {key: "user", values: "root"} message: "Mind the key."}`)
	missing := r.call(&request{}).refused(codes.InvalidArgument, interceptor.ReasonIdempotencyKeyMissing, "idempotency")
	expect.Equal(t, "message", missing.message(), "Mind the key.")
	r.call(&request{N: -1}).says("run 1")
	r.call(&request{}, "user", "root").says("run 2")
	r.call(&request{Id: "1", Phone: "a"}).says("run 3")
	r.call(&request{Id: "1", Phone: "a", List: []string{"ignored"}}, "user", "b").says("run 3")
	r.call(&request{Id: "1", Phone: "b"}).says("run 4")
	r.call(&request{Id: "1", Phone: "a", N: 1}).refused(codes.InvalidArgument, interceptor.ReasonIdempotencyKeyReused, "idempotency")
	r.advance(time.Hour + time.Second)
	r.call(&request{Id: "1", Phone: "a"}).says("run 5")
}

func TestStoreIf(t *testing.T) {
	for storeIf, wantRuns := range map[string][3]int64{
		`store_if: "status.code != UNAVAILABLE"`: {1, 1, 2},
		`store_if: "status.code == OK"`:          {1, 2, 2},
		`store_if: "1 / response.used == 7"`:     {1, 1, 1},
	} {
		r := start(t, `idempotency: {key: "request" `+storeIf+`}`)
		r.handle = failWithN
		for i, code := range []codes.Code{codes.OK, codes.NotFound, codes.Unavailable} {
			r.runs.Store(0)
			r.call(&request{Id: "1", N: int64(code)}).fails(code)
			r.call(&request{Id: "1", N: int64(code)}).fails(code)
			expect.Equal(t, fmt.Sprint(storeIf, " runs after ", code), r.runs.Load(), wantRuns[i])
		}
	}
}

func TestDuplicateOfARunningCall(t *testing.T) {
	r := rig{service: rpc(unary, `idempotency: {key: "request.id" wait: "0s"}`)}.start(t)
	release := r.block()
	first := r.background(&request{Id: "slow"})
	r.awaitRuns(1)
	got := r.call(&request{Id: "slow"}).refused(codes.Aborted, interceptor.ReasonIdempotencyInProgress, "idempotency")
	expect.Equal(t, "has a hint", got.retryAfter() > 0, true)
	release()
	first().ok()
}

func TestIdempotencyTimeoutAndLease(t *testing.T) {
	r := start(t, `idempotency: {key: "request.id" timeout: "200ms"}`)
	r.handle = func(ctx context.Context, _ *request) (*response, error) {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	r.call(&request{Id: "1"}).fails(codes.DeadlineExceeded)

	r = start(t, `idempotency: {key: "request.id" lease: "1h" wait: "0s"}`)
	defer r.block()()
	r.background(&request{Id: "slow"})
	r.awaitRuns(1)
	r.advance(59 * time.Minute)
	r.call(&request{Id: "slow"}).refused(codes.Aborted, interceptor.ReasonIdempotencyInProgress, "idempotency")
	r.advance(2 * time.Minute)
	r.call(&request{Id: "slow"}).refused(codes.FailedPrecondition, interceptor.ReasonIdempotencyOutcomeUnknown, "idempotency")
}

func TestTimeoutBeforeTheHandlerFreesTheKey(t *testing.T) {
	r := start(t, `idempotency: {key: "request.id" timeout: "1ms"}`, interceptor.WithDecisionHook(func(context.Context, interceptor.Decision) {
		time.Sleep(200 * time.Millisecond)
	}))
	for range 2 {
		r.call(&request{Id: "1"}).fails(codes.DeadlineExceeded).trails("idempotency-replayed", "")
	}
	expect.Equal(t, "runs", r.runs.Load(), 0)
}

func TestPanicAbandonsTheKey(t *testing.T) {
	for _, rerun := range []bool{false, true} {
		r := start(t, fmt.Sprintf(`idempotency: {key: "request.id" rerun_abandoned: %v}`, rerun))
		r.handle = func(ctx context.Context, _ *request) (*response, error) {
			if idempotency.Attempt(ctx) == 1 {
				panic("boom")
			}
			return &response{Text: fmt.Sprint(idempotency.Key(ctx), " ", idempotency.Attempt(ctx))}, nil
		}
		contains(t, r.call(&request{Id: "k"}).message(), "boom")
		if got := r.call(&request{Id: "k"}); rerun {
			got.says("k 2")
		} else {
			got.refused(codes.FailedPrecondition, interceptor.ReasonIdempotencyOutcomeUnknown, "idempotency")
		}
	}
}

func TestPanicBeforeTheHandlerFreesTheKey(t *testing.T) {
	r := start(t, byID+`lock: {name: "l", key: "vars.v"}`, interceptor.WithVar("v", func(ctx context.Context, _ proto.Message) (string, error) {
		return metadata.ValueFromIncomingContext(ctx, "v")[0], nil
	}))
	contains(t, r.call(&request{Id: "1"}).message(), "out of range")
	r.call(&request{Id: "1"}, "v", "x").says("run 1")
}

func TestResultsThatCannotBeKept(t *testing.T) {
	r := start(t, byID, interceptor.WithMaxResultSize(100))
	r.handle = func(_ context.Context, req *request) (*response, error) {
		return &response{Text: map[string]string{"large": strings.Repeat("x", 100), "invalid": "\xff"}[req.GetId()]}, nil
	}
	r.call(&request{Id: "large"}).says(strings.Repeat("x", 100))
	r.call(&request{Id: "invalid"}).fails(codes.Internal)
	for _, id := range []string{"large", "invalid"} {
		r.call(&request{Id: id}).refused(codes.FailedPrecondition, interceptor.ReasonIdempotencyResultNotStored, "idempotency")
	}
	expect.Equal(t, "runs", r.runs.Load(), 2)
}

func TestReplaysCountOnlyForAdmission(t *testing.T) {
	r := start(t, byID+limit("admission", `limit: {count: 3, per: "1m"}`)+limit("outcome", `count_if: "true"`+onceAMinute))
	for range 3 {
		r.call(&request{Id: "1"}).says("run 1")
	}
	r.call(&request{Id: "1"}).limited("admission")
}
