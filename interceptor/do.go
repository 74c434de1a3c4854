package interceptor

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/transport/adapt"
)

// Do runs handler under the rules of a unary method such as "/shop.v1.Orders/Create",
// without a server. It shares counters, locks and records with that method's calls.
// [ContextWithCaller] gives it an address, headers and an idempotency key.
//
// handler returns the method's response, or nil for the empty one. Expressions see the
// code of its gRPC or Connect error. A refusal is a [*Refusal], and a replayed error a
// gRPC status. That keeps a Connect error's details only if the program imports the
// Connect adapter of its version.
//
// Inside another call's handler, Do has that call's address and headers, but not its
// idempotency key, and writes nothing to its headers or trailers.
//
// An unknown or streaming method, a service that [WithServices] leaves out, and a
// request that is nil or of another type are plain errors, and handler does not run.
func (g *Guard) Do(ctx context.Context, fullMethod string, request proto.Message, handler func(context.Context) (proto.Message, error)) (proto.Message, error) {
	target, err := g.engine().FindUnary(fullMethod)
	if err == nil {
		err = target.CheckRequest(request)
	}
	if err == nil && handler == nil {
		err = errors.New("the handler is nil")
	}
	if err != nil {
		return nil, fmt.Errorf("protoguard: Do: %w", err)
	}

	outer := callerOf(ctx)
	t := local{Caller: keyless{outer}}
	// In the handler, the key is spent, and gRPC's metadata goes to the record alone.
	ctx = grpc.NewContextWithServerTransportStream(engine.WithCaller(ctx, t.Caller), noStream(fullMethod))
	run := func(ctx context.Context, _ any) (any, error) {
		response, err := handler(ctx)
		if err != nil || response == nil {
			return nil, err
		}
		if got, want := proto.MessageName(response), target.Descriptor.Output().FullName(); got != want {
			return nil, status.Errorf(codes.Internal, "the handler of %s returned a %s instead of a %s", fullMethod, got, want)
		}
		return response, nil
	}
	if target.Rules == nil {
		return asResponse(run(ctx, request))
	}
	if given, ok := outer.(*givenCaller); ok {
		if err := adapt.CheckKey(target.Rules, given.keyLines()); err != nil {
			return nil, adapt.OwnError(status.Convert(err))
		}
		t.Caller = given
	}
	return asResponse(target.Rules.Unary(ctx, t, request, func(ctx context.Context, record bool) engine.Reply {
		r := runUnary(ctx, request, run, record)
		if record {
			adapt.RecordOrigin(g.engine(), &r)
		}
		return r
	}))
}

func asResponse(answer any, err error) (proto.Message, error) {
	response, _ := answer.(proto.Message)
	return response, confine(err)
}

// local is the [engine.Transport] of Do and Peek, which have nowhere to write metadata.
type local struct {
	engine.Caller
	adapt.AnyErrors
}

func (local) Rejected(_ context.Context, r engine.Reply)         { adapt.RestoreOrigin(r) }
func (local) Report(context.Context, engine.Reply, []rate.Quota) {}

// noStream lets a gRPC handler set metadata under Do. Its value is the method.
type noStream string

func (s noStream) Method() string             { return string(s) }
func (noStream) SetHeader(metadata.MD) error  { return nil }
func (noStream) SendHeader(metadata.MD) error { return nil }
func (noStream) SetTrailer(metadata.MD) error { return nil }
