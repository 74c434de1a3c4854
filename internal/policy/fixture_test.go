package policy_test

import (
	"fmt"
	"net/netip"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

const messages = `
import "google/protobuf/timestamp.proto"; import "google/protobuf/duration.proto";
import "google/protobuf/wrappers.proto"; import "google/protobuf/struct.proto";
enum Plan { PLAN_UNSPECIFIED = 0; PLAN_PRO = 2; }
message Address { string city = 1; int32 zip = 2; Address next = 3; }
message Req {
  string from = 1; string to = 2; int32 i32 = 3; sint64 i64 = 4; uint32 u32 = 5; fixed64 u64 = 6;
  bool flag = 7; bytes blob = 8; float f32 = 9; double f64 = 10; Plan plan = 11; Address address = 12;
  repeated string ids = 13; repeated int32 numbers = 14; repeated Address addresses = 15;
  map<string, string> labels = 16; map<int32, Address> by_zip = 17; repeated Plan plans = 18;
  optional string note = 19; oneof contact { string phone = 20; Address post = 21; }
  google.protobuf.Timestamp at = 22; google.protobuf.Duration span = 23;
  google.protobuf.StringValue nick = 24; google.protobuf.Struct extra = 25;
}
message Res { bool sent = 1; uint64 used = 2; int32 delta = 3; }
`

const oneLimit = `limit: {count: 1, per: "1s"}`

var config = policy.Config{
	Vars: []string{"plan"}, Handlers: []string{"h1", "h2"}, HasUser: true,
	RateLimitStores: []string{"a", "b", "c", "d", "e"}, LockStores: []string{"a"}, IdempotencyStores: []string{"a", "sql"},
}

// call is an expr.Call.
type call struct {
	request, response proto.Message
	ip                netip.Addr
	user, plan        string
	headers           map[string]string
	varErr            error
	varReads          int
	code              uint32
	message           string
}

func (c *call) Request() proto.Message    { return c.request }
func (c *call) Response() proto.Message   { return c.response }
func (c *call) ClientIP() netip.Addr      { return c.ip }
func (c *call) User() string              { return c.user }
func (c *call) Header(name string) string { return c.headers[name] }
func (c *call) Status() (uint32, string)  { return c.code, c.message }

func (c *call) Var(string) (string, error) {
	c.varReads++
	return c.plan, c.varErr
}

func from(ip string) *call { return &call{ip: netip.MustParseAddr(ip)} }

// fixture is a compiled service S with methods M0, M1, ...
type fixture struct {
	t     testing.TB
	files *protoregistry.Files
	plans []*policy.Plan
}

// service declares a unary method for each policy.
func service(policies ...string) string {
	source := messages + "service S {\n"
	for i, policy := range policies {
		source += fmt.Sprintf("rpc M%d(Req) returns (Res) { option (protoguard.v1.method) = {%s}; }\n", i, policy)
	}
	return source + "}"
}

func compile(t testing.TB, policies ...string) fixture {
	t.Helper()
	files := prototest.File(t, service(policies...))
	return fixture{t, files, compileFiles(t, files, config).Plans()}
}

func compileFiles(t testing.TB, files *protoregistry.Files, config policy.Config) *policy.Set {
	t.Helper()
	set, err := policy.Compile(files, config)
	if err != nil {
		t.Fatal(err)
	}
	return set
}

func limit(fields string) string { return `rate_limit: {name: "r" ` + oneLimit + " " + fields + "}" }

func keyed(expression string) string { return limit(fmt.Sprintf("key: %q", expression)) }

func (f fixture) limit(method int) *policy.RateLimit { return f.plans[method].RateLimits[0] }

func (f fixture) call(request string) *call {
	f.t.Helper()
	return &call{request: prototest.Message(f.t, f.files, "test.v1.Req", request)}
}

func (f fixture) response(text string) proto.Message {
	f.t.Helper()
	return prototest.Message(f.t, f.files, "test.v1.Res", text)
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
