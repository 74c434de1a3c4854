package bench

import (
	"context"
	"flag"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/testing/redistest"
)

var (
	rounds     = flag.Int("rounds", 5, "turns for each contender; the median counts")
	alone      = flag.Bool("alone", false, "leave out the peers, for a profile")
	only       = flag.String("peers", "", "run only the first contender and those with these names, separated by commas")
	partitions = flag.Int("partitions", 6, "for the rows with partitions")
	turn       = flag.Duration("turn", 600*time.Millisecond, "length of a turn")
)

// A work is one call by one caller. n differs from call to call, over all callers.
type work func(ctx context.Context, caller, n int) error

// A contender's class is what a target compares us with.
type contender struct {
	name, class string
	work        work
}

// A setting is one Redis deployment.
type setting struct {
	connect    func(testing.TB) redis.UniversalClient
	addrs      []string                // for a client of another make
	nodes      []redis.UniversalClient // direct, for statistics
	partitions int
	// With a pace, that many calls begin in each second, whenever the earlier ones end.
	pace int
	// prepare fills the emptied Redis before each turn of the contender with that name.
	prepare map[string]func()
}

func single(b *testing.B) setting {
	b.Helper()
	server := redistest.Start(b)
	return setting{connect: func(t testing.TB) redis.UniversalClient { return server.Client(t) }, addrs: []string{server.Addr}, nodes: []redis.UniversalClient{server.Client(b)}}
}

func delayed(b *testing.B) setting { return away(b, time.Millisecond) }

func away(b *testing.B, roundTrip time.Duration) setting {
	b.Helper()
	server := redistest.Start(b)
	proxy := redistest.NewProxy(b, server.Addr)
	proxy.Delay(0, roundTrip)
	return setting{connect: proxy.Client, addrs: []string{proxy.Addr}, nodes: []redis.UniversalClient{server.Client(b)}}
}

func cluster(b *testing.B) setting {
	b.Helper()
	c := redistest.StartCluster(b)
	s := setting{connect: func(t testing.TB) redis.UniversalClient { return c.Client(t) }}
	for shard := range 3 {
		s.nodes, s.addrs = append(s.nodes, c.Master(shard).Client(b)), append(s.addrs, c.Master(shard).Addr)
	}
	return s
}

func partitioned(b *testing.B) setting {
	b.Helper()
	s := cluster(b)
	s.partitions = *partitions
	return s
}

// info sums a number of INFO over the nodes. For a command's statistics it is the calls.
func (s setting) info(b *testing.B, section string, fields ...string) (sum float64) {
	b.Helper()
	for _, node := range s.nodes {
		text, err := node.Info(b.Context(), section).Result()
		must(b, err)
		for line := range strings.Lines(text) {
			if name, value, _ := strings.Cut(strings.TrimSpace(line), ":"); slices.Contains(fields, name) {
				value, _, _ = strings.Cut(strings.TrimPrefix(value, "calls="), ",")
				n, err := strconv.ParseFloat(value, 64)
				must(b, err)
				sum += n
			}
		}
	}
	return sum
}

func (s setting) flush(b *testing.B) {
	b.Helper()
	for _, node := range s.nodes {
		must(b, node.FlushAll(b.Context()).Err())
	}
}

// A sample is one turn of one contender.
type sample struct {
	perSecond float64
	p50, p99  time.Duration
	redisCPU  time.Duration // for each call
	ownCPU    time.Duration // of this process, for each call
	scripts   float64       // for each call
}

// serial keeps n distinct between turns too.
var serial atomic.Int64

// measure runs callers in closed loops. The first quarter of the time warms up.
func (s setting) measure(b *testing.B, callers int, length time.Duration, c contender) sample {
	b.Helper()
	if s.flush(b); s.prepare[c.name] != nil {
		s.prepare[c.name]()
	}
	if s.pace > 0 {
		return s.measurePaced(b, length, c)
	}
	ctx, cancel := context.WithCancel(b.Context()) // cancellable, as a server's are
	defer cancel()
	const warming, counting, stopping = 0, 1, 2
	var phase atomic.Int32
	var mu sync.Mutex
	var latencies []time.Duration
	var calls int
	var all sync.WaitGroup
	for caller := range callers {
		all.Go(func() {
			ctx, cancel := context.WithCancel(ctx) // of its own, or callers contend for one channel
			defer cancel()
			var own []time.Duration
			counted := 0
			for n := 0; phase.Load() != stopping; n++ {
				if n%1009 == 0 { // a prime, so that callers spread over the keys
					n = int(serial.Add(1009))
				}
				start := time.Now()
				if err := c.work(ctx, caller, n); err != nil {
					b.Errorf("%s: %v", c.name, err)
					return
				}
				// A call that outlasts the turn is slow, not absent.
				if now := phase.Load(); now != warming {
					if own = append(own, time.Since(start)); now == counting {
						counted++
					}
				}
			}
			mu.Lock()
			defer mu.Unlock()
			latencies, calls = append(latencies, own...), calls+counted
		})
	}
	cpu := func() float64 { return s.info(b, "cpu", "used_cpu_sys", "used_cpu_user") }
	scripts := func() float64 { return s.info(b, "commandstats", "cmdstat_evalsha", "cmdstat_eval") }
	time.Sleep(length / 3)
	scriptsBefore, cpuBefore, ownBefore, start := scripts(), cpu(), processCPU(b), time.Now()
	phase.Store(counting)
	time.Sleep(length)
	phase.Store(stopping)
	took, ownUsed, cpuUsed, scriptsRun := time.Since(start), processCPU(b)-ownBefore, cpu()-cpuBefore, scripts()-scriptsBefore
	if all.Wait(); b.Failed() || calls == 0 {
		b.Fatalf("%s made %d calls", c.name, calls)
	}
	slices.Sort(latencies)
	return sample{
		perSecond: float64(calls) / took.Seconds(),
		p50:       latencies[len(latencies)/2], p99: latencies[len(latencies)*99/100],
		redisCPU: time.Duration(cpuUsed * 1e9 / float64(calls)), ownCPU: ownUsed / time.Duration(calls),
		scripts: scriptsRun / float64(calls),
	}
}

func processCPU(b *testing.B) time.Duration {
	b.Helper()
	var usage syscall.Rusage
	must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// A race holds each contender's samples, round by round. Ours are first.
type race struct {
	contenders []contender
	samples    [][]sample
}

func (s setting) race(b *testing.B, callers int, length time.Duration, contenders ...contender) race {
	b.Helper()
	contenders = append(contenders[:1:1], slices.DeleteFunc(contenders[1:], func(c contender) bool {
		return *alone && c.class != "" || *only != "" && !slices.Contains(strings.Split(*only, ","), c.name)
	})...)
	r := race{contenders: contenders, samples: make([][]sample, len(contenders))}
	for round := range *rounds {
		for i := range contenders {
			i = (i + round) % len(contenders)
			r.samples[i] = append(r.samples[i], s.measure(b, callers, length, contenders[i]))
		}
	}
	for i, c := range contenders {
		b.Logf("%-16s %8.0f/s  p50 %-8s p99 %-8s CPU: Redis %-8s callers %s", c.name, r.median(i, perSecond),
			span(r.median(i, p50)), span(r.median(i, p99)), span(r.median(i, redisCPU)), span(r.median(i, ownCPU)))
	}
	return r
}

type figure func(sample) float64

func perSecond(s sample) float64 { return s.perSecond }
func p50(s sample) float64       { return float64(s.p50) }
func p99(s sample) float64       { return float64(s.p99) }
func redisCPU(s sample) float64  { return float64(s.redisCPU) }
func ownCPU(s sample) float64    { return float64(s.ownCPU) }
func scripts(s sample) float64   { return s.scripts }

func median(n int, value func(int) float64) float64 {
	values := make([]float64, n)
	for i := range values {
		values[i] = value(i)
	}
	slices.Sort(values)
	return values[n/2]
}

func (r race) median(contender int, f figure) float64 {
	return median(*rounds, func(round int) float64 { return f(r.samples[contender][round]) })
}

// best returns the peer with the highest figure, times sign, in one of the classes.
func (r race) best(f figure, sign float64, classes ...string) int {
	best := 0
	for i, c := range r.contenders {
		if i > 0 && slices.Contains(classes, c.class) && (best == 0 || sign*r.median(i, f) > sign*r.median(best, f)) {
			best = i
		}
	}
	return best
}

// fastest returns the fastest of all the peer limiters.
func (r race) fastest() int { return r.best(perSecond, 1, anyPeer...) }

func (r race) index(name string) int {
	return slices.IndexFunc(r.contenders, func(c contender) bool { return c.name == name })
}

// ratio is the median of ours over the peer's, each from the same round.
func (r race) ratio(peer int, f figure) float64 { return r.ratioOf(0, peer, f) }

func (r race) ratioOf(us, peer int, f figure) float64 {
	return median(*rounds, func(round int) float64 { return f(r.samples[us][round]) / f(r.samples[peer][round]) })
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
