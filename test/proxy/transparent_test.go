package proxy_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

const reading = `rate_limit: {name: "r" key: "request.id" cost: "1" final_cost: "response.used" limit: {count: 1000 per: "1h"}}`

// eachWay has a method for each way through the proxy.
var eachWay = rig.Methods{"Free": "", "Counted": plenty, "Read": reading, "StreamCounted": plenty, "StreamRead": reading}

// bytesCodec carries messages of type *[]byte.
type bytesCodec struct{}

func (bytesCodec) Name() string { return "proto" }

func (bytesCodec) Marshal(v any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.SliceBuffer(*v.(*[]byte))}, nil
}

func (bytesCodec) Unmarshal(data mem.BufferSlice, v any) error {
	*v.(*[]byte) = data.Materialize()
	return nil
}

func TestMessagesPassByteForByte(t *testing.T) {
	t.Parallel()
	u := newUpstream(t, grpc.ForceServerCodecV2(bytesCodec{}))
	u.handleWith(func(s grpc.ServerStream) error {
		var message []byte
		return errors.Join(s.RecvMsg(&message), s.SendMsg(&message))
	})
	c := rig.Dial(t, proxytest.Start(t, binary, "--image", image(t, eachWay), "--upstream", u.serve(proxytest.Listen(t))).Addr)
	for method := range eachWay {
		// Unknown fields first, a field twice and a padded number: no encoder would write this.
		messages := [][]byte{[]byte("\xa8\x06\x81\x00\x0a\x01a\x0a\x01b"), bytes.Repeat([]byte("\xa8\x06\x01"), 100_000), {}}
		if !strings.HasSuffix(method, "Read") {
			messages = append(messages, []byte("\xff is no message, and is not decoded"))
		}
		for _, sent := range messages {
			var got []byte
			expect.NoError(t, c.Conn.Invoke(t.Context(), rig.FullMethod(method), &sent, &got, grpc.ForceCodecV2(bytesCodec{})))
			expect.Equal(t, method+" echoes", bytes.Equal(got, sent), true)
		}
	}
}

func TestMetadataAndStatusPass(t *testing.T) {
	t.Parallel()
	f := start(t, eachWay)
	failure, err := status.New(codes.FailedPrecondition, "später\n100%").WithDetails(&errdetails.ResourceInfo{ResourceName: "orders/7"})
	expect.NoError(t, err)
	f.handleWith(func(s grpc.ServerStream) error {
		if rig.Header(s.Context(), "header") != "" {
			_ = s.SendHeader(metadata.Pairs("h", "1", "h", "2", "h-bin", "\x00\xff"))
		}
		s.SetTrailer(metadata.Pairs("t", "1", "t", "2", "t-bin", "\xfe"))
		return failure.Err()
	})
	direct := rig.Dial(t, f.listener.Addr().String())
	for method := range eachWay {
		for _, wanted := range []string{"", "yes"} {
			var answers [2][]metadata.MD
			for i, conn := range []*grpc.ClientConn{direct.Conn, f.Conn} {
				ctx := metadata.AppendToOutgoingContext(t.Context(), "header", wanted, "a", "1", "a", "2", "b-bin", "\x00,\xff")
				s := open(t, ctx, conn, rig.FullMethod(method), grpc.CallAuthority("shop.example"))
				expect.Equal(t, "the status is the same", proto.Equal(finish(s, &request{}).Proto(), failure.Proto()), true)
				header, _ := s.Header()
				answers[i] = []metadata.MD{header, s.Trailer()}
			}
			expect.Equal(t, method+": the header and the trailer", answers[1], answers[0])
			expect.Equal(t, "the request's header", f.header("a")+f.header("b-bin")+f.header(":authority"), "1|2\x00,\xffshop.example")
			contains(t, f.header("protoguard-user-agent"), "grpc-go")
		}
	}
}

func TestACallerMayPingAsOftenAsItLikes(t *testing.T) {
	t.Parallel()
	expect.Equal(t, "the status", pingAndCall(t, start(t, eachWay).proxy.Addr, "Free", 10), "0")
}

// A client in Go turns such a status into INTERNAL, with a message that has all that it received.
func TestAStatusWhoseDetailsNameAnotherCodePasses(t *testing.T) {
	t.Parallel()
	f := start(t, rig.Methods{"Free": "", "Stream": plenty, "Pay": anonymous})
	details, err := proto.Marshal(status.New(codes.NotFound, "other").Proto())
	expect.NoError(t, err)
	direct := rig.Dial(t, f.listener.Addr().String())
	for _, code := range []codes.Code{codes.FailedPrecondition, codes.OK} {
		f.handleWith(func(s grpc.ServerStream) error {
			s.SetTrailer(metadata.Pairs("grpc-status-details-bin", string(details)))
			if code == codes.OK {
				return s.SendMsg(new(response))
			}
			return status.Error(code, "nö, \"100%\"\n")
		})
		ctx := metadata.AppendToOutgoingContext(t.Context(), key, code.String())
		want := finish(open(t, ctx, direct.Conn, rig.FullMethod("Free")), &request{}).Message()
		contains(t, want, "grpc-status="+code.String())
		before := f.calls()
		for _, method := range []string{"Free", "Stream", "Pay", "Pay"} {
			expect.Equal(t, method, finish(open(t, ctx, f.Conn, rig.FullMethod(method)), &request{}).Message(), want)
		}
		expect.Equal(t, "calls beside the replay", f.calls()-before, 3)
	}
}

func TestDeadlinesAndCancellationPass(t *testing.T) {
	t.Parallel()
	f := start(t, eachWay)
	arrived := make(chan context.Context)
	f.handleWith(func(s grpc.ServerStream) error {
		arrived <- s.Context()
		<-s.Context().Done()
		return nil
	})
	for method := range eachWay {
		ctx, leave := context.WithTimeout(t.Context(), time.Hour)
		go finish(open(t, ctx, f.Conn, rig.FullMethod(method)), &request{})
		upstream := <-arrived
		deadline, _ := upstream.Deadline()
		expect.Equal(t, "the time left", time.Until(deadline).Round(10*time.Minute), time.Hour)
		leave()
		expect.Await(t, "the cancellation", func() bool { return upstream.Err() != nil })
	}
	expect.Await(t, "no open call", func() bool { return f.proxy.Metric("protoguard_proxy_open_calls") == 0 })
}

// A compressionWatcher notes whether a response has come in gzip.
type compressionWatcher struct{ gzip atomic.Bool }

func (w *compressionWatcher) HandleRPC(_ context.Context, event stats.RPCStats) {
	if header, ok := event.(*stats.InHeader); ok {
		w.gzip.Store(header.Compression == gzip.Name)
	}
}

func (*compressionWatcher) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context {
	return ctx
}
func (*compressionWatcher) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context {
	return ctx
}
func (*compressionWatcher) HandleConn(context.Context, stats.ConnStats) {}

func TestCompressionPasses(t *testing.T) {
	t.Parallel()
	f := start(t, eachWay)
	compression := func(ctx context.Context) string {
		return grpc.ServerTransportStreamFromContext(ctx).(interface{ RecvCompress() string }).RecvCompress()
	}
	f.handleWith(func(s grpc.ServerStream) error {
		ctx := s.Context()
		return errors.Join(s.RecvMsg(new(request)), grpc.SetSendCompressor(ctx, rig.Header(ctx, "answer")), s.SendMsg(&response{Text: compression(ctx)}))
	})
	for method := range eachWay {
		for _, way := range [][2]string{{gzip.Name, gzip.Name}, {"", gzip.Name}, {gzip.Name, "identity"}} {
			watcher := &compressionWatcher{}
			conn := dialWith(t, f.proxy.Addr, grpc.WithStatsHandler(watcher))
			res, ctx := new(response), metadata.AppendToOutgoingContext(t.Context(), "answer", way[1])
			expect.NoError(t, conn.Invoke(ctx, rig.FullMethod(method), &request{Id: "compressible"}, res, grpc.UseCompressor(way[0])))
			expect.Equal(t, "the request's compression", res.GetText(), way[0])
			expect.Equal(t, "the response is compressed", watcher.gzip.Load(), way[1] == gzip.Name)
		}
	}
}

func TestASlowCallerSlowsTheUpstream(t *testing.T) {
	t.Parallel()
	f := start(t, eachWay)
	const total, size = 1000, 32 << 10
	var sent atomic.Int64
	f.handleWith(func(s grpc.ServerStream) error {
		for sent.Store(0); sent.Load() < total && s.SendMsg(&response{Text: strings.Repeat("x", size)}) == nil; {
			sent.Add(1)
		}
		return nil
	})
	conn := dialWith(t, f.proxy.Addr, grpc.WithStaticStreamWindowSize(64<<10))
	for _, method := range []string{"Free", "StreamCounted"} {
		s := open(t, t.Context(), conn, rig.FullMethod(method))
		expect.NoError(t, errors.Join(s.SendMsg(&request{}), s.CloseSend(), s.RecvMsg(new(response))))
		time.Sleep(300 * time.Millisecond)
		expect.Equal(t, "less than 1 MiB is under way", sent.Load()*size < 1<<20, true)
		received := 1
		for ; !errors.Is(s.RecvMsg(new(response)), io.EOF) && received <= total; received++ { //nolint:revive // receiving is the work
		}
		expect.Equal(t, "messages", received, total)
	}
}
