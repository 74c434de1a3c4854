package doors_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"testing/fstest"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/protoguard/protoguard/adapter/nethttp"
	"github.com/protoguard/protoguard/guardtest"
	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

func withKey(ctx context.Context, key string) context.Context {
	return interceptor.ContextWithCaller(ctx, interceptor.Caller{IdempotencyKey: key})
}

func TestDoNeverRunsUnguarded(t *testing.T) {
	guard, err := interceptor.New(signedIn, interceptor.WithServices("test.v1.S"), interceptor.WithFiles(prototest.File(t, `
		message Request { string id = 1; }
		service S {
			rpc Call(Request) returns (Request) { option (protoguard.v1.method).idempotency = {}; }
			rpc Free(Request) returns (Request);
			rpc Down(Request) returns (stream Request);
		}
		service Other { rpc Call(Request) returns (Request) { option (protoguard.v1.method).idempotency = {}; } }`)))
	expect.NoError(t, err)
	defer guard.Close()
	runs := 0
	handler := func(context.Context) (proto.Message, error) {
		runs++
		return nil, nil
	}
	for method, want := range map[string]string{
		"/test.v1.S/Cal": "there is no method", "test.v1.S.Call": "a full name has the form", "": "there is no method",
		"/test.v1.S/Down": "is a streaming method", "/test.v1.Other/Call": "WithServices leaves out test.v1.Other",
	} {
		_, err := guard.Do(t.Context(), method, &request{}, handler)
		wantError(t, err, want)
		_, err = nethttp.Middleware(guard, method, decode)
		wantError(t, err, want)
	}
	for _, method := range unaryMethods {
		for req, want := range map[proto.Message]string{nil: "not nil", (*request)(nil): "not nil", &emptypb.Empty{}: "not a google.protobuf.Empty"} {
			_, err := guard.Do(t.Context(), rig.FullMethod(method), req, handler)
			wantError(t, err, want)
		}
	}
	_, err = guard.Do(t.Context(), call, &request{}, nil)
	wantError(t, err, "the handler is nil")
	expect.Equal(t, "runs", runs, 0)

	_, err = guard.Do(t.Context(), rig.FullMethod("Free"), &request{}, handler)
	expect.NoError(t, err)
	expect.Equal(t, "runs of a method without rules", runs, 1)
}

func TestDoGoesByWithServicesAlone(t *testing.T) {
	files := prototest.File(t, `
		message Request { string id = 1; }
		service S { rpc Call(Request) returns (Request) { option (protoguard.v1.method).idempotency = {required: true}; } }
		service Bare { rpc Call(Request) returns (Request); }`)
	do := func(method, policy string, opts ...interceptor.Option) error {
		guard, err := interceptor.New(append(opts, signedIn, interceptor.WithFiles(files),
			interceptor.WithPolicyFS(fstest.MapFS{"p": {Data: []byte(policy)}}, "p"))...)
		expect.NoError(t, err)
		defer guard.Close()
		_, err = guard.Do(t.Context(), method, &request{}, func(context.Context) (proto.Message, error) { return nil, nil })
		return err
	}
	wantError(t, do("/test.v1.Bare/Call", `entry {selector: "*" policy {`+limit(1, "")+`}}`, interceptor.WithServices("test.v1.S")),
		"WithServices leaves out test.v1.Bare")
	expect.NoError(t, do(call, `entry {selector: "test.v1.S.*" policy {disabled: true}}`))
}

// A policy file may give a method rules in one deployment and none in another.
func TestDoAnswersAlikeWithAndWithoutRules(t *testing.T) {
	s := start(t, limit(9, ""))
	for _, method := range unaryMethods {
		do := func(res proto.Message, err error) (proto.Message, error) {
			return s.guard.Do(t.Context(), rig.FullMethod(method), &request{}, func(context.Context) (proto.Message, error) { return res, err })
		}
		_, err := do(&request{}, nil)
		expect.Equal(t, method+": a message of another type", status.Code(err), codes.Internal)
		res, err := do((*response)(nil), status.Error(codes.NotFound, "gone"))
		expect.Equal(t, method+": a failure", fmt.Sprint(res == nil, status.Code(err)), "true NotFound")
	}
}

func TestUsersFunctionsSeeTheKeyOfDo(t *testing.T) {
	s := start(t, `idempotency: {key: "vars.key" wait: "0s"}`,
		interceptor.WithVar("key", func(ctx context.Context, _ proto.Message) (string, error) {
			return rig.Header(ctx, "idempotency-key"), nil
		}))
	s.handle = func(ctx context.Context, req *request, _, _ metadata.MD) (*response, error) {
		var keys []string
		keyed, addressed := withKey(ctx, "job of "+req.GetId()), interceptor.ContextWithCaller(ctx, interceptor.Caller{Addr: netip.IPv6Loopback()})
		for _, ctx := range []context.Context{ctx, ctx, addressed, keyed, keyed} {
			if _, err := s.guard.Do(ctx, call, req, func(ctx context.Context) (proto.Message, error) {
				keys = append(keys, idempotency.Key(ctx))
				return nil, nil
			}); err != nil {
				return nil, err
			}
		}
		return &response{Text: strings.Join(keys, ",")}, nil
	}
	s.each(func(t *testing.T, d door) {
		d.call(t.Context(), "Free", &request{Id: d.name}, headers(key, d.name)).is(t, "OK").says(t, ",,,job of "+d.name)
	})
}

func TestDoInsideAGuardedHandler(t *testing.T) {
	s := start(t, idempotent+`lock: {name: "l" key: "request.id" wait: "0s"}`+limit(10, "metered: true"))
	s.handle = func(ctx context.Context, req *request, _, _ metadata.MD) (*response, error) {
		spend := func(ctx context.Context) (proto.Message, error) { return nil, interceptor.Spend(ctx, "r", 7) }
		_, busy := s.guard.Do(ctx, call, req, spend)
		_, err := s.guard.Do(ctx, call, &request{Id: "inside " + req.GetId()}, spend)
		return &response{Text: string(guardtest.RefusalOf(busy).Reason)}, errors.Join(err, interceptor.Spend(ctx, "r", 2))
	}
	s.each(func(t *testing.T, d door) {
		d.ask(t, &request{Id: d.name}, key, d.name).is(t, "OK").says(t, rig.Busy)
		for id, used := range map[string]int64{d.name: 2, "inside " + d.name: 7} {
			quotas, err := s.guard.Peek(t.Context(), call, &request{Id: id})
			expect.NoError(t, err)
			expect.Equal(t, "the units of "+id, quotas[0].Used, used)
		}
	}, "proxy") // whose handler is in another process
}

func TestWhatDoStores(t *testing.T) {
	s := start(t, idempotent)
	failed, err := status.New(codes.NotFound, "gone").WithDetails(&errdetails.ResourceInfo{ResourceName: "orders/7"})
	expect.NoError(t, err)
	for name, c := range map[string]struct {
		response proto.Message
		err      error
		want     *status.Status
	}{
		"nothing":    {want: status.New(codes.OK, "")},
		"Connect v1": {err: asV1(failed.Err()), want: failed},
		"Connect v2": {err: asV2(failed.Err()), want: failed},
		"wrong type": {response: &request{Id: "x"}, want: status.New(codes.Internal, "the handler of /test.v1.S/Call returned a test.v1.Request instead of a test.v1.Response")},
	} {
		_, _ = s.guard.Do(withKey(t.Context(), name), call, &request{}, func(context.Context) (proto.Message, error) { return c.response, c.err })
		r := s.grpcDoor().ask(t, &request{}, key, name).says(t, "").has(t, "idempotency-replayed", "true")
		expect.Equal(t, name, r.status.String(), c.want.String())
		expect.Equal(t, name+": details", len(r.status.Details()), len(c.want.Details()))
	}
}

func TestDoInsideAHandler(t *testing.T) {
	s := start(t, idempotent+`rate_limit: {name: "r" key: "client_ip" limit: {count: 4 per: "1m"}}`, interceptor.WithQuotaTrailers())
	s.handle = func(ctx context.Context, req *request, _, _ metadata.MD) (*response, error) {
		runs, refusals := 0, 0
		keyed := withKey(ctx, "job of "+req.GetId())
		elsewhere := interceptor.ContextWithCaller(keyed, interceptor.Caller{Addr: netip.MustParseAddr("127.0.0.9")}) // a proxy, with no client
		for _, ctx := range []context.Context{ctx, ctx, keyed, keyed, ctx, elsewhere} {
			_, err := s.guard.Do(ctx, call, req, func(ctx context.Context) (proto.Message, error) {
				runs++
				return nil, grpc.SetTrailer(ctx, metadata.Pairs("inner", "leaked"))
			})
			if guardtest.RefusalOf(err).Reason == interceptor.ReasonRateLimited {
				refusals++
			} else if err != nil {
				return nil, err
			}
		}
		return &response{Text: fmt.Sprint(runs, " runs, ", refusals, " refused")}, nil
	}
	var n atomic.Int32
	s.each(func(t *testing.T, d door) {
		ip := fmt.Sprint("203.0.113.", n.Add(1))
		want := "3 runs, 1 refused"
		if n.Load() > 4 { // the proxy's own counter is full too
			want = "3 runs, 2 refused"
		}
		d.call(t.Context(), "Free", &request{Id: d.name}, headers(key, d.name, forwarded, ip)).is(t, "OK").says(t, want).
			has(t, "inner", "", "retry-after", "", "ratelimit-limit", "", "idempotency-replayed", "")
		d.ask(t, &request{}, forwarded, ip).is(t, rig.Limited)
	})
}
