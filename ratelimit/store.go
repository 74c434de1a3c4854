package ratelimit

import (
	"fmt"
	"log/slog"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/internal/redislink"
)

// RedisOptions configures a [RedisStore]. The zero value is ready to use.
type RedisOptions struct {
	// Namespace begins every key, and keeps services that share a Redis apart.
	// Default "pg".
	Namespace string
	// Timeout is how long Redis may be silent before it counts as down. While it
	// answers, a call may wait twenty times as long for its turn. Default 250ms.
	Timeout time.Duration
	// Logger reports outages and an unsafe eviction policy. Default slog.Default.
	Logger *slog.Logger
	// Partitions and RecordedPartitions are as interceptor.WithPartitions and
	// WithRecordedPartitions. Every store in a namespace needs the same number.
	Partitions         int
	RecordedPartitions bool
	// AllowEviction is as interceptor.WithEvictionAllowed. Without it, calls on a quota fail
	// while Redis is seen to evict keys. A quota is a rule with a Calendar or ResetsAt, or a Metered check.
	AllowEviction bool
}

// A RedisStore keeps counters in Redis, for all replicas. Concurrent calls share round trips.
// It is safe for concurrent use. Its method Close() error stops its goroutines, and leaves
// the client open.
type RedisStore = limiter.RedisStore

// NewRedisStore returns a store on a single node, a Sentinel deployment or a
// Cluster. It succeeds while Redis is down.
func NewRedisStore(client redis.UniversalClient, opts RedisOptions) (*RedisStore, error) {
	link, err := redislink.Open(client, redislink.Options{
		Namespace: opts.Namespace, Timeout: opts.Timeout, Logger: opts.Logger, Partitions: opts.Partitions, RecordedPartitions: opts.RecordedPartitions,
	})
	if err != nil {
		return nil, fmt.Errorf("ratelimit: %w", err)
	}
	return limiter.NewRedisStore(link, opts.AllowEviction), nil
}

// MemoryOptions configures a [MemoryStore]. The zero value is ready to use.
type MemoryOptions struct {
	// MaxKeys caps the live keys, of 0.3 to 1.3 kB each. Default 1,000,000. At
	// the cap the store fails calls with new keys, because dropping an old one
	// would let anyone clear a limit by flooding. Shadow rules may have as many
	// keys again, and past that go uncounted.
	MaxKeys int
	// Now replaces the clock, for tests.
	Now func() time.Time
}

// A MemoryStore keeps counters within one process. It is safe for concurrent use.
type MemoryStore = limiter.MemoryStore

// NewMemoryStore returns an empty store.
func NewMemoryStore(opts MemoryOptions) *MemoryStore {
	return limiter.NewMemoryStore(limiter.MemoryOptions(opts))
}

// A Store keeps the counters. To write one, implement this interface on a pointer, since
// stores are compared with ==, and check it with package ratelimittest:
//
//	Apply(ctx context.Context, tx *Transaction) error
//
// Apply reads the values of tx.Keys, passes them to tx.Run, and makes the writes that Run
// returns, all as one atomic change. It needs to know nothing about algorithms.
//
// Apply gets the caller's context, and no timeout of the Limiter's: give it one of your own. An
// error must mean that nothing was written. If a reply can be lost, find out before you return,
// or the call stays charged although it failed, and a fallback counts it again. A settlement
// that fails before Run is sent again. One that fails later is counted in the error of Close.
type Store = limiter.Store

// A Transaction is one change to the counters of one call. Its methods are:
//
//	Keys() []string
//	Run(now time.Time, values []string) ([]Write, error)
//
// Keys returns the distinct keys to read, which hold no caller's value. Run takes the store's
// time and the value of each key, empty where there is none. A store that finds its reads
// outdated may call Run again.
type Transaction = limiter.Transaction

// A Write sets a key to a value for a time. An empty Value deletes the key. Its fields are:
//
//	Key, Value string
//	TTL        time.Duration
type Write = limiter.Write
