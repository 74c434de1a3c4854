package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/policy"
)

// A Conn is a transport's stream of messages.
type Conn interface {
	// RecvMsg returns [io.EOF] after the last message.
	RecvMsg(m any) error
	SendMsg(m any) error
}

// Stream runs handler under the rules of m, and has t write the metadata. The
// handler uses s in place of conn.
func (m *Method) Stream(ctx context.Context, t Transport, conn Conn, handler func(s *Stream) error) error {
	s := &Stream{conn: conn, call: call{Context: ctx, transport: t, method: m}}
	if m.Idempotency != nil { // a proxy may serve every method as a stream
		return s.call.newError(code.Code_INTERNAL, "this method is declared idempotent, but is served as a stream")
	}
	admission, err := s.open()
	if err != nil {
		return err
	}
	return s.answer(s.call.run(admission, func(ctx context.Context) Reply {
		s.ctx, s.cancel = context.WithCancelCause(context.WithValue(ctx, quotasKey{}, s))
		defer s.stop()
		if _, forwarded := s.call.forwarding(); !forwarded { // the proxy calls ChargeOpening
			s.call.chargeOpening()
		}
		s.call.keepArrival(false)
		defer s.call.limitStreamSlots()()
		r := s.end(handler(s))
		s.call.leaveSlots(&r)
		return r
	}))
}

// chargeOpening makes final the charges that do not depend on the stream's outcome, since the
// stream may run for a long time.
func (c *call) chargeOpening() {
	if c.bill != nil {
		c.post(&c.admitted, false)
		c.bill.Send(c.Context)
	}
}

// open reads the first message if the decision needs it, and returns the rate
// limits to decide on before the handler starts.
func (s *Stream) open() ([]*rate.Limit, error) {
	c, m := &s.call, s.call.method
	if !m.awaitsFirstMessage() {
		// A shadow rule must not delay the handler, so one that needs the first message waits until
		// the handler receives it.
		admission := slices.DeleteFunc(slices.Clone(m.admission), func(l *rate.Limit) bool {
			// A variable is computed once, so a shadow rule must not do that before an each_message rule
			// has its message.
			late := l.Shadow && (m.needsMessage(l.Reads) || l.Reads.Vars && readVars(m.eachMessage))
			if late {
				s.deferred = append(s.deferred, l)
			}
			return late
		})
		return admission, nil
	}
	first := m.NewRequest()
	if err := s.conn.RecvMsg(first); errors.Is(err, io.EOF) {
		s.peeked = &peeked{err: io.EOF}
		return m.admission, nil
	} else if err != nil {
		return nil, err
	}
	c.request, s.peeked = first, &peeked{message: first}
	return slices.Concat(m.admission, m.eachMessage), nil
}

func (m *Method) awaitsFirstMessage() bool {
	return slices.ContainsFunc(m.admission, func(l *rate.Limit) bool { return !l.Shadow && m.needsMessage(l.Reads) }) ||
		slices.ContainsFunc(m.Sheds, func(s *policy.Shed) bool { return !s.Shadow && m.needsMessage(s.Reads) }) ||
		slices.ContainsFunc(m.Locks, func(l *policy.Lock) bool { return m.needsMessage(l.Reads) })
}

func readVars(limits []*rate.Limit) bool {
	return slices.ContainsFunc(limits, func(l *rate.Limit) bool { return l.Reads.Vars })
}

// needsMessage reports whether rules with these reads need the first message. A variable's
// function is given the request, so it counts too. The exception is a bidirectional stream, whose
// client may be waiting for the server to speak first.
func (m *Method) needsMessage(reads policy.Reads) bool {
	return reads.Request || reads.Vars && (!m.Method.IsStreamingClient() || !m.Method.IsStreamingServer())
}

// answer ends the stream with r, or with what on_reject makes of it.
func (s *Stream) answer(r Reply) error {
	c := &s.call
	s.mu.Lock()
	refused, hasSent := s.refusedMessage, s.hasSent
	s.mu.Unlock()
	if refused == nil {
		refused = c.request
	}
	c.reject(&r, refused)
	if r.Refusal != nil && r.Err == nil && hasSent && !c.method.Method.IsStreamingServer() {
		r.Err = r.Refusal.Err // the one response has gone out already
	}
	c.report(r, s.settledQuotas)
	if r.Refusal != nil && r.Err == nil {
		return s.conn.SendMsg(r.Response)
	}
	return r.Err
}

// peeked is what the rules read from the stream before the handler did.
type peeked struct {
	message proto.Message
	err     error
}

// deliverPeeked copies the message, so that the rules' request stays as it came.
func (s *Stream) deliverPeeked(m any) error {
	if s.peeked.err != nil {
		return s.peeked.err
	}
	first := s.peeked.message
	s.peeked = nil
	if asMessage(m) == nil {
		return s.call.notProtobuf()
	}
	if err := CopyMessage(m, first); err != nil {
		return s.call.newError(code.Code_INTERNAL, fmt.Sprint("handing on the stream's first message: ", err))
	}
	return nil
}
