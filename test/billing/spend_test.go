package billing

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

func TestASpentProjectCostsItsOrganisationNothing(t *testing.T) {
	t.Parallel()
	rig.EachTopology(t, func(t *testing.T, redis redistest.Endpoint) {
		s := start(t, redis, rig.Methods{"Chat": budget("org", "count: 10000", `cost: "500"`) + budget("project", "count: 150", "")}, spending("org", "project"))
		s.call(0, "Chat", 100).Is(rig.OK)
		for i := range 10 {
			s.call(i, "Chat", 100).Is("RATE_LIMITED").By("project")
		}
		s.wantSum("org", 100)
		s.wantSum("project", 100)
	})
}

func TestCallsThatCompeteForTwoBudgetsUseThemUpTogether(t *testing.T) {
	t.Parallel()
	rig.EachTopology(t, func(t *testing.T, redis redistest.Endpoint) {
		var served atomic.Int64
		s := start(t, redis, rig.Methods{"Chat": budget("a", "count: 900", `cost: "40"`) + budget("b", "count: 600", `cost: "70"`)},
			func(ctx context.Context, _ *rig.Request) (*rig.Response, error) {
				for {
					if err := interceptor.SpendAll(ctx, map[string]int64{"a": 3, "b": 3}); err != nil {
						return nil, err
					}
					served.Add(3)
				}
			})
		rig.Flood(6, func(i int) rig.Result { return s.call(i, "Chat", 0) })
		s.call(0, "Chat", 0) // for what the last of them gave back
		expect.Equal(t, "served", served.Load(), 600)
		s.wantSum("a", 600)
		s.wantSum("b", 600)
	})
}

func TestCrossedSpendsBothFinish(t *testing.T) {
	t.Parallel()
	var turns [2]chan struct{}
	turns[0], turns[1] = make(chan struct{}), make(chan struct{})
	s := start(t, redistest.Shared(t, "redis"), rig.Methods{"Chat": budget("a", "count: 1000", `cost: "400"`) + budget("b", "count: 1000", `cost: "400"`)},
		func(ctx context.Context, req *rig.Request) (*rig.Response, error) {
			me, rules := req.GetN(), []string{"a", "b"}
			err := interceptor.Spend(ctx, rules[me], 1)
			close(turns[me])
			if <-turns[1-me]; err == nil {
				err = interceptor.Spend(ctx, rules[1-me], 900)
			}
			return &rig.Response{}, err
		})
	expect.Equal(t, "outcomes", rig.Flood(2, func(i int) rig.Result { return s.call(i, "Chat", int64(i)) }), rig.Tally{rig.OK: 2})
	s.wantSum("a", 901)
	s.wantSum("b", 901)
}

func TestAMessageIsPaidForBeforeItIsSent(t *testing.T) {
	t.Parallel()
	rules := budget("org", "count: 1000", `spend: "response.used"`) + budget("project", "count: 25", `spend: "response.used"`)
	s := start(t, redistest.Shared(t, "redis"), rig.Methods{"Stream": rules, "Chat": rules}, func(ctx context.Context, req *rig.Request) (*rig.Response, error) {
		response := &rig.Response{Used: req.GetN(), Text: "the answer"}
		for i := 0; req.GetId() == "" && i < 10; i++ {
			_ = rig.SendResponse(ctx, response) // a handler that swallows the refusal gains nothing
		}
		return response, nil
	})
	s.call(0, "Chat", -1).Is("RULE_EVALUATION_FAILED")
	s.call(0, "Chat", 5).Is(rig.OK)
	expect.Equal(t, "a withheld response", s.call(1, "Chat", 21).Is("RATE_LIMITED").Text, "")
	result, received := s.replicas[0].Stream(t.Context(), "Stream", &rig.Request{N: 6}, -1, "user", "ann")
	result.Is("RATE_LIMITED").By("project")
	expect.Equal(t, "messages", received, 3)
	s.wantSum("org", 23)
	s.wantSum("project", 23)
}

func TestRecordedUsageIsBilledBeyondTheBudget(t *testing.T) {
	t.Parallel()
	admitted, all := make(chan struct{}, 6), make(chan struct{})
	s := startRecorded(t, redistest.Shared(t, "redis"), rig.Methods{"Chat": budget("tokens", "count: 500", "")}, func(ctx context.Context, req *rig.Request) (*rig.Response, error) {
		admitted <- struct{}{}
		<-all
		return &rig.Response{}, interceptor.RecordUsage(ctx, map[string]int64{"tokens": req.GetN()})
	})
	go func() {
		expect.Await(t, "six calls", func() bool { return len(admitted) == 6 })
		close(all)
	}()
	expect.Equal(t, "outcomes", rig.Flood(6, func(i int) rig.Result { return s.call(i, "Chat", 300) }), rig.Tally{rig.OK: 6})
	s.wantSum("tokens", 1800)
	s.call(0, "Chat", 1).Is("RATE_LIMITED")
}

func TestMisusedSpendAllSpendsNothing(t *testing.T) {
	t.Parallel()
	s := start(t, redistest.Shared(t, "redis"), rig.Methods{"Chat": budget("a", "count: 10", "")}, func(ctx context.Context, _ *rig.Request) (*rig.Response, error) {
		for text, units := range map[string]map[string]int64{"no rate limit": {"a": 1, "b": 1}, "negative": {"a": -1}} {
			for _, err := range []error{interceptor.SpendAll(ctx, units), interceptor.RecordUsage(ctx, units)} {
				if err == nil || !strings.Contains(err.Error(), text) {
					t.Errorf("%v gave %v", units, err)
				}
			}
		}
		return &rig.Response{}, interceptor.SpendAll(ctx, nil)
	})
	s.call(0, "Chat", 0).Is(rig.OK)
	s.wantSum("a", 0)
}

func TestARunningCallIsReportedAndRecordedAsItGoes(t *testing.T) {
	t.Parallel()
	st := newStream()
	s := startRecorded(t, redistest.Shared(t, "redis"), rig.Methods{"Chat": budget("tokens", "count: 1000", `cost: "500" labels: {key: "model" value: "request.id"}`)}, st.handle)
	st.open(s)
	for _, total := range []int64{30, 60} {
		expect.NoError(t, st.spend(30))
		expect.Await(t, "the running total", func() bool {
			reported, _ := s.reported("tokens")
			billed, _ := s.billed("tokens")
			return reported == total && billed == total
		})
	}
	expect.NoError(t, st.spend(1))
	st.close()
	billed, _ := s.billed("tokens")
	expect.Equal(t, "billed as the answer ends", billed, 61)
	s.wantSum("tokens", 61)
	var rows int
	expect.NoError(t, s.db.QueryRowContext(t.Context(), `SELECT count(*) FROM protoguard_usage WHERE labels->>'model' = 'stream'`).Scan(&rows))
	expect.Equal(t, "rows", rows, 1)
	expect.Equal(t, "an event's labels", s.events[0].Labels, map[string]string{"model": "stream"})
}

func TestCloseWaitsForASlowHookOrCountsWhatItLost(t *testing.T) {
	t.Parallel()
	for name, stuck := range map[string]bool{"slow": false, "stuck": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const calls = 20
			turn, running, delivered := make(chan struct{}, 1), make(chan struct{}, calls), new(atomic.Int64)
			replica := rig.Start(t, rig.Methods{"Chat": budget("tokens", "count: 100000", "")}, func(ctx context.Context, _ *rig.Request) (*rig.Response, error) {
				err := interceptor.Spend(ctx, "tokens", 1000)
				running <- struct{}{}
				<-t.Context().Done()
				return nil, err
			}, interceptor.WithCloseTimeout(time.Millisecond), interceptor.WithUsageHook(func(_ context.Context, e interceptor.UsageEvent) {
				turn <- struct{}{}
				if time.Sleep(300 * time.Millisecond); stuck {
					<-t.Context().Done()
				}
				delivered.Add(e.Units)
				<-turn
			}))
			for range calls {
				go replica.Direct(context.Background(), "Chat", &rig.Request{})
			}
			expect.Await(t, "the calls", func() bool { return len(running) == calls })
			err := replica.Guard.Close()
			expect.Equal(t, "counted as lost", strings.Contains(err.Error(), "20 events, of 20000 units"), stuck)
			expect.Equal(t, "all delivered", delivered.Load() == 20_000, !stuck)
		})
	}
}
