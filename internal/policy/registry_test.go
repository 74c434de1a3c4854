package policy_test

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

func TestCompileIsLinear(t *testing.T) {
	perMethod := func(methods int) uint64 {
		files := must(protodesc.NewFiles(prototest.LargeAPI(t, methods)))
		return expect.AllocatedBytes(func() {
			if got := len(compileFiles(t, files, config).Plans()); got != methods {
				t.Fatalf("%d plans for %d methods", got, methods)
			}
		}) / uint64(methods)
	}
	perMethod(1) // CEL sets itself up once
	if small, large := perMethod(20), perMethod(200); large > small*11/10 {
		t.Errorf("a method takes %d bytes among 20, but %d among 200", small, large)
	}
}

func serviceOf(name, request, expression string) string {
	return fmt.Sprintf("service %s { rpc M(%s) returns (%[2]s) { option (protoguard.v1.method) = {%s}; } }", name, request, keyed(expression))
}

// twoServices has a service A, which is compiled first and sees more than B does.
func twoServices(t *testing.T, keyOfA, keyOfB string) *protoregistry.Files {
	const proto2 = `syntax = "proto2"; package test.v1; import "protoguard/v1/policy.proto"; `
	return prototest.Files(t, map[string]string{
		"outer.proto": `syntax = "proto3"; package test; enum Plan { FREE = 0; PRO = 1; }`,
		"b.proto": proto2 + `import "outer.proto"; import "google/protobuf/any.proto";
			message ReqB {
				optional google.protobuf.Any one = 1; repeated google.protobuf.Any list = 2; map<string, google.protobuf.Any> named = 3;
				extensions 100 to 200;
			}` + serviceOf("B", "ReqB", keyOfB),
		"a.proto": proto2 + `import "b.proto"; import "google/protobuf/field_mask.proto";
			enum Plan { FREE = 0; PRO = 2; } message user {} extend ReqB { optional int32 more = 100; }
			message ReqA { optional ReqB b = 1; }` + serviceOf("A", "ReqA", keyOfA),
	})
}

func TestMethodsSeeOnlyTheirImports(t *testing.T) {
	t.Run("names", func(t *testing.T) {
		plans := compileFiles(t, twoServices(t, "Plan.PRO", "user == '' ? Plan.PRO : 0"), config).Plans()
		for i, want := range []string{"2", "1"} {
			limit := plans[i].RateLimits[0]
			if must(limit.Key(&call{})) != must(limit.KeyFromText(want)) {
				t.Errorf("%s: Plan.PRO is not %s", plans[i].FullMethod, want)
			}
		}
	})
	for _, pair := range [][2]string{{"ReqA{}", "ReqA{}"}, {"request.b.`test.v1.more`", "request.`test.v1.more`"}} {
		_, err := policy.Compile(twoServices(t, pair[0], pair[1]), config)
		if text := fmt.Sprint(err); !strings.Contains(text, "test.v1.B.M") || strings.Contains(text, "test.v1.A.M") {
			t.Errorf("%s: %v", pair[1], err)
		}
	}

	const mask = `{[type.googleapis.com/google.protobuf.FieldMask] {paths: "x"}}`
	const request = "one: " + mask + " list: " + mask + ` named: {key: "k" value: ` + mask + "}"
	for _, form := range []string{"%s.one", "%s.list", "%s.named", "%s.list[0].paths", "dyn(%s).list", "dyn(%s).one.paths"} {
		files := twoServices(t, fmt.Sprintf(form, "request.b"), fmt.Sprintf(form, "request"))
		plans := compileFiles(t, files, config).Plans()
		if _, err := plans[0].RateLimits[0].Key(&call{request: prototest.Message(t, files, "test.v1.ReqA", "b: {"+request+"}")}); err != nil {
			t.Errorf("%s, with the import: %v", form, err)
		}
		if _, err := plans[1].RateLimits[0].Key(&call{request: prototest.Message(t, files, "test.v1.ReqB", request)}); err == nil {
			t.Errorf("%s unpacks a type that is not imported", form)
		}
	}
}

func TestTwoFilesDeclareOneName(t *testing.T) {
	var files protoregistry.Files
	for i, name := range []string{"A", "B"} {
		// Only the service's file is registered, so protobuf does not object.
		all := prototest.Files(t, map[string]string{
			name + "-types.proto": prototest.Header + fmt.Sprintf("message Same { string field%d = 1; }", i),
			name + ".proto":       prototest.Header + fmt.Sprintf(`import "%s-types.proto";`, name) + serviceOf(name, "Same", fmt.Sprintf("dyn(request).field%d", i)),
		})
		service := must(all.FindDescriptorByName(protoreflect.FullName("test.v1." + name)))
		if err := files.RegisterFile(service.ParentFile()); err != nil {
			t.Fatal(err)
		}
	}
	for _, plan := range compileFiles(t, &files, config).Plans() {
		if _, err := plan.RateLimits[0].Key(&call{}); err != nil {
			t.Errorf("%s: %v", plan.FullMethod, err)
		}
	}
}
