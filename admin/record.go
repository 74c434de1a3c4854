package admin

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/answer"
	"github.com/protoguard/protoguard/internal/policy"
)

// A RecordKey names an idempotency record by plain values, as a [Target] does.
type RecordKey struct {
	Method string
	Key    []string
	// Scope has the value of each part of the rule's scope, which by default is the user. Leave it
	// empty for the anonymous user, and for a scope that is a constant.
	Scope []string
}

// A Record is what is known of an idempotency key.
type Record struct {
	Method protoreflect.MethodDescriptor
	State  idempotency.State
	// Attempt counts the handler's runs, from 1.
	Attempt int
	// LeaseLeft is the time until a running call counts as abandoned, unless renewed.
	LeaseLeft time.Duration
	// Answer is what a retry gets. It is nil unless the record is completed and
	// these descriptors can read it.
	Answer *Answer
}

// An Answer holds a Response, or else a Status that is not OK.
type Answer struct {
	Response        proto.Message
	Status          *status.Status
	Header, Trailer metadata.MD
}

// Record returns a key's record, or [ErrNotFound], and changes nothing.
func (a *Admin) Record(ctx context.Context, key RecordKey) (Record, error) {
	r, err := a.findRecord(ctx, key)
	if err != nil {
		return Record{}, err
	}
	record := Record{Method: r.plan.Method, State: r.State, Attempt: r.Attempt, LeaseLeft: r.LeaseLeft}
	if stored, err := answer.Decode(r.Result, newMessage(r.plan.Method.Output())); err == nil {
		record.Answer = &Answer{Response: stored.Response, Header: stored.Header, Trailer: stored.Trailer}
		if stored.Status != nil {
			record.Answer.Status = status.FromProto(stored.Status)
		}
	}
	return record, nil
}

// ResolveRecord gives an abandoned call the answer that its retries will get. Use
// it where the call proves to have had its effect. For a record in any other state
// the error is [ErrConflict].
func (a *Admin) ResolveRecord(ctx context.Context, key RecordKey, with Answer) error {
	r, err := a.findRecord(ctx, key)
	if err != nil {
		return err
	}
	result, err := with.encode(r.plan.Method)
	if err != nil {
		return err
	}
	return recordError(r.runner.Resolve(ctx, r.request, result))
}

// DeleteRecord frees a key, so that the next call with it runs the handler, even
// if an earlier one has. While a call is running the error is [ErrConflict].
func (a *Admin) DeleteRecord(ctx context.Context, key RecordKey) error {
	r, err := a.findRecord(ctx, key)
	if err != nil {
		return err
	}
	return recordError(r.runner.Delete(ctx, r.request))
}

type foundRecord struct {
	idempotency.Record
	plan    *policy.Plan
	runner  *claims.Runner
	request claims.Request
}

func (a *Admin) findRecord(ctx context.Context, k RecordKey) (r foundRecord, err error) {
	if r.plan, err = a.findPlan(k.Method); err != nil {
		return r, err
	}
	rule := r.plan.Idempotency
	if rule == nil {
		return r, fail(ErrInvalid, "%s has no idempotency rule", r.plan.FullMethod)
	}
	if isOwnStore(rule.Store) && a.backend().Runners[rule.Store] == nil {
		return r, fail(ErrInvalid, "%s keeps its records in the store %q: if that is PostgreSQL, give its URL with --postgres, or in Go Options.IdempotencyStore",
			r.plan.FullMethod, rule.Store)
	}
	if r.runner, err = storeOf(a.backend().Runners, &rule.Rule); err != nil {
		return r, err
	}
	key, err := rule.KeyFromText(k.Key...)
	if err != nil {
		return r, fail(ErrInvalid, "the key: %w", err)
	}
	scope, err := rule.ScopeFromText(k.Scope...)
	if err != nil {
		return r, fail(ErrInvalid, "the scope: %w", err)
	}
	r.request = engine.IdempotencyRequest(r.plan, scope, key)
	if r.Record, err = r.runner.Inspect(ctx, r.request); err == nil && r.State == idempotency.Absent {
		return r, fail(ErrNotFound, "%s has no record for the key %.200q in the scope %q = %.200q", r.plan.FullMethod, k.Key, rule.ScopeSource, k.Scope)
	}
	return r, recordError(err)
}

func recordError(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, idempotency.ErrInvalid):
		return fail(ErrInvalid, "%w", err)
	case errors.Is(err, idempotency.ErrNotAbandoned), errors.Is(err, idempotency.ErrInProgress):
		return fail(ErrConflict, "%w", err)
	}
	return unavailable(err)
}

func (a Answer) encode(method protoreflect.MethodDescriptor) ([]byte, error) {
	stored := answer.Answer{Response: a.Response, Header: a.Header, Trailer: a.Trailer}
	switch failed := a.Status.Code() != codes.OK; {
	case failed == (a.Response != nil):
		return nil, fail(ErrInvalid, "an answer is either a response or a status other than OK")
	case failed:
		stored.Status = a.Status.Proto()
	case proto.MessageName(a.Response) != method.Output().FullName():
		return nil, fail(ErrInvalid, "%s returns %s, not %s", method.FullName(), method.Output().FullName(), proto.MessageName(a.Response))
	}
	result, err := stored.Encode()
	if err != nil {
		return nil, fail(ErrInvalid, "the answer cannot be encoded: %w", err)
	}
	return result, nil
}

// newMessage prefers the generated type, so that callers can assert it.
func newMessage(d protoreflect.MessageDescriptor) proto.Message {
	if generated, err := protoregistry.GlobalTypes.FindMessageByName(d.FullName()); err == nil && generated.Descriptor() == d {
		return generated.New().Interface()
	}
	return dynamicpb.NewMessage(d)
}
