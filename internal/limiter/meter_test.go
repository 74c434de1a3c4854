package limiter_test

import (
	"errors"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/ratelimit"
)

func TestAMeterSpendsGrantsAndLeavesOtherChecksAlone(t *testing.T) {
	ctx, now := t.Context(), time.Date(2031, 5, 20, 12, 0, 0, 0, time.UTC)
	june := time.Date(2031, 6, 1, 0, 0, 0, 0, time.UTC)
	l := ratelimit.New(nil, ratelimit.Options{Now: func() time.Time { return now }})
	calls := &ratelimit.Rule{Name: "calls", Limits: []ratelimit.Limit{{Count: 9, Per: time.Hour}}}
	prepaid := &ratelimit.Rule{Name: "prepaid", Limits: []ratelimit.Limit{{Count: 500, Per: time.Minute}, {Calendar: ratelimit.CalendarMonth}}}
	_, err := l.Adjust(ctx, prepaid, "k", ratelimit.Adjustment{ID: "a", Kind: ratelimit.Grant, Units: 70})
	expect.NoError(t, err)

	d, err := l.Take(ctx, ratelimit.Check{Rule: calls, Cost: 3, Reserve: true}, ratelimit.Check{Rule: prepaid, Key: "k", Cost: 4000, Metered: true})
	expect.NoError(t, err)
	expect.Equal(t, "before the settlement", d.Charges(), nil)
	expect.NoError(t, d.Settle(ctx, 2))
	expect.Equal(t, "after it", d.Charges(), []ratelimit.FinalCharge{{Units: 2, PeriodEnd: now.Add(time.Hour), Time: now}})

	m := d.Results[1].Meter
	for _, tc := range []struct {
		units int64
		want  string
	}{{60, "drawn"}, {11, "refused"}, {6, "reserved"}, {4, "drawn"}, {1, "refused"}} {
		next, err := m.Spend(ctx, tc.units)
		expect.NoError(t, err)
		got := "drawn"
		if next != nil {
			got = map[bool]string{true: "reserved", false: "refused"}[next.Allowed]
		}
		expect.Equal(t, "the Spend", got, tc.want)
	}
	_, err = m.Spend(ctx, -1)
	expect.Equal(t, "negative units", errors.Is(err, ratelimit.ErrInvalid), true)
	expect.NoError(t, errors.Join(m.Close(ctx), m.Close(ctx)))
	expect.Equal(t, "the meter's charges", m.Charges(), []ratelimit.FinalCharge{{Check: 1, Units: 70, PeriodEnd: june, Time: now}})
	expect.Equal(t, "a second time", m.Charges(), nil)
	_, err = m.Spend(ctx, 0)
	expect.Equal(t, "after Close", err, ratelimit.ErrMeterClosed)
}

func TestChargesOfACancelledCallAndOfAdjustments(t *testing.T) {
	ctx, now := t.Context(), time.Date(2031, 5, 20, 12, 0, 0, 0, time.UTC)
	l := ratelimit.New(nil, ratelimit.Options{Now: func() time.Time { return now }})
	rule := &ratelimit.Rule{Name: "a", Limits: []ratelimit.Limit{{Count: 9, Per: time.Hour}}}
	d, err := l.Allow(ctx, rule, "")
	expect.NoError(t, err)
	expect.Equal(t, "charges", len(d.Charges()), 1)
	expect.NoError(t, d.Cancel(ctx))
	expect.Equal(t, "after Cancel", d.Charges(), nil)

	// The first opens the window, and the second closes it.
	for i, kind := range []ratelimit.AdjustmentKind{ratelimit.Charge, ratelimit.Refund} {
		done, err := l.Adjust(ctx, rule, "", ratelimit.Adjustment{ID: "ab"[i:], Kind: kind, Units: 5})
		expect.NoError(t, err)
		expect.Equal(t, "its time and period", []time.Time{done.Time, done.PeriodEnd}, []time.Time{now, now.Add(time.Hour)})
	}
}

func TestAMeterInAStoreOfOnesOwn(t *testing.T) {
	ctx, l := t.Context(), ratelimit.New(newMapStore(), ratelimit.Options{})
	rule := &ratelimit.Rule{Name: "a", Limits: []ratelimit.Limit{{Count: 100, Per: time.Hour}}}
	for _, want := range []int64{70, 100} {
		d, err := l.Take(ctx, ratelimit.Check{Rule: rule, Cost: 40, Metered: true})
		expect.NoError(t, err)
		for range 70 {
			_, err := d.Results[0].Meter.Spend(ctx, 1)
			expect.NoError(t, err)
		}
		expect.NoError(t, d.Results[0].Meter.Close(ctx))
		result, err := l.Inspect(ctx, rule, "")
		expect.NoError(t, err)
		expect.Equal(t, "used", result.Limits[0].Used, want)
	}
}
