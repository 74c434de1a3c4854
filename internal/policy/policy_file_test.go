package policy_test

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/rules"
)

// shop has rules in package test.v1, and none in plain.v1, which does not import them.
func shop(t *testing.T) *protoregistry.Files {
	return prototest.Files(t, map[string]string{
		"plain.proto": `syntax = "proto3"; package plain.v1; message M { string service = 1; }
			service Health { rpc Check(M) returns (M); rpc Watch(M) returns (stream M); }`,
		"test.proto": prototest.Header + `message Req { string id = 1; } message Empty {}
			service Defaults { option (protoguard.v1.service) = {` + named("base") + `}; }
			service Orders {
				option (protoguard.v1.service) = {` + named("svc") + `};
				rpc Create(Req) returns (Req) { option (protoguard.v1.method) = {` + named("own") + `}; }
				rpc List(Empty) returns (Req);
				rpc Off(Req) returns (Req) { option (protoguard.v1.method).disabled = true; }
			}
			service OrdersAdmin { rpc Get(Req) returns (Req); }
			service Pay {
				rpc A(Req) returns (Req) { option (protoguard.v1.method).rate_limit = {name: "sh" shared: true ` + oneLimit + `}; }
				rpc B(Req) returns (Req) { option (protoguard.v1.method).rate_limit = {name: "sh" shared: true ` + oneLimit + `}; }
			}`,
	})
}

// entry takes one line.
func entry(selector, policy string) string {
	return fmt.Sprintf("entry { selector: %q policy { %s } }\n", selector, policy)
}

// withPolicies names the files a, b, ...
func withPolicies(c policy.Config, texts ...string) policy.Config {
	for i, text := range texts {
		c.PolicyFiles = append(c.PolicyFiles, rules.PolicyFile{Name: string(rune('a' + i)), Content: []byte(text)})
	}
	return c
}

func TestEntriesAreLevels(t *testing.T) {
	files := shop(t)
	for name, test := range map[string]struct {
		files [][]string
		want  map[string]string
	}{
		"the more specific wins": {
			[][]string{{
				entry("test.v1.Orders.Create", named("r")), entry("test.v1.Orders.*", named("r")+named("own")),
				entry("test.*", named("r")), entry("*", named("r")),
			}},
			map[string]string{
				"test.v1.Orders/Create":   "svc@test.v1.Orders own@test.v1.Orders.* r@test.v1.Orders.Create",
				"test.v1.Orders/List":     "svc@test.v1.Orders r@test.v1.Orders.* own@test.v1.Orders.*",
				"test.v1.OrdersAdmin/Get": "r@test.*", "plain.v1.Health/Check": "r@*", "test.v1.Orders/Off": "no plan",
			},
		},
		"a later file wins": {
			[][]string{{entry("test.v1.OrdersAdmin.Get", named("r")+named("s")+named("t"))}, {entry("*", named("r")+`disable_rules: "s"`)}},
			map[string]string{"test.v1.OrdersAdmin/Get": "t@test.v1.OrdersAdmin.Get r@*"},
		},
		"spellings": {
			[][]string{{entry("/test.v1.OrdersAdmin/Get", named("r")), entry(" .plain.v1.Health.Check\t", named("r")), entry("/plain.v1.Health/*", named("s"))}},
			map[string]string{"test.v1.OrdersAdmin/Get": "r@test.v1.OrdersAdmin.Get", "plain.v1.Health/Check": "s@plain.v1.Health.* r@plain.v1.Health.Check"},
		},
		"disable_rules needs one method to have the rule": {
			[][]string{{entry("test.v1.*", `disable_rules: "own"`), entry("test.v1.Orders.List", `disable_rules: "svc"`)}},
			map[string]string{"test.v1.Orders/Create": "svc@test.v1.Orders", "test.v1.Orders/List": "no plan"},
		},
		"disabled reaches further in, unchecked": {
			[][]string{{entry("test.v1.Orders.*", "disabled: true"), entry("test.v1.Orders.Create", limit(`store: "none"`)), entry("*", named("r"))}},
			map[string]string{"test.v1.Orders/Create": "no plan", "test.v1.OrdersAdmin/Get": "r@*"},
		},
		"extends": {
			[][]string{{entry("plain.*", `extends: "test.v1.Defaults" `+named("r")), entry("plain.v1.Health.Watch", `disable_rules: "base"`)}},
			map[string]string{"plain.v1.Health/Check": "base@test.v1.Defaults r@plain.*", "plain.v1.Health/Watch": "r@plain.*"},
		},
		"a wildcard meets a stream": {
			[][]string{{entry("plain.v1.Health.*", `idempotency {} `+limit(`each_message: true key: "request.service"`))}},
			map[string]string{"plain.v1.Health/Check": "r@plain.v1.Health.* idempotency@plain.v1.Health.*", "plain.v1.Health/Watch": "r@plain.v1.Health.*"},
		},
		"a method that lacks the field opts out": {
			[][]string{{entry("test.v1.Orders.*", keyed("request.id")), entry("test.v1.Orders.List", `disable_rules: "r"`)}},
			map[string]string{"test.v1.Orders/List": "svc@test.v1.Orders"},
		},
		"no rules": {[][]string{{`entry { selector: "*" }`}}, map[string]string{"test.v1.Orders/List": "svc@test.v1.Orders"}},
	} {
		for range 2 {
			var texts []string
			for _, entries := range test.files {
				slices.Reverse(entries)
				texts = append(texts, strings.Join(entries, ""))
			}
			set := compileFiles(t, files, withPolicies(config, texts...))
			for method, want := range test.want {
				expect.Equal(t, name+": "+method, each(set.Plan("/"+method), func(r *policy.Rule) string { return r.Name + "@" + r.DeclaredIn }), want)
			}
		}
	}
}

func TestEntryDefaultsAndOrigins(t *testing.T) {
	set := compileFiles(t, shop(t), withPolicies(config,
		entry("test.v1.Orders.*", `store: "a" on_reject: "h1"`)+entry("test.v1.Orders.Create", "store: 'b'\n"+limit(`store: "c"`))))
	got := each(set.Plan("/test.v1.Orders/Create"), func(r *policy.Rule) string {
		return fmt.Sprintf("%s,%s,%s,%s:%d", r.Store, r.OnReject, r.Level, r.File, r.Line)
	})
	expect.Equal(t, "rules", got, "b,h1,service,test.proto:4 b,h1,method,test.proto:5 c,h1,entry,a:3")
}

func TestReplacedRuleNeedsNoStore(t *testing.T) {
	replace := withPolicies(config, entry("*", named("r")))
	compileFiles(t, prototest.File(t, service(limit(`store: "theirs"`))), replace)
	if _, err := policy.Compile(prototest.File(t, service(limit(`ban: "5"`))), replace); !strings.Contains(fmt.Sprint(err), "lacks a unit") {
		t.Errorf("a bad rule hides behind an entry: %v", err)
	}
}

// expectMistakes wants one mistake for each pattern, in which … stands for anything.
func expectMistakes(t *testing.T, files *protoregistry.Files, c policy.Config, patterns ...string) {
	t.Helper()
	_, err := policy.Compile(files, c)
	mistakes, _ := errors.AsType[rules.Mistakes](err)
	ok := len(mistakes) == len(patterns)
	for i := 0; ok && i < len(patterns); i++ {
		ok = regexp.MustCompile("(?s)^" + strings.ReplaceAll(regexp.QuoteMeta(patterns[i]), "…", ".*") + "$").MatchString(mistakes[i].Error())
	}
	if !ok {
		t.Errorf("got\n%v\nwant\n%s", err, strings.Join(patterns, "\n"))
	}
}

func TestSelectorMistakes(t *testing.T) {
	files := shop(t)
	for selector, want := range map[string]string{
		"test.v1.Order.*":         `…matches no method; did you mean "test.v1.Orders.*"?`,
		"test.v1.Orders.Creat":    `…did you mean "test.v1.Orders.Create"?`,
		"TEST.v1.orders.create":   `…did you mean "test.v1.Orders.Create"?`,
		"test.v1. Orders .*":      `…did you mean "test.v1.Orders.*"?`,
		"test.v1.Orders":          `…did you mean "test.v1.Orders.*"?`,
		"test.v1.Orders*":         `…did you mean "test.v1.Orders.*"?`,
		"test.v1.Orders.Create.*": `…did you mean "test.v1.Orders.Create"?`,
		"Orders/Create":           `…did you mean "test.v1.Orders.Create"?`,
		"Health":                  `…did you mean "plain.v1.Health.*"?`,
		"test.*.Create":           `…or a prefix that ends in ".*"…`,
		"test.v1.Defaults.*":      `…matches no method…`,
		"\x1b[2J":                 `"\x1b[2J" matches no method…`,
		"":                        "is required",
		"test.v1.Orders.Off":      `the rules apply to nothing: …disabled in its .proto file or an earlier policy file`,
	} {
		expectMistakes(t, files, withPolicies(config, "\n"+entry(selector, named("r"))), "a:2:9: selector: "+want)
	}
	expectMistakes(t, files, withPolicies(policy.Config{Services: []string{"test.v1.Orders"}}, entry("*", "")+entry("plain.*", "")),
		`a:2:9: selector: "plain.*" matches only services that WithServices leaves out`)
	expectMistakes(t, files, withPolicies(config, entry("test.v1.Pay.A", "")+entry("/test.v1.Pay/A", "")),
		`a:2:9: selector: "test.v1.Pay.A" is also on line 1: join the two entries`)
}

func TestMistakesInEntries(t *testing.T) {
	files := shop(t)
	const other = "\nrate_limit { name: 'sh' shared: true\nlimit { count: 2 per: '1s' } }"
	for text, want := range map[string]string{
		entry("test.v1.Orders.*", "\n"+keyed("request.id")):    `a:2:…: test.v1.Orders.List: rule "r": key[0]: test.v1.Empty has no field "id"…`,
		entry("plain.v1.Health.Watch", "\nidempotency {}"):     `a:2:1: …a stream cannot be replayed…`,
		entry("test.v1.Pay.A", limit("\neach_message: true")):  `a:2:1: …the method is not a stream`,
		entry("*", "disable_rules: ['own',\n'svcc']"):          `a:2:1: *: disable_rules[1]: no inherited rule is named "svcc"; did you mean "svc"?`,
		entry("test.v1.Orders.List", "\ndisable_rules: 'own'"): `a:2:1: …no inherited rule is named "own"`,
		entry("*", "\nextends: 'test.v1.Default'"):             `a:2:1: *: extends: …did you mean "test.v1.Defaults"?`,
		entry("test.v1.Pay.A", "\nextends: 'test.v1.Orders'"):  `a:2:1: …only an entry whose selector ends in "*" can extend a service`,
		entry("*", "\nstore: 'memry'"):                         `a:2:1: *: store: …did you mean "memory"?`,
		entry("*", named("r")+"\n"+named("r")):                 `a:2:…another rule in the same policy has this name`,
		entry("test.v1.Pay.A", other):                          `a:3:1: test.v1.Pay.A: rule "sh": limit: is 2 per 1s here but 1 per 1s on test.v1.Pay.B…`,
		entry("test.v1.Pay.B", other):                          `a:3:1: test.v1.Pay.B: rule "sh": limit: is 2 per 1s here but 1 per 1s on test.v1.Pay.A…`,
		entry("test.v1.Pay.A", "\nstore: 'a'"):                 `a:2:1: test.v1.Pay.A: rule "sh": store: is "a" here but the default store…`,

		entry("*", "\nrate_limit { name: 'r' limit { count: '5' per: '1s' } }"): `a:2:32: count takes a whole number…not the string "5"`,
		entry("*", "\nrate_limit { name: 'r' limit { count: 5 per: 1m } }"):     `a:2:41: per takes a string in quotes, not "1m"`,
		entry("*", limit("\nalgorithm: token_bucket")):                          `a:2:1: …did you mean "ALGORITHM_TOKEN_BUCKET"?`,
		entry("*", limit("\non_store_error: PANIC")):                            `a:2:1: …the choices are ON_STORE_ERROR_LOCAL, …`,
		entry("*", limit("\nalgorithm: 77")):                                    `a:2:1: …does not know value 77…`,
		entry("*", limit("\nshadow: yes")):                                      `a:2:1: shadow takes true or false…`,
		entry("*", limit("\nname: 's'")):                                        `a:2:1: name is already set on line 1`,
		entry("*", limit("\nwhen: '\\d'")):                                      `a:2:1: when has an invalid escape…`,
		entry("*", limit("\nmessage: '\xe9'")):                                  `a:2:1: message is not in UTF-8…`,
		entry("*", "\nrateLimit {}"):                                            `a:2:1: Policy has no field "rateLimit"; did you mean "rate_limit"?`,
		"entry { selector: '*'\nrate_limit {} }":                                `a:2:1: Entry has no field "rate_limit"; it belongs inside policy { }`,
		"entry {\nselecter: '*' }":                                              `a:2:1: …did you mean "selector"?`,
		"\nentry { selector: '*' policy {}\n" + entry("test.*", ""):             `a:2:1: syntax error: "entry" is still open on line 3: a "}" is missing`,
		entry("*", "") + "}":                                                    `a:2:1: syntax error: expected a field's name, found "}"`,
		"\n// staging":                                                          `a:2:1: …a comment starts with #…`,
		"entry {\n\u00a0selector: '*' }":                                        `a:2:1: …no-break space…`,
		"entry {\nselector: “*” }":                                              `a:2:11: …use straight quotes`,
		"entry {\nselector: \"* }\n":                                            `a:2:11: …a string must end on its line`,
		"entry {\nselector = '*' }":                                             `a:2:10: syntax error: expected ":" or "{" after "selector", found "="`,
		`{"entry": []}`:                                                         `a:1:1: …not JSON or YAML`,
		"e\x00n\x00":                                                            `a: this is not text in UTF-8…`,
		strings.Repeat("a{", 1<<20):                                             `a:1:33: messages are nested more than 16 deep`,
		strings.Repeat(" ", 4<<20+1):                                            `a: the file is larger than 4 MiB`,
	} {
		expectMistakes(t, files, withPolicies(config, text), want)
	}
}

func TestMistakesComeTogether(t *testing.T) {
	expectMistakes(t, shop(t), withPolicies(config, `entry {
		selector: "test.v1.Orders.Create"
		policy {
			rate_limit { name: "r" limt { count: 1 per: "1s" } }
			rate_limit: [5, {
				name: "s"
				key: ["user",
					"request.idd"]
				limit { count: 1 per: "1s" }
				limit { count: 1 per: "60" }
			}]
		}
	}
	entry { selector: "nowhere.*" policy { lock { name: "l" wait: "soon" } } }
	entry {`, "entri {}"),
		`a:4:27: …did you mean "limit"?`, `a:5:17: rate_limit takes fields in { }…`, `a:8:6: …did you mean "id"?…`, `a:10:22: …lacks a unit…`,
		`a:14:10: selector: …`, `a:14:58: nowhere.*: rule "l": wait: …`, `a:15:2: syntax error…`, `b:1:1: …did you mean "entry"?`)
}

func TestEntriesCompileInProportion(t *testing.T) {
	perMethod := func(methods int) uint64 {
		files := must(protodesc.NewFiles(prototest.LargeAPI(t, methods)))
		c := withPolicies(config, entryForEach(methods))
		return expect.AllocatedBytes(func() {
			expect.Equal(t, "rules of the last method", len(compileFiles(t, files, c).Plans()[methods-1].RateLimits), 3)
		}) / uint64(methods)
	}
	perMethod(1)
	if small, large := perMethod(20), perMethod(200); large > small*12/10 {
		t.Errorf("a method takes %d bytes among 20, but %d among 200", small, large)
	}
}

// entryForEach has an entry for each method of a prototest.LargeAPI.
func entryForEach(methods int) string {
	text := entry("*", named("all")+`disable_rules: "address"`)
	for i := range methods {
		text += entry(fmt.Sprintf("test.v1.Service%d.Call%d", i/20*20, i), keyed("request.parent"))
	}
	return text
}

func BenchmarkCompileEntries(b *testing.B) {
	for _, methods := range []int{100, 1000} {
		files := must(protodesc.NewFiles(prototest.LargeAPI(b, methods)))
		for i, c := range []policy.Config{config, withPolicies(config, entryForEach(methods))} {
			b.Run(fmt.Sprintf("methods=%d/entries=%d", methods, i*methods), func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					compileFiles(b, files, c)
				}
			})
		}
	}
}

func TestAFileWithoutEntriesIsAMistake(t *testing.T) {
	files := prototest.File(t, service(keyed("user")))
	for _, text := range []string{"", " \t\r\n", "# entry { selector: '*' }\n", "\ufeff", "\xff\xfe\n\x00", "entry: []"} {
		for _, config := range []policy.Config{{HasUser: true}, {Offline: true}} {
			expectMistakes(t, files, withPolicies(config, entry("*", ""), text), "b: the file has no entries…")
		}
	}
}

func TestRulesThatAnEarlierFileHasDisabledAreAMistake(t *testing.T) {
	files, config := prototest.File(t, service(keyed("user"))), policy.Config{HasUser: true}
	off, on := entry("*", "disabled: true"), entry("*", keyed("user"))
	expectMistakes(t, files, withPolicies(config, off, on), "b:1:…the rules apply to nothing: …an earlier policy file")
	if _, err := policy.Compile(files, withPolicies(config, on, off)); err != nil {
		t.Errorf("a later file could not disable them: %v", err)
	}
}
