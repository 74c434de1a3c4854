// Package engine runs a method's rules around a handler: shedding, rate limits,
// idempotency and locks, with their refusals and telemetry. It knows calls only through a
// [Transport]. Servers and operators' tools must address the same state, so both
// take their stores and requests from here.
package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"go.opentelemetry.io/otel/metric"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/internal/engine/billmark"
	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/engine/safeguard"
	"github.com/protoguard/protoguard/internal/engine/shed"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/engine/top"
	"github.com/protoguard/protoguard/internal/engine/watch"
	"github.com/protoguard/protoguard/internal/ground/drain"
	"github.com/protoguard/protoguard/internal/journal"
	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/ratelimit"
)

// Config is what the options of package interceptor set, and they document it.
type Config struct {
	Files    *protoregistry.Files
	Services []string
	User     func(context.Context) string
	Vars     map[string]func(context.Context, proto.Message) (string, error)
	OnReject map[string]RejectHandler
	Callers  Callers
	// RefusalError makes the error of a refusal. It is the same on every
	// transport, since the user's code reads it too.
	RefusalError func(*Refusal) error
	// RefusalIn looks for such an error inside another. It returns nil, or a Refusal with enough to
	// report it.
	RefusalIn func(error) *Refusal

	Redis  redis.UniversalClient
	Link   redislink.Options
	Stores Stores // from NewStores, with the user's own
	Now    func() time.Time

	AllowEviction bool

	MaxKeys, MaxResultBytes, MaxResultSize, MaxWaiters int
	CloseTimeout                                       time.Duration

	ReportQuotas   bool
	Logger         *slog.Logger
	Meters         metric.MeterProvider
	Hooks          []func(context.Context, telemetry.Decision)
	ThresholdHooks []func(context.Context, telemetry.ThresholdEvent)
	Ledger         *journal.Ledger
	UsageHooks     []func(context.Context, telemetry.UsageEvent)
}

func (c *Config) newReporter() (*telemetry.Reporter, error) {
	return telemetry.New(telemetry.Config{Logger: c.Logger, Meters: c.Meters, Hooks: c.Hooks, UsageHooks: c.UsageHooks, ThresholdHooks: c.ThresholdHooks})
}

// An Engine enforces a set of rules. It is safe for concurrent use.
type Engine struct {
	*Backend
	config  *Config
	methods map[string]*Method // fixed, since callers may invent method names
	calls   drain.Group        // those that hold something
	metered sync.Map           // its keys are the running calls that have metered rules
	// Shedders has one for each name of a shed rule.
	Shedders map[string]*shed.Shedder

	redis     *Redis            // nil without Redis
	Watcher   *override.Watcher // nil where there can be no overrides
	Top       top.Store
	tracker   *watch.Tracker // nil where nothing is counted for operators
	telemetry *telemetry.Reporter
	closers   []func() error // in order of opening

	unnamedProxy, beforeAuthentication safeguard.Suspicion
}

// New opens the stores. It waits for Redis only briefly, to check its partitions, whether
// it evicts, and how the rules made their keys before.
func New(c *Config, set *policy.Set) (_ *Engine, err error) {
	e := &Engine{config: c, methods: map[string]*Method{}, Shedders: map[string]*shed.Shedder{}}
	reporter, err := c.newReporter()
	if err != nil {
		return nil, fmt.Errorf("creating metrics: %w", err)
	}
	e.telemetry = reporter
	if err := e.openStores(set); err != nil {
		return nil, fmt.Errorf("WithRedis: %w", err)
	}
	e.Limiter.ObservePrefetch(reporter.Prefetched)
	if e.redis != nil {
		if err := e.redis.Link.Join(); err != nil {
			return nil, errors.Join(fmt.Errorf("WithPartitions: %w", err), e.closeStores())
		}
		gauge, err := e.telemetry.Observe(e.redis.Link)
		if err != nil {
			return nil, errors.Join(fmt.Errorf("WithRedis: creating metrics: %w", err), e.closeStores())
		}
		e.closers = append(e.closers, gauge.Unregister)
	}
	for _, plan := range set.Plans() {
		e.methods[plan.FullMethod] = newMethod(e, plan)
		if len(plan.RateLimits)+len(plan.Locks) > 0 && e.redis != nil && e.Watcher == nil { // poll only if there is something to override
			e.Watcher = override.Watch(e.redis.Overrides)
			e.closers = append(e.closers, e.Watcher.Close)
		}
	}
	if err := e.openSafeguards(); err != nil {
		return nil, errors.Join(err, e.closeStores())
	}
	if err := e.showBooks(); err != nil {
		return nil, errors.Join(err, e.closeStores())
	}
	if len(e.Shedders) > 0 {
		gauges, err := e.telemetry.ObserveShedders(e.Shedders)
		if err != nil {
			return nil, errors.Join(fmt.Errorf("creating metrics: %w", err), e.closeStores())
		}
		e.closers = append(e.closers, gauges.Unregister)
	}
	e.startWatching()
	if slices.ContainsFunc(slices.Collect(maps.Values(e.methods)), func(m *Method) bool { return m.metered }) {
		e.closers = append(e.closers, e.billRunningCalls())
	}
	return e, nil
}

// Method returns a method such as "/shop.v1.Orders/Create", or nil if it has no rules.
func (e *Engine) Method(fullMethod string) *Method { return e.methods[fullMethod] }

var errClosed = errors.New("the Guard is closed")

// Close refuses new and waiting calls, waits for running ones, and closes the stores. Call it once.
func (e *Engine) Close() (err error) {
	e.calls.Enter() // for StopWaiting, which waits for the store
	e.calls.Close()
	go func() {
		defer e.calls.Leave()
		e.Limiter.StopWaiting()
	}()
	for _, locker := range e.Lockers {
		locker.StopWaiting()
	}
	for _, shedder := range e.Shedders {
		shedder.Close()
	}
	runners := make(chan error, 1)
	go func() { runners <- closeAll(e.Runners) }() // meanwhile, since they wait as long
	ctx, cancel := context.WithTimeout(context.Background(), e.config.CloseTimeout)
	defer cancel()
	if !e.calls.Wait(ctx) {
		err = fmt.Errorf("calls were still running when the Guard closed: %d", e.calls.Len())
		e.closeRunningMeters()
	}
	return errors.Join(err, <-runners, e.Books.Flush(), e.Limiter.Close(), e.closeStores())
}

// openSafeguards gives each rule its safeguard, and fails if Redis shows at once that one must not be served.
func (e *Engine) openSafeguards() error {
	if e.redis == nil {
		return nil
	}
	all := safeguard.NewSet(e.redis.Link, e.config.AllowEviction)
	for _, plan := range e.Rules.Plans() {
		m := e.methods[plan.FullMethod]
		if m.Idempotency != nil {
			m.safeguard = all.AddIdempotency(m.FullMethod, m.Idempotency)
		}
		for _, l := range m.Locks {
			all.AddLock(m.FullMethod, l)
		}
		for _, l := range slices.Concat(m.admission, m.outcome, m.eachMessage) {
			l.Safeguard = all.AddRateLimit(m.FullMethod, l.RateLimit)
		}
	}
	inUse, err := all.Start(e.redis.schemes)
	if inUse {
		e.closers = append(e.closers, e.redis.schemes.Close)
	}
	return err
}

// showBooks tells operators' tools that there is a ledger or a usage hook, and gives the ledger its metrics.
func (e *Engine) showBooks() error {
	c := e.config
	if e.Watcher != nil { // there are rate limits, and a Redis
		own := billmark.Server{Hook: len(c.UsageHooks) > 0, OnClash: func(ctx context.Context, err error) {
			e.telemetry.Incident(ctx, telemetry.LedgersDiffer, "", "", err)
		}}
		if c.Ledger != nil {
			own.Identity = c.Ledger.Identity
		}
		e.closers = append(e.closers, e.redis.Marks.Keep(own))
	}
	if c.Ledger == nil {
		return nil
	}
	gauges, err := e.telemetry.ObserveLedger(c.Ledger)
	if err != nil {
		return fmt.Errorf("WithLedger: creating metrics: %w", err)
	}
	e.closers = append(e.closers, gauges.Unregister)
	return nil
}

// startWatching opens what track_top and trials need, if the rules allow either.
func (e *Engine) startWatching() {
	tracksTop := slices.ContainsFunc(e.Rules.Plans(), func(p *policy.Plan) bool {
		return slices.ContainsFunc(p.RateLimits, func(l *policy.RateLimit) bool { return l.TrackTop })
	})
	if e.Watcher == nil && !tracksTop {
		return
	}
	c := watch.Config{Top: e.Top, Telemetry: e.telemetry, CloseTimeout: e.config.CloseTimeout}
	if e.Watcher != nil {
		store := limiter.NewRedisStore(e.redis.Link, true)
		memory := ratelimit.NewMemoryStore(ratelimit.MemoryOptions{MaxKeys: e.config.MaxKeys, Now: e.config.Now})
		c.Trials = &watch.TrialStores{Overrides: e.redis.Overrides, Redis: store, Memory: memory, Now: e.config.Now}
	}
	e.tracker = watch.Start(c)
	e.closers = append(e.closers, e.tracker.Close)
}

// RefusalIn returns the guard's refusal that err is or wraps, or nil.
func (e *Engine) RefusalIn(err error) error {
	if r := e.config.RefusalIn(err); r != nil {
		return r.Err
	}
	return nil
}

// A Ref is embedded in the Guard. Adapters reach the Engine through it with [Of], which users
// cannot import.
type Ref struct{ engine *Engine }

// NewRef returns a Ref to e.
func NewRef(e *Engine) Ref { return Ref{e} }

func (r Ref) ref() *Engine { return r.engine }

// Of returns the Engine of an interceptor.Guard.
func Of(guard interface{ ref() *Engine }) *Engine { return guard.ref() }
