// Package interceptor enforces the rate limits, idempotency and locks that a
// gRPC service declares in its .proto files or in a policy file.
//
// Make one [Guard] with [New], and put its two interceptors after those that
// authenticate. A handler can read [Quotas], [idempotency.Key],
// [idempotency.Attempt], [lock.Token] and [lock.TokenFor] from its context, and
// [Spend] the units of a metered rule.
package interceptor

import (
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/policy"
)

// A Guard enforces the rules of a server. It is safe for concurrent use.
type Guard struct {
	engineRef
	close     func() error
	installed *installation
}

// engineRef gives the embedded field a name that is not exported.
type engineRef = engine.Ref

func (g *Guard) engine() *engine.Engine { return engine.Of(g.engineRef) }

// New compiles the rules of every service whose generated code is linked into
// the program. It waits for Redis only briefly, and succeeds while that is down.
// It fails if Redis evicts keys that must last (see [WithEvictionAllowed]), or
// remembers that a rule made its keys in another way.
//
// Its error lists every mistake in the options and in the rules; errors.As
// finds the latter as [rules.Mistakes].
func New(opts ...Option) (*Guard, error) {
	c := newConfig(opts)
	set, err := policy.Compile(c.engine.Files, policy.Config{
		Services:          c.engine.Services,
		PolicyFiles:       c.policyFiles,
		Vars:              slices.Sorted(maps.Keys(c.engine.Vars)),
		Handlers:          slices.Sorted(maps.Keys(c.engine.OnReject)),
		RateLimitStores:   storeNames(c, c.engine.Stores.RateLimit),
		IdempotencyStores: storeNames(c, c.engine.Stores.Idempotency),
		LockStores:        storeNames(c, c.engine.Stores.Lock),
		HasUser:           c.engine.User != nil,
		ProxiesUnknown:    !c.proxiesNamed,
		IPv6Prefix:        c.ipv6Prefix,
	})
	if err := errors.Join(errors.Join(c.mistakes...), err); err != nil {
		return nil, err
	}
	e, err := engine.New(&c.engine, set)
	if err != nil {
		return nil, err
	}
	return &Guard{engineRef: engine.NewRef(e), close: sync.OnceValue(e.Close), installed: newInstallation(set, c.engine.Logger)}, nil
}

// Admin returns the operators' API on the Guard's own stores, those in memory
// and your own included. It works until the Guard is closed.
func (g *Guard) Admin() *admin.Admin { return (*admin.Admin)(g.engine().Handle()) }

// Close refuses new and waiting calls with STORE_UNAVAILABLE, and waits for running
// ones to store their results, settle and unlock. After [WithCloseTimeout] it cancels the
// handlers that still hold a key or a lock, gives them a moment to let go, and
// says so in its error. Metered calls that still run are then charged what they have
// spent, and can spend no more. It may be called more than once.
//
// Stop the gRPC server before the Guard, and close the Redis client after it.
func (g *Guard) Close() error {
	g.installed.close()
	return g.close()
}
