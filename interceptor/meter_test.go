package interceptor_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

// tokens is a metered rule whose first reservation is the request's n.
func tokens(count int, rest string) string {
	return limit("tokens", fmt.Sprintf(`metered: true cost: "request.n" limit: {count: %d, per: "1h"} %s`, count, rest))
}

func spend(ctx context.Context, units int64) error { return interceptor.Spend(ctx, "tokens", units) }

// spendList spends each number in the request's list, and answers with + or - for each.
func spendList(ctx context.Context, req *request) (*response, error) {
	res := &response{}
	for _, text := range req.GetList() {
		var units int64
		_, _ = fmt.Sscan(text, &units)
		res.Text += map[bool]string{true: "+", false: "-"}[spend(ctx, units) == nil]
	}
	return res, nil
}

func spending(cost int64, units string) *request {
	return &request{N: cost, List: strings.Fields(units)}
}

// used returns the counter of a rule without a key.
func (r *rig) used(rule string) int64 {
	r.t.Helper()
	usage, err := r.guard.Admin().Usage(r.t.Context(), admin.Target{Rule: rule})
	expect.NoError(r.t, err)
	return usage[0].Limits[0].Used
}

// hold starts a unary call that has reserved cost, and returns its handler's context.
func (r *rig) hold(cost int64) (ctx context.Context, end func()) {
	r.t.Helper()
	contexts, gate, done := make(chan context.Context), make(chan struct{}), make(chan error, 1)
	go func() {
		_, err := r.guard.UnaryServerInterceptor()(r.t.Context(), &request{N: cost}, &grpc.UnaryServerInfo{FullMethod: "/test.v1.S/Call"},
			func(ctx context.Context, _ any) (any, error) {
				contexts <- ctx
				<-gate
				return &response{}, nil
			})
		done <- err
	}()
	select {
	case ctx = <-contexts:
	case err := <-done:
		r.t.Fatal(err)
	}
	end = sync.OnceFunc(func() { close(gate); <-done })
	r.t.Cleanup(end)
	return ctx, end
}

func eachStore(t *testing.T, f func(t *testing.T, opts func() []interceptor.Option)) {
	t.Run("memory", func(t *testing.T) { f(t, func() []interceptor.Option { return nil }) })
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		f(t, func() []interceptor.Option { return onRedis(t, client) })
	})
}

func reasonOf(err error) interceptor.Reason {
	if r, ok := errors.AsType[*interceptor.Refusal](err); ok {
		return r.Reason
	}
	return ""
}

func TestAMeteredStreamIsChargedWhatItSpent(t *testing.T) {
	endings := map[string]func(context.Context) error{
		"success": func(context.Context) error { return nil },
		"error":   func(context.Context) error { return status.Error(codes.Internal, "broken") },
		"panic":   func(context.Context) error { panic("broken") },
		"left": func(ctx context.Context) error {
			<-ctx.Done()
			return ctx.Err()
		},
	}
	eachStore(t, func(t *testing.T, opts func() []interceptor.Option) {
		var events usageLog
		r := rig{service: rpc(serverStream, tokens(10_000, "")), opts: append(opts(), events.option()), stream: func(s grpc.ServerStream) error {
			req := &request{}
			_ = s.RecvMsg(req)
			for range 20 {
				_ = spend(s.Context(), 2)
			}
			_ = s.SendMsg(&response{})
			return endings[req.GetId()](s.Context())
		}}.start(t)
		var total int64
		for ending := range endings {
			for _, cost := range []int64{0, 15, 4000, 50_000} {
				ctx, leave := context.WithCancel(t.Context())
				s := r.open(ctx)
				expect.NoError(t, s.SendMsg(&request{Id: ending, N: cost}))
				expect.NoError(t, errors.Join(s.CloseSend(), s.RecvMsg(&response{})))
				if ending != "left" {
					r.drain(s)
				}
				leave()
				total += 40
				expect.Equal(t, fmt.Sprint(ending, " ", cost), events.await(t, 1), []string{"tokens [] 40"})
				expect.Equal(t, fmt.Sprint(ending, " ", cost), r.used("tokens"), total)
			}
		}
	})
}

func TestWorkIsChargedAfterTheClientHasLeft(t *testing.T) {
	eachStore(t, func(t *testing.T, opts func() []interceptor.Option) {
		r := rig{service: rpc(unary, tokens(100, "")), opts: opts(), handle: func(ctx context.Context, _ *request) (*response, error) {
			<-ctx.Done()
			var workers sync.WaitGroup
			for range 7 {
				workers.Go(func() { _ = spend(ctx, 10) })
			}
			workers.Wait()
			return nil, ctx.Err()
		}}.start(t)
		ctx, leave := context.WithCancel(t.Context())
		go r.invoke(ctx, "Call", &request{})
		r.awaitRuns(1)
		leave()
		r.awaitEnded(1)
		expect.Equal(t, "used", r.used("tokens"), 70)
	})
}

func TestALoneCallerUsesTheLastUnit(t *testing.T) {
	serve := func(t *testing.T, rest string, opts []interceptor.Option) *rig {
		return rig{service: rpc(unary, tokens(100, rest)), opts: opts, handle: spendList}.start(t)
	}
	useUp := func(t *testing.T, r *rig, rest string, cost int64) {
		began := time.Now()
		r.call(spending(cost, "30")).says("+")
		r.call(spending(cost, "71 101 9223372036854775807 60 11 7 4 0")).says("---+-+-+")
		expect.Equal(t, rest, r.used("tokens"), 97)
		r.call(spending(cost, "1 1 1 1")).says("+++-")
		refusal := r.call(spending(cost, "")).fails(codes.ResourceExhausted)
		expect.Equal(t, "banned with "+rest, refusal.retryAfter() > time.Hour, strings.HasPrefix(rest, "ban"))
		expect.Equal(t, rest, r.used("tokens"), 100)
		expect.Equal(t, "waited with "+rest, time.Since(began) > 8*time.Second, false)
	}
	for _, rest := range []string{"", `ban: "2h"`, `wait: "0s"`, `wait: "1s"`, "algorithm: ALGORITHM_SLIDING_WINDOW",
		"algorithm: ALGORITHM_TOKEN_BUCKET", `limit: {count: 500, per: "1d"}`} {
		r := serve(t, rest, nil)
		for _, cost := range []int64{1, 90, 4000} {
			useUp(t, r, rest, cost)
			r.advance(48 * time.Hour) // which empties the counters, and is quicker than a new server
		}
	}
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		for rest, cost := range map[string]int64{"": 1, `ban: "2h"`: 4000} {
			useUp(t, serve(t, rest, onRedis(t, client)), rest, cost)
		}
	})
}

func TestCostIsTheFirstReservationAndLaterOnesAreBounded(t *testing.T) {
	r := start(t, tokens(1_000_000, `ban: "1h"`))
	for _, tc := range []struct{ cost, units, most int64 }{{1, 1, 64}, {100, 10, 100}, {1, 50, 3200}} {
		total := r.used("tokens")
		ctx, end := r.hold(tc.cost)
		expect.Equal(t, "the first reservation", r.used("tokens")-total, tc.cost)
		var largest int64
		for range 500 {
			expect.NoError(t, spend(ctx, tc.units))
			total += tc.units
			largest = max(largest, r.used("tokens")-total+tc.units)
		}
		expect.Equal(t, "the largest", largest, tc.most)
		end()
		expect.Equal(t, "used", r.used("tokens"), total)
	}
}

func TestABanKeepsMeteredCallsOut(t *testing.T) {
	r := rig{service: rpc(unary, tokens(10, `ban: "3h"`)), handle: spendList}.start(t)
	r.call(spending(5, "10")).says("+")
	r.call(spending(5, "")).refused(codes.ResourceExhausted, interceptor.ReasonBanned, "tokens")
	r.advance(2 * time.Hour)
	r.call(spending(5, "")).refused(codes.ResourceExhausted, interceptor.ReasonBanned, "tokens")
}

func TestAnotherRulesRefusalDoesNotBlameTheMeter(t *testing.T) {
	eachStore(t, func(t *testing.T, opts func() []interceptor.Option) {
		r := rig{service: rpc(unary, tokens(100, "")+limit("a", onceAMinute)), opts: opts(), handle: spendList}.start(t)
		r.call(spending(4000, "60")).says("+")
		refusal := r.call(spending(4000, "1")).limited("a")
		expect.Equal(t, "violations", len(detail[*errdetails.QuotaFailure](refusal).GetViolations()), 1)
		expect.Equal(t, "used", r.used("tokens"), 60)
	})
}

func TestAReturnedRefusalReachesTheClientWhole(t *testing.T) {
	overspend := func(ctx context.Context) error {
		_ = spend(ctx, 60)
		return fmt.Errorf("generating: %w", spend(ctx, 50))
	}
	for _, signature := range []string{unary, bidiStream} {
		metrics := newMetrics()
		r := rig{
			service: rpc(signature, tokens(100, "")), opts: []interceptor.Option{metrics.option()},
			handle: func(ctx context.Context, _ *request) (*response, error) { return nil, overspend(ctx) },
			stream: func(s grpc.ServerStream) error { return overspend(s.Context()) },
		}.start(t)
		refusal := r.converse(&request{N: 80}).limited("tokens").trails("retry-after", "3600", "grpc-retry-pushback-ms", "3600000",
			"ratelimit-limit", "100", "ratelimit-remaining", "40", "ratelimit-reset", "3600")
		expect.Equal(t, "the hint", refusal.retryAfter(), time.Hour)
		contains(t, metrics.text(t),
			"protoguard.meter.spent{method=/test.v1.S/Call,rule=tokens,shadow=false} 60",
			"protoguard.meter.refusals{method=/test.v1.S/Call,reason=RATE_LIMITED,rule=tokens} 1",
			"reason=RATE_LIMITED,result=refused,rule=tokens,shadow=false} 1")
	}
}

func TestOnRejectGetsAReturnedRefusal(t *testing.T) {
	r := rig{
		service: rpc(unary, tokens(100, `on_reject: "pay"`)),
		opts: []interceptor.Option{interceptor.WithRejectHandler("pay", func(_ context.Context, r interceptor.Rejection) (proto.Message, error) {
			return &response{Text: string(r.Refusal.Reason)}, nil
		})},
		handle: func(ctx context.Context, _ *request) (*response, error) { return nil, spend(ctx, 101) },
	}.start(t)
	r.call(&request{}).says("COST_EXCEEDS_LIMIT")
}

func TestParallelCallsShareOneBudget(t *testing.T) {
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		var spent atomic.Int64
		both := rig{service: rpc(unary, tokens(1000, "")+limit("a", `key: "request.id" limit: {count: 9, per: "1h"}`)), opts: onRedis(t, client),
			handle: func(ctx context.Context, _ *request) (*response, error) {
				var workers sync.WaitGroup
				for units := range int64(3) {
					workers.Go(func() {
						for spend(ctx, units+1) == nil {
							spent.Add(units + 1)
						}
					})
				}
				workers.Wait()
				return &response{}, nil
			}}
		replicas := []*rig{both.start(t), both.start(t)}
		var calls []func() result
		for i := range 12 {
			calls = append(calls, replicas[i%2].background(&request{Id: fmt.Sprint(i), N: int64(1 + 30*i)}))
		}
		for _, call := range calls {
			call()
		}
		expect.Equal(t, "spent", spent.Load(), 1000)
		expect.Equal(t, "used", replicas[0].used("tokens"), 1000)
	})
}

func TestCallsThatHoldTheBudgetDoNotWaitForEachOther(t *testing.T) {
	t.Parallel()
	r := start(t, tokens(100, ""))
	a, endA := r.hold(50)
	b, _ := r.hold(50)
	expect.NoError(t, errors.Join(spend(a, 40), spend(b, 40)))

	// Each needs what the other holds, and one gets it.
	failures := make(chan error)
	for _, ctx := range []context.Context{a, b} {
		go func() { failures <- spend(ctx, 20) }()
	}
	began := time.Now()
	expect.Equal(t, "reasons", reasonOf(<-failures)+reasonOf(<-failures), interceptor.ReasonRateLimited)
	if took := time.Since(began); took > 8*time.Second {
		t.Errorf("they waited for %v", took)
	}
	endA()
	expect.Equal(t, "used", r.used("tokens"), 100)
}

func TestASpendTakesRoomThatAnotherCallHolds(t *testing.T) {
	r := start(t, tokens(100, `wait: "0s"`))
	a, endA := r.hold(2)
	hoarder, endHoarder := r.hold(98)
	expect.NoError(t, errors.Join(spend(a, 30), spend(hoarder, 70)))
	expect.Equal(t, "once all is spent", reasonOf(spend(hoarder, 1)), interceptor.ReasonRateLimited)
	endA()
	endHoarder()
	expect.Equal(t, "used", r.used("tokens"), 100)
}

func TestAWaitingSpendEndsWithItsHandler(t *testing.T) {
	r := start(t, tokens(100, `wait: "2h"`))
	ctx, end := r.hold(100)
	expect.NoError(t, spend(ctx, 100))
	failure := make(chan error)
	go func() { failure <- spend(ctx, 30) }()
	expect.Eventually(t, func() bool { return r.used("tokens") == 30 }) // it has a place in the next window
	end()
	contains(t, fmt.Sprint(<-failure), "the handler has returned")
	expect.Equal(t, "used in the next window", r.used("tokens"), 0)
}

func TestGoroutinesThatOutliveTheHandler(t *testing.T) {
	eachStore(t, func(t *testing.T, opts func() []interceptor.Option) {
		var spent atomic.Int64
		var events usageLog
		failures := make(chan error)
		r := rig{service: rpc(bidiStream, tokens(1e15, "")), opts: append(opts(), events.option()), stream: func(s grpc.ServerStream) error {
			for range 4 {
				go func() {
					err := spend(s.Context(), 1)
					for ; err == nil; err = spend(s.Context(), 1) {
						spent.Add(1)
					}
					failures <- spend(s.Context(), 1)
				}()
			}
			expect.Eventually(t, func() bool { return spent.Load() > 500 })
			return nil
		}}.start(t)
		r.converse(&request{}).ok()
		for range 4 {
			contains(t, fmt.Sprint(<-failures), "the handler has returned")
		}
		expect.Equal(t, "used", r.used("tokens"), spent.Load())
		expect.Equal(t, "events", events.take(), []string{fmt.Sprint("tokens [] ", spent.Load())})
	})
}

func TestSpendMisused(t *testing.T) {
	r := start(t, tokens(100, "")+limit("plain", onceAMinute))
	ctx, end := r.hold(1)
	for want, err := range map[string]error{
		`"token": /test.v1.S/Call has no rate limit of that name`: interceptor.Spend(ctx, "token", 1),
		`"plain": it lacks metered: true`:                         interceptor.Spend(ctx, "plain", 1),
		"the units are negative: -1":                              spend(ctx, -1),
		"the context is not that of a call":                       spend(t.Context(), 1),
	} {
		contains(t, fmt.Sprint(err), want)
	}
	end()
	contains(t, fmt.Sprint(spend(ctx, 0)), "the handler has returned")
	expect.Equal(t, "used", r.used("tokens"), 0)
}

func TestSpendSucceedsWhereTheRuleIsNotEnforced(t *testing.T) {
	for rest, used := range map[string]int64{
		`when: "request.n > 5"`:                   0,
		`allow: {key: "request.n" values: ["5"]}`: 0,
		"shadow: true":                            1500,
	} {
		var events usageLog
		r := rig{service: rpc(unary, tokens(100, rest)), opts: []interceptor.Option{events.option()}, handle: spendList}.start(t)
		r.call(spending(5, "500 1000")).says("++")
		expect.Equal(t, rest, r.used("tokens"), used)
		r.call(spending(5, fmt.Sprint(math.MaxInt64, math.MaxInt64))).says("++")
		expect.Equal(t, rest, events.take(), nil)
	}

	r := rig{service: rpc(unary, tokens(100, "")), opts: onRedis(t, redistest.Shared(t, "redis").Client(t)), handle: spendList}.start(t)
	_, _, err := r.guard.Admin().SetOverride(t.Context(), admin.Target{Rule: "tokens"}, admin.Change{Off: true})
	expect.NoError(t, err)
	expect.Eventually(t, func() bool { return r.call(spending(5, "500")).response.GetText() == "+" })
	expect.Equal(t, "switched off, it still counts", r.used("tokens"), 500)
}

func TestMeteringWithIdempotency(t *testing.T) {
	eachStore(t, func(t *testing.T, opts func() []interceptor.Option) {
		var events usageLog
		r := rig{service: rpc(unary, tokens(100, "")+byID), opts: append(opts(), events.option()),
			handle: func(ctx context.Context, req *request) (*response, error) {
				_ = spend(ctx, 10)
				return &response{}, spend(ctx, req.GetN())
			}}.start(t)
		r.call(&request{Id: "a", N: 20}).ok()
		r.call(&request{Id: "a", N: 20}).ok().replayed()
		expect.Equal(t, "a replay", events.take(), []string{"tokens [] 30"})

		// The handler has worked before the refusal, so a retry must not repeat that.
		r.call(&request{Id: "b", N: 90}).limited("tokens")
		r.call(&request{Id: "b", N: 90}).refused(codes.FailedPrecondition, interceptor.ReasonIdempotencyOutcomeUnknown, "idempotency")
		expect.Equal(t, "a retry", events.take(), []string{"tokens [] 10"})
		expect.Equal(t, "used", r.used("tokens"), 40)

		r.handle = func(ctx context.Context, req *request) (*response, error) {
			return &response{}, interceptor.NoEffect(spend(ctx, req.GetN()))
		}
		r.call(&request{Id: "c", N: 90}).limited("tokens")
		r.call(&request{Id: "c", N: 90}).limited("tokens").trails("idempotency-replayed", "")
	})

	r := rig{service: rpc(unary, tokens(100, "")+`idempotency: {key: "request.id" store_if: "true"}`),
		handle: func(ctx context.Context, _ *request) (*response, error) {
			_ = spend(ctx, 10)
			return nil, spend(ctx, 95)
		}}.start(t)
	r.call(&request{Id: "a"}).limited("tokens")
	r.call(&request{Id: "a"}).fails(codes.ResourceExhausted).replayed()
	expect.Equal(t, "with store_if", r.used("tokens"), 10)
}

func TestAMeteredCallThatALockRefusesIsFree(t *testing.T) {
	r := start(t, tokens(100, "")+`lock: {name: "l" wait: "0s"}`)
	r.hold(10)
	r.call(&request{N: 50}).fails(codes.Aborted)
	expect.Equal(t, "used", r.used("tokens"), 10)
}

func TestUnitsBelongToThePeriodInWhichTheyAreSpent(t *testing.T) {
	var events usageLog
	r := start(t, limit("tokens", `metered: true cost: "request.n" limit: {count: 100, calendar: CALENDAR_HOUR}`), events.option())
	ctx, end := r.hold(20)
	expect.NoError(t, spend(ctx, 15))
	r.advance(time.Hour)
	expect.NoError(t, spend(ctx, 2))
	expect.Equal(t, "while it runs", events.await(t, 1)[0], "tokens [] 15")
	expect.NoError(t, spend(ctx, 90))
	end()
	expect.Equal(t, "events", events.byPeriod(), []string{"tokens [] 15", "tokens [] 92"})
	expect.Equal(t, "used", r.used("tokens"), 92)
	expect.Equal(t, "between their ends", events.all[1].PeriodEnd.Sub(events.all[0].PeriodEnd), time.Hour)
}

func TestAShadowMeterOnAStreamThatItMayNotHoldUp(t *testing.T) {
	r := rig{service: rpc(bidiStream, tokens(100, "shadow: true")), stream: func(s grpc.ServerStream) error {
		return errors.Join(spend(s.Context(), 1), s.RecvMsg(&request{}), spend(s.Context(), 500))
	}}.start(t)
	r.converse(&request{N: 7}).ok()
	expect.Equal(t, "used since the first message", r.used("tokens"), 500)
}

func TestAMeteredCallThatQueuesForAnotherRule(t *testing.T) {
	r := rig{service: rpc(unary, tokens(100, `ban: "1h"`)+limit("a", `wait: "1s" limit: {count: 1, per: "20ms"}`)), handle: spendList}.start(t)
	r.call(spending(4000, "60")).says("+")
	r.call(spending(4000, "30 10 1")).says("++-")
	expect.Equal(t, "used", r.used("tokens"), 100)
}
