package policy_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

// each maps a plan's rules to text.
func each(plan *policy.Plan, show func(*policy.Rule) string) string {
	if plan == nil {
		return "no plan"
	}
	var texts []string
	for _, r := range plan.RateLimits {
		texts = append(texts, show(&r.Rule))
	}
	if plan.Idempotency != nil {
		texts = append(texts, show(&plan.Idempotency.Rule))
	}
	for _, l := range plan.Locks {
		texts = append(texts, show(&l.Rule))
	}
	return strings.Join(texts, " ")
}

func named(name string) string { return fmt.Sprintf(`rate_limit: {name: %q %s}`, name, oneLimit) }

func TestInheritance(t *testing.T) {
	set := compileFiles(t, prototest.Files(t, map[string]string{
		"base.proto": prototest.Header + `
			option (protoguard.v1.file) = {` + named("base-file") + named("other") + `};
			service Root { option (protoguard.v1.service) = {` + named("root") + named("gone") + ` disabled: true}; }
			service Base { option (protoguard.v1.service) = {extends: "test.v1.Root" disable_rules: ["gone", "other"] ` + named("base") + `}; }`,
		"off.proto": prototest.Header + `import "test.proto";
			option (protoguard.v1.file).disabled = true;
			service OffFile { rpc M(Req) returns (Res) { option (protoguard.v1.method) = {` + named("x") + `}; } }`,
		"test.proto": prototest.Header + `import "base.proto";` + messages + `
			option (protoguard.v1.file) = {` + named("file") + `};
			service S {
				option (protoguard.v1.service) = {extends: ".test.v1.Base" idempotency: {} lock: {name: "z"}};
				rpc All(Req) returns (Res) { option (protoguard.v1.method).lock = {name: "a"}; }
				rpc Replaced(Req) returns (Res) { option (protoguard.v1.method) = {` + named("file") + ` lock: {name: "root"}}; }
				rpc Fewer(Req) returns (Res) { option (protoguard.v1.method) = {disable_rules: ["base", "idempotency", "z"]}; }
				rpc None(Req) returns (Res) { option (protoguard.v1.method) = {disable_rules: ["file", "root", "base", "idempotency", "z"]}; }
				rpc Off(Req) returns (Res) { option (protoguard.v1.method) = {disabled: true ` + named("x") + `}; }
				rpc Stream(stream Req) returns (Res);
			}
			service OffService {
				option (protoguard.v1.service).disabled = true;
				rpc M(Req) returns (Res) { option (protoguard.v1.method) = {` + named("x") + `}; }
			}`,
	}), config)
	for method, want := range map[string]string{
		"S/All":        "file@file root@base base@base idempotency@service a@method z@service",
		"S/Replaced":   "base@base file@method idempotency@service root@method z@service",
		"S/Fewer":      "file@file root@base",
		"S/Stream":     "file@file root@base base@base z@service",
		"S/None":       "no plan",
		"S/Off":        "no plan",
		"S/Unknown":    "no plan",
		"OffService/M": "no plan",
		"OffFile/M":    "no plan",
	} {
		if got := each(set.Plan("/test.v1."+method), func(r *policy.Rule) string { return r.Name + "@" + string(r.Level) }); got != want {
			t.Errorf("%s: got %s, want %s", method, got, want)
		}
	}
	got := each(set.Plan("/test.v1.S/Stream"), func(r *policy.Rule) string { return r.DeclaredIn })
	if want := "test.proto test.v1.Root test.v1.Base test.v1.S"; got != want {
		t.Errorf("declared in %s, want %s", got, want)
	}
}

func TestStoreAndHandlerPrecedence(t *testing.T) {
	stores := []string{"a", "b", "c", "d", "e"} // file, base, service, method, rule
	config := policy.Config{RateLimitStores: stores, Handlers: stores}
	for nearest := -1; nearest < len(stores); nearest++ {
		set, want := make([]any, len(stores)), ""
		for i, name := range stores {
			if set[i] = ""; i <= nearest {
				set[i], want = fmt.Sprintf("store: %q on_reject: %q", name, name), name
			}
		}
		r := compileFiles(t, prototest.File(t, messages+fmt.Sprintf(`
			option (protoguard.v1.file) = {%[1]s rate_limit: {name: "r" `+oneLimit+` %[5]s}};
			service Base { option (protoguard.v1.service) = {%[2]s}; }
			service S {
				option (protoguard.v1.service) = {extends: "test.v1.Base" %[3]s};
				rpc M(Req) returns (Res) { option (protoguard.v1.method) = {%[4]s}; }
			}`, set...)), config).Plans()[0].RateLimits[0]
		if r.Store != want || r.OnReject != want {
			t.Errorf("store %q and handler %q, want %q", r.Store, r.OnReject, want)
		}
	}
}

func TestDefaultsAndExplicitZero(t *testing.T) {
	f := compile(t,
		limit(`message: "rule" limit: {count: 0, per: "1 D", message: "own"}`)+`idempotency: {} lock: {name: "l"}`,
		limit(`wait: "0s" key: ["user", "method"] algorithm: ALGORITHM_LEAKY_BUCKET`)+`idempotency: {wait: "0s"} lock: {name: "l" wait: "0s"}`)
	r, i, l := f.limit(0), f.plans[0].Idempotency, f.plans[0].Locks[0]
	if r.Algorithm != protoguardv1.Algorithm_ALGORITHM_FIXED_WINDOW || r.OnStoreError != protoguardv1.OnStoreError_ON_STORE_ERROR_LOCAL ||
		r.WaitSet || r.Outcome || r.Limits[0].Message != "rule" || r.Limits[1].Message != "own" || r.Limits[1].Per != 24*time.Hour {
		t.Errorf("rate limit: %+v", r)
	}
	if i.TTL != 24*time.Hour || i.Wait != 10*time.Second || i.Timeout != time.Minute || i.Lease != 10*time.Second {
		t.Errorf("idempotency: %+v", i)
	}
	if l.Permits != 1 || l.Wait != 10*time.Second || l.Lease != 10*time.Second {
		t.Errorf("lock: %+v", l)
	}
	if p := f.plans[1]; !f.limit(1).WaitSet || f.limit(1).Wait != 0 || p.Idempotency.Wait != 0 || p.Locks[0].Wait != 0 {
		t.Error(`"0s" was taken for unset`)
	}
	want := "name: \"r\"\nkey: [\"user\", \"method\"]\nlimit: {count: 1, per: \"1s\"}\nalgorithm: ALGORITHM_LEAKY_BUCKET\nwait: \"0s\""
	if got := f.limit(1).Source; got != want {
		t.Errorf("source:\n%s\nwant:\n%s", got, want)
	}
}

func TestWhatAStreamReads(t *testing.T) {
	for fields, want := range map[string]policy.Reads{
		`key: "client_ip"`:                          {},
		`key: "request.from"`:                       {Request: true},
		`key: "request.from" each_message: true`:    {},
		`allow: {key: "request.from" values: "x"}`:  {Request: true},
		`when: "vars.plan == ''"`:                   {Vars: true},
		`cost: "9" final_cost: "response.used"`:     {Response: true},
		`when: "['a'].all(request, request != '')"`: {},
	} {
		set := compileFiles(t, prototest.File(t, messages+`service S {
			option (protoguard.v1.service) = {idempotency: {} `+limit(fields)+`};
			rpc Stream(stream Req) returns (stream Res);
			rpc Unary(Req) returns (Res);
		}`), config)
		if got := set.Plan("/test.v1.S/Stream").Reads; got != want {
			t.Errorf("%s: reads %+v, want %+v", fields, got, want)
		}
		if set.Plan("/test.v1.S/Unary").RateLimits[0].EachMessage {
			t.Errorf("%s: a unary method's limit is charged for each message", fields)
		}
	}
}
