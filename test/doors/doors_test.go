package doors_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"testing"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/guardtest"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// A door is a client of one transport.
type door struct {
	name string
	// call sends headers as they are written in HTTP.
	call func(ctx context.Context, method string, req *request, h http.Header) result
	// stream sends all of reqs, and joins the texts of the answers. It is nil where there are no streams.
	stream func(ctx context.Context, method string, reqs ...*request) result
	// plain says that the door follows HTTP's conventions, and not gRPC's.
	plain bool
	url   string
}

// A result is what a caller sees.
type result struct {
	status *status.Status
	text   string
	// reason is a refusal's.
	reason string
	// The names are in lower case, and binary values are decoded.
	header, trailer metadata.MD
	httpStatus      int
}

func (s *server) doors() []door {
	return slices.Concat([]door{s.grpcDoor(), s.proxyDoor(), s.doDoor(), s.gatewayDoor(), s.routeDoor()}, s.connectDoors())
}

// each runs a scenario through every door but those named. The door's name serves as its keys.
func (s *server) each(scenario func(t *testing.T, d door), except ...string) {
	for _, d := range s.doors() {
		if !slices.Contains(except, d.name) {
			s.t.Run(d.name, func(t *testing.T) { scenario(t, d) })
		}
	}
}

func headers(pairs ...string) http.Header {
	h := http.Header{}
	for pair := range slices.Chunk(pairs, 2) {
		h.Add(pair[0], pair[1])
	}
	return h
}

// ask calls the method Call.
func (d door) ask(t *testing.T, req *request, pairs ...string) result {
	ctx, cancel := context.WithTimeout(t.Context(), expect.Timeout)
	defer cancel()
	return d.call(ctx, "Call", req, headers(pairs...))
}

func newResult(err error, text string, header, trailer metadata.MD) result {
	return result{status: status.Convert(err), text: text, reason: string(guardtest.RefusalOf(err).Reason), header: header, trailer: trailer}
}

// is checks a refusal's reason, or else the name of the code.
func (r result) is(t *testing.T, outcome string) result {
	t.Helper()
	if got := cmp.Or(r.reason, r.status.Code().String()); got != outcome {
		t.Errorf("the call ended with %s (%s), want %s", got, r.status.Message(), outcome)
	}
	return r
}

func (r result) says(t *testing.T, text string) result {
	t.Helper()
	expect.Equal(t, "the response", r.text, text)
	return r
}

// field returns a header, or else a trailer.
func (r result) field(name string) string {
	return cmp.Or(append(slices.Concat(r.header.Get(name), r.trailer.Get(name)), "")...)
}

func (r result) has(t *testing.T, pairs ...string) result {
	t.Helper()
	for pair := range slices.Chunk(pairs, 2) {
		expect.Equal(t, pair[0], r.field(pair[0]), pair[1])
	}
	return r
}

func failure(st *spb.Status) error { return status.ErrorProto(st) }

// speaksGRPC reports whether the door's callers use gRPC itself.
func (d door) speaksGRPC() bool { return d.name == "grpc" || d.name == "proxy" }

func (s *server) grpcDoor() door { return s.doorOn("grpc", s.conn) }

func (s *server) doorOn(name string, conn *grpc.ClientConn) door {
	return door{
		name: name,
		call: func(ctx context.Context, method string, req *request, h http.Header) result {
			var header, trailer metadata.MD
			res := new(response)
			err := conn.Invoke(metadata.NewOutgoingContext(ctx, toMetadata(h)), rig.FullMethod(method), req, res, grpc.Header(&header), grpc.Trailer(&trailer))
			return newResult(err, res.GetText(), header, trailer)
		},
		stream: func(ctx context.Context, method string, reqs ...*request) result {
			stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true, ClientStreams: true}, rig.FullMethod(method))
			expect.NoError(s.t, err)
			for _, req := range reqs {
				_ = stream.SendMsg(req) // a failure shows on receiving
			}
			_ = stream.CloseSend()
			text, err := receiveAll(func() (*response, error) {
				res := new(response)
				return res, stream.RecvMsg(res)
			})
			header, _ := stream.Header()
			return newResult(err, text, header, stream.Trailer())
		},
	}
}

func receiveAll(receive func() (*response, error)) (text string, _ error) {
	for {
		res, err := receive()
		if errors.Is(err, io.EOF) {
			return text, nil
		} else if err != nil {
			return text, err
		}
		text += res.GetText()
	}
}

func (s *server) doDoor() door {
	return door{name: "do", call: func(ctx context.Context, method string, req *request, h http.Header) (r result) {
		defer func() {
			if p := recover(); p != nil {
				r = result{status: status.New(codes.Unknown, fmt.Sprint(p))}
			}
		}()
		ctx = interceptor.ContextWithCaller(ctx, interceptor.Caller{Addr: netip.MustParseAddr("127.0.0.1"), Header: h})
		answer, err := s.guard.Do(ctx, rig.FullMethod(method), req, func(ctx context.Context) (proto.Message, error) { return s.runAsGRPC(ctx, req) })
		res, _ := answer.(*response)
		return newResult(err, res.GetText(), nil, nil)
	}}
}
