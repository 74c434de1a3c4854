// Package rig puts a guard on a real gRPC server on loopback, and calls it, for
// the tests of the whole product.
package rig

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/internal/testing/testservice"
)

const service = "test.v1.S"

// Algorithms names the four algorithms as a rule does.
var Algorithms = []string{"ALGORITHM_FIXED_WINDOW", "ALGORITHM_SLIDING_WINDOW", "ALGORITHM_TOKEN_BUCKET", "ALGORITHM_LEAKY_BUCKET"}

type (
	// Request is the request of every method.
	Request = testservice.Request
	// Response is the response of every method.
	Response = testservice.Response
	// A Handler serves all the methods.
	Handler func(context.Context, *Request) (*Response, error)
)

// Methods declares methods: each name has a Policy in text format. A name that
// begins with Stream is a server stream, whose handler calls [Send].
type Methods map[string]string

// Compile returns the descriptor set of a service with these methods, encoded.
func (m Methods) Compile(t testing.TB) []byte {
	t.Helper()
	var rpcs strings.Builder
	for _, name := range slices.Sorted(maps.Keys(m)) {
		response := "Response"
		if strings.HasPrefix(name, "Stream") {
			response = "stream Response"
		}
		fmt.Fprintf(&rpcs, "rpc %s(Request) returns (%s) { option (protoguard.v1.method) = { %s }; }\n", name, response, m[name])
	}
	encoded, err := proto.Marshal(prototest.DescriptorSet(t, map[string]string{"test.proto": prototest.Header + `
		message Request { string id = 1; string phone = 2; int64 n = 3; repeated string list = 4; }
		message Response { string text = 1; int64 used = 2; }
		service S {` + rpcs.String() + `}`}))
	expect.NoError(t, err)
	return encoded
}

// A Server is a gRPC server with a guard, whose user is the header "user".
type Server struct {
	Addr  string
	Guard *interceptor.Guard
	GRPC  *grpc.Server

	handle Handler
}

// Serve serves the result of [Methods.Compile]. Calls pass the outer interceptors
// before the guard.
func Serve(descriptors []byte, handle Handler, outer []grpc.UnaryServerInterceptor, opts ...interceptor.Option) (*Server, error) {
	var set descriptorpb.FileDescriptorSet
	if err := proto.Unmarshal(descriptors, &set); err != nil {
		return nil, err
	}
	files, err := protodesc.NewFiles(&set)
	if err != nil {
		return nil, err
	}
	file, err := files.FindFileByPath("test.proto")
	if err != nil {
		return nil, err
	}
	guard, err := interceptor.New(append([]interceptor.Option{
		interceptor.WithFiles(files),
		interceptor.WithTrustedProxies(),
		interceptor.WithStoreTimeout(expect.Timeout),
		interceptor.WithLogger(slog.New(slog.DiscardHandler)),
		interceptor.WithUser(func(ctx context.Context) string { return Header(ctx, "user") }),
	}, opts...)...)
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(outer...), grpc.ChainUnaryInterceptor(guard.UnaryServerInterceptor()),
		grpc.StreamInterceptor(guard.StreamServerInterceptor()))
	server.RegisterService(describe(file.Services().Get(0).Methods(), handle), nil)
	go func() { _ = server.Serve(listener) }()
	return &Server{Addr: listener.Addr().String(), Guard: guard, GRPC: server, handle: handle}, nil
}

// Direct calls the interceptor without a network, for more calls at once than one
// would carry. The Result has only the outcome, which for a replay is OK, and the text.
func (s *Server) Direct(ctx context.Context, method string, req *Request) Result {
	response, err := s.Guard.UnaryServerInterceptor()(ctx, req, &grpc.UnaryServerInfo{FullMethod: FullMethod(method)},
		func(ctx context.Context, _ any) (any, error) { return s.handle(ctx, req) })
	if refusal, ok := errors.AsType[*interceptor.Refusal](err); ok {
		return Result{Outcome: string(refusal.Reason)}
	}
	r := Result{Outcome: status.Code(err).String()}
	if response, ok := response.(*Response); ok {
		r.Text = response.GetText()
	}
	return r
}

func describe(methods protoreflect.MethodDescriptors, handle Handler) *grpc.ServiceDesc {
	desc := &grpc.ServiceDesc{ServiceName: service}
	for i := range methods.Len() {
		name := string(methods.Get(i).Name())
		if methods.Get(i).IsStreamingServer() {
			desc.Streams = append(desc.Streams, grpc.StreamDesc{StreamName: name, ServerStreams: true, Handler: handle.stream})
			continue
		}
		info := &grpc.UnaryServerInfo{FullMethod: FullMethod(name)}
		desc.Methods = append(desc.Methods, grpc.MethodDesc{
			MethodName: name,
			Handler: func(_ any, ctx context.Context, decode func(any) error, guard grpc.UnaryServerInterceptor) (any, error) {
				req := &Request{}
				if err := decode(req); err != nil {
					return nil, err
				}
				return guard(ctx, req, info, func(ctx context.Context, _ any) (any, error) { return handle(ctx, req) })
			},
		})
	}
	return desc
}

// FullMethod returns the name by which gRPC knows a method.
func FullMethod(name string) string { return "/" + service + "/" + name }

// Header returns the value of an incoming header.
func Header(ctx context.Context, name string) string {
	return strings.Join(metadata.ValueFromIncomingContext(ctx, name), "")
}

// A Replica is a Server in this process, and a client of it.
type Replica struct {
	*Server
	*Client
}

// Start starts a Replica that ends with the test.
func Start(t testing.TB, methods Methods, handle Handler, opts ...interceptor.Option) Replica {
	t.Helper()
	server, err := Serve(methods.Compile(t), handle, nil, opts...)
	expect.NoError(t, err)
	t.Cleanup(func() {
		server.GRPC.Stop()
		_ = server.Guard.Close()
	})
	return Replica{server, Dial(t, server.Addr)}
}
