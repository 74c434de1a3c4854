package engine

import (
	"context"

	"google.golang.org/protobuf/proto"
)

// A Forwarding is what the proxy knows of a call whose handler runs in another process. An
// error alone does not tell how far such a call has come.
type Forwarding struct {
	// Unverified says that nothing has authenticated the caller. Whatever the scope of its key, it
	// is then replayed only an answer that was given to the same credentials.
	Unverified bool
	// Delivery is set by the handler, before it returns an error.
	Delivery Delivery
	// AwaitAnswers runs before a refused message ends a stream. A handler in this process has dealt
	// with the earlier messages by then, but the upstream may not have.
	AwaitAnswers func()
}

// A Delivery is what has become of a forwarded call that failed.
type Delivery int

const (
	// Answered says that the error is the upstream's own.
	Answered Delivery = iota
	// AnsweredWithoutEffect says that the upstream has also vouched that nothing changed.
	AnsweredWithoutEffect
	// NotDelivered says that the upstream has surely not begun the call.
	NotDelivered
	// CutOff says that the upstream may have done the work, and its answer is lost.
	CutOff
)

type forwardingKey struct{}

// WithForwarding returns the context in which to run a forwarded call.
func WithForwarding(ctx context.Context, f *Forwarding) context.Context {
	return context.WithValue(ctx, forwardingKey{}, f)
}

// forwarding returns false for a call whose handler is in this process.
func (c *call) forwarding() (*Forwarding, bool) {
	f, ok := c.Context.Value(forwardingKey{}).(*Forwarding)
	return f, ok
}

// mayNotArrive reports whether the call's quotas must stay reserved, since its upstream may never get it.
func (c *call) mayNotArrive() bool {
	if !c.method.refusesAfterLimits() { // they are plain charges then, which can be cancelled
		return false
	}
	_, forwarded := c.forwarding()
	return forwarded
}

// noteDelivery adds the proxy's knowledge to the handler's reply. If the upstream never got the
// call, it gives back all charges and returns false.
func (c *call) noteDelivery(r *Reply) (delivered bool) {
	if r.Err == nil {
		return true
	}
	f, ok := c.forwarding()
	if !ok {
		return true
	}
	switch f.Delivery {
	case NotDelivered:
		for _, ch := range [...]*charge{&c.admitted, c.reserved} {
			if ch.granted() && !ch.settled {
				c.refund(ch)
			}
		}
		return false
	case CutOff:
		r.interrupted = true
	case AnsweredWithoutEffect:
		r.NoEffect = true
	case Answered:
	}
	return true
}

func (c *call) awaitAnswers() {
	if f, ok := c.forwarding(); ok {
		f.AwaitAnswers()
	}
}

// ChargeOpening makes the charges for opening a forwarded stream final. Until then they can be
// given back. It must not run once the stream's handler has returned.
func ChargeOpening(ctx context.Context) {
	if c, _ := callIn(ctx); c != nil {
		c.chargeQuotas()
		c.chargeOpening()
	}
}

// NewResponse returns an empty response, for a transport that gets its responses encoded.
func (m *Method) NewResponse() proto.Message { return m.output.New().Interface() }
