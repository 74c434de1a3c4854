package interceptor_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

// A usageLog has a line for each usage event: its rule, key and units.
type usageLog struct {
	lines
	all []interceptor.UsageEvent
}

func (l *usageLog) option() interceptor.Option {
	return interceptor.WithUsageHook(func(_ context.Context, e interceptor.UsageEvent) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.all, l.seen = append(l.all, e), append(l.seen, fmt.Sprint(e.Rule, " ", e.Key, " ", e.Units))
	})
}

func (l *usageLog) await(t *testing.T, n int) (seen []string) {
	t.Helper()
	expect.Await(t, "usage events", func() bool {
		seen = append(seen, l.take()...)
		return len(seen) >= n
	})
	return seen
}

// byPeriod adds up all events so far, since a running call's come in parts.
func (l *usageLog) byPeriod() (sums []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var units int64
	for i, e := range l.all {
		if units += e.Units; i == len(l.all)-1 || !l.all[i+1].PeriodEnd.Equal(e.PeriodEnd) {
			sums, units = append(sums, fmt.Sprint(e.Rule, " ", e.Key, " ", units)), 0
		}
	}
	return sums
}

const plenty = ` limit: {count: 1000, per: "1h"}`

func TestUsageEventFields(t *testing.T) {
	var events usageLog
	long := strings.Repeat("x", 200)
	r := rig{
		service: rpc(unary, limit("a", `key: ["user", "request.phone", "request.n", "request.n > 0", "client_ip", "b'hi'", "1.5", "duration('90s')"]
			cost: "3" limit: {count: 9, per: "1m"}`+plenty)+limit("b", "algorithm: ALGORITHM_TOKEN_BUCKET"+plenty)),
		opts: []interceptor.Option{events.option()},
		handle: func(_ context.Context, req *request) (*response, error) {
			req.Phone = "changed"
			return &response{}, nil
		},
	}.start(t)
	r.call(&request{Phone: long, N: -7}, "user", "ann").ok()
	expect.Equal(t, "events", events.take(), []string{"a [ann " + long + " -7 false 127.0.0.1 aGk= 1.5 1m30s] 3", "b [] 1"})
	a, b := events.all[0], events.all[1]
	expect.Equal(t, "the method", a.Method, "/test.v1.S/Call")
	expect.Equal(t, "the longest limit's period", a.PeriodEnd.Sub(a.Time), time.Hour)
	expect.Equal(t, "a bucket's period", b.PeriodEnd, time.Time{})
	expect.Equal(t, "the time is now", time.Since(a.Time).Abs() < expect.Timeout, true)
	expect.Equal(t, "the ids differ", a.ID != b.ID && a.ID != "", true)
}

func TestUsageEventsFollowTheCounters(t *testing.T) {
	eachStore(t, func(t *testing.T, opts func() []interceptor.Option) {
		var events usageLog
		r := rig{
			service: rpc(unary, limit("calls", plenty)+limit("free", `cost: "0"`+plenty)+limit("trial", "shadow: true"+plenty)+byID+
				limit("words", `cost: "10" count_if: "status.code == OK" final_cost: "response.used" limit: {count: 45, per: "1h"}`)),
			opts: append(opts(), events.option()),
			handle: func(_ context.Context, req *request) (*response, error) {
				switch req.GetId() {
				case "fails":
					return nil, context.Canceled
				case "panics":
					panic("broken")
				}
				return &response{Used: req.GetN()}, nil
			},
		}.start(t)
		for _, tc := range []struct {
			id   string
			n    int64
			code codes.Code
			want []string
		}{
			{"less", 4, codes.OK, []string{"calls [] 1", "words [] 4"}},
			{"less", 4, codes.OK, []string{"calls [] 1"}}, // a replay
			{"less", 5, codes.InvalidArgument, []string{"calls [] 1"}},
			{"fails", 4, codes.Canceled, []string{"calls [] 1"}},
			{"panics", 4, codes.Internal, []string{"calls [] 1", "words [] 10"}},
			{"more", 25, codes.OK, []string{"calls [] 1", "words [] 25"}},
			{"refused", 1, codes.ResourceExhausted, nil},
		} {
			res := r.call(&request{Id: tc.id, N: tc.n})
			if tc.id != "panics" { // whose code is the recovery interceptor's
				res.fails(tc.code)
			}
			expect.Equal(t, tc.id, events.take(), tc.want)
		}
		expect.Equal(t, "the counters", []int64{r.used("calls"), r.used("words")}, []int64{6, 39})
	})
}

func TestAnOverrunIsBilledToThePeriodThatCountsIt(t *testing.T) {
	var events usageLog
	r := start(t, limit("a", `cost: "request.n" final_cost: "25" limit: {count: 100, calendar: CALENDAR_HOUR}`), events.option())
	_, end := r.hold(10)
	r.advance(time.Hour)
	end()
	expect.Equal(t, "events", events.take(), []string{"a [] 10", "a [] 15"})
	expect.Equal(t, "used", r.used("a"), 15)
	expect.Equal(t, "between their ends", events.all[1].PeriodEnd.Sub(events.all[0].PeriodEnd), time.Hour)
}

func TestUsageEventsOfAStream(t *testing.T) {
	var events usageLog
	r := rig{
		service: rpc(bidiStream, limit("opened", `key: "request.id"`+plenty)+
			limit("each", `each_message: true key: "request.id" cost: "request.n" limit: {count: 10, per: "1h"}`)),
		opts: []interceptor.Option{events.option()}, stream: echo,
	}.start(t)
	s := r.open(t.Context())
	expect.NoError(t, s.SendMsg(&request{Id: "a", N: 2}))
	expect.Equal(t, "while it is open", events.await(t, 2), []string{"opened [a] 1", "each [a] 2"})
	expect.NoError(t, s.SendMsg(&request{Id: "b", N: 6}))
	expect.NoError(t, s.SendMsg(&request{Id: "b", N: 6}))
	r.drain(s).limited("each")
	expect.Equal(t, "later", events.take(), []string{"each [b] 6"})
}

func TestAUsageHookThatPanicsOrBlocksHarmsNoCharge(t *testing.T) {
	var events usageLog
	metrics, blocked, gate := newMetrics(), make(chan struct{}), make(chan struct{})
	r := rig{service: rpc(unary, tokens(100, "")+limit("a", plenty)+`lock: {name: "l" wait: "0s"}`), handle: spendList, opts: []interceptor.Option{
		interceptor.WithUsageHook(func(ctx context.Context, e interceptor.UsageEvent) {
			if hasHeader(ctx, "block") && e.Rule == "a" {
				close(blocked)
				<-gate
			}
			panic("broken")
		}),
		events.option(), metrics.option(),
	}}.start(t)
	first := r.background(spending(100, "7"), "block", "yes")
	<-blocked
	expect.Equal(t, "used", r.used("tokens"), 7)
	r.call(spending(100, "93")).says("+")
	close(gate)
	first().says("+")
	expect.Equal(t, "events", events.take(), []string{"a [] 1", "tokens [] 93", "a [] 1", "tokens [] 7"})
	contains(t, metrics.text(t), "incident=usage_hook_failed,method=/test.v1.S/Call,rule=tokens} 2")
}
