package interceptor

import (
	"context"
	"errors"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/transport/adapt"
)

// Domain is the domain of the google.rpc.ErrorInfo that every refusal carries.
const Domain = "protoguard"

// A Reason says why a call was refused. It is the reason of the ErrorInfo.
type Reason string

// The reasons. docs/refusals.md says what a caller should do about each.
const (
	ReasonRateLimited                Reason = "RATE_LIMITED"
	ReasonBanned                     Reason = "BANNED"
	ReasonCostExceedsLimit           Reason = "COST_EXCEEDS_LIMIT"
	ReasonLockBusy                   Reason = "LOCK_BUSY"
	ReasonIdempotencyKeyMissing      Reason = "IDEMPOTENCY_KEY_MISSING"
	ReasonIdempotencyKeyReused       Reason = "IDEMPOTENCY_KEY_REUSED"
	ReasonIdempotencyInProgress      Reason = "IDEMPOTENCY_IN_PROGRESS"
	ReasonIdempotencyOutcomeUnknown  Reason = "IDEMPOTENCY_OUTCOME_UNKNOWN"
	ReasonIdempotencyResultNotStored Reason = "IDEMPOTENCY_RESULT_NOT_STORED"
	ReasonRuleEvaluationFailed       Reason = "RULE_EVALUATION_FAILED"
	ReasonServerOverloaded           Reason = "SERVER_OVERLOADED"
	ReasonStoreUnavailable           Reason = "STORE_UNAVAILABLE"
	ReasonStoreOverloaded            Reason = "STORE_OVERLOADED"
)

// A Refusal is the error with which a [Guard] turns a call away. Interceptors
// further out find it with errors.As; gRPC sends it as its GRPCStatus.
type Refusal struct { //nolint:errname // it is an answer first, and an error only to gRPC
	Reason Reason
	Code   codes.Code
	// Method is the full method name, as in "/shop.v1.Orders/Create".
	Method string
	// Rule is the refusing rule. Of several, it is the one with the longest wait.
	Rule string
	// Message is the text for the caller.
	Message string
	// RetryAfter is when to try again, or zero where waiting will not help.
	RetryAfter time.Duration
	// Violations lists every limit that is full.
	Violations []Violation
	// Cause is the failure of a store or an expression, if there was one. It
	// may quote the caller's values, and is never sent.
	Cause error
	// HandlerRan says that the refusal is that of a [Spend], so the call may have had an effect.
	HandlerRan bool
}

// A Violation is a limit that had no room for a call. With
// [ReasonCostExceedsLimit], its Remaining and Reset are not known, and are zero.
type Violation struct {
	Quota
	Message string
}

func newRefusal(r *engine.Refusal) error {
	var violations []Violation
	for _, v := range r.Violations {
		violations = append(violations, Violation{Quota(v.Quota), v.Message})
	}
	return &Refusal{
		Reason: Reason(r.Reason), Code: codes.Code(r.Code), Method: r.Method, Rule: r.Rule, Message: r.Message,
		RetryAfter: r.RetryAfter, Violations: violations, Cause: r.Cause, HandlerRan: r.HandlerRan,
	}
}

func refusalIn(err error) *engine.Refusal {
	r, _ := errors.AsType[*Refusal](err)
	if r == nil {
		return nil
	}
	found := &engine.Refusal{Reason: string(r.Reason), Method: r.Method, Rule: r.Rule, RetryAfter: r.RetryAfter, Err: r}
	for _, v := range r.Violations {
		found.Violations = append(found.Violations, engine.Violation{Quota: rate.Quota(v.Quota), Message: v.Message})
	}
	return found
}

// refusalOf returns what newRefusal made for the reply, or nil.
func refusalOf(r engine.Reply) *Refusal {
	if r.Refusal == nil {
		return nil
	}
	return r.Refusal.Err.(*Refusal) //nolint:errorlint // it is bare
}

// Error reads like any other gRPC status error, and leaves the Cause out.
func (r *Refusal) Error() string { return status.New(r.Code, r.Message).String() }

// GRPCStatus returns the refusal as the caller receives it.
func (r *Refusal) GRPCStatus() *status.Status {
	info := &errdetails.ErrorInfo{
		Domain:   Domain,
		Reason:   string(r.Reason),
		Metadata: map[string]string{"rule": r.Rule, "method": r.Method},
	}
	if r.HandlerRan {
		info.Metadata["handler_ran"] = "true"
	}
	details := []protoadapt.MessageV1{info}
	if r.RetryAfter > 0 {
		delay := time.Duration(adapt.UnitsUp(r.RetryAfter, time.Millisecond)) * time.Millisecond
		details = append(details, &errdetails.RetryInfo{RetryDelay: durationpb.New(delay)})
	}
	if len(r.Violations) > 0 {
		failure := &errdetails.QuotaFailure{}
		for _, v := range r.Violations {
			failure.Violations = append(failure.Violations, &errdetails.QuotaFailure_Violation{
				Subject:     v.Rule,
				Description: v.Message,
				QuotaId:     rate.Quota(v.Quota).ID(),
				QuotaValue:  v.Count,
			})
		}
		details = append(details, failure)
	}
	bare := status.New(r.Code, r.Message)
	if detailed, err := bare.WithDetails(details...); err == nil {
		return detailed
	}
	return bare
}

// A RejectHandler answers for a rule that has refused a call or found it to be a
// duplicate. It returns an error, or a response of the method's own type; to
// change nothing, it returns r.Response, r.Err. With anything else the caller
// gets INTERNAL.
//
// It runs in the caller's context, once the call holds nothing any more. On a
// stream, its response is sent as the last message.
type RejectHandler func(ctx context.Context, r Rejection) (proto.Message, error)

// A Rejection is one of these: a call whose handler did not run, a stream that an each_message
// rule has ended, or a call whose handler returned the refusal of a [Spend].
//
// There is one more case. After a handler in a transaction has run, ReasonStoreUnavailable
// says that its commit failed or is in doubt. Never answer that with a success.
type Rejection struct {
	// Method is the full method name, as in "/shop.v1.Orders/Create".
	Method string
	Rule   string
	// Request is nil on a stream that was refused before any message was read.
	Request proto.Message
	// Refusal is nil for a duplicate that has a stored result.
	Refusal *Refusal
	// Response and Err are what the caller would get: the stored result, or
	// nil and the Refusal. Both are nil for the stored success of a plain HTTP route.
	Response proto.Message
	Err      error
}

func (h RejectHandler) handle(ctx context.Context, method, rule string, request proto.Message, r engine.Reply) (proto.Message, error) {
	stored, _ := r.Response.(proto.Message)
	response, err := h(ctx, Rejection{Method: method, Rule: rule, Request: request, Refusal: refusalOf(r), Response: stored, Err: r.Err})
	if r.Refusal != nil { // the trailers follow a hint that h has changed
		r.Refusal.RetryAfter = refusalOf(r).RetryAfter
	}
	if refusal, ok := err.(*Refusal); ok && refusal == nil { //nolint:errorlint // only a bare one can be nil
		err = engine.ErrNilRefusal
	}
	return response, err
}
