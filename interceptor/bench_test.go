package interceptor_test

import (
	"context"
	"net"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

// bare returns a function that takes one call through the interceptor alone.
func bare(t testing.TB, method, key string) func() {
	t.Helper()
	guard, err := interceptor.New(interceptor.WithTrustedProxies(), interceptor.WithFiles(
		compile(t, rpc(unary, limit("a", `key: "`+key+`" limit: {count: 1000000000000, per: "1h"}`)))))
	expect.NoError(t, err)
	t.Cleanup(func() { _ = guard.Close() })

	ctx := peer.NewContext(t.Context(), &peer.Peer{Addr: &net.TCPAddr{IP: net.IPv4(192, 0, 2, 1), Port: 4711}})
	ctx = metadata.NewIncomingContext(ctx, metadata.Pairs("api-key", "k", "a", "1", "b", "2", "c", "3", "d", "4"))
	intercept, info := guard.UnaryServerInterceptor(), &grpc.UnaryServerInfo{FullMethod: "/test.v1.S/" + method}
	req, res := &request{Phone: "+15550100"}, &response{}
	handler := func(context.Context, any) (any, error) { return res, nil }
	return func() {
		if _, err := intercept(ctx, req, info, handler); err != nil {
			t.Fatal(err)
		}
	}
}

var plainKeys = []string{"client_ip", "request.phone", "metadata['api-key']"}

func scratch() *[64]byte { return new([64]byte) }

func TestAllocations(t *testing.T) {
	want := map[string]float64{"client_ip": 3, "request.phone": 3, "metadata['api-key']": 4}
	if testing.AllocsPerRun(1, func() { scratch()[0] = 1 }) > 0 {
		// Built without inlining, as for a debugger, less stays on the stack.
		want = map[string]float64{"client_ip": 7, "request.phone": 7, "metadata['api-key']": 8}
	}
	expect.Equal(t, "without rules", testing.AllocsPerRun(100, bare(t, "Other", "client_ip")), 0)
	for _, key := range plainKeys {
		if n := testing.AllocsPerRun(1000, bare(t, "Call", key)); n != want[key] {
			t.Errorf("one limit by %s: %v allocations, want %v", key, n, want[key])
		}
	}
}

func BenchmarkNoRules(b *testing.B) { benchmark(b, bare(b, "Other", "client_ip")) }

func BenchmarkOneLimitInMemory(b *testing.B) {
	for _, key := range plainKeys {
		b.Run(key, func(b *testing.B) { benchmark(b, bare(b, "Call", key)) })
	}
}

func benchmark(b *testing.B, call func()) {
	b.Helper()
	b.ReportAllocs()
	for b.Loop() {
		call()
	}
}

func BenchmarkShed(b *testing.B) {
	for name, fields := range map[string]string{"bare": "", "expressions": `priority: "vars.plan == 'pro' ? 1 : 0" key: "vars.tenant"`} {
		b.Run(name, func(b *testing.B) {
			pro := func(context.Context, proto.Message) (string, error) { return "pro", nil }
			guard, err := interceptor.New(interceptor.WithVar("plan", pro), interceptor.WithVar("tenant", pro),
				interceptor.WithFiles(compile(b, rpc(unary, `shed: {name: "gpu" `+fields+`}`))))
			expect.NoError(b, err)
			defer guard.Close()
			ctx, cancel := context.WithTimeout(b.Context(), time.Hour)
			defer cancel()
			intercept, info, req := guard.UnaryServerInterceptor(), &grpc.UnaryServerInfo{FullMethod: "/test.v1.S/Call"}, &request{}
			handler := func(context.Context, any) (any, error) { return req, nil }
			benchmark(b, func() { _, _ = intercept(ctx, req, info, handler) })
		})
	}
}
