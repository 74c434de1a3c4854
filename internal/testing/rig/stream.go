package rig

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

type streamKey struct{}

// stream serves a server stream, and drops the handler's response.
func (h Handler) stream(_ any, s grpc.ServerStream) error {
	req := &Request{}
	if err := s.RecvMsg(req); err != nil {
		return err
	}
	_, err := h(context.WithValue(s.Context(), streamKey{}, s), req)
	return err
}

// Send sends an empty message on the stream whose handler has ctx.
func Send(ctx context.Context) error { return SendResponse(ctx, &Response{}) }

// SendResponse is Send with a message of the handler's own.
func SendResponse(ctx context.Context, response *Response) error {
	return ctx.Value(streamKey{}).(grpc.ServerStream).SendMsg(response)
}

// Stream reads a server stream to its end, or leaves it after most messages.
func (c *Client) Stream(ctx context.Context, method string, req *Request, most int, headers ...string) (_ Result, received int) {
	ctx, leave := context.WithTimeout(metadata.AppendToOutgoingContext(ctx, headers...), 2*expect.Timeout)
	defer leave()
	s, err := c.Conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, FullMethod(method))
	if err == nil {
		_ = s.SendMsg(req) // a failure shows in RecvMsg
	}
	for err == nil {
		if received == most {
			err = status.FromContextError(context.Canceled).Err()
		} else if err = s.RecvMsg(&Response{}); err == nil {
			received++
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return c.result(status.Convert(err), "", nil), received
}
