package proxy

import (
	"context"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/stats"
)

// callsPerConnection is the fewest streams that HTTP/2 advises a server to allow, and the
// default of some. With more on a connection, one caller's streams could hold up all others.
const callsPerConnection = 100

// Dial returns a connection that follows no retry policy, and soon notices a server's return. gRPC
// still tries once more if HTTP/2 vouches that the server has not begun a call, as after a GOAWAY.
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

// An upstream has as many connections as its open calls need.
type upstream struct {
	server         Server
	maxMessageSize int
	first          watched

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
	u.first.ClientConn = conn.ClientConn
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
			grpc.WithDefaultCallOptions(grpc.ForceCodecV2(codec{}), grpc.MaxCallRecvMsgSize(u.maxMessageSize),
				grpc.MaxRetryRPCBufferSize(math.MaxInt)), // exchange.send has the bound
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
	// sent says that the header of the call's latest attempt is on its way.
	sent atomic.Bool
	// answered says that the upstream's status has come.
	answered    atomic.Bool
	compression atomic.Pointer[string] // of the responses, and nil until their header has come
	// headerSeen is signalled once compression is set. gRPC wakes those who wait for the header before that.
	headerSeen chan struct{}
}

type progressKey struct{}

// observer fills in the progress in a call's context.
type observer struct{}

// TagRPC runs for each attempt. There is another only if the upstream has not begun the last.
func (observer) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context {
	ctx.Value(progressKey{}).(*progress).sent.Store(false)
	return ctx
}

func (observer) HandleRPC(ctx context.Context, event stats.RPCStats) {
	switch event := event.(type) {
	case *stats.OutHeader:
		ctx.Value(progressKey{}).(*progress).sent.Store(true)
	case *stats.InHeader:
		p := ctx.Value(progressKey{}).(*progress)
		p.compression.Store(&event.Compression)
		select {
		case p.headerSeen <- struct{}{}:
		default:
		}
	case *stats.InTrailer:
		ctx.Value(progressKey{}).(*progress).answered.Store(true)
	}
}

func (observer) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (observer) HandleConn(context.Context, stats.ConnStats)                       {}
