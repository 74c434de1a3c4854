package policy

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/expr"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

// What one decision in the ratelimit package can hold.
const (
	maxLimits     = 8
	maxRateLimits = 32
)

func (c *ruleCompiler) rateLimit(option *protoguardv1.RateLimit) *RateLimit {
	r := &RateLimit{
		Algorithm:   cmp.Or(option.GetAlgorithm(), protoguardv1.Algorithm_ALGORITHM_FIXED_WINDOW),
		Wait:        c.duration("wait", option.GetWait(), 0, 0, maxWait),
		WaitSet:     option.GetWait() != "",
		Ban:         c.duration("ban", option.GetBan(), 0, time.Millisecond, maxDuration),
		Shadow:      option.GetShadow(),
		Shared:      option.GetShared(),
		EachMessage: option.GetEachMessage() && c.env != nil && expr.IsStream(c.method),
		Outcome:     option.GetCountIf() != "" || option.GetFinalCost() != "" || option.GetMetered(),
		Metered:     option.GetMetered(),
		Prefetch:    int64(min(option.GetPrefetch(), expr.MaxUnits)),
		TrackTop:    option.GetTrackTop(),
		cost:        c.units("cost", option.GetCost(), expr.Units),
		countIf:     c.optional("count_if", option.GetCountIf(), expr.Condition.AfterHandler()),
		finalCost:   c.units("final_cost", option.GetFinalCost(), expr.Units.AfterHandler()),
	}
	switch {
	case r.Metered:
		c.checkMetered(option)
	case option.GetEachMessage() && r.Outcome:
		c.mistake("each_message", "a single message has no outcome for count_if or final_cost to judge: use cost, or a second rule")
	case r.finalCost != nil && expr.IsStream(c.method) && (option.GetCost() == "" || isZero(r.cost)):
		c.mistake("final_cost", "a client that leaves a stream before its total is sent pays only cost: "+
			"set cost to the most that a stream may use, or replace final_cost with metered: true")
	}
	if r.Prefetch > 0 {
		c.checkPrefetch(option, r)
	}
	if option.GetEachMessage() && !r.EachMessage && c.level == LevelMethod {
		c.mistake("each_message", "the method is not a stream")
	}
	if n := len(option.GetLimit()); n == 0 || n > maxLimits {
		c.mistake("limit", "a rule needs 1 to %d limits, and this one has %d", maxLimits, n)
	}
	k := c.key("key", option.GetKey(), expr.StateKey)
	for i, limit := range option.GetLimit() {
		field := fmt.Sprintf("limit[%d]", i)
		l := c.limit(field, limit, r.Algorithm, k)
		same := func(other *Limit) bool { return other.Per == l.Per && other.Period == l.Period }
		if (l.Per != 0 || l.Period != "") && slices.ContainsFunc(r.Limits, same) {
			c.mistake(field+"."+periodFields(limit)[0], "another of the rule's limits has the same period: keep one, or move it to a second rule")
		}
		r.Limits, r.Quota = append(r.Limits, l), r.Quota || l.Period != ""
	}
	c.billing(option, r)
	r.OnStoreError = cmp.Or(option.GetOnStoreError(), r.defaultOnStoreError())
	if !c.failed && r.Algorithm != protoguardv1.Algorithm_ALGORITHM_FIXED_WINDOW && !slices.ContainsFunc(r.Limits, func(l *Limit) bool { return l.Per != 0 }) {
		c.mistake("algorithm", "has no effect, since it is for limits with per: one with calendar or resets_at is always a fixed window")
	}
	r.Rule = c.rule(k, "rate limit", c.config.RateLimitStores)
	r.KeyVersion = option.GetKeyVersion()
	if !c.failed && r.KeyVersion > 0 && !slices.ContainsFunc(r.Limits, func(l *Limit) bool { return l.Period != "" }) {
		c.mistake("key_version", "has no effect, since only a rule with calendar or resets_at is held to its keys: remove it")
	}
	c.checkSameCounters(r)
	return r
}

// defaultOnStoreError refuses for a quota or a metered rule. Counting locally would give each
// replica a whole budget to spend in an outage.
func (r *RateLimit) defaultOnStoreError() protoguardv1.OnStoreError {
	if r.Quota || r.Metered {
		return protoguardv1.OnStoreError_ON_STORE_ERROR_REFUSE
	}
	return protoguardv1.OnStoreError_ON_STORE_ERROR_LOCAL
}

func (c *ruleCompiler) checkMetered(option *protoguardv1.RateLimit) {
	const exact = "a metered call is charged what its handler spends, however it ends: remove %s, or metered"
	if option.GetCountIf() != "" {
		c.mistake("count_if", exact, "count_if")
	}
	if option.GetFinalCost() != "" {
		c.mistake("final_cost", exact, "final_cost")
	}
	if option.GetEachMessage() {
		c.mistake("each_message", "a metered rule counts for the whole stream: remove each_message, and call Spend for each message")
	}
	if option.GetAlgorithm() == protoguardv1.Algorithm_ALGORITHM_LEAKY_BUCKET {
		c.mistake("algorithm", "a leaky bucket spaces calls and holds no budget to spend from: give a metered rule a window or a token bucket")
	}
}

func (c *ruleCompiler) limit(field string, option *protoguardv1.Limit, algorithm protoguardv1.Algorithm, k expr.Key) *Limit {
	l := &Limit{
		Count:     int64(min(option.GetCount(), expr.MaxUnits)),
		CountFrom: option.GetCountFrom(),
		Burst:     int64(min(option.GetBurst(), expr.MaxUnits)),
		Message:   cmp.Or(option.GetMessage(), c.option.GetMessage()),
		Varies:    option.GetCountFrom() != "" || option.GetResetsAt() != "" || len(option.GetAllow()) > 0,
		countFrom: c.units(field+".count_from", option.GetCountFrom(), expr.Units),
		allow:     c.allowlist(field+".allow", option.GetAllow(), k),
	}
	c.period(field, option, l)
	switch hasCount := option.Count != nil; {
	case hasCount == (l.CountFrom != ""):
		c.mistake(field+".count", "set exactly one of count and count_from")
	case option.GetCount() > expr.MaxUnits:
		c.mistake(field+".count", "must be at most 10^15")
	case hasCount && l.Count == 0 && l.Burst > 0:
		c.mistake(field+".burst", "has no effect, since a count of 0 refuses every call")
	}
	if l.Burst > 0 && l.Period != "" {
		c.mistake(field+".burst", "is for a token bucket with per: a limit with calendar or resets_at has all its room at once")
	} else if l.Burst > 0 && algorithm != protoguardv1.Algorithm_ALGORITHM_TOKEN_BUCKET {
		c.mistake(field+".burst", "needs algorithm: ALGORITHM_TOKEN_BUCKET")
	}
	if option.GetBurst() > expr.MaxUnits {
		c.mistake(field+".burst", "must be at most 10^15")
	}
	return l
}
