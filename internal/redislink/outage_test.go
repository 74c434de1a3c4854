package redislink_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

const (
	// A store timeout that a healthy server meets on a loaded machine.
	tolerance = time.Second
	slowness  = 2 * tolerance

	down, up = "Redis is unavailable", "Redis is available again"
)

func TestBreakerOpensAndClosesByItself(t *testing.T) {
	t.Parallel()
	type rig struct {
		*redistest.Proxy
		do     func(command ...any)
		nobody string // a port of ours that refuses
	}
	restore := func(r rig) { r.Restore() }
	for name, fault := range map[string]struct{ begin, end func(rig) }{
		"refusing": {func(r rig) { r.Refuse() }, restore},
		"silent":   {func(r rig) { r.Silence() }, restore},
		"slow":     {func(r rig) { r.Delay(0, slowness) }, restore},
		"read-only": {
			func(r rig) { r.do("replicaof", "127.0.0.1", r.nobody) },
			func(r rig) { r.do("replicaof", "no", "one") },
		},
		"out of memory": {
			func(r rig) { r.do("config", "set", "maxmemory", 1) },
			func(r rig) { r.do("config", "set", "maxmemory", 0) },
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := redistest.Start(t)
			admin := server.Client(t)
			closed := redistest.NewProxy(t, server.Addr)
			closed.Refuse()
			r := rig{
				Proxy:  redistest.NewProxy(t, server.Addr),
				do:     func(command ...any) { expect.NoError(t, admin.Do(t.Context(), command...).Err()) },
				nobody: strings.TrimPrefix(closed.Addr, "127.0.0.1:"),
			}
			c := open(t, r.Client(t), redislink.Options{Timeout: tolerance})
			c.warmUp(t)

			fault.begin(r)
			if _, err := c.add(t.Context(), "other"); err == nil {
				t.Fatal("the call succeeded")
			}
			expect.Await(t, "the breaker opened", func() bool { return c.logged(down) > 0 })
			for range 30 { // across several probes
				if _, err := c.add(t.Context(), c.key); !errors.Is(err, redislink.ErrNotSent) {
					t.Fatalf("behind an open breaker: %v", err)
				}
				time.Sleep(10 * time.Millisecond)
			}

			fault.end(r)
			expect.Await(t, "the breaker closed", func() bool { return c.logged(up) > 0 })
			c.wantCount(t, 1)
			if c.logged(down) != 1 || c.logged("level=") != 2 {
				t.Errorf("%d lines were logged, want one for each change", c.logged("level="))
			}
		})
	}
}

func TestTheTimeoutHoldsWithADefaultClient(t *testing.T) {
	t.Parallel()
	proxy := redistest.NewProxy(t, redistest.Shared(t, "redis").Addrs[0])
	c := open(t, proxy.Client(t), redislink.Options{Timeout: tolerance})
	c.warmUp(t)
	proxy.Silence()
	start := time.Now()
	results := make([]<-chan outcome, 600) // more than the senders take at once
	for i := range results {
		results[i] = c.begin(t.Context(), c.call())
	}
	if err := receive(t, results[0]).err; errors.Is(err, redislink.ErrNotSent) {
		t.Errorf("the first call was sent, but got %v", err)
	}
	for _, result := range results[1:] {
		wantError(t, receive(t, result).err, "store timeout")
	}
	// go-redis alone would wait out its read timeout of 5s, and then try again.
	if took := time.Since(start); took >= 5*time.Second {
		t.Errorf("the calls took %v", took)
	}
}

func TestTheTimeoutHoldsForALoneCaller(t *testing.T) {
	t.Parallel()
	proxy := redistest.NewProxy(t, redistest.Shared(t, "redis").Addrs[0])
	client := redis.NewClient(&redis.Options{Addr: proxy.Addr, ReadTimeout: time.Hour})
	defer client.Close()
	c := open(t, client, redislink.Options{Timeout: tolerance})
	c.warmUp(t)
	expect.Await(t, "a connection was kept for lone callers", func() bool {
		_, _ = c.add(t.Context(), c.key)
		return c.PrepareInline()
	})
	proxy.Silence()
	result := make(chan error, 1)
	go func() {
		_, err := c.add(t.Context(), c.key)
		result <- err
	}()
	wantError(t, receive(t, result), "store timeout")
}

func TestDurableCallsNeedTheirReplicas(t *testing.T) {
	t.Parallel()
	cluster, sentinel := redistest.StartCluster(t, redistest.WithReplicas()), redistest.StartSentinel(t)
	for name, deployment := range map[string]struct {
		redistest.Endpoint
		replica func(key string) *redistest.Server
	}{
		"cluster":  {cluster.Endpoint, func(key string) *redistest.Server { return cluster.Replica(cluster.Shard(cluster.Slot(t, key))) }},
		"sentinel": {sentinel.Endpoint, func(string) *redistest.Server { return sentinel.Replica() }},
	} {
		t.Run(name, func(t *testing.T) {
			c := open(t, deployment.Client(t), redislink.Options{Replicas: 1, Timeout: 2 * tolerance})
			late, durable := make(chan []string, 1), c.call()
			durable.Durable = true
			// A replica that has just synced acknowledges nothing for up to a second.
			expect.Await(t, "a write was acknowledged", func() bool {
				_, err := c.Run(t.Context(), durable)
				return err == nil
			})
			expect.NoError(t, c.client.Del(t.Context(), c.key).Err())

			deployment.replica(c.key).Stop(t)
			durable.Late = func(reply []string) { late <- reply }
			_, err := c.Run(t.Context(), durable)
			wantError(t, err, "0 of 1 replicas")
			if reply := receive(t, late); reply[0] != "1" {
				t.Errorf("Late got %q", reply)
			}
			c.wantCount(t, 2) // other calls go on
		})
	}
}

func TestWarnsOnceWhereRedisMayEvict(t *testing.T) {
	t.Parallel()
	for policy, want := range map[string]int{"volatile-lru": 1, "noeviction": 0} {
		server := redistest.Start(t, redistest.WithArgs("--maxmemory-policy", policy, "--rename-command", "CONFIG", ""))
		proxy := redistest.NewProxy(t, server.Addr)
		proxy.Refuse() // Open must succeed, and ask later
		c := open(t, proxy.Client(t), redislink.Options{})
		proxy.Restore()
		expect.Await(t, "the policy was read", func() bool { return proxy.Commands("info") > 0 })
		expect.NoError(t, c.Close()) // waits for the answer
		if got := c.logged("policy=" + policy); got != want {
			t.Errorf("%s: %d warnings", policy, got)
		}
	}
}
