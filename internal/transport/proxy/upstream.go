package proxy

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/stats"
)

// callsPerConnection is the fewest streams that HTTP/2 advises a server to allow, and the
// default of some. With more on a connection, one caller's streams could hold up all others.
const callsPerConnection = 100

// Dial returns a connection that follows no retry policy, and soon notices a server's return.
func (s Server) Dial(opts ...grpc.DialOption) (*grpc.ClientConn, error) {
	transport := s.TLS
	if transport == nil {
		transport = insecure.NewCredentials()
	}
	return grpc.NewClient(s.Target, append(opts,
		grpc.WithTransportCredentials(transport),
		grpc.WithDisableRetry(),
		grpc.WithDisableServiceConfig(),
		grpc.WithNoProxy(),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: 5 * time.Second,
		}),
	)...)
}

// connected also has an idle connection dial again.
func connected(conn *grpc.ClientConn) bool {
	conn.Connect()
	return conn.GetState() == connectivity.Ready
}

// An upstream has as many connections as its open calls need.
type upstream struct {
	server         Server
	maxMessageSize int
	first          *grpc.ClientConn

	mu          sync.Mutex
	connections []*connection
	closed      atomic.Bool
}

type connection struct {
	*grpc.ClientConn
	calls atomic.Int32
}

func newUpstream(server Server, maxMessageSize int) (*upstream, error) {
	u := &upstream{server: server, maxMessageSize: maxMessageSize}
	conn, err := u.take()
	if err != nil {
		return nil, err
	}
	conn.release()
	u.first = conn.ClientConn
	u.first.Connect()
	return u, nil
}

// take returns a connection with room for a call. Release it afterwards.
func (u *upstream) take() (*connection, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	i := slices.IndexFunc(u.connections, func(c *connection) bool { return c.calls.Load() < callsPerConnection })
	if u.closed.Load() {
		return nil, errStopping
	} else if i < 0 {
		conn, err := u.server.Dial(
			grpc.WithStatsHandler(observer{}),
			grpc.WithStaticStreamWindowSize(streamWindow),
			grpc.WithStaticConnWindowSize(connectionWindow),
			grpc.WithDefaultCallOptions(grpc.ForceCodecV2(codec{}), grpc.MaxCallRecvMsgSize(u.maxMessageSize)),
		)
		if err != nil {
			return nil, err
		}
		i, u.connections = len(u.connections), append(u.connections, &connection{ClientConn: conn})
	}
	u.connections[i].calls.Add(1)
	return u.connections[i], nil
}

func (c *connection) release() { c.calls.Add(-1) }

func (u *upstream) close() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.closed.Store(true)
	for _, conn := range u.connections {
		_ = conn.Close() // fails only if it is closed
	}
}

// progress is how far a call has come. gRPC's errors do not tell: UNAVAILABLE may be
// the upstream's answer, a failed dial, or a connection that broke after the work was done.
type progress struct {
	// opened says that the call's header is on its way.
	opened atomic.Bool
	// turnedAway says that HTTP/2 then vouched that the upstream has not begun the call.
	turnedAway atomic.Bool
	// answered says that the upstream's status has come.
	answered    atomic.Bool
	compression atomic.Pointer[string] // of the responses
}

type progressKey struct{}

// observer fills in the progress in a call's context.
type observer struct{}

// TagRPC runs for each attempt. Even with retries disabled, grpc-go makes a second one if the first
// got REFUSED_STREAM or was beyond a GOAWAY. A deadline in the past keeps that from being sent.
func (observer) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context {
	p := ctx.Value(progressKey{}).(*progress)
	if !p.opened.Load() {
		return ctx
	}
	p.turnedAway.Store(true)
	expired, cancel := context.WithDeadline(ctx, time.Unix(0, 0))
	cancel()
	return expired
}

func (observer) HandleRPC(ctx context.Context, event stats.RPCStats) {
	switch event := event.(type) {
	case *stats.InHeader:
		ctx.Value(progressKey{}).(*progress).compression.Store(&event.Compression)
	case *stats.InTrailer:
		ctx.Value(progressKey{}).(*progress).answered.Store(true)
	}
}

func (observer) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (observer) HandleConn(context.Context, stats.ConnStats)                       {}
