// Package proxy puts a guard in front of a gRPC server in another process. It runs the
// guard's own interceptors, with a handler that forwards the call.
package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/metric"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/transport/clientip"
)

// The defaults of [Config].
const (
	DefaultMaxMessageSize = 4 << 20
	DefaultMaxStreams     = 20000
)

const (
	maxHeaderSize = 64 << 10
	// streamWindow bounds what is buffered for a stream whose reader is slow. Left to
	// itself, gRPC lets that grow to 16 MiB.
	streamWindow     = 256 << 10
	connectionWindow = 16 << 20
)

// A Guard is the parts of an interceptor.Guard. Its user and vars must be [User] and [Var].
type Guard struct {
	Engine *engine.Engine
	Unary  grpc.UnaryServerInterceptor
	Stream grpc.StreamServerInterceptor
}

// A Server is a gRPC server that the proxy calls.
type Server struct {
	// Target is HOST:PORT or unix:PATH.
	Target string
	// TLS is nil for plain text.
	TLS credentials.TransportCredentials
}

// Config says where calls go, and how their callers are known.
type Config struct {
	Upstream Server
	// Identity implements IdentityService. Its Target is empty if there is none.
	Identity        Server
	IdentityTimeout time.Duration
	// UserHeader, in lower case, names the user in calls from TrustedProxies.
	UserHeader     string
	TrustedProxies clientip.Proxies

	// TLS is for callers, and nil for plain text.
	TLS                        credentials.TransportCredentials
	MaxMessageSize, MaxStreams int
	// Workers is how many goroutines are kept for calls, so that each need not grow a new stack.
	// A call that finds them all busy gets its own.
	Workers uint32

	Logger *slog.Logger
	Meters metric.MeterProvider
}

// A Proxy serves every method of its upstream.
type Proxy struct {
	*grpc.Server
	config    Config
	guard     Guard
	routes    *routes
	upstream  *upstream
	identity  *identityClient // nil without an IdentityService
	telemetry *telemetry
	open      atomic.Int64
}

// New returns a Proxy that is yet to be given a listener. It succeeds while the upstream is down.
func New(guard Guard, c Config) (_ *Proxy, err error) {
	c.MaxMessageSize, c.MaxStreams = cmp.Or(c.MaxMessageSize, DefaultMaxMessageSize), cmp.Or(c.MaxStreams, DefaultMaxStreams)
	p := &Proxy{config: c, guard: guard, routes: newRoutes(guard.Engine)}
	if p.telemetry, err = newTelemetry(c.Logger, c.Meters, p.open.Load); err != nil {
		return nil, fmt.Errorf("creating metrics: %w", err)
	}
	if p.upstream, err = newUpstream(c.Upstream, c.MaxMessageSize); err != nil {
		return nil, errors.Join(fmt.Errorf("the upstream: %w", err), p.telemetry.close())
	}
	if c.Identity.Target != "" {
		if p.identity, err = newIdentityClient(c.Identity, c.IdentityTimeout, p.telemetry); err != nil {
			p.upstream.close()
			return nil, errors.Join(fmt.Errorf("the identity service: %w", err), p.telemetry.close())
		}
	}
	p.Server = grpc.NewServer(
		grpc.Creds(c.TLS),
		grpc.UnknownServiceHandler(p.handle),
		grpc.ForceServerCodecV2(codec{}),
		grpc.MaxRecvMsgSize(c.MaxMessageSize),
		grpc.NumStreamWorkers(c.Workers),
		grpc.MaxHeaderListSize(maxHeaderSize),
		grpc.StaticStreamWindowSize(streamWindow),
		grpc.StaticConnWindowSize(connectionWindow),
		// Callers may ping as often as they like, since the upstream may have allowed that. Zero would mean five minutes.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Nanosecond, PermitWithoutStream: true}),
		// A caller that has vanished must not hold its locks for hours.
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute}),
	)
	return p, nil
}

// Shutdown takes no more calls, and waits for those that run. Once ctx ends it cuts them off,
// and says so in its error. Close the guard afterwards.
func (p *Proxy) Shutdown(ctx context.Context) (err error) {
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		p.GracefulStop()
	}()
	select {
	case <-stopped:
	case <-ctx.Done():
		if n := p.open.Load(); n > 0 {
			err = fmt.Errorf("calls were cut off: %d", n)
		}
	}
	p.upstream.close() // first, since Stop may wait for the calls that outlive their callers
	if p.identity != nil {
		_ = p.identity.conn.Close() // fails only if it is closed
	}
	p.Stop()
	<-stopped
	return errors.Join(err, p.telemetry.close())
}

// A call is one unary call or stream on its way through the proxy.
type call struct {
	proxy  *Proxy
	caller grpc.ServerStream
	path   string
	route  *route // nil for a method without rules
	// header is the caller's at first, and is then edited for the upstream.
	header     metadata.MD
	identity   identity
	forwarding engine.Forwarding
}

func (p *Proxy) handle(_ any, caller grpc.ServerStream) (err error) {
	ctx := caller.Context()
	defer p.open.Add(-1)
	if p.open.Add(1) > int64(p.config.MaxStreams) {
		return p.telemetry.refused(ctx, "too_many_streams", status.Error(codes.Unavailable, "the proxy has too many open calls"))
	}
	c := &call{proxy: p, caller: caller}
	defer c.survivePanic(&err)
	c.path, _ = grpc.Method(ctx)
	if c.route, err = p.routes.find(c.path); err != nil {
		return p.telemetry.refused(ctx, "unknown_method", err)
	}
	c.header, _ = metadata.FromIncomingContext(ctx)
	c.dropForgeries()
	if c.route == nil {
		return c.relay(ctx, caller, &wire{})
	}
	if err := c.checkUnambiguous(); err != nil {
		return p.telemetry.refused(ctx, "ambiguous_request", err)
	}
	if err := c.identify(ctx); err != nil {
		return err
	}
	ctx = engine.WithForwarding(context.WithValue(ctx, identityKey{}, &c.identity), &c.forwarding)
	if c.route.unary {
		return c.serveUnary(ctx)
	}
	return c.serveStream(ctx)
}

// survivePanic keeps one call's panic from ending all the others.
func (c *call) survivePanic(err *error) {
	if cause := recover(); cause != nil {
		c.proxy.config.Logger.Error("a call panicked", "method", c.path, "cause", cause, "stack", string(debug.Stack()))
		*err = status.Error(codes.Internal, "the proxy failed")
	}
}

// codecName returns what follows application/grpc in the call's content type.
func (c *call) codecName() string {
	name := strings.TrimPrefix(first(c.header["content-type"]), "application/grpc")
	return name[min(1, len(name)):]
}

func first(values []string) string {
	if len(values) == 0 {
		return ""
	}
	return values[0]
}
