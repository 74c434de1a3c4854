package interceptor

import (
	"maps"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/lock"
	"github.com/protoguard/protoguard/ratelimit"
)

// storeNames lists what rules may name besides "memory".
func storeNames[T any](c *config, own map[string]T) []string {
	names := slices.Sorted(maps.Keys(own))
	if c.engine.Redis != nil {
		names = append(names, engine.RedisStore)
	}
	return names
}

// WithRedis keeps state in Redis, where all replicas share it: one node, a
// failover client or a Cluster. It becomes the default store, and is also called
// "redis". Without it, state is in this process. The client stays yours to close.
func WithRedis(client redis.UniversalClient) Option {
	return func(c *config) {
		c.require(client != nil, "WithRedis: the client is nil")
		own, name := c.engine.Stores, engine.RedisStore
		c.require(own.RateLimit[name] == nil && own.Idempotency[name] == nil && own.Lock[name] == nil,
			"WithRedis: another store is already registered as %q", name)
		c.engine.Redis = client
	}
}

// WithNamespace begins every Redis key with name instead of "pg", so that
// services can share a Redis without sharing their limits and locks. Punctuation
// other than "-_.~" is percent-encoded.
func WithNamespace(name string) Option {
	return func(c *config) { c.engine.Link.Namespace = name }
}

// WithStoreTimeout sets how long Redis may be silent before it counts as
// unavailable. While it answers, a call may wait twenty times as long for its turn,
// and is then refused with STORE_OVERLOADED. The default is 250ms.
func WithStoreTimeout(d time.Duration) Option {
	return func(c *config) {
		c.require(d > 0, "WithStoreTimeout: %v is not above zero", d)
		c.engine.Link.Timeout = d
	}
}

// WithReplicaAcks makes idempotency claims and locks wait until n of Redis's
// replicas have them, so that a failover is less likely to lose one. Where fewer
// answer within the store timeout, the call is refused with STORE_UNAVAILABLE.
func WithReplicaAcks(n int) Option {
	return func(c *config) {
		c.require(n >= 0, "WithReplicaAcks: %d is negative", n)
		c.engine.Link.Replicas = n
	}
}

// WithEvictionAllowed accepts a Redis that evicts keys when it is full, and with it
// that a retry may run twice, a lock have two holders and a quota start afresh.
//
// Without it, New fails if idempotency, a lock or a quota is kept in such a Redis. Where
// that shows only later, their calls are refused with STORE_UNAVAILABLE.
func WithEvictionAllowed() Option {
	return func(c *config) { c.engine.AllowEviction = true }
}

// WithPartitions gives Redis keys one of n hash tags, chosen by the key's value. On
// Cluster, calls then share scripts, and rules on one value are decided together.
// The default, 0, is no tags.
//
// The first server records n in the namespace. Where that has another number, or was
// used without partitions, or Redis refuses the SCAN that would tell, New fails; if Redis
// is away then, the calls do.
// docs/partitions.md says how to choose n, and how to change it on a live service.
func WithPartitions(n int) Option {
	return func(c *config) {
		c.require(n >= 0 && n <= redislink.MaxPartitions, "WithPartitions: %d is not between 0 and %d", n, redislink.MaxPartitions)
		c.engine.Link.Partitions = n
	}
}

// WithRecordedPartitions uses the number of partitions that the namespace has, and
// follows `protoguard partitions move`. [WithPartitions] then matters only in a new namespace.
func WithRecordedPartitions() Option {
	return func(c *config) { c.engine.Link.RecordedPartitions = true }
}

// WithRateLimitStore registers a store for the rate limits whose store is name.
// It stays yours to close, after the Guard.
func WithRateLimitStore(name string, store ratelimit.Store) Option {
	return func(c *config) { registerStore(c, "WithRateLimitStore", c.engine.Stores.RateLimit, name, store) }
}

// WithIdempotencyStore is [WithRateLimitStore] for idempotency, as with
// PostgreSQL.
func WithIdempotencyStore(name string, store idempotency.Store) Option {
	return func(c *config) { registerStore(c, "WithIdempotencyStore", c.engine.Stores.Idempotency, name, store) }
}

// WithLockStore is [WithRateLimitStore] for locks.
func WithLockStore(name string, store lock.Store) Option {
	return func(c *config) { registerStore(c, "WithLockStore", c.engine.Stores.Lock, name, store) }
}

func registerStore[T any](c *config, option string, in map[string]T, name string, store T) {
	// Without WithRedis, a test's store may stand in under that name.
	c.require(name != engine.MemoryStore && (name != engine.RedisStore || c.engine.Redis == nil), "%s(%q): a built-in store has that name", option, name)
	register(c, option, in, name, store, any(store) == nil)
}

// WithMemoryLimits caps the keys of each of the three memory stores and of the
// local fallback for rate limits, and the bytes of all idempotent results that
// are kept in memory. Zero leaves a cap at its store's default.
func WithMemoryLimits(keys, resultBytes int) Option {
	return func(c *config) {
		c.require(keys >= 0 && resultBytes >= 0, "WithMemoryLimits(%d, %d): a cap is negative", keys, resultBytes)
		c.engine.MaxKeys, c.engine.MaxResultBytes = keys, resultBytes
	}
}

// WithMaxWaiters bounds the calls that wait in this process, separately for rate
// limits, for running duplicates and for locks, and the queue of one lock across
// replicas. One key may have four fifths of the places. One more call is refused at
// once. The default is each package's own.
func WithMaxWaiters(n int) Option {
	return func(c *config) {
		c.require(n > 0, "WithMaxWaiters: %d is not above zero", n)
		c.engine.MaxWaiters = n
	}
}

// WithMaxResultSize sets the largest result, with its metadata, that is kept for
// replays. A larger one reaches its own caller, and duplicates are refused with
// IDEMPOTENCY_RESULT_NOT_STORED. The default is 4 MiB.
func WithMaxResultSize(bytes int) Option {
	return func(c *config) {
		c.require(bytes > 0, "WithMaxResultSize: %d is not above zero", bytes)
		c.engine.MaxResultSize = bytes
	}
}

// WithClock replaces the clock of the rate limits and idempotency records that
// are kept in memory. It is for tests: see package guardtest.
func WithClock(now func() time.Time) Option {
	return func(c *config) {
		c.require(now != nil, "WithClock: the function is nil")
		c.engine.Now = now
	}
}
