package drain_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/protoguard/protoguard/internal/ground/drain"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func TestWaitEndsWithTheWorkOrItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g drain.Group
		began := time.Now()
		g.Go(func() { time.Sleep(time.Minute) })
		short, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		expect.Equal(t, "drained after a second", g.Wait(short), false)
		expect.Equal(t, "entered after Close", g.Enter(), false)
		expect.Equal(t, "started after Close", g.Go(func() {}), false)
		expect.Equal(t, "running", g.Len(), 1)
		expect.Equal(t, "drained", g.Wait(t.Context()), true)
		expect.Equal(t, "waited", time.Since(began), time.Minute)
		expect.Equal(t, "drained, with a context that has ended", g.Wait(short), true)
	})
}

func TestNoWorkOutlastsWait(t *testing.T) {
	for range 200 {
		var g drain.Group
		var running atomic.Int32
		var workers sync.WaitGroup
		for range 4 {
			workers.Go(func() {
				for i := 0; i < 100 && g.Enter(); i++ {
					running.Add(1)
					running.Add(-1)
					g.Leave()
				}
			})
		}
		g.Wait(t.Context())
		expect.Equal(t, "running after Wait", running.Load(), 0)
		workers.Wait()
	}
}

func TestASetKnowsWhatIsLeft(t *testing.T) {
	var s drain.Set[string]
	for _, member := range []string{"a", "b"} {
		s.Enter()
		s.Track(member)
	}
	s.Forget("a")
	if left := s.Members(); len(left) != 1 || left[0] != "b" || s.Len() != 1 {
		t.Errorf("left: %q, counted as %d; want b alone", left, s.Len())
	}
}
