package idempotency

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/redislink"
)

// RedisOptions configures a [RedisStore]. The zero value is ready for use.
type RedisOptions struct {
	// Namespace begins every key, and keeps services on one Redis apart. Default "pg".
	Namespace string
	// Timeout is how long Redis may be silent before it counts as down. While it
	// answers, an operation may wait twenty times as long for its turn. Default 250ms.
	Timeout time.Duration
	// Logger hears when Redis fails and recovers. Default: [slog.Default].
	Logger *slog.Logger
	// Replicas is how many replicas must acknowledge a claim or a result, so that
	// a failover keeps it. Default: none.
	Replicas int
	// Partitions and RecordedPartitions are as interceptor.WithPartitions and
	// WithRecordedPartitions. Every store in a namespace needs the same number.
	Partitions         int
	RecordedPartitions bool
	// AllowEviction is as interceptor.WithEvictionAllowed. Without it, the store
	// refuses a Redis that evicts keys.
	AllowEviction bool
}

// A RedisStore keeps records in Redis: one node, behind Sentinel, or a cluster.
// Concurrent calls share round trips.
type RedisStore struct {
	link  *redislink.Link
	store *claims.RedisStore
}

// NewRedisStore returns a store on client. It waits briefly for Redis, and fails if that
// evicts keys. It succeeds while Redis is down; claims fail if Redis is seen to evict later.
func NewRedisStore(client redis.UniversalClient, opts RedisOptions) (*RedisStore, error) {
	link, err := redislink.OpenUnlessEvicting(client, redislink.Options{
		Namespace: opts.Namespace, Timeout: opts.Timeout, Logger: opts.Logger, Replicas: opts.Replicas,
		Partitions: opts.Partitions, RecordedPartitions: opts.RecordedPartitions,
	}, opts.AllowEviction)
	if err != nil {
		return nil, fmt.Errorf("idempotency: %w", err)
	}
	return &RedisStore{link: link, store: claims.NewRedisStore(link, opts.AllowEviction)}, nil
}

// Close stops the store's goroutines. It leaves the client open.
func (s *RedisStore) Close() error { return s.link.Close() }

// Claim implements [Store].
func (s *RedisStore) Claim(ctx context.Context, t Ticket) (Record, bool, error) {
	return s.store.Claim(ctx, t)
}

// Renew implements [Store].
func (s *RedisStore) Renew(ctx context.Context, t Ticket) (bool, error) { return s.store.Renew(ctx, t) }

// Finish implements [Store].
func (s *RedisStore) Finish(ctx context.Context, t Ticket, end Ending) (bool, error) {
	return s.store.Finish(ctx, t, end)
}

// Watch implements [Store].
func (s *RedisStore) Watch(id ID) (wake <-chan string, stop func()) { return s.store.Watch(id) }

// Get implements [Store].
func (s *RedisStore) Get(ctx context.Context, id ID) (Record, error) { return s.store.Get(ctx, id) }

// Delete implements [Store].
func (s *RedisStore) Delete(ctx context.Context, id ID) (bool, error) { return s.store.Delete(ctx, id) }
