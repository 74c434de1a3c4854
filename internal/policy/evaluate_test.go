package policy_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/protoguard/protoguard/internal/expr"
)

func TestWhenAndAllowlists(t *testing.T) {
	f := compile(t,
		limit(`key: "client_ip" allow: {values: ["10.0.0.0/8", " 2001:DB8::1", "::ffff:192.0.2.0/120"]}`),
		limit(`key: "request.plan" when: "!request.flag" allow: {values: "PLAN_PRO"} allow: {key: "request.u32" values: "7"} allow: {key: "request.from" values: "Ann"}`))
	for ip, want := range map[string]bool{
		"10.1.2.3": false, "::ffff:10.1.2.3": false, "11.0.0.1": true, "192.0.2.9": false, "2001:db8::1": false, "2001:db8::2": true,
	} {
		if got := must(f.limit(0).Applies(from(ip))); got != want {
			t.Errorf("%s: applies is %v", ip, got)
		}
	}
	if !must(f.limit(0).Applies(&call{})) {
		t.Error("a caller without an address is exempt")
	}
	for request, want := range map[string]bool{
		"": true, "flag: true": false, "plan: PLAN_PRO": false, "u32: 7": false, "u32: 8": true, `from: "Ann"`: false, `from: "ann"`: true,
	} {
		if got := must(f.limit(1).Applies(f.call(request))); got != want {
			t.Errorf("%s: applies is %v", request, got)
		}
	}
}

func TestLimitResolve(t *testing.T) {
	f := compile(t, limit(`key: "user" limit: {count_from: "vars.plan == 'pro' ? 9223372036854775807 : 5" per: "1m" allow: {values: "root"}}`))
	fixed, tiered := f.limit(0).Limits[0], f.limit(0).Limits[1]
	if fixed.Varies || !tiered.Varies {
		t.Error("Varies is wrong")
	}
	for want, c := range map[string]*call{"5 false <nil>": {}, "1000000000000000 false <nil>": {plan: "pro"}, "0 true <nil>": {user: "root"}} {
		if got := fmt.Sprint(tiered.Resolve(c)); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
		if got := fmt.Sprint(fixed.Resolve(c)); got != "1 false <nil>" {
			t.Errorf("the other limit gives %s", got)
		}
	}
}

func TestOutcomes(t *testing.T) {
	f := compile(t,
		limit(`count_if: "response.sent"`)+`idempotency: {}`,
		limit(`count_if: "status.code == OK" final_cost: "response.delta"`)+`idempotency: {store_if: "1 / response.delta > 0"}`,
		limit(`count_if: "1 / response.delta > 0"`))
	for _, c := range []struct {
		method   int
		code     uint32
		response string
		want     int64
		fails    bool
	}{
		{0, 0, "sent: true", 7, false},
		{0, 0, "", 0, false},
		{0, 13, "sent: true", 0, false},
		{1, 0, "delta: 30", 30, false},
		{1, 5, "delta: 30", 0, false},
		{1, 0, "delta: -1", 7, true},
		{2, 0, "", 7, true},
	} {
		got, err := f.limit(c.method).FinalCost(&call{code: c.code, response: f.response(c.response)}, 7)
		if got != c.want || (err != nil) != c.fails {
			t.Errorf("%+v: got %d, %v", c, got, err)
		}
	}
	var dropped []uint32
	for code := range uint32(17) {
		if !must(f.plans[0].Idempotency.StoreIf(&call{code: code})) {
			dropped = append(dropped, code)
		}
	}
	if fmt.Sprint(dropped) != "[7 8 10 14 16]" {
		t.Errorf("results are dropped for codes %v", dropped)
	}
	if must(f.plans[1].Idempotency.StoreIf(&call{response: f.response("delta: -1")})) {
		t.Error("store_if is ignored")
	}
	if store, err := f.plans[1].Idempotency.StoreIf(&call{}); !store || err == nil {
		t.Errorf("a failing store_if gives %v, %v", store, err)
	}
}

func TestConditions(t *testing.T) {
	conditions := []string{
		`metadata["X-KEY"] + metadata["absent"] + metadata[request.from] == "vv"`,
		`"X-Key" in metadata && !("absent" in metadata)`,
		`method.startsWith("/test.v1.S/M")`,
		`sets.contains(request.ids, ["a"]) && request.ids.distinct().sort() == ["a", "b"] && request.from.upperAscii() == "X-KEY"`,
		`request.u32 < 1 && request.nick == null && request.at < timestamp("2000-01-01T00:00:00Z")`,
		`request.ids.exists(user, user == "a") && user == ""`,
		`true || vars.plan == ""`,
	}
	var policies []string
	for _, condition := range conditions {
		policies = append(policies, limit(fmt.Sprintf("when: %q", condition)))
	}
	f := compile(t, policies...)
	var calls sync.WaitGroup
	for range 4 {
		c := f.call(`from: "x-key" ids: ["b", "a", "b"]`)
		c.headers = map[string]string{"x-key": "v"}
		calls.Go(func() {
			for i, condition := range conditions {
				if applies, err := f.limit(i).Applies(c); !applies || c.varReads > 0 {
					t.Errorf("%s: %v, %v, after %d reads of a var", condition, applies, err, c.varReads)
				}
			}
		})
	}
	calls.Wait()
}

func TestErrorsHoldNoValues(t *testing.T) {
	cause := errors.New("secret")
	cases := [][2]string{
		{"request.labels[request.from]", "a map lacks the key"},
		{"int(request.from)", "a value cannot be converted"},
		{"timestamp(request.from)", ""},
		{"request.ids[request.i32]", "an index is out of range"},
		{"user.matches(request.from + '(')", ""},
		{"vars.plan", "vars.plan could not be computed"},
		{"[vars.plan + 'x']", "vars.plan could not be computed"},
	}
	var policies []string
	for _, c := range cases {
		policies = append(policies, keyed(c[0]))
	}
	f := compile(t, policies...)
	call := f.call(`from: "secret" i32: 31337`)
	call.varErr = cause
	for i, c := range cases {
		_, err := f.limit(i).Key(call)
		failed, ok := errors.AsType[*expr.EvalError](err)
		if !ok || !strings.HasPrefix(err.Error(), `rule "r": key[0]: `+c[1]) ||
			strings.Contains(fmt.Sprint(failed), "secret") || strings.Contains(err.Error(), "31337") {
			t.Errorf("%s: %v", c[0], err)
		}
		if errors.Is(err, cause) != strings.Contains(c[0], "vars") {
			t.Errorf("%s: unwraps to %v", c[0], errors.Unwrap(err))
		}
	}
}

func TestBounds(t *testing.T) {
	f := compile(t,
		keyed("user"), keyed("lists.range(1000).map(i, user)"),
		`lock: {name: "a" for_each: "request.numbers"} lock: {name: "b" for_each: "[user + '']"}`,
		`idempotency: {}`, limit(`cost: "request.i64"`), keyed("request.numbers.all(a, !user.contains('y'))"))
	numbers := func(n int) *call { return f.call(strings.Repeat("numbers: 1 ", n)) }
	nested := func(n int) *call {
		return f.call("address: {" + strings.Repeat("next: {", n-2) + strings.Repeat("}", n-1))
	}
	large, tooLarge, costly := &call{user: strings.Repeat("x", 1<<20-8)}, &call{user: strings.Repeat("x", 1<<20)}, numbers(1000)
	costly.user = large.user
	failure := func(_ any, err error) string { return fmt.Sprint(err) }
	for i, c := range [][2]string{
		{failure(f.limit(0).Key(large)), "<nil>"},
		{failure(f.limit(0).Key(tooLarge)), "key[0]: the value is larger than 1 MiB"},
		{failure(f.limit(1).Key(large)), "larger than 1 MiB"},
		{failure(f.plans[2].Locks[0].Keys(numbers(1000))), "<nil>"},
		{failure(f.plans[2].Locks[0].Keys(numbers(1001))), "for_each: the list has more than 1000 elements"},
		{failure(f.plans[2].Locks[1].Keys(tooLarge)), "larger than 1 MiB"},
		{failure(f.plans[3].Idempotency.Fingerprint(nested(100))), "<nil>"},
		{failure(f.plans[3].Idempotency.Fingerprint(nested(101))), "fingerprint: messages are nested more than 100 deep"},
		{failure(f.limit(4).Cost(f.call("i64: 1000000000000000"))), "<nil>"},
		{failure(f.limit(4).Cost(f.call("i64: 1000000000000001"))), "above 10^15"},
		{failure(f.limit(4).Cost(f.call("i64: -1"))), "negative"},
		{failure(f.limit(5).Key(numbers(1000))), "<nil>"},
		{failure(f.limit(5).Key(costly)), "more than 1000000 steps"},
	} {
		if !strings.Contains(c[0], c[1]) {
			t.Errorf("case %d: got %s, want %s", i, c[0], c[1])
		}
	}
}

// BenchmarkMacro shows how the time for a macro grows with its list.
func BenchmarkMacro(b *testing.B) {
	f := compile(b, keyed("request.numbers.filter(n, n > 0).size()"))
	for _, n := range []int{1000, 10_000, 1_000_000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			c := f.call(strings.Repeat("numbers: 1 ", n))
			for b.Loop() {
				_, _ = f.limit(0).Key(c)
			}
		})
	}
}
