package policy_test

import (
	"strings"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/policy/describe"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/rules"
)

func TestShedMistakes(t *testing.T) {
	for want, policies := range map[string][]string{
		"shed[0].name: is required":                {`shed: {}`},
		"min: is 5, which is above max (4)":        {`shed: {name: "s" min: 5 max: 4}`},
		"max: must be at most 2147483647":          {`shed: {name: "s" max: 4000000000}`},
		"an integer":                               {`shed: {name: "s" priority: "vars.plan == 'pro'"}`},
		"priority: ":                               {`shed: {name: "s" priority: "response.used"}`},
		"wait: ":                                   {`shed: {name: "s" wait: "5"}`},
		`no handler "h3"`:                          {`shed: {name: "s" on_reject: "h3"}`},
		"another rule in the same policy has this": {`shed: {name: "s"} lock: {name: "s"}`},
		"max: is unset here but 4 on test.v1.S.M0": {`shed: {name: "s" max: 4}`, `shed: {name: "s"}`},
		"min: is 2 here but 1":                     {`shed: {name: "s"}`, `shed: {name: "s" min: 2}`},
		"shadow: is true here but false":           {`shed: {name: "s"}`, `shed: {name: "s" shadow: true}`},
		"key[0]: is a number here but a string":    {`shed: {name: "s" key: "user"}`, `shed: {name: "s" key: "request.i32"}`},
	} {
		wantOne(t, strings.Join(policies, "\n"), mistakes(prototest.File(t, service(policies...)), config), want)
	}
}

func TestShedInherits(t *testing.T) {
	files := prototest.File(t, messages+`service S {
		option (protoguard.v1.service) = {store: "sql" on_reject: "h1" shed: {name: "gpu" priority: "request.i32" key: "vars.plan" min: 2 max: 9}};
		rpc Inherits(Req) returns (stream Res);
		rpc Drops(Req) returns (Res) { option (protoguard.v1.method).disable_rules = "gpu"; }
		rpc Adds(Req) returns (Res);
	}`)
	withFile := config
	withFile.PolicyFiles = []rules.PolicyFile{{Name: "p.txtpb", Content: []byte(
		`entry { selector: "test.v1.S.Adds" policy { shed { name: "db" wait: "0s" shadow: true key: "metadata['x']" } } }`)}}
	set := compileFiles(t, files, withFile)
	expect.Equal(t, "a method without rules", set.Plan("/test.v1.S/Drops"), nil)

	gpu := set.Plan("/test.v1.S/Inherits").Sheds[0]
	expect.Equal(t, "defaults", []any{gpu.Store, gpu.OnReject, gpu.Wait}, []any{"", "h1", time.Second})
	priority, _, err := gpu.Place(&call{request: prototest.Message(t, files, "test.v1.Req", "i32: -3")})
	expect.NoError(t, err)
	expect.Equal(t, "the priority", priority, -3)

	var facts []string
	for _, rule := range describe.Plan(set.Plan("/test.v1.S/Adds"), strings.TrimSpace) {
		facts = append(facts, rule.Kind+" "+rule.Name+": "+strings.Join(rule.Facts, "; "))
	}
	expect.Equal(t, "the description", facts, []string{
		"shed db: Each replica finds how many calls may run at once; A fair share for each: metadata['x']; A call does not wait; Counted, but not enforced; Refusals are answered by h1",
		"shed gpu: Each replica finds how many calls may run at once, from 2 to 9; Priority: request.i32; A fair share for each: vars.plan; A call waits up to 1s; Refusals are answered by h1",
	})
	expect.Equal(t, "a shadow rule's headers", len(set.Plan("/test.v1.S/Adds").Headers), 0)
}
