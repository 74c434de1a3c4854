package expr_test

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

// times repeats a field of a request in text format, with its index for each #.
func times(n int, field string) string {
	var text strings.Builder
	for i := range n {
		text.WriteString(strings.ReplaceAll(field, "#", fmt.Sprint(i)) + " ")
	}
	return text.String()
}

func long(n int) string { return `"` + strings.Repeat("a", n) + `"` }

type sampleCase struct{ expression, request, want string }

// eachSample reads a request once, however many cases share it.
func eachSample(t *testing.T, cases []sampleCase, check func(sampleCase, expr.Key, *call)) {
	var expressions []string
	for _, c := range cases {
		expressions = append(expressions, c.expression)
	}
	f, calls := compileSamples(t, expressions...), map[string]*call{}
	for i, c := range cases {
		if calls[c.request] == nil {
			calls[c.request] = f.sample(c.request)
		}
		check(c, f.keys[i], calls[c.request])
	}
}

func TestLargeRequestsAreEvaluated(t *testing.T) {
	words := times(15_000, `words: "user#@example.com"`) + "s: " + long(200_000) + " u: " + long(500) + ` t: "^user[0-9]{1,5}@"`
	items := times(5000, `items: {name: "item" parts: {key: "a" value: {sizes: #}}}`)
	extra := times(3000, `words: "k#"`) + "extra: {" + times(3000, `fields: {key: "k#" value: {number_value: #}}`) + "}"
	values := times(3000, `words: "k#"`) + "items: {" + times(3000, `values: {key: "k#" value: {number_value: #}}`) + "}"
	var ids strings.Builder
	for i := range int64(15_000) {
		fmt.Fprintf(&ids, "ids: %d ", 1<<62+i) // 1,024 of them round to one double
	}
	eachSample(t, []sampleCase{
		{"size(request.words.slice(0, 1000).distinct())", words, "int(1000)"},
		{"size((request.words + request.words).distinct())", words, "int(15000)"},
		{"sets.contains(request.words, request.words.reverse())", words, "bool(true)"},
		{"sets.equivalent(request.words, request.words.sort())", words, "bool(true)"},
		{"sets.intersects(request.words, request.words.map(w, w + '.'))", words, "bool(false)"},
		{"request.words.hasAll(request.words) && request.words.hasOnly(request.words) && request.words.hasExactly(request.words)", words, "bool(true)"},
		{"request.words.hasAny(request.words.map(w, w + '.'))", words, "bool(false)"},
		{"request.words.sortBy(w, w.reverse())[0]", words, "string(user10000@example.com)"},
		{"size(request.words.join(',').split(','))", words, "int(15000)"},
		{"request.words.exists(w, w == request.s)", words, "bool(false)"},
		{"request.words.all(w, w.matches(request.t) && w.matches('^.{1,1000}$'))", words, "bool(true)"},
		{"size(request.words.map(w, double('NaN')).distinct())", words, "int(15000)"},
		{"request.words.slice(0, 1000).all(w, request.u.matches('^.{1,1000}$'))", words, "bool(true)"},
		{"request.words.all(w, w.matches('[a-z0-9]{1,64}@[a-z.]{1,255}'))", words, "bool(true)"},
		{"size(request.ids.distinct())", ids.String(), "int(15000)"},
		{"size(request.items.distinct())", items, "int(5000)"},
		{"request.words.all(w, w in request.extra)", extra, "bool(true)"},
		{"request.items.all(i, request.words.all(w, w in i.values))", values, "bool(true)"},
	}, func(c sampleCase, key expr.Key, call *call) {
		if v, err := key.Evaluate(call); render(v, err) != c.want {
			t.Errorf("%s: got %v, %v", c.expression, v, err)
		}
	})
}

func TestCostlyCallsAreRefused(t *testing.T) {
	const (
		repeated = "request.x.map(i, request.s)"
		square   = "request.x.map(i, request.x)"
	)
	// Each value is small enough. Only their product is not.
	large := times(4000, "x: #") + "s: " + long(1<<20) + " t: " + long(1<<19) + " words: " + long(1<<20) +
		"items: {blob: " + long(1<<20) + ` extra: {fields: {key: "a" value: {string_value: ` + long(1<<20) + "}}}}" +
		"packs: {[x/google.protobuf.Value] {string_value: " + long(1<<20) + "}}" +
		`counts: {key: ` + long(1<<20) + "}"
	nested := "extra: {" + strings.Repeat(`fields: {key: "a" value: {struct_value: {`, 200) +
		`fields: {key: "a" value: {string_value: ` + long(1<<20) + "}}" + strings.Repeat("}}}", 200) + "}"
	cases := []sampleCase{
		{"request.s.indexOf(request.t + 'b')", large, "`indexOf`"},
		{"request.s.lastIndexOf(request.t + 'b', 1000000)", large, "`lastIndexOf`"},
		{"request.s.contains(request.t + 'b')", large, "`contains`"},
		{"request.s.split(request.t + 'b')", large, "`split`"},
		{"(request.s + request.s + request.s + request.s).split('')", large, "`split`"},
		{"request.s.replace('a', request.t.substring(0, 1000))", large, "`replace`"},
		{"request.s.replace('', request.t, 1000) == '' || true", large, "`replace`"},
		{repeated + ".join()", large, "`join`"},
		{"request.x.map(i, '').join(request.s)", large, "`join`"},
		{"'%s'.format([" + repeated + "])", large, "`format`"},
		{"'%s'.format([request.extra])", nested, "`format`"},
		{"request.s.matches(request.t)", "s: " + long(100_000) + ` t: "a{1000}b"`, "`matches`"},
		{"'a'.matches(request.t)", `t: "` + strings.Repeat("a{1000}", 1000) + `"`, "`matches`"},
		{"'a'.matches(request.t)", `t: "` + strings.Repeat(`\\pL`, 10_000) + `"`, "`matches`"},
		{"'a'.matches(request.t)", `t: "(?i)` + strings.Repeat(`[B-\\x{1e942}]`, 1000) + `"`, "`matches`"},
		{"request.s.matches('" + strings.Repeat("[ab]", 20) + "c')", large, "`matches`"},
		{"request.s.matches('[ab]{1000}c')", large, "`matches`"},
		{"request.s.matches('^.*[ab]{1000}c')", large, "`matches`"},
		{square + ".flatten()", large, "`flatten`"},
		{"[" + square + "].flatten(5)", large, "`flatten`"},
		{"dyn(" + repeated + ").sort()", large, "`sort`"},
		{"request.x.sortBy(i, request.s)", large, "`sortBy`"},
		{repeated + ".distinct()", large, "`distinct`"},
		{"sets.contains(" + repeated + ", [])", large, "`sets.contains`"},
		{repeated + " == " + repeated, large, "`==`"},
		{"request.x.map(i, request.items[0]) != request.x.map(i, request.items[0])", large, "`!=`"},
		{"request.x.map(i, request.counts) in [request.x.map(i, request.counts)]", large, "`in`"},
		{"request.x.map(i, lists.range(1000000))", large, "`lists.range`"},
		{"lists.range(100).all(i, metadata[request.s] == '')", large, "looking up keys"},
		{"lists.range(40000).all(i, request.at.getHours('Nowhere/' + string(i)) == 0 || true)", large, "`getHours`"},
	}
	for body, function := range map[string]string{
		"size(request.s) > 0":                      "`size`",
		"request.s in request.words":               "`in`",
		"request.s in request.counts":              "`in`",
		"dyn(request.s) <= dyn(request.s)":         "`<=`",
		"dyn(request.s) + dyn(request.s) != ''":    "`+`",
		"double(request.s) > 0.0 || true":          "`double`",
		"request.s.trim() != ''":                   "`trim`",
		"request.s.startsWith(request.s)":          "`startsWith`",
		"request.counts.all(k, true)":              "sorting a map's keys",
		"request.counts[request.s] == 0":           "looking up keys",
		"!(request.s in ['a', 'b'])":               "looking up keys",
		"size({request.s: 1}) == 1":                "looking up keys",
		"Sample{words: request.words}.n == 0":      "copying messages",
		"request.items.all(m, size(m.extra) == 1)": "copying messages",
		"size(request.x.filter(v, false)) == 0":    "copying messages",
		"request.packs.all(p, p != '')":            "copying messages",
	} {
		cases = append(cases, sampleCase{"request.x.all(i, " + body + ")", large, function})
	}
	eachSample(t, cases, func(c sampleCase, key expr.Key, call *call) {
		var err error
		allocated := expect.AllocatedBytes(func() { _, err = key.Build(call) })
		if !strings.HasSuffix(fmt.Sprint(err), "takes more than 1000000 steps, in "+c.want) || allocated > 600<<20 {
			t.Errorf("%s: %v, after %d MiB", c.expression, err, allocated>>20)
		}
	})
}

func TestRepeatedMessageIsDigestedOnce(t *testing.T) {
	f := compileSamples(t, "request.x.map(i, request.items[0])", "[request.items[0], request.items[1], request.items[0]]", "request.items")
	c := f.sample(times(500, "x: 1") + "items: {name: " + long(1<<20) + "}")
	if allocated := expect.AllocatedBytes(func() { must(f.keys[0].Build(c)) }); allocated > 10<<20 {
		t.Errorf("the key takes %d MiB", allocated>>20)
	}
	c = f.sample(`items: {name: "a"} items: {name: "b"} items: {name: "a"}`)
	if must(f.keys[1].Build(c)) != must(f.keys[2].Build(c)) {
		t.Error("a digest that is used again changes the key")
	}
}

func TestAnyInAny(t *testing.T) {
	f := compileSamples(t, "request.packed", "request.packs", "dyn(request).packed")
	for layers, want := range map[int]string{3: "<nil>", 100: "google.protobuf.Any is nested too deeply"} {
		var content proto.Message = structpb.NewStringValue(strings.Repeat("a", 1<<20-100))
		for range layers {
			content = must(anypb.New(content))
		}
		c := f.sample("")
		request, packed := c.request.ProtoReflect(), protoreflect.ValueOf(content.ProtoReflect())
		request.Set(request.Descriptor().Fields().ByName("packed"), packed)
		request.Mutable(request.Descriptor().Fields().ByName("packs")).List().Append(packed)
		for i := range f.keys {
			if _, err := f.keys[i].Build(c); !strings.HasSuffix(fmt.Sprint(err), want) {
				t.Errorf("%s in %d layers: %v", f.keys[i].Sources(), layers, err)
			}
		}
	}
}

// BenchmarkLists shows how the functions on whole lists grow with them.
func BenchmarkLists(b *testing.B) {
	names := []string{"distinct", "contains", "sort"}
	f := compileSamples(b, "size(request.words.distinct())", "sets.contains(request.words, request.words)", "size(request.words.sort())")
	for i, name := range names {
		for _, n := range []int{1000, 15_000, 150_000} {
			b.Run(fmt.Sprint(name, "/", n), func(b *testing.B) {
				c := f.sample(times(n, `words: "user#@example.com"`))
				for b.Loop() {
					must(f.keys[i].Build(c))
				}
			})
		}
	}
}
