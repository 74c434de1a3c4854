package policy_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/protoguard/protoguard/internal/testing/prototest"
)

func TestLocksMeetAcrossMethods(t *testing.T) {
	long := strings.Repeat("x", 500)
	f := compile(t,
		`lock: {name: "account" key: ["user", "request.from"]} lock: {name: "n" key: "request.u64"}`,
		`lock: {name: "account" key: "user" for_each: "[request.from, request.to, request.from]"} lock: {name: "n" for_each: "request.numbers"}`,
		`lock: {name: "account" key: "user + ''" for_each: "request.ids.filter(id, true)"} lock: {name: "n" key: "request.i64 + 0"}`)
	for _, id := range []string{"a", long} {
		c := f.call(fmt.Sprintf(`from: "%s" to: "b" ids: ["b", "%[1]s"] u64: 42 i64: 42 numbers: [42, 42]`, id))
		c.user = id
		single, pair := must(f.plans[0].Locks[0].Keys(c)), must(f.plans[1].Locks[0].Keys(c))
		if len(pair) != 2 || !slices.Contains(pair, single[0]) || !slices.Equal(pair, must(f.plans[2].Locks[0].Keys(c))) {
			t.Errorf("key gives %q, for_each %q", single, pair)
		}
		if got := must(f.plans[1].Locks[0].KeyFromText(id, id)); got != single[0] {
			t.Errorf("from text %q, want %q", got, single[0])
		}
		for _, plan := range f.plans {
			if got, want := must(plan.Locks[1].Keys(c)), must(plan.Locks[1].KeyFromText("42")); len(got) != 1 || got[0] != want || want != "i*" {
				t.Errorf("%s: 42 gives %q and %q", plan.FullMethod, got, want)
			}
		}
	}
	if keys := must(f.plans[1].Locks[1].Keys(f.call(""))); len(keys) != 0 {
		t.Errorf("an empty list locks %q", keys)
	}
}

func TestLockLabels(t *testing.T) {
	long := strings.Repeat("x", 500)
	f := compile(t, `lock: {name: "a" key: "user" for_each: "request.ids"} lock: {name: "b" key: "user" for_each: "request.numbers.map(n, n)"}`)
	c := f.call(`ids: ["b", "` + long + `", "", "b"] numbers: [300, -7, 0]`)
	for _, l := range f.plans[0].Locks {
		keys, labels, err := l.LabelledKeys(c)
		if len(keys) != 3 || len(labels) != 3 || err != nil {
			t.Fatalf("got %q, %q, %v", keys, labels, err)
		}
		for i, label := range labels {
			if must(l.KeyFromText("", label)) != keys[i] {
				t.Errorf("key %q has the label %q", keys[i], label)
			}
		}
	}
}

func TestClientIPCountsByNetwork(t *testing.T) {
	files := prototest.File(t, service(keyed("client_ip"), keyed("user != '' ? user : client_ip")))
	for _, c := range []struct {
		bits int
		a, b string
		same bool
	}{
		{0, "2001:db8::1", "2001:db8::ffff:2", true},
		{0, "2001:db8::1", "2001:db8:0:1::1", false},
		{48, "2001:db8::1", "2001:db8:0:1::1", true},
		{128, "2001:db8::1", "2001:db8::2", false},
		{128, "fe80::1%a", "fe80::1%b", true},
		{0, "192.0.2.1", "::ffff:192.0.2.1", true},
		{8, "::ffff:192.0.2.1", "::ffff:192.0.2.2", false},
	} {
		config := config
		config.IPv6Prefix = c.bits
		for _, plan := range compileFiles(t, files, config).Plans() {
			r := plan.RateLimits[0]
			a := must(r.Key(from(c.a)))
			if (a == must(r.Key(from(c.b)))) != c.same || (a == must(r.KeyFromText(c.b))) != c.same {
				t.Errorf("%s: %+v", r.KeySource, c)
			}
		}
	}
}

func TestKeyFromText(t *testing.T) {
	cases := [][3]string{
		{"request.phone", `phone: "+15550100"`, "+15550100"},
		{"request.from", `from: " 42"`, " 42"},
		{"request.i32", "i32: -42", " -42 "},
		{"request.u64", "u64: 18446744073709551615", "18446744073709551615"},
		{"request.flag", "flag: true", "TRUE"},
		{"request.blob", `blob: "\xff"`, "/w=="},
		{"request.f32", "f32: 0.1", "0.1"},
		{"request.f64", "f64: 0.1", "0.1"},
		{"request.plan", "plan: PLAN_PRO", "plan_pro"},
		{"request.plan", "plan: PLAN_PRO", "2"},
		{"request.plans", "plans: [PLAN_PRO, 0]", `["PLAN_PRO", 0]`},
		{"request.address", `address: {city: "c"}`, `{"city": "c"}`},
		{"request", `from: "a"`, `{"from": "a"}`},
		{"request.by_zip", "by_zip: [{key: 1 value: {zip: 2}}, {key: 3}]", `{"3": {}, "1": {"zip": 2}}`},
		{"request.at", "at: {seconds: 3600 nanos: 5}", "1970-01-01T02:00:00.000000005+01:00"},
		{"request.span", "span: {seconds: 90}", "1m30s"},
		{"request.nick", `nick: {value: "n"}`, "n"},
		{"request.extra.id", `extra: {fields: {key: "id" value: {number_value: 42}}}`, "42"},
		{"request.extra.id", `extra: {fields: {key: "id" value: {string_value: "+1"}}}`, "+1"},
		{"request.extra", `extra: {fields: {key: "id" value: {string_value: "42"}}}`, `{"id": "42"}`},
		{"client_ip", "", " 2001:DB8::7"},
		{"client_ip", "", "2001:db8::/64"},
	}
	var policies []string
	for _, c := range cases {
		policies = append(policies, keyed(c[0]))
	}
	f := compile(t, policies...)
	for i, c := range cases {
		call := f.call(c[1])
		call.ip = netip.MustParseAddr("2001:db8::1")
		if got, err := f.limit(i).KeyFromText(c[2]); got != must(f.limit(i).Key(call)) {
			t.Errorf("%q: got %q, %v", c, got, err)
		}
		if _, err := f.limit(i).KeyFromText(c[2], "more"); err == nil {
			t.Errorf("%q: took two values for one part", c)
		}
		takesAnyText := slices.Contains([]string{"request.phone", "request.from", "request.nick", "request.extra.id"}, c[0])
		if _, err := f.limit(i).KeyFromText("?"); (err == nil) != takesAnyText {
			t.Errorf(`%s: "?" gives %v`, c[0], err)
		}
	}
}

func TestMapOrderNeverChangesAKey(t *testing.T) {
	f := compile(t, keyed("request.labels"), keyed("request.labels.map(k, k).join()"), keyed("dyn(request.labels).filter(k, true)"))
	var request string
	for i := range 20 {
		request += fmt.Sprintf(`labels: {key: "%d"} `, i)
	}
	for method := range f.plans {
		first := must(f.limit(method).Key(f.call(request)))
		for range 10 {
			if must(f.limit(method).Key(f.call(request))) != first {
				t.Fatalf("%s varies", f.limit(method).KeySource)
			}
		}
	}
}

func TestIdempotencyKey(t *testing.T) {
	f := compile(t, `idempotency: {}`,
		`idempotency: {key: ["request.from", "request.i64", "request.address", "request.at", "request.nick", "[request.to]"] scope: "request.to"}`)
	header, fields := f.plans[0].Idempotency, f.plans[1].Idempotency
	if must(header.Key(f.call(""))) != "" || must(fields.Key(f.call("address: {}"))) != "" {
		t.Error("a call without a key has one")
	}
	for _, request := range []string{`from: "a"`, "i64: 1", "address: {zip: 1}", "at: {nanos: 1}", `to: "b"`} {
		if must(fields.Key(f.call(request))) == "" || len(must(fields.KeyText(f.call(request)))) != 32 {
			t.Errorf("%s has no key", request)
		}
	}
	for _, text := range []string{"k1", strings.Repeat("k", 200)} {
		c := &call{headers: map[string]string{"idempotency-key": text}, user: "ann"}
		if must(header.Key(c)) != must(header.KeyFromText(text)) || must(header.KeyText(c)) != text {
			t.Error("the default key is not the header")
		}
		if scope := must(header.Scope(c)); scope != must(header.ScopeFromText("ann")) || scope == must(header.Scope(&call{})) {
			t.Error("the default scope is not the user")
		}
	}
	if must(fields.Scope(f.call(`to: "b"`))) != must(fields.ScopeFromText("b")) {
		t.Error("scope is ignored")
	}
}

func TestFingerprint(t *testing.T) {
	f := compile(t, `idempotency: {}`, `idempotency: {fingerprint: ["request.from", "request.i32"]}`)
	of := func(method int, request string) string {
		return must(f.plans[method].Idempotency.Fingerprint(f.call(request)))
	}
	if of(0, `from: "a"`) == of(0, `from: "a" to: "b"`) || of(1, `from: "a"`) == of(1, `from: "a" i32: 1`) {
		t.Error("a changed request has the same fingerprint")
	}
	if of(1, `from: "a"`) != of(1, `from: "a" to: "b"`) {
		t.Error("a field outside the fingerprint changes it")
	}
	// Records in Redis hold this: 01, then sha256("M" + sha256(0a 01 61)).
	if got := fmt.Sprintf("%x", of(0, `from: "a"`)); got != "01f14427efac55d0384cac1551a45d0b64524fe1e2d29239c5f1a3dc35a6ea27ea" {
		t.Errorf("the stored form changed to %s", got)
	}
}

func FuzzKeyPartsStayApart(f *testing.F) {
	f.Add("ab", "c", "a", "bc")
	f.Add("s\x01a", "", "", "s\x01a")
	f.Add(strings.Repeat("x", 200), "", strings.Repeat("x", 201), "")
	r := compile(f, limit(`key: ["user", "vars.plan + ''"]`)).limit(0)
	f.Fuzz(func(t *testing.T, a, b, c, d string) {
		one, other := must(r.Key(&call{user: a, plan: b})), must(r.Key(&call{user: c, plan: d}))
		if (one == other) != (a == c && b == d) || one != must(r.KeyFromText(a, b)) || len(one) > 256 {
			t.Errorf("keys %q and %q", one, other)
		}
	})
}
