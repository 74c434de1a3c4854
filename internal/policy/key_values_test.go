package policy_test

import (
	"testing"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

func TestKeyValuesHaveOneSpelling(t *testing.T) {
	set, err := policy.Compile(prototest.File(t, `import "google/protobuf/timestamp.proto";
		enum Plan { PLAN_FREE = 0; PLAN_PRO = 1; }
		message M { Plan plan = 1; int64 n = 2; bool b = 3; google.protobuf.Timestamp at = 4; }
		service S { rpc Call(M) returns (M) { option (protoguard.v1.method).rate_limit = {
			name: "a" key: ["request.plan", "request.n", "request.b", "request.at", "client_ip"] limit: {count: 1, per: "1s"}}; } }`), policy.Config{})
	expect.NoError(t, err)
	rule := set.Plans()[0].RateLimits[0]
	want := []string{"1", "42", "true", "2030-01-31T11:00:00.5Z", "2001:db8::/64"}
	for _, typed := range [][]string{{"PLAN_PRO", " 42", "1", "2030-01-31T12:00:00.5+01:00", "2001:db8::1"}, want} {
		got, err := rule.KeyValuesFromText(typed...)
		expect.NoError(t, err)
		expect.Equal(t, "values", got, want)
	}
	if _, err := rule.KeyValuesFromText("1"); err == nil {
		t.Error("too few values were accepted")
	}
}
