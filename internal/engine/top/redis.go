package top

import (
	"cmp"
	"context"
	_ "embed"
	"encoding/base64"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/redislink"
)

const keyKind = "k1"

//go:embed redis.lua
var redisLua string

// Redis is the Store that replicas share. Each counts by itself between flushes.
type Redis struct {
	link      *redislink.Link
	procedure *redislink.Procedure

	mu      sync.Mutex
	pending summaries
}

// NewRedis returns a Store that lives as long as the link.
func NewRedis(link *redislink.Link) *Redis {
	return &Redis{link: link, procedure: link.NewProcedure(redisLua), pending: summaries{}}
}

// Add implements [Store].
func (r *Redis) Add(list List, item Item, n int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pending.add(list, item, n)
}

// Flush implements [Store]. It keeps nothing for a second try, which would count old calls as new.
func (r *Redis) Flush(ctx context.Context) (err error) {
	r.mu.Lock()
	pending := r.pending
	r.pending = summaries{}
	r.mu.Unlock()

	failures := make(chan error)
	for list, s := range pending {
		go func() { // so that the lists share round trips
			s.shrink()
			_, err := r.run(ctx, list, "add", s.encode(), strconv.Itoa(Size), strconv.FormatInt(maxCount, 10))
			failures <- err
		}()
	}
	for range pending {
		err = cmp.Or(err, <-failures)
	}
	return err
}

// Read implements [Store].
func (r *Redis) Read(ctx context.Context, list List, minutes int) (*Summary, time.Time, error) {
	reply, err := r.run(ctx, list, "read", strconv.Itoa(minutes))
	if err != nil {
		return nil, time.Time{}, err
	}
	first, err := strconv.ParseInt(reply[0], 10, 64)
	all := newSummary()
	for _, stored := range reply[1:] {
		all.merge(decode(stored))
	}
	return all, startOf(first), err
}

// run gives the script a ring of keys, since only Redis knows which minute it is.
func (r *Redis) run(ctx context.Context, list List, args ...string) ([]string, error) {
	prefix := r.link.Prefix(keyKind, list.Rule) + "{" + keyhash.Sum(list.Rule, list.Name).String() + "}"
	keys := make([]string, MaxMinutes+1)
	for i := range keys {
		keys[i] = prefix + strconv.Itoa(i)
	}
	return r.procedure.Run(ctx, redislink.Call{Keys: keys, Args: args})
}

// encode writes "<total> <error>", and a line "<count> <key>:<method>" for each item.
func (s *Summary) encode() string {
	text := fmt.Appendf(nil, "%d %d\n", s.Total, s.Error)
	for item, n := range s.Counts {
		text = fmt.Appendf(text, "%d %s:%s\n", n, base64.RawURLEncoding.EncodeToString([]byte(item.Key)), item.Method)
	}
	return string(text)
}

// decode skips the lines that are damaged.
func decode(text string) *Summary {
	s := newSummary()
	number := func(digits string) int64 {
		n, _ := strconv.ParseInt(digits, 10, 64)
		return min(max(n, 0), maxCount)
	}
	head, lines, _ := strings.Cut(text, "\n")
	total, slack, _ := strings.Cut(head, " ")
	s.Total, s.Error = number(total), number(slack)
	for line := range strings.SplitSeq(lines, "\n") {
		count, item, _ := strings.Cut(line, " ")
		encoded, method, ok := strings.Cut(item, ":")
		if key, err := base64.RawURLEncoding.DecodeString(encoded); ok && err == nil && number(count) > 0 {
			s.Counts[Item{Method: method, Key: string(key)}] = number(count)
		}
	}
	return s
}
