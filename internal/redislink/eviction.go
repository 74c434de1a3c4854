package redislink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/ground/retry"
	"github.com/protoguard/protoguard/internal/redislink/deployment"
	"github.com/protoguard/protoguard/internal/redislink/failure"
)

const evictionPoll = time.Second

// ErrEvicts marks the refusal of a Redis that evicts keys. It comes with
// [ErrUnsupported], since a fallback would lose even more.
var ErrEvicts = errors.New("it evicts keys when it is full")

// evictionWatch follows the masters' memory settings, from the first CheckEviction on.
type evictionWatch struct {
	start     sync.Once
	firstLook context.Context // ends when calls need wait for it no longer
	looked    atomic.Bool     // firstLook has ended
	refusal   atomic.Pointer[error]
}

// CheckEviction fails with [ErrEvicts] while some master is seen to evict keys. Only
// the first calls wait for Redis, and they fail as [Link.Await] does.
func (l *Link) CheckEviction(ctx context.Context) error {
	w := &l.eviction
	if !w.looked.Load() {
		if err := l.Await(ctx); err != nil {
			return err
		}
		w.start.Do(l.watchEviction)
		select {
		case <-w.firstLook.Done():
			w.looked.Store(true)
		case <-ctx.Done():
		}
	}
	if refusal := w.refusal.Load(); refusal != nil {
		return *refusal
	}
	if !w.looked.Load() {
		return notSent(ctx.Err())
	}
	return nil
}

// OpenUnlessEvicting is [Open] for a store whose keys must last. It waits briefly for Redis,
// and fails if that evicts.
func OpenUnlessEvicting(client redis.UniversalClient, opts Options, allowEviction bool) (*Link, error) {
	l, err := Open(client, opts)
	if err != nil || allowEviction {
		return l, err
	}
	ctx, cancel := l.Briefly()
	defer cancel()
	if err := l.CheckEviction(ctx); errors.Is(err, ErrEvicts) {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

func (l *Link) watchEviction() {
	firstLook, looked := l.Briefly()
	l.eviction.firstLook = firstLook
	l.goroutines.Go(func() {
		for again := true; again; again = retry.Sleep(l.life, evictionPoll) {
			l.lookForEviction()
			looked()
		}
	})
}

// lookForEviction refuses as soon as one master evicts, though another may be silent.
// Only an answer from all of them ends a refusal.
func (l *Link) lookForEviction() {
	var found atomic.Bool
	err := l.readMemorySettings(func(m memorySettings) {
		if !m.evicts() {
			return
		}
		found.Store(true)
		refusal := m.refusal()
		if l.eviction.refusal.Swap(&refusal) == nil {
			l.opts.Logger.Error("protoguard: calls with idempotency, a lock or a quota are refused", "error", refusal)
		}
	})
	if err == nil && !found.Load() && l.eviction.refusal.Swap(nil) != nil {
		l.opts.Logger.Info("protoguard: Redis no longer evicts keys")
	}
}

// warnOfEviction also serves plain rate limits, which are never refused for it. It asks
// until Redis has answered.
func (l *Link) warnOfEviction() {
	var once sync.Once
	for again := true; again; again = retry.Sleep(l.life, monitorInterval) {
		err := l.readMemorySettings(func(m memorySettings) {
			if m.policy != "" && m.policy != noEviction {
				once.Do(func() {
					l.opts.Logger.Warn("protoguard: Redis may evict live limits, idempotency records and locks; "+
						"set maxmemory-policy to noeviction", "policy", m.policy)
				})
			}
		})
		if redis.IsPermissionError(err) {
			l.opts.Logger.Warn("protoguard: cannot see whether Redis evicts keys; add +info to the user's ACL", "error", err)
		}
		if err == nil || failure.IsReply(err) {
			return
		}
	}
}

const noEviction = "noeviction"

// memorySettings are a master's, as INFO has them. What it does not tell is empty.
type memorySettings struct{ policy, limit, evictedKeys string }

// evicts does not wait for the first lost key: by then a retry may have run twice. So a policy
// that evicts is enough, unless Redis says that it has no limit, and has indeed evicted
// nothing. Some hosted services keep their limit, or their policy, to themselves.
func (m memorySettings) evicts() bool {
	hasEvicted := m.evictedKeys != "" && m.evictedKeys != "0"
	return m.policy != noEviction && (hasEvicted || m.policy != "" && m.limit != "0")
}

func (m memorySettings) refusal() error {
	const untold = "not told"
	return notSent(fmt.Errorf("%w: %w (maxmemory-policy %s, maxmemory %s, evicted keys %s), so a retry could run twice, a lock have "+
		"two holders and a quota start afresh; set maxmemory-policy to noeviction, on a hosted service in its console or parameter group, "+
		"and keep caches in another Redis; or accept the risk with interceptor.WithEvictionAllowed, or a store's RedisOptions.AllowEviction",
		ErrUnsupported, ErrEvicts, cmp.Or(m.policy, untold), cmp.Or(m.limit, untold), cmp.Or(m.evictedKeys, untold)))
}

// readMemorySettings visits all masters at once. It reads INFO, because hosted services
// disable CONFIG, and one section at a time, as Redis 6.2 needs.
func (l *Link) readMemorySettings(visit func(memorySettings)) error {
	read := func(ctx context.Context, node deployment.Conn) error {
		memory := redis.NewInfoCmd(ctx, "info", "memory")
		if err := node.Process(ctx, memory); err != nil {
			return err
		}
		m := memorySettings{policy: memory.Item("Memory", "maxmemory_policy"), limit: memory.Item("Memory", "maxmemory")}
		var err error
		if m.policy != noEviction {
			stats := redis.NewInfoCmd(ctx, "info", "stats")
			err = node.Process(ctx, stats)
			m.evictedKeys = stats.Item("Stats", "evicted_keys")
		}
		visit(m)
		return err
	}
	err := l.redis.ForEachMaster(l.life, read)
	if l.redis.Cluster == nil && l.redis.RoutesByKey() && redis.IsPermissionError(err) { // WATCH is denied, and any one node is better than none
		return read(l.life, l.redis.Client)
	}
	return err
}
