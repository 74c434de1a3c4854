package faults_test

import (
	"net"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// Long enough for a healthy call on a busy machine, and so much shorter than
// go-redis's read timeout of 5s that a call which waited for that would show.
const storeTimeout = 2 * time.Second

const (
	wentDown = "protoguard: Redis is unavailable"
	cameBack = "protoguard: Redis is available again"
)

// An outage breaks a server that is reached through the proxy, and returns the cure.
type outage func(t *testing.T, proxy *redistest.Proxy, direct redis.UniversalClient) (cure func())

var outages = map[string]outage{
	"refusing": func(_ *testing.T, proxy *redistest.Proxy, _ redis.UniversalClient) func() {
		proxy.Refuse()
		return proxy.Restore
	},
	"silent": func(_ *testing.T, proxy *redistest.Proxy, _ redis.UniversalClient) func() {
		proxy.Silence()
		return proxy.Restore
	},
	"slow": func(_ *testing.T, proxy *redistest.Proxy, _ redis.UniversalClient) func() {
		proxy.Delay(0, storeTimeout*9/4)
		return proxy.Restore
	},
	"read-only": func(t *testing.T, _ *redistest.Proxy, direct redis.UniversalClient) func() {
		master := redistest.Start(t)
		master.Stop(t) // or the replica would take over its empty data
		host, port, err := net.SplitHostPort(master.Addr)
		expect.NoError(t, err)
		expect.NoError(t, direct.Do(t.Context(), "replicaof", host, port).Err())
		return func() { expect.NoError(t, direct.Do(t.Context(), "replicaof", "no", "one").Err()) }
	},
	"out of memory": func(t *testing.T, _ *redistest.Proxy, direct redis.UniversalClient) func() {
		expect.NoError(t, direct.ConfigSet(t.Context(), "maxmemory", "1").Err())
		return func() { expect.NoError(t, direct.ConfigSet(t.Context(), "maxmemory", "0").Err()) }
	},
}

func TestOutages(t *testing.T) {
	t.Parallel()
	methods := rig.Methods{
		"Local":  hourly("a", 4, `key: "request.id"`),
		"Allow":  hourly("a", 2, "on_store_error: ON_STORE_ERROR_ALLOW"),
		"Refuse": hourly("a", 2, refusing+`key: "request.id"`),
		"Memory": hourly("a", 2, refusing+`store: "memory"`),
		"Once":   once,
		"Locked": locked,
	}
	for name, begin := range outages {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := redistest.Start(t)
			proxy, client := rig.Through(t, server.Endpoint)
			backend, logged := rig.NewBackend(t), &journal{}
			r := start(t, client, methods, backend.Handle, interceptor.WithStoreTimeout(storeTimeout), logged.option())
			r.Call("Once", id("before")).Is(rig.OK).Says("run 1")
			r.Call("Local", id("during")).Is(rig.OK)

			cure, began := begin(t, proxy, server.Client(t)), time.Now()
			r.Call("Refuse", id("first")).Is(rig.Unavailable)
			if took := time.Since(began); took > 2*storeTimeout {
				t.Errorf("the first call took %v with a store timeout of %v", took, storeTimeout)
			}
			expect.Await(t, "the breaker", func() bool { return len(logged.lines()) > 0 })

			sent, began := proxy.Batches(), time.Now() // a copy of the first call may still be on its way
			for method, want := range map[string]rig.Tally{
				"Local":  {rig.OK: 3, rig.Limited: 2}, // from what Redis last said
				"Allow":  {rig.OK: 5},
				"Refuse": {rig.Unavailable: 5},
				"Memory": {rig.OK: 2, rig.Limited: 3},
				"Once":   {rig.Unavailable: 5},
				"Locked": {rig.Unavailable: 5},
			} {
				got, runs := rig.Tally{}, backend.Runs()
				for range 5 {
					result := r.Call(method, id("during"))
					if got[result.Outcome]++; result.Outcome == rig.Unavailable {
						expect.Equal(t, "the code", result.Code, codes.Unavailable)
					}
				}
				expect.Equal(t, method, got, want)
				expect.Equal(t, method+": runs", backend.Runs()-runs, want[rig.OK])
			}
			expect.Equal(t, "calls sent to Redis", proxy.Batches()-sent, 0)
			if took := time.Since(began); took > 3*storeTimeout {
				t.Errorf("30 calls took %v with the breaker open", took)
			}

			cure()
			expect.Await(t, "recovery without traffic", func() bool { return len(logged.lines()) > 1 })
			r.Call("Once", id("before")).Is(rig.Replayed).Says("run 1")
			r.Call("Once", id("during")).Is(rig.OK)
			r.Call("Locked", id("")).Is(rig.OK)
			r.Call("Refuse", id("during")).Is(rig.OK)
			r.Call("Local", id("during")).Is(rig.Limited)
			expect.Equal(t, "the log", logged.lines(), []string{wentDown, cameBack})
		})
	}
}

func TestReservationsSettleInTheStoreThatTookThem(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	proxy, client := rig.Through(t, server.Endpoint)
	backend, logged := rig.NewBackend(t), &journal{}
	r := start(t, client, rig.Methods{"Login": hourly("a", 5, failures+`wait: "0s"`), "Probe": hourly("a", 100, "")}, backend.Handle, logged.option())
	breakRedis := func() func() {
		changes := func() (n int) {
			for _, line := range logged.lines() {
				if line == wentDown || line == cameBack {
					n++
				}
			}
			return n
		}
		before, cure := changes(), outages["out of memory"](t, proxy, server.Client(t))
		r.Call("Probe", id("")).Is(rig.OK)
		expect.Await(t, "the breaker", func() bool { return changes() > before })
		return func() {
			cure()
			expect.Await(t, "recovery", func() bool { return changes() > before+1 })
		}
	}
	wrong, denied := &rig.Request{N: int64(codes.Unauthenticated)}, "Unauthenticated"
	r.Call("Login", wrong).Is(denied) // Redis counts 1

	inRedis := r.Go("Login", id(""), "hold", "yes")
	backend.AwaitRuns(t, 2)
	cure := breakRedis()
	r.Call("Login", wrong).Is(denied) // the process counts 1 on top of the 2 that it saw
	r.Call("Login", wrong).Is(denied)
	backend.Release(t)
	inRedis().Is(rig.OK)
	inProcess := r.Go("Login", id(""), "hold", "yes")
	backend.AwaitRuns(t, 6)
	r.Call("Login", wrong).Is(denied) // the refund that Redis is owed counts here already
	r.Call("Login", wrong).Is(rig.Limited)
	cure()
	backend.Release(t)
	inProcess().Is(rig.OK)

	// Four were wrong, and neither of the right ones counts.
	expect.Await(t, "Redis to have the debt and the refund", func() bool {
		usage, err := r.Guard.Admin().Usage(t.Context(), admin.Target{Rule: "a", Method: "Login"})
		return err == nil && usage[0].Limits[0].Used == 4
	})
	expect.Await(t, "the last call to pass", func() bool { return r.Call("Login", wrong).Outcome == denied })
	r.Call("Login", wrong).Is(rig.Limited)
}

func TestLocalFallbackAdmitsTheLimitOnEachReplica(t *testing.T) {
	t.Parallel()
	server, backend := redistest.Start(t), rig.NewBackend(t)
	server.Stop(t)
	var replicas [2]rig.Replica
	for i := range replicas {
		replicas[i] = start(t, server.Client(t), rig.Methods{"Send": hourly("a", 3, "")}, backend.Handle,
			interceptor.WithStoreTimeout(50*time.Millisecond))
	}
	got := rig.Flood(20, func(i int) rig.Result { return replicas[i%2].Call("Send", id("")) })
	expect.Equal(t, "calls", got, rig.Tally{rig.OK: 6, rig.Limited: 14})
}
