package engine

import (
	"errors"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/rules"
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
	reasonRateLimited                = reason{"RATE_LIMITED", code.Code_RESOURCE_EXHAUSTED, 0, "rate limit exceeded"}
	reasonBanned                     = reason{"BANNED", code.Code_RESOURCE_EXHAUSTED, 0, "temporarily banned for exceeding a rate limit"}
	reasonCostExceedsLimit           = reason{"COST_EXCEEDS_LIMIT", code.Code_RESOURCE_EXHAUSTED, 0, "the call costs more than the rate limit ever allows"}
	reasonLockBusy                   = reason{"LOCK_BUSY", code.Code_ABORTED, busyHint, "the resource is busy"}
	reasonIdempotencyKeyMissing      = reason{"IDEMPOTENCY_KEY_MISSING", code.Code_INVALID_ARGUMENT, 0, "this method requires an idempotency key"}
	reasonIdempotencyKeyReused       = reason{"IDEMPOTENCY_KEY_REUSED", code.Code_INVALID_ARGUMENT, 0, "the idempotency key was already used for a different request"}
	reasonIdempotencyInProgress      = reason{"IDEMPOTENCY_IN_PROGRESS", code.Code_ABORTED, busyHint, "a call with this idempotency key is still running"}
	reasonIdempotencyOutcomeUnknown  = reason{"IDEMPOTENCY_OUTCOME_UNKNOWN", code.Code_FAILED_PRECONDITION, 0, "an earlier call with this idempotency key may have taken effect, and its outcome is unknown"}
	reasonIdempotencyResultNotStored = reason{"IDEMPOTENCY_RESULT_NOT_STORED", code.Code_FAILED_PRECONDITION, 0, "an earlier call with this idempotency key finished, but its result was not kept"}
	reasonRuleEvaluationFailed       = reason{"RULE_EVALUATION_FAILED", code.Code_INVALID_ARGUMENT, 0, "a rule could not be evaluated for this request"}
	reasonStoreUnavailable           = reason{"STORE_UNAVAILABLE", code.Code_UNAVAILABLE, outageHint, "the call cannot be checked at the moment"}
	reasonStoreOverloaded            = reason{"STORE_OVERLOADED", code.Code_UNAVAILABLE, overloadHint, "too many calls are waiting to be checked"}
)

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
func (r *Refusal) AppendQuotas(quotas []Quota) []Quota {
	for _, v := range r.Violations {
		quotas = append(quotas, v.Quota)
	}
	return quotas
}

// ReadCounters reports whether a reply's quotas say what remains. A cost that can
// never fit is refused without a look at the counters. r is nil for an admitted call.
func (r *Refusal) ReadCounters() bool { return r == nil || r.Reason != reasonCostExceedsLimit.name }

// refusal returns a refusal by rule. The rule's own message is for the callers
// that it keeps out, so it does not replace the report of a failure.
func (c *call) refusal(why reason, rule *rules.Rule, cause error) *Refusal {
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
	c.decided(Decision{Rule: r.Rule, Result: resultRefused, Reason: r.Reason, Waited: waited, Err: r.Cause})
	return r
}

// storeFailed refuses the call, unless the caller's leaving explains the failure.
func (c *call) storeFailed(rule *rules.Rule, cause error) error {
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
func (c *call) evaluationFailed(rule *rules.Rule, cause error) error {
	r := c.refusal(reasonRuleEvaluationFailed, rule, cause)
	failure, ok := errors.AsType[*rules.EvalError](cause)
	if !ok {
		return c.refuse(r, 0)
	}
	r.Message += ": " + failure.Error()
	if failure.Err == nil {
		if failure.MalformedVar { // which no caller can mend
			r.Code = code.Code_INTERNAL
			c.incident(expressionFailed, rule.Name, failure)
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
	c.incident(expressionFailed, rule.Name, failure.Err)
	return refused
}
