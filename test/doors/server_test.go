// Package doors_test runs the same scenarios through every transport.
package doors_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

func TestMain(m *testing.M) { redistest.Main(m) }

type (
	request  = rig.Request
	response = rig.Response
)

// A handler serves the unary methods at every door. Each door turns its gRPC statuses
// into its own errors, and sends the metadata in its own way.
type handler func(ctx context.Context, req *request, header, trailer metadata.MD) (*response, error)

// A messages is a stream, as its handler sees it.
type messages struct{ receive, send func(any) error }

// A server is one guard behind all the doors. The unary method Call and the streams
// Down, Up and Both have its policy. The unary method Free has no rules.
type server struct {
	t       *testing.T
	guard   *interceptor.Guard
	methods protoreflect.MethodDescriptors
	handle  handler
	stream  func(ctx context.Context, method string, s messages) error
	conn    *grpc.ClientConn
	client  *http.Client
	// unix has listen serve on a Unix socket in the working directory, named after the host of its URL.
	unix bool

	mu   sync.Mutex
	runs map[string]int // by the request's id
}

var (
	unaryMethods  = []string{"Call", "Free"}
	streamMethods = map[string]grpc.StreamDesc{
		"Down": {ServerStreams: true}, "Up": {ClientStreams: true}, "Both": {ServerStreams: true, ClientStreams: true},
	}
)

// start keeps its state in memory, with a clock that stands still, and trusts loopback as a proxy.
func start(t *testing.T, policy string, opts ...interceptor.Option) *server {
	t.Helper()
	now := time.Date(2030, 1, 31, 23, 0, 0, 0, time.UTC)
	return startWith(t, policy, append(opts, interceptor.WithClock(func() time.Time { return now }))...)
}

func startWith(t *testing.T, policy string, opts ...interceptor.Option) *server {
	t.Helper()
	option := "option (protoguard.v1.method) = {" + policy + "};"
	streamOption := option
	if strings.Contains(policy, "idempotency") {
		streamOption = ""
	} else if strings.Contains(policy, "each_message") {
		option = ""
	}
	files := prototest.File(t, fmt.Sprintf(`
		message Request { string id = 1; string phone = 2; int64 n = 3; repeated string list = 4; }
		message Response { string text = 1; int64 used = 2; }
		service S {
			rpc Call(Request) returns (Response) { %s }
			rpc Free(Request) returns (Response);
			rpc Down(Request) returns (stream Response) { %[2]s }
			rpc Up(stream Request) returns (Response) { %[2]s }
			rpc Both(stream Request) returns (stream Response) { %[2]s }
		}`, option, streamOption))
	file, err := files.FindFileByPath("test.proto")
	expect.NoError(t, err)
	s := &server{t: t, methods: file.Services().Get(0).Methods(), runs: map[string]int{}, handle: answer, stream: echo}
	s.guard, err = interceptor.New(append(append([]interceptor.Option{signedIn}, opts...),
		interceptor.WithFiles(files),
		interceptor.WithStoreTimeout(expect.Timeout),
		interceptor.WithLogger(slog.New(slog.DiscardHandler)),
		interceptor.WithTrustedProxies(netip.MustParsePrefix("127.0.0.0/8")),
	)...)
	expect.NoError(t, err)
	t.Cleanup(func() { expect.NoError(t, s.guard.Close()) })

	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.Protocols.SetUnencryptedHTTP2(true)
	s.client = &http.Client{Transport: transport}
	s.serveGRPC()
	return s
}

// answer fails with the code in N, or else returns the request's id.
func answer(_ context.Context, req *request, _, _ metadata.MD) (*response, error) {
	return &response{Text: req.GetId()}, status.Error(codes.Code(req.GetN()), "on request")
}

// echo answers each message, or for Up the last one. It fails like answer.
func echo(ctx context.Context, method string, s messages) error {
	for last := new(response); ; {
		req := new(request)
		err := s.receive(req)
		if errors.Is(err, io.EOF) && method == "Up" {
			return s.send(last)
		} else if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			last, err = answer(ctx, req, nil, nil)
		}
		if err == nil && method != "Up" {
			err = s.send(last)
		}
		if err != nil || method == "Down" {
			return err
		}
	}
}

func (s *server) run(ctx context.Context, req *request) (_ *response, header, trailer metadata.MD, _ error) {
	s.mu.Lock()
	s.runs[req.GetId()]++
	s.mu.Unlock()
	header, trailer = metadata.MD{}, metadata.MD{}
	res, err := s.handle(ctx, req, header, trailer)
	return res, header, trailer, err
}

func (s *server) ran(id string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.runs[id]
}

// runAsGRPC is the handler as a gRPC service would write it.
func (s *server) runAsGRPC(ctx context.Context, req *request) (*response, error) {
	res, header, trailer, err := s.run(ctx, req)
	if failed := errors.Join(grpc.SetHeader(ctx, header), grpc.SetTrailer(ctx, trailer)); failed != nil && ctx.Err() == nil {
		return nil, failed
	}
	return res, err
}

func (s *server) serveGRPC() {
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(recovery.UnaryServerInterceptor(), s.guard.UnaryServerInterceptor()),
		grpc.StreamInterceptor(s.guard.StreamServerInterceptor()))
	s.register(server)
	s.conn = rig.Dial(s.t, s.serve(server)).Conn
}

// register gives the handlers to a server that has a unary interceptor.
func (s *server) register(server *grpc.Server) {
	desc := &grpc.ServiceDesc{ServiceName: "test.v1.S"}
	for _, name := range unaryMethods {
		desc.Methods = append(desc.Methods, grpc.MethodDesc{
			MethodName: name,
			Handler: func(_ any, ctx context.Context, decode func(any) error, guard grpc.UnaryServerInterceptor) (any, error) {
				req := new(request)
				if err := decode(req); err != nil {
					return nil, err
				}
				return guard(ctx, req, &grpc.UnaryServerInfo{FullMethod: rig.FullMethod(name)},
					func(ctx context.Context, _ any) (any, error) { return s.runAsGRPC(ctx, req) })
			},
		})
	}
	for name, stream := range streamMethods {
		stream.StreamName, stream.Handler = name, func(_ any, ss grpc.ServerStream) error {
			return s.stream(ss.Context(), name, messages{ss.RecvMsg, ss.SendMsg})
		}
		desc.Streams = append(desc.Streams, stream)
	}
	server.RegisterService(desc, nil)
}

// serve returns the server's address.
func (s *server) serve(server *grpc.Server) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(s.t, err)
	go func() { _ = server.Serve(listener) }()
	s.t.Cleanup(server.Stop)
	return listener.Addr().String()
}

// listen serves h over HTTP/1 and HTTP/2, and returns its URL.
func (s *server) listen(h http.Handler) string {
	server := httptest.NewUnstartedServer(h)
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Config.ErrorLog = log.New(io.Discard, "", 0) // some handlers panic
	if s.unix {
		socket, err := net.Listen("unix", server.Listener.Addr().String())
		expect.NoError(s.t, err)
		port := server.Listener // stays open, so that no other server gets the name
		s.t.Cleanup(func() { _ = port.Close() })
		server.Listener = socket
	}
	server.Start()
	s.t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server.URL
}

// signedIn makes all callers one user, unless a test gives a WithUser of its own.
var signedIn = interceptor.WithUser(func(context.Context) string { return "ann" })
