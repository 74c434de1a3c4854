// Package admin does from Go what the protoguard command does: it explains rules,
// reads, adjusts and resets what a caller has used, settles idempotency records,
// shows locks and the busiest keys, and overrides or tries rate limits without a deploy.
//
// Inside a server, take the [Admin] from interceptor.Guard.Admin: it reaches
// every store, in memory and your own too. Elsewhere, [New] reaches Redis,
// and the ledger and idempotency records in PostgreSQL.
//
// Methods and rules may be named as people type them: "/shop.v1.Orders/Create",
// "shop.v1.Orders.Create", "orders/create" or, where no other method has that
// name, "create".
package admin

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/journal"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/ledger"
	"github.com/protoguard/protoguard/rules"
)

const defaultTimeout = 5 * time.Second

// An Admin operates on the state of a set of rules. It is safe for concurrent
// use. It checks no permission, so keep it away from the service's callers.
type Admin engine.Handle

func (a *Admin) backend() *engine.Backend { return (*engine.Handle)(a).Backend() }
func (a *Admin) host() engine.Host        { return (*engine.Handle)(a).Host() }

// Options configures [New]. Files, Services, PolicyFiles, Namespace and IPv6Prefix must be what
// the servers use.
type Options struct {
	// Files holds the rules. Default: the descriptors linked into the program.
	Files *protoregistry.Files
	// Services narrows them to these full service names.
	Services []string
	// PolicyFiles are those of WithPolicyFile, in order: see [rules.ReadPolicyFile].
	PolicyFiles []rules.PolicyFile
	// Namespace begins every Redis key. Default "pg".
	Namespace string
	// IPv6Prefix is how many bits of an IPv6 client_ip count in a key. Default 64.
	IPv6Prefix int
	// IdempotencyStore serves every idempotency rule that names a store of the servers'
	// own, such as an [idempotency.PostgresStore]. It stays yours to close.
	IdempotencyStore idempotency.Store
	// Ledger is that of the servers' WithLedger. If they have one, a change to a rule that it
	// records fails without it.
	Ledger *ledger.Postgres
	// Timeout bounds each round trip to Redis. Default 5s.
	Timeout time.Duration
	// Logger hears of outages. Default slog.Default.
	Logger *slog.Logger
}

// New returns an Admin on the servers' Redis, and does not wait for it. With a
// nil client it can only explain, and reach Options.IdempotencyStore.
// The client stays yours to close, after the Admin.
func New(client redis.UniversalClient, opts Options) (*Admin, error) {
	files := cmp.Or(opts.Files, protoregistry.GlobalFiles)
	set, err := policy.Compile(files, policy.Config{Services: opts.Services, PolicyFiles: opts.PolicyFiles, IPv6Prefix: opts.IPv6Prefix, Offline: true})
	if err != nil {
		return nil, fail(ErrInvalid, "%w", err)
	}
	link := redislink.Options{Namespace: opts.Namespace, Timeout: cmp.Or(opts.Timeout, defaultTimeout), RecordedPartitions: true}
	h, err := engine.OpenTool(&engine.Config{
		Files: files, Stores: engine.NewStores(), Redis: client, Link: link, AllowEviction: true, Logger: opts.Logger, Ledger: (*journal.Ledger)(opts.Ledger),
	}, set)
	if err != nil {
		return nil, fail(ErrInvalid, "%w", err)
	}
	b := h.Backend()
	for _, plan := range set.Plans() {
		if r := plan.Idempotency; r != nil && isOwnStore(r.Store) && opts.IdempotencyStore != nil && b.Runners[r.Store] == nil {
			b.Runners[r.Store] = claims.New(opts.IdempotencyStore, claims.Options{Logger: opts.Logger})
		}
	}
	return (*Admin)(h), nil
}

// Close releases what [New] opened. On a Guard's Admin it does nothing.
func (a *Admin) Close() error { return a.host().Close() }

// CheckNamespace fails with [ErrNotFound] if Redis shows no sign of a server in the namespace.
// Call it to catch a mistyped namespace, which would otherwise look like one in which nothing has
// been used. A server leaves a mark that lasts a day. If there is none, a bounded search looks for
// counters, records and locks.
func (a *Admin) CheckNamespace(ctx context.Context) error {
	r, inRedis := a.host().Redis()
	if !inRedis {
		return errNoRedis
	}
	inUse, others, err := r.Link.InUse(ctx)
	switch {
	case err != nil:
		return unavailable(err)
	case inUse:
		return nil
	}
	return fail(ErrNotFound, "this Redis shows no sign of a server in the namespace %q%s", r.Link.Namespace(), hint(r.Link.Namespace(), others))
}

// isOwnStore reports whether a rule's store is one that the servers register.
func isOwnStore(name string) bool {
	return name != "" && name != engine.RedisStore && name != engine.MemoryStore
}

// storeOf returns the rule's own among stores.
func storeOf[T any](stores map[string]T, rule *policy.Rule) (T, error) {
	store, ok := stores[rule.Store]
	switch {
	case ok:
		return store, nil
	case rule.Store == "" || rule.Store == engine.RedisStore:
		return store, errNoRedis
	}
	return store, fail(ErrInvalid, "rule %q keeps its state in the store %q, which only the server can reach: use Guard.Admin there", rule.Name, rule.Store)
}
