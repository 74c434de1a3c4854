package policy_test

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"

	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

// viaCEL is an expression of the same value that only CEL can evaluate.
func viaCEL(expression string) string { return "[" + expression + "][0]" }

func randomCall(f fixture, random *rand.Rand) *call {
	pick := func(options ...string) string { return options[random.IntN(len(options))] }
	var request string
	for _, options := range [][]string{
		{`from: "a"`, `from: "é\0"`, `from: "` + strings.Repeat("x", 300) + `"`}, {`to: "a"`, `to: "b"`},
		{"i32: -7", "i32: 2"}, {"i64: -9223372036854775808", "i64: 2"}, {"u32: 4294967295"}, {"u64: 18446744073709551615", "u64: 3"},
		{"flag: true"}, {`blob: "\xff"`}, {"f32: 0.1", "f32: -0", "f32: 3"}, {"f64: nan", "f64: 1e300", "f64: -inf"},
		{"plan: PLAN_PRO", "plan: -5"}, {"address: {}", `address: {city: "c" next: {zip: 4}}`},
		{`ids: ["b", "a", "b", ""]`}, {"numbers: [-1, 0]"}, {"addresses: [{}, {zip: 1}]"}, {"plans: [PLAN_PRO, 9]"},
		{`labels: [{key: "k" value: "v"}, {key: "" value: ""}, {key: "z"}]`}, {"by_zip: [{key: -1 value: {zip: 1}}, {key: 2}]"},
		{`note: ""`}, {`phone: "1"`, `post: {city: "p"}`},
	} {
		request += pick(append(options, "")...) + " "
	}
	c := f.call(request)
	c.ip, _ = netip.ParseAddr(pick("", "192.0.2.1", "::ffff:192.0.2.1", "2001:db8::1", "fe80::1%eth0"))
	c.user, c.plan, c.message = pick("", "a"), pick("", "pro"), pick("", "no")
	c.headers = map[string]string{pick("x-key", "other"): "v"}
	c.code = uint32(random.IntN(2) * 16)
	c.response = f.response(pick("", "sent: true used: 5 delta: -1", "used: 18446744073709551615 delta: 3"))
	return c
}

func TestDirectEvaluationEqualsCEL(t *testing.T) {
	type use struct {
		option      string
		expressions []string
		evaluate    func(*policy.Plan, *call) string
	}
	show := func(v any, err error) string { return fmt.Sprintf("%#v %v", v, err) }
	for _, u := range []use{
		{limit("key: %q"), strings.Fields(`request request.from request.i32 request.i64 request.u32 request.u64 request.flag
			request.blob request.f32 request.f64 request.plan request.address request.address.city request.address.next.zip
			request.ids request.numbers request.addresses request.labels request.by_zip request.plans request.note request.phone
			request.post.city client_ip user .user metadata["X-Key"] metadata.other vars.plan vars["plan"] "text" b"x" 1 -1 2u 0.5 true
			NOT_FOUND Plan.PLAN_PRO [] [request.from,client_ip,request.numbers] request.from==request.to request.flag?1:2`),
			func(p *policy.Plan, c *call) string { return show(p.RateLimits[0].Key(c)) }},
		{limit("count_if: %q"), strings.Fields(`request.flag response.sent false status.code==UNAUTHENTICATED status.code!=OK
			status.message=="no" user!="" request.plan==Plan.PLAN_PRO request.i32==request.i64 client_ip=="2001:db8::1"`),
			func(p *policy.Plan, c *call) string { return show(p.RateLimits[0].FinalCost(c, 1)) }},
		{limit("final_cost: %q"), strings.Fields(`response.used response.delta request.u32 request.plan status.code 3
			vars.plan=="pro"?1:0 response.sent?-1:user!=""?Plan.PLAN_PRO:7`),
			func(p *policy.Plan, c *call) string { return show(p.RateLimits[0].FinalCost(c, 1)) }},
		{`lock: {name: "l%%d" key: "user" for_each: %q}`, strings.Fields(`request.ids request.numbers request.addresses request.plans
			[request.from,request.to] [client_ip] []`),
			func(p *policy.Plan, c *call) string { return show(p.Locks[0].Keys(c)) }},
	} {
		var policies []string
		for i, e := range u.expressions {
			for _, text := range []string{e, viaCEL(e)} {
				policies = append(policies, strings.Replace(fmt.Sprintf(u.option, text), "%d", fmt.Sprint(i), 1))
			}
		}
		f, random := compile(t, policies...), rand.New(rand.NewPCG(1, 2))
		for i, e := range u.expressions {
			if policy.UsesCEL(f.plans[2*i]) || !policy.UsesCEL(f.plans[2*i+1]) {
				t.Errorf("%s is not evaluated in both ways", e)
			}
		}
		for range 60 {
			c := randomCall(f, random)
			for i, e := range u.expressions {
				if direct, cel := u.evaluate(f.plans[2*i], c), u.evaluate(f.plans[2*i+1], c); direct != cel {
					t.Fatalf("%s gives %s, but CEL gives %s for %+v", e, direct, cel, c)
				}
			}
		}
	}
}

// generated compiles rules on a generated message's twin from a descriptor set.
func generated(t testing.TB, policy string) *policy.Plan {
	t.Helper()
	files := prototest.Files(t, map[string]string{"health.proto": `
		syntax = "proto3"; package grpc.health.v1; import "protoguard/v1/policy.proto";
		message HealthCheckRequest { string service = 1; string added_later = 2; }
		service S { rpc M(HealthCheckRequest) returns (HealthCheckRequest) { option (protoguard.v1.method) = {` + policy + `}; } }`})
	return compileFiles(t, files, config).Plans()[0]
}

func generatedCall() *call {
	c := from("2001:db8::1")
	c.request, c.user, c.plan = &grpc_health_v1.HealthCheckRequest{Service: "orders"}, "ann", "pro"
	c.headers = map[string]string{"x-key": "k"}
	return c
}

func TestGeneratedMessagesAgainstOtherDescriptors(t *testing.T) {
	for _, wrap := range []func(string) string{strings.Clone, viaCEL} {
		r := generated(t, keyed(wrap("request.service"))).RateLimits[0]
		if got, want := must(r.Key(generatedCall())), must(r.KeyFromText("orders")); got != want {
			t.Errorf("key %q, want %q", got, want)
		}
		if _, err := r.Key(&call{request: wrapperspb.String("x")}); err == nil || !strings.Contains(err.Error(), "not of the method's type") {
			t.Errorf("with another message: %v", err)
		}
		if _, err := generated(t, keyed(wrap("request.added_later"))).RateLimits[0].Key(generatedCall()); err == nil {
			t.Error("a field that the message lacks was read")
		}
		for _, c := range []*call{{}, {request: (*grpc_health_v1.HealthCheckRequest)(nil)}} {
			if got, want := must(r.Key(c)), must(r.KeyFromText("")); got != want {
				t.Errorf("key %q for a nil request, want %q", got, want)
			}
		}
	}
}

func TestWellKnownTypesAsRequests(t *testing.T) {
	files := prototest.File(t, `import "google/protobuf/wrappers.proto"; import "google/protobuf/empty.proto";
		service S { rpc M(google.protobuf.StringValue) returns (google.protobuf.Empty) {
			option (protoguard.v1.method) = {idempotency: {key: "request"}};
		} }`)
	i, c := compileFiles(t, files, config).Plans()[0].Idempotency, &call{request: wrapperspb.String("x")}
	if must(i.Key(c)) != must(i.KeyFromText("x")) || must(i.Fingerprint(c)) == must(i.Fingerprint(&call{})) {
		t.Error("a StringValue request is not read as its string")
	}
}

func scratch() *[64]byte { return new([64]byte) }

func TestDirectEvaluationAllocatesOnlyTheKey(t *testing.T) {
	// Built without inlining, as for a debugger, one more value leaves the stack.
	want := 1 + testing.AllocsPerRun(1, func() { scratch()[0] = 1 })
	r := generated(t, limit(`key: ["request.service", "client_ip", "user", "metadata['X-Key']", "vars.plan", "'x'", "method"]
		when: "user != ''" cost: "2" count_if: "status.code == OK"
		allow: {key: "client_ip" values: "10.0.0.0/8"} allow: {key: "user" values: "root"}`)).RateLimits[0]
	c := generatedCall()
	if n := testing.AllocsPerRun(100, func() {
		must(r.Applies(c))
		must(r.Key(c))
		must(r.FinalCost(c, must(r.Cost(c))))
	}); n != want {
		t.Errorf("%v allocations, want %v", n, want)
	}
}

func BenchmarkKey(b *testing.B) {
	for _, expression := range []string{"request.service", "client_ip", "user", "request.service.lowerAscii()", "request"} {
		b.Run(expression, func(b *testing.B) {
			r, c := generated(b, keyed(expression)).RateLimits[0], generatedCall()
			b.ReportAllocs()
			for b.Loop() {
				must(r.Key(c))
			}
		})
	}
}
