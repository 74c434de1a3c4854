package interceptor

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/transport/adapt"
	"github.com/protoguard/protoguard/rules"
)

// An Option configures [New], which reports any that is used wrongly.
type Option func(*config)

type config struct {
	engine       engine.Config // not embedded, or Option would expose its fields
	callers      adapt.Callers
	policyFiles  []rules.PolicyFile
	ipv6Prefix   int
	proxiesNamed bool // even if there are none
	mistakes     []error
}

func newConfig(opts []Option) *config {
	c := &config{engine: engine.Config{
		Files:        protoregistry.GlobalFiles,
		Vars:         map[string]func(context.Context, proto.Message) (string, error){},
		OnReject:     map[string]engine.RejectHandler{},
		Stores:       engine.NewStores(),
		RefusalError: newRefusal,
		RefusalIn:    refusalIn,
		CloseTimeout: 5 * time.Second,
		Logger:       slog.Default(),
		Meters:       otel.GetMeterProvider(),
	}}
	c.engine.Callers = &c.callers
	for _, opt := range opts {
		opt(c)
	}
	c.checkAddressOptions()
	return c
}

// require records a mistake unless ok, and returns ok.
func (c *config) require(ok bool, format string, args ...any) bool {
	if !ok {
		c.mistakes = append(c.mistakes, fmt.Errorf(format, args...))
	}
	return ok
}

func register[T any](c *config, option string, in map[string]T, name string, value T, isNil bool) {
	_, taken := in[name]
	c.require(name != "" && name == strings.TrimSpace(name), "%s(%q): the name is empty, or has spaces around it", option, name)
	c.require(!taken, "%s(%q): the name is registered twice", option, name)
	c.require(!isNil, "%s(%q): the value is nil", option, name)
	in[name] = value
}

// WithFiles reads the rules from files instead of the descriptors that are
// linked into the program.
func WithFiles(files *protoregistry.Files) Option {
	return func(c *config) {
		if c.require(files != nil, "WithFiles: the registry is nil") {
			c.engine.Files = files
		}
	}
}

// WithServices enforces the rules of these services only, given by full names
// such as "shop.v1.Orders". Use it where the program also links the generated
// code of services that it merely calls.
func WithServices(names ...string) Option {
	return func(c *config) { c.engine.Services = append(c.engine.Services, names...) }
}

// WithUser provides the variable user, and the default scope of idempotency
// keys. user returns "" for an anonymous caller. It usually reads what an
// authentication interceptor earlier in the chain has left in the context.
func WithUser(user func(ctx context.Context) string) Option {
	return func(c *config) {
		c.require(user != nil, "WithUser: the function is nil")
		c.engine.User = func(ctx context.Context) string { return user(withRelayedHeaders(ctx)) }
	}
}

// WithVar provides vars.<name>. value runs at most once for a call or stream,
// and only if an expression reads it. A gRPC status error from it is sent to the
// caller as it is; any other refuses the call with RULE_EVALUATION_FAILED and
// UNAVAILABLE. A value that an expression cannot use gives INTERNAL.
//
// The exception is a metered call whose limits read the variable. While it spends,
// value runs again about every 750ms for each rule, so that a new plan reaches it.
func WithVar(name string, value func(ctx context.Context, req proto.Message) (string, error)) Option {
	relayed := func(ctx context.Context, req proto.Message) (string, error) {
		return value(withRelayedHeaders(ctx), req)
	}
	return func(c *config) { register(c, "WithVar", c.engine.Vars, name, relayed, value == nil) }
}

// WithRejectHandler registers a handler for the rules whose on_reject is name.
func WithRejectHandler(name string, handler RejectHandler) Option {
	return func(c *config) {
		register(c, "WithRejectHandler", c.engine.OnReject, name, handler.handle, handler == nil)
	}
}

// WithQuotaTrailers sends ratelimit-limit, ratelimit-remaining and
// ratelimit-reset with admitted calls too, not only with refusals.
func WithQuotaTrailers() Option {
	return func(c *config) { c.engine.ReportQuotas = true }
}

// WithLogger replaces [slog.Default].
func WithLogger(logger *slog.Logger) Option {
	return func(c *config) {
		c.require(logger != nil, "WithLogger: the logger is nil")
		c.engine.Logger = logger
	}
}

// WithMeterProvider replaces OpenTelemetry's global meter provider.
func WithMeterProvider(provider metric.MeterProvider) Option {
	return func(c *config) {
		c.require(provider != nil, "WithMeterProvider: the provider is nil")
		c.engine.Meters = provider
	}
}

// WithDecisionHook has hook told of every rule's verdict. It runs in the call's
// goroutine, so it should be quick. The option may be repeated.
func WithDecisionHook(hook func(ctx context.Context, d Decision)) Option {
	return func(c *config) {
		c.require(hook != nil, "WithDecisionHook: the function is nil")
		c.engine.Hooks = append(c.engine.Hooks, func(ctx context.Context, d telemetry.Decision) {
			hook(ctx, Decision{
				Method: d.Method, Rule: d.Rule, Result: Result(d.Result), Reason: Reason(d.Reason),
				Shadow: d.Shadow, Degraded: d.Degraded, Waited: d.Waited, Err: d.Err,
			})
		})
	}
}

// WithCloseTimeout sets how long [Guard.Close] waits for running calls and for
// results that are not yet stored. The default is 5s.
func WithCloseTimeout(d time.Duration) Option {
	return func(c *config) {
		c.require(d > 0, "WithCloseTimeout: %v is not above zero", d)
		c.engine.CloseTimeout = d
	}
}
