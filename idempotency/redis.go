package idempotency

import (
	"context"
	_ "embed"
	"fmt"
	"log/slog"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink"
)

//go:embed redis.lua
var redisLua string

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
	link   *redislink.Link
	script *redislink.Procedure

	allowEviction bool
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
	return &RedisStore{link: link, script: link.NewPartitionedProcedure(redisLua), allowEviction: opts.AllowEviction}, nil
}

// Close stops the store's goroutines. It leaves the client open.
func (s *RedisStore) Close() error { return s.link.Close() }

// Claim implements [Store].
func (s *RedisStore) Claim(ctx context.Context, t Ticket) (Record, bool, error) {
	return s.claim(ctx, t, nil)
}

func (s *RedisStore) claim(ctx context.Context, t Ticket, then *redislink.Sequel) (Record, bool, error) {
	if !s.allowEviction {
		if err := s.link.CheckEviction(ctx); err != nil {
			return Record{}, false, err
		}
	}
	flags := ""
	if t.RerunAbandoned {
		flags = "r"
	}
	if t.Watching {
		flags += "w"
	}
	call := s.call(t.ID, "claim", encodeRecord(tagRunning, &t, 1, nil), millis(t.Lease), millis(t.Lease+t.TTL), flags)
	if flags == "" { // each argument costs Redis time
		call.Args = call.Args[:4]
	}
	call.Durable, call.Urgent, call.Then = true, false, then
	keys, mine, ttl := call.Keys, call.Args[1], t.TTL
	call.Late = func(reply []string) {
		if len(reply) == 1 { // granted, to a caller that has gone
			release := redislink.Call{Keys: keys, Args: []string{"release", mine, millis(ttl)}, Urgent: true, Then: undo(then)}
			_, _ = s.script.Run(context.Background(), release)
		}
	}
	reply, err := s.script.Run(ctx, call)
	if err != nil {
		return Record{}, false, err
	}
	if len(reply) != 1 {
		return recordFrom(reply), false, nil
	}
	attempt, err := strconv.Atoi(reply[0])
	return Record{State: Running, Fingerprint: t.Fingerprint, Attempt: attempt, LeaseLeft: t.Lease}, err == nil, err
}

// Renew implements [Store].
func (s *RedisStore) Renew(ctx context.Context, t Ticket) (bool, error) {
	return s.decide(ctx, s.call(t.ID, "renew", encodeRecord(tagRunning, &t, 0, nil), millis(t.Lease), millis(t.Lease+t.TTL)))
}

// Finish implements [Store].
func (s *RedisStore) Finish(ctx context.Context, t Ticket, end Ending) (bool, error) {
	return s.finish(ctx, t, end, nil)
}

func (s *RedisStore) finish(ctx context.Context, t Ticket, end Ending, then *redislink.Sequel) (bool, error) {
	operation, tag := "complete", byte(tagCompleted)
	switch end.State {
	case Completed:
	case ResultDropped:
		tag = tagDropped
	case Absent:
		operation = "release"
	default:
		operation = "abandon"
	}
	call := s.call(t.ID, operation, encodeRecord(tag, &t, end.Attempt, end.Result), millis(t.TTL))
	call.Durable, call.Then = end.State.finished(), then
	return s.decide(ctx, call)
}

// Watch implements [Store].
func (s *RedisStore) Watch(id ID) (wake <-chan string, stop func()) { return s.link.Listen(s.key(id)) }

// Get implements [Store].
func (s *RedisStore) Get(ctx context.Context, id ID) (Record, error) {
	reply, err := s.script.Run(ctx, s.call(id, "get"))
	if err != nil || len(reply) == 0 {
		return Record{}, err
	}
	return recordFrom(reply), nil
}

// Delete implements [Store].
func (s *RedisStore) Delete(ctx context.Context, id ID) (bool, error) {
	return s.decide(ctx, s.call(id, "delete"))
}

func (s *RedisStore) key(id ID) string { return s.link.Key("i1", id.Name, id.Hash) }

func (s *RedisStore) call(id ID, args ...string) redislink.Call {
	return redislink.Call{Keys: []string{s.key(id)}, Args: args, Urgent: true}
}

func (s *RedisStore) decide(ctx context.Context, call redislink.Call) (bool, error) {
	reply, err := s.script.Run(ctx, call)
	return len(reply) == 1 && reply[0] == "1", err
}

// recordFrom reads a reply that holds a record and Redis's time.
func recordFrom(reply []string) Record {
	if len(reply) == 2 {
		if now, err := strconv.ParseInt(reply[1], 10, 64); err == nil {
			return decodeRecord(reply[0], now)
		}
	}
	return Record{State: Unreadable}
}

// millis rounds up, so that nothing ends in Redis before it does here.
func millis(d time.Duration) string {
	return strconv.FormatInt((d + time.Millisecond - 1).Milliseconds(), 10)
}
