package engine

import (
	"cmp"
	"errors"
	"io"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/engine/billing"
	"github.com/protoguard/protoguard/internal/engine/billmark"
	"github.com/protoguard/protoguard/internal/engine/keyscheme"
	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/engine/top"
	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/internal/locking"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/redislink/deployment"
	"github.com/protoguard/protoguard/lock"
	"github.com/protoguard/protoguard/ratelimit"
)

// The names of the built-in stores. A rule that names none has the default
// store, whose name is "".
const (
	MemoryStore = policy.MemoryStore
	RedisStore  = policy.RedisStore
)

// Stores holds stores by the names that rules know them by.
type Stores struct {
	RateLimit   map[string]ratelimit.Store
	Idempotency map[string]idempotency.Store
	Lock        map[string]lock.Store
}

// NewStores returns empty Stores.
func NewStores() Stores {
	return Stores{map[string]ratelimit.Store{}, map[string]idempotency.Store{}, map[string]lock.Store{}}
}

// A Backend is the rules and the mechanisms that calls and package admin work on.
// The maps hold every store that can be reached, by name.
type Backend struct {
	Files *protoregistry.Files
	Rules *policy.Set
	Now   func() time.Time // the memory stores' clock

	Limiter         *limiter.Limiter
	Books           *billing.Books
	RateLimitStores map[string]ratelimit.Store // for a ratelimit.Rule, in which nil is the Limiter's own
	Runners         map[string]*claims.Runner
	Lockers         map[string]*locking.Locker
}

// newBackend puts the mechanisms on c.Stores. Rules that name no store use the one called standard.
func newBackend(c *Config, set *policy.Set, t *telemetry.Reporter, standard string) *Backend {
	b := &Backend{
		Files: c.Files, Rules: set, Now: time.Now,
		RateLimitStores: c.Stores.RateLimit, Runners: map[string]*claims.Runner{}, Lockers: map[string]*locking.Locker{},
	}
	if c.Now != nil {
		b.Now = c.Now
	}
	for name, store := range c.Stores.Idempotency {
		b.Runners[name] = claims.New(store, claims.Options{
			MaxResultSize: c.MaxResultSize, MaxWaiters: c.MaxWaiters, CloseTimeout: c.CloseTimeout, Logger: c.Logger,
		})
	}
	for name, store := range c.Stores.Lock {
		if s, ok := store.(*lock.RedisStore); ok {
			store = (*locking.RedisStore)(s) // as lock.New does
		}
		b.Lockers[name] = locking.New(store, locking.Options{MaxWaiters: c.MaxWaiters, MaxQueue: c.MaxWaiters})
	}
	limits, reachable := c.Stores.RateLimit[standard]
	if reachable {
		b.RateLimitStores[""], b.RateLimitStores[standard] = nil, nil
		b.Runners[""], b.Lockers[""] = b.Runners[standard], b.Lockers[standard]
	} else { // a tool without Redis, whose maps lead no rule to this store
		limits = ratelimit.NewMemoryStore(ratelimit.MemoryOptions{})
	}
	b.Limiter = limiter.New(limits, limiter.Options{MaxWaiters: c.MaxWaiters, MaxLocalKeys: c.MaxKeys, Now: c.Now})
	b.Books = billing.New(b.Limiter, t, c.Ledger, cmp.Or(strings.TrimSpace(c.Link.Namespace), deployment.DefaultNamespace))
	return b
}

// close closes the runners and the lockers, but not their stores.
func (b *Backend) close() error { return errors.Join(closeAll(b.Runners), closeAll(b.Lockers)) }

// Redis is what a namespace keeps in Redis beside the state of its rules.
type Redis struct {
	Link      *redislink.Link
	Overrides *override.Store
	Marks     *billmark.Store

	top     top.Store
	schemes *keyscheme.Record
}

// openRedis links to c.Redis, and adds its three stores to c.Stores. They share the
// link, so that an outage that one of them has found costs the others nothing.
func openRedis(c *Config) (*Redis, error) {
	opts := c.Link
	opts.Logger = c.Logger
	link, err := redislink.Open(c.Redis, opts)
	if err != nil {
		return nil, err
	}
	c.Stores.RateLimit[RedisStore] = limiter.NewRedisStore(link, true) // the engine guards its quotas itself
	c.Stores.Idempotency[RedisStore] = claims.NewRedisStore(link, c.AllowEviction)
	c.Stores.Lock[RedisStore] = locking.NewRedisStore(link, c.AllowEviction)
	return &Redis{
		Link: link, Overrides: override.NewStore(link), Marks: billmark.NewStore(link), top: top.NewRedis(link), schemes: keyscheme.NewRecord(link),
	}, nil
}

// openStores gives a server its Backend: in Redis if it has one, and else in memory.
func (e *Engine) openStores(set *policy.Set) (err error) {
	c := e.config
	c.Stores.RateLimit[MemoryStore] = ratelimit.NewMemoryStore(ratelimit.MemoryOptions{MaxKeys: c.MaxKeys, Now: c.Now})
	c.Stores.Idempotency[MemoryStore] = idempotency.NewMemoryStore(idempotency.MemoryOptions{MaxKeys: c.MaxKeys, MaxBytes: c.MaxResultBytes, Now: c.Now})
	c.Stores.Lock[MemoryStore] = lock.NewMemoryStore(lock.MemoryOptions{MaxKeys: c.MaxKeys})
	if c.Redis == nil {
		e.Backend, e.Top = newBackend(c, set, e.telemetry, MemoryStore), top.NewMemory(c.Now)
		return nil
	}
	if e.redis, err = openRedis(c); err != nil {
		return err
	}
	e.Backend, e.Top, e.closers = newBackend(c, set, e.telemetry, RedisStore), e.redis.top, append(e.closers, e.redis.Link.Close)
	return nil
}

// closeStores closes what the Engine has opened, but not the user's own stores.
func (e *Engine) closeStores() error {
	err := e.close()
	for _, closer := range slices.Backward(e.closers) {
		err = errors.Join(err, closer())
	}
	return err
}

// closeAll closes them all at once, since each may wait.
func closeAll[C io.Closer](closers map[string]C) (err error) {
	failures := make(chan error)
	for _, closer := range closers {
		go func() { failures <- closer.Close() }()
	}
	for range closers {
		err = errors.Join(err, <-failures)
	}
	return err
}
