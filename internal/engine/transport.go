package engine

import (
	"context"
	"errors"

	"google.golang.org/genproto/googleapis/rpc/code"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/protoguard/protoguard/internal/engine/rate"
)

// A Transport is all that the engine knows of the way a call came. If its answers are not protobuf
// messages, it also has CanReplay(Reply) bool, which says whether it can send a stored reply.
type Transport interface {
	Caller

	// Status returns the code and the message of an error, if it has a code.
	Status(err error) (_ code.Code, message string, ok bool)
	// Details returns what else the error carries. It is asked only for a record.
	Details(err error) []*anypb.Any
	// Error is the reverse of Status and Details.
	Error(status *spb.Status) error

	// Rejected is called for a refusal or a replay, before on_reject sees it. For a replay it must
	// send the reply's Header and Trailer, as the handler did the first time.
	Rejected(ctx context.Context, r Reply)
	// Report writes the engine's metadata for the final reply, if there is any: that
	// of a refusal, the mark of a replay, or the quotas that admitted the call.
	Report(ctx context.Context, r Reply, quotas []rate.Quota)
}

// A Reply is what a handler, a record or a rule answers.
type Reply struct {
	Response        any
	Err             error
	Header, Trailer map[string][]string
	// Sent is the status that the caller gets for Err, if the transport hides some of Err from
	// callers. It is what a replay gets too. Expressions see Err itself.
	Sent *spb.Status
	// NoEffect says that nothing happened, for an answer that has no error to say so.
	NoEffect bool
	// Refusal is set if this call's own rules refused it, whatever on_reject made of that.
	Refusal  *Refusal
	Replayed bool
	// interrupted says that the handler was stopped before it had finished,
	// whether or not it returned an error.
	interrupted bool
}

func (c *call) report(r Reply, quotas func(buffer []rate.Quota) []rate.Quota) {
	if r.Refusal == nil && c.method.engine.config.ReportQuotas {
		c.transport.Report(c.Context, r, quotas(nil))
	} else if r.Refusal != nil || r.Replayed {
		c.transport.Report(c.Context, r, nil)
	}
}

// canReplay reports whether a stored reply means something to the caller. An error
// does to all, but the response of a plain HTTP route is no message.
func (c *call) canReplay(r Reply) bool {
	if t, ok := c.transport.(interface{ CanReplay(Reply) bool }); ok {
		return t.CanReplay(r)
	}
	return r.Err != nil || r.Response != nil
}

// statusOf returns the code and the message that the caller gets for err.
func (c *call) statusOf(err error) (code.Code, string) {
	if err == nil {
		return code.Code_OK, ""
	}
	switch found, message, ok := c.transport.Status(err); {
	case ok:
		return found, message
	case errors.Is(err, context.DeadlineExceeded):
		return code.Code_DEADLINE_EXCEEDED, err.Error()
	case errors.Is(err, context.Canceled):
		return code.Code_CANCELLED, err.Error()
	}
	return code.Code_UNKNOWN, err.Error()
}

func (c *call) newError(code code.Code, message string) error {
	return c.transport.Error(&spb.Status{Code: int32(code), Message: message})
}

// contextError gives the error of an ended context its code.
func (c *call) contextError(err error) error { return c.newError(c.statusOf(err)) }

func (c *call) notProtobuf() error {
	return c.newError(code.Code_INTERNAL, "the rules of this method need protobuf messages, and its codec gives something else")
}
