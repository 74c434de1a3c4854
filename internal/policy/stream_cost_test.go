package policy_test

import (
	"fmt"
	"testing"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/rules"
)

func TestAStreamsFinalCostNeedsACost(t *testing.T) {
	check := func(signature, cost string) rules.Mistakes {
		return mistakes(prototest.File(t, fmt.Sprintf(`message M { int64 used = 1; }
			service S { option (protoguard.v1.service) = {%s}; rpc Call%s; }`, limit(cost+` final_cost: "response.used"`), signature)), policy.Config{})
	}
	for _, stream := range []string{"(M) returns (stream M)", "(stream M) returns (M)", "(stream M) returns (stream M)"} {
		for _, cost := range []string{"", `cost: "0"`} {
			wantOne(t, stream+cost, check(stream, cost), "set cost to the most that a stream may use, or replace final_cost with metered")
		}
		expect.Equal(t, "mistakes with a cost", len(check(stream, `cost: "request.used"`)), 0)
	}
	expect.Equal(t, "mistakes of a unary method", len(check("(M) returns (M)", "")), 0)
}
