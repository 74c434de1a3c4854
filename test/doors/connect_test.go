package doors_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect"
	connect2 "connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/protoguard/protoguard/adapter/connectv1"
	"github.com/protoguard/protoguard/adapter/connectv2"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

var call = rig.FullMethod("Call")

func TestAReplayTellsNoMoreThanConnectDid(t *testing.T) {
	s := start(t, idempotent)
	s.handle = func(_ context.Context, req *request, _, _ metadata.MD) (*response, error) {
		if req.GetId() == "remote" {
			return nil, connect2.NewError(connect2.CodeUnavailable, "secret").WithRemote()
		}
		return nil, errors.New("secret")
	}
	v1, v2 := s.connectDoor("v1", s.serveV1(), true), s.connectDoor("v2", s.serveV2(), true)
	for _, c := range []struct {
		first             door
		id, code, message string
	}{{v1, "shown", "Unknown", "secret"}, {v2, "hidden", "Unknown", ""}, {v2, "remote", "Internal", ""}} {
		for _, d := range []door{c.first, c.first, s.grpcDoor()} {
			expect.Equal(t, c.id, d.ask(t, &request{Id: c.id}, key, c.id).is(t, c.code).status.Message(), c.message)
		}
		expect.Equal(t, "runs", s.ran(c.id), 1)
	}
}

func TestInterceptorsAroundConnectV1(t *testing.T) {
	s := start(t, idempotent+limit(3, ""))
	var calls atomic.Int32
	outer := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
			info, _ := connect.CallInfoForHandlerContext(ctx)
			info.ResponseHeader().Add("Trace", fmt.Sprint(calls.Add(1)))
			res, err := next(ctx, connect.NewRequest(req.Any().(*request))) // which has no procedure
			if refusal, ok := errors.AsType[*interceptor.Refusal](err); ok {
				info.ResponseHeader().Set("Refused-By", refusal.Rule)
			}
			return res, err
		}
	})
	shared := connect.NewError(connect.CodeNotFound, errors.New("gone"))
	shared.Meta().Set("Why", "sold")
	url := s.listen(connect.NewUnaryHandlerSimple(call, func(ctx context.Context, _ *request) (*response, error) {
		info, _ := connect.CallInfoForHandlerContext(ctx)
		info.ResponseHeader().Add("Trace", "handler")
		return nil, shared
	}, connect.WithInterceptors(outer, connectv1.NewInterceptor(s.guard))))

	d := s.connectDoor("v1", url, true)
	for _, trace := range []string{"1", "2"} {
		r := d.ask(t, &request{}, key, "k").is(t, "NotFound")
		expect.Equal(t, "the header", r.header["trace"], []string{trace, "handler"})
		expect.Equal(t, "the error's metadata", r.header["why"], []string{"sold"})
	}
	expect.Equal(t, "the same over gRPC", s.grpcDoor().ask(t, &request{}, key, "k").trailer["why"], []string{"sold"})
	d.ask(t, &request{}).is(t, rig.Limited).has(t, "refused-by", "r")
	expect.Equal(t, "the handler's error", shared.Meta(), http.Header{"Why": {"sold"}})
}

func TestDynamicMessages(t *testing.T) {
	s := start(t, idempotent+limit(2, ""))
	method := s.methods.ByName("Call")
	var runs atomic.Int32
	reply := func(req *dynamicpb.Message) *dynamicpb.Message {
		runs.Add(1)
		res := dynamicpb.NewMessage(method.Output())
		res.Set(method.Output().Fields().ByName("text"), req.Get(method.Input().Fields().ByName("id")))
		return res
	}
	v1 := connect.NewUnaryHandlerSimple(call, func(_ context.Context, req *dynamicpb.Message) (*dynamicpb.Message, error) { return reply(req), nil },
		connect.WithInterceptors(connectv1.NewInterceptor(s.guard)),
		connect.WithRequestInitializer(func(_ connect.Spec, m any) error {
			*m.(*dynamicpb.Message) = *dynamicpb.NewMessage(method.Input())
			return nil
		}))
	server, v2 := connect2.NewServer(connectv2.NewInterceptor(s.guard)), http.NewServeMux()
	server.Register(connect2.Method{Spec: connect2.Spec{Procedure: call}, Handler: func(_ context.Context, _ connect2.Spec, stream connect2.ServerStream) error {
		req := dynamicpb.NewMessage(method.Input())
		if err := stream.Receive(req); err != nil {
			return err
		}
		res := reply(req)
		defer res.Reset() // as a pool would
		return stream.Send(res)
	}})
	connecthttp.Mount(v2, server)

	for i, h := range []http.Handler{v1, v2} {
		id := strings.Repeat("v", i+1)
		d := s.connectDoor(id, s.listen(h), true, connect.WithProtoJSON())
		d.ask(t, &request{Id: id}, key, id).says(t, id)
		d.ask(t, &request{Id: id}, key, id).says(t, id).has(t, "idempotency-replayed", "true")
		d.ask(t, &request{Id: id}).is(t, rig.Limited)
	}
	expect.Equal(t, "runs", runs.Load(), 2)
}

func TestABackEndsErrorIsLeftToConnect(t *testing.T) {
	s := start(t, idempotent)
	backEnd := fmt.Errorf("billing: %w", status.Error(codes.NotFound, "no table cards"))
	s.handle = func(context.Context, *request, metadata.MD, metadata.MD) (*response, error) { return nil, backEnd }
	s.stream = func(context.Context, string, messages) error { return backEnd }
	limited := start(t, limit(99, ""))
	limited.stream = s.stream
	streams := limited.connectDoors()
	for i, d := range s.connectDoors() {
		want := map[string]string{"v1": backEnd.Error(), "v2": ""}[d.name[:2]]
		for name, r := range map[string]result{
			"no rules":           d.call(t.Context(), "Free", &request{}, headers()),
			"a first call":       d.ask(t, &request{Id: d.name}, key, d.name),
			"its replay":         d.ask(t, &request{Id: d.name}, key, d.name).has(t, "idempotency-replayed", "true"),
			"a replay over gRPC": s.grpcDoor().ask(t, &request{Id: d.name}, key, d.name),
			"a free stream":      d.stream(t.Context(), "Both"),
			"a guarded stream":   streams[i].stream(t.Context(), "Down", &request{}),
		} {
			expect.Equal(t, d.name+", "+name, r.is(t, "Unknown").status.Message(), want)
		}
	}
}

func TestAConnectHandlerPassesOnTheErrorsOfDo(t *testing.T) {
	s := start(t, idempotent+limit(2, ""))
	gone := status.Error(codes.NotFound, "gone")
	s.handle = func(ctx context.Context, req *request, _, _ metadata.MD) (*response, error) {
		_, err := s.guard.Do(withKey(ctx, req.GetId()), call, req, func(context.Context) (proto.Message, error) {
			return nil, map[string]error{"own": asV2(gone), "back end": gone, "remote": connect2.NewError(connect2.CodeNotFound, "gone").WithRemote()}[req.GetId()]
		})
		return nil, fmt.Errorf("ordering: %w", err)
	}
	d := s.connectDoor("v2", s.serveV2(), true)
	for id, want := range map[string][2]string{"own": {"NotFound", "gone"}, "back end": {"Unknown", ""}, "remote": {"Internal", ""}} {
		for range 2 {
			expect.Equal(t, id, d.call(t.Context(), "Free", &request{Id: id}, headers()).is(t, want[0]).status.Message(), want[1])
		}
		d.call(t.Context(), "Free", &request{Id: id}, headers()).is(t, rig.Limited)
	}
}
