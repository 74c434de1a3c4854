package lock

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/locking"
	"github.com/protoguard/protoguard/internal/redislink"
)

// RedisOptions configures a [RedisStore]. The zero value is ready to use.
type RedisOptions struct {
	// Namespace begins every key, and keeps services apart. Default "pg".
	Namespace string
	// Timeout is how long Redis may be silent before it counts as down. While it
	// answers, a call may wait twenty times as long for its turn. Default 250ms.
	Timeout time.Duration
	// Logger is told when Redis fails and recovers. Default slog.Default().
	Logger *slog.Logger
	// Replicas is how many replicas must acknowledge a grant or a renewal before
	// it counts. A hand-over then costs the waiter one more round trip.
	Replicas int
	// Partitions and RecordedPartitions are as interceptor.WithPartitions and
	// WithRecordedPartitions. Every store in a namespace needs the same number.
	Partitions         int
	RecordedPartitions bool
	// AllowEviction is as interceptor.WithEvictionAllowed. Without it, the store
	// refuses a Redis that evicts keys.
	AllowEviction bool
}

// A RedisStore keeps locks in Redis, Sentinel or Cluster, one key for each.
// All of its waiters share one subscription.
type RedisStore locking.RedisStore

// NewRedisStore returns a store on client, even while Redis is down. It refuses
// a [redis.Ring]. It waits briefly for Redis, and fails if that evicts keys; so does
// Acquire, if Redis is seen to evict later.
func NewRedisStore(client redis.UniversalClient, opts RedisOptions) (*RedisStore, error) {
	link, err := redislink.OpenUnlessEvicting(client, redislink.Options{
		Namespace: opts.Namespace, Timeout: opts.Timeout, Logger: opts.Logger, Replicas: opts.Replicas,
		Partitions: opts.Partitions, RecordedPartitions: opts.RecordedPartitions,
	}, opts.AllowEviction)
	if err != nil {
		return nil, fmt.Errorf("lock: %w", err)
	}
	return (*RedisStore)(locking.NewRedisStore(link, opts.AllowEviction)), nil
}

func (s *RedisStore) internal() *locking.RedisStore { return (*locking.RedisStore)(s) }

// Close ends the store's goroutines and subscription. It leaves the client open.
func (s *RedisStore) Close() error { return s.internal().Link().Close() }

// Acquire implements [Store].
func (s *RedisStore) Acquire(ctx context.Context, c Claim) (Place, error) {
	return s.internal().Acquire(ctx, c)
}

// Renew implements [Store].
func (s *RedisStore) Renew(ctx context.Context, c Claim) (Place, error) {
	return s.internal().Renew(ctx, c)
}

// Release implements [Store].
func (s *RedisStore) Release(ctx context.Context, c Claim) (bool, error) {
	return s.internal().Release(ctx, c)
}

// Inspect implements [Store].
func (s *RedisStore) Inspect(ctx context.Context, id ID) (State, error) {
	return s.internal().Inspect(ctx, id)
}

// Watch implements [Store].
func (s *RedisStore) Watch(owner string) (wake <-chan string, stop func()) {
	return s.internal().Watch(owner)
}
