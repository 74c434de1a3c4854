package engine

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/locking"
)

// A Stream is a [Conn] under a method's rules.
type Stream struct {
	conn   Conn
	call   call
	ctx    context.Context
	cancel context.CancelCauseFunc

	// These belong to the one goroutine that may receive.
	peeked   *peeked
	deferred []*rate.Limit // shadow rules that still need the first message

	mu             sync.Mutex
	ended, broken  bool
	refused        *Reply // kept, since a handler may swallow an error from RecvMsg
	refusedMessage proto.Message
	latest         *charge       // of the each_message limits
	first          proto.Message // as the deferred rules saw it
	deferredCharge *charge       // what they took
	hasSent        bool
	lastSent       any // as the codec takes it, and only if a rule reads it
}

// A message is the input of expressions for one message of a stream.
type message struct {
	*call
	current proto.Message
}

func (m *message) Request() proto.Message          { return m.current }
func (m *message) Var(name string) (string, error) { return m.varFor(name, m.current) }

// Context returns the handler's context, which ends when a message is refused.
func (s *Stream) Context() context.Context { return s.ctx }

// RecvMsg receives a message that the rules admit.
func (s *Stream) RecvMsg(m any) error {
	if err := s.refusal(); err != nil {
		return err
	}
	if err := s.receive(m); err != nil || len(s.call.locking.leases) == 0 {
		return err
	}
	// Another call may hold the lock by now, so the handler must not act on the message.
	if errors.Is(context.Cause(s.ctx), locking.ErrLost) {
		if message := asMessage(m); message != nil {
			proto.Reset(message)
		}
		return s.call.newError(code.Code_ABORTED, "the stream has lost its lock")
	}
	return nil
}

func (s *Stream) receive(m any) error {
	if s.peeked != nil {
		return s.deliverPeeked(m)
	}
	if err := s.conn.RecvMsg(m); err != nil {
		return s.noteFailure(err)
	}
	current := asMessage(m)
	if s.deferred != nil {
		s.takeDeferred(current)
	}
	if len(s.call.method.eachMessage) == 0 {
		return nil
	}
	return s.admit(current)
}

// admit decides on one message. While it waits for room nothing more is read,
// so flow control slows the sender.
func (s *Stream) admit(current proto.Message) error {
	limits, ch := s.call.method.eachMessage, &charge{}
	var err error
	if current == nil && slices.ContainsFunc(limits, func(l *rate.Limit) bool { return l.Reads.Request && !l.Shadow }) {
		err = s.call.notProtobuf()
	} else {
		err = s.call.take(s.ctx, ch, limits, &message{&s.call, current})
		if s.call.bill != nil {
			s.call.post(ch, true)
			s.call.bill.Send(s.call.Context)
		}
	}
	if err != nil {
		s.call.awaitAnswers()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil {
		s.latest = ch
		return nil
	}
	if current != nil {
		s.refusedMessage = proto.Clone(current)
		proto.Reset(current)
	}
	return s.refuse(new(s.call.failed(err)))
}

// refuse ends the stream, whatever its handler makes of the error. The caller holds s.mu.
func (s *Stream) refuse(r *Reply) error {
	s.refused, r.interrupted = r, true
	s.cancel(r.Err)
	return r.Err
}

// takeDeferred counts the first message for the deferred shadow rules. Their reservations are
// settled at step 6: stop puts them in call.reserved, which a stream does not otherwise use.
func (s *Stream) takeDeferred(first proto.Message) {
	c, ch := &s.call, &charge{}
	first = proto.Clone(first)
	_ = c.take(s.ctx, ch, s.deferred, &message{c, first}) // shadow rules never refuse
	s.deferred = nil

	s.mu.Lock()
	ended := s.ended
	if !ended {
		s.first, s.deferredCharge = first, ch
	}
	s.mu.Unlock()
	if ended {
		c.settle(ch, true)
	}
}

// SendMsg sends a message, unless one has been refused.
func (s *Stream) SendMsg(m any) error {
	if err := s.refusal(); err != nil {
		return err
	}
	s.call.messageSent()
	if s.call.method.spends {
		if refused := s.call.spendFor(m); refused != nil {
			s.mu.Lock()
			defer s.mu.Unlock()
			return s.refuse(refused)
		}
	}
	var kept any
	if s.call.method.keepsResponse {
		kept = m
		if sent := asMessage(m); sent != nil {
			kept = proto.Clone(sent) // the handler may reuse m
		}
	}
	s.mu.Lock()
	s.hasSent, s.lastSent = true, kept
	s.mu.Unlock()
	return s.noteFailure(s.conn.SendMsg(m))
}

// noteFailure marks a stream that its transport has broken, so that it pays at least its cost.
// Otherwise a client could take its answers, send a message that cannot be read, and pay only the
// final cost of an empty response.
func (s *Stream) noteFailure(err error) error {
	if err != nil && !errors.Is(err, io.EOF) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.broken = true
	}
	return err
}

func (s *Stream) refusal() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refused == nil {
		return nil
	}
	return s.refused.Err
}

// end turns the handler's error into the stream's outcome.
func (s *Stream) end(err error) Reply {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refused != nil {
		r := *s.refused
		r.Response = s.lastSent
		return r
	}
	return Reply{Response: s.lastSent, Err: err, interrupted: s.broken || ended(s.ctx)}
}

// stop runs when the handler has returned or panicked. A goroutine of the
// handler's may still be receiving, but no longer changes the call.
func (s *Stream) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ended = true
	s.call.metering.end(errReturned)
	if s.deferredCharge != nil {
		s.call.request, s.call.reserved = s.first, s.deferredCharge
	}
	s.cancel(nil)
}

func (s *Stream) quotas(buffer []rate.Quota) []rate.Quota {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.withLatest(s.call.admitted.appendQuotas(buffer))
}

func (s *Stream) settledQuotas(buffer []rate.Quota) []rate.Quota {
	quotas := s.call.appendSettled(buffer, &s.call.admitted)
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.withLatest(quotas)
}

// withLatest replaces the first message's quotas with the latest's. The caller holds s.mu.
func (s *Stream) withLatest(quotas []rate.Quota) []rate.Quota {
	quotas = slices.DeleteFunc(quotas, func(q rate.Quota) bool {
		return s.latest != nil && slices.ContainsFunc(s.call.method.eachMessage, func(l *rate.Limit) bool { return l.Name == q.Rule })
	})
	return rate.TightestFirst(s.latest.appendQuotas(quotas))
}
