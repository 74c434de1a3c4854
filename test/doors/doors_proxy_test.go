package doors_test

import (
	"context"
	"errors"
	"log/slog"

	"go.opentelemetry.io/otel/metric/noop"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
	"github.com/protoguard/protoguard/internal/testing/rig"
	"github.com/protoguard/protoguard/internal/transport/proxy"
	identityv1 "github.com/protoguard/protoguard/proto/protoguard/identity/v1"
)

// admitAll leaves user and vars to the functions that the guard has for every door.
type admitAll struct {
	identityv1.UnimplementedIdentityServiceServer
}

func (admitAll) Identify(context.Context, *identityv1.IdentifyRequest) (*identityv1.IdentifyResponse, error) {
	return &identityv1.IdentifyResponse{}, nil
}

// proxyDoor puts the guard in a proxy, and the handlers in a server without one.
func (s *server) proxyDoor() door {
	listener := proxytest.Listen(s.t)
	upstream := grpc.NewServer(grpc.UnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (res any, err error) {
		defer func() {
			if recover() != nil { // as a crash would
				listener.Break()
			}
		}()
		if res, err = handler(ctx, req); errors.Is(err, idempotency.ErrNoEffect) {
			_ = grpc.SetTrailer(ctx, metadata.Pairs("protoguard-no-effect", "true"))
		}
		return res, err
	}))
	s.register(upstream)
	go func() { _ = upstream.Serve(listener) }()
	s.t.Cleanup(upstream.Stop)

	identity := grpc.NewServer()
	identityv1.RegisterIdentityServiceServer(identity, admitAll{})
	p, err := proxy.New(proxy.Guard{Engine: engine.Of(s.guard), Unary: s.guard.UnaryServerInterceptor(), Stream: s.guard.StreamServerInterceptor()},
		proxy.Config{
			Upstream: proxy.Server{Target: listener.Addr().String()}, Identity: proxy.Server{Target: s.serve(identity)}, IdentityTimeout: expect.Timeout,
			Logger: slog.New(slog.DiscardHandler), Meters: noop.NewMeterProvider(),
		})
	expect.NoError(s.t, err)
	s.t.Cleanup(func() { _ = p.Shutdown(s.t.Context()) })
	return s.doorOn("proxy", rig.Dial(s.t, s.serve(p.Server)).Conn)
}
