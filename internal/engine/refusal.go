package engine

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"

	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/ground/duration"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/ratelimit"
)

// A reason is a ground for refusing a call, with the defaults of its refusals.
type reason struct {
	name       string
	code       code.Code
	retryAfter time.Duration
	message    string
}

// Nobody knows when a holder, an outage or overload will end, so these hints are guesses.
const (
	busyHint     = 250 * time.Millisecond
	outageHint   = 500 * time.Millisecond
	overloadHint = time.Second
)

var (
	reasonRateLimited                = reason{rate.Reasons[ratelimit.Limited], code.Code_RESOURCE_EXHAUSTED, 0, "rate limit exceeded"}
	reasonBanned                     = reason{rate.Reasons[ratelimit.Banned], code.Code_RESOURCE_EXHAUSTED, 0, "temporarily banned for exceeding a rate limit"}
	reasonCostExceedsLimit           = reason{rate.Reasons[ratelimit.TooCostly], code.Code_RESOURCE_EXHAUSTED, 0, "the call costs more than the rate limit ever allows"}
	reasonLockBusy                   = reason{"LOCK_BUSY", code.Code_ABORTED, busyHint, "the resource is busy"}
	reasonIdempotencyKeyMissing      = reason{"IDEMPOTENCY_KEY_MISSING", code.Code_INVALID_ARGUMENT, 0, "this method requires an idempotency key"}
	reasonIdempotencyKeyReused       = reason{"IDEMPOTENCY_KEY_REUSED", code.Code_INVALID_ARGUMENT, 0, "the idempotency key was already used for a different request"}
	reasonIdempotencyInProgress      = reason{"IDEMPOTENCY_IN_PROGRESS", code.Code_ABORTED, busyHint, "a call with this idempotency key is still running"}
	reasonIdempotencyOutcomeUnknown  = reason{"IDEMPOTENCY_OUTCOME_UNKNOWN", code.Code_FAILED_PRECONDITION, 0, "an earlier call with this idempotency key may have taken effect, and its outcome is unknown"}
	reasonIdempotencyResultNotStored = reason{"IDEMPOTENCY_RESULT_NOT_STORED", code.Code_FAILED_PRECONDITION, 0, "an earlier call with this idempotency key finished, but its result was not kept"}
	reasonRuleEvaluationFailed       = reason{"RULE_EVALUATION_FAILED", code.Code_INVALID_ARGUMENT, 0, "a rule could not be evaluated for this request"}
	reasonServerOverloaded           = reason{"SERVER_OVERLOADED", code.Code_UNAVAILABLE, overloadHint, "the server is overloaded"}
	reasonStoreUnavailable           = reason{"STORE_UNAVAILABLE", code.Code_UNAVAILABLE, outageHint, "the call cannot be checked at the moment"}
	reasonStoreOverloaded            = reason{"STORE_OVERLOADED", code.Code_UNAVAILABLE, overloadHint, "too many calls are waiting to be checked"}
)

var verdictReasons = map[ratelimit.Verdict]reason{
	ratelimit.Limited:   reasonRateLimited,
	ratelimit.Banned:    reasonBanned,
	ratelimit.TooCostly: reasonCostExceedsLimit,
}

// A Refusal says why a rule turned a call away. interceptor.Refusal documents its fields.
type Refusal struct { //nolint:errname // it is an answer first
	Reason, Method, Rule, Message string
	Code                          code.Code
	RetryAfter                    time.Duration
	Violations                    []Violation
	Cause                         error
	// HandlerRan says that it is a Spend that was refused.
	HandlerRan bool
	// Err is the error that the caller and the user's code get: see [Config.RefusalError].
	Err error

	onReject string
}

func (r *Refusal) Error() string { return r.Message }

// AppendQuotas appends the limits that had no room.
func (r *Refusal) AppendQuotas(quotas []rate.Quota) []rate.Quota {
	for _, v := range r.Violations {
		quotas = append(quotas, v.Quota)
	}
	return quotas
}

// ReadCounters reports whether the reply's quotas say what remains. They do not if the cost can
// never fit, since that is refused without reading the counters. r is nil for an admitted call.
func (r *Refusal) ReadCounters() bool { return r == nil || r.Reason != reasonCostExceedsLimit.name }

// refusal returns a refusal by rule. It has the rule's own message, unless the cause is a failure:
// that message was written for callers who have hit the rule.
func (c *call) refusal(why reason, rule *policy.Rule, cause error) *Refusal {
	r := &Refusal{
		Reason: why.name, Code: why.code, Message: why.message, RetryAfter: why.retryAfter,
		Method: c.method.FullMethod, Rule: rule.Name, Cause: cause, onReject: rule.OnReject,
	}
	if cause == nil && rule.Message != "" {
		r.Message = rule.Message
	}
	return r
}

// refuse reports r as its rule's decision, and returns it.
func (c *call) refuse(r *Refusal, waited time.Duration) error {
	c.decided(telemetry.Decision{Rule: r.Rule, Result: telemetry.Refused, Reason: r.Reason, Waited: waited, Err: r.Cause})
	return r
}

// storeFailed refuses the call, unless the caller's leaving explains the failure.
func (c *call) storeFailed(rule *policy.Rule, cause error) error {
	if err := c.Err(); err != nil {
		return c.contextError(err)
	}
	why := reasonStoreUnavailable
	if errors.Is(cause, redislink.ErrOverloaded) {
		why = reasonStoreOverloaded
	}
	return c.refuse(c.refusal(why, rule, cause), 0)
}

// evaluationFailed refuses a call for which an expression has no value.
func (c *call) evaluationFailed(rule *policy.Rule, cause error) error {
	r := c.refusal(reasonRuleEvaluationFailed, rule, cause)
	failure, ok := errors.AsType[*expr.EvalError](cause)
	if !ok {
		return c.refuse(r, 0)
	}
	r.Message += ": " + failure.Error()
	if failure.Err == nil {
		if failure.MalformedVar { // which no caller can mend
			r.Code = code.Code_INTERNAL
			c.incident(telemetry.ExpressionFailed, rule.Name, failure)
		}
		return c.refuse(r, 0)
	}

	// It was a variable's function that failed.
	r.Cause, r.Code, r.RetryAfter = failure.Err, code.Code_UNAVAILABLE, outageHint
	refused := c.refuse(r, 0)
	if _, _, ok := c.transport.Status(failure.Err); ok {
		return failure.Err
	}
	if err := c.Err(); err != nil {
		return c.contextError(err)
	}
	c.incident(telemetry.ExpressionFailed, rule.Name, failure.Err)
	return refused
}

// A Violation is a limit that had no room for a call.
type Violation struct {
	rate.Quota
	Message string
}

// limitRefusal returns a refusal that lists every full limit, and names the rule that keeps the
// caller out for longest.
func (c *call) limitRefusal(ch *charge, d *ratelimit.Decision) *Refusal {
	var violations []Violation
	blamed, longest := 0, time.Duration(-1)
	for i, result := range d.Results {
		if result.Verdict == ratelimit.Allowed || ch.checks[i].Rule.Shadow {
			continue
		}
		violations = ch.appendViolations(violations, i, result)
		if wait := cmp.Or(result.RetryAfter, math.MaxInt64); wait > longest {
			blamed, longest = i, wait
		}
	}
	r := c.refusal(verdictReasons[d.Results[blamed].Verdict], &ch.limits[blamed].Rule, nil)
	r.RetryAfter, r.Violations = d.RetryAfter, violations

	var messages []string
	for _, v := range violations {
		if !slices.Contains(messages, v.Message) {
			messages = append(messages, v.Message)
		}
	}
	r.Message = cmp.Or(strings.Join(messages, "; "), r.Message)
	return r
}

// appendViolations adds the full limits of check i. During a ban none may be full any more, and it
// then adds the rule's first limit.
func (ch *charge) appendViolations(violations []Violation, i int, result ratelimit.Result) []Violation {
	rule := ch.checks[i].Rule
	anyFull := slices.ContainsFunc(result.Limits, func(u ratelimit.Usage) bool { return u.Full })
	for j, usage := range result.Limits {
		if rule.Limits[j].Exempt || anyFull && !usage.Full {
			continue
		}
		v := Violation{Quota: ch.limits[i].Standing(j, result), Message: ch.limits[i].Limits[j].Message}
		if v.Message == "" {
			v.Message = describeViolation(v.Quota, result.Verdict, rule.Limits[j].Count, ch.checks[i].Blocked)
		}
		if violations = append(violations, v); !anyFull {
			break
		}
	}
	return violations
}

func describeViolation(q rate.Quota, verdict ratelimit.Verdict, count int64, blocked bool) string {
	text := verdictReasons[verdict].message
	switch prepaid := count == 0 && q.Period != "" && !blocked && verdict != ratelimit.Banned; {
	case prepaid && q.Granted == 0:
		return fmt.Sprintf("no credit is left (%s)", q.Rule)
	case prepaid:
		return fmt.Sprintf("not enough credit is left (%s: %d)", q.Rule, q.Granted)
	case count == 0:
		text = "the rate limit allows no calls"
	}
	return fmt.Sprintf("%s (%s: %d per %s)", text, q.Rule, count, duration.FormatPeriod(q.Per, q.Period))
}
