// Package proxy_test runs `protoguard serve` as a process, in front of servers without a guard.
package proxy_test

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proctest"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
	identityv1 "github.com/protoguard/protoguard/proto/protoguard/identity/v1"
)

// root is the repository's.
const root = "../.."

var binary string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "protoguard")
	proctest.Check(err)
	defer os.RemoveAll(dir)
	binary, err = proxytest.Build(root, dir)
	proctest.Check(err)
	redistest.Main(m)
}

type (
	request  = rig.Request
	response = rig.Response
)

const (
	key       = "idempotency-key"
	unknown   = "IDEMPOTENCY_OUTCOME_UNKNOWN"
	anonymous = `idempotency: {scope: "''" wait: "0s"}`
	oneAnHour = `rate_limit: {name: "r" limit: {count: 1 per: "1h"}}`
	plenty    = `rate_limit: {name: "r" limit: {count: 1000000 per: "1h"}}`
)

// An upstream takes any path, as a server may that is lax about their spelling.
type upstream struct {
	identityv1.UnimplementedIdentityServiceServer
	*rig.Backend
	server   *grpc.Server
	listener *proxytest.Listener

	mu        sync.Mutex
	handle    func(grpc.ServerStream) error
	identify  func(*identityv1.IdentifyRequest) (*identityv1.IdentifyResponse, error)
	headers   []metadata.MD // of each call
	questions int
}

func newUpstream(t *testing.T, opts ...grpc.ServerOption) *upstream {
	u := &upstream{Backend: rig.NewBackend(t)}
	u.handle = u.answer
	u.server = grpc.NewServer(append(opts, grpc.MaxRecvMsgSize(64<<20), grpc.UnknownServiceHandler(func(_ any, s grpc.ServerStream) error {
		md, _ := metadata.FromIncomingContext(s.Context())
		u.mu.Lock()
		handle := u.handle
		u.headers = append(u.headers, md)
		u.mu.Unlock()
		return handle(s)
	}))...)
	identityv1.RegisterIdentityServiceServer(u.server, u)
	t.Cleanup(u.server.Stop)
	return u
}

// serve returns the listener's address.
func (u *upstream) serve(l net.Listener) string {
	u.listener, _ = l.(*proxytest.Listener)
	go func() { _ = u.server.Serve(l) }()
	return l.Addr().String()
}

// answer gives each request to the Backend.
func (u *upstream) answer(s grpc.ServerStream) error {
	for {
		req := new(request)
		if err := s.RecvMsg(req); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		res, err := u.Handle(s.Context(), req)
		if err == nil {
			err = s.SendMsg(res)
		}
		if err != nil {
			return err
		}
	}
}

func (u *upstream) handleWith(handle func(grpc.ServerStream) error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.handle = handle
}

func (u *upstream) identifyWith(identify func(*identityv1.IdentifyRequest) (*identityv1.IdentifyResponse, error)) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.identify = identify
}

// Identify takes the header authorization for the user's name, unless the test says otherwise.
func (u *upstream) Identify(_ context.Context, req *identityv1.IdentifyRequest) (*identityv1.IdentifyResponse, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(req.GetHeaders()) == 0 { // the proxy's check
		return &identityv1.IdentifyResponse{}, nil
	}
	if u.questions++; u.identify != nil {
		return u.identify(req)
	}
	if user := req.GetHeaders()["authorization"]; user != "" {
		return &identityv1.IdentifyResponse{User: user}, nil
	}
	return &identityv1.IdentifyResponse{Refusal: &identityv1.IdentifyResponse_Refusal{Message: "who?"}}, nil
}

func (u *upstream) asked() int {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.questions
}

func (u *upstream) calls() int {
	u.mu.Lock()
	defer u.mu.Unlock()
	return len(u.headers)
}

// header returns a header of the latest call, with a bar between its values.
func (u *upstream) header(name string) string {
	u.mu.Lock()
	defer u.mu.Unlock()
	return strings.Join(u.headers[len(u.headers)-1][name], "|")
}

// A front is a proxy, its upstream and a caller.
type front struct {
	*rig.Client
	*upstream
	proxy *proxytest.Proxy
}

func image(t *testing.T, methods rig.Methods) string {
	return proxytest.File(t, "rules.binpb", methods.Compile(t))
}

func start(t *testing.T, methods rig.Methods, flags ...string) front {
	t.Helper()
	return startImage(t, image(t, methods), flags...)
}

func startImage(t *testing.T, image string, flags ...string) front {
	t.Helper()
	u := newUpstream(t)
	p := proxytest.Start(t, binary, slices.Concat([]string{"--image", image, "--upstream", u.serve(proxytest.Listen(t)), "--timeout", "1m"}, flags)...)
	p.AwaitReady()
	return front{rig.Dial(t, p.Addr), u, p}
}

// onRedis returns the flags for a namespace of the shared Redis.
func onRedis(t *testing.T, namespace string) []string {
	return []string{"--redis", "redis://" + redistest.Shared(t, "redis").Addrs[0], "--namespace", namespace, "--store-timeout", "1m"}
}

// dialWith dials in plain text, unless opts has credentials.
func dialWith(t *testing.T, target string, opts ...grpc.DialOption) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient(target, append([]grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy()}, opts...)...)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// open opens a stream at any path.
func open(t *testing.T, ctx context.Context, conn *grpc.ClientConn, path string, opts ...grpc.CallOption) grpc.ClientStream {
	t.Helper()
	s, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, path, opts...)
	expect.NoError(t, err)
	return s
}

// finish sends reqs, and returns the status with which the stream ends.
func finish(s grpc.ClientStream, reqs ...*request) *status.Status {
	for _, req := range reqs {
		_ = s.SendMsg(req) // a failure shows on receiving
	}
	_ = s.CloseSend()
	for {
		if err := s.RecvMsg(new(response)); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return status.Convert(err)
		}
	}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}
