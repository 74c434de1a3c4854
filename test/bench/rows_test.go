package bench

import (
	"context"
	"fmt"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/interceptor"
)

const (
	callers = 256
	key     = "request.service"
)

var (
	manyKeys = requests(10_000)
	oneKey   = requests(1)

	oneLimit    = rateLimit("per-ip", key, "", "1h")
	prefetched  = rateLimit("per-ip", key, "prefetch: 1000", "1h")
	threeLimits = rateLimit("per-ip", key, "", "1m", "1h", "1d")
	threeRules  = rateLimit("a", key, "", "1m") + rateLimit("b", key, "", "1h") + rateLimit("c", key, "", "1d")

	onePeriod    = []time.Duration{time.Hour}
	threePeriods = []time.Duration{time.Minute, time.Hour, 24 * time.Hour}
)

// A limitRow races one policy against the peer limiters.
type limitRow struct {
	name, title string
	policy      string
	periods     []time.Duration
	callers     int
	reqs        []*message
	target      float64 // as a multiple of the fastest peer
}

var limitRows = []limitRow{
	{"limit", "1 limit, 256 callers, 10,000 keys", oneLimit, onePeriod, callers, manyKeys, 2},
	{"three", "3 limits in a rule, the same", threeLimits, threePeriods, callers, manyKeys, 0},
	{"rules", "3 limits as 3 rules, the same", threeRules, threePeriods, callers, manyKeys, 0},
	{"hot", "1 limit, one hot key", oneLimit, onePeriod, callers, oneKey, 0},
	{"lone", "A lone caller, 1 limit", oneLimit, onePeriod, 1, manyKeys, 0.5},
	{"lone3", "A lone caller, 3 limits", threeLimits, threePeriods, 1, manyKeys, 0},
}

var prefetchRows = []limitRow{
	{"hot-prefetch", "One hot key, `prefetch: 1000`", prefetched, onePeriod, callers, oneKey, 0},
	{"lone-prefetch", "A lone caller on one key, `prefetch: 1000`", prefetched, onePeriod, 1, oneKey, 0},
}

func (row *limitRow) run(b *testing.B, s setting, t *table) {
	b.Helper()
	us := ours(through(s.guard(b, row.policy), row.reqs, answer))
	r := s.race(b, row.callers, *turn, append([]contender{us}, s.limiters(b, row.reqs, row.periods...)...)...)
	t.speed(row.title, r, row.target, anyPeer...)
	if row.name == "limit" || row.name == "lone" {
		t.cost("Its Redis CPU for a decision", r, redisCPU, 0)
	}
}

func BenchmarkLoopback(b *testing.B) {
	t := newTable("loopback")
	runLimits(b, single, t, limitRows, nil)
	runLimits(b, single, t, prefetchRows, nil)
	b.Run("grpc", func(b *testing.B) { realGRPC(b, single(b), t) })
	b.Run("connect", func(b *testing.B) { realConnect(b, single(b), t) })
	b.Run("flood", func(b *testing.B) { flood(b, single(b), t) })
	b.Run("outcome", func(b *testing.B) { outcomeLimit(b, single(b), t) })
	runOthers(b, single, t, 0.65)
	b.Run("memory", func(b *testing.B) { redisMemory(b, single(b), t) })
	b.Run("local", func(b *testing.B) { inProcess(b, t) })
}

func BenchmarkDelayed(b *testing.B) {
	t := newTable("delayed")
	runLimits(b, delayed, t, limitRows, map[string]float64{"limit": 0, "rules": 0, "lone": 0})
	runOthers(b, delayed, t, 0)
}

func BenchmarkCluster(b *testing.B) {
	t := newTable("cluster")
	runLimits(b, cluster, t, limitRows, map[string]float64{"limit": 0, "rules": 0, "hot": 0, "lone": 0})
	runOthers(b, cluster, t, 0)
}

func BenchmarkPartitions(b *testing.B) {
	t := newTable("partitions")
	runLimits(b, partitioned, t, limitRows, map[string]float64{"limit": 1.5, "rules": 0})
	b.Run("idempotent", func(b *testing.B) { idempotent(b, partitioned(b), t) })
}

// BenchmarkCommands races what Redis can do without a script. It needs Redis 8.8.
func BenchmarkCommands(b *testing.B) {
	s, t := single(b), newTable("commands")
	if err := s.nodes[0].Do(b.Context(), "increx", "probe").Err(); err != nil {
		b.Skip("point PROTOGUARD_REDIS_SERVER at a server with INCREX: ", err)
	}
	for _, row := range []limitRow{limitRows[0], limitRows[4]} {
		peers := append(s.commands(b, row.reqs), s.limiters(b, row.reqs, onePeriod...)[0])
		r := s.race(b, row.callers, *turn, append([]contender{ours(through(s.guard(b, oneLimit), row.reqs, answer))}, peers...)...)
		t.speed(row.title+", on "+serverVersion(), r, 0, stock)
		for _, peer := range peers[:len(peers)-1] {
			t.speed("", r, 0, peer.class)
		}
	}
}

// runLimits runs all the rows, or else those that targets names, with these in place of their own.
func runLimits(b *testing.B, start func(*testing.B) setting, t *table, rows []limitRow, targets map[string]float64) {
	b.Helper()
	for _, row := range rows {
		if target, named := targets[row.name]; named {
			row.target = target
		} else if targets != nil {
			continue
		}
		b.Run(row.name, func(b *testing.B) { row.run(b, start(b), t) })
	}
}

func runOthers(b *testing.B, start func(*testing.B) setting, t *table, lockTarget float64) {
	b.Helper()
	b.Run("idempotent", func(b *testing.B) { idempotent(b, start(b), t) })
	b.Run("lock", func(b *testing.B) { contendedLock(b, start(b), t, lockTarget) })
}

func BenchmarkVariations(b *testing.B) {
	t := newTable("variations")
	for _, row := range []limitRow{
		{name: "token", title: "Token bucket, full at each call", policy: rateLimit("r", key, "algorithm: ALGORITHM_TOKEN_BUCKET", "1h")},
		{name: "ban", title: "Fixed window with a ban", policy: rateLimit("r", key, `ban: "1h"`, "1h")},
		{name: "leaky", title: "Leaky bucket", policy: rateLimit("r", key, `algorithm: ALGORITHM_LEAKY_BUCKET wait: "1s"`, "1s")},
		{name: "cel", title: "Key and condition computed in CEL", policy: rateLimit("r", key+".lowerAscii()", `when: "size(request.service) > 3"`, "1h")},
		{name: "tenfold", title: "2,560 callers, 100,000 keys", policy: oneLimit, callers: 10 * callers, reqs: requests(100_000)},
	} {
		if row.periods = onePeriod; row.callers == 0 {
			row.callers, row.reqs = callers, manyKeys
		}
		b.Run(row.name, func(b *testing.B) { row.run(b, single(b), t) })
	}
}

func realGRPC(b *testing.B, s setting, t *table) {
	b.Helper()
	check := ululeCheck(b, s.connect(b), time.Hour)
	withPeer := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		if m, ok := req.(*message); ok {
			if err := check(ctx, m.GetService()); err != nil {
				return nil, err
			}
		}
		return handler(ctx, req)
	}
	r := s.race(b, callers, *turn,
		ours(overGRPC(b, s.guard(b, oneLimit), manyKeys)),
		contender{"bare server", "bare", overGRPC(b, nil, manyKeys)},
		contender{"ulule", stock, overGRPC(b, withPeer, manyKeys)})
	t.speed("Over real gRPC, 256 callers, 1 limit", r, 0.75, "bare")
	t.speed("", r, 0, stock)
}

func flood(b *testing.B, s setting, t *table) {
	b.Helper()
	var made atomic.Int64
	client, sent := s.connect(b), new(decisionCount)
	client.AddHook(sent)
	call := through(guard(b, rateLimit("full", key, `limit: {count: 1, per: "1h"}`), interceptor.WithRedis(client)), oneKey, answer)
	s.race(b, callers, *turn, ours(func(ctx context.Context, caller, n int) error {
		made.Add(1)
		runtime.Gosched() // as between a server's calls; callers that never block would starve the senders
		if err := call(ctx, caller, n); status.Code(err) != codes.ResourceExhausted {
			return err
		}
		return nil
	}))
	if sent.Load() == 0 {
		b.Fatal("no decision was counted on its way to Redis")
	}
	spared := 1 - float64(sent.Load())/float64(made.Load())
	t.fact("A flood on a full key: refusals that never reach Redis", fmt.Sprintf("%.1f%%", 100*spared), "95%", spared >= 0.95)
}

func sleeping(d time.Duration) grpc.UnaryHandler {
	return func(context.Context, any) (any, error) {
		time.Sleep(d)
		return response, nil
	}
}

func outcomeLimit(b *testing.B, s setting, t *table) {
	b.Helper()
	const handler = 20 * time.Millisecond
	policy := rateLimit("wrong", key, `count_if: "status.code == UNAUTHENTICATED" limit: {count: 100, per: "15m"}`)
	peer := s.lockers(b, func() { time.Sleep(handler) })[0]
	r := s.race(b, 64, *turn, ours(through(s.guard(b, policy), oneKey, sleeping(handler))), peer)
	t.speed("Outcome limit of 100, one key, 64 callers, 20 ms handler, against a lock", r, 50, stock)
}

func idempotent(b *testing.B, s setting, t *table) {
	b.Helper()
	intercept := s.guard(b, `idempotency: {key: "request.service" scope: "'all'"}`)
	r := s.race(b, callers, *turn, ours(func(ctx context.Context, _, n int) error {
		_, err := intercept(ctx, newMessage(strconv.Itoa(n)), callInfo, answer)
		return err
	}), s.setNX(b))
	t.speed("Idempotent first call, 256 callers", r, 2, stock)

	trips := s.race(b, 1, *turn, ours(through(intercept, oneKey, answer))).median(0, scripts)
	t.fact("Round trips for a replay", fmt.Sprintf("%.1f", trips), "1", trips < 1.05)
}

func contendedLock(b *testing.B, s setting, t *table, target float64) {
	b.Helper()
	var replicas [2]work
	for i := range replicas {
		replicas[i] = through(s.guard(b, `lock: {name: "one"}`), oneKey, sleeping(time.Millisecond))
	}
	var mu sync.Mutex
	r := s.race(b, 32, 3**turn, append([]contender{
		ours(func(ctx context.Context, caller, n int) error { return replicas[caller%2](ctx, caller, n) }),
		{"sync.Mutex", "ceiling", func(context.Context, int, int) error {
			mu.Lock()
			defer mu.Unlock()
			time.Sleep(time.Millisecond)
			return nil
		}},
	}, s.lockers(b, func() { time.Sleep(time.Millisecond) })...)...)
	t.speed("One lock, 32 callers on two replicas, held 1 ms", r, 0, stock)
	t.speed("", r, target, "ceiling")
	t.cost("Its p99 wait", r, p99, 0.1)
}

func redisMemory(b *testing.B, s setting, t *table) {
	b.Helper()
	reqs := requests(1_000_000)
	bytesPerKey := func(w work) float64 {
		s.flush(b)
		before := s.info(b, "memory", "used_memory")
		var all sync.WaitGroup
		for caller := range callers {
			all.Go(func() {
				for n := caller; n < len(reqs) && !b.Failed(); n += callers {
					if err := w(b.Context(), caller, n); err != nil {
						b.Error(err)
					}
				}
			})
		}
		all.Wait()
		return (s.info(b, "memory", "used_memory") - before) / float64(len(reqs))
	}
	// Redis may stall as it grows, which is no matter here.
	us := bytesPerKey(through(guard(b, oneLimit, interceptor.WithRedis(s.connect(b)), interceptor.WithStoreTimeout(time.Minute)), reqs, answer))
	client, err := s.connect(b).AutoPipeline()
	must(b, err)
	check := ululeCheck(b, client, time.Hour)
	for _, peer := range []struct{ title, name, prefix string }{
		{"Redis memory for each of a million keys", "ulule, keyed by the address alone", ""},
		{"", "ulule, keyed as we are: by method, rule and address", method + ":per-ip:"},
	} {
		them := bytesPerKey(func(ctx context.Context, _, n int) error { return check(ctx, peer.prefix+reqs[n].GetService()) })
		t.add(line{
			work: peer.title, ours: fmt.Sprintf("%.0f B", us), peer: fmt.Sprintf("%s: %.0f B", peer.name, them),
			ratio: us / them, target: "at most 1.25", met: us/them <= 1.25,
		})
	}
}

func inProcess(b *testing.B, t *table) {
	b.Helper()
	cost := func(policy string) (nanos, allocs float64) {
		call, n := through(guard(b, policy), manyKeys, answer), 0
		once := func() {
			if n++; call(b.Context(), 0, n) != nil {
				b.Fail()
			}
		}
		return median(*rounds, func(int) float64 {
			start := time.Now()
			for range 500_000 {
				once()
			}
			return float64(time.Since(start)) / 500_000
		}), testing.AllocsPerRun(10_000, once)
	}
	nanos, allocs := cost("")
	t.fact("A method without rules", fmt.Sprintf("%s, %.0f allocations", span(nanos), allocs), "no allocation", allocs == 0)
	nanos, allocs = cost(oneLimit)
	t.fact("Memory store, 1 limit, 10,000 keys", fmt.Sprintf("%s, %.0f allocations", span(nanos), allocs), "1 µs, 4 allocations", nanos < 1000 && allocs <= 4)
}
