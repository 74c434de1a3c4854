package policy_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

func quota(limitFields, ruleFields string) string {
	return fmt.Sprintf(`rate_limit: {name: "r" limit: {count: 1 %s} %s}`, limitFields, ruleFields)
}

const monthly = "calendar: CALENDAR_MONTH "

func TestMistakesInBilling(t *testing.T) {
	var labels string
	for i := range 17 {
		labels += fmt.Sprintf(`labels: {key: "l%d" value: "user"} `, i)
	}
	for text, want := range map[string]string{
		quota(monthly, `spend: "1"`):                                               "spend: needs metered: true",
		quota(monthly, `metered: true spend: "'one'"`):                             "spend: ",
		quota(monthly, labels):                                                     "can have 16 labels",
		quota(monthly, `labels: {key: "Model Name" value: "user"}`):                `"Model Name" is no name for a label`,
		quota(monthly, `labels: {key: "model" value: "request.none"}`):             "labels.model: ",
		quota(monthly, `labels: {key: "model" value: "response"}`):                 "labels.model: ",
		quota(monthly+`starts_at: "vars.plan"`, ""):                                "starts_at: needs resets_at",
		quota(`per: "1h" overage_from: "5"`, ""):                                   "overage_from: is for the rule's longest limit",
		quota(`per: "1h" notify_at: 80`, ""):                                       "notify_at: is for the rule's longest limit",
		quota(monthly+`notify_at: 80`, "limit: {count: 9 resets_at: 'vars.plan'}"): "notify_at: is for the rule's longest limit",
		quota(monthly+`notify_at: [0, 80]`, ""):                                    "0 is no share in percent",
		quota(monthly+`notify_at: 1001`, ""):                                       "1001 is no share in percent",
		quota(monthly+strings.Repeat("notify_at: 1 ", 17), ""):                     "can have 16 thresholds",
		quota(monthly+`overage_from: "5"`, "prefetch: 10"):                         "remove prefetch",
	} {
		found := mistakes(prototest.File(t, service(text)), config)
		if !strings.Contains(fmt.Sprint(found), want) || found[0].Line == 0 {
			t.Errorf("%s\ngot:  %v\nwant: %s", text, found, want)
		}
	}
}

func TestBillingOptionsAreEvaluated(t *testing.T) {
	f := compile(t, quota(`resets_at: "request.at" starts_at: "vars.plan" overage_from: "2 * 3" notify_at: [100, 80, 100]`,
		`labels: {key: "price" value: "25"} labels: {key: "who" value: "user"}`))
	r, call := f.limit(0), f.call("at: {seconds: 1896048000}")
	call.user, call.plan = "ann", "2030-01-01T00:00:00Z"
	l := r.Limits[0]
	end := must(l.PeriodEnd(call))
	expect.Equal(t, "thresholds", r.NotifyAt, []int64{80, 100})
	expect.Equal(t, "labels", must(r.LabelValues(call)), map[string]string{"price": "25", "who": "ann"})
	expect.Equal(t, "overage", must(l.Overage(call)), 6)
	expect.Equal(t, "the period", end.Sub(must(l.PeriodStart(call, end))), 30*24*time.Hour)

	call.plan = "2030-01-31T00:00:00Z"
	if _, err := l.PeriodStart(call, end); !strings.Contains(fmt.Sprint(err), "does not start before resets_at") {
		t.Errorf("a period of no length: %v", err)
	}
}

func TestLabelsInAPolicyFile(t *testing.T) {
	files := shop(t)
	labelled := func(labels string) policy.Config {
		return withPolicies(config, entry("plain.v1.Health.Check", quota(monthly, "\n"+labels)))
	}
	set := compileFiles(t, files, labelled(`labels { key: "a" value: "user" } labels: [{key: "b", value: "request.service"}]`))
	for _, plan := range set.Plans() {
		if plan.FullMethod == "/plain.v1.Health/Check" {
			expect.Equal(t, "labels", plan.RateLimits[0].Labels, map[string]string{"a": "user", "b": "request.service"})
		}
	}
	expectMistakes(t, files, labelled(`labels { key: "a" value: "request.none" }`), `a:2:…labels.a: …has no field "none"…`)
	expectMistakes(t, files, labelled(`labels { model: "user" }`), `a:2:10: write a name and its value as { key: "model" value: "..." }`)
	expectMistakes(t, files, labelled(`labels: "user"`), `a:2:…labels…`)
}
