package shed

import (
	"fmt"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

// The back end never queues, so nothing that one tenant sends is a reason for a limit. The
// figure is the others' shed calls, plus the seconds with a limit.
func TestOneTenantCannotGetOthersShed(t *testing.T) {
	var roomy []backend
	for _, work := range []work{steady(80 * ms), mixed(2*ms, 400*ms, 0.5), exponential(80 * ms)} {
		roomy = append(roomy, backend{work: work, workers: 1 << 20}, backend{work: work, workers: 1 << 20, manner: stubborn})
	}
	for name, tenant := range map[string]crowd{
		"jobs beyond its deadline": {job: steady(3 * time.Second)},
		"short deadlines":          {deadline: 300 * ms},
		"both":                     {job: steady(time.Second), deadline: 250 * ms},
		"long jobs":                {job: steady(3 * time.Second), deadline: 10 * time.Second},
		"all kinds of job":         {job: exponential(3 * time.Second)},
		"all kinds of long job":    {job: exponential(3 * time.Second), deadline: time.Minute},
	} {
		for _, rates := range [][2]float64{{50, 30}, {5, 100}, {50, 300}}[:expect.Rounds(2, 3)] {
			t.Run(fmt.Sprint(name, rates), func(t *testing.T) {
				simulate(t, roomy, 0, 0, func(w *world) float64 {
					others := w.add(crowd{rate: rates[0], key: "others"})
					w.runFor(8 * time.Second)
					tenant.rate, tenant.key = rates[1], "tenant"
					w.add(tenant)
					limited := 0
					for range 15 {
						if w.runFor(time.Second); w.limit != Unlimited {
							limited++
						}
					}
					return float64(others.shed + limited)
				})
			})
		}
	}
}

func TestLongJobsDoNotSpoilAnotherKeysDeadline(t *testing.T) {
	w := newWorld(0, backend{work: steady(80 * ms), workers: 1 << 20}, Config{Min: 100, Max: 100})
	w.add(crowd{rate: 60, key: "loud", job: logNormal(3*time.Second, 0.5), deadline: time.Minute})
	w.runFor(5 * time.Second)
	quiet := w.add(crowd{rate: 5, key: "quiet"})
	if w.runFor(20 * time.Second); quiet.served() < 0.99 {
		t.Errorf("%.2f of the quiet key's calls were served", quiet.served())
	}
}

func TestSpikeOnAWarmServer(t *testing.T) {
	all := []backend{
		{work: steady(80 * ms), workers: 4, manner: stubborn},
		{work: steady(50 * ms), workers: 12, manner: stubborn},
		{work: logNormal(60*ms, 0.6), workers: 12, manner: stubborn},
		{work: steady(80 * ms), workers: 12, manner: remote},
		{work: steady(80 * ms), workers: 12, manner: stubborn, crowding: 1},
		{work: logNormal(200*ms, 0.3), workers: 48},
	}
	spike := func(w *world, d time.Duration) *crowd {
		c := w.add(crowd{rate: 0.4 * w.throughput()})
		w.runFor(4 * time.Second)
		c.gone = true
		c = w.add(crowd{rate: 8 * w.throughput()})
		w.runFor(d)
		return c
	}
	t.Run("seconds of work let in", func(t *testing.T) {
		simulate(t, all[:5], 0, 5, func(w *world) float64 {
			c := spike(w, time.Second)
			return float64(w.running+c.late+len(c.times)) / w.throughput()
		})
	})
	t.Run("served afterwards", func(t *testing.T) {
		simulate(t, all, 0.9, 1, func(w *world) float64 {
			spike(w, 3*time.Second).gone = true
			paying := w.add(crowd{rate: 0.2 * w.throughput(), priority: 1})
			w.runFor(15 * time.Second)
			return paying.served()
		})
	})
	t.Run("completed if it lasts", func(t *testing.T) {
		simulate(t, all, 0.85, 1.1, func(w *world) float64 { return w.goodput(10*time.Second, spike(w, 5*time.Second)) })
	})
}

// In these, some calls go on succeeding quickly, or those that succeed cannot get much slower.
func TestOverloadBehindQuickCalls(t *testing.T) {
	all := []backend{
		{work: mixed(2*ms, 100*ms, 0.5), workers: 12, bypass: 3 * ms},
		{work: exponential(50 * ms), workers: 12, crowding: 1},
		{work: exponential(200 * ms), workers: 12, crowding: 1},
		{work: steady(400 * ms), workers: 24},
		{work: logNormal(400*ms, 0.3), workers: 24, crowding: 1},
	}
	for _, warm := range []time.Duration{0, 10 * time.Second} {
		for _, load := range []float64{2, 6} {
			t.Run(fmt.Sprint(warm, " ", load), func(t *testing.T) {
				simulate(t, all, 0.7, 1.2, func(w *world) float64 {
					c := w.add(crowd{rate: 0.5 * w.throughput()})
					w.runFor(warm)
					c.rate = load * w.throughput()
					w.runFor(10 * time.Second)
					completed := w.goodput(10*time.Second, c)
					if w.bypass > 0 { // only the calls of 100 ms need a worker
						completed = float64(len(c.times)-c.bypassed) * 0.1 / 10 / float64(w.workers)
					}
					return completed
				})
			})
		}
	}
}

// The recovery comes while the slow back end is being measured. The figure is the seconds of
// capacity that then go unused while calls queue.
func TestFewWorkersRecover(t *testing.T) {
	simulate(t, []backend{{work: steady(80 * ms), workers: 4, manner: stubborn}}, 0, 2.5, func(w *world) float64 {
		most := 0
		for delay := time.Duration(0); delay < 2*time.Second; delay += 100 * ms {
			w := newWorld(w.rand.Uint64(), w.backend, Config{})
			w.add(crowd{rate: 0.7 * w.throughput()})
			w.runFor(6 * time.Second)
			w.slowness = 4
			for w.now < time.Minute && (w.limit > 2 || w.running > 2) {
				w.runFor(10 * ms)
			}
			w.runFor(delay)
			w.slowness = 1
			idle := 0
			for range 100 {
				if w.runFor(100 * ms); w.queue.len > 0 {
					idle += w.workers - w.busy
				}
			}
			most = max(most, idle)
		}
		return float64(most) / 10 / float64(w.workers)
	})
}

// The tenant comes while a limit is left over from an overload. It takes its fair share of the
// slots until the limit has risen, which costs the others some calls.
func TestLateTenantDoesNotKeepALimitLow(t *testing.T) {
	for _, deadline := range []time.Duration{150 * ms, time.Second} {
		simulate(t, even[:2], 0.8, 1, func(w *world) float64 {
			others := w.add(crowd{rate: 2 * w.throughput(), key: "others"})
			w.runFor(8 * time.Second)
			others.rate, w.workers = others.rate/4, 1<<20
			w.add(crowd{rate: 300, key: "tenant", job: steady(3 * time.Second), deadline: deadline})
			w.goodput(20*time.Second, others)
			return others.served()
		})
	}
}
