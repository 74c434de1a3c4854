package e2e_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// A busy machine can start a call late, but never early. So the test checks that
// no call starts before its own turn, as one that overtook another would.
func TestQueueIsInOrderAcrossReplicas(t *testing.T) {
	t.Parallel()
	const calls, gap = 8, 100 * time.Millisecond
	rig.EachTopology(t, func(t *testing.T, redis redistest.Endpoint) {
		var pending []func()
		for _, algorithm := range rig.Algorithms {
			var starts [calls]chan time.Time
			for i := range starts {
				starts[i] = make(chan time.Time, 1)
			}
			p := startPair(t, redis, rig.Methods{
				"Buy": fmt.Sprintf(`rate_limit: {name: "sale" algorithm: %s wait: "1m" limit: {count: 1, per: "%v"}}`, algorithm, gap),
			}, func(_ context.Context, req *rig.Request) (*rig.Response, error) {
				starts[req.GetN()] <- time.Now()
				return &rig.Response{}, nil
			})
			begin := time.Now()
			for i := range calls {
				// One round trip finds the limit full, and a second takes the place.
				before := p.scripts()
				result := p.enqueue(t, i, "Buy", &rig.Request{N: int64(i)})
				expect.Await(t, "the call's place", func() bool { return p.scripts() == before+2 || len(starts[i]) > 0 })
				pending = append(pending, func() {
					if result().Is(rig.OK).Outcome != rig.OK {
						return
					}
					// A fixed window opens on a whole millisecond.
					turn := time.Duration(i) * (gap - time.Millisecond)
					if start := (<-starts[i]).Sub(begin); start < turn {
						t.Errorf("%s: call %d started after %v, before its turn at %v", algorithm, i, start, turn)
					}
				})
			}
			placed := p.scripts()
			pending = append(pending, func() { expect.Equal(t, algorithm+": round trips while the calls waited", p.scripts()-placed, 0) })
		}
		for _, check := range pending {
			check()
		}
	})
}

func TestSleepingForRetryInfoIsEnough(t *testing.T) {
	t.Parallel()
	const per = 700 * time.Millisecond
	methods := rig.Methods{}
	for _, algorithm := range rig.Algorithms {
		rule := fmt.Sprintf(`name: "a" algorithm: %s limit: {count: 3, per: "%v"}`, algorithm, per)
		methods[algorithm] = "rate_limit: {" + rule + "}"
		methods[algorithm+"_BAN"] = "rate_limit: {" + rule + ` ban: "300ms"}`
	}
	rig.EachTopology(t, func(t *testing.T, redis redistest.Endpoint) {
		p := startPair(t, redis, methods, rig.NewBackend(t).Handle)
		var clients sync.WaitGroup
		for method := range methods {
			clients.Go(func() {
				// The first retry meets the replica that remembers the refusal.
				for retryAt := range 2 {
					var r rig.Result
					for begin := time.Now(); r.RetryAfter == 0 && time.Since(begin) < expect.Timeout; {
						r = p.a.Call(method, &rig.Request{})
					}
					if r.RetryAfter <= 0 || r.RetryAfter > per+per/30 {
						t.Errorf("%s: %s with a hint of %v", method, r.Outcome, r.RetryAfter)
						return
					}
					time.Sleep(r.RetryAfter)
					expect.Equal(t, method+" after the hint", p.at(retryAt).Call(method, &rig.Request{}).Outcome, rig.OK)
				}
			})
		}
		clients.Wait()
	})
}
