// Package connectv1 enforces a guard's rules in the handlers of connectrpc.com/connect,
// over the Connect, gRPC and gRPC-Web protocols.
package connectv1

import (
	"context"
	"net/http"

	"connectrpc.com/connect"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/transport/adapt"
)

// NewInterceptor returns the interceptor for [connect.WithInterceptors]. Put it after
// those that log, recover and authenticate. It leaves a client's calls alone.
//
// Refusals reach the caller as Connect errors with their details, also where a handler
// passes them on. errors.As still finds the [interceptor.Refusal]. A handler's other
// errors are left to Connect.
func NewInterceptor(guard *interceptor.Guard) connect.Interceptor {
	return &guarded{engine.Of(guard)}
}

type guarded struct{ engine *engine.Engine }

func (*guarded) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return next
}

// An exchange is what a unary call's CallInfo and a stream have in common.
type exchange interface {
	Spec() connect.Spec
	Peer() connect.Peer
	RequestHeader() http.Header
	ResponseHeader() http.Header
	ResponseTrailer() http.Header
}

// begin returns a nil method if the call has no rules.
func (g *guarded) begin(ctx context.Context, e exchange) (context.Context, *transport, *engine.Method) {
	c := &transport{ConnectCall: adapt.ConnectCall{
		Request: adapt.Request{RemoteAddr: e.Peer().Addr, Host: e.RequestHeader().Get("Host"), Fields: adapt.Header(e.RequestHeader())},
		Engine:  g.engine, Version: version{}, Protocol: e.Peer().Protocol,
		ResponseHeader: adapt.Header(e.ResponseHeader()), ResponseTrailer: adapt.Header(e.ResponseTrailer()),
	}}
	return engine.WithCaller(ctx, c), c, g.engine.Method(e.Spec().Procedure)
}

func (g *guarded) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return func(ctx context.Context, inner connect.StreamingHandlerConn) error {
		ctx, c, m := g.begin(ctx, inner)
		if m == nil {
			return c.FromHandler(next(ctx, inner))
		}
		return c.Stream(ctx, m, conn{inner}, func(s *engine.Stream) error {
			return next(s.Context(), &stream{inner, &c.ConnectCall, s})
		})
	}
}

// A conn is the [engine.Conn] of a stream.
type conn struct{ connect.StreamingHandlerConn }

func (c conn) RecvMsg(m any) error { return c.Receive(m) }
func (c conn) SendMsg(m any) error { return c.Send(m) }

// A stream is what a handler sends and receives on.
type stream struct {
	connect.StreamingHandlerConn
	call    *adapt.ConnectCall
	guarded *engine.Stream
}

func (s *stream) Receive(m any) error { return s.call.Convert(s.guarded.RecvMsg(m)) }

func (s *stream) Send(m any) error {
	if m == nil { // sends only the headers
		return s.StreamingHandlerConn.Send(nil)
	}
	return s.call.Convert(s.guarded.SendMsg(m))
}
