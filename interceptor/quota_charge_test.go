package interceptor_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/ratelimit"
)

const (
	hundredAYear = ` cost: "request.n" limit: {count: 100, calendar: CALENDAR_YEAR}`
	oneAtATime   = ` lock: {name: "l" wait: "0s"}`
)

// quotaKinds are rules named quota that allow 100 units.
var quotaKinds = map[string]string{
	"calendar":  limit("quota", hundredAYear),
	"resets_at": limit("quota", `cost: "request.n" limit: {count: 100, resets_at: "'2200-01-01T00:00:00Z'"}`),
	"with per":  limit("quota", hundredAYear+` limit: {count: 100, per: "1h"}`),
	"prefetch":  limit("quota", hundredAYear+` prefetch: 10`),
	"ban":       limit("quota", hundredAYear+` ban: "1h"`),
}

func eachQuota(t *testing.T, f func(t *testing.T, quota string, opts []interceptor.Option)) {
	eachStore(t, func(t *testing.T, opts func() []interceptor.Option) {
		for name, quota := range quotaKinds {
			t.Run(name, func(t *testing.T) { f(t, quota, opts()) })
		}
	})
}

func TestAReplayCostsNoQuota(t *testing.T) {
	eachQuota(t, func(t *testing.T, quota string, opts []interceptor.Option) {
		var events usageLog
		r := start(t, limit("attempts", plenty)+quota+byID, append(opts, events.option())...)
		r.call(&request{Id: "a", N: 40}).says("run 1")
		r.call(&request{Id: "a", N: 40}).says("run 1").replayed()
		r.call(&request{Id: "a", N: 41}).fails(codes.InvalidArgument)
		r.call(&request{Id: "b", N: 60}).says("run 2")
		r.call(&request{Id: "c", N: 1}).fails(codes.ResourceExhausted)
		r.call(&request{Id: "a", N: 40}).says("run 1").replayed()
		expect.Equal(t, "used", []int64{r.used("quota"), r.used("attempts")}, []int64{100, 5})
		const attempt = "attempts [] 1"
		expect.Equal(t, "events", events.take(), []string{attempt, "quota [] 40", attempt, attempt, attempt, "quota [] 60", attempt})
	})
}

func TestABusyLockCostsNoQuota(t *testing.T) {
	for name, key := range map[string]string{"no key": "", "key": byID} {
		t.Run(name, func(t *testing.T) {
			eachQuota(t, func(t *testing.T, quota string, opts []interceptor.Option) {
				var events usageLog
				r := start(t, limit("attempts", plenty)+quota+key+oneAtATime, append(opts, events.option())...)
				_, end := r.hold(40)
				r.call(&request{Id: "a", N: 50}).busy("l")
				end()
				expect.Equal(t, "used", []int64{r.used("quota"), r.used("attempts")}, []int64{40, 2})
				expect.Equal(t, "events", events.take(), []string{"attempts [] 1", "attempts [] 1", "quota [] 40"})
				r.call(&request{Id: "a", N: 60}).ok()
			})
		})
	}
}

func TestLeavingALocksQueueCostsNoQuota(t *testing.T) {
	store, _ := postgresStore(t, pgtest.Start(t))
	for name, key := range map[string]string{"no key": "", "key": byID, "transaction": onPostgres} {
		t.Run(name, func(t *testing.T) {
			var events usageLog
			r := start(t, quotaKinds["calendar"]+key+accountLock, events.option(), interceptor.WithIdempotencyStore("sql", store))
			_, end := r.hold(40)
			ctx, leave := context.WithCancel(t.Context())
			go r.invoke(ctx, "Call", &request{Id: "a", N: 50})
			r.awaitQueue("", 1)
			leave()
			r.awaitEnded(1)
			end()
			expect.Equal(t, "used", r.used("quota"), 40)
			expect.Equal(t, "events", events.take(), []string{"quota [] 40"})
		})
	}
}

func TestAKeyThatTimesOutBeforeTheHandlerCostsNoQuota(t *testing.T) {
	var events usageLog
	r := start(t, limit("quota", hundredAYear+` when: "vars.slow == ''"`)+`idempotency: {key: "request.id" timeout: "1ms"}`, events.option(),
		interceptor.WithVar("slow", func(context.Context, proto.Message) (string, error) {
			time.Sleep(100 * time.Millisecond)
			return "", nil
		}))
	r.call(&request{Id: "a", N: 40}).fails(codes.DeadlineExceeded)
	expect.Equal(t, "runs and units", []int64{r.runs.Load(), r.used("quota")}, []int64{0, 0})
	expect.Equal(t, "events", len(events.take()), 0)
}

func TestAStreamThatALockRefusesCostsNoQuota(t *testing.T) {
	for _, eachMessage := range []bool{false, true} {
		var events usageLog
		r := rig{
			service: rpc(bidiStream, limit("quota", fmt.Sprint(hundredAYear, " each_message: ", eachMessage))+`lock: {name: "l" key: "request.phone" wait: "0s"}`),
			opts:    []interceptor.Option{events.option()}, stream: echo,
		}.start(t)
		holder := r.open(t.Context())
		expect.NoError(t, holder.SendMsg(&request{N: 40}))
		expect.NoError(t, holder.RecvMsg(&response{}))
		r.converse(&request{N: 50}).busy("l")
		expect.Equal(t, "used", r.used("quota"), 40)
		expect.Equal(t, "events while the stream runs", events.take(), []string{"quota [] 40"})
		hint := r.converse(&request{N: 61}).limited("quota").retryAfter()
		expect.Equal(t, "the open stream's charge is final", hint > time.Minute, true)
		r.drain(holder).ok()
		expect.Equal(t, "later events", len(events.take()), 0)
	}
}

func TestAPlainQuotaIsOneOperation(t *testing.T) {
	var events usageLog
	own := &countingStore{Store: ratelimit.NewMemoryStore(ratelimit.MemoryOptions{})}
	r := start(t, `store: "own" `+limit("attempts", plenty)+quotaKinds["calendar"],
		interceptor.WithRateLimitStore("own", own), interceptor.WithQuotaTrailers(), events.option())
	r.call(&request{N: 40}).ok()
	expect.Equal(t, "operations", own.uses.Load(), 1)
}

func TestBudgetsAreRefusedInAnOutage(t *testing.T) {
	server := redistest.Start(t)
	server.Stop(t)
	down := func(policy string) *rig {
		return start(t, policy, interceptor.WithRedis(server.Client(t)), interceptor.WithStoreTimeout(50*time.Millisecond), interceptor.WithCloseTimeout(time.Millisecond))
	}
	for _, quota := range []string{quotaKinds["calendar"], quotaKinds["resets_at"], quotaKinds["with per"], limit("quota", "metered: true"+plenty)} {
		down(quota).call(&request{N: 1}).unavailable("quota")
	}
	r := down(limit("quota", hundredAYear+" on_store_error: ON_STORE_ERROR_LOCAL"))
	r.call(&request{N: 100}).ok()
	r.call(&request{N: 1}).limited("quota")
}
