package compat_test

import (
	"testing"
	"time"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

const tooCostly = "COST_EXCEEDS_LIMIT"

func overriddenMethods(r release) rig.Methods {
	closed := limit(`key: "request.phone" limit: {count: 0 per: "1h"}`)
	methods := rig.Methods{"Send": closed, "Open": closed}
	if r.has(second) {
		methods["Month"] = `rate_limit: {name: "month" limit: {count: 0 calendar: CALENDAR_MONTH}}`
		methods["Busy"] = `rate_limit: {name: "busy" key: "request.phone" track_top: true limit: {count: 3 per: "1h"}}`
	}
	return methods
}

func phone(number string) *rig.Request { return &rig.Request{Phone: number} }

func count(n int64) []admin.Count { return []admin.Count{{Count: n}} }

func writeOverrides(c *capture) {
	d := c.start("overrides", overriddenMethods(c.release), 0)
	d.admin(nil, "SetOverride", admin.Target{Rule: "quota", Key: []string{"counted"}}, admin.Change{Counts: count(2), For: time.Hour, Note: `a "sale"`})
	d.admin(nil, "SetOverride", admin.Target{Rule: "quota", Method: "Send", Key: []string{"shadowed"}}, admin.Change{Shadow: true})
	d.admin(nil, "SetOverride", quota("Open"), admin.Change{Off: true})
	if c.release.has(second) {
		d.admin(nil, "SetOverride", admin.Target{Rule: "month"}, admin.Change{Counts: count(1)})
		d.admin(nil, "SetOverride", admin.Target{Rule: "busy"}, admin.Change{Counts: count(2), Trial: true})
		d.pass(1, "Busy", phone("quiet"))
		d.pass(3, "Busy", phone("loud"))
		d.Call("Busy", phone("loud")).Is(rig.Limited)
		d.admin(&c.Top, "Top", "busy", admin.TopOptions{})
	}
	d.admin(&c.Overrides, "Overrides")
}

func TestOverrides(t *testing.T) {
	eachRelease(t, first, func(t *testing.T, u *upgrade) {
		r := u.start("overrides", overriddenMethods(u.release))
		listed, err := r.Guard.Admin().Overrides(t.Context())
		expect.NoError(t, err)
		if len(listed) != len(u.Overrides) || len(listed) < 3 {
			t.Fatalf("listed %+v, want %+v", listed, u.Overrides)
		}
		for i, want := range u.Overrides {
			expectAbout(t, "its time", listed[i].For, want.For)
			listed[i].For = want.For
			expect.Equal(t, "an override", listed[i], want)
		}

		r.Call("Send", phone("other")).Is(tooCostly)
		r.Call("Send", phone("shadowed")).Is(rig.OK)
		r.Call("Open", phone("other")).Is(rig.OK)
		for _, outcome := range []string{rig.OK, rig.OK, rig.Limited} {
			r.Call("Send", phone("counted")).Is(outcome)
		}
		if u.release.has(second) {
			r.Call("Month", call).Is(rig.OK)
			r.Call("Month", call).Is(rig.Limited)
		}
	})
}

func TestTrialsAndBusiestKeys(t *testing.T) {
	eachRelease(t, second, func(t *testing.T, u *upgrade) {
		r := u.start("overrides", overriddenMethods(u.release))
		ops := r.Guard.Admin()
		top, err := ops.Top(t.Context(), "busy", admin.TopOptions{})
		expect.NoError(t, err)
		expect.Equal(t, "units charged", top.Charged.Total, 4)
		expect.Equal(t, "charged", top.Charged, u.Top.Charged)
		expect.Equal(t, "refused", top.Refused, u.Top.Refused)
		expect.Equal(t, "refused by the trial", top.Trials[0].Refused, u.Top.Trials[0].Refused)

		// The trial goes on with its tally and its counters, and changes no answer.
		r.Call("Busy", phone("quiet")).Is(rig.OK)
		r.Call("Busy", phone("quiet")).Is(rig.OK)
		trial, err := ops.Trial(t.Context(), admin.Target{Rule: "busy"})
		expect.NoError(t, err)
		expect.Equal(t, "allowed and refused", []int64{trial.Tally.Allowed, trial.Tally.Refused}, []int64{3 + 1, 2 + 1})

		_, _, err = ops.PromoteTrial(t.Context(), trial.ID, 0)
		expect.NoError(t, err)
		for _, outcome := range []string{rig.OK, rig.OK, rig.Limited} {
			r.Call("Busy", phone("new")).Is(outcome)
		}
	})
}
