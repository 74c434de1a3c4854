package engine

import (
	"errors"
	"io"
	"slices"
	"time"

	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/internal/engine/keyscheme"
	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/engine/top"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/lock"
	"github.com/protoguard/protoguard/ratelimit"
	"github.com/protoguard/protoguard/rules"
)

// The names of the built-in stores. A rule that names none has the default
// store, whose name is "".
const (
	MemoryStore = "memory"
	RedisStore  = "redis"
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

// A Backend is the rules and the open stores that calls and package admin work
// on. The maps hold every store that can be reached, by name.
type Backend struct {
	Files *protoregistry.Files
	Rules *rules.Set
	Now   func() time.Time // the memory stores' clock; nil for the system's

	Limiter         *ratelimit.Limiter
	RateLimitStores map[string]ratelimit.Store // nil for the limiter's own
	Runners         map[string]*idempotency.Runner
	Lockers         map[string]*lock.Locker

	Link      *redislink.Link   // nil without Redis
	Overrides *override.Store   // nil without Redis
	Watcher   *override.Watcher // nil outside a server, and without rate limits
	Top       top.Store         // nil outside a server, without Redis
	Serving   bool              // an Engine uses the stores, and only it may close them

	telemetry *telemetry        // nil outside a server
	flusher   *flusher          // nil where nothing is counted for operators
	schemes   *keyscheme.Record // nil without Redis
	closers   []func() error    // of what uses Redis, in order of opening
}

// A Handle is the underlying type of admin.Admin. By a conversion, a Guard can
// make one without either package exporting a constructor that users cannot call.
type Handle struct{ backend *Backend }

// NewHandle wraps b.
func NewHandle(b *Backend) *Handle { return &Handle{backend: b} }

// Backend returns what NewHandle was given.
func (h *Handle) Backend() *Backend { return h.backend }

// Open puts the limiter, runners and lockers on c.Stores, to which it adds those
// in c.Redis. With neither, as where a tool only explains, no store can be reached.
func Open(c *Config, set *rules.Set) (*Backend, error) {
	b := &Backend{Files: c.Files, Rules: set, Now: c.Now, Runners: map[string]*idempotency.Runner{}, Lockers: map[string]*lock.Locker{}}
	all, standard := c.Stores, MemoryStore
	if c.Redis != nil {
		standard = RedisStore
		if err := b.openRedis(c); err != nil {
			return nil, errors.Join(err, b.Close())
		}
	} else if all.RateLimit[standard] == nil {
		return b, nil
	}

	b.Limiter = ratelimit.New(all.RateLimit[standard], ratelimit.Options{MaxWaiters: c.MaxWaiters, MaxLocalKeys: c.MaxKeys, Now: c.Now})
	b.RateLimitStores = all.RateLimit
	for name, store := range all.Idempotency {
		b.Runners[name] = idempotency.New(store, idempotency.Options{
			MaxResultSize: c.MaxResultSize, MaxWaiters: c.MaxWaiters, CloseTimeout: c.CloseTimeout, Logger: c.Logger,
		})
	}
	for name, store := range all.Lock {
		b.Lockers[name] = lock.New(store, lock.Options{MaxWaiters: c.MaxWaiters, MaxQueue: c.MaxWaiters})
	}
	b.RateLimitStores[""], b.RateLimitStores[standard] = nil, nil
	b.Runners[""], b.Lockers[""] = b.Runners[standard], b.Lockers[standard]
	return b, nil
}

// openRedis puts the three stores on one link, so that an outage that one of
// them has found costs the others nothing.
func (b *Backend) openRedis(c *Config) error {
	opts := c.Link
	opts.Logger = c.Logger
	link, err := redislink.Open(c.Redis, opts)
	if err != nil {
		return err
	}
	b.Link, b.Overrides, b.closers = link, override.NewStore(link), []func() error{link.Close}
	b.Top, b.schemes = top.NewRedis(link), keyscheme.NewRecord(link)
	limits, limitsErr := ratelimit.NewRedisStore(link, ratelimit.RedisOptions{AllowEviction: true}) // the engine guards its quotas itself
	records, recordsErr := idempotency.NewRedisStore(link, idempotency.RedisOptions{AllowEviction: c.AllowEviction})
	locks, locksErr := lock.NewRedisStore(link, lock.RedisOptions{AllowEviction: c.AllowEviction})
	if err := errors.Join(limitsErr, recordsErr, locksErr); err != nil {
		return err
	}
	c.Stores.RateLimit[RedisStore], c.Stores.Idempotency[RedisStore], c.Stores.Lock[RedisStore] = limits, records, locks
	b.closers = append(b.closers, limits.Close, records.Close, locks.Close)
	return nil
}

// Close closes what Open and the Engine have opened, but not the user's own stores.
func (b *Backend) Close() error {
	err := errors.Join(closeAll(b.Runners), closeAll(b.Lockers))
	for _, closer := range slices.Backward(b.closers) {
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
