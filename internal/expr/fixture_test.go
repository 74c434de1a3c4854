package expr_test

import (
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

const sampleMessages = `
import "google/protobuf/any.proto"; import "google/protobuf/struct.proto"; import "google/protobuf/timestamp.proto";
import "google/protobuf/type.proto";
message Item {
  string name = 1; double price = 2; repeated int32 sizes = 3; map<string, Item> parts = 4; bytes blob = 5;
  google.protobuf.Struct extra = 6; map<string, google.protobuf.Value> values = 7;
}
message Sample {
  repeated int32 x = 1; repeated int32 y = 2; string s = 3; string t = 4; string u = 5; int32 m = 6; int32 n = 7;
  repeated string words = 8; repeated Item items = 9; google.protobuf.Struct extra = 10; map<string, int32> counts = 11;
  google.protobuf.Any packed = 12; repeated google.protobuf.Any packs = 13; google.protobuf.Timestamp at = 14;
  repeated int64 ids = 15;
}
`

// call has only a request.
type call struct {
	expr.Call
	request proto.Message
}

func (c *call) Request() proto.Message { return c.request }
func (*call) Header(string) string     { return "" }

// fixture has a key of one part for each expression, on a method that takes a Sample.
type fixture struct {
	t     testing.TB
	files *protoregistry.Files
	keys  []expr.Key
}

func compileSamples(t testing.TB, expressions ...string) fixture {
	t.Helper()
	f := fixture{t: t, files: prototest.File(t, sampleMessages+"service S { rpc M(Sample) returns (Sample); }")}
	method := must(f.files.FindDescriptorByName("test.v1.S.M")).(protoreflect.MethodDescriptor)
	env := expr.NewCompiler(expr.Server{IPv6Prefix: 64}).Env(method)
	for _, text := range expressions {
		e, problems := env.Compile(expr.Source{Rule: "r", Field: "key[0]", Text: text}, expr.StateKey)
		if e == nil {
			t.Fatalf("%s: %q", text, problems)
		}
		f.keys = append(f.keys, expr.Key{e})
	}
	return f
}

func (f fixture) sample(text string) *call {
	f.t.Helper()
	return &call{request: prototest.Message(f.t, f.files, "test.v1.Sample", text)}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
