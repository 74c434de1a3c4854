package policy

import (
	"github.com/protoguard/protoguard/internal/expr"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

// checkPrefetch reports the options that prefetch would make inexact. Prefetched units are used
// later than they were charged, or lie unused at another replica.
func (c *ruleCompiler) checkPrefetch(option *protoguardv1.RateLimit, r *RateLimit) {
	if option.GetPrefetch() > expr.MaxUnits {
		c.mistake("prefetch", "must be at most 10^15")
	}
	if r.Algorithm != protoguardv1.Algorithm_ALGORITHM_FIXED_WINDOW {
		c.mistake("prefetch", "needs a fixed window, since units that are used later than they were charged could exceed %s: remove algorithm, or prefetch", r.Algorithm)
	}
	for _, outcome := range []struct {
		field string
		set   bool
	}{{"count_if", option.GetCountIf() != ""}, {"final_cost", option.GetFinalCost() != ""}, {"metered", r.Metered}} {
		if outcome.set {
			c.mistake("prefetch", "an outcome limit reserves each call's cost in the store: remove %s, or prefetch", outcome.field)
		}
	}
	if r.Wait > 0 {
		c.mistake("prefetch", "prefetched units would overtake the calls that queue: remove wait, or prefetch")
	}
	if r.Ban > 0 {
		c.mistake("prefetch", "units that another replica holds could get a caller banned below the limit: remove ban, or prefetch")
	}
}
