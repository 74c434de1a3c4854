package policy_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func inZone(zone string) string {
	return fmt.Sprintf(`rate_limit: {name: "r" limit: {count: 1, calendar: CALENDAR_MONTH, time_zone: %q}}`, zone)
}

func TestSpellingsOfAZone(t *testing.T) {
	for text, want := range map[string]string{
		"": "UTC", "utc": "UTC", "Asia/Kathmandu": "Asia/Kathmandu", " europe/BERLIN\u00a0": "Europe/Berlin",
		"America / New York": "America/New_York", "Etc/GMT-2": "Etc/GMT-2",
	} {
		l := compile(t, inZone(text)).limit(0).Limits[0]
		expect.Equal(t, text, fmt.Sprint(l.Location, " ", l.Period, " ", l.Per), want+" month 0s")
	}
}

func TestPeriodEnd(t *testing.T) {
	var policies []string
	for _, expression := range []string{"vars.plan", "request.at", "request.extra.end", "request.nick", "timestamp(int(vars.plan))"} {
		policies = append(policies, fmt.Sprintf(`rate_limit: {name: "r" limit: {count: 1, resets_at: %q}}`, expression))
	}
	f := compile(t, policies...)
	end := time.Date(2030, 1, 31, 0, 0, 0, 0, time.UTC)
	for _, c := range []struct {
		method                 int
		plan, request, failure string
	}{
		{0, "2030-01-31T00:00:00Z", "", ""},
		{0, "2030-01-31T05:45:00.000+05:45", "", ""},
		{0, " 2030-01-31 00:00:00z\n", "", ""},
		{0, "", "", "the value is empty"},
		{0, "2030-01-31", "", "not a time in RFC 3339"},
		{0, "2030-01-31T00:00:00", "", "not a time in RFC 3339"},
		{0, "2030-02-30T00:00:00Z", "", "not a time in RFC 3339"},
		{0, "1896048000", "", "not a time in RFC 3339"},
		{0, time.Time{}.Format(time.RFC3339), "", "the time is unset"},
		{1, "", "at: {seconds: 1896048000}", ""},
		{1, "", "", "the time is unset"},
		{1, "", "at: {}", "the time is unset"},
		{2, "", `extra: {fields: {key: "end" value: {string_value: "2030-01-31T00:00:00Z"}}}`, ""},
		{2, "", `extra: {fields: {key: "end" value: {number_value: 1896048000}}}`, "neither a timestamp nor a string"},
		{3, "", "", "the time is unset"},
		{4, "1896048000", "", ""},
		{4, "0", "", "the time is unset"},
	} {
		call := f.call(c.request)
		call.plan = c.plan
		got, err := f.limit(c.method).Limits[0].PeriodEnd(call)
		failure, failed := errors.AsType[*expr.EvalError](err)
		if c.failure == "" && !got.Equal(end) || c.failure != "" && (!failed || failure.Field != "limit[0].resets_at" || !strings.Contains(failure.Reason, c.failure)) {
			t.Errorf("%+v: got %v, %v", c, got, err)
		}
	}
	expect.Equal(t, "what a stream must wait for", []policy.Reads{f.plans[0].Reads, f.plans[1].Reads}, []policy.Reads{{Vars: true}, {Request: true}})
}
