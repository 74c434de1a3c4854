package faults_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
	"github.com/protoguard/protoguard/lock"
)

// hosted is a Redis as hosted services set it up.
var hosted = redistest.WithArgs("--maxmemory", "100mb", "--maxmemory-policy", "volatile-lru", "--rename-command", "CONFIG", "")

func yearly(count int, rest string) string {
	return fmt.Sprintf(`rate_limit: {name: "plan", limit: {count: %d, calendar: CALENDAR_YEAR} %s} `, count, rest)
}

var mustLast = rig.Methods{
	"Once":     once,
	"Locked":   locked,
	"Calendar": yearly(1000, ""),
	"Local":    yearly(1000, "on_store_error: ON_STORE_ERROR_LOCAL"),
	"Billing":  `rate_limit: {name: "plan", limit: {count: 1000, resets_at: "'2099-01-01T00:00:00Z'"}}`,
	"Metered":  hourly("tokens", 1000, "metered: true"),
}

func TestARedisThatEvictsIsRefusedAtStartUp(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, hosted)
	for name, policy := range mustLast {
		wantNoStart(t, server.Client(t), rig.Methods{name: policy}, nil, name, "volatile-lru", "set maxmemory-policy to noeviction", "WithEvictionAllowed")
	}
	allowed := start(t, server.Client(t), mustLast, done, interceptor.WithEvictionAllowed())
	for name := range mustLast {
		allowed.Call(name, id(1)).Is(rig.OK)
	}

	unharmed := rig.Methods{"Plain": hourly("a", 1, ""), "Shadow": yearly(1, "shadow: true"), "Memory": once + locked + yearly(1, "") + `store: "memory"`}
	r := start(t, server.Client(t), unharmed, done, ownNamespace(t))
	for name := range unharmed {
		r.Call(name, id(1)).Is(rig.OK)
	}
	ops, err := admin.New(server.Client(t), admin.Options{Timeout: expect.Timeout, Logger: slog.New(slog.DiscardHandler)})
	expect.NoError(t, err)
	defer ops.Close()
	expect.NoError(t, ops.CheckNamespace(t.Context()))
}

func TestARedisThatEvictsIsRefusedOnceItIsBack(t *testing.T) {
	t.Parallel()
	proxy, client := redistest.Through(t, redistest.Start(t, hosted).Endpoint)
	proxy.Refuse()
	backend, methods := rig.NewBackend(t), rig.Methods{"Plain": hourly("a", 1000, refusing), "Once": once, "Locked": locked, "Quota": yearly(5, refusing)}
	r := start(t, client, methods, backend.Handle)
	proxy.Restore()
	expect.Await(t, "Redis", func() bool { return r.Call("Plain", id(1)).Outcome == rig.OK })
	for _, name := range []string{"Once", "Locked", "Quota"} {
		r.Call(name, id(1)).Is(rig.Unavailable)
	}
	expect.Equal(t, "runs", backend.Runs(), 1)
}

func TestEvictionIsFollowedOnEveryMaster(t *testing.T) {
	t.Parallel()
	cluster, logged := redistest.StartCluster(t), &journal{}
	backend, master := rig.NewBackend(t), cluster.Master(1).Client(t)
	r := start(t, cluster.Client(t), mustLast, backend.Handle, logged.option())
	running := r.Go("Once", id("running"), "hold", "yes")
	backend.AwaitRuns(t, 1)

	expect.NoError(t, master.ConfigSet(t.Context(), "maxmemory", "100mb").Err())
	expect.NoError(t, master.ConfigSet(t.Context(), "maxmemory-policy", "allkeys-lru").Err())
	expect.Await(t, "the log", func() bool { return strings.Contains(strings.Join(logged.lines(), ""), "are refused") })
	for name := range mustLast {
		r.Call(name, id(1)).Is(rig.Unavailable)
	}
	backend.Release(t)
	running().Is(rig.OK)

	expect.NoError(t, master.ConfigSet(t.Context(), "maxmemory-policy", "noeviction").Err())
	expect.Await(t, "the replay", func() bool { return r.Call("Once", id("running")).Outcome == rig.Replayed })
	for name := range mustLast {
		r.Call(name, id(1)).Is(rig.OK)
	}
}

// As on a service that keeps its limit elsewhere.
func TestARedisWithoutALimitIsRefusedOnceItHasEvicted(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, redistest.WithArgs("--maxmemory-policy", "volatile-lru"))
	client := server.Client(t)
	r := start(t, client, rig.Methods{"Once": once}, done)
	r.Call("Once", id(1)).Is(rig.OK)
	expect.NoError(t, r.Guard.Close())

	expect.NoError(t, client.ConfigSet(t.Context(), "maxmemory", "1").Err())
	expect.Await(t, "the eviction", func() bool { return len(client.Keys(t.Context(), "pg:i1:*").Val()) == 0 })
	expect.NoError(t, client.ConfigSet(t.Context(), "maxmemory", "0").Err())
	wantNoStart(t, client, rig.Methods{"Once": once}, nil, "maxmemory 0, evicted keys")
}

func TestPlainStoresRefuseARedisThatEvicts(t *testing.T) {
	t.Parallel()
	server, quiet := redistest.Start(t, hosted), slog.New(slog.DiscardHandler)
	// Each opens its store, calls opened, and uses the store.
	for name, use := range map[string]func(t *testing.T, proxy *redistest.Proxy, allow bool, opened func(use func() error)) error{
		"idempotency": func(t *testing.T, proxy *redistest.Proxy, allow bool, opened func(func() error)) error {
			store, err := idempotency.NewRedisStore(proxy.Client(t), idempotency.RedisOptions{Timeout: expect.Timeout, Logger: quiet, AllowEviction: allow})
			if err != nil {
				return err
			}
			runner := idempotency.New(store, idempotency.Options{Logger: quiet})
			opened(func() error {
				_, err := runner.Do(t.Context(), idempotency.Request{Name: "pay", Scope: "bob", Key: "1"}, func(context.Context) ([]byte, error) { return nil, nil })
				return err
			})
			return errors.Join(runner.Close(), store.Close())
		},
		"lock": func(t *testing.T, proxy *redistest.Proxy, allow bool, opened func(func() error)) error {
			store, err := lock.NewRedisStore(proxy.Client(t), lock.RedisOptions{Timeout: expect.Timeout, Logger: quiet, AllowEviction: allow})
			if err != nil {
				return err
			}
			locker := lock.New(store, lock.Options{})
			opened(func() error {
				lease, err := locker.Acquire(t.Context(), lock.Request{Name: "account", Keys: []string{"a", "b"}})
				if err != nil {
					return err
				}
				return lease.Release()
			})
			return errors.Join(locker.Close(), store.Close())
		},
	} {
		t.Run(name, func(t *testing.T) {
			refused := func(err error) bool { return err != nil && strings.Contains(err.Error(), "RedisOptions.AllowEviction") }
			proxy := redistest.NewProxy(t, server.Addr)
			if err := use(t, proxy, false, func(func() error) {}); !refused(err) {
				t.Errorf("opening: got %v, want a refusal", err)
			}
			expect.NoError(t, use(t, proxy, true, func(call func() error) { expect.NoError(t, call()) }))

			proxy.Refuse()
			expect.NoError(t, use(t, proxy, false, func(call func() error) {
				proxy.Restore()
				expect.Await(t, "the refusal", func() bool {
					err := call()
					if err == nil {
						t.Error("a call passed before Redis was looked at")
					}
					return refused(err)
				})
			}))
		})
	}
}
