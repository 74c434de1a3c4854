package interceptor_test

import (
	"context"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/lock"
)

func inEachStore(t *testing.T, check func(t *testing.T, opts ...interceptor.Option)) {
	t.Run("memory", func(t *testing.T) { check(t) })
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) { check(t, onRedis(t, client)...) })
}

func (r result) full(rule string) result {
	r.t.Helper()
	return r.refused(codes.ResourceExhausted, interceptor.ReasonLockBusy, rule)
}

func (r *rig) awaitWaiters(n int, name string, key ...string) {
	r.t.Helper()
	expect.Eventually(r.t, func() bool {
		l, err := r.guard.Admin().Lock(r.t.Context(), admin.Target{Rule: name, Key: key})
		return err == nil && len(l.Queue) == n
	})
}

func TestWaiterDoesNotBlockOneThatCanEnter(t *testing.T) {
	inEachStore(t, func(t *testing.T, opts ...interceptor.Option) {
		r := start(t, `lock: {name: "pool" permits_from: "request.n" wait: "1m"}`, opts...)
		release := r.block()
		calls := []func() result{r.background(&request{Id: "slow", N: 1})}
		r.awaitRuns(1)
		for range 6 {
			calls = append(calls, r.background(&request{N: 1}))
		}
		r.awaitWaiters(6, "pool")
		r.call(&request{N: 2}).ok()
		release()
		for _, call := range calls {
			call().ok()
		}
	})
}

func TestTenantsWaitersDoNotHoldThePool(t *testing.T) {
	inEachStore(t, func(t *testing.T, opts ...interceptor.Option) {
		r := start(t, `lock: {name: "gpu" permits: 3 wait: "0s"} lock: {name: "tenant" key: "user" wait: "1m"}`, opts...)
		release := r.block()
		var calls []func() result
		for range 3 {
			calls = append(calls, r.background(&request{Id: "slow"}, "user", "loud"))
		}
		r.awaitWaiters(2, "tenant", "loud")
		r.call(&request{}, "user", "quiet").ok()
		release()
		for _, call := range calls {
			call().ok()
		}
	})
}

func TestOverrideOfPermits(t *testing.T) {
	for _, store := range []string{"redis", "memory"} {
		redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
			r := start(t, `lock: {name: "streams" key: "user" permits_from: "request.n" wait: "0s" store: "`+store+`"}`, onRedis(t, client)...)
			set := func(permits int64, key ...string) {
				t.Helper()
				_, _, err := r.guard.Admin().SetOverride(t.Context(), admin.Target{Rule: "streams", Key: key}, admin.Change{Counts: []admin.Count{{Count: permits}}})
				expect.NoError(t, err)
			}
			release := r.block()
			holder := r.background(&request{Id: "slow", N: 1}, "user", "ann")
			r.awaitRuns(1)
			r.call(&request{N: 1}, "user", "ann").full("streams")

			set(2)
			r.call(&request{N: 1}, "user", "ann").ok()
			r.call(&request{N: -1}, "user", "ann").ok() // the expression is not asked
			set(1, "ann")
			r.call(&request{N: 9}, "user", "ann").full("streams")
			set(0)
			expect.Equal(t, "the hint", r.call(&request{N: 9}, "user", "bob").full("streams").retryAfter(), 0)

			_, err := r.guard.Admin().ClearAllOverrides(t.Context())
			expect.NoError(t, err)
			r.call(&request{N: 2}, "user", "ann").ok()
			release()
			holder().ok()
		})
	}
}

// Redis fails while a call holds the lock, and stays away for longer than the lease.
func TestLockWhileRedisIsDown(t *testing.T) {
	for _, server := range []string{"miniredis", "redis"} {
		for _, choice := range []string{"UNSPECIFIED", "LOCAL", "ALLOW"} {
			t.Run(server+"/"+choice, func(t *testing.T) {
				t.Parallel()
				proxy, client := redistest.Through(t, redistest.Shared(t, server))
				var seen decisions
				r := start(t, `lock: {name: "streams" for_each: "['a', 'b']" permits: 2 wait: "0s" lease: "2s" on_store_error: ON_STORE_ERROR_`+choice+`}
					lock: {name: "then" store: "memory" permits: 9}`, append(onRedis(t, client), seen.option())...)
				gate := make(chan struct{})
				r.handle = func(ctx context.Context, req *request) (*response, error) {
					if _, ok := lock.Token(ctx, "then"); !ok {
						t.Error("the next lock was skipped")
					}
					if req.GetId() == "slow" {
						select {
						case <-gate:
						case <-ctx.Done():
						}
					}
					return &response{}, ctx.Err()
				}
				first := r.background(&request{Id: "slow"})
				r.awaitRuns(1)
				proxy.Refuse()
				proxy.Cut()
				if choice == "UNSPECIFIED" {
					r.call(&request{}).unavailable("streams")
					first().fails(codes.Canceled)
					return
				}
				second := r.background(&request{Id: "slow"})
				r.awaitRuns(2)
				time.Sleep(2 * time.Second) // the first call's lease runs out
				if third := r.call(&request{}); choice == "LOCAL" {
					third.full("streams")
				} else {
					third.ok()
				}
				close(gate)
				first().ok()
				second().ok()
				seen.take()
				r.call(&request{}).ok()
				expect.Equal(t, "decisions", seen.take(), []string{"streams allowed degraded", "then allowed"})
			})
		}
	}
}
