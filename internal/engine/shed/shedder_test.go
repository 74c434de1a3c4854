package shed

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

// Calls come, wait for other rules, run and give up at random.
func TestMaxHoldsAndNothingLeaks(t *testing.T) {
	for seed := range uint64(5) {
		synctest.Test(t, func(t *testing.T) {
			const most = 5
			s, random := New(Config{Max: most, MaxQueue: 40}), rand.New(rand.NewPCG(seed, 2))
			upTo := func(d time.Duration) time.Duration { return time.Duration(random.Int64N(int64(d))) }
			var pace Pace
			var running, served, shed atomic.Int64
			var calls sync.WaitGroup
			for range 2000 {
				ticket := &Ticket{Priority: random.Int64N(3) - 1, Key: fmt.Sprint(random.IntN(4)), Wait: upTo(300 * ms), Pace: &pace}
				ctx, cancel := context.WithTimeout(t.Context(), upTo(time.Second))
				time.AfterFunc(upTo(2*time.Second), cancel)
				prepare, work := max(upTo(200*ms)-150*ms, 0), upTo(40*ms)
				calls.Go(func() {
					defer s.Leave(ticket, Done)
					_, err := s.Enter(ctx, ticket)
					if err == nil {
						time.Sleep(prepare)
						_, err = s.Start(ctx, ticket)
					}
					if errors.Is(err, ErrShed) {
						shed.Add(1)
					} else if err == nil {
						if n := running.Add(1); n > most {
							t.Errorf("%d calls ran at once", n)
						}
						time.Sleep(work)
						running.Add(-1)
						served.Add(1)
					}
				})
				if time.Sleep(upTo(3 * ms)); s.Stats().Queued > 40+8*most {
					t.Fatalf("the queue has outgrown its bound: %+v", s.Stats())
				}
			}
			calls.Wait()
			time.Sleep(2 * time.Second)
			expect.Equal(t, "many were served, and many shed", served.Load() > 300 && shed.Load() > 300, true)
			left := &s.slots
			expect.Equal(t, "what is left", []int{left.taken(), left.queue.len, len(left.queue.levels), len(left.queue.shares)}, []int{0, 0, 0, 0})
		})
	}
}

func TestFullQueueShedsTheLowestPriority(t *testing.T) {
	s, pace := newSlots(Config{Max: 1, MaxQueue: 3}), &Pace{}
	enter := func(priority int64, key string) *Ticket {
		ticket := &Ticket{Priority: priority, Key: key, Wait: time.Second, Pace: pace, deadline: never}
		s.enter(0, ticket)
		return ticket
	}
	all := []*Ticket{enter(0, "loud"), enter(0, "quiet"), enter(0, "loud"), enter(0, "loud"), enter(1, "loud")}
	var states []state
	for _, ticket := range all {
		states = append(states, ticket.state)
	}
	expect.Equal(t, "the calls", states, []state{preparing, queued, dropped, queued, queued})
}

func TestLimitIsLiftedAfterTheOverload(t *testing.T) {
	w := newWorld(0, even[0], Config{})
	c := w.add(crowd{rate: 3 * w.throughput()})
	w.runFor(5 * time.Second)
	expect.Equal(t, "there is a limit", w.limit < 20, true)
	c.rate /= 10
	w.runFor(15 * time.Second)
	expect.Equal(t, "the limit", w.limit, Unlimited)
}

func TestBoundsAndShadow(t *testing.T) {
	for _, c := range []struct {
		Config
		least, most int
	}{{Config{Min: 40}, 40, 60}, {Config{Max: 6}, 1, 6}, {Config{Max: 500}, 6, 20}} {
		w := newWorld(0, even[0], c.Config)
		w.add(crowd{rate: 3 * w.throughput()})
		w.runFor(5 * time.Second)
		for range 100 {
			if w.runFor(100 * ms); w.limit < c.least || w.limit > c.most {
				t.Fatalf("with %+v, the limit is %d", c.Config, w.limit)
			}
		}
	}
	w := newWorld(0, even[0], Config{Shadow: true})
	c := w.add(crowd{rate: 3 * w.throughput()})
	w.runFor(5 * time.Second)
	expect.Equal(t, "calls that a shadow has shed", c.shed, 0)
	expect.Equal(t, "it would shed", w.wouldShed(w.now, &Ticket{Wait: time.Second, Pace: &w.pace}), true)
}
