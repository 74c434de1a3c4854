package doors_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"connectrpc.com/connect"
	connect2 "connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	grpcgzip "google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/adapter/connectv1"
	"github.com/protoguard/protoguard/adapter/connectv2"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// An actor is an interceptor or a handler that does what the request's header Seed says.
type actor uint64

const (
	outerActor actor = iota + 1
	innerActor
	handlerActor
)

func (a actor) random(seed string) *rand.Rand {
	var n uint64
	_, _ = fmt.Sscan(seed, &n)
	return rand.New(rand.NewPCG(n, uint64(a)))
}

// outcome returns a response, or one of the errors that are stored. own makes the door's error of a gRPC status.
func outcome(random *rand.Rand, own func(error) error) (*response, error) {
	st, _ := status.New(pick(random, codes.NotFound, codes.InvalidArgument, codes.Internal), "no such order: 100% «sure»").
		WithDetails(&errdetails.ResourceInfo{ResourceName: "orders/7"})
	if err := pick(random, nil, nil, nil, own(st.Err()), st.Err(), fmt.Errorf("billing: %w", st.Err()), errors.New("disk full")); err != nil {
		return nil, err
	}
	return &response{Text: strings.Repeat("paid", pick(random, 0, 1, 1000))}, nil
}

func (a actor) setGRPCMetadata(ctx context.Context) *rand.Rand {
	random := a.random(rig.Header(ctx, "seed"))
	for _, set := range []func(context.Context, metadata.MD) error{grpc.SetHeader, grpc.SetTrailer} {
		h := http.Header{}
		editHeader(random, h)
		_ = set(ctx, toMetadata(h))
	}
	if random.IntN(3) == 0 {
		_ = grpc.SetSendCompressor(ctx, grpcgzip.Name)
	}
	return random
}

func (a actor) grpc(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	a.setGRPCMetadata(ctx)
	defer (a + 10).setGRPCMetadata(ctx)
	ctx, cancel := context.WithTimeout(ctx, expect.Timeout)
	defer cancel()
	return next(ctx, req)
}

func (a actor) v1() connect.Interceptor {
	return connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
			random := a.random(req.Header().Get("Seed"))
			info, _ := connect.CallInfoForHandlerContext(ctx)
			editHeader(random, info.ResponseHeader())
			editHeader(random, info.ResponseTrailer())
			res, err := next(ctx, req)
			editHeader(random, info.ResponseHeader())
			if err == nil {
				editHeader(random, res.Header())
				editHeader(random, res.Trailer())
			} else if failure, ok := errors.AsType[*connect.Error](err); ok && a != outerActor {
				editHeader(random, failure.Meta())
			}
			return res, err
		}
	})
}

type v2Header struct{ *connect2.Header }

func (h v2Header) Del(name string) { h.Delete(name) }

func (a actor) v2(next connect2.ServerFunc) connect2.ServerFunc {
	return func(ctx context.Context, spec connect2.Spec, stream connect2.ServerStream) error {
		info, _ := connect2.CallInfoForServerContext(ctx)
		random := a.random(info.RequestHeader().Get("Seed"))
		edit := func() {
			editHeader(random, v2Header{info.ResponseHeader()})
			editHeader(random, v2Header{info.ResponseTrailer()})
		}
		edit()
		defer edit()
		return next(ctx, spec, stream)
	}
}

// actingDoors returns every RPC door, with actors on both sides of the guard or of its absence.
func (s *server) actingDoors(guarded bool) (doors []door) {
	viaGRPC := []grpc.UnaryServerInterceptor{outerActor.grpc, innerActor.grpc}
	viaV1 := []connect.Interceptor{outerActor.v1(), innerActor.v1(), handlerActor.v1()}
	viaV2 := []connect2.ServerInterceptor{outerActor.v2, innerActor.v2, handlerActor.v2}
	if guarded {
		viaGRPC = slices.Insert(viaGRPC, 1, s.guard.UnaryServerInterceptor())
		viaV1 = slices.Insert(viaV1, 1, connectv1.NewInterceptor(s.guard))
		viaV2 = slices.Insert(viaV2, 1, connectv2.NewInterceptor(s.guard))
	}
	count := func(ctx context.Context, req *request) { _, _, _, _ = s.run(ctx, req) }
	// The HTTP middleware is chosen anew for each seed.
	listen := func(h http.Handler, from ...middleware) string {
		return s.listen(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, wrap := stack(actor(0).random(r.Header.Get("Seed")), slices.Concat(from, []middleware{session("outer-session"), defaults})...)
			wrap(h).ServeHTTP(w, r)
		}))
	}

	server := grpc.NewServer(grpc.ChainUnaryInterceptor(viaGRPC...))
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "test.v1.S", Methods: []grpc.MethodDesc{{
		MethodName: "Call",
		Handler: func(_ any, ctx context.Context, decode func(any) error, chain grpc.UnaryServerInterceptor) (any, error) {
			req := new(request)
			if err := decode(req); err != nil {
				return nil, err
			}
			return chain(ctx, req, &grpc.UnaryServerInfo{FullMethod: call}, func(ctx context.Context, _ any) (any, error) {
				count(ctx, req)
				return outcome(handlerActor.setGRPCMetadata(ctx), func(err error) error { return err })
			})
		},
	}}}, nil)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(s.t, err)
	go func() { _ = server.Serve(listener) }()
	s.t.Cleanup(server.Stop)
	s.conn = rig.Dial(s.t, listener.Addr().String()).Conn
	gateway := listen(s.newGateway(runtime.WithMetadata(func(_ context.Context, r *http.Request) metadata.MD {
		return metadata.Pairs("seed", r.Header.Get("Seed"))
	})), timeout, gzipLate)
	doors = append(doors, s.grpcDoor(), door{name: "gateway", call: func(ctx context.Context, method string, req *request, h http.Header) result {
		return s.post(ctx, gateway+"/"+method, req, h)
	}})

	v1 := connect.NewUnaryHandler(call, func(ctx context.Context, req *connect.Request[request]) (*connect.Response[response], error) {
		count(ctx, req.Msg)
		res, err := outcome(actor(20).random(req.Header().Get("Seed")), asV1)
		if err != nil {
			return nil, err
		}
		return connect.NewResponse(res), nil
	}, connect.WithInterceptors(viaV1...))
	v2, v2Server := http.NewServeMux(), connect2.NewServer(viaV2...)
	v2Server.Register(connect2.Method{Spec: connect2.Spec{Procedure: call}, Handler: func(ctx context.Context, _ connect2.Spec, stream connect2.ServerStream) error {
		req := new(request)
		if err := stream.Receive(req); err != nil {
			return err
		}
		count(ctx, req)
		info, _ := connect2.CallInfoForServerContext(ctx)
		res, err := outcome(actor(20).random(info.RequestHeader().Get("Seed")), asV2)
		if err != nil {
			return err
		}
		return stream.Send(res)
	}})
	connecthttp.Mount(v2, v2Server)
	for i, h := range []http.Handler{v1, v2} {
		version := fmt.Sprint("v", i+1)
		doors = append(doors,
			s.connectDoor(version+"-connect", listen(h, timeout, gzipLate), true),
			s.connectDoor(version+"-grpc", listen(h), false, connect.WithGRPC()),
			s.connectDoor(version+"-grpcweb", listen(h, timeout), false, connect.WithGRPCWeb()))
	}
	return doors
}

func TestAnRPCIsAnsweredAsWithoutTheGuard(t *testing.T) {
	s := start(t, passable)
	bare, guarded := start(t, passable).actingDoors(false), s.actingDoors(true)
	seen := func(r result) []any {
		return []any{r.httpStatus, r.status.Code(), r.status.Message(), fmt.Sprint(r.status.Details()), r.text, comparableFields(r.header), comparableFields(r.trailer)}
	}
	seeds(t, 60, func(t *testing.T, seed uint64) {
		for i, d := range guarded {
			req := &request{Id: fmt.Sprint(d.name, "/", seed)}
			want := seen(bare[i].ask(t, req, "Seed", fmt.Sprint(seed)))
			for j, k := range []string{"", req.GetId(), req.GetId()} {
				got := seen(d.ask(t, req, "Seed", fmt.Sprint(seed), key, k))
				expect.Equal(t, d.name+[]string{", without a key", ", with one", ", replayed"}[j], got, want)
			}
			expect.Equal(t, d.name+": runs", s.ran(req.GetId()), 2)
		}
	})
}
