package admin_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/admin"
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

const messages = `message Request { string id = 1; string phone = 2; int64 n = 3; repeated string list = 4; }
	message Response { string text = 1; int64 used = 2; }`

// service gives the methods A and B one policy.
func service(t *testing.T, policy string) *protoregistry.Files {
	t.Helper()
	return prototest.File(t, messages+`service S { option (protoguard.v1.service) = {`+policy+`};
		rpc A(Request) returns (Response); rpc B(Request) returns (Response); }`)
}

const perPhone = `rate_limit: {name: "per-phone" key: "request.phone" limit: {count: 2, per: "1h"}}`

// A site is some rules in a namespace of their own, and an Admin outside any server.
type site struct {
	*admin.Admin
	t         *testing.T
	files     *protoregistry.Files
	client    redis.UniversalClient
	namespace string
}

func newSite(t *testing.T, client redis.UniversalClient, policy string) *site {
	t.Helper()
	return (&site{t: t, client: client, namespace: redistest.Namespace(t)}).with(service(t, policy))
}

// with returns the site after a deploy of other rules.
func (s site) with(files *protoregistry.Files) *site {
	s.t.Helper()
	var err error
	s.files = files
	s.Admin, err = admin.New(s.client, admin.Options{Files: files, Namespace: s.namespace, Timeout: 20 * time.Second, Logger: slog.New(slog.DiscardHandler)})
	expect.NoError(s.t, err)
	s.t.Cleanup(func() { _ = s.Close() })
	return &s
}

func (s *site) set(target admin.Target, change admin.Change) admin.Override {
	s.t.Helper()
	o, _, err := s.SetOverride(s.t.Context(), target, change)
	expect.NoError(s.t, err)
	return o
}

// A replica is a Guard, and its log.
type replica struct {
	*interceptor.Guard
	t      *testing.T
	handle func(context.Context) (any, error)

	mu  sync.Mutex
	log strings.Builder
}

func (s *site) replica(opts ...interceptor.Option) *replica {
	s.t.Helper()
	r := &replica{t: s.t}
	base := []interceptor.Option{
		interceptor.WithFiles(s.files), interceptor.WithNamespace(s.namespace), interceptor.WithStoreTimeout(20 * time.Second),
		interceptor.WithLogger(slog.New(slog.NewTextHandler(r, nil))),
		interceptor.WithTrustedProxies(),
		interceptor.WithUser(func(context.Context) string { return "" }),
		interceptor.WithVar("broken", func(context.Context, proto.Message) (string, error) { return "", errors.New("down") }),
	}
	if s.client != nil {
		base = append(base, interceptor.WithRedis(s.client))
	}
	var err error
	r.Guard, err = interceptor.New(append(base, opts...)...)
	expect.NoError(s.t, err)
	s.t.Cleanup(func() { _ = r.Close() })
	return r
}

func (r *replica) Write(line []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.Write(line)
}

func (r *replica) logged(text string) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return strings.Count(r.log.String(), text)
}

func (r *replica) awaitLog(text string, times int) {
	r.t.Helper()
	expect.Eventually(r.t, func() bool { return r.logged(text) >= times })
}

// call comes from the address in the request's id, if it holds one.
func (r *replica) call(method string, req *request) (_ any, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	ctx := r.t.Context()
	if addr, err := netip.ParseAddr(req.GetId()); err == nil {
		ctx = peer.NewContext(ctx, &peer.Peer{Addr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(addr, 1))})
	}
	return r.UnaryServerInterceptor()(ctx, req, &grpc.UnaryServerInfo{FullMethod: "/test.v1.S/" + method}, func(ctx context.Context, _ any) (any, error) {
		if r.handle != nil {
			return r.handle(ctx)
		}
		return &response{Text: "ran"}, nil
	})
}

// admits returns how many of ten calls pass.
func (r *replica) admits(method, phone string) (n int) {
	for range 10 {
		if _, err := r.call(method, &request{Phone: phone}); err == nil {
			n++
		}
	}
	return n
}

func phone(values ...string) admin.Target { return admin.Target{Rule: "per-phone", Key: values} }

func on(method string, target admin.Target) admin.Target {
	target.Method = method
	return target
}

func count(n int64) admin.Change { return admin.Change{Counts: []admin.Count{{Count: n}}} }

func fails(t *testing.T, err, kind error, text string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %v with %q", err, kind, text)
	}
}

func errorOf[T any](_ T, err error) error { return err }
