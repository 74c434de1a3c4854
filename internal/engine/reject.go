package engine

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/engine/telemetry"
)

// A RejectHandler replaces r, which is a refusal or a replay by the named rule.
type RejectHandler func(ctx context.Context, method, rule string, request proto.Message, r Reply) (proto.Message, error)

// ErrNilRefusal is returned by a RejectHandler in place of a typed nil error.
var ErrNilRefusal = errors.New("a nil *Refusal as its error")

// reject lets the rule's on_reject handler replace a refusal or a replay.
func (c *call) reject(r *Reply, request proto.Message) {
	var rule, name string
	switch {
	case r.Refusal != nil:
		rule, name = r.Refusal.Rule, r.Refusal.onReject
	case r.Replayed:
		rule, name = c.method.Idempotency.Name, c.method.Idempotency.OnReject
	default:
		return
	}
	c.transport.Rejected(c.Context, *r)
	if name == "" {
		return
	}
	response, err := c.method.engine.config.OnReject[name](c.Context, c.method.FullMethod, rule, request, *r)
	if r.Replayed && r.Response == nil && r.Err == nil && response == nil && err == nil {
		return // a plain route's response, unchanged
	}
	if problem := c.method.checkAnswer(response, err); problem != "" {
		err = c.newError(code.Code_INTERNAL, fmt.Sprintf("the on_reject handler %q returned %s", name, problem))
		c.incident(telemetry.BadRejectHandler, rule, err)
	}
	if r.Response, r.Err = nil, err; err == nil {
		r.Response = response
	}
}

// checkAnswer says what is wrong with a RejectHandler's answer. A transport would
// send a message of another type, and the client would misread its fields.
func (m *Method) checkAnswer(response proto.Message, err error) (problem string) {
	if errors.Is(err, ErrNilRefusal) {
		return err.Error()
	}
	if err != nil {
		return ""
	}
	if response == nil || !response.ProtoReflect().IsValid() {
		return "neither a response nor an error"
	}
	if got, want := response.ProtoReflect().Descriptor().FullName(), m.Method.Output().FullName(); got != want {
		return fmt.Sprintf("a %s instead of a %s", got, want)
	}
	return ""
}
