package locking

import (
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/protoguard/protoguard/internal/redislink"
)

// The kind of key, with the version of its format.
const redisKind = "l1"

// The script's answer for a claim that a release has removed.
const wasFound = "1"

var (
	//go:embed layout.lua
	layoutLua string
	//go:embed operations.lua
	operationsLua string
)

// A RedisStore keeps locks in Redis, Sentinel or Cluster, one key for each.
// All of its waiters share one subscription.
type RedisStore struct {
	link      *redislink.Link
	procedure *redislink.Procedure
	confirm   string // "1" if a waiter must not trust a hand-over that replicas may lack

	allowEviction bool
}

// NewRedisStore returns a store that lives as long as the link. Unless allowEviction is
// set, it grants no lock while Redis is seen to evict keys.
func NewRedisStore(link *redislink.Link, allowEviction bool) *RedisStore {
	s := &RedisStore{link: link, procedure: link.NewPartitionedProcedure(layoutLua + "\n" + operationsLua), confirm: "0", allowEviction: allowEviction}
	if link.Replicas() > 0 {
		s.confirm = "1"
	}
	return s
}

// Link returns the link that the store was made on.
func (s *RedisStore) Link() *redislink.Link { return s.link }

// Acquire implements [Store].
func (s *RedisStore) Acquire(ctx context.Context, c Claim) (Place, error) {
	return s.acquire(ctx, c, nil)
}

func (s *RedisStore) acquire(ctx context.Context, c Claim, then *redislink.Sequel) (Place, error) {
	if !s.allowEviction {
		if err := s.link.CheckEviction(ctx); err != nil {
			return Place{}, err
		}
	}
	call := s.call(c.ID, "acquire", c.Owner, micros(c.Lease), micros(c.QueueLease),
		strconv.Itoa(c.Permits), strconv.Itoa(c.MaxQueue), s.confirm)
	call.Urgent, call.Then = false, then
	return s.place(ctx, call)
}

// Renew implements [Store].
func (s *RedisStore) Renew(ctx context.Context, c Claim) (Place, error) {
	return s.place(ctx, s.call(c.ID, "renew", c.Owner, micros(c.Lease), micros(c.QueueLease)))
}

// Release implements [Store].
func (s *RedisStore) Release(ctx context.Context, c Claim) (bool, error) {
	reply, err := s.procedure.Run(ctx, s.call(c.ID, "release", c.Owner))
	return len(reply) == 1 && reply[0] == wasFound, err
}

// taking returns a sequel that takes the claims in order, up to the first that is
// not free. tokensFrom reads its result.
func (s *RedisStore) taking(claims []Claim) *redislink.Sequel {
	call := redislink.Call{Args: append(make([]string, 0, 2+3*len(claims)), "take", s.confirm), Durable: true}
	for _, c := range claims {
		call.Keys, call.Args = append(call.Keys, s.key(c.ID)), append(call.Args, c.Owner, micros(c.Lease), strconv.Itoa(c.Permits))
	}
	sequel := s.procedure.Sequel(call)
	sequel.IfGranted = true
	return sequel
}

func tokensFrom(reply []string, err error) ([]int64, error) {
	if err != nil {
		return nil, err
	}
	return integers(reply)
}

// releasing returns a sequel that releases the claims. Its result has a field for each.
func (s *RedisStore) releasing(claims []Claim) *redislink.Sequel {
	call := redislink.Call{Args: append(make([]string, 0, 1+len(claims)), "release"), Urgent: true}
	for _, c := range claims {
		call.Keys, call.Args = append(call.Keys, s.key(c.ID)), append(call.Args, c.Owner)
	}
	return s.procedure.Sequel(call)
}

// Inspect implements [Store].
func (s *RedisStore) Inspect(ctx context.Context, id ID) (State, error) {
	reply, err := s.procedure.Run(ctx, s.call(id, "inspect"))
	if err != nil {
		return State{}, err
	}
	var state State
	for _, line := range reply {
		var e Entry
		var held bool
		var age, left int64
		if _, err := fmt.Sscan(line, &e.Owner, &held, &e.Token, &e.Permits, &age, &left); err != nil {
			return State{}, fmt.Errorf("malformed claim %q from Redis: %w", line, err)
		}
		e.Age, e.ExpiresIn = time.Duration(age)*time.Microsecond, time.Duration(left)*time.Microsecond
		if held {
			state.Holders = append(state.Holders, e)
		} else {
			state.Queue = append(state.Queue, e)
		}
	}
	inOrder := func(a, b Entry) int { return cmp.Compare(a.Token, b.Token) }
	slices.SortFunc(state.Holders, inOrder)
	slices.SortFunc(state.Queue, inOrder)
	for i := range state.Queue {
		state.Queue[i].Token = 0
	}
	return state, nil
}

// Watch implements [Store].
func (s *RedisStore) Watch(owner string) (wake <-chan string, stop func()) {
	return s.link.Listen(owner)
}

func (s *RedisStore) key(id ID) string { return s.link.Prefix(redisKind, id.Name) + id.Hash }

func (s *RedisStore) call(id ID, args ...string) redislink.Call {
	return redislink.Call{Keys: []string{s.key(id)}, Args: args, Urgent: true}
}

func (s *RedisStore) place(ctx context.Context, call redislink.Call) (Place, error) {
	call.Durable = true
	reply, err := s.procedure.Run(ctx, call)
	if err != nil {
		return Place{}, err
	}
	n, err := integers(reply)
	if err != nil || len(n) != 4 {
		return Place{}, fmt.Errorf("malformed reply %q from Redis", reply)
	}
	return Place{Status: Status(n[0]), Token: n[1], Ahead: int(n[2]), Age: time.Duration(n[3]) * time.Microsecond}, nil
}

func integers(reply []string) (n []int64, err error) {
	n = make([]int64, len(reply))
	for i, field := range reply {
		if n[i], err = strconv.ParseInt(field, 10, 64); err != nil {
			return nil, err
		}
	}
	return n, nil
}

// micros rounds up, so that Redis never grants less than the holder counts on.
func micros(d time.Duration) string {
	return strconv.FormatInt((d + time.Microsecond - 1).Microseconds(), 10)
}
