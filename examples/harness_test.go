package examples_test

import (
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/guardtest"
	"github.com/protoguard/protoguard/interceptor"
)

// A stage is one guarded service on loopback, with a clock that stands still so
// that the output is exact. In a test, which has a *testing.T, use guardtest.
type stage struct {
	guard   *interceptor.Guard
	server  *grpc.Server
	conn    *grpc.ClientConn
	elapsed atomic.Int64
}

// start serves impl behind authentication and a guard with the given options.
func start(service *grpc.ServiceDesc, impl any, opts ...interceptor.Option) *stage {
	s := newStage(service, opts...)
	s.serve(grpc.NewServer(
		grpc.ChainUnaryInterceptor(auth.UnaryServerInterceptor(authenticate), s.guard.UnaryServerInterceptor()),
		grpc.ChainStreamInterceptor(auth.StreamServerInterceptor(authenticate), s.guard.StreamServerInterceptor()),
	), service, impl)
	return s
}

func newStage(service *grpc.ServiceDesc, opts ...interceptor.Option) *stage {
	s, epoch := new(stage), time.Now().Truncate(time.Second)
	s.guard = must(interceptor.New(append(opts,
		interceptor.WithUser(userOf),
		interceptor.WithServices(service.ServiceName), // the other recipes' rules are linked too
		interceptor.WithTrustedProxies(),              // none, unless the recipe names some
		interceptor.WithClock(func() time.Time { return epoch.Add(time.Duration(s.elapsed.Load())) }),
	)...))
	return s
}

func (s *stage) serve(server *grpc.Server, service *grpc.ServiceDesc, impl any) {
	server.RegisterService(service, impl)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(listener) }() // a failure shows in the calls
	s.server = server
	s.conn = must(grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
}

func (s *stage) advance(d time.Duration) { s.elapsed.Add(int64(d)) }

func (s *stage) stop() {
	_ = s.conn.Close()
	s.server.GracefulStop()
	_ = s.guard.Close()
}

type userKey struct{}

// authenticate takes the bearer token for the user's name, where a real service
// would verify it. A call without one is anonymous.
func authenticate(ctx context.Context) (context.Context, error) {
	name, _ := auth.AuthFromMD(ctx, "bearer")
	return context.WithValue(ctx, userKey{}, name), nil
}

func userOf(ctx context.Context) string {
	name, _ := ctx.Value(userKey{}).(string)
	return name
}

// as returns a client's context for that user, with further headers.
func as(user string, headers ...string) context.Context {
	return metadata.AppendToOutgoingContext(context.Background(), append(headers, "authorization", "Bearer "+user)...)
}

// outcome describes a call's end as its client sees it.
func outcome(err error) string {
	r := guardtest.RefusalOf(err)
	switch {
	case r.Reason == "":
		return status.Code(err).String()
	case r.RetryAfter == 0:
		return fmt.Sprintf("%s by %s", r.Reason, r.Rule)
	default:
		return fmt.Sprintf("%s by %s, retry in %s", r.Reason, r.Rule, r.RetryAfter)
	}
}

// atOnce makes n calls in parallel and counts their outcomes.
func atOnce(n int, call func(i int) error) map[string]int {
	outcomes := make([]string, n)
	var calls sync.WaitGroup
	for i := range n {
		calls.Go(func() { outcomes[i] = outcome(call(i)) })
	}
	calls.Wait()
	counts := map[string]int{}
	for _, o := range outcomes {
		counts[o]++
	}
	return counts
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
