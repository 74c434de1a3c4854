package interceptor_test

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"strings"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func unaryOnly(g *interceptor.Guard) []grpc.ServerOption {
	return []grpc.ServerOption{grpc.UnaryInterceptor(g.UnaryServerInterceptor())}
}

func streamOnly(g *interceptor.Guard) []grpc.ServerOption {
	return []grpc.ServerOption{grpc.StreamInterceptor(g.StreamServerInterceptor())}
}

func both(g *interceptor.Guard) []grpc.ServerOption { return append(unaryOnly(g), streamOnly(g)...) }

// guardHealth puts a policy on the health service's unary method Check, or on its stream Watch.
func guardHealth(t *testing.T, method, policy string, opts ...interceptor.Option) *interceptor.Guard {
	t.Helper()
	file := `entry { selector: "grpc.health.v1.Health.` + method + `" policy {` + policy + `} }`
	guard, err := interceptor.New(append(opts, interceptor.WithServices("grpc.health.v1.Health"),
		interceptor.WithPolicyFS(fstest.MapFS{"p": {Data: []byte(file)}}, "p"))...)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = guard.Close() })
	return guard
}

func serveHealth(t *testing.T, listener net.Listener, dial func(context.Context, string) (net.Conn, error), opts []grpc.ServerOption) healthpb.HealthClient {
	t.Helper()
	server := grpc.NewServer(opts...)
	healthpb.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient("passthrough:///server", grpc.WithContextDialer(dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	expect.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return healthpb.NewHealthClient(conn)
}

func inProcess(*testing.T) (net.Listener, func(context.Context, string) (net.Conn, error)) {
	listener := bufconn.Listen(1 << 16)
	return listener, func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }
}

func TestAForgottenInterceptorFailsItsService(t *testing.T) {
	for _, c := range []struct {
		guarded string
		install func(*interceptor.Guard) []grpc.ServerOption
		remedy  string
	}{
		{"Watch", unaryOnly, "guard.StreamServerInterceptor()"},
		{"Check", streamOnly, "guard.UnaryServerInterceptor()"},
		{"Check", unaryOnly, ""},
		{"Watch", streamOnly, ""},
		{"*", both, ""},
	} {
		listener, dial := inProcess(t)
		guard := guardHealth(t, c.guarded, limit("a", onceAMinute), interceptor.WithLogger(slog.New(slog.DiscardHandler)))
		client := serveHealth(t, listener, dial, c.install(guard))
		_, unaryErr := client.Check(t.Context(), &healthpb.HealthCheckRequest{})
		stream, err := client.Watch(t.Context(), &healthpb.HealthCheckRequest{})
		expect.NoError(t, err)
		_, streamErr := stream.Recv()
		if err := cmp.Or(unaryErr, streamErr); c.remedy == "" {
			expect.NoError(t, err)
		} else {
			expect.Equal(t, "the code", status.Code(err), codes.Internal)
			contains(t, status.Convert(err).Message(), "/grpc.health.v1.Health/"+c.guarded, c.remedy)
		}
	}
}

func TestAForgottenInterceptorIsLoggedWithoutACall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		logged := func(guarded string, install func(*interceptor.Guard) []grpc.ServerOption) string {
			var log strings.Builder
			install(guardHealth(t, guarded, limit("a", onceAMinute), interceptor.WithLogger(slog.New(slog.NewTextHandler(&log, nil)))))
			time.Sleep(time.Minute)
			synctest.Wait()
			return log.String()
		}
		contains(t, logged("Watch", unaryOnly), "ERROR", "/grpc.health.v1.Health/Watch", "guard.StreamServerInterceptor()")
		contains(t, logged("Check", streamOnly), "ERROR", "guard.UnaryServerInterceptor()")
		expect.Equal(t, "with all that is needed", logged("*", both)+logged("Check", unaryOnly), "")
	})
}
