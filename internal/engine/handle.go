package engine

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/metric/noop"

	"github.com/protoguard/protoguard/internal/engine/billmark"
	"github.com/protoguard/protoguard/internal/engine/safeguard"
	"github.com/protoguard/protoguard/internal/engine/top"
	"github.com/protoguard/protoguard/internal/policy"
)

// A Handle is the underlying type of admin.Admin. By a conversion, a Guard can
// make one without either package exporting a constructor that users cannot call.
type Handle struct {
	backend *Backend
	host    Host
}

// Backend returns the rules and the mechanisms.
func (h *Handle) Backend() *Backend { return h.backend }

// Host returns the process around them.
func (h *Handle) Host() Host { return h.host }

// A Host is the process that an operator works in: a server, or a tool such as the command.
type Host interface {
	// Redis reports false if the process has none.
	Redis() (*Redis, bool)
	// Top returns where the busiest keys are counted. It reports false in a tool without Redis.
	Top() (top.Store, bool)
	// Flush makes what a server has counted for top and for trials visible to operators.
	Flush(ctx context.Context)
	// PollOverrides has a server read the overrides now.
	PollOverrides(ctx context.Context)
	// ServersMarks tells a tool what records the servers' usage. A server has its own settings, and hears only of a clash.
	ServersMarks(ctx context.Context) (billmark.Marks, error)
	// Close closes a tool's stores. A server's stay open until its Engine closes.
	Close() error
}

// Handle returns a Handle on the server's own stores.
func (e *Engine) Handle() *Handle { return &Handle{backend: e.Backend, host: server{e}} }

type server struct{ *Engine }

func (s server) Redis() (*Redis, bool)             { return s.redis, s.redis != nil }
func (s server) Top() (top.Store, bool)            { return s.Engine.Top, true }
func (s server) PollOverrides(ctx context.Context) { s.Watcher.Poll(ctx) }
func (server) Close() error                        { return nil }

func (s server) ServersMarks(ctx context.Context) (billmark.Marks, error) {
	if s.redis == nil || s.config.Ledger == nil {
		return billmark.Marks{}, nil
	}
	marks, err := s.redis.Marks.Read(ctx)
	return billmark.Marks{Clash: marks.Clash}, err
}

// OpenTool returns a Handle for a process that serves no calls. It reaches c.Redis, if that is set, and c.Stores.
func OpenTool(c *Config, set *policy.Set) (*Handle, error) {
	c.Meters = noop.NewMeterProvider()
	t, err := c.newReporter()
	if err != nil {
		return nil, err
	}
	if c.Redis == nil {
		b := newBackend(c, set, t, RedisStore)
		return &Handle{backend: b, host: tool{b}}, nil
	}
	r, err := openRedis(c)
	if err != nil {
		return nil, err
	}
	b := newBackend(c, set, t, RedisStore)
	return &Handle{backend: b, host: toolOnRedis{tool{b}, r}}, nil
}

// A tool counts nothing, enforces no overrides and has no usage hooks.
type tool struct{ backend *Backend }

func (tool) Redis() (*Redis, bool)         { return nil, false }
func (tool) Top() (top.Store, bool)        { return nil, false }
func (tool) Flush(context.Context)         {}
func (tool) PollOverrides(context.Context) {}
func (t tool) Close() error                { return t.backend.close() }

func (tool) ServersMarks(context.Context) (billmark.Marks, error) { return billmark.Marks{}, nil }

type toolOnRedis struct {
	tool
	redis *Redis
}

func (t toolOnRedis) Redis() (*Redis, bool)  { return t.redis, true }
func (t toolOnRedis) Top() (top.Store, bool) { return t.redis.top, true }
func (t toolOnRedis) Close() error           { return errors.Join(t.tool.Close(), t.redis.Link.Close()) }

func (t toolOnRedis) ServersMarks(ctx context.Context) (billmark.Marks, error) {
	return t.redis.Marks.Read(ctx)
}

// CompareKeys fails if the servers make a quota's keys in another way than l does.
// An operator's grant would then reach no caller.
func (r *Redis) CompareKeys(ctx context.Context, method string, l *policy.RateLimit) error {
	return safeguard.CompareKeys(ctx, r.schemes, method, l)
}

func (s server) Flush(ctx context.Context) {
	if s.tracker != nil {
		s.tracker.Flush(ctx)
	}
}
