// Package engine runs a method's rules around a handler: rate limits, idempotency
// and locks, with their refusals and telemetry. It knows calls only through a
// [Transport]. Servers and operators' tools must address the same state, so both
// take their stores and requests from here.
package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"go.opentelemetry.io/otel/metric"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/engine/top"
	"github.com/protoguard/protoguard/internal/ground/drain"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/transport/clientip"
	"github.com/protoguard/protoguard/rules"
)

// Config is what the options of package interceptor set, and they document it.
type Config struct {
	Files    *protoregistry.Files
	Services []string
	User     func(context.Context) string
	Vars     map[string]func(context.Context, proto.Message) (string, error)
	OnReject map[string]RejectHandler
	Proxies  clientip.Proxies
	// ClientIPHeader is in lower case. Empty means x-forwarded-for.
	ClientIPHeader string
	// Credentials reads a caller's, which takes knowledge of the transports.
	Credentials func(context.Context, Caller) Credentials
	// RefusalError makes the error of a refusal. It is the same on every
	// transport, since the user's code reads it too.
	RefusalError func(*Refusal) error
	// RefusalIn finds such an error in another. It returns its Reason, Method, Rule and Err, or nil.
	RefusalIn func(error) *Refusal

	Redis  redis.UniversalClient
	Link   redislink.Options
	Stores Stores // from NewStores, with the user's own
	Now    func() time.Time

	AllowEviction bool

	MaxKeys, MaxResultBytes, MaxResultSize, MaxWaiters int
	CloseTimeout                                       time.Duration

	ReportQuotas bool
	Logger       *slog.Logger
	Meters       metric.MeterProvider
	Hooks        []func(context.Context, Decision)
	UsageHooks   []func(context.Context, UsageEvent)
}

// An Engine enforces a set of rules. It is safe for concurrent use.
type Engine struct {
	*Backend
	config  *Config
	methods map[string]*Method // fixed, since callers may invent method names
	trials  *trials            // nil where there can be no overrides
	calls   drain.Group        // those that hold something
	metered sync.Map           // its keys are the running calls that have metered rules

	redis     *Redis            // nil without Redis
	Watcher   *override.Watcher // nil where there can be no overrides
	Top       top.Store
	flusher   *flusher // nil where nothing is counted for operators
	telemetry *telemetry
	closers   []func() error // in order of opening
}

// New opens the stores. It waits for Redis only briefly, to check its partitions, whether
// it evicts, and how the rules made their keys before.
func New(c *Config, set *rules.Set) (_ *Engine, err error) {
	e := &Engine{config: c, methods: map[string]*Method{}}
	telemetry, err := newTelemetry(c)
	if err != nil {
		return nil, fmt.Errorf("creating metrics: %w", err)
	}
	if err := e.openStores(set); err != nil {
		return nil, fmt.Errorf("WithRedis: %w", err)
	}
	e.telemetry = telemetry
	e.Limiter.ObservePrefetch(telemetry.prefetched)
	if e.redis != nil {
		if err := e.redis.Link.Join(); err != nil {
			return nil, errors.Join(fmt.Errorf("WithPartitions: %w", err), e.closeStores())
		}
		gauge, err := e.telemetry.observe(e.redis.Link)
		if err != nil {
			return nil, errors.Join(fmt.Errorf("WithRedis: creating metrics: %w", err), e.closeStores())
		}
		e.closers = append(e.closers, gauge.Unregister)
	}
	for _, plan := range set.Plans() {
		e.methods[plan.FullMethod] = newMethod(e, plan)
		if len(plan.RateLimits) > 0 && e.redis != nil && e.Watcher == nil { // poll only if there is something to override
			e.Watcher = override.Watch(e.redis.Overrides)
			e.closers = append(e.closers, e.Watcher.Close)
		}
	}
	if err := e.openSafeguards(); err != nil {
		return nil, errors.Join(err, e.closeStores())
	}
	if err := e.startWatching(); err != nil {
		return nil, errors.Join(fmt.Errorf("WithRedis: %w", err), e.closeStores())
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
	runners := make(chan error, 1)
	go func() { runners <- closeAll(e.Runners) }() // meanwhile, since they wait as long
	ctx, cancel := context.WithTimeout(context.Background(), e.config.CloseTimeout)
	defer cancel()
	if !e.calls.Wait(ctx) {
		err = fmt.Errorf("calls were still running when the Guard closed: %d", e.calls.Len())
		e.closeRunningMeters()
	}
	return errors.Join(err, <-runners, e.Limiter.Close(), e.closeStores())
}
