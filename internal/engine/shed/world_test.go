package shed

import (
	"container/heap"
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

const ms = time.Millisecond

// A world runs callers, slots and a back end in simulated time.
type world struct {
	slots
	backend
	rand   *rand.Rand
	now    time.Duration
	events timeline
	pace   Pace
	// prepare is the time that a call spends on other rules.
	prepare time.Duration
}

type event struct {
	at time.Duration
	do func()
}

type timeline []event

func (l *timeline) Len() int           { return len(*l) }
func (l *timeline) Less(i, j int) bool { return (*l)[i].at < (*l)[j].at }
func (l *timeline) Swap(i, j int)      { (*l)[i], (*l)[j] = (*l)[j], (*l)[i] }
func (l *timeline) Push(e any)         { *l = append(*l, e.(event)) }
func (l *timeline) Pop() any {
	e := (*l)[len(*l)-1]
	*l = (*l)[:len(*l)-1]
	return e
}

func newWorld(seed uint64, b backend, c Config) *world {
	c.MaxQueue = defaultMaxQueue
	b.slowness = 1
	return &world{slots: newSlots(c), backend: b, rand: rand.New(rand.NewPCG(seed, 1))}
}

func (w *world) after(d time.Duration, do func()) { heap.Push(&w.events, event{w.now + d, do}) }

func (w *world) runFor(d time.Duration) {
	end := w.now + d
	for len(w.events) > 0 && w.events[0].at <= end {
		e := heap.Pop(&w.events).(event)
		w.now = e.at
		e.do()
	}
	w.now = end
}

// A work gives the time that a call needs of a back end without a crowd.
type work struct {
	name string
	mean time.Duration
	draw func(*rand.Rand) time.Duration
}

func scale(d time.Duration, by float64) time.Duration { return time.Duration(float64(d) * by) }

func steady(d time.Duration) work {
	return work{"steady " + d.String(), d, func(r *rand.Rand) time.Duration { return scale(d, 0.95+r.Float64()/10) }}
}

func exponential(d time.Duration) work {
	return work{"exponential " + d.String(), d, func(r *rand.Rand) time.Duration { return scale(d, r.ExpFloat64()) }}
}

func logNormal(d time.Duration, sigma float64) work {
	return work{"log-normal " + d.String(), d, func(r *rand.Rand) time.Duration { return scale(d, math.Exp(sigma*r.NormFloat64()-sigma*sigma/2)) }}
}

func mixed(fast, slow time.Duration, slowShare float64) work {
	mean := fast + scale(slow-fast, slowShare)
	return work{"mixed " + mean.String(), mean, func(r *rand.Rand) time.Duration {
		if r.Float64() < slowShare {
			return slow
		}
		return fast
	}}
}

// A manner is what becomes of a call at its deadline.
type manner string

const (
	// The handler returns, and the back end drops the call, unless a worker has begun it.
	heedful manner = ""
	// The handler takes no notice, and returns when the back end is done.
	stubborn manner = "stubborn"
	// The handler returns, but the back end does the work all the same, unseen.
	remote manner = "remote"
)

// A backend has workers.
type backend struct {
	work
	manner  manner
	workers int
	// crowding is zero if calls queue for a worker. Otherwise all run at once, and are slower
	// by this power of the calls for each worker.
	crowding float64
	slowness float64
	// Calls that need less than bypass need no worker.
	bypass time.Duration

	busy    int
	waiting []func()
	// With crowding, calls end when progress has reached their time in sharing.
	sharing           timeline
	progress, updated time.Duration
	version           int
}

// throughput is the capacity in calls per second.
func (b *backend) throughput() float64 { return float64(b.workers) / b.mean.Seconds() / b.slowness }

// serve returns a function that drops the call.
func (w *world) serve(job work, done func()) (drop func()) {
	need := scale(job.draw(w.rand), w.slowness)
	if need < w.bypass {
		w.after(need, done)
		return func() {}
	}
	if w.crowding > 0 {
		var end time.Duration
		w.reshare(func() {
			end = w.progress + need
			heap.Push(&w.sharing, event{end, done})
		})
		return func() {
			w.reshare(func() {
				heap.Remove(&w.sharing, slices.IndexFunc(w.sharing, func(e event) bool { return e.at == end }))
			})
		}
	}
	dropped := false
	w.waiting = append(w.waiting, func() {
		if dropped {
			return
		}
		w.busy++
		w.after(need, func() {
			w.busy--
			w.employ()
			done()
		})
	})
	w.employ()
	return func() { dropped = true }
}

func (w *world) employ() {
	for ; w.busy < w.workers && len(w.waiting) > 0; w.waiting = w.waiting[1:] {
		w.waiting[0]()
	}
}

func (w *world) reshare(change func()) {
	stretch := func() float64 { return math.Pow(max(float64(len(w.sharing))/float64(w.workers), 1), w.crowding) }
	w.progress, w.updated = w.progress+scale(w.now-w.updated, 1/stretch()), w.now
	change()
	w.version++
	if version := w.version; len(w.sharing) > 0 {
		w.after(scale(max(w.sharing[0].at-w.progress, 0), stretch()), func() {
			if version == w.version {
				var e event
				w.reshare(func() { e = heap.Pop(&w.sharing).(event) })
				e.do()
			}
		})
	}
}

// A crowd is callers who arrive at random, whatever became of earlier calls.
type crowd struct {
	rate     float64
	priority int64
	key      string
	deadline time.Duration // default: a second
	job      work          // default: the back end's
	gone     bool
	score
}

type score struct {
	shed, late, bypassed int
	times                []time.Duration // of the calls that were served in time
}

func (s *score) served() float64 { return float64(len(s.times)) / float64(len(s.times)+s.shed+s.late) }

func p99(times []time.Duration) time.Duration {
	if slices.Sort(times); len(times) == 0 {
		return never
	}
	return times[len(times)*99/100]
}

func (w *world) add(c crowd) *crowd {
	if c.deadline == 0 {
		c.deadline = time.Second
	}
	if c.job.draw == nil {
		c.job = w.work
	}
	var arrive func()
	arrive = func() {
		if c.gone {
			return
		}
		w.call(&c)
		w.after(seconds(w.rand.ExpFloat64()/c.rate), arrive)
	}
	w.after(0, arrive)
	return &c
}

// call does what a Shedder and the engine do.
func (w *world) call(c *crowd) {
	came := w.now
	t := &Ticket{Priority: c.priority, Key: c.key, Wait: time.Second, Pace: &w.pace, deadline: came + c.deadline}
	var proceed func()
	proceed = func() {
		switch state := t.state; state {
		case queued, ready:
			t.wake = func() { w.after(0, proceed) }
			w.after(t.patience()-w.now, func() {
				if t.state == state {
					w.expire(w.now, t)
				}
			})
		case preparing, away:
			w.after(w.prepare, func() {
				w.start(w.now, t)
				proceed()
			})
		case running:
			w.handle(c, t, came)
		default:
			c.shed++
		}
	}
	if w.observes {
		w.wouldShed(w.now, t)
	} else {
		w.enter(w.now, t)
	}
	proceed()
}

func (w *world) handle(c *crowd, t *Ticket, came time.Duration) {
	drop := w.serve(c.job, func() {
		switch {
		case t.state != running:
		case w.now > t.deadline:
			c.late++
			w.leave(w.now, t, Late)
		default:
			c.times = append(c.times, w.now-came)
			if w.now-t.began < w.bypass {
				c.bypassed++
			}
			w.leave(w.now, t, Done)
		}
	})
	w.after(t.deadline-w.now, func() {
		if t.state == running && w.manner != stubborn {
			if c.late++; w.manner == heedful {
				drop()
			}
			w.leave(w.now, t, Late)
		}
	})
}

// goodput runs for d, and returns the share of the capacity that completes in time.
func (w *world) goodput(d time.Duration, crowds ...*crowd) float64 {
	for _, c := range crowds {
		c.score = score{}
	}
	w.runFor(d)
	served := 0
	for _, c := range crowds {
		served += len(c.times)
	}
	return float64(served) / d.Seconds() / w.throughput()
}
