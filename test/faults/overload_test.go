package faults_test

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"google.golang.org/grpc/codes"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// The tests on the default store timeout are not parallel, so that each has only
// its own load to bear.
var defaults = interceptor.WithStoreTimeout(redislink.DefaultTimeout)

const (
	queueBound = 20 * redislink.DefaultTimeout
	shedding   = "protoguard: Redis is up, but calls wait too long for it and are shed"
)

// patiently makes a call once more if the machine is so slow that it is shed at the stated bound.
// A second shedding stands, so a link that is too slow still fails the test.
func patiently(call func() rig.Result) rig.Result {
	began := time.Now()
	if result := call(); result.Outcome != rig.Overloaded || time.Since(began) < queueBound {
		return result
	}
	return call()
}

// burst makes n calls at once.
func burst(t *testing.T, r rig.Replica, n int, call func(i int) (method string, req *rig.Request)) rig.Tally {
	return rig.Flood(n, func(i int) rig.Result {
		method, req := call(i)
		return patiently(func() rig.Result { return r.Direct(t.Context(), method, req) })
	})
}

// besidesShedding returns the log without what a slow machine may add to it.
func (j *journal) besidesShedding() (lines []string) {
	for _, line := range j.lines() {
		if line != shedding {
			lines = append(lines, line)
		}
	}
	return lines
}

func (j *journal) wantNoOutage(t *testing.T) {
	t.Helper()
	if lines := j.lines(); slices.Contains(lines, wentDown) {
		t.Errorf("an outage was declared: %q", lines)
	}
}

const byID = `key: "request.id" `

func TestABurstOnADistantRedisIsServed(t *testing.T) {
	server, logged := redistest.Start(t), &journal{}
	proxy, client := rig.Through(t, server.Endpoint)
	proxy.Delay(5*time.Millisecond, 5*time.Millisecond)
	r := start(t, client, rig.Methods{"Send": hourly("a", 5, byID) + hourly("b", 50, byID) + hourly("c", 500, byID)}, done, defaults, logged.option())

	// Somebody else keeps Redis a fifth busy. The loop has an end, since TIME stands still in a script from Redis 7.2 on.
	ctx, stop := context.WithCancel(t.Context())
	var neighbour sync.WaitGroup
	neighbour.Go(func() {
		const spin = `local function now() local t = redis.call('TIME') return t[1] * 1e6 + t[2] end
			local stop = now() + 2000 for _ = 1, 4000 do if now() >= stop then break end end return 1`
		for other := server.Client(t); ctx.Err() == nil; time.Sleep(8 * time.Millisecond) {
			other.Eval(ctx, spin, nil)
		}
	})
	got := burst(t, r, 4000, func(i int) (string, *rig.Request) { return "Send", id(i % 400) })
	expect.Equal(t, "calls", got, rig.Tally{rig.OK: 2000, rig.Limited: 2000})
	got = rig.Flood(4000, func(i int) rig.Result {
		return patiently(func() rig.Result { return r.Call("Send", id(400+i%400)) })
	})
	expect.Equal(t, "calls over gRPC", got, rig.Tally{rig.OK: 2000, rig.Limited: 2000})
	stop()
	neighbour.Wait()
	logged.wantNoOutage(t)
}

func TestABurstOfSlidingWindowsIsServed(t *testing.T) {
	logged := &journal{}
	r := start(t, redistest.Start(t).Client(t), rig.Methods{"Send": hourly("a", 5, byID+"algorithm: ALGORITHM_SLIDING_WINDOW")}, done, defaults, logged.option())
	got := burst(t, r, 20_000, func(i int) (string, *rig.Request) { return "Send", id(i % 1000) })
	expect.Equal(t, "calls", got, rig.Tally{rig.OK: 5000, rig.Limited: 15_000})
	logged.wantNoOutage(t)
}

func TestAProcessShortOfCPUDeclaresNoOutage(t *testing.T) {
	logged := &journal{}
	r := start(t, redistest.Start(t).Client(t), rig.Methods{"Send": hourly("a", 1, byID)}, done, defaults, logged.option())
	send := func(i int) (string, *rig.Request) { return "Send", id(i) }
	expect.Equal(t, "first calls", burst(t, r, 20, send), rig.Tally{rig.OK: 20})

	var stop atomic.Bool
	var hogs sync.WaitGroup
	for range 500 {
		hogs.Go(func() {
			for !stop.Load() {
				rig.Compute(time.Millisecond)
			}
		})
	}
	for range 4 {
		expect.Equal(t, "calls on spent keys", burst(t, r, 20, send), rig.Tally{rig.Limited: 20})
	}
	stop.Store(true)
	hogs.Wait()
	logged.wantNoOutage(t)
}

// The application has taken every connection of the pool, so no call gets its turn.
func TestOverloadRefusesAndNeverFallsBack(t *testing.T) {
	t.Parallel()
	client := redis.NewClient(&redis.Options{Addr: redistest.Start(t).Addr, PoolSize: 1, PipelinePoolSize: -1})
	t.Cleanup(func() { _ = client.Close() })
	logged, reader, backend := &journal{}, sdk.NewManualReader(), rig.NewBackend(t)
	r := start(t, client, rig.Methods{
		"Local": hourly("a", 100, ""), "Refuse": hourly("a", 100, refusing), "Once": once, "Locked": locked,
		"Allow": hourly("a", 1, "on_store_error: ON_STORE_ERROR_ALLOW"), "Shadow": hourly("a", 1, "shadow: true"),
	}, backend.Handle, interceptor.WithStoreTimeout(storeTimeout/2), logged.option(), interceptor.WithMeterProvider(sdk.NewMeterProvider(sdk.WithReader(reader))))
	r.Call("Local", id("")).Is(rig.OK)
	taken := client.Conn()
	expect.NoError(t, taken.Ping(t.Context()).Err())

	calls := map[string]func() rig.Result{}
	for _, method := range []string{"Local", "Refuse", "Once", "Locked", "Allow", "Shadow"} {
		calls[method] = r.Go(method, id(method))
	}
	expect.Await(t, "the queue's depth", func() bool { return measure(t, reader, "protoguard.store.queue.depth") > 0 })
	for method, result := range calls {
		if got := result(); method == "Allow" || method == "Shadow" {
			got.Is(rig.OK)
		} else if got.Is(rig.Overloaded); got.Code != codes.Unavailable || got.RetryAfter <= 0 {
			t.Errorf("%s: %v, retry after %v", method, got.Code, got.RetryAfter)
		}
	}
	expect.Equal(t, "runs", backend.Runs(), 3)
	expect.NoError(t, taken.Close())
	r.Call("Once", id("Once")).Is(rig.OK)
	r.Call("Locked", id("")).Is(rig.OK)
	expect.Equal(t, "the log", logged.lines(), []string{shedding})
	if shed, batches := measure(t, reader, "protoguard.store.shed"), measure(t, reader, "protoguard.store.queue.duration"); shed < 6 || batches == 0 {
		t.Errorf("%d operations were shed, and %d batches timed", shed, batches)
	}
}

// measure returns a sum's value, or a histogram's count.
func measure(t *testing.T, reader *sdk.ManualReader, name string) int64 {
	var all metricdata.ResourceMetrics
	expect.NoError(t, reader.Collect(t.Context(), &all))
	for _, m := range all.ScopeMetrics[0].Metrics {
		if sum, ok := m.Data.(metricdata.Sum[int64]); ok && m.Name == name {
			return sum.DataPoints[0].Value
		} else if h, ok := m.Data.(metricdata.Histogram[float64]); ok && m.Name == name {
			return int64(h.DataPoints[0].Count)
		}
	}
	return 0
}

// Redis looks at WAIT's timeout only every 100 ms, so that reply comes after the store timeout.
func TestALaggingReplicaTroublesOnlyThoseWhoWaitForIt(t *testing.T) {
	master, logged := redistest.Start(t), &journal{}
	replica := master.StartReplica(t)
	r := start(t, master.Client(t), rig.Methods{"Send": hourly("a", 5, byID), "Once": once}, done, defaults, logged.option(), interceptor.WithReplicaAcks(1))
	tries := 0
	expect.Await(t, "an acknowledged call", func() bool { tries++; return r.Call("Once", id(-tries)).Outcome == rig.OK })
	replica.Freeze(t)
	for round := range 8 {
		waiting := make(chan rig.Tally)
		go func() { waiting <- rig.Flood(10, func(i int) rig.Result { return r.Call("Once", id(round*10+i)) }) }()
		expect.Equal(t, "limits", rig.Flood(20, func(int) rig.Result { return r.Call("Send", id(round)) }), rig.Tally{rig.OK: 5, rig.Limited: 15})
		expect.Equal(t, "idempotent calls", <-waiting, rig.Tally{rig.Unavailable: 10})
	}
	logged.wantNoOutage(t)
}
