package interceptor

import (
	"context"
	"net/netip"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/realip"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/transport/adapt"
	"github.com/protoguard/protoguard/internal/transport/clientip"
)

// UnaryServerInterceptor enforces the rules of unary methods. Put it after
// logging, recovery and authentication. A recovery interceptor between it and the
// handler would turn a panic into an ordinary error, whose outcome counts as known.
//
// Install both interceptors. If a service has rules on methods that need the other
// one and the program never asked for it, this one answers that service's calls with INTERNAL.
func (g *Guard) UnaryServerInterceptor() grpc.UnaryServerInterceptor {
	g.installed.take(&g.installed.unary, &g.installed.stream)
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		if err := g.installed.stream.check(info.FullMethod); err != nil {
			return nil, err
		}
		m := g.engine().Method(info.FullMethod)
		if m == nil {
			return handler(ctx, req)
		}
		return m.Unary(ctx, transport{}, req, func(ctx context.Context, record bool) engine.Reply {
			return runUnary(ctx, req, handler, record)
		})
	}
}

func runUnary(ctx context.Context, req any, handler grpc.UnaryHandler, record bool) (r engine.Reply) {
	if record {
		return runRecorded(ctx, req, handler)
	}
	r.Response, r.Err = handler(ctx, req)
	return r
}

// StreamServerInterceptor enforces the rules of streaming methods. It belongs in
// the same place as [Guard.UnaryServerInterceptor].
//
// Where rules read request, the handler starts once the first message has come.
func (g *Guard) StreamServerInterceptor() grpc.StreamServerInterceptor {
	g.installed.take(&g.installed.stream, &g.installed.unary)
	return func(srv any, inner grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		if err := g.installed.unary.check(info.FullMethod); err != nil && srv != nil { // an UnknownServiceHandler gets unary methods here
			return err
		}
		m := g.engine().Method(info.FullMethod)
		if m == nil {
			return handler(srv, inner)
		}
		s := &stream{ServerStream: inner}
		return m.Stream(inner.Context(), s, inner, func(guarded *engine.Stream) error {
			s.guarded = guarded
			if quotas := m.ReportedQuotas(guarded.Context()); len(quotas) > 0 {
				s.reportInHeader(inner.Context(), engine.Reply{}, quotas)
			}
			return handler(srv, s)
		})
	}
}

// transport is the [engine.Transport] of gRPC, which keeps a call in its context.
// It ignores errors from setting metadata: they mean that the caller has left.
type transport struct{ adapt.GRPCErrors }

func (transport) Addr(ctx context.Context) (addr, resolved netip.Addr) {
	if p, ok := peer.FromContext(ctx); ok {
		addr = clientip.Of(p.Addr)
	}
	resolved, _ = realip.FromContext(ctx)
	return addr, resolved
}

func (transport) Header(ctx context.Context, name string) []string {
	return metadata.ValueFromIncomingContext(ctx, name)
}

func (t transport) PeerHeader(ctx context.Context, name string) []string { return t.Header(ctx, name) }

func (transport) WithHeaders(ctx context.Context) context.Context { return ctx }

func (transport) Rejected(ctx context.Context, r engine.Reply) {
	if r.Replayed {
		_ = grpc.SetHeader(ctx, r.Header)
		_ = grpc.SetTrailer(ctx, r.Trailer)
	} else { // for the line of a go-grpc-middleware logger further out
		logging.AddFields(ctx, logging.Fields{"protoguard.rule", r.Refusal.Rule, "protoguard.reason", r.Refusal.Reason})
	}
}

func (transport) Report(ctx context.Context, r engine.Reply, quotas []rate.Quota) {
	_ = grpc.SetTrailer(ctx, reportToGateway(ctx, trailer(ctx, r, quotas), r, quotas))
}

// A stream is what a handler sends and receives on, and also its call's transport. It is always a
// new wrapper, so that interceptors further out never see the handler's context.
type stream struct {
	grpc.ServerStream
	transport
	guarded *engine.Stream
}

func (s *stream) Context() context.Context { return s.guarded.Context() }
func (s *stream) RecvMsg(m any) error      { return s.guarded.RecvMsg(m) }
func (s *stream) SendMsg(m any) error      { return s.guarded.SendMsg(m) }

func (s *stream) Report(ctx context.Context, r engine.Reply, quotas []rate.Quota) {
	s.SetTrailer(trailer(ctx, r, quotas))
	if r.Refusal != nil {
		s.reportInHeader(ctx, r, quotas)
	}
}

// reportInHeader repeats the report in the header, for a gateway, which never reads a stream's
// trailers.
func (s *stream) reportInHeader(ctx context.Context, r engine.Reply, quotas []rate.Quota) {
	if md := reportToGateway(ctx, metadata.MD{}, r, quotas); len(md) > 0 {
		_ = s.SetHeader(md) // too late once a message has gone out
	}
}
