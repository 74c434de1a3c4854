package proxy

import (
	"cmp"
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/locking"
)

// Callers are not told gRPC's own errors, which name the upstream's address.
var (
	errStopping     = status.Error(codes.Unavailable, "the proxy is stopping")
	errNotDelivered = status.Error(codes.Unavailable, "the server cannot be reached, and has not begun the call")
)

const cutOffMessage = "the server's answer was lost, and the call may have taken effect"

// An exchange is a call's stream to the upstream.
type exchange struct {
	grpc.ClientStream
	progress
	call   *call
	conn   *connection
	ctx    context.Context
	cancel context.CancelCauseFunc
	// kept is about how much memory gRPC holds for a second attempt. It belongs to the goroutine that sends.
	kept int
}

var (
	bothWays = &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}
	// oneRequest ends the request in the frame of its message.
	oneRequest = &grpc.StreamDesc{ServerStreams: true}
)

// open sends the call's header. ctx is the handler's. Close the exchange afterwards.
func (c *call) open(ctx context.Context, shape *grpc.StreamDesc) (_ *exchange, err error) {
	x := &exchange{call: c, progress: progress{headerSeen: make(chan struct{}, 1)}}
	opts := c.callOptions()
	x.ctx, x.cancel = context.WithCancelCause(metadata.NewOutgoingContext(context.WithValue(ctx, progressKey{}, &x.progress), c.upstreamHeader(ctx)))
	if x.conn, err = c.proxy.upstream.take(); err == nil {
		x.ClientStream, err = x.conn.NewStream(x.ctx, shape, c.path, opts...)
	}
	if err != nil {
		defer x.close()
		return nil, x.failed(err)
	}
	return x, nil
}

// callOptions keeps the caller's codec, compression and authority.
func (c *call) callOptions() (opts []grpc.CallOption) {
	if name := c.codecName(); name != "" {
		opts = append(opts, grpc.CallContentSubtype(name))
	}
	if s, ok := grpc.ServerTransportStreamFromContext(c.caller.Context()).(interface{ RecvCompress() string }); ok && s.RecvCompress() != "" {
		opts = append(opts, grpc.UseCompressor(s.RecvCompress()))
	}
	if c.proxy.config.Upstream.TLS == nil { // under TLS it has to match the upstream's certificate
		opts = append(opts, grpc.CallAuthority(first(c.header[":authority"])))
	}
	return opts
}

func (x *exchange) close() {
	x.cancel(nil)
	if x.conn != nil {
		x.conn.release()
	}
}

// send forwards a request. gRPC keeps the requests until the upstream answers, in case it turns the
// call away. That ends after a window's worth, which one request of any size may exceed.
func (x *exchange) send(request *wire) error {
	const overhead = 256 // so that empty messages count
	if x.kept > streamWindow {
		x.Context() // its documented effect is to rule out another attempt
	} else {
		x.kept += request.data.Len() + overhead
	}
	return x.SendMsg(request)
}

// receive returns the next response, or how the call has ended: io.EOF for OK.
func (x *exchange) receive(response *wire) error {
	err := x.RecvMsg(response)
	if status.Code(err) == codes.Internal && x.answered.Load() && len(x.Trailer()[detailsTrailer]) == 1 {
		return asSent(err)
	}
	return err
}

// forwardHeader waits for the upstream's header. If its answer has none, the caller's has none
// either: a client's retry policy depends on that.
func (x *exchange) forwardHeader(ctx context.Context) {
	header, _ := x.Header() // a failure shows on receiving
	if header == nil {
		return
	}
	select {
	case <-x.headerSeen:
		// A server in Go compresses as its caller did, unless told otherwise.
		name := cmp.Or(*x.compression.Load(), encoding.Identity)
		_ = grpc.SetSendCompressor(x.call.caller.Context(), name) // fails if the caller does not accept it
	case <-x.ctx.Done():
	}
	_ = grpc.SendHeader(ctx, forCaller(header)) // fails if the caller has left
}

// end forwards the trailer, and returns the call's status. err is that of receiving.
func (x *exchange) end(ctx context.Context, err error) error {
	if errors.Is(err, io.EOF) {
		err = nil
	} else if !x.answered.Load() || x.ctx.Err() != nil || unreadable(err) {
		return x.failed(err)
	}
	trailer := x.Trailer()
	if first(trailer[noEffectTrailer]) == "true" {
		x.call.forwarding.Delivery = engine.AnsweredWithoutEffect
	}
	if err != nil && len(status.Convert(err).Proto().GetDetails()) > 0 {
		delete(trailer, detailsTrailer) // it is in err
	}
	_ = grpc.SetTrailer(ctx, forCaller(trailer)) // fails if the caller has left
	return err
}

// failed ends a call that has no answer from the upstream, and returns the caller's error.
func (x *exchange) failed(err error) error {
	c, delivery := x.call, engine.CutOff
	if !x.sent.Load() || !x.answered.Load() && x.compression.Load() == nil && turnedAway(err) {
		delivery = engine.NotDelivered
	}
	c.forwarding.Delivery = delivery
	code := status.Code(err)
	switch {
	case errors.Is(context.Cause(x.ctx), locking.ErrLost):
		return status.Error(codes.Aborted, "the call has lost its lock")
	case x.ctx.Err() != nil:
		if cause, ok := context.Cause(x.ctx).(interface{ GRPCStatus() *status.Status }); ok {
			return cause.GRPCStatus().Err()
		}
		return status.FromContextError(x.ctx.Err()).Err()
	case code == codes.DeadlineExceeded: // the upstream's timer was ahead of ours
		return status.FromContextError(context.DeadlineExceeded).Err()
	case c.proxy.upstream.closed.Load():
		return errStopping
	}
	c.proxy.telemetry.upstreamFailed(x.ctx, delivery, err)
	switch {
	case delivery == engine.NotDelivered:
		return errNotDelivered
	case unreadable(err):
		return err
	}
	return status.Error(code, cutOffMessage)
}
