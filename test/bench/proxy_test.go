package bench

import (
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/testing/proctest"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
)

// BenchmarkProxy runs each proxy as a process of its own, in front of one server. Ours also keeps its metrics.
func BenchmarkProxy(b *testing.B) {
	s, t, upstream := single(b), newTable("proxy"), serveGRPC(b, nil)
	binary, err := proxytest.Build("../..", b.TempDir())
	must(b, err)
	image, err := proto.Marshal(prototest.DescriptorSet(b, schema("", oneLimit)))
	must(b, err)
	p := proxytest.Start(b, binary, "--image", proxytest.File(b, "rules.binpb", image), "--upstream", upstream, "--redis", "redis://"+s.addrs[0])
	p.AwaitReady()

	r := s.race(b, callers, *turn,
		ours(callsTo(b, p.Addr, manyKeys)),
		contender{"plain Go proxy", "plain", callsTo(b, proctest.Start(b, upstream).Line(), manyKeys)},
		contender{"nginx `grpc_pass`", "nginx", callsTo(b, proxytest.Nginx(b, "../..", upstream), manyKeys)})
	if strings.Contains(p.Log(), "level=WARN") || strings.Contains(p.Log(), "level=ERROR") { // counting locally would flatter us
		b.Fatal(p.Log())
	}
	t.speed("Through `protoguard serve`, 256 callers, 1 limit on Redis", r, 0.8, "plain")
	t.speed("", r, 0, "nginx")
}

// servePlainProxy forwards every call, without rules and without copying a message. It prints its address.
func servePlainProxy(upstream string) {
	conn, err := grpc.NewClient(upstream, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.ForceCodecV2(frames{})))
	proctest.Check(err)
	server := grpc.NewServer(grpc.ForceServerCodecV2(frames{}), grpc.UnknownServiceHandler(func(_ any, in grpc.ServerStream) error {
		path, _ := grpc.Method(in.Context())
		header, _ := metadata.FromIncomingContext(in.Context())
		out, err := conn.NewStream(metadata.NewOutgoingContext(in.Context(), header), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, path)
		if err != nil {
			return err
		}
		go func() {
			_ = pump(out, in) // a failure shows on receiving
			_ = out.CloseSend()
		}()
		if header, _ := out.Header(); header != nil {
			_ = in.SendHeader(header)
		}
		err = pump(in, out)
		in.SetTrailer(out.Trailer())
		return err
	}))
	listener, err := net.Listen("tcp", proctest.Address(0))
	proctest.Check(err)
	go func() { _ = server.Serve(listener) }()
	fmt.Println(listener.Addr())
}

func pump(to interface{ SendMsg(any) error }, from interface{ RecvMsg(any) error }) error {
	for frame := new(mem.BufferSlice); ; {
		if err := from.RecvMsg(frame); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := to.SendMsg(frame); err != nil {
			return err
		}
	}
}

// frames is a codec for messages of type *mem.BufferSlice.
type frames struct{}

func (frames) Name() string                           { return "proto" }
func (frames) Marshal(v any) (mem.BufferSlice, error) { return *v.(*mem.BufferSlice), nil }

func (frames) Unmarshal(data mem.BufferSlice, v any) error {
	data.Ref()
	*v.(*mem.BufferSlice) = data
	return nil
}
