package policy_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
	"github.com/protoguard/protoguard/rules"
)

func mistakes(files *protoregistry.Files, config policy.Config) rules.Mistakes {
	_, err := policy.Compile(files, config)
	found, _ := errors.AsType[rules.Mistakes](err)
	return found
}

func wantOne(t *testing.T, subject string, found rules.Mistakes, want string) {
	t.Helper()
	if len(found) != 1 || !strings.Contains(found[0].Error(), want) {
		t.Errorf("%s\ngot:  %v\nwant: %s", subject, found, want)
	}
}

func TestEveryMistakeIsReportedAtOnce(t *testing.T) {
	limits := func(fields string) string { return `rate_limit: {name: "r" ` + fields + `}` }
	var many, periods string
	for i := range 33 {
		many += named(fmt.Sprint(i))
	}
	for i := range 9 {
		periods += fmt.Sprintf(`limit: {count: 1, per: "%ds"} `, i+1)
	}
	cases := [][2]string{
		{`rate_limit: {` + oneLimit + `}`, "rate_limit[0].name: is required"},
		{named("idempotency"), "name: is reserved"},
		{named("a\x1b"), "control character"},
		{named(strings.Repeat("n", 257)), "longer than 256"},
		{named("x") + `lock: {name: "x"}`, `rule "x": name: another rule`},
		{many, "at most 32 rate limits"},
		{limits(""), "limit: a rule needs 1 to 8 limits"},
		{limits(periods), "this one has 9"},
		{limits(`limit: {per: "1s"}`), "limit[0].count: set exactly one"},
		{limits(`limit: {count: 0, count_from: "1", per: "1s"}`), "set exactly one"},
		{limits(`limit: {count: 1}`), "limit[0].per: is required"},
		{limits(`limit: {count: 1, per: "60"}`), `"60" lacks a unit`},
		{limits(`limit: {count: 1, per: "0s"}`), "too short"},
		{limits(`limit: {count: 1, per: "1.5ms"}`), "whole number of milliseconds"},
		{limits(`limit: {count: 1, per: "3661d"}`), "the most is 3660d"},
		{limits(`limit: {count: 1000000000000001, per: "1s"}`), "count: must be at most 10^15"},
		{limits(`limit: {count: 1, per: "1s", burst: 2}`), "burst: needs algorithm"},
		{limits(`algorithm: 3 limit: {count: 0, per: "1s", burst: 2}`), "burst: has no effect"},
		{limits(`algorithm: 3 limit: {count: 1, per: "1s", burst: 1000000000000001}`), "burst: must be at most"},
		{limit(`limit: {count: 2, per: "1000ms"}`), "limit[1].per: another"},
		{limits(`limit: {count: 1, per: "1 month"}`), `limit[0].per: "1 month" has no fixed length: write it in days, such as "30d" or "365d"; or replace per with calendar: CALENDAR_MONTH`},
		{limits(`limit: {count: 1, per: "1mo"}`), "calendar: CALENDAR_MONTH"},
		{limits(`limit: {count: 1, per: "1M"}`), "calendar: CALENDAR_MONTH"},
		{limits(`limit: {count: 1, per: "Monthly"}`), "calendar: CALENDAR_MONTH"},
		{limits(`limit: {count: 1, per: "1y"}`), "calendar: CALENDAR_YEAR"},
		{limits(`limit: {count: 1, per: "year"}`), "calendar: CALENDAR_YEAR"},
		{limits(`limit: {count: 1, per: "1d", calendar: CALENDAR_DAY}`), "limit[0].calendar: set only one of per and calendar"},
		{limits(`limit: {count: 1, per: "1d", resets_at: "vars.plan"}`), "limit[0].resets_at: set only one of per and resets_at"},
		{limits(`limit: {count: 1, calendar: CALENDAR_DAY, resets_at: "vars.plan"}`), "set only one of calendar and resets_at"},
		{limits(`limit: {count: 1, per: "1d", time_zone: "UTC"}`), "limit[0].time_zone: has no effect with per"},
		{limits(`limit: {count: 1, resets_at: "vars.plan", time_zone: "UTC"}`), "time_zone: has no effect with resets_at"},
		{inZone("Europe/Berln"), `limit[0].time_zone: "Europe/Berln" is not an IANA name such as "Europe/Berlin" or "UTC"; did you mean "Europe/Berlin"?`},
		{inZone("new york"), `did you mean "America/New_York"?`},
		{inZone("Europe/Tokyo"), `did you mean "Asia/Tokyo"?`},
		{inZone("right/Asia/Tokyo"), `did you mean "Asia/Tokyo"?`},
		{inZone("Local"), "could differ between replicas"},
		{inZone("localtime"), "is not an IANA name"},
		{inZone("EST"), "is not an IANA name"},
		{inZone(" "), "is not an IANA name"},
		{inZone("+02:00"), "is an offset"},
		{inZone("UTC -5"), "is an offset"},
		{limits(`limit: {count: 1, calendar: CALENDAR_DAY} limit: {count: 2, calendar: CALENDAR_DAY, time_zone: "Asia/Tokyo"}`), "limit[1].calendar: another"},
		{limits(`limit: {count: 1, resets_at: "vars.plan"} limit: {count: 2, resets_at: "request.at"}`), "limit[1].resets_at: another"},
		{limit(`algorithm: 3 limit: {count: 1, calendar: CALENDAR_DAY, burst: 2}`), "limit[1].burst: is for a token bucket with per"},
		{limits(`algorithm: 4 limit: {count: 1, calendar: CALENDAR_DAY}`), "algorithm: has no effect"},
		{limits(`algorithm: 2 limit: {count: 1, resets_at: "vars.plan"}`), "algorithm: has no effect"},
		{limits(`limit: {count: 1, resets_at: "request.i64"}`), "must give a timestamp or a string in RFC 3339, but gives int"},
		{limits(`limit: {count: 1, resets_at: "'2030-01-31'"}`), "resets_at: the value is not a time in RFC 3339"},
		{limits(`limit: {count: 1, resets_at: "vars.end"}`), `no var "end"`},
		{limit(`metered: true count_if: "true"`), "count_if: a metered call"},
		{limit(`metered: true final_cost: "1"`), "final_cost: a metered call"},
		{limit(`metered: true algorithm: 4`), "algorithm: a leaky bucket"},
		{limit(`wait: "25h"`), "wait: \"25h\" is too long"},
		{limit(`ban: "0s"`), "ban: \"0s\" is too short"},
		{limit(`each_message: true`), "not a stream"},
		{limit(`cost: "-1"`), "cost: must be between"},
		{limit(`cost: "request.from"`), "must give an integer, but gives string"},
		{limit(`when: "user"`), "must give a bool"},
		{limit(`when: "response.sent"`), "response is not known before the handler"},
		{limit(`when: "status.code == OK"`), "status is not known before the handler"},
		{limit(`count_if: "status == OK"`), "write status.code"},
		{limit(`count_if: "status.cod == OK"`), `did you mean "status.code"?`},
		{limit(`count_if: "status.code == CANCELED"`), `did you mean "CANCELLED"?`},
		{limit(`when: "user.matches('(')"`), "invalid matches argument"},
		{limit(`store: "memroy"`), `no rate limit store "memroy" is registered; did you mean "memory"?`},
		{limit(`store: "sql"`), `no rate limit store "sql"`},
		{limit("") + `store: "sql"`, `takes the store "sql" from test.v1.S.M`},
		{limit("") + `store: "nowhere"`, `store: no store "nowhere"`},
		{limit(`on_reject: "nobody"`), `no handler "nobody"`},
		{`on_reject: "nobody"`, `no handler "nobody"`},
		{keyed(" "), "key[0]: the expression is empty"},
		{keyed("request."), "Syntax error"},
		{keyed("request.phon"), "test.v1.Req has no field \"phon\"; did you mean \"phone\"?\n | request.phon\n | .......^"},
		{keyed("request.addresses.map(a, a.ctiy)"), `test.v1.Address has no field "ctiy"; did you mean "city"?`},
		{keyed("request.byZip"), `did you mean "by_zip"?`},
		{keyed("clientIP"), `did you mean "client_ip"?`},
		{keyed("phone"), `did you mean "request.phone"?`},
		{keyed("Address"), "is a type"},
		{keyed("vars.plna"), `no var "plna" is registered with interceptor.WithVar; did you mean "plan"?`},
		{keyed("vars[user]"), "by a fixed name"},
		{keyed("metadata"), "one at a time"},
		{keyed("has(metadata.x)"), "one at a time"},
		{keyed("metadata.exists(k, true)"), "one at a time"},
		{keyed("metadata['x api']"), `no gRPC header can be named "x api"`},
		{limit(`allow: {values: "x"}`), "allow[0].key: is required"},
		{limit(`key: "user" allow: {}`), "at least one value"},
		{limit(`key: "client_ip" allow: {values: "10.0.0/8"}`), "neither an IP address nor"},
		{limit(`key: "user + client_ip" allow: {values: "10.0.0.0/8"}`), `key: "client_ip"`},
		{limit(`key: "request.i32" allow: {values: "ten"}`), `values[0]: "ten" is not an integer`},
		{limit(`key: "request.plan" allow: {values: "PRO"}`), "PLAN_UNSPECIFIED, PLAN_PRO"},
		{limit(`key: "request.ids" allow: {values: "x"}`), "must give a string"},
		{`disable_rules: "r"`, `disable_rules[0]: no inherited rule is named "r"`},
		{`extends: "test.v1.S"`, "only a service"},
		{`lock: {name: "l" for_each: "request.from"}`, "for_each: \"request.from\" must give a list"},
		{`lock: {name: "l" lease: "0s"}`, "lease: \"0s\" is too short"},
		{`lock: {name: "l" permits: 4000000000}`, "permits: must be at most"},
		{`lock: {name: "l" permits: 2 permits_from: "3"}`, "permits_from: set only one of"},
		{`lock: {name: "l" permits_from: "vars.plan"}`, "must give an integer, but gives string"},
		{`lock: {name: "l" permits_from: "-1"}`, "permits_from: must be between"},
		{`idempotency: {ttl: "1 month"}`, `rule "idempotency": ttl: "1 month" has no fixed length`},
		{`idempotency: {timeout: "-1s"}`, "is negative"},
		{`idempotency: {store_if: "status.code"}`, "must give a bool"},
	}
	var policies []string
	for _, c := range cases {
		policies = append(policies, c[0])
	}
	byMethod := map[string]rules.Mistakes{}
	for _, m := range mistakes(prototest.File(t, service(policies...)), config) {
		byMethod[m.Element] = append(byMethod[m.Element], m)
		if m.File != "test.proto" || m.Line == 0 {
			t.Errorf("no position: %v", m)
		}
	}
	for i, c := range cases {
		wantOne(t, c[0], byMethod[fmt.Sprintf("test.v1.S.M%d", i)], c[1])
	}
}

func TestMistakesAcrossDeclarations(t *testing.T) {
	shared := func(fields string) string { return `rate_limit: {name: "r" shared: true ` + fields + `}` }
	onService := func(policy, methods string) string {
		return messages + `service S { option (protoguard.v1.service) = {` + policy + `}; ` + methods + `}`
	}
	for _, c := range [][2]string{
		{service(shared(oneLimit), shared(`limit: {count: 2, per: "1s"}`)), "limit: is 2 per 1s here but 1 per 1s on test.v1.S.M0"},
		{service(shared(oneLimit), shared(oneLimit+` algorithm: 2`)), "algorithm: is"},
		{service(shared(oneLimit), shared(oneLimit)+`store: "a"`), `store: is "a" here but the default store`},
		{service(shared(oneLimit), shared(oneLimit+` shadow: true`)), "shadow: is"},
		{service(`lock: {name: "l"}`, `lock: {name: "l" permits: 2}`), "permits: is 2 here but 1"},
		{service(`lock: {name: "l"}`, `lock: {name: "l" permits_from: "request.i32"}`), "permits_from: is (request.i32) here but 1"},
		{service(`lock: {name: "l" permits_from: "request.u32"}`, `lock: {name: "l" permits_from: "request.i32"}`), "here but (request.u32)"},
		{service(shared(`limit: {count: 1, calendar: CALENDAR_DAY}`), shared(`limit: {count: 1, per: "1d"}`)), "is 1 per 1d here but 1 per day in UTC"},
		{service(shared(`limit: {count: 1, calendar: CALENDAR_DAY}`), shared(`limit: {count: 1, calendar: CALENDAR_DAY, time_zone: "Asia/Tokyo"}`)), "in Asia/Tokyo here"},
		{service(shared(`limit: {count: 1, resets_at: "vars.plan"}`), shared(`limit: {count: 1, resets_at: "request.at"}`)), "until (request.at) here"},
		{onService(limit(`each_message: true metered: true`), "rpc A(stream Req) returns (Res);"), "each_message: a metered rule"},
		{service(limit(`shared: true key: "request.from"`), limit(`shared: true key: "request.i32"`)), "key[0]: is a number here but a string"},
		{service(`lock: {name: "l"}`, `lock: {name: "l" store: "a"}`), "store: is"},
		{service(`lock: {name: "l" key: "request.from"}`, `lock: {name: "l" for_each: "request.numbers"}`), "is a number here but a string"},
		{onService(`extends: "test.v1.S"`, ""), "cycle: test.v1.S -> test.v1.S"},
		{onService(`extends: "Base"`, "") + "service Base {}", `did you mean "test.v1.Base"?`},
		{onService(limit(`ban: "1"`), ""), `test.v1.S: rule "r": ban`},
		{onService(limit(`key: "a b"`), "rpc A(Req) returns (Res); rpc B(Req) returns (Res);"), `test.v1.S.A: rule "r": key[0]: Syntax error`},
		{onService(keyed("request.from"), "rpc A(Req) returns (Res); rpc B(Res) returns (Res);"), `test.v1.S.B: rule "r": key[0]: test.v1.Res has no field`},
		{onService(limit(`each_message: true count_if: "true"`), "rpc A(stream Req) returns (Res);"), "has no outcome"},
		{onService("", "rpc A(Req) returns (stream Res) { option (protoguard.v1.method).idempotency = {}; }"), "for unary methods"},
		{`option (protoguard.v1.file) = {` + limit("") + `};`, "apply to nothing"},
	} {
		wantOne(t, strings.TrimPrefix(c[0], messages), mistakes(prototest.File(t, c[0]), config), c[1])
	}
	compile(t,
		shared(`limit: {count: 1, per: "60s"} limit: {count: 9, per: "1d"}`)+`lock: {name: "l" permits: 1 key: "request.i32"}`,
		shared(`limit: {count: 9, per: "24h"} limit: {count: 1, per: "1m"} algorithm: 1`)+`lock: {name: "l" key: "request.u64"}`,
		limit(""))
	compile(t,
		shared(`limit: {count: 1, calendar: CALENDAR_DAY} limit: {count: 9, calendar: CALENDAR_MONTH} metered: true`)+`lock: {name: "l" permits_from: "1 + 1"}`,
		shared(`limit: {count: 9, calendar: CALENDAR_MONTH} limit: {count: 1, calendar: CALENDAR_DAY, time_zone: "utc"}`)+`lock: {name: "l" permits_from: "1  + 1"}`)
}

func TestConfig(t *testing.T) {
	files := prototest.File(t, service(limit(`key: ["user", "vars.x"] store: "s" on_reject: "h"`))+`service Fine {
		rpc M(Req) returns (Res) { option (protoguard.v1.method).idempotency = {scope: "''"}; }
	}`)
	if found := mistakes(files, policy.Config{}); len(found) != 4 || !strings.Contains(found.Error(), "WithUser") {
		t.Errorf("with nothing registered: %v", found)
	}
	if plans := compileFiles(t, files, policy.Config{Offline: true}).Plans(); len(plans) != 2 {
		t.Errorf("offline: %d plans", len(plans))
	}
	if plans := compileFiles(t, files, policy.Config{Services: []string{"test.v1.Fine", "test.v1.Fine"}}).Plans(); len(plans) != 1 {
		t.Errorf("one service: %d plans", len(plans))
	}
	wantOne(t, "service", mistakes(files, policy.Config{Services: []string{"test.v1.fine"}}), `did you mean "test.v1.Fine"?`)
	wantOne(t, "prefix", mistakes(files, policy.Config{Offline: true, IPv6Prefix: 129}), "1 to 128 bits")
}

// Options from source text, as in every other test, are dynamic extensions.
func TestOptionsAsGeneratedExtensionsAndUnknownBytes(t *testing.T) {
	set := prototest.DescriptorSet(t, map[string]string{"test.proto": prototest.Header + service("")})
	method := set.GetFile()[len(set.GetFile())-1].GetService()[0].GetMethod()[0]
	newer := protowire.AppendVarint(protowire.AppendTag(nil, 99, protowire.VarintType), 1)
	for want, change := range map[string]func(*protoguardv1.Policy){
		"":                   func(*protoguardv1.Policy) {},
		"field 99 of Policy": func(p *protoguardv1.Policy) { p.ProtoReflect().SetUnknown(newer) },
		"limit[0]: this version of protoguard does not know field 99 of Limit": func(p *protoguardv1.Policy) {
			p.GetRateLimit()[0].GetLimit()[0].ProtoReflect().SetUnknown(newer)
		},
		"value 9 of Calendar": func(p *protoguardv1.Policy) {
			p.GetRateLimit()[0].Limit[0] = &protoguardv1.Limit{Count: proto.Uint64(7), Calendar: 9}
		},
		"value 9 of Algorithm":    func(p *protoguardv1.Policy) { p.GetRateLimit()[0].Algorithm = 9 },
		"value 9 of OnStoreError": func(p *protoguardv1.Policy) { p.GetRateLimit()[0].OnStoreError = 9 },
	} {
		policy := &protoguardv1.Policy{RateLimit: []*protoguardv1.RateLimit{{Name: "r", Limit: []*protoguardv1.Limit{{Count: proto.Uint64(7), Per: "1s"}}}}}
		change(policy)
		generated, unknown := &descriptorpb.MethodOptions{}, &descriptorpb.MethodOptions{}
		proto.SetExtension(generated, protoguardv1.E_Method, policy)
		unknown.ProtoReflect().SetUnknown(must(proto.Marshal(generated)))
		for _, method.Options = range []*descriptorpb.MethodOptions{generated, unknown} {
			files := must(protodesc.NewFiles(set))
			if want != "" {
				wantOne(t, want, mistakes(files, config), want)
			} else if got := compileFiles(t, files, config).Plans()[0].RateLimits[0].Limits[0].Count; got != 7 {
				t.Errorf("count %d, want 7", got)
			}
		}
	}
}
