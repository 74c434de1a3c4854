package policy_test

import (
	"testing"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

func TestPrefetch(t *testing.T) {
	for fields, want := range map[string]string{
		`algorithm: ALGORITHM_SLIDING_WINDOW`: "prefetch: needs a fixed window",
		`algorithm: ALGORITHM_TOKEN_BUCKET`:   "exceed ALGORITHM_TOKEN_BUCKET: remove algorithm, or prefetch",
		`algorithm: ALGORITHM_LEAKY_BUCKET`:   "prefetch: needs a fixed window",
		`count_if: "true"`:                    "remove count_if, or prefetch",
		`final_cost: "1"`:                     "remove final_cost, or prefetch",
		`metered: true`:                       "remove metered, or prefetch",
		`wait: "1s"`:                          "remove wait, or prefetch",
		`ban: "1s"`:                           "remove ban, or prefetch",
	} {
		wantOne(t, fields, mistakes(prototest.File(t, service(limit("prefetch: 10 "+fields))), policy.Config{}), want)
	}
	wantOne(t, "too large", mistakes(prototest.File(t, service(limit("prefetch: 1000000000000001"))), policy.Config{}), "prefetch: must be at most 10^15")
	wantOne(t, "shared", mistakes(prototest.File(t, service(limit("shared: true"), limit("shared: true prefetch: 10"))), policy.Config{}), "prefetch: is 10 here but 0")

	f := compile(t, limit(`prefetch: 1000 wait: "0s" shadow: true cost: "2" limit: {count_from: "5", calendar: CALENDAR_DAY}`))
	expect.Equal(t, "prefetch", f.limit(0).Prefetch, 1000)
}
