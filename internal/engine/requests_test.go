package engine

import (
	"reflect"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/locking"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/ratelimit"
)

// Names and scopes end up in stored keys: a change here orphans users' state.
func TestMapping(t *testing.T) {
	set, err := policy.Compile(prototest.File(t, `message M {} service S { rpc Call(M) returns (M) { option (protoguard.v1.method) = {
		rate_limit: {name: "own" algorithm: ALGORITHM_TOKEN_BUCKET limit: {count: 1, per: "1s", burst: 2} wait: "0s" ban: "1h"}
		rate_limit: {name: "shared" shared: true shadow: true algorithm: ALGORITHM_SLIDING_WINDOW limit: {count: 3, per: "1m"}
			on_store_error: ON_STORE_ERROR_ALLOW}
		idempotency: {wait: "0s" ttl: "1h" lease: "2s" timeout: "3s" rerun_abandoned: true}
		lock: {name: "l" permits: 2 wait: "4s" lease: "5s"}
	}; } }`), policy.Config{HasUser: true})
	if err != nil {
		t.Fatal(err)
	}
	const method = "/test.v1.S/Call"
	plan := set.Plan(method)
	for _, tc := range []struct{ got, want any }{
		{*rate.Bind(plan, plan.RateLimits[0], nil).Bound, ratelimit.Rule{
			Name: "own", Scope: method, Algorithm: ratelimit.TokenBucket, Wait: ratelimit.NoWait, Ban: time.Hour, OnStoreError: ratelimit.OnStoreErrorLocal,
			Limits: []ratelimit.Limit{{Count: 1, Per: time.Second, Burst: 2}},
		}},
		{*rate.Bind(plan, plan.RateLimits[1], nil).Bound, ratelimit.Rule{
			Name: "shared", Algorithm: ratelimit.SlidingWindow, Shadow: true, OnStoreError: ratelimit.OnStoreErrorAllow,
			Limits: []ratelimit.Limit{{Count: 3, Per: time.Minute}},
		}},
		{IdempotencyRequest(plan, "scope", "key"), claims.Request{
			Name: method, Scope: "scope", Key: "key",
			Wait: claims.NoWait, TTL: time.Hour, Lease: 2 * time.Second, Timeout: 3 * time.Second, RerunAbandoned: true,
		}},
		{lockRequest(plan.Locks[0], 2, []string{"key"}, nil), locking.Request{Name: "l", Keys: []string{"key"}, Permits: 2, Wait: 4 * time.Second, Lease: 5 * time.Second}},
	} {
		if !reflect.DeepEqual(tc.got, tc.want) {
			t.Errorf("got  %+v\nwant %+v", tc.got, tc.want)
		}
	}
}

// A constantCall serves expressions that read nothing.
type constantCall struct{ expr.Call }

func TestATierLeavesTheSharedRuleAlone(t *testing.T) {
	set, err := policy.Compile(prototest.File(t, `message M {} service S { rpc Call(M) returns (M) { option (protoguard.v1.method) = {
		rate_limit: {name: "tier" limit: {count_from: "3 + 4", per: "1s"}}
	}; } }`), policy.Config{})
	if err != nil {
		t.Fatal(err)
	}
	plan := set.Plan("/test.v1.S/Call")
	limit := rate.Bind(plan, plan.RateLimits[0], nil)
	check, _, err := limit.Check(constantCall{}, override.Set{})
	if err != nil || check.Rule.Limits[0].Count != 7 || limit.Bound.Limits[0].Count == 7 {
		t.Errorf("the call has %+v and all calls have %+v: %v", check.Rule, limit.Bound, err)
	}
}
