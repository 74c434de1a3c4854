package interceptor_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func hintOf(err error) time.Duration {
	if r, ok := errors.AsType[*interceptor.Refusal](err); ok {
		return r.RetryAfter
	}
	return 0
}

// spendAll spends single units until one is refused, and at most 500.
func spendAll(ctx context.Context) (units int) {
	for units < 500 && spend(ctx, 1) == nil {
		units++
	}
	return units
}

func TestTheHintWhileOtherCallsHoldTheBudget(t *testing.T) {
	eachStore(t, func(t *testing.T, opts func() []interceptor.Option) {
		r := start(t, tokens(100, `wait: "0s"`), opts()...)
		a, _ := r.hold(90)
		b, _ := r.hold(10)
		expect.NoError(t, spend(a, 5))
		expect.Equal(t, "a new call", r.call(&request{N: 10}).limited("tokens").retryAfter(), time.Second)
		expect.NoError(t, spend(b, 15)) // of what the other call has not spent
		expect.Equal(t, "long, for what is spent", hintOf(spend(b, 81)) > 50*time.Minute, true)
	})
}

func TestTheHintForOldReservations(t *testing.T) {
	const month, day = "calendar: CALENDAR_MONTH", 24 * time.Hour
	for _, tc := range []struct {
		rest       string
		fresh, old time.Duration
	}{
		{`count_if: "true" limit: {count: 100, ` + month + `}`, time.Second, time.Minute},
		{`count_if: "true" limit: {count: 100, per: "1d"}`, day, day - time.Hour},
	} {
		r := startAt(t, "2030-01-01T00:00:00Z", limit("tokens", `cost: "request.n" wait: "0s" `+tc.rest))
		r.hold(100)
		expect.Equal(t, tc.rest, r.call(&request{N: 1}).limited("tokens").retryAfter(), tc.fresh)
		r.advance(time.Hour)
		expect.Equal(t, tc.rest, r.call(&request{N: 1}).limited("tokens").retryAfter(), tc.old)
	}
}

func TestARunningCallMeetsOverrides(t *testing.T) {
	var events usageLog
	r := start(t, tokens(100, ""), append(onRedis(t, redistest.Shared(t, "redis").Client(t)), events.option())...)
	set := func(change admin.Change, wantCounts string) {
		t.Helper()
		_, _, err := r.guard.Admin().SetOverride(t.Context(), admin.Target{Rule: "tokens"}, change)
		expect.NoError(t, err)
		expect.Eventually(t, func() bool {
			quotas, err := r.guard.Peek(t.Context(), "/test.v1.S/Call", nil)
			counts := ""
			for _, q := range quotas {
				counts += fmt.Sprint(q.Count)
			}
			return err == nil && counts == wantCounts
		})
	}
	ctx, end := r.hold(10)
	set(admin.Change{Counts: []admin.Count{{Count: 0}}}, "0")
	expect.Equal(t, "blocked", spendAll(ctx), 0)
	set(admin.Change{Off: true}, "")
	expect.NoError(t, spend(ctx, 1000))
	expect.Equal(t, "used while off", r.used("tokens"), 1000)
	set(admin.Change{Counts: []admin.Count{{Count: 1150}}}, "1150")
	expect.NoError(t, spend(ctx, 120))
	set(admin.Change{Shadow: true, Counts: []admin.Count{{Count: 200}}}, "")
	expect.Equal(t, "in shadow", spendAll(ctx), 500)
	set(admin.Change{Counts: []admin.Count{{Count: 1700}}}, "1700")
	expect.Equal(t, "enforced again", spendAll(ctx), 80)
	end()
	expect.Equal(t, "used", r.used("tokens"), 1700)
	expect.Equal(t, "events, also while off and in shadow", events.byPeriod(), []string{"tokens [] 1700"})
}

func TestARunningCallCrossesARenewal(t *testing.T) {
	var events usageLog
	var failure error
	plan, lookups := map[string]string{"who": "ann", "count": "100", "end": "2030-01-01T01:00:00Z"}, 0
	opts := []interceptor.Option{events.option()}
	for name := range plan {
		opts = append(opts, interceptor.WithVar(name, func(context.Context, proto.Message) (string, error) {
			if name != "end" {
				return plan[name], nil
			}
			lookups++
			return plan[name], failure
		}))
	}
	r := startAt(t, "2030-01-01T00:00:00Z", limit("tokens",
		`metered: true key: "vars.who" cost: "request.n" limit: {count_from: "int(vars.count)", resets_at: "vars.end"}`), opts...)
	ctx, end := r.hold(10)
	check := func(when string, units, wantLookups int) {
		t.Helper()
		expect.Equal(t, "units and lookups "+when, []int{spendAll(ctx), lookups}, []int{units, wantLookups})
	}
	expect.NoError(t, errors.Join(spend(ctx, 30), spend(ctx, 30)))
	expect.Equal(t, "lookups within the period", lookups, 1)

	r.advance(time.Hour)
	plan["count"], failure = "0", errors.New("down")
	check("on the former values", 40, 2)
	r.advance(time.Second)
	plan["count"], failure = "100", nil
	check("while the renewal is late", 0, 3)
	plan["who"], plan["count"], plan["end"] = "bob", "200", "2030-02-01T00:00:00Z"
	check("within the same second", 0, 3)
	r.advance(time.Second)
	check("once renewed", 200, 4)
	r.advance(time.Minute)
	check("later, when the plan may have changed", 0, 5)
	end()
	expect.Equal(t, "events", events.byPeriod(), []string{"tokens [ann] 100", "tokens [ann] 200"})
	plan["who"] = "ann"
	r.call(&request{}).limited("tokens")
}

func TestAChargeBeforeTheFirstCallHasNoPeriodEnd(t *testing.T) {
	var events usageLog
	r := startAt(t, "2030-01-01T00:00:00Z", limit("tokens", `limit: {count: 100, resets_at: "vars.end"}`), headerVar("end"), events.option())
	_, err := r.guard.Admin().Charge(t.Context(), admin.Target{Rule: "tokens"}, admin.Adjustment{ID: "c", Units: 30})
	expect.NoError(t, err)
	r.call(&request{}, "end", "2030-02-01T00:00:00Z").ok()
	expect.Equal(t, "events", events.await(t, 2), []string{"tokens [] 30", "tokens [] 1"})
	expect.Equal(t, "its end", events.all[0].PeriodEnd, time.Time{})
	expect.Equal(t, "used", r.used("tokens"), 31)
}
