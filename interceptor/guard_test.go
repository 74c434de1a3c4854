package interceptor_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/lock"
	"github.com/protoguard/protoguard/ratelimit"
	"github.com/protoguard/protoguard/rules"
)

func TestNewReportsEveryMistake(t *testing.T) {
	_, err := interceptor.New(
		interceptor.WithFiles(compile(t, rpc(unary,
			limit("a", `key: ["user", "vars.plan"] store: "locks" on_reject: "nobody"`+onceAMinute)+`lock: {name: "l" store: "redis"}`))),
		interceptor.WithLockStore("locks", lock.NewMemoryStore(lock.MemoryOptions{})),
		interceptor.WithLockStore("locks", nil),
		interceptor.WithRateLimitStore("memory", nil),
		interceptor.WithIdempotencyStore(" x", nil),
		interceptor.WithTrustedProxies(netip.Prefix{}),
		interceptor.WithIPv6Prefix(129),
		interceptor.WithStoreTimeout(0),
		interceptor.WithReplicaAcks(-1),
		interceptor.WithMemoryLimits(-1, 0),
		interceptor.WithMaxWaiters(0),
		interceptor.WithMaxResultSize(0),
		interceptor.WithCloseTimeout(0),
		interceptor.WithRedis(nil),
	)
	mistakes, _ := errors.AsType[rules.Mistakes](err)
	expect.Equal(t, "mistakes in the rules", len(mistakes), 5)
	contains(t, err.Error(), "WithUser", "plan", "nobody", `WithLockStore("locks"): the name is registered twice`, "the value is nil",
		"a built-in store", "spaces around it", "WithTrustedProxies", "WithIPv6Prefix: 129", "WithStoreTimeout", "WithReplicaAcks",
		"WithMemoryLimits", "WithMaxWaiters", "WithMaxResultSize", "WithCloseTimeout", "WithRedis")
}

func TestAStoreStandsInForRedis(t *testing.T) {
	standIn := interceptor.WithRateLimitStore("redis", ratelimit.NewMemoryStore(ratelimit.MemoryOptions{}))
	r := start(t, limit("a", `store: "redis"`+onceAMinute), standIn)
	r.call(&request{}).ok()
	r.call(&request{}).limited("a")

	client := redistest.Shared(t, "miniredis").Client(t)
	for cause, opts := range map[string][]interceptor.Option{
		"already registered": {standIn, interceptor.WithRedis(client)},
		"a built-in store":   {interceptor.WithRedis(client), standIn},
	} {
		_, err := interceptor.New(opts...)
		contains(t, fmt.Sprint(err), cause)
	}
}

func TestRingIsRefused(t *testing.T) {
	ring := redis.NewRing(&redis.RingOptions{})
	defer ring.Close()
	_, err := interceptor.New(interceptor.WithRedis(ring))
	contains(t, err.Error(), "WithRedis", "Ring")
}

func TestWithServices(t *testing.T) {
	files := interceptor.WithFiles(compile(t, rpc(unary, limit("a", onceAMinute))))
	_, err := interceptor.New(files, interceptor.WithServices("test.v1.Z"))
	contains(t, err.Error(), "test.v1.Z")
}

// A proxy serves every method, known or invented, as a stream.
func TestUnknownServiceHandler(t *testing.T) {
	guard, err := interceptor.New(
		interceptor.WithFiles(compile(t, rpc(unary, byID)+rpc(otherUnary, limit("a", `key: "request.id"`+onceAMinute)))),
		interceptor.WithUser(func(context.Context) string { return "a" }))
	expect.NoError(t, err)
	defer guard.Close()
	r := rig{service: `rpc Unused(Request) returns (Response);`, server: []grpc.ServerOption{
		grpc.ChainStreamInterceptor(guard.StreamServerInterceptor()),
		grpc.UnknownServiceHandler(func(_ any, s grpc.ServerStream) error { return echo(s) }),
	}}.start(t)
	r.invoke(t.Context(), "Invented", &request{Id: "1"}).says("1")
	r.invoke(t.Context(), "Other", &request{Id: "1"}).says("1")
	r.invoke(t.Context(), "Other", &request{Id: "1"}).limited("a")
	contains(t, r.call(&request{Id: "1"}).fails(codes.Internal).message(), "idempotent")
}

func TestRulesAreNotSkippedForAnotherCodec(t *testing.T) {
	r := start(t, limit("a", `when: "request.n > 0"`+onceAMinute))
	_, err := r.guard.UnaryServerInterceptor()(t.Context(), []byte("raw"), &grpc.UnaryServerInfo{FullMethod: "/test.v1.S/Call"}, nil)
	expect.Equal(t, "code", status.Code(err), codes.Internal)
}

func TestMemoryLimits(t *testing.T) {
	r := start(t, byID, interceptor.WithMemoryLimits(1, 1))
	r.call(&request{Id: "1"}).ok()
	r.call(&request{Id: "1"}).refused(codes.FailedPrecondition, interceptor.ReasonIdempotencyResultNotStored, "idempotency")
	r.call(&request{Id: "2"}).unavailable("idempotency")
}

func TestCloseLetsRunningCallsFinish(t *testing.T) {
	policy := byID + `lock: {name: "l" key: "request.id" wait: "0s"}` + limit("a", `key: "request.id" count_if: "false" wait: "0s"`+onceAMinute)
	for _, policy := range []string{policy, strings.TrimPrefix(policy, byID)} {
		client := redistest.Start(t).Client(t)
		opts := append(onRedis(t, client), interceptor.WithCloseTimeout(time.Minute))
		r, other := start(t, policy, opts...), start(t, policy, opts...)
		release := r.block()
		running := r.background(&request{Id: "slow"})
		r.awaitRuns(1)

		closed := make(chan error)
		go func() { closed <- r.guard.Close() }()
		expect.Eventually(t, func() bool { return status.Code(r.call(&request{}).err) == codes.Unavailable })
		release()
		expect.NoError(t, <-closed)
		running().says("slow")
		other.call(&request{Id: "slow"}).ok()
		expect.Equal(t, "the result was stored", other.runs.Load() == 0, strings.HasPrefix(policy, byID))
	}
}

func TestCloseIsBounded(t *testing.T) {
	r := start(t, `lock: {name: "l"}`, interceptor.WithCloseTimeout(time.Millisecond))
	r.handle = func(ctx context.Context, _ *request) (*response, error) {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	running := r.background(&request{})
	r.awaitRuns(1)
	contains(t, r.guard.Close().Error(), "still running when the Guard closed: 1")
	running().fails(codes.Canceled)
}

func TestCloseLeavesNoGoroutine(t *testing.T) {
	server := redistest.Start(t)
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	t.Run("a server's life", func(t *testing.T) {
		r := start(t, allKinds, onRedis(t, server.Client(t))...)
		r.call(&request{Id: "1"}).ok()
		expect.NoError(t, r.guard.Close())
	})
}

func TestAnAdapterReachesTheGuardsOwnEngine(t *testing.T) {
	r := start(t, limit("a", onceAMinute))
	r.call(&request{}).ok()
	e := engine.Of(r.guard)
	plan := e.Method("/test.v1.S/Call").Plan
	result, err := e.Limiter.Inspect(t.Context(), rate.Bind(plan, plan.RateLimits[0], nil).Bound, "")
	expect.NoError(t, err)
	expect.Equal(t, "used", result.Limits[0].Used, 1)
}
