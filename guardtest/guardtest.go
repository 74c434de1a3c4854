// Package guardtest tests a service's own rules without Redis and without
// waiting: state is in memory, and its clock moves only when the test says so.
package guardtest

import (
	"context"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/shed"
	"github.com/protoguard/protoguard/internal/ground/suggest"
	"github.com/protoguard/protoguard/internal/transport/clientip"
)

// A Guard is an [interceptor.Guard] on a clock that stands still. The clock
// governs rate limits, bans and the ttl of idempotent results. Waits, timeouts
// and the leases of locks take real time. It is safe for concurrent use.
type Guard struct {
	*interceptor.Guard
	t       testing.TB
	start   time.Time
	elapsed atomic.Int64
}

// New returns a Guard that is closed with the test, or fails the test with the
// mistakes in the rules. Pass the options that your server uses, but not WithRedis.
func New(t testing.TB, opts ...interceptor.Option) *Guard {
	t.Helper()
	return NewAt(t, time.Now().Truncate(time.Second), opts...)
}

// NewAt is [New] with a clock that starts at a given time, such as just before a
// month's end.
func NewAt(t testing.TB, start time.Time, opts ...interceptor.Option) *Guard {
	t.Helper()
	g := &Guard{t: t, start: start}
	guard, err := interceptor.New(slices.Concat(opts, []interceptor.Option{
		interceptor.WithClock(g.Now),
		interceptor.WithTrustedProxies(netip.MustParsePrefix("127.0.0.1/32")), // for FromIP
	})...)
	if err != nil {
		t.Fatal(err)
	}
	g.Guard = guard
	t.Cleanup(func() {
		if err := guard.Close(); err != nil {
			t.Errorf("closing the guard: %v", err)
		}
	})
	if _, inRedis := engine.Of(guard).Handle().Host().Redis(); inRedis {
		t.Fatal("guardtest: leave out WithRedis, since Advance cannot move Redis's clock")
	}
	return g
}

// Now returns the time on the Guard's clock, for a memory store that stands in
// for one of your own.
func (g *Guard) Now() time.Time { return g.start.Add(time.Duration(g.elapsed.Load())) }

// Advance moves the clock forward by d.
func (g *Guard) Advance(d time.Duration) {
	g.t.Helper()
	if d < 0 {
		g.t.Fatalf("guardtest: Advance(%v): the clock cannot go back", d)
	}
	g.elapsed.Add(int64(d))
}

// Overload makes a shed rule act as if its back end had room for only so many calls at once,
// until end is called. Further calls queue, in real time. With 0, every call is shed at once.
func (g *Guard) Overload(rule string, calls int) (end func()) {
	g.t.Helper()
	if calls < 0 {
		g.t.Fatalf("guardtest: Overload(%q, %d): the number cannot be negative", rule, calls)
	}
	return g.shedder(rule).Pin(min(calls, shed.Unlimited))
}

// Queued returns how many calls are waiting in a shed rule's queue.
func (g *Guard) Queued(rule string) int {
	g.t.Helper()
	return g.shedder(rule).Stats().Queued
}

func (g *Guard) shedder(rule string) *shed.Shedder {
	g.t.Helper()
	all := engine.Of(g.Guard).Shedders
	if all[rule] == nil {
		g.t.Fatalf("guardtest: no shed rule is named %q%s", rule, suggest.Closest(rule, slices.Sorted(maps.Keys(all))))
	}
	return all[rule]
}

// Serve starts a gRPC server on loopback with the services that register adds,
// and returns a connection to it. Both end with the test. Interceptors in opts,
// such as authentication, run before the Guard's.
func (g *Guard) Serve(register func(*grpc.Server), opts ...grpc.ServerOption) *grpc.ClientConn {
	g.t.Helper()
	listener, err := new(net.ListenConfig).Listen(g.t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		g.t.Fatal(err)
	}
	server := grpc.NewServer(slices.Concat(opts, []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(g.UnaryServerInterceptor()),
		grpc.ChainStreamInterceptor(g.StreamServerInterceptor()),
	})...)
	register(server)
	go func() { _ = server.Serve(listener) }() // a failure shows in the test's calls
	g.t.Cleanup(server.Stop)

	conn, err := grpc.NewClient(listener.Addr().String(),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(), grpc.WithPerRPCCredentials(proxy(engine.Of(g.Guard).Callers().ClientIPHeader())))
	if err != nil {
		g.t.Fatal(err)
	}
	g.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// FromIP returns a context whose calls to [Guard.Serve]'s server have addr as
// their client_ip.
func FromIP(ctx context.Context, addr netip.Addr) context.Context {
	return metadata.AppendToOutgoingContext(context.WithValue(ctx, addrKey{}, addr), clientip.ForwardedFor, addr.String())
}

type addrKey struct{}

// A proxy reports the address of [FromIP] in the header of WithClientIPHeader, which is its value.
type proxy string

func (proxy) RequireTransportSecurity() bool { return false }

func (p proxy) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	addr, ok := ctx.Value(addrKey{}).(netip.Addr)
	if !ok || p == clientip.ForwardedFor {
		return nil, nil
	}
	return map[string]string{string(p): clientip.Line(string(p), addr)}, nil
}

// A Refusal is what a client can tell from a refused call. It is comparable.
type Refusal struct {
	Reason     interceptor.Reason
	Rule       string
	RetryAfter time.Duration
}

// RefusalOf reads a call's error. For any that is not a rule's refusal, nil
// included, it returns the zero Refusal.
func RefusalOf(err error) Refusal {
	var r Refusal
	for _, detail := range status.Convert(err).Details() {
		switch detail := detail.(type) {
		case *errdetails.ErrorInfo:
			if detail.GetDomain() == interceptor.Domain {
				r.Reason, r.Rule = interceptor.Reason(detail.GetReason()), detail.GetMetadata()["rule"]
			}
		case *errdetails.RetryInfo:
			r.RetryAfter = detail.GetRetryDelay().AsDuration()
		}
	}
	if r.Reason == "" {
		return Refusal{}
	}
	return r
}
