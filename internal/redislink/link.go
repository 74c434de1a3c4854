// Package redislink runs the stores' scripts on a user's go-redis client and
// adds what the client lacks: batching, a way to tell an outage from overload, a
// breaker, and receipts that make a re-sent command harmless.
package redislink

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/ground/drain"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/ground/retry"
	"github.com/protoguard/protoguard/internal/ground/wake"
	"github.com/protoguard/protoguard/internal/redislink/deployment"
	"github.com/protoguard/protoguard/internal/redislink/partition"
)

// Defaults for the zero [Options].
const (
	DefaultNamespace = deployment.DefaultNamespace
	DefaultTimeout   = 250 * time.Millisecond
)

const (
	// A call waits for its turn for at most this many store timeouts.
	queueTimeouts = 20
	// The fate of further commands in doubt stays unknown.
	maxRetries = 10_000
	// No check at start-up waits longer for Redis.
	maxJoinWait = 5 * time.Second
)

// Options holds what the stores' RedisOptions have in common, and they document it.
type Options struct {
	Namespace string
	Timeout   time.Duration
	Logger    *slog.Logger
	Replicas  int

	Partitions         int
	RecordedPartitions bool
}

// A Link is the connection to Redis that all mechanisms share.
type Link struct {
	*partition.Record
	redis     *deployment.Deployment
	opts      Options
	retries   *retry.Pool
	reporter  reporter
	listeners listeners
	eviction  evictionWatch

	ready     atomic.Bool                         // the topology is known
	slotNodes [deployment.SlotCount]atomic.Uint32 // index into lanes; 0 until the layout is known
	lanes     [maxNodes]lane

	warming   atomic.Int32 // connections that are being made ahead of the calls
	handshake atomic.Int64 // how long the latest of them took

	life        context.Context // ends when Close begins
	stop        context.CancelFunc
	sending     context.Context // of the calls' commands; ends when Close stops waiting
	stopSending context.CancelFunc
	goroutines  drain.Group
	closeOnce   sync.Once
}

// Open links to client without waiting for Redis.
func Open(client redis.UniversalClient, opts Options) (*Link, error) {
	if opts.Timeout < 0 {
		return nil, fmt.Errorf("the store timeout is negative: %v", opts.Timeout)
	}
	if opts.Replicas < 0 {
		return nil, fmt.Errorf("the number of replicas to wait for is negative: %d", opts.Replicas)
	}
	if opts.Partitions < 0 || opts.Partitions > partition.Max {
		return nil, fmt.Errorf("the number of partitions is %d, want 0 to %d", opts.Partitions, partition.Max)
	}
	opts.Timeout = min(cmp.Or(opts.Timeout, DefaultTimeout), 24*time.Hour) // so that its multiples fit
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	d, err := deployment.New(client, opts.Namespace, opts.Logger)
	if err != nil {
		return nil, err
	}

	l := &Link{redis: d, opts: opts, retries: retry.NewPool()}
	l.reporter.logger = opts.Logger
	l.listeners.topics = wake.Topics[string]{}
	l.life, l.stop = context.WithCancel(context.Background())
	l.sending, l.stopSending = context.WithCancel(context.Background())
	for i := range l.lanes {
		l.lanes[i].link, l.lanes[i].index = l, uint32(i)
	}
	l.warming.Add(1) // until the nodes are known
	l.discover()
	l.goroutines.Go(l.monitor)
	l.openPartitions()
	return l, nil
}

// Closed returns a channel that is closed once the link has stopped retrying.
func (l *Link) Closed() <-chan struct{} { return l.life.Done() }

// Close ends the link, and leaves the user's client open. It waits
// briefly for retries, and up to the timeout for calls in flight.
// A goroutine that is reading from a silent server ends later, with the client's
// own read timeout or its Close.
func (l *Link) Close() error {
	l.closeOnce.Do(func() {
		// Long enough for a few probes, in case Redis is back.
		grace, cancel := context.WithTimeout(context.Background(), l.opts.Timeout+3*probeInterval)
		defer cancel()
		l.retries.Close(grace)
		l.goroutines.Close()
		l.stop()

		grace, cancel = context.WithTimeout(context.Background(), l.opts.Timeout)
		defer cancel()
		l.goroutines.Wait(grace)
		for i := range l.lanes {
			l.lanes[i].close()
		}
		l.stopSending()
	})
	return nil
}

// Briefly returns the context for a check at start-up, which must not keep a server
// from starting while Redis is away.
func (l *Link) Briefly() (context.Context, context.CancelFunc) {
	return context.WithTimeout(l.life, min(handshakeTrips*l.opts.Timeout, maxJoinWait))
}

// Replicas returns how many replicas must acknowledge a durable call.
func (l *Link) Replicas() int { return l.opts.Replicas }

// Logger returns the logger in force.
func (l *Link) Logger() *slog.Logger { return l.opts.Logger }

// Namespace returns the namespace as the user gave it.
func (l *Link) Namespace() string { return l.redis.Namespace.Name() }

// Prefix returns "<namespace>:<kind>:<name>:", with the name escaped.
func (l *Link) Prefix(kind, name string) string { return l.redis.Namespace.Prefix(kind, name) }

// SettingKey returns the key of something that a namespace has once. All lie in one slot.
func (l *Link) SettingKey(name string) string { return l.redis.Namespace.SettingKey(name) }

// Key returns the Prefix followed by the id.
func (l *Link) Key(kind, name string, id keyhash.ID) string {
	key := make([]byte, 0, 96)
	for _, part := range [...]string{string(l.redis.Namespace), kind, url.QueryEscape(name)} {
		key = append(append(key, part...), ':')
	}
	return string(id.Append(key))
}
