package faults_test

import (
	"context"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

var largeAndSmall = rig.Methods{"Render": once, "Send": hourly("a", 1, refusing+byID) + once}

// A renderer answers with as many bytes as the request's N.
type renderer struct{ runs atomic.Int64 }

func (r *renderer) handle(_ context.Context, req *rig.Request) (*rig.Response, error) {
	if req.GetN() > 0 {
		r.runs.Add(1)
	}
	return &rig.Response{Text: strings.Repeat("x", int(req.GetN()))}, nil
}

// render makes a call for each of n keys at once, and wants each to get its result.
// It returns how many were shed once, of which a slow machine may have a quarter.
func render(t *testing.T, r rig.Replica, n, size int) (shed int) {
	t.Helper()
	var calls atomic.Int64
	got := rig.Flood(n, func(i int) rig.Result {
		result := patiently(func() rig.Result {
			calls.Add(1)
			return r.Direct(t.Context(), "Render", &rig.Request{Id: strconv.Itoa(i), N: int64(size)})
		})
		return rig.Result{Outcome: result.Outcome + " " + strconv.Itoa(len(result.Text))}
	})
	expect.Equal(t, "large calls", got, rig.Tally{"OK " + strconv.Itoa(size): n})
	if shed = int(calls.Load()) - n; shed > n/4 {
		t.Errorf("%d of %d large calls were shed", shed, n)
	}
	return shed
}

// counted returns one of Redis's statistics.
func counted(t *testing.T, client redis.UniversalClient, name string) int {
	t.Helper()
	stats := redis.NewInfoCmd(t.Context(), "info", "stats")
	expect.NoError(t, client.Process(t.Context(), stats))
	n, err := strconv.Atoi(stats.Item("Stats", name))
	expect.NoError(t, err)
	return n
}

// besideSmallCalls makes small calls for as long as work lasts, and wants all to pass.
func besideSmallCalls(t *testing.T, r rig.Replica, work func()) {
	t.Helper()
	var over atomic.Bool
	var small sync.WaitGroup
	got, calls := rig.Tally{}, 0
	small.Go(func() {
		for ; !over.Load(); time.Sleep(5 * time.Millisecond) {
			calls++
			got[r.Direct(t.Context(), "Send", id(calls)).Outcome]++
		}
	})
	work()
	over.Store(true)
	small.Wait()
	expect.Equal(t, "small calls", got, rig.Tally{rig.OK: calls})
}

func TestLargeResultsAreReplayedTogether(t *testing.T) {
	const results, size = 64, 1 << 20
	client, backend, logged := redistest.Start(t).Client(t), &renderer{}, &journal{}
	r := start(t, client, largeAndSmall, backend.handle, defaults, logged.option())
	var shed int
	besideSmallCalls(t, r, func() { shed = render(t, r, results, size) + render(t, r, results, size) })
	expect.Equal(t, "runs", backend.runs.Load(), results)
	for _, name := range []string{"total_net_input_bytes", "total_net_output_bytes"} {
		// The small calls add up to less than two results.
		if copies := counted(t, client, name) / size; copies < results || copies > results+shed+2 {
			t.Errorf("%s: %d copies of %d results", name, copies, results)
		}
	}
	expect.Equal(t, "the log", logged.besidesShedding(), nil)
}

func TestLargeResultsCrossASlowLinkOnce(t *testing.T) {
	for name, tc := range map[string]struct{ results, size int }{"one of 3.9 MB": {1, 3_900_000}, "twelve of 1 MB": {12, 1_000_000}} {
		t.Run(name, func(t *testing.T) {
			backend, logged := &renderer{}, &journal{}
			proxy, client := rig.Through(t, redistest.Start(t).Endpoint)
			proxy.Throttle(100e6 / 8)
			r := start(t, client, largeAndSmall, backend.handle, defaults, logged.option())
			besideSmallCalls(t, r, func() {
				render(t, r, tc.results, tc.size)
				render(t, r, tc.results, tc.size)
			})
			expect.NoError(t, r.Guard.Close())
			expect.Equal(t, "runs", backend.runs.Load(), int64(tc.results))
			expect.Equal(t, "the log", logged.besidesShedding(), nil)
			there, back := proxy.Bytes()
			expect.Equal(t, "copies sent", there/tc.size, tc.results)
			expect.Equal(t, "copies received", back/tc.size, tc.results)
		})
	}
}

func TestReplaysTakeNoMemoryInRedis(t *testing.T) {
	const results, size = 500, 30_000
	cluster := redistest.StartCluster(t)
	r := start(t, cluster.Client(t), largeAndSmall, (&renderer{}).handle)
	for range 1 + expect.Rounds(2, 12) {
		render(t, r, results, size)
	}
	var kept int64
	for shard := range 3 {
		node := cluster.Master(shard).Client(t)
		for _, receipt := range node.Keys(t.Context(), "pg:t1:*").Val() {
			kept = max(kept, node.StrLen(t.Context(), receipt).Val())
		}
	}
	if kept == 0 || kept > 1000 {
		t.Errorf("the longest receipt has %d bytes", kept)
	}
}
