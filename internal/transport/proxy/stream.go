package proxy

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/engine"
)

const (
	// openingGrace is how long the charge for opening a stream can be given back, if
	// the upstream turns the stream away.
	openingGrace = time.Second
	// Once a message is refused, the upstream has up to answerGrace to answer those before it.
	// It is taken to be done if it has sent as many as it got, and then none for answerPause.
	answerGrace = 2 * time.Second
	answerPause = 100 * time.Millisecond
)

// messages carries a stream's messages through the caller's side, with or without a guard on it.
type messages interface {
	// receive returns the caller's next message.
	receive(from grpc.ServerStream) (*wire, error)
	send(to grpc.ServerStream, response *wire) error
}

// A wire serves as the messages of a method without rules.
func (w *wire) receive(from grpc.ServerStream) (*wire, error) { return w, from.RecvMsg(w) }
func (*wire) send(to grpc.ServerStream, response *wire) error { return to.SendMsg(response) }

// relay forwards messages both ways until the upstream ends the call. Each way holds one
// message at a time, so flow control reaches from end to end.
func (c *call) relay(ctx context.Context, caller grpc.ServerStream, m messages) error {
	x, err := c.open(ctx, bothWays)
	if err != nil {
		return err
	}
	defer x.close()
	if c.route != nil {
		defer x.chargeOpeningSoon(ctx)()
	}
	go func() { // ends with the caller's stream
		if err := x.forwardRequests(caller, m); err != nil {
			x.cancel(err) // and no CloseSend, which the upstream would take for a complete request
		}
	}()
	x.forwardHeader(ctx)
	for response := new(wire); ; {
		if err := x.receive(response); err != nil {
			return x.end(ctx, err)
		}
		if err := m.send(caller, response); err != nil {
			return err
		}
	}
}

func (x *exchange) forwardRequests(caller grpc.ServerStream, m messages) (err error) {
	defer x.call.survivePanic(&err)
	for {
		request, err := m.receive(caller)
		if errors.Is(err, io.EOF) {
			return x.CloseSend()
		} else if err != nil {
			return err
		}
		if x.send(request) != nil {
			return nil //nolint:nilerr // the failure shows on receiving
		}
	}
}

// chargeOpeningSoon returns a function to call before the handler returns. The engine
// charges a stream that has ended by then.
func (x *exchange) chargeOpeningSoon(ctx context.Context) (stop func()) {
	var (
		mu    sync.Mutex
		timer *time.Timer // nil once stopped
	)
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(openingGrace, func() {
		mu.Lock()
		defer mu.Unlock()
		if timer != nil && x.sent.Load() {
			engine.ChargeOpening(ctx)
		} else if timer != nil { // it was turned away, and waits for a new connection
			timer.Reset(openingGrace)
		}
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		timer.Stop()
		timer = nil
	}
}

// serveStream serves a streaming method that has rules.
func (c *call) serveStream(ctx context.Context) error {
	s := &decodingStream{ServerStream: c.caller, ctx: ctx, call: c}
	info := &grpc.StreamServerInfo{
		FullMethod: c.path, IsClientStream: c.route.Method.IsStreamingClient(), IsServerStream: c.route.Method.IsStreamingServer(),
	}
	return c.proxy.guard.Stream(nil, s, info, func(_ any, guarded grpc.ServerStream) error {
		c.forwarding.AwaitAnswers = func() { s.awaitAnswers(guarded.Context()) }
		return c.relay(guarded.Context(), guarded, s)
	})
}

// A decodingStream lies between the guard and the caller. The guard sees decoded messages, while
// their bytes wait here to be forwarded.
type decodingStream struct {
	grpc.ServerStream
	ctx  context.Context
	call *call

	// These belong to the goroutine that receives.
	request         wire
	received, asked int

	// These belong to the goroutine that sends.
	response *wire
	decoded  proto.Message

	sent atomic.Int64
}

func (s *decodingStream) Context() context.Context { return s.ctx }

func (s *decodingStream) receive(guarded grpc.ServerStream) (*wire, error) {
	var into any = &s.request
	if s.asked++; s.asked == 1 || s.call.route.readsEach { // the guard may have the first already, as a message
		into = s.call.route.method.NewRequest()
	}
	return &s.request, guarded.RecvMsg(into)
}

// RecvMsg leaves m empty if no rule reads it.
func (s *decodingStream) RecvMsg(m any) (err error) {
	r := s.call.route
	switch s.received++; {
	case r.Method.IsStreamingClient():
		err = s.ServerStream.RecvMsg(&s.request)
	case s.received == 1:
		err = s.call.receiveOnly(&s.request)
	default:
		err = io.EOF
	}
	if into, ok := m.(proto.Message); ok && err == nil && r.readsFirst {
		return s.request.decode(into)
	}
	return err
}

func (s *decodingStream) send(guarded grpc.ServerStream, response *wire) error {
	if s.response, s.decoded = response, s.call.decodeResponse(response); s.decoded != nil {
		return guarded.SendMsg(s.decoded)
	}
	return guarded.SendMsg(response)
}

func (s *decodingStream) SendMsg(m any) error {
	if m == s.decoded {
		m = s.response
	}
	defer s.sent.Add(1)
	return s.ServerStream.SendMsg(m)
}

// awaitAnswers runs in the goroutine that receives, which has the refused message. The
// caller has paid for the earlier ones, and a cancellation could overtake them.
func (s *decodingStream) awaitAnswers(ctx context.Context) {
	admitted := int64(s.received - 1)
	if admitted == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, answerGrace)
	defer cancel()
	for {
		before := s.sent.Load()
		select {
		case <-ctx.Done():
			return
		case <-time.After(answerPause):
		}
		if !s.call.route.Method.IsStreamingServer() || before >= admitted && s.sent.Load() == before {
			return
		}
	}
}
