package interceptor_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/testservice"
)

func TestMain(m *testing.M) { redistest.Main(m) }

type (
	request  = testservice.Request
	response = testservice.Response
)

// The four kinds of method, each called Call, and a second unary one.
const (
	unary        = "Call(Request) returns (Response)"
	serverStream = "Call(Request) returns (stream Response)"
	clientStream = "Call(stream Request) returns (Response)"
	bidiStream   = "Call(stream Request) returns (stream Response)"
	otherUnary   = "Other(Request) returns (Response)"
)

func rpc(signature, policy string) string {
	return fmt.Sprintf("rpc %s { option (protoguard.v1.method) = { %s }; }\n", signature, policy)
}

// compile declares test.v1.S with the messages of package testservice.
func compile(t testing.TB, service string) *protoregistry.Files {
	t.Helper()
	return prototest.File(t, `service S {`+service+`}
		message Request { string id = 1; string phone = 2; int64 n = 3; repeated string list = 4; }
		message Response { string text = 1; int64 used = 2; }`)
}

// A rig is a real server on loopback, with a guard on a clock that stands still.
// Its user is the header "user".
type rig struct {
	service string
	opts    []interceptor.Option
	server  []grpc.ServerOption // their interceptors come first
	dial    []grpc.DialOption
	dynamic bool                                               // serve dynamicpb messages
	handle  func(context.Context, *request) (*response, error) // default: "run N"
	stream  func(grpc.ServerStream) error

	t       *testing.T
	guard   *interceptor.Guard
	conn    *grpc.ClientConn
	runs    *atomic.Int64 // of the handler
	ended   *atomic.Int64 // unary calls that have left the guard
	elapsed *atomic.Int64
}

func start(t *testing.T, policy string, opts ...interceptor.Option) *rig {
	t.Helper()
	return rig{service: rpc(unary, policy), opts: opts}.start(t)
}

func (r rig) start(t *testing.T) *rig {
	t.Helper()
	r.t, r.runs, r.ended, r.elapsed = t, new(atomic.Int64), new(atomic.Int64), new(atomic.Int64)
	files, epoch := compile(t, r.service), time.Now().Truncate(time.Second)
	var err error
	r.guard, err = interceptor.New(append([]interceptor.Option{
		interceptor.WithFiles(files),
		interceptor.WithTrustedProxies(),
		interceptor.WithLogger(slog.New(slog.DiscardHandler)),
		interceptor.WithClock(func() time.Time { return epoch.Add(time.Duration(r.elapsed.Load())) }),
		interceptor.WithUser(func(ctx context.Context) string {
			return strings.Join(metadata.ValueFromIncomingContext(ctx, "user"), "")
		}),
	}, r.opts...)...)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = r.guard.Close() })

	countEnds := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		defer r.ended.Add(1)
		return next(ctx, req)
	}
	server := grpc.NewServer(append(r.server,
		grpc.ChainUnaryInterceptor(countEnds, recovery.UnaryServerInterceptor(), r.guard.UnaryServerInterceptor()),
		grpc.ChainStreamInterceptor(recovery.StreamServerInterceptor(), r.guard.StreamServerInterceptor()))...)
	service, err := files.FindDescriptorByName("test.v1.S")
	expect.NoError(t, err)
	server.RegisterService(r.describe(service.(protoreflect.ServiceDescriptor)), nil)
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	r.conn, err = grpc.NewClient(listener.Addr().String(),
		append(r.dial, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = r.conn.Close() })
	return &r
}

func (r *rig) describe(service protoreflect.ServiceDescriptor) *grpc.ServiceDesc {
	desc := &grpc.ServiceDesc{ServiceName: "test.v1.S"}
	for i := range service.Methods().Len() {
		m := service.Methods().Get(i)
		if !m.IsStreamingClient() && !m.IsStreamingServer() {
			desc.Methods = append(desc.Methods, grpc.MethodDesc{MethodName: string(m.Name()), Handler: r.unaryHandler(m)})
			continue
		}
		desc.Streams = append(desc.Streams, grpc.StreamDesc{
			StreamName: string(m.Name()), ClientStreams: m.IsStreamingClient(), ServerStreams: m.IsStreamingServer(),
			Handler: func(_ any, s grpc.ServerStream) error {
				r.runs.Add(1)
				return r.stream(s)
			},
		})
	}
	return desc
}

func (r *rig) unaryHandler(m protoreflect.MethodDescriptor) grpc.MethodHandler {
	return func(_ any, ctx context.Context, decode func(any) error, chain grpc.UnaryServerInterceptor) (any, error) {
		var in proto.Message = &request{}
		if r.dynamic {
			in = dynamicpb.NewMessage(m.Input())
		}
		if err := decode(in); err != nil {
			return nil, err
		}
		return chain(ctx, in, &grpc.UnaryServerInfo{FullMethod: "/test.v1.S/" + string(m.Name())}, func(ctx context.Context, _ any) (any, error) {
			out, err := &response{Text: fmt.Sprint("run ", r.runs.Add(1))}, error(nil)
			if r.handle != nil {
				out, err = r.handle(ctx, convert(in, &request{}))
			}
			if r.dynamic && err == nil {
				return convert(out, dynamicpb.NewMessage(m.Output())), nil
			}
			return out, err
		})
	}
}

func convert[M proto.Message](from proto.Message, to M) M {
	wire, _ := proto.Marshal(from)
	_ = proto.Unmarshal(wire, to)
	return to
}

func (r *rig) advance(d time.Duration) { r.elapsed.Add(int64(d)) }

// call calls Call, with headers given as pairs.
func (r *rig) call(req *request, headers ...string) result {
	return r.invoke(r.t.Context(), "Call", req, headers...)
}

func (r *rig) invoke(ctx context.Context, method string, req *request, headers ...string) result {
	res := result{t: r.t, response: &response{}}
	res.err = r.conn.Invoke(metadata.AppendToOutgoingContext(ctx, headers...), "/test.v1.S/"+method, req, res.response,
		grpc.Header(&res.header), grpc.Trailer(&res.trailer))
	return res
}

// background starts a call, and returns a function that waits for its result.
func (r *rig) background(req *request, headers ...string) func() result {
	done := make(chan result, 1)
	go func() { done <- r.call(req, headers...) }()
	return func() result { return <-done }
}

func (r *rig) open(ctx context.Context) grpc.ClientStream {
	r.t.Helper()
	s, err := r.conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/test.v1.S/Call")
	expect.NoError(r.t, err)
	return s
}

// converse sends the requests on a new stream and reads it to its end.
func (r *rig) converse(reqs ...*request) result {
	r.t.Helper()
	s := r.open(r.t.Context())
	for _, req := range reqs {
		_ = s.SendMsg(req) // a refusal shows in RecvMsg
	}
	return r.drain(s)
}

// drain closes s. The result's text joins those of all its responses.
func (r *rig) drain(s grpc.ClientStream) result {
	_ = s.CloseSend()
	res := result{t: r.t, response: &response{}}
	for res.err == nil {
		next := &response{}
		res.err = s.RecvMsg(next)
		res.response.Text += next.GetText()
	}
	if res.err == io.EOF { //nolint:errorlint // as gRPC documents
		res.err = nil
	}
	res.trailer = s.Trailer()
	return res
}

// block makes the unary handler wait, for requests whose id is "slow", until the
// returned function is called.
func (r *rig) block() (release func()) {
	gate := make(chan struct{})
	r.handle = func(_ context.Context, req *request) (*response, error) {
		if req.GetId() == "slow" {
			select {
			case <-gate:
			case <-r.t.Context().Done():
			}
		}
		return &response{Text: req.GetId()}, nil
	}
	return func() { close(gate) }
}

func (r *rig) awaitRuns(n int64) {
	r.t.Helper()
	expect.Eventually(r.t, func() bool { return r.runs.Load() >= n })
}

func (r *rig) awaitEnded(n int64) {
	r.t.Helper()
	expect.Eventually(r.t, func() bool { return r.ended.Load() >= n })
}
