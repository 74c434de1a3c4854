package proxy

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/locking"
)

// lockGrace is how long a call keeps its locks once its caller has left, if the upstream does not answer.
const lockGrace = time.Minute

// serveUnary serves a unary method that has rules.
func (c *call) serveUnary(ctx context.Context) error {
	var request, response wire
	if err := c.receiveOnly(&request); err != nil {
		return err
	}
	var input, output any = &request, &response
	if c.route.readsFirst {
		decoded := c.route.method.NewRequest()
		if err := request.decode(decoded); err != nil {
			return err
		}
		input = decoded
	}
	answer, err := c.proxy.guard.Unary(ctx, input, &grpc.UnaryServerInfo{FullMethod: c.path}, func(ctx context.Context, _ any) (any, error) {
		if err := c.invoke(ctx, &request, &response); err != nil {
			return nil, err
		}
		if decoded := c.decodeResponse(&response); decoded != nil {
			output = decoded
		}
		return output, nil
	})
	if err != nil {
		return err
	}
	if answer == output {
		answer = &response
	}
	return c.caller.SendMsg(answer)
}

// receiveOnly receives the request of a method that takes just one. A second is
// refused, since the upstream might act on that and not on the one that the rules saw.
func (c *call) receiveOnly(request *wire) error {
	err := c.caller.RecvMsg(request)
	if err == nil {
		if err = c.caller.RecvMsg(&wire{}); errors.Is(err, io.EOF) {
			return nil
		}
	}
	if err == nil || errors.Is(err, io.EOF) {
		return status.Error(codes.Internal, "this method takes exactly one request")
	}
	return err
}

// decodeResponse returns nil if no rule reads it, or if it cannot be read. The engine then
// charges the call in full and stores no result, and the caller still gets its answer.
func (c *call) decodeResponse(response *wire) proto.Message {
	if !c.route.readsResponses {
		return nil
	}
	if decoded := c.route.method.NewResponse(); response.decode(decoded) == nil {
		return decoded
	}
	return nil
}

// invoke is the handler of a unary call.
func (c *call) invoke(ctx context.Context, request, response *wire) error {
	if len(c.route.Locks) > 0 && claims.Attempt(ctx) == 0 && holdsLock(ctx) { // a claim has detached it already
		var stop func()
		ctx, stop = c.outliveCaller(ctx)
		defer stop()
	}
	x, err := c.open(ctx, oneRequest)
	if err != nil {
		return err
	}
	defer x.close()
	_ = x.send(request) // a failure shows on receiving
	x.forwardHeader(ctx)
	responses := 0
	for ; responses < 2; responses++ {
		if err = x.receive(response); err != nil {
			break
		}
	}
	if responses == 2 || responses == 0 && errors.Is(err, io.EOF) {
		c.forwarding.Delivery = engine.CutOff
		return status.Error(codes.Internal, "the server did not send exactly one response")
	}
	err = x.end(ctx, err)
	if c.forwarding.Delivery == engine.CutOff && c.proxy.upstream.closed.Load() {
		locking.LeaveToLapse(ctx) // the proxy is stopping, and the upstream may still be at work
	}
	return err
}

func holdsLock(ctx context.Context) (holds bool) {
	locking.EachToken(ctx, func(string, string, int64) { holds = true })
	return holds
}

// outliveCaller returns a context that ends with a lost lock, but only lockGrace after the caller has
// left. A cancelled call tells nothing of when its handler returns, so a caller could otherwise
// free the lock while the upstream still works under it.
func (c *call) outliveCaller(ctx context.Context) (_ context.Context, stop func()) {
	detached, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	unwatch := context.AfterFunc(ctx, func() {
		if c.caller.Context().Err() != nil {
			select {
			case <-time.After(lockGrace):
			case <-detached.Done():
			}
		}
		cancel(context.Cause(ctx))
	})
	return detached, func() {
		unwatch()
		cancel(nil)
	}
}
