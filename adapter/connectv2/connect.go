// Package connectv2 enforces a guard's rules in the servers of connectrpc.com/connect/v2,
// over the Connect, gRPC and gRPC-Web protocols.
package connectv2

import (
	"context"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/transport/adapt"
)

// NewInterceptor returns the interceptor for [connect.NewServer]. Put it after those
// that log, recover and authenticate.
//
// Refusals reach the caller as Connect errors with their details, also where a handler
// passes them on. errors.As still finds the [interceptor.Refusal]. A handler's other
// errors are left to Connect.
func NewInterceptor(guard *interceptor.Guard) connect.ServerInterceptor {
	e := engine.Of(guard)
	return func(next connect.ServerFunc) connect.ServerFunc {
		return func(ctx context.Context, spec connect.Spec, inner connect.ServerStream) error {
			c := newCall(ctx, e)
			ctx = engine.WithCaller(ctx, c)
			switch m := e.Method(spec.Procedure); {
			case m == nil:
				return c.FromHandler(next(ctx, spec, inner))
			case spec.StreamType == connect.StreamTypeUnary:
				return serveUnary(ctx, c, m, spec, inner, next)
			default:
				return c.Stream(ctx, m, conn{inner}, func(s *engine.Stream) error {
					return next(s.Context(), spec, &stream{inner, c, s})
				})
			}
		}
	}
}

func newCall(ctx context.Context, e *engine.Engine) *adapt.ConnectCall {
	info, ok := connect.CallInfoForServerContext(ctx)
	if !ok { // a test has called the ServerFunc itself
		info = &connect.CallInfo{}
	}
	request := adapt.Request{RemoteAddr: info.PeerAddr, Host: info.RequestHeader().Get("Host"), Fields: fields{info.RequestHeader()}}
	if server, ok := info.TransportInfo.(*connecthttp.ServerInfo); ok {
		request.TLS = server.TLS()
	}
	return &adapt.ConnectCall{
		Request: request,
		Engine:  e, Version: version{}, Protocol: info.Protocol,
		ResponseHeader: fields{info.ResponseHeader()}, ResponseTrailer: fields{info.ResponseTrailer()},
	}
}

// fields makes [adapt.Fields] of a Header.
type fields struct{ *connect.Header }

func (f fields) Del(name string) { f.Delete(name) }

// A conn is the [engine.Conn] of a stream.
type conn struct{ connect.ServerStream }

func (c conn) RecvMsg(m any) error { return c.Receive(m) }
func (c conn) SendMsg(m any) error { return c.Send(m) }

// A stream is what a handler sends and receives on.
type stream struct {
	connect.ServerStream
	call    *adapt.ConnectCall
	guarded *engine.Stream
}

func (s *stream) Receive(m any) error { return s.call.Convert(s.guarded.RecvMsg(m)) }
func (s *stream) Send(m any) error    { return s.call.Convert(s.guarded.SendMsg(m)) }
