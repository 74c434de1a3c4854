package expr_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
	"cel.dev/cel-go/ext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/testing/prototest"
)

// lookalikes are groups of values that are equal, or nearly so.
var lookalikes = [][]string{
	{"0", "0u", "0.0", "-0.0", "1", "1u", "1.0", "1.5", "-1", "double('NaN')", "true", "null"},
	{"9007199254740992", "9007199254740993", "9007199254740993u", "9007199254740992.0", "9007199254740991", "9007199254740991.0"},
	{"9223372036854775807", "9223372036854775808u", "9223372036854775808.0", "18446744073709551615u", "18446744073709551616.0", "-1"},
	{"''", "b''", "'1'", "b'1'", "request.s", "bytes(request.s)", "int", "type(1)", "string", "[]", "{}"},
	{"[1]", "[1.0]", "[1u, 2]", "[2, 1]", "[1] + [2]", "[[1]]", "[double('NaN')]", "[9007199254740993]", "[9007199254740992.0]"},
	{"{1: 1}", "{1u: 1.0}", "{1: 1, 2: 1}", "{2u: 1, 1u: 1}", "{1: 1, 1u: 1}", "{'a': 1}", "request.extra", "request.counts"},
	{"timestamp(0)", "timestamp('1970-01-01T01:00:00+01:00')", "request.at", "duration('1s')", "duration('1000ms')", "duration('0s')"},
	{"Item{}", "Item{price: 0.0}", "Item{price: -0.0}", "Item{price: double('NaN')}", "Item{name: request.s}", "request.items[0]", "request.items[1]"},
	{"request.packs", "[1.0]", "['a']", "request.packed", "1.0", "request.words"},
}

// forEachPair has expressions in which X and Y are lists of lookalikes.
var forEachPair = []string{
	"X.distinct()", "sets.contains(X, Y)", "sets.equivalent(X, Y)", "sets.intersects(X, Y)",
	"[X.hasAll(Y), X.hasAny(Y), X.hasOnly(Y), X.hasExactly(Y)]",
	"X.map(v, [v in Y, Y.map(w, [v == w, v != w])])", "dyn(X).sort()", "X.flatten(request.n)", "'%s'.format([X])",
}

var onSamples = []string{
	"request.words.distinct()", "request.items.distinct()", "request.packs.distinct()", "request.packs.hasAny([request.packed])",
	"request.words.sort()",
	"request.items.sortBy(i, i.name)", "request.items.map(i, [i in request.items.slice(0, 1), i == request.items[1]])",
	"request.words.slice(request.m, request.n)", "request.words.reverse()", "[request.x, request.y].flatten()", "lists.range(request.n)",
	"[request.s.contains(request.t), request.s.startsWith(request.t), request.s.endsWith(request.t), request.s < request.t, request.s >= request.t]",
	"[request.s.indexOf(request.t), request.s.lastIndexOf(request.t)]", "request.s.indexOf(request.t, request.n)", "request.s.lastIndexOf(request.t, request.n)",
	"[request.s.replace(request.t, request.u), request.s.replace(request.t, request.u, request.n)]",
	"[request.s.split(request.t), request.s.split(request.t, request.n)]", "[request.words.join(), request.words.join(request.t)]",
	"request.s.charAt(request.n)", "request.s.substring(request.m, request.n)", "request.s.format(request.words)",
	"[request.s.lowerAscii(), request.s.upperAscii(), request.s.trim(), request.s.reverse(), strings.quote(request.s), size(request.s)]",
	"request.words.map(w, w.matches(request.t))", "[request.s.matches('^a+'), matches(request.s, 'é|1')]",
	"int(request.s)", "[string(bytes(request.s)), string(request.n), double(request.n)]", "request.at.getHours(request.n > 0 ? '+01:00' : request.s)",
	"request.words.map(w, [w in request.counts, w in request.extra, w in ['a', ''], {w: 1}])", "request.words.map(w, request.counts[w])",
	"request.words.map(w, has(request.extra.a) ? request.extra.a : w)", "request.items.map(i, [i.extra, i.values, Item{name: i.name, sizes: request.x}])",
	"request.packs.map(p, [p, request.packs[0], request.packed, p in request.packs])", "request.x.map(i, dyn(request).words)",
	"request.items.map(request, request.extra)", "[1].map(i, Item{sizes: [i], price: double(google.protobuf.Syntax.SYNTAX_PROTO3)})",
	"dyn(request.n).distinct()", "sets.contains(dyn(request.s), [])", "dyn(request.n).size()", "dyn(request.n).matches('a')", "1 in dyn(request.s)",
	"dyn(request.s) + dyn(request.n)", "dyn(request.s) < dyn(request.words)", "dyn(request.x).join()", "dyn(request.s).reverse()", "dyn(request.n).flatten()",
}

func randomSample(r *rand.Rand) string {
	pick := func(choices ...string) string { return choices[r.IntN(len(choices))] }
	repeat := func(least, most int, part func() string) (text string) {
		for range least + r.IntN(most-least+1) {
			text += part()
		}
		return text
	}
	word := func(most int) string {
		return `"` + repeat(0, most, func() string { return pick("a", "a", "a", "B", "é", "1", " ", "%s", "(", "*") }) + `"`
	}
	extra := func() string {
		return pick("", `extra: {fields: {key: "a" value: {number_value: 1}}}`, `extra: {fields: {key: "a" value: {string_value: "a"}}}`)
	}
	item := func() string {
		return pick("", `name: "a"`) + pick(" ", " ", " price: 1 ", " price: nan ") + pick("", "sizes: 1 ", "sizes: [1, 2] ") +
			pick("", "", `parts: {key: "a" value: {}} `, `parts: {key: "a" value: {blob: "a"}} `) + pick("", "", extra())
	}
	packed := func() string {
		return pick(`{[x/google.protobuf.Value] {number_value: 1}}`, `{[x/google.protobuf.Value] {string_value: "a"}}`, `{type_url: "x/unknown"}`,
			`{[x/google.protobuf.Option] {value: {[x/google.protobuf.EnumValue] {name: "a" number: 1}}}}`,
			`{[x/google.protobuf.Option] {value: {type_url: "x/google.protobuf.EnumValue" value: "\x10\x01\x0a\x01a"}}}`)
	}
	return fmt.Sprintf("s: %s t: %s u: %s m: %d n: %d packed: %s at: {} %s ", word(6), word(2), word(2), r.IntN(4)-1, r.IntN(5)-1, packed(), extra()) +
		pick("", `counts: {key: "a" value: 1} `) +
		repeat(0, 6, func() string { return fmt.Sprintf("x: %d ", r.IntN(1000)) }) +
		repeat(0, 3, func() string { return fmt.Sprintf("y: %d ", r.IntN(1000)) }) +
		repeat(0, 4, func() string { return "words: " + word(1) + " " }) +
		repeat(2, 6, func() string { return "items: {" + item() + "} " }) +
		repeat(1, 3, func() string { return "packs: " + packed() + " " })
}

// render tells apart what == does not, such as 1 and 1.0.
func render(v ref.Val, err error) string {
	if err != nil || types.IsError(v) {
		return "error"
	}
	var parts []string
	switch v := v.(type) {
	case traits.Lister:
		for it := v.Iterator(); it.HasNext() == types.True; {
			parts = append(parts, render(it.Next(), nil))
		}
		return "[" + strings.Join(parts, ", ") + "]"
	case traits.Mapper:
		for it := v.Iterator(); it.HasNext() == types.True; {
			key := it.Next()
			parts = append(parts, render(key, nil)+": "+render(v.Get(key), nil))
		}
		slices.Sort(parts)
		return "{" + strings.Join(parts, ", ") + "}"
	}
	if m, ok := v.Value().(proto.Message); ok {
		return fmt.Sprintf("%s%q", v.Type().TypeName(), must(proto.MarshalOptions{Deterministic: true}.Marshal(m)))
	}
	return fmt.Sprintf("%s(%v)", v.Type().TypeName(), v.Value())
}

func TestFunctionsAgreeWithCEL(t *testing.T) {
	expressions := slices.Clone(onSamples)
	for _, group := range lookalikes {
		list := func(field string) string {
			return fmt.Sprintf("request.%s.map(i, [%s][i %% %d])", field, strings.Join(group, ", "), len(group))
		}
		for _, form := range forEachPair {
			expressions = append(expressions, strings.NewReplacer("X", list("x"), "Y", list("y")).Replace(form))
		}
	}
	f := compileSamples(t, expressions...)
	sample := func(text string) protoreflect.ProtoMessage {
		return prototest.Message(t, f.files, "test.v1.Sample", text)
	}
	env := must(cel.NewEnv(ext.Strings(), ext.Lists(), ext.Sets(), cel.CrossTypeNumericComparisons(true),
		cel.Types(sample("")), cel.Container("test.v1"), cel.Variable("request", cel.ObjectType("test.v1.Sample"))))
	var requests []proto.Message
	for seed := range uint64(100) {
		requests = append(requests, sample(randomSample(rand.New(rand.NewPCG(seed, 0)))))
	}
	values := 0
	for i, expression := range expressions {
		checked, issues := env.Compile(expression)
		stock := must(env.Program(must(checked, issues.Err()), cel.EvalOptions(cel.OptOptimize)))
		for seed, request := range requests {
			v, _, err := stock.Eval(map[string]any{"request": request})
			if got, want := render(f.keys[i].Evaluate(&call{request: request})), render(v, err); got != want {
				t.Errorf("%s\nseed %d: %v\n got %s\nwant %s", expression, seed, request, got, want)
				break
			}
			if err == nil {
				values++
			}
		}
	}
	if all := len(expressions) * len(requests); values < all*2/3 {
		t.Errorf("only %d of %d evaluations give a value", values, all)
	}
}
