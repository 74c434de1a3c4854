package locktest

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/testing/conformance"
	"github.com/protoguard/protoguard/lock"
)

// crowd runs each request ten times in a goroutine of its own, on two Lockers.
func crowd(r *rig, requests []lock.Request, work func(ctx context.Context, req lock.Request)) {
	lockers := [...]*lock.Locker{lock.New(r.store, lock.Options{}), lock.New(r.store, lock.Options{})}
	defer lockers[0].Close()
	defer lockers[1].Close()
	conformance.AtOnce(len(requests), func(i int) {
		req := requests[i]
		req.Name, req.Wait = r.id.Name, 2*conformance.Timeout
		for range 10 {
			err := lockers[i%2].Do(r.Context(), req, func(ctx context.Context) error {
				work(ctx, req)
				return nil
			})
			if err != nil {
				r.Errorf("Do(): %v", err)
				return
			}
		}
	})
}

func contend(r *rig, permits int) {
	requests := make([]lock.Request, 6)
	for i := range requests {
		requests[i].Permits = permits
	}
	var inside, latest atomic.Int64
	crowd(r, requests, func(ctx context.Context, req lock.Request) {
		defer inside.Add(-1)
		if n := inside.Add(1); n > int64(permits) {
			r.Errorf("%d holders share %d permits", n, permits)
		}
		token, _ := lock.Token(ctx, req.Name)
		if before := latest.Swap(token); permits == 1 && token <= before {
			r.Errorf("token %d follows %d", token, before)
		}
		time.Sleep(time.Millisecond)
	})
}

func overlappingKeys(r *rig) {
	inside := map[string]*atomic.Int64{"a": {}, "b": {}, "c": {}}
	crowd(r, []lock.Request{
		{Keys: []string{"a", "b"}}, {Keys: []string{"b", "a"}}, {Keys: []string{"c", "a"}}, {Keys: []string{"b", "c", "a"}},
	}, func(_ context.Context, req lock.Request) {
		for _, key := range req.Keys {
			defer inside[key].Add(-1)
			if inside[key].Add(1) > 1 {
				r.Errorf("key %q has two holders", key)
			}
		}
		time.Sleep(time.Millisecond)
	})
}
