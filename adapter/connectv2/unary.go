package connectv2

import (
	"context"
	"io"
	"maps"
	"slices"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/transport/adapt"
)

// serveUnary receives the request ahead of the handler, for the rules, and sends
// the response after it, once that is stored.
func serveUnary(ctx context.Context, c *adapt.ConnectCall, m *engine.Method, spec connect.Spec, inner connect.ServerStream, next connect.ServerFunc) error {
	request := m.NewRequest()
	if err := inner.Receive(request); err != nil {
		return err
	}
	response, err := c.Unary(ctx, c, m, request, func(ctx context.Context, _ bool) engine.Reply {
		s := &unaryStream{request: request}
		s.header.fields, s.trailer.fields = c.ResponseHeader.(fields), c.ResponseTrailer.(fields)
		err := next(ctx, spec, s)
		if err == nil && s.response == nil {
			err = connect.NewError(connect.CodeInternal, "the handler sent no response")
		} else if err == nil {
			s.header.restore()
			s.trailer.restore()
		}
		return engine.Reply{Response: s.response, Err: err}
	})
	if err != nil {
		return err
	}
	return inner.Send(response)
}

// A unaryStream stands between a unary handler and its caller.
type unaryStream struct {
	request         proto.Message // nil once it is received
	response        any
	header, trailer sentFields
}

func (s *unaryStream) Receive(m any) error {
	request := s.request
	if request == nil {
		return io.EOF
	}
	s.request = nil
	if err := engine.CopyMessage(m, request); err != nil {
		return connect.Errorf(connect.CodeInternal, "handing on the request: %v", err)
	}
	return nil
}

// SendHeaders does nothing, as on Connect's own unary streams.
func (*unaryStream) SendHeaders() error { return nil }

func (s *unaryStream) Send(m any) error {
	if s.response != nil {
		return connect.NewError(connect.CodeInternal, "a unary handler sent a second response")
	}
	s.response = m
	s.header.save()
	s.trailer.save()
	if message, ok := m.(proto.Message); ok {
		s.response = proto.Clone(message) // the handler may reuse m
	}
	return nil
}

// sentFields are metadata as it was at Send. Connect sends it with a unary response,
// so later changes never reach the caller.
type sentFields struct {
	fields
	atSend map[string][]string
}

func (f *sentFields) save() {
	if f.Len() == 0 {
		return
	}
	f.atSend = make(map[string][]string, f.Len())
	for name, values := range f.All() {
		f.atSend[name] = slices.Clone(values)
	}
}

func (f *sentFields) restore() {
	if f.Len() > 0 {
		for name := range maps.Collect(f.All()) {
			f.Delete(name)
		}
	}
	for name, values := range f.atSend {
		f.SetValues(name, values)
	}
}
