package bench

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// The back end under overload: 240 calls a second.
const (
	backEndWorkers  = 12
	backEndTime     = 50 * time.Millisecond
	backEndCapacity = backEndWorkers * float64(time.Second/backEndTime)
	callDeadline    = time.Second
)

// A crowd is callers who arrive at random, whatever became of earlier calls.
type crowd struct {
	load   float64 // in capacities
	tenant string
	pro    bool
}

type crowdKey struct{}

// A shedder runs a call of a crowd, or refuses it.
type shedder func(ctx context.Context, c *crowd, handler func(context.Context) error) error

func unguarded(ctx context.Context, _ *crowd, handler func(context.Context) error) error {
	return handler(ctx)
}

// A story is what happens to a back end.
type story struct {
	crowds  []crowd
	length  time.Duration
	workers int
	// work returns the time that a call needs of a worker, at a moment of the story.
	work func(at time.Duration) time.Duration
}

func overload(length time.Duration, crowds ...crowd) story {
	return story{crowds, length, backEndWorkers, func(time.Duration) time.Duration { return backEndTime }}
}

// An outcome is one call.
type outcome struct {
	crowd        int
	came         time.Duration
	took, worked time.Duration
	// among is how many calls were in the back end when it got there.
	among  int64
	served bool // in time
}

type outcomes []outcome

// play runs the story in real time, with the same arrivals for every shedder.
func (s story) play(ctx context.Context, shed shedder) (all outcomes) {
	var mu sync.Mutex
	var calls sync.WaitGroup
	var inside atomic.Int64
	busy, start := make(chan struct{}, s.workers), time.Now()
	call := func(i int) {
		ctx, cancel := context.WithTimeout(context.WithValue(ctx, crowdKey{}, &s.crowds[i]), callDeadline)
		defer cancel()
		o := outcome{crowd: i, came: time.Since(start)}
		err := shed(ctx, &s.crowds[i], func(ctx context.Context) error {
			o.among = inside.Add(1)
			defer inside.Add(-1)
			select {
			case busy <- struct{}{}:
			case <-ctx.Done():
				return ctx.Err()
			}
			began := time.Now()
			time.Sleep(s.work(began.Sub(start)))
			o.worked = time.Since(began)
			<-busy
			return ctx.Err()
		})
		o.served, o.took = err == nil, time.Since(start)-o.came
		mu.Lock()
		defer mu.Unlock()
		all = append(all, o)
	}
	for i, c := range s.crowds {
		calls.Go(func() {
			random := rand.New(rand.NewPCG(uint64(i), 1))
			for at := time.Duration(0); at < s.length; at += time.Duration(random.ExpFloat64() / (c.load * backEndCapacity) * float64(time.Second)) {
				time.Sleep(at - time.Since(start))
				calls.Go(func() { call(i) })
			}
		})
	}
	calls.Wait()
	return all
}

func (all outcomes) where(keep func(outcome) bool) outcomes {
	return slices.DeleteFunc(slices.Clone(all), func(o outcome) bool { return !keep(o) })
}

// of returns the calls of a crowd that came from some moment on.
func (all outcomes) of(crowd int, from time.Duration) outcomes {
	return all.where(func(o outcome) bool { return o.crowd == crowd && o.came >= from })
}

// completed is the share of the workers' time that went to calls which ended in time. Unlike a
// count of calls, it does not suffer when a loaded machine oversleeps.
func (all outcomes) completed(from, to time.Duration) float64 {
	var useful time.Duration
	for _, o := range all {
		if end := o.came + o.took; o.served && end >= from && end < to {
			useful += o.worked
		}
	}
	return float64(useful) / float64(backEndWorkers*(to-from))
}

func (all outcomes) served() outcomes { return all.where(func(o outcome) bool { return o.served }) }

func (all outcomes) share() float64 { return float64(len(all.served())) / float64(len(all)) }

func (all outcomes) p99() time.Duration {
	var times []time.Duration
	for _, o := range all.served() {
		times = append(times, o.took)
	}
	if slices.Sort(times); len(times) == 0 {
		return callDeadline
	}
	return times[len(times)*99/100]
}

// concurrency is the mean number of calls in the back end, as those that reached it saw it.
func (all outcomes) concurrency(from, to time.Duration) float64 {
	var sum float64
	in := all.where(func(o outcome) bool { return o.among > 0 && o.came >= from && o.came < to })
	for _, o := range in {
		sum += float64(o.among)
	}
	return sum / float64(len(in))
}

func TestUnguardedBackEndCollapses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for load, want := range map[float64]float64{0.5: 0.5, 3: 0} {
			got := overload(8*time.Second, crowd{load: load}).play(t.Context(), unguarded).completed(3*time.Second, 8*time.Second)
			if got < want-0.05 || got > want+0.05 {
				t.Errorf("at a load of %v, %.2f of the capacity completed", load, got)
			}
		}
	})
}
