package shed

import (
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

var (
	seeds     = flag.Uint64("seeds", expect.Rounds[uint64](1, 2), "how many seeds each simulation runs with")
	firstSeed = flag.Uint64("first-seed", 0, "the first of them")
)

var (
	// The calls of these take about equally long. The first three queue for one of many workers.
	even = []backend{
		{work: steady(50 * ms), workers: 12},
		{work: steady(100 * ms), workers: 12},
		{work: logNormal(200*ms, 0.3), workers: 48},
		{work: steady(20 * ms), workers: 4},
		{work: steady(50 * ms), workers: 12, crowding: 1},
	}
	// The calls of these vary tenfold, so each measurement takes longer and is less exact.
	uneven = []backend{
		{work: logNormal(60*ms, 0.6), workers: 12},
		{work: exponential(50 * ms), workers: 12},
		{work: logNormal(60*ms, 0.5), workers: 16, crowding: 1},
	}
	backends = slices.Concat(even, uneven)
)

// simulate checks that a figure is within its bounds for every back end and seed.
func simulate(t *testing.T, all []backend, least, most float64, figure func(w *world) float64) {
	t.Helper()
	for _, b := range all {
		var figures []float64
		for seed := range *seeds {
			figures = append(figures, figure(newWorld(*firstSeed+seed, b, Config{})))
		}
		report := t.Logf
		if !(slices.Min(figures) >= least && slices.Max(figures) <= most) {
			report = func(format string, args ...any) { t.Errorf(format+", want %v to %v", append(args, least, most)...) }
		}
		report("%s %s, %d workers, crowding %v: %.3f to %.3f", b.manner, b.name, b.workers, b.crowding, slices.Min(figures), slices.Max(figures))
	}
}

func TestOverloadKeepsTheCapacity(t *testing.T) {
	for _, load := range []float64{1.3, 3, 8} {
		t.Run(fmt.Sprint(load), func(t *testing.T) {
			completed := func(w *world) float64 {
				c := w.add(crowd{rate: load * w.throughput()})
				w.runFor(5 * time.Second)
				return w.goodput(10*time.Second, c)
			}
			simulate(t, even, 0.9, 1.1, completed)
			simulate(t, uneven, 0.85, 1.1, completed)
		})
	}
}

// These take longer to settle. Their calls vary a hundredfold, or they thrash, or they first
// have to work off the calls that came before there was a limit.
func TestDifficultBackEnds(t *testing.T) {
	difficult := []backend{
		{work: mixed(2*ms, 200*ms, 0.2), workers: 12},
		{work: steady(50 * ms), workers: 12, crowding: 1.2},
		{work: steady(100 * ms), workers: 12, manner: stubborn},
		{work: steady(100 * ms), workers: 12, manner: remote},
		{work: exponential(50 * ms), workers: 12, manner: remote},
		{work: steady(50 * ms), workers: 12, crowding: 1, manner: stubborn},
	}
	simulate(t, difficult, 0.85, 1.1, func(w *world) float64 {
		c := w.add(crowd{rate: 3 * w.throughput()})
		w.runFor(15 * time.Second)
		return w.goodput(20*time.Second, c)
	})
}

func TestRoundTripsCostNoCapacity(t *testing.T) {
	for _, prepare := range []time.Duration{2 * ms, 15 * ms} {
		simulate(t, even[:2], 0.9, 1.1, func(w *world) float64 {
			w.prepare = prepare
			c := w.add(crowd{rate: 4 * w.throughput()})
			w.runFor(5 * time.Second)
			return w.goodput(10*time.Second, c)
		})
	}
}

func TestHigherPriority(t *testing.T) {
	// paying returns the p99 over the unloaded one.
	paying := func(w *world) float64 {
		high := w.add(crowd{rate: 0.4 * w.throughput(), priority: 1})
		w.add(crowd{rate: 3 * w.throughput()})
		w.runFor(8 * time.Second)
		if w.goodput(15*time.Second, high); high.served() < 0.99 {
			t.Errorf("%s: %.3f was served", w.name, high.served())
		}
		unloaded := make([]time.Duration, 10000)
		for i := range unloaded {
			unloaded[i] = w.draw(w.rand)
		}
		return float64(p99(high.times)) / float64(p99(unloaded))
	}
	simulate(t, slices.Concat(even[:3], uneven), 0, 2, paying)
	// With few slots a call waits longer for one, and where time is shared it feels all of the headroom.
	simulate(t, even[3:], 0, 2.75, paying)
}

func TestQuietTenant(t *testing.T) {
	simulate(t, backends, 0.99, 1, func(w *world) float64 {
		quiet := w.add(crowd{rate: 0.2 * w.throughput(), key: "quiet"})
		w.add(crowd{rate: 4 * w.throughput(), key: "loud"})
		w.runFor(8 * time.Second)
		w.goodput(15*time.Second, quiet)
		return quiet.served()
	})
}

func TestFollowsTheBackEnd(t *testing.T) {
	changes := map[string]func(w *world){
		"slower":        func(w *world) { w.slowness = 2.5 },
		"fewer workers": func(w *world) { w.workers = int(float64(w.workers)/2.5 + 0.5) },
	}
	for name, change := range changes {
		for _, load := range []float64{0.7, 3} {
			t.Run(fmt.Sprint(name, " at ", load), func(t *testing.T) {
				completed := func(w *world) float64 {
					c := w.add(crowd{rate: load * w.throughput(), deadline: 2 * time.Second})
					w.runFor(8 * time.Second)
					workers := w.workers
					change(w)
					w.runFor(5 * time.Second)
					slow := w.goodput(10*time.Second, c)
					w.slowness, w.workers = 1, workers
					w.runFor(5 * time.Second)
					return min(slow, w.goodput(10*time.Second, c)/min(load, 1))
				}
				simulate(t, even, 0.9, 1.1, completed)
				simulate(t, uneven, 0.75, 1.1, completed)
			})
		}
	}
}

func TestHealthyServerRefusesNothing(t *testing.T) {
	var roomy []backend
	for _, work := range []work{
		mixed(2*ms, 400*ms, 0.5), mixed(2*ms, 400*ms, 0.1), mixed(2*ms, 400*ms, 0.01), mixed(2*ms, 400*ms, 0.9),
		steady(2 * ms), steady(400 * ms), exponential(200 * ms), logNormal(100*ms, 0.5), logNormal(100*ms, 1.5),
	} {
		roomy = append(roomy, backend{work: work, workers: 1 << 20})
	}
	stories := map[string]func(w *world, c *crowd){
		"cold start": func(w *world, _ *crowd) { w.runFor(8 * time.Second) },
		"surge": func(w *world, c *crowd) {
			c.rate /= 20
			w.runFor(5 * time.Second)
			c.rate *= 20
			w.runFor(5 * time.Second)
		},
		"bursts": func(w *world, c *crowd) {
			for range 5 {
				for range 500 {
					w.call(c)
				}
				w.runFor(time.Second)
			}
		},
		"slower at once": func(w *world, _ *crowd) {
			w.runFor(3 * time.Second)
			w.slowness = 2.5
			w.runFor(7 * time.Second)
		},
		"slower by degrees": func(w *world, _ *crowd) {
			for ; w.slowness < 2.5; w.slowness += 0.03 {
				w.runFor(200 * ms)
			}
			w.runFor(3 * time.Second)
		},
	}
	for name, story := range stories {
		t.Run(name, func(t *testing.T) {
			simulate(t, roomy, 0, 0, func(w *world) (shed float64) {
				for _, rate := range []float64{30, 700} {
					w := newWorld(w.rand.Uint64(), w.backend, Config{})
					c := w.add(crowd{rate: rate, deadline: 5 * time.Second})
					story(w, c)
					shed += float64(c.shed)
				}
				return shed
			})
		})
	}
	t.Run("busy", func(t *testing.T) {
		simulate(t, backends, 0, 0, func(w *world) float64 {
			c := w.add(crowd{rate: 0.8 * w.throughput()})
			w.runFor(30 * time.Second)
			return float64(c.shed)
		})
	})
}

func TestLimitDoesNotDrift(t *testing.T) {
	all := []backend{{work: steady(100 * ms), workers: 12}, {work: exponential(100 * ms), workers: 12}, {work: logNormal(100*ms, 0.5), workers: 12, crowding: 1}}
	for _, b := range all[:expect.Rounds(1, len(all))] {
		w := newWorld(*firstSeed, b, Config{})
		c := w.add(crowd{rate: 1.2 * w.throughput(), deadline: 2 * time.Second})
		w.runFor(time.Minute)
		for period := range 12 {
			var limit, goodput float64
			for range 300 {
				goodput += w.goodput(time.Second, c) / 300
				limit += float64(w.limit) / 300
			}
			if limit < 13 || limit > 19 || goodput < 0.9 {
				t.Errorf("%s: from minute %d, the limit was %.1f and %.2f of the capacity completed", b.name, 5*period, limit, goodput)
			}
		}
	}
}
