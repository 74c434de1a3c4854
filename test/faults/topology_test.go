package faults_test

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

const refusedOutright = "protoguard: calls that need Redis are refused"

type embedding struct{ redis.UniversalClient }

// A hiding wrapper has a second client, so its fields do not tell which one it uses.
type hiding struct {
	redis.UniversalClient
	cache redis.Cmdable
}

var wrappers = map[string]func(*testing.T, redis.UniversalClient) redis.UniversalClient{
	"embedded": func(_ *testing.T, c redis.UniversalClient) redis.UniversalClient { return embedding{&embedding{c}} },
	"hidden":   func(_ *testing.T, c redis.UniversalClient) redis.UniversalClient { return hiding{c, c} },
	"auto-pipelined": func(t *testing.T, c redis.UniversalClient) redis.UniversalClient {
		pipeliner, err := c.AutoPipeline()
		expect.NoError(t, err)
		return pipeliner
	},
	"asynchronous": func(t *testing.T, c redis.UniversalClient) redis.UniversalClient {
		pipeliner, err := c.AsyncAutoPipeline()
		expect.NoError(t, err)
		return pipeliner
	},
}

var everyMechanism = rig.Methods{"Send": hourly("a", 5, byID) + hourly("b", 1000, ""), "Pay": once + locked}

// wantExact calls two replicas, each on a client of its own.
func wantExact(t *testing.T, connect func() redis.UniversalClient, opts ...interceptor.Option) {
	t.Helper()
	backend, logged := rig.NewBackend(t), &journal{}
	opts = append(opts, ownNamespace(t), logged.option())
	replicas := []rig.Replica{start(t, connect(), everyMechanism, backend.Handle, opts...), start(t, connect(), everyMechanism, backend.Handle, opts...)}
	expect.Equal(t, "limited calls", rig.Flood(150, func(i int) rig.Result { return replicas[i%2].Call("Send", id(i/15)) }), rig.Tally{rig.OK: 50, rig.Limited: 100})
	expect.Equal(t, "payments", rig.Flood(30, func(i int) rig.Result { return replicas[i%2].Call("Pay", id(i/3)) }), rig.Tally{rig.OK: 10, rig.Replayed: 20})
	expect.Equal(t, "the log", logged.lines(), nil)
}

func TestWrappedClientsWork(t *testing.T) {
	t.Parallel()
	rig.EachTopology(t, func(t *testing.T, e redistest.Endpoint) {
		for name, wrap := range wrappers {
			t.Run(name, func(t *testing.T) { wantExact(t, func() redis.UniversalClient { return wrap(t, e.Client(t)) }) })
		}
	})
}

func TestWrappedClusterClientsWaitForTheRightReplicas(t *testing.T) {
	t.Parallel()
	cluster := redistest.StartCluster(t, redistest.WithReplicas())
	for _, name := range []string{"embedded", "hidden", "auto-pipelined"} {
		wantExact(t, func() redis.UniversalClient { return wrappers[name](t, cluster.Client(t)) }, interceptor.WithReplicaAcks(1))
	}
}

func TestSentinelsBehindAClusterClientWork(t *testing.T) {
	t.Parallel()
	opts, err := redistest.Shared(t, "sentinel").Options()
	expect.NoError(t, err)
	for _, wrap := range wrappers {
		wantExact(t, func() redis.UniversalClient {
			failover := opts.Failover()
			failover.RouteByLatency = true
			client := redis.NewFailoverClusterClient(failover)
			t.Cleanup(func() { _ = client.Close() })
			return wrap(t, client)
		})
	}
}

// A Cluster of one shard, to a plain client, is such an endpoint.
func TestAnEndpointThatAnswersCrossSlotWorks(t *testing.T) {
	t.Parallel()
	shard := redistest.Start(t, redistest.WithArgs("--cluster-enabled", "yes"))
	admin := shard.Client(t)
	expect.NoError(t, admin.ClusterAddSlotsRange(t.Context(), 0, 16383).Err())
	expect.Await(t, "the Cluster", func() bool { return strings.Contains(admin.ClusterInfo(t.Context()).Val(), "state:ok") })
	wantExact(t, func() redis.UniversalClient { return shard.Client(t) })
}

// wantRefusal wants no call to run, not even in the fallback, and the remedy to be given.
func wantRefusal(t *testing.T, client redis.UniversalClient, remedy string, opts ...interceptor.Option) {
	t.Helper()
	backend, logged, causes := rig.NewBackend(t), &journal{}, make(chan error, 100)
	r := start(t, client, everyMechanism, backend.Handle, append(opts, logged.option(), ownNamespace(t),
		interceptor.WithDecisionHook(func(_ context.Context, d interceptor.Decision) { causes <- d.Err }))...)
	for i := range 15 {
		r.Call("Send", id("")).Is(rig.Unavailable)
		r.Call("Pay", id(i)).Is(rig.Unavailable)
	}
	expect.Equal(t, "runs", backend.Runs(), 0)
	expect.Await(t, "the log", func() bool { return len(logged.lines()) > 0 })
	expect.Equal(t, "the log", logged.lines(), []string{refusedOutright})
	if cause := <-causes; cause == nil || !strings.Contains(cause.Error(), remedy) {
		t.Errorf("the cause is %v, want it to say %q", cause, remedy)
	}
}

func TestWhatScattersKeysIsRefused(t *testing.T) {
	t.Parallel()
	a, b := redistest.Start(t), redistest.Start(t)
	ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": a.Addr, "b": b.Addr}})
	defer ring.Close()
	for _, client := range []redis.UniversalClient{ring, wrappers["embedded"](t, ring)} {
		if _, err := interceptor.New(interceptor.WithRedis(client)); err == nil || !strings.Contains(err.Error(), "redis.Ring") {
			t.Errorf("New with a %T: %v", client, err)
		}
	}
	wantRefusal(t, wrappers["hidden"](t, ring), "reach different servers")
	wantRefusal(t, redistest.StartSharder(t, a, b).Client(t), "reach different servers")
	wantRefusal(t, redistest.Endpoint{Addrs: redistest.Shared(t, "cluster").Addrs[:1]}.Client(t), "needs a redis.ClusterClient")

	single := redistest.StartSharder(t, a) // a proxy as such is fine
	r := start(t, single.Client(t), everyMechanism, done)
	expect.Equal(t, "calls", rig.Flood(15, func(int) rig.Result { return r.Call("Send", id("")) }), rig.Tally{rig.OK: 5, rig.Limited: 10})
}

func TestAMultiDBClientIsWarnedOf(t *testing.T) {
	t.Parallel()
	client, err := redis.NewMultiDBClient(t.Context(), &redis.MultiDBOptions{
		Clients: []redis.MultiDBClientConfig{{Options: &redis.Options{Addr: redistest.Shared(t, "redis").Addrs[0]}}},
	})
	expect.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	logged := &journal{}
	r := start(t, embedding{client}, everyMechanism, done, logged.option(), ownNamespace(t))
	expect.Equal(t, "calls", rig.Flood(15, func(int) rig.Result { return r.Call("Send", id("")) }), rig.Tally{rig.OK: 5, rig.Limited: 10})
	if !slices.ContainsFunc(logged.lines(), func(line string) bool { return strings.Contains(line, "MultiDBClient") }) {
		t.Errorf("the log: %q", logged.lines())
	}
}

func TestEveryMasterIsAskedAboutEvictionThroughAnAutoPipeliner(t *testing.T) {
	t.Parallel()
	cluster := redistest.StartCluster(t)
	for shard := range 3 {
		master := cluster.Master(shard).Client(t)
		expect.NoError(t, master.ConfigSet(t.Context(), "maxmemory", "1gb").Err())
		expect.NoError(t, master.ConfigSet(t.Context(), "maxmemory-policy", "volatile-lru").Err())
		wantNoStart(t, wrappers["auto-pipelined"](t, cluster.Client(t)), everyMechanism, nil, "evicts keys")
		expect.NoError(t, master.ConfigSet(t.Context(), "maxmemory-policy", "noeviction").Err())
	}
}
