package faults_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

const spendsPerCall = 1000

// spender returns a call that makes spendsPerCall Spends of one unit, and a count of
// the round trips to Redis since it was made, admissions and settlements included.
func spender(t testing.TB, cost int, budget int64) (call func() string, roundTrips func() int) {
	t.Helper()
	proxy, client := rig.Through(t, redistest.Shared(t, "redis"))
	policy := fmt.Sprintf(`rate_limit: {name: "tokens" metered: true cost: "%d" limit: {count: %d, calendar: CALENDAR_YEAR}}`, cost, budget)
	r := rig.Start(t, rig.Methods{"Generate": policy}, func(ctx context.Context, req *rig.Request) (_ *rig.Response, err error) {
		for i := int64(0); i < req.GetN() && err == nil; i++ {
			err = interceptor.Spend(ctx, "tokens", 1)
		}
		return &rig.Response{}, err
	}, interceptor.WithRedis(client), interceptor.WithNamespace(redistest.Namespace(t)))
	r.Direct(t.Context(), "Generate", &rig.Request{}) // loads the script
	before := proxy.Batches()
	return func() string { return r.Direct(t.Context(), "Generate", &rig.Request{N: spendsPerCall}).Outcome },
		func() int { return proxy.Batches() - before }
}

func TestMostSpendsMakeNoRoundTrip(t *testing.T) {
	t.Parallel()
	for cost, want := range map[int]int{1: 20, 100: 11, 4000: 2} {
		call, roundTrips := spender(t, cost, 1e15)
		expect.Equal(t, "the call", call(), rig.OK)
		expect.Equal(t, fmt.Sprint("round trips with a cost of ", cost), roundTrips(), want)
	}
}

func TestAFloodOnASpentBudgetStaysAwayFromRedis(t *testing.T) {
	t.Parallel()
	call, roundTrips := spender(t, 400, spendsPerCall)
	expect.Equal(t, "the first call", call(), rig.OK)
	before := roundTrips()
	for range 500 {
		expect.Equal(t, "a later call", call(), rig.Limited)
	}
	if n := roundTrips() - before; n > 250 {
		t.Errorf("500 refusals made %d round trips", n)
	}
}

func BenchmarkSpend(b *testing.B) {
	for _, cost := range []int{1, 100, 4000} {
		b.Run(fmt.Sprint("cost=", cost), func(b *testing.B) {
			call, roundTrips := spender(b, cost, 1e15)
			for b.Loop() {
				expect.Equal(b, "the call", call(), rig.OK)
			}
			spends := float64(b.N * spendsPerCall)
			b.ReportMetric(float64(roundTrips())/spends, "roundtrips/spend")
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/spends, "ns/spend")
		})
	}
}
