package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"
	spb "google.golang.org/genproto/googleapis/rpc/status"

	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/engine/answer"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/ground/effect"
	"github.com/protoguard/protoguard/internal/locking"
	"github.com/protoguard/protoguard/internal/policy"
)

// errTryAgain refuses a duplicate for which a retry will have a better answer.
var errTryAgain = &claims.InProgressError{RetryAfter: busyHint}

// interruptionCodes are what handlers and their drivers make of a context that has ended.
var interruptionCodes = []code.Code{code.Code_DEADLINE_EXCEEDED, code.Code_CANCELLED, code.Code_UNKNOWN, code.Code_INTERNAL}

// claimKey claims the call's idempotency key, if it has one, or returns the reply
// of the call that did.
func (c *call) claimKey() (*Reply, error) {
	rule := c.method.Idempotency
	if rule == nil {
		return nil, nil
	}
	applies, err := rule.Applies(c)
	var key, text string
	if applies {
		key, text, err = rule.KeyAndText(c)
	}
	// A blank key counts as none, or all who send one would share a record.
	switch none := key == "" || strings.TrimSpace(text) == ""; {
	case err != nil:
		return nil, c.evaluationFailed(&rule.Rule, err)
	case applies && none && rule.Required:
		return nil, c.refuse(c.refusal(reasonIdempotencyKeyMissing, &rule.Rule, nil), 0)
	case none:
		return nil, nil
	}
	if err := c.readRest(); err != nil {
		return nil, err
	}
	req, err := c.idempotencyRequest(key, text)
	if err != nil {
		return nil, c.evaluationFailed(&rule.Rule, err)
	}
	if err := c.method.safeguard.Check(c.Context, false); err != nil {
		return nil, c.storeFailed(&rule.Rule, err)
	}
	if c.method.claimsLast {
		return c.lockKey(req)
	}

	locks, start := c.locksAhead(), time.Now()
	claim, earlier, err := c.begin(c, req, locks)
	waited := time.Since(start)
	if claim == nil {
		return c.replay(earlier, err, waited)
	}
	c.claim, c.handlerCtx = claim, claim.Context()
	c.decided(telemetry.Decision{Rule: rule.Name, Result: telemetry.Allowed, Waited: waited})
	return nil, nil
}

// hasKey reports whether the call's key has detached it from its caller.
func (c *call) hasKey() bool { return c.claim != nil || c.pending != nil }

// IdempotencyRequest returns the request for a scope and a key of plan's method, as
// its rule encodes them. It lacks only the fingerprint and the plain key.
func IdempotencyRequest(plan *policy.Plan, scope, key string) claims.Request {
	r := plan.Idempotency
	return claims.Request{
		Name:           plan.FullMethod,
		Scope:          scope,
		Key:            key,
		TTL:            r.TTL,
		Wait:           cmp.Or(r.Wait, claims.NoWait),
		Lease:          r.Lease,
		Timeout:        r.Timeout,
		RerunAbandoned: r.RerunAbandoned,
	}
}

func (c *call) idempotencyRequest(key, text string) (req claims.Request, err error) {
	rule := c.method.Idempotency
	scope, err := rule.Scope(c)
	if err != nil {
		return req, err
	}
	req = IdempotencyRequest(c.method.Plan, scope, key)
	if rule.Anonymous(c, scope) {
		c.anonymous = c.newAnonymous(req)
	} else if f, ok := c.forwarding(); ok && f.Unverified {
		c.anonymous = c.newAnonymous(req)
		c.anonymous.NeedsOwner = true
	}
	fingerprint, err := c.fingerprint()
	req.PlainKey, req.Fingerprint, req.FingerprintVersion = text, []byte(fingerprint), c.fingerprintVersion()
	return req, err
}

func (c *call) claimFailed(err error, waited time.Duration) error {
	rule := &c.method.Idempotency.Rule
	var r *Refusal
	switch running, isRunning := errors.AsType[*claims.InProgressError](err); {
	case isRunning:
		r = c.refusal(reasonIdempotencyInProgress, rule, nil)
		r.RetryAfter = running.RetryAfter
	case errors.Is(err, claims.ErrKeyReused):
		r = c.refusal(reasonIdempotencyKeyReused, rule, nil)
	case errors.Is(err, claims.ErrOutcomeUnknown):
		r = c.refusal(reasonIdempotencyOutcomeUnknown, rule, nil)
	case errors.Is(err, claims.ErrResultNotStored):
		r = c.refusal(reasonIdempotencyResultNotStored, rule, nil)
	case errors.Is(err, claims.ErrInvalid):
		return c.evaluationFailed(rule, err)
	default:
		return c.storeFailed(rule, err)
	}
	return c.refuse(r, waited)
}

// replay answers a call that did not get its key: with the earlier result, or else a refusal.
func (c *call) replay(earlier claims.Result, err error, waited time.Duration) (*Reply, error) {
	if err != nil {
		return nil, c.claimFailed(err, waited)
	}
	rule := &c.method.Idempotency.Rule
	a, err := answer.Decode(earlier.Value, c.method.newResponse(c.request))
	if err != nil {
		c.incident(telemetry.ResultUnreadable, rule.Name, err)
		return nil, c.refuse(c.refusal(reasonIdempotencyResultNotStored, rule, nil), waited)
	}
	if !c.anonymous.MayRead(&a) {
		refusal := c.refusal(reasonIdempotencyOutcomeUnknown, rule, nil)
		refusal.Message = "an earlier call with this idempotency key may have taken effect, but it came with other credentials"
		return nil, c.refuse(refusal, waited)
	}
	r := &Reply{Header: a.Header, Trailer: a.Trailer, Replayed: true}
	if a.Status != nil {
		r.Err = c.transport.Error(a.Status)
	} else {
		r.Response = a.Response
	}
	if !c.canReplay(*r) {
		refusal := c.refusal(reasonIdempotencyResultNotStored, rule, nil)
		refusal.Message = "an earlier call with this idempotency key finished, but its result cannot be given over this transport"
		return nil, c.refuse(refusal, waited)
	}
	c.decided(telemetry.Decision{Rule: rule.Name, Result: telemetry.Replayed, Waited: waited})
	return r, nil
}

// storeResult has the reply stored, or else leaves the claim to dropKey. It fails only
// where the handler's writes commit with the result, and that commit is unsafe or in doubt.
func (c *call) storeResult(r Reply) error {
	if c.claim == nil {
		return nil
	}
	rule := c.method.Idempotency
	if cause := context.Cause(c.claim.Context()); errors.Is(cause, claims.ErrClaimLost) {
		c.incident(telemetry.LeaseLost, rule.Name, cause)
	}
	if r.NoEffect || effect.None(r.Err) {
		c.noEffect = true
		return nil
	}
	// A handler that was cut off, or lost its key or a lock, stopped at an unknown point. Its
	// error tells of that, so it is neither an answer nor proof that nothing happened.
	cause := context.Cause(c.handlerCtx)
	lockLost := errors.Is(cause, locking.ErrLost)
	if r.Err != nil && (r.interrupted || lockLost || errors.Is(cause, claims.ErrClaimLost)) {
		return nil
	}
	keep, err := rule.StoreIf(c)
	if err != nil {
		c.incident(telemetry.ExpressionFailed, rule.Name, err)
	}
	switch inTx := claims.Tx(c.handlerCtx) != nil; {
	case !keep && rule.HasStoreIf(), inTx && r.Err != nil:
		c.noEffect = true
		return nil
	case !keep: // the code may be a back end's, and may have come after the work
		return nil
	case inTx && lockLost: // writes made without the lock can still be undone
		c.noEffect = true
		return c.storeFailed(&rule.Rule, cause)
	case slices.Contains(interruptionCodes, c.code) && ended(c.handlerCtx): // the rule's timeout stopped it
		return nil
	}
	// What cannot be encoded is stored empty: the key stays taken, with no result.
	stored, err := c.encode(r)
	if err != nil {
		stored = nil
		c.incident(telemetry.ResultNotStored, rule.Name, err)
	}
	if c.method.endsAtOnce {
		c.result, c.hasResult = stored, true
	} else if r.Err != nil {
		c.claim.Fail(stored)
	} else if err := c.claim.Complete(stored, nil); err != nil {
		c.incident(telemetry.ResultNotStored, rule.Name, err)
		return c.storeFailed(&rule.Rule, err)
	}
	return nil
}

// dropKey ends a claim for which no result was stored.
func (c *call) dropKey(started bool) {
	switch {
	case c.claim == nil:
	case started && !c.noEffect:
		c.claim.Abandon()
	default:
		c.claim.Release()
	}
	if c.pending != nil {
		c.pending.close()
	}
}

func (c *call) encode(r Reply) ([]byte, error) {
	a := answer.Answer{Response: c.response, Header: r.Header, Trailer: r.Trailer, FingerprintVersion: c.fingerprintVersion()}
	switch {
	case r.Sent != nil:
		a.Status = r.Sent
	case r.Err != nil:
		a.Status = &spb.Status{
			Code:    int32(c.code),
			Message: string([]rune(c.message)), // protobuf takes only UTF-8, and gRPC replaces the rest too
			Details: c.transport.Details(r.Err),
		}
	case c.response == nil && r.Response != nil:
		return nil, errors.New("the response is not a protobuf message")
	}
	if c.anonymous != nil {
		c.anonymous.Own(&a)
	}
	return a.Encode()
}
