package claims

import (
	"context"
	_ "embed"
	"strconv"
	"time"

	"github.com/protoguard/protoguard/internal/redislink"
)

//go:embed redis.lua
var redisLua string

// A RedisStore keeps records in Redis: one node, behind Sentinel, or a cluster.
// Concurrent calls share round trips.
type RedisStore struct {
	link   *redislink.Link
	script *redislink.Procedure

	allowEviction bool
}

// NewRedisStore returns a store that lives as long as the link. Unless allowEviction is
// set, it refuses claims while Redis is seen to evict keys.
func NewRedisStore(link *redislink.Link, allowEviction bool) *RedisStore {
	return &RedisStore{link: link, script: link.NewPartitionedProcedure(redisLua), allowEviction: allowEviction}
}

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
	call.Durable, call.Then = Finished(end.State), then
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
