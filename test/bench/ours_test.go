package bench

import (
	"context"
	"encoding/binary"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

// Any generated message with one string field will do.
type message = healthpb.HealthCheckRequest

func newMessage(text string) *message { return &message{Service: text} }

const (
	method = "/grpc.health.v1.S/Call"
	// Enough that every call is admitted.
	highLimit = 50_000_000
)

// requests returns n requests that look like addresses.
func requests(n int) []*message {
	all := make([]*message, n)
	for i := range all {
		all[i] = newMessage(fmt.Sprintf("10.%d.%d.%d", i>>16, i>>8&255, i&255))
	}
	return all
}

func rateLimit(name, key, more string, periods ...string) string {
	for _, per := range periods {
		more += fmt.Sprintf(" limit: {count: %d, per: %q}", highLimit, per)
	}
	return fmt.Sprintf("rate_limit: {name: %q key: %q %s} ", name, key, more)
}

// guard returns the whole interceptor, on default settings, for one method.
func guard(b *testing.B, policy string, opts ...interceptor.Option) grpc.UnaryServerInterceptor {
	b.Helper()
	return newGuard(b, policy, opts...).UnaryServerInterceptor()
}

func newGuard(b *testing.B, policy string, opts ...interceptor.Option) *interceptor.Guard {
	b.Helper()
	return newGuardFor(b, "", policy, opts...)
}

// newGuardFor takes "stream " for a method that receives one.
func newGuardFor(b *testing.B, stream, policy string, opts ...interceptor.Option) *interceptor.Guard {
	b.Helper()
	files := prototest.Files(b, schema(stream, policy))
	g, err := interceptor.New(append(opts, interceptor.WithFiles(files), interceptor.WithLogger(slog.New(slog.NewTextHandler(failure{b}, nil))))...)
	must(b, err)
	b.Cleanup(func() { must(b, g.Close()) })
	return g
}

func schema(stream, policy string) map[string]string {
	return map[string]string{"bench.proto": `syntax = "proto3";
		package grpc.health.v1;
		import "protoguard/v1/policy.proto";
		message HealthCheckRequest { string service = 1; }
		service S { rpc Call(` + stream + `HealthCheckRequest) returns (HealthCheckRequest) { option (protoguard.v1.method) = {` + policy + `}; } }`}
}

// A failure is a log that fails the run, since counting locally in an outage would flatter us.
type failure struct{ *testing.B }

func (f failure) Write(line []byte) (int, error) {
	f.Errorf("%s", line)
	return len(line), nil
}

func (s setting) guard(b *testing.B, policy string) grpc.UnaryServerInterceptor {
	b.Helper()
	return guard(b, policy, interceptor.WithRedis(s.connect(b)), interceptor.WithPartitions(s.partitions))
}

var (
	callInfo = &grpc.UnaryServerInfo{FullMethod: method}
	response = newMessage("a response of ordinary size")
)

func answer(context.Context, any) (any, error) { return response, nil }

// through makes calls through an interceptor alone, without a network.
func through(intercept grpc.UnaryServerInterceptor, reqs []*message, handler grpc.UnaryHandler) work {
	return func(ctx context.Context, _, n int) error {
		_, err := intercept(ctx, reqs[n%len(reqs)], callInfo, handler)
		return err
	}
}

// A decisionCount is a hook that counts the calls in batches for a single key.
type decisionCount struct{ atomic.Int64 }

func (*decisionCount) DialHook(next redis.DialHook) redis.DialHook { return next }

func (*decisionCount) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (c *decisionCount) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		// The script's name, its digest, the number of keys, the receipt, the key, the serial, the
		// operations and their rules. Each operation has its length, and its number of calls.
		const argCount, argKey, argOperations, callsAt = 8, 4, 6, 6
		if args := cmd.Args(); len(args) == argCount {
			key, _ := args[argKey].(*string)
			if operations, ok := args[argOperations].(*string); ok && key != nil && strings.Contains(*key, ":r1:") {
				for rest := []byte(*operations); len(rest) > 0; rest = rest[binary.LittleEndian.Uint16(rest):] {
					c.Add(int64(binary.LittleEndian.Uint16(rest[callsAt:])))
				}
			}
		}
		return next(ctx, cmd)
	}
}

func ours(w work) contender { return contender{name: "protoguard", work: w} }

// serveGRPC starts a real server on loopback, and returns its address.
func serveGRPC(b *testing.B, intercept grpc.UnaryServerInterceptor) string {
	b.Helper()
	server := grpc.NewServer()
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "grpc.health.v1.S", Methods: []grpc.MethodDesc{{
		MethodName: "Call",
		Handler: func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			req := new(message)
			if err := decode(req); err != nil || intercept == nil {
				return response, err
			}
			return intercept(ctx, req, callInfo, answer)
		},
	}}}, nil)
	listener, err := new(net.ListenConfig).Listen(b.Context(), "tcp", "127.0.0.1:0")
	must(b, err)
	go func() { _ = server.Serve(listener) }()
	b.Cleanup(server.Stop)
	return listener.Addr().String()
}

func dial(b *testing.B, addr string) *grpc.ClientConn {
	b.Helper()
	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(b, err)
	b.Cleanup(func() { _ = conn.Close() })
	return conn
}

// overGRPC makes calls to a real server, over four connections.
func overGRPC(b *testing.B, intercept grpc.UnaryServerInterceptor, reqs []*message) work {
	b.Helper()
	return callsTo(b, serveGRPC(b, intercept), reqs)
}

func callsTo(b *testing.B, addr string, reqs []*message) work {
	b.Helper()
	conns := [...]*grpc.ClientConn{dial(b, addr), dial(b, addr), dial(b, addr), dial(b, addr)}
	return func(ctx context.Context, caller, n int) error {
		return conns[caller%len(conns)].Invoke(ctx, method, reqs[n%len(reqs)], new(message))
	}
}
