package interceptor_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/guardtest"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/shed"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

const oneSlot = `shed: {name: "gpu" max: 1 wait: "0s"} `

func (r result) shed() result {
	r.t.Helper()
	return r.refused(codes.Unavailable, interceptor.ReasonServerOverloaded, "gpu")
}

func (r *rig) gpu() *shed.Shedder { return engine.Of(r.guard).Shedders["gpu"] }

func (r *rig) awaitSlots(running, queued int) {
	r.t.Helper()
	expect.Eventually(r.t, func() bool {
		stats := r.gpu().Stats()
		return stats.Running == running && stats.Queued == queued
	})
}

func TestShedCall(t *testing.T) {
	const policy = `shed: {name: "gpu" max: 1 wait: "0s" message: "Later." when: "request.n >= 0" allow: {key: "user" values: "ops"}}`
	metrics := newMetrics()
	r := rig{service: rpc(unary, policy) + rpc(otherUnary, policy), opts: []interceptor.Option{metrics.option()}}.start(t)
	release := r.block()
	holder := r.background(&request{Id: "slow"})
	r.awaitRuns(1)

	hints := map[time.Duration]bool{}
	for range 20 {
		refused := r.invoke(t.Context(), "Other", &request{}).shed()
		expect.Equal(t, "the message", refused.message(), "Later.")
		hint := refused.retryAfter()
		if hints[hint] = true; hint < 500*time.Millisecond || hint > 1500*time.Millisecond {
			t.Errorf("the hint is %v", hint)
		}
	}
	expect.Equal(t, "the hints are spread out", len(hints) > 10, true)
	r.call(&request{N: -1}).ok()
	r.call(&request{}, "user", "ops").ok()
	contains(t, metrics.text(t), "protoguard.shed.limit{rule=gpu,shadow=false} 1", "protoguard.shed.running{rule=gpu,shadow=false} 1",
		"protoguard.shed.queued{rule=gpu,shadow=false} 0", "reason=SERVER_OVERLOADED,result=refused,rule=gpu,shadow=false} 20")
	release()
	holder().ok()
	r.call(&request{}).ok()
}

func TestShedQueueOrder(t *testing.T) {
	r := start(t, `shed: {name: "gpu" max: 1 wait: "1m" priority: "request.n" key: "user"}`)
	var order lines
	gate := make(chan struct{})
	r.handle = func(_ context.Context, req *request) (*response, error) {
		<-gate
		_, _ = fmt.Fprint(&order, req.GetId())
		return &response{}, nil
	}
	var calls []func() result
	for i, c := range []struct {
		id, user string
		priority int64
	}{{"first", "a", 0}, {"batch", "c", -1}, {"loud1", "a", 0}, {"loud2", "a", 0}, {"loud3", "a", 0}, {"quiet", "b", 0}, {"pro", "a", 1}} {
		calls = append(calls, r.background(&request{Id: c.id, N: c.priority}, "user", c.user))
		r.awaitSlots(1, i)
	}
	close(gate)
	for _, call := range calls {
		call().ok()
	}
	expect.Equal(t, "the order", order.take(), []string{"first", "pro", "loud1", "quiet", "loud2", "loud3", "batch"})
}

const paidOnce = byID + `
	rate_limit: {name: "plain" key: "request.id" limit: {count: 1 per: "1h"}}
	rate_limit: {name: "quota" key: "request.id" limit: {count: 1 calendar: CALENDAR_YEAR}}
	rate_limit: {name: "metered" key: "request.id" limit: {count: 1 calendar: CALENDAR_YEAR} metered: true} `

func TestShedCallIsFreeAndNeverReachesRedis(t *testing.T) {
	proxy, client := redistest.Through(t, redistest.Shared(t, "redis"))
	proxy.Ignore(":o1:")
	var events atomic.Int64
	r := start(t, oneSlot+paidOnce, append(onRedis(t, client), interceptor.WithUsageHook(func(context.Context, interceptor.UsageEvent) { events.Add(1) }))...)
	r.call(&request{Id: "warm"}).ok()
	end, before, warm := r.gpu().Pin(0), proxy.Scripts(), events.Load()
	r.call(&request{Id: "a"}).shed()
	expect.Equal(t, "round trips", proxy.Scripts()-before, 0)
	expect.Equal(t, "usage events", events.Load(), warm)
	end()
	r.call(&request{Id: "a"}).says("run 2")
}

// A call that waits for a lock gives up its slot, and may find none when it has the lock.
func TestCallShedAfterItsLockIsRefunded(t *testing.T) {
	const locked = `lock: {name: "l" wait: "1m"}`
	check := func(t *testing.T, opts ...interceptor.Option) {
		var usage lines
		opts = append(opts, interceptor.WithUsageHook(func(_ context.Context, e interceptor.UsageEvent) { _, _ = fmt.Fprint(&usage, e.Rule, e.Key) }))
		r := rig{service: rpc(unary, oneSlot+paidOnce+locked) + rpc(otherUnary, locked) + rpc("Third(Request) returns (Response)", `shed: {name: "gpu" max: 1 wait: "1m"}`), opts: opts}.start(t)
		gates := map[string]chan struct{}{"lock": make(chan struct{}), "slot": make(chan struct{})}
		r.handle = func(_ context.Context, req *request) (*response, error) {
			if gate := gates[req.GetId()]; gate != nil {
				<-gate
			}
			return &response{Text: req.GetId()}, nil
		}
		done := make(chan result, 2)
		go func() { done <- r.invoke(t.Context(), "Other", &request{Id: "lock"}) }()
		r.awaitRuns(1)
		waiter := r.background(&request{Id: "a"})
		expect.Eventually(t, func() bool {
			state, err := engine.Of(r.guard).Lockers[""].Inspect(t.Context(), "l", "")
			return err == nil && len(state.Queue) == 1
		})
		go func() { done <- r.invoke(t.Context(), "Third", &request{Id: "slot"}) }()
		r.awaitRuns(2)

		close(gates["lock"])
		waiter().shed()
		expect.Equal(t, "usage", usage.take(), nil)
		close(gates["slot"])
		(<-done).ok()
		(<-done).ok()
		r.call(&request{Id: "a"}).says("a").trails("idempotency-replayed", "")
		expect.Equal(t, "usage", usage.take(), []string{"plain[a]", "quota[a]"})
	}
	t.Run("memory", func(t *testing.T) { check(t) })
	t.Run("redis", func(t *testing.T) { check(t, onRedis(t, redistest.Shared(t, "redis").Client(t))...) })
}

func TestShadowShedChangesNoAnswer(t *testing.T) {
	var seen decisions
	r := start(t, `shed: {name: "gpu" max: 1 wait: "0s" shadow: true priority: "1 / request.n"}`, seen.option())
	release := r.block()
	holder := r.background(&request{Id: "slow", N: 1})
	r.awaitRuns(1)
	r.call(&request{N: 1}).ok()
	r.call(&request{N: 0}).ok()
	release()
	holder().ok()
	expect.Equal(t, "decisions", seen.take(), []string{"gpu allowed shadow", "gpu refused SERVER_OVERLOADED shadow", "gpu refused RULE_EVALUATION_FAILED shadow"})
}

func TestShedOnRejectAndBadPriority(t *testing.T) {
	r := start(t, `shed: {name: "gpu" priority: "1 / request.n" on_reject: "cached"}`,
		interceptor.WithRejectHandler("cached", func(_ context.Context, r interceptor.Rejection) (proto.Message, error) {
			return &response{Text: string(r.Refusal.Reason)}, nil
		}))
	r.call(&request{N: 0}).says("RULE_EVALUATION_FAILED")
	r.gpu().Pin(0)
	r.call(&request{N: 1}).says("SERVER_OVERLOADED")
}

func TestSlotIsFreedHoweverTheCallEnds(t *testing.T) {
	r := start(t, oneSlot+`shed: {name: "second" max: 1 wait: "0s"} rate_limit: {name: "r" cost: "request.n" limit: {count: 1 per: "1h"}}`)
	r.handle = func(ctx context.Context, req *request) (*response, error) {
		switch req.GetId() {
		case "panic":
			panic("on request")
		case "nested":
			_, err := r.guard.Do(ctx, "/test.v1.S/Call", &request{}, func(context.Context) (proto.Message, error) { return &response{}, nil })
			return &response{}, err
		}
		return &response{}, nil
	}
	r.call(&request{Id: "panic"}).fails(codes.Unknown)
	r.call(&request{N: 2}).fails(codes.ResourceExhausted)
	end := engine.Of(r.guard).Shedders["second"].Pin(0)
	r.call(&request{}).refused(codes.Unavailable, interceptor.ReasonServerOverloaded, "second")
	end()
	r.call(&request{Id: "nested"}).ok()
	r.awaitSlots(0, 0)
}

func TestCloseEndsTheShedQueue(t *testing.T) {
	r := start(t, `shed: {name: "gpu" max: 1 wait: "1m"}`)
	release := r.block()
	holder := r.background(&request{Id: "slow"})
	r.awaitRuns(1)
	waiter := r.background(&request{})
	r.awaitSlots(1, 1)
	expect.NoError(t, r.guard.Close())
	waiter().unavailable("gpu")
	release()
	holder().ok()
}

func TestStreamHoldsItsSlotUntilItsFirstMessage(t *testing.T) {
	for _, signature := range []string{serverStream, bidiStream} {
		send := make(chan struct{})
		r := rig{service: rpc(signature, oneSlot) + rpc(otherUnary, oneSlot), stream: func(s grpc.ServerStream) error {
			<-send
			if err := s.SendMsg(&response{}); err != nil {
				return err
			}
			<-s.Context().Done()
			return nil
		}}.start(t)
		opened := time.Now()
		s := r.open(t.Context())
		r.awaitRuns(1)
		// A silent stream gives up its slot after a second, which a loaded machine may have taken.
		if other := r.invoke(t.Context(), "Other", &request{}); signature == bidiStream {
			other.ok()
		} else if time.Since(opened) < time.Second {
			other.shed()
		}
		close(send)
		expect.NoError(t, s.RecvMsg(&response{}))
		r.invoke(t.Context(), "Other", &request{}).ok()
		r.gpu().Pin(0)
		r.converse(&request{}).shed()
	}
}

// A quietStream is a stream without a network, for simulated time.
type quietStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s quietStream) Context() context.Context { return s.ctx }
func (quietStream) SendMsg(any) error          { return nil }
func (quietStream) SetTrailer(metadata.MD)     {}

// simulated runs a story in simulated time. Its offer calls the guard at a steady rate, with
// deadlines of a second, and returns the share of the later half of those calls that ended with OK.
func simulated(t *testing.T, service string, story func(guard *interceptor.Guard, offer func(perSecond int, lasting time.Duration, call func(ctx context.Context, i int) error) float64)) {
	files := compile(t, service)
	synctest.Test(t, func(t *testing.T) {
		guard, err := interceptor.New(interceptor.WithFiles(files), interceptor.WithUser(func(context.Context) string { return "ann" }))
		expect.NoError(t, err)
		defer guard.Close()
		story(guard, func(perSecond int, lasting time.Duration, call func(context.Context, int) error) float64 {
			var served atomic.Int64
			n := perSecond * int(lasting/time.Second)
			for i := range n {
				go func() {
					ctx, cancel := context.WithTimeout(t.Context(), time.Second)
					defer cancel()
					if call(ctx, i) == nil && ctx.Err() == nil && i >= n/2 {
						served.Add(1)
					}
				}()
				time.Sleep(time.Second / time.Duration(perSecond))
			}
			time.Sleep(time.Minute)
			return float64(served.Load()) / float64(n-n/2)
		})
	})
}

func unaryCall(ctx context.Context, guard *interceptor.Guard, req *request, handler func(context.Context) error) error {
	_, err := guard.Do(ctx, "/test.v1.S/Call", req, func(ctx context.Context) (proto.Message, error) { return &response{}, handler(ctx) })
	return err
}

func streamCall(ctx context.Context, guard *interceptor.Guard, handler func(grpc.ServerStream) error) error {
	return guard.StreamServerInterceptor()(nil, quietStream{ctx: ctx}, &grpc.StreamServerInfo{FullMethod: "/test.v1.S/Call", IsServerStream: true},
		func(_ any, s grpc.ServerStream) error { return handler(s) })
}

// workers is a back end that does 100 calls a second.
func workers() func(context.Context) error {
	busy := make(chan struct{}, 6)
	return func(ctx context.Context) error {
		select {
		case busy <- struct{}{}:
		case <-ctx.Done():
			return ctx.Err()
		}
		time.Sleep(60 * time.Millisecond)
		<-busy
		return nil
	}
}

func TestGuardKeepsAnOverloadedBackEndAlive(t *testing.T) {
	const rule = `shed: {name: "gpu"}`
	for name, c := range map[string]struct {
		service     string
		least, most float64
	}{
		"unguarded": {rpc(unary, ""), 0, 0.1}, "unary": {rpc(unary, rule), 0.9, 1.1}, "stream": {rpc(serverStream, rule), 0.9, 1.1},
		"wrong passwords": {rpc(unary, rule), 0.9, 1.1},
	} {
		simulated(t, c.service+rpc(otherUnary, rule), func(guard *interceptor.Guard, offer func(int, time.Duration, func(context.Context, int) error) float64) {
			work, wrong := workers(), status.Error(codes.Unauthenticated, "wrong")
			completed := 4 * offer(400, 12*time.Second, func(ctx context.Context, _ int) error {
				switch name {
				case "stream":
					return streamCall(ctx, guard, func(s grpc.ServerStream) error {
						if err := work(ctx); err != nil {
							return err
						}
						return s.SendMsg(&response{})
					})
				case "wrong passwords":
					err := unaryCall(ctx, guard, &request{}, func(ctx context.Context) error { _ = work(ctx); return wrong })
					if status.Code(err) == codes.Unauthenticated {
						return nil
					}
					return err
				}
				return unaryCall(ctx, guard, &request{}, work)
			})
			if completed < c.least || completed > c.most {
				t.Errorf("%s: %.2f of the capacity completed", name, completed)
			}
		})
	}
}

// In each story, calls take longer and longer as they pile up, but not because of the back end.
func TestOnlyRealWorkIsEvidence(t *testing.T) {
	const rule = `shed: {name: "gpu"} `
	longer := func(i int) { time.Sleep(time.Duration(i) * 2 * time.Millisecond) }
	type story struct {
		service string
		call    func(ctx context.Context, guard *interceptor.Guard, i int) error
	}
	brief := func(context.Context) error { time.Sleep(20 * time.Millisecond); return nil }
	for name, s := range map[string]story{
		"real work": {rpc(unary, rule), func(ctx context.Context, guard *interceptor.Guard, i int) error {
			return unaryCall(ctx, guard, &request{}, func(context.Context) error { longer(i); return nil })
		}},
		"a lock's queue": {rpc(unary, rule+`lock: {name: "l"}`), func(ctx context.Context, guard *interceptor.Guard, _ int) error {
			return unaryCall(context.WithoutCancel(ctx), guard, &request{}, brief)
		}},
		"a rate limit's queue": {rpc(unary, rule+`rate_limit: {name: "r" limit: {count: 50 per: "1s"} algorithm: ALGORITHM_LEAKY_BUCKET wait: "10s"}`),
			func(ctx context.Context, guard *interceptor.Guard, _ int) error {
				return unaryCall(context.WithoutCancel(ctx), guard, &request{}, brief)
			}},
		"a Spend's queue": {rpc(unary, rule+`rate_limit: {name: "r" key: "request.n" limit: {count: 500 per: "1s" burst: 1000} algorithm: ALGORITHM_TOKEN_BUCKET metered: true wait: "1m"}`),
			func(ctx context.Context, guard *interceptor.Guard, i int) error {
				return unaryCall(context.WithoutCancel(ctx), guard, &request{N: int64(i)}, func(ctx context.Context) error {
					return errors.Join(interceptor.Spend(ctx, "r", 1000), interceptor.Spend(ctx, "r", int64(i)))
				})
			}},
		"cancelled calls": {rpc(unary, rule), func(ctx context.Context, guard *interceptor.Guard, i int) error {
			ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
			defer cancel()
			return unaryCall(ctx, guard, &request{}, func(context.Context) error { longer(i); cancel(); return nil })
		}},
		"refusals": {rpc(unary, rule), func(ctx context.Context, guard *interceptor.Guard, i int) error {
			return unaryCall(context.WithoutCancel(ctx), guard, &request{}, func(context.Context) error { longer(i); return status.Error(codes.ResourceExhausted, "full") })
		}},
		"a stream's life": {rpc(serverStream, rule), func(ctx context.Context, guard *interceptor.Guard, i int) error {
			return streamCall(ctx, guard, func(s grpc.ServerStream) error { err := s.SendMsg(&response{}); longer(i); return err })
		}},
		"a silent stream's life": {rpc(serverStream, rule), func(ctx context.Context, guard *interceptor.Guard, i int) error {
			return streamCall(ctx, guard, func(grpc.ServerStream) error { longer(i); return nil })
		}},
	} {
		simulated(t, s.service, func(guard *interceptor.Guard, offer func(int, time.Duration, func(context.Context, int) error) float64) {
			var limited atomic.Bool
			offer(300, 3*time.Second, func(ctx context.Context, i int) error {
				err := s.call(ctx, guard, i)
				if engine.Of(guard).Shedders["gpu"].Stats().Limit != shed.Unlimited {
					limited.Store(true)
				}
				return err
			})
			expect.Equal(t, name+" set a limit", limited.Load(), strings.HasPrefix(name, "real"))
		})
	}
}

func TestSilentStreamGivesUpItsSlot(t *testing.T) {
	simulated(t, rpc(serverStream, oneSlot), func(guard *interceptor.Guard, _ func(int, time.Duration, func(context.Context, int) error) float64) {
		_ = streamCall(context.Background(), guard, func(grpc.ServerStream) error {
			for _, want := range []int{1, 0} {
				time.Sleep(600 * time.Millisecond)
				expect.Equal(t, "slots", engine.Of(guard).Shedders["gpu"].Stats().Running, want)
			}
			return nil
		})
	})
}

func TestCallThatCannotFinishIsNotStarted(t *testing.T) {
	simulated(t, rpc(unary, `shed: {name: "gpu" min: 1 max: 1 wait: "1m"}`), func(guard *interceptor.Guard, offer func(int, time.Duration, func(context.Context, int) error) float64) {
		var late atomic.Int64
		work := func(ctx context.Context) error {
			if time.Sleep(400 * time.Millisecond); ctx.Err() != nil {
				late.Add(1)
			}
			return nil
		}
		expect.NoError(t, unaryCall(context.Background(), guard, &request{}, work))
		served := offer(10, 10*time.Second, func(ctx context.Context, _ int) error { return unaryCall(ctx, guard, &request{}, work) })
		expect.Equal(t, "late calls", late.Load(), 0)
		expect.Equal(t, "a quarter is served", served > 0.2, true)
	})
}

// Each back end is offered twice what its lock lets through, with deadlines of a second.
func TestOverloadedLockWastesNoPermits(t *testing.T) {
	for name, policy := range map[string]string{
		"by default":         `lock: {name: "l" permits: 2}`,
		"by plan":            `lock: {name: "l" permits_from: "request.n + 2"}`,
		"beside a shed rule": `lock: {name: "l" permits: 2 wait: "10s"} shed: {name: "gpu"}`,
	} {
		t.Run(name, func(t *testing.T) {
			simulated(t, rpc(unary, policy), func(guard *interceptor.Guard, offer func(int, time.Duration, func(context.Context, int) error) float64) {
				var late atomic.Int64
				served := offer(13, 10*time.Second, func(ctx context.Context, _ int) error {
					return unaryCall(ctx, guard, &request{}, func(ctx context.Context) error {
						if time.Sleep(300 * time.Millisecond); ctx.Err() != nil {
							late.Add(1)
						}
						return ctx.Err()
					})
				})
				expect.Equal(t, "late calls", late.Load(), 0)
				expect.Equal(t, "half are served", served > 0.45, true)
			})
		})
	}
}

func TestLockWaitsPastHalfTheDeadline(t *testing.T) {
	for policy, want := range map[string]interceptor.Reason{`permits: 1`: "", `permits: 2 wait: "10s"`: "", `permits: 2`: interceptor.ReasonLockBusy} {
		simulated(t, rpc(unary, `lock: {name: "l" `+policy+`}`), func(guard *interceptor.Guard, _ func(int, time.Duration, func(context.Context, int) error) float64) {
			for range 2 {
				go func() {
					_ = unaryCall(context.Background(), guard, &request{}, func(context.Context) error {
						time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(800 * time.Millisecond)))
						return nil
					})
				}()
			}
			synctest.Wait()
			ctx, cancel := context.WithTimeout(context.Background(), time.Second)
			defer cancel()
			err := unaryCall(ctx, guard, &request{}, func(context.Context) error { return nil })
			expect.Equal(t, policy, guardtest.RefusalOf(err).Reason, want)
			expect.Equal(t, "it has succeeded", err == nil, want == "")
			time.Sleep(time.Second)
		})
	}
}
