package e2e_test

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
	"github.com/protoguard/protoguard/lock"
	"github.com/protoguard/protoguard/ratelimit"
)

var partitioned = rig.Methods{
	"Send": hourly("a", 2, `key: "request.phone"`) + hourly("b", 3, `key: "request.phone" algorithm: ALGORITHM_TOKEN_BUCKET`) +
		hourly("c", 4, `key: "request.phone" algorithm: ALGORITHM_SLIDING_WINDOW`),
	"Create": `idempotency: {key: "request.id" scope: "'all'"}`,
	"Edit":   `lock: {name: "row" key: "request.id" wait: "0s"}`,
	"Pay":    `idempotency: {key: "request.id" scope: "'all'"} lock: {name: "row" for_each: "request.list" wait: "0s"}`,
	"Queue":  `lock: {name: "row" key: "request.id" wait: "1m"}`,
}

// A namespace is one test's part of a shared Redis.
type namespace struct {
	t       *testing.T
	redis   redistest.Endpoint
	name    string
	client  redis.UniversalClient
	backend *rig.Backend
}

func newNamespace(t *testing.T, redis redistest.Endpoint) *namespace {
	return &namespace{t: t, redis: redis, name: redistest.Namespace(t), client: redis.Client(t), backend: rig.NewBackend(t)}
}

func (n *namespace) options(opts ...interceptor.Option) []interceptor.Option {
	return append(opts, interceptor.WithRedis(n.redis.Client(n.t)), interceptor.WithNamespace(n.name))
}

func (n *namespace) start(opts ...interceptor.Option) rig.Replica {
	return rig.Start(n.t, partitioned, n.backend.Handle, n.options(opts...)...)
}

// expectMismatch checks that a replica with that many partitions does not start.
func (n *namespace) expectMismatch(partitions, recorded int) {
	n.t.Helper()
	_, err := rig.Serve(partitioned.Compile(n.t), n.backend.Handle, nil, n.options(interceptor.WithPartitions(partitions))...)
	if want := fmt.Sprintf("it has %d, and this process is set to %d", recorded, partitions); err == nil || !strings.Contains(err.Error(), want) {
		n.t.Fatalf("got %v, want an error with %q", err, want)
	}
}

func (n *namespace) record() string {
	return n.name + redistest.PartitionsRecord + "{" + n.name + ":o1:overrides}"
}

// keys returns the counters, records and locks on every master.
func (n *namespace) keys() (keys []string) {
	var mu sync.Mutex
	list := func(ctx context.Context, node redis.Cmdable) error {
		found, err := node.Keys(ctx, n.name+":[ril]1:*").Result()
		mu.Lock()
		defer mu.Unlock()
		keys = append(keys, found...)
		return err
	}
	if cluster, ok := n.client.(*redis.ClusterClient); ok {
		expect.NoError(n.t, cluster.ForEachMaster(n.t.Context(), func(ctx context.Context, node *redis.Client) error { return list(ctx, node) }))
	} else {
		expect.NoError(n.t, list(n.t.Context(), n.client))
	}
	return keys
}

func TestPartitionsGiveEveryKeyOneOfTheirTags(t *testing.T) {
	t.Parallel()
	rig.EachTopology(t, func(t *testing.T, redis redistest.Endpoint) {
		n := newNamespace(t, redis)
		a, b := n.start(interceptor.WithPartitions(3)), n.start(interceptor.WithPartitions(3))
		const values = 40
		var holds []func() rig.Result
		for i := range values {
			req := &rig.Request{Id: fmt.Sprint(i), Phone: fmt.Sprint(i)}
			a.Call("Send", req).Is(rig.OK)
			b.Call("Send", req).Is(rig.OK)
			a.Call("Send", req).Is(rig.Limited).By("a")
			a.Call("Create", req).Is(rig.OK)
			b.Call("Create", req).Is(rig.Replayed)
			holds = append(holds, a.Go("Edit", req, "hold", "yes"))
			n.backend.AwaitRuns(t, 4*(i+1))
			b.Call("Edit", req).Is(rig.Busy)
		}

		tags := map[string]bool{}
		for _, key := range n.keys() {
			tags[strings.Split(key, ":")[1]+regexp.MustCompile(`\{.*\}$`).FindString(key)] = true
		}
		expect.Equal(t, "kinds times tags", len(tags), 9)
		for range holds {
			n.backend.Release(t)
		}
	})
}

func TestRulesOnOneValueShareAScriptOnCluster(t *testing.T) {
	t.Parallel()
	p := startPair(t, redistest.Shared(t, "cluster"), partitioned, rig.NewBackend(t).Handle, interceptor.WithPartitions(12))
	var before int
	for i := range 20 {
		before = p.scripts()
		p.at(i).Call("Send", &rig.Request{Phone: fmt.Sprint(i)}).Is(rig.OK)
		expect.Equal(t, "round trips", p.scripts()-before, 1)
	}
	// Decided slot by slot, these could refuse each other needlessly.
	expect.Equal(t, "parallel calls", rig.Flood(40, func(i int) rig.Result { return p.at(i).Call("Send", &rig.Request{Phone: "new"}) }),
		rig.Tally{rig.OK: 2, rig.Limited: 38})
}

// The script that claims a key also takes locks, and must find their partitions.
func TestLocksThatTravelWithAClaimKeepTheirPartitions(t *testing.T) {
	t.Parallel()
	rig.EachTopology(t, func(t *testing.T, redis redistest.Endpoint) {
		n := newNamespace(t, redis)
		a, b := n.start(interceptor.WithPartitions(2)), n.start(interceptor.WithPartitions(2))
		for i, rows := range [][]string{{"x"}, tenElements} {
			paid := a.Go("Pay", &rig.Request{Id: rows[0], List: rows}, "hold", "yes")
			n.backend.AwaitRuns(t, 1+2*i)
			for _, row := range rows {
				b.Call("Edit", &rig.Request{Id: row}).Is(rig.Busy)
			}
			n.backend.Release(t)
			paid().Is(rig.OK)
			for _, row := range rows {
				b.Call("Edit", &rig.Request{Id: row}).Is(rig.OK)
			}
		}
	})
}

func TestAReplicaThatDisagreesOnPartitionsNeverCountsApart(t *testing.T) {
	t.Parallel()
	rig.EachTopology(t, func(t *testing.T, redis redistest.Endpoint) {
		n, req := newNamespace(t, redis), &rig.Request{Id: "1"}
		first := n.start(interceptor.WithPartitions(6))
		n.expectMismatch(12, 6)
		without := n.start()
		for _, method := range []string{"Send", "Create", "Edit"} {
			without.Call(method, req).Is(rig.Unavailable)
		}
		expect.Equal(t, "runs", n.backend.Runs(), 0)

		locks, err := lock.NewRedisStore(n.client, lock.RedisOptions{Namespace: n.name, Timeout: expect.Timeout})
		expect.NoError(t, err)
		defer locks.Close()
		if _, err := locks.Inspect(t.Context(), lock.ID{Name: "row", Hash: "x"}); err == nil || !strings.Contains(err.Error(), "it has 6") {
			t.Errorf("a store without partitions: got %v", err)
		}

		first.Call("Send", req).Is(rig.OK)
		n.start(interceptor.WithRecordedPartitions()).Call("Send", req).Is(rig.OK)
		first.Call("Send", req).Is(rig.Limited)

		expect.NoError(t, n.client.Del(t.Context(), n.record()).Err())
		expect.Await(t, "a server to restore the record", func() bool { return n.client.Exists(t.Context(), n.record()).Val() == 1 })
		n.expectMismatch(12, 6)
	})
}

func TestPartitionsAreRefusedInANamespaceThatWasUsedWithout(t *testing.T) {
	t.Parallel()
	rig.EachTopology(t, func(t *testing.T, redis redistest.Endpoint) {
		served := newNamespace(t, redis)
		served.start().Call("Edit", &rig.Request{}).Is(rig.OK)
		for _, key := range served.keys() { // only the server's mark is left
			expect.NoError(t, served.client.Del(t.Context(), key).Err())
		}
		served.expectMismatch(6, 0)

		// A store by itself leaves only its data.
		if redis.Cluster {
			return
		}
		used := newNamespace(t, redistest.Start(t).Endpoint)
		store, err := ratelimit.NewRedisStore(used.client, ratelimit.RedisOptions{Namespace: used.name, Timeout: expect.Timeout})
		expect.NoError(t, err)
		defer store.Close()
		_, err = ratelimit.New(store, ratelimit.Options{}).Allow(t.Context(), &ratelimit.Rule{Name: "r", Limits: []ratelimit.Limit{{Count: 1, Per: time.Hour}}}, "")
		expect.NoError(t, err)
		used.expectMismatch(6, 0)
	})
}

func TestABadNumberOfPartitionsIsAMistake(t *testing.T) {
	t.Parallel()
	for _, n := range []int{-1, 16385} {
		if _, err := interceptor.New(interceptor.WithPartitions(n)); err == nil || !strings.Contains(err.Error(), "between 0 and 16384") {
			t.Errorf("%d: got %v", n, err)
		}
	}
}

func expectError(t *testing.T, err, want error, text string) {
	t.Helper()
	if !errors.Is(err, want) || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want %v with %q", err, want, text)
	}
}

// No server is left to restore the record, as when its master comes back empty during a deployment.
func TestALostRecordOfPartitionsIsRecoveredFromTheKeys(t *testing.T) {
	t.Parallel()
	n, req := newNamespace(t, redistest.Start(t).Endpoint), &rig.Request{Id: "1"}
	first := n.start(interceptor.WithPartitions(6))
	first.Call("Create", req).Is(rig.OK)
	expect.NoError(t, first.Guard.Close())
	mark := strings.Replace(n.record(), redistest.PartitionsRecord, ":o1:seen:", 1)

	expect.NoError(t, n.client.Del(t.Context(), n.record(), mark).Err())
	n.expectMismatch(12, 6)
	expect.NoError(t, n.client.Del(t.Context(), n.record()).Err())
	expect.NoError(t, n.client.Set(t.Context(), mark, "1", time.Hour).Err())
	n.start(interceptor.WithPartitions(6)).Call("Create", req).Is(rig.Replayed)
}
