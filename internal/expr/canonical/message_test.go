package canonical_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/protoguard/protoguard/internal/expr/canonical"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

// fields pairs each field of M with values for it. The strings "x1h1" and "hih!"
// happen to be valid wire format.
var fields = [][]string{
	{"oneof choice { string picked = 1; }", `picked: ""`, `picked: "x1h1"`},
	{"int32 a = 2;", "a: -1", "a: 300"},
	{"sint64 b = 3;", "b: -5"},
	{"optional bool c = 4;", "c: false", "c: true"},
	{"float d = 5;", "d: 0.1", "d: -0"},
	{"sfixed32 e = 6;", "e: -2"},
	{"double f = 7;", "f: 1e100"},
	{"bytes g = 8;", `g: "\xff\x00"`},
	{"E h = 9;", "h: ONE", "h: -3"},
	{"repeated sint32 packed = 10;", "packed: [1, -2, 3]", "packed: [3, -2, 1]"},
	{"repeated uint64 loose = 11 [packed = false];", "loose: [2, 1]", "loose: [1, 2]"},
	{"repeated string texts = 12;", `texts: ["x1h1", "", "hih!"]`, `texts: ["ab", "c"]`, `texts: ["a", "bc"]`},
	{"map<string, string> labels = 13;", `labels: [{key: "b" value: "1"}, {key: "aa"}, {value: "2"}, {key: "c"}]`, `labels: {key: "b" value: "2"}`},
	{"map<sint32, M> by_number = 14;", "by_number: [{key: -1 value: {%s}}, {key: 200}, {key: 3 value: {a: 1}}]"},
	{"M child = 15;", "child: {}", "child: {%s}"},
	{"repeated M children = 2000;", "children: [{a: 2}, {%s}, {a: 1}]"},
}

// schema declares the fields that keep accepts.
func schema(t testing.TB, keep func(i int) bool) *protoregistry.Files {
	var kept []string
	for i, field := range fields {
		if keep(i) {
			kept = append(kept, field[0])
		}
	}
	return prototest.File(t, "enum E { ZERO = 0; ONE = 1; } message M {"+strings.Join(kept, "")+"}")
}

func all(int) bool { return true }

func randomText(random *rand.Rand, depth int) string {
	var text strings.Builder
	for _, field := range fields {
		if depth == 0 || random.IntN(2) == 0 {
			continue
		}
		value := field[1+random.IntN(len(field)-1)]
		if strings.Contains(value, "%s") {
			value = fmt.Sprintf(value, randomText(random, depth-1))
		}
		text.WriteString(value + " ")
	}
	return text.String()
}

func digest(t testing.TB, m proto.Message) string {
	t.Helper()
	b, err := canonical.AppendMessage(nil, m.ProtoReflect(), canonical.KeepUnknown)
	if err != nil {
		t.Fatal(err)
	}
	return string(b)
}

// send returns m as a server reads it into the empty message received.
func send(t testing.TB, m, received proto.Message) proto.Message {
	t.Helper()
	wire, err := proto.Marshal(m)
	if err := errors.Join(err, proto.Unmarshal(wire, received)); err != nil {
		t.Fatal(err)
	}
	return received
}

func TestSameDigestInEveryBuild(t *testing.T) {
	random, newest := rand.New(rand.NewPCG(1, 2)), schema(t, all)
	builds := []*protoregistry.Files{newest, schema(t, func(int) bool { return false })}
	for range 6 {
		builds = append(builds, schema(t, func(int) bool { return random.IntN(2) == 0 }))
	}
	seen := map[string]proto.Message{}
	for range 200 {
		text := randomText(random, 1+random.IntN(3))
		m := prototest.Message(t, newest, "test.v1.M", text)
		want := digest(t, m)
		for i, build := range builds {
			// dynamicpb sends fields and map entries in random order.
			if digest(t, send(t, m, prototest.Message(t, build, "test.v1.M", ""))) != want {
				t.Fatalf("build %d has another digest for %s", i, text)
			}
		}
		if other, ok := seen[want]; ok && !proto.Equal(m, other) {
			t.Fatalf("one digest for %v and %v", m, other)
		}
		seen[want] = m
	}
}

func TestEveryValueCounts(t *testing.T) {
	files, seen := schema(t, all), map[string]string{}
	texts := []string{"", `children: [{picked: "a" a: 1}, {picked: "b" a: 1}]`, `children: [{picked: "b" a: 1}, {picked: "a" a: 1}]`}
	for _, field := range fields {
		for _, value := range field[1:] {
			texts = append(texts, strings.ReplaceAll(value, "%s", "b: 1"))
		}
	}
	for _, text := range texts {
		sum := digest(t, prototest.Message(t, files, "test.v1.M", text))
		if other, ok := seen[sum]; ok {
			t.Errorf("one digest for %q and %q", text, other)
		}
		seen[sum] = text
	}
}

func TestGroupsAndExtensions(t *testing.T) {
	files := prototest.Files(t, map[string]string{"old.proto": `syntax = "proto2";
		message M { optional group G = 3 { optional int32 a = 1; } optional int32 b = 1 [default = 4]; extensions 2; }
		extend M { repeated fixed64 x = 2; }`})
	m := prototest.Message(t, files, "M", "G: {a: 1} b: 4 [x]: [2, 1]")
	if digest(t, m) != digest(t, send(t, m, &emptypb.Empty{})) {
		t.Error("the digest depends on the schema")
	}
}

func TestGeneratedAndDynamicMessagesAgree(t *testing.T) {
	m, err := structpb.NewStruct(map[string]any{"a": 1, "b": []any{"x", nil}, "c": map[string]any{"d": true, "e": ""}})
	if err != nil {
		t.Fatal(err)
	}
	for _, received := range []proto.Message{dynamicpb.NewMessage(m.ProtoReflect().Descriptor()), &emptypb.Empty{}} {
		if digest(t, m) != digest(t, send(t, m, received)) {
			t.Errorf("%T has another digest", received)
		}
	}
}

// nest wraps payload in depth levels of field 15.
func nest(payload []byte, depth int) []byte {
	for range depth {
		payload = protowire.AppendBytes(protowire.AppendTag(nil, 15, protowire.BytesType), payload)
	}
	return payload
}

func FuzzUnknownFields(f *testing.F) {
	f.Add([]byte("\x10\x01\x0a\x01a"))
	f.Add([]byte("\x6a\x05\x0a\x01b\x12\x00\x6a\x05\x0a\x01a\x12\x00"))
	f.Add([]byte("\x0b\x08\x01\x0c\xff"))
	f.Add(nest([]byte("\x10\x01\x08\x01"), 1000))
	f.Fuzz(func(t *testing.T, wire []byte) {
		m, arrived := &emptypb.Empty{}, bytes.Clone(wire)
		m.ProtoReflect().SetUnknown(wire)
		before := digest(t, m)
		if !bytes.Equal(wire, arrived) {
			t.Fatal("the message was changed")
		}
		m.ProtoReflect().SetUnknown(append(arrived, 0x08, 0x01))
		if digest(t, m) == before {
			t.Error("one more field makes no difference")
		}
	})
}

// BenchmarkMessage shows that the rate in MB/s holds for any size and depth.
func BenchmarkMessage(b *testing.B) {
	files := schema(b, all)
	for _, size := range []int{4 << 10, 4 << 20} {
		for _, depth := range []int{1, 99} {
			wire := nest(bytes.Repeat([]byte("\x62\x0e0123456789abcd"), size/16), depth)
			for _, m := range []proto.Message{prototest.Message(b, files, "test.v1.M", ""), &emptypb.Empty{}} {
				if err := proto.Unmarshal(wire, m); err != nil {
					b.Fatal(err)
				}
				b.Run(fmt.Sprintf("bytes=%d/depth=%d/known=%t", size, depth, m.ProtoReflect().GetUnknown() == nil), func(b *testing.B) {
					b.SetBytes(int64(len(wire)))
					for b.Loop() {
						digest(b, m)
					}
				})
			}
		}
	}
}
