package proxy_test

import (
	"bytes"
	"io"
	"net"
	"slices"
	"sync/atomic"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// A frameServer is an upstream that answers every request with frames of the test's choice.
type frameServer struct {
	addr     string
	requests atomic.Int32
}

func serveFrames(t *testing.T, answer func(f *http2.Framer, stream uint32)) *frameServer {
	listener := proxytest.Listen(t)
	t.Cleanup(listener.Break)
	s := &frameServer{addr: listener.Addr().String()}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go s.serve(conn, answer)
		}
	}()
	return s
}

func (s *frameServer) serve(conn net.Conn, answer func(f *http2.Framer, stream uint32)) {
	defer conn.Close()
	_, _ = io.CopyN(io.Discard, conn, int64(len(http2.ClientPreface)))
	f := http2.NewFramer(conn, conn)
	_ = f.WriteSettings()
	for {
		frame, err := f.ReadFrame()
		if err != nil {
			return
		}
		if _, ok := frame.(*http2.HeadersFrame); ok {
			s.requests.Add(1)
			answer(f, frame.Header().StreamID)
		}
	}
}

func headerBlock(pairs ...string) []byte {
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	for pair := range slices.Chunk(pairs, 2) {
		_ = encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1], Sensitive: true}) // so that no table is needed
	}
	return block.Bytes()
}

// callByFrames sends an empty request with headers that gRPC's client would refuse, and returns its grpc-status.
func callByFrames(t *testing.T, addr, method string, headers ...string) string {
	t.Helper()
	return pingAndCall(t, addr, method, 0, headers...)
}

func pingAndCall(t *testing.T, addr, method string, pings int, headers ...string) string {
	t.Helper()
	conn, err := net.Dial("tcp", addr)
	expect.NoError(t, err)
	defer conn.Close()
	_, _ = io.WriteString(conn, http2.ClientPreface)
	f := http2.NewFramer(conn, conn)
	f.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	_ = f.WriteSettings()
	for range pings {
		_ = f.WritePing(false, [8]byte{})
	}
	_ = f.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, EndHeaders: true, BlockFragment: headerBlock(append([]string{
		":method", "POST", ":scheme", "http", ":authority", addr, ":path", rig.FullMethod(method), "content-type", "application/grpc",
	}, headers...)...)})
	_ = f.WriteData(1, true, make([]byte, 5))
	for {
		frame, err := f.ReadFrame()
		expect.NoError(t, err)
		if h, ok := frame.(*http2.MetaHeadersFrame); ok && h.StreamEnded() {
			return h.Fields[slices.IndexFunc(h.Fields, func(field hpack.HeaderField) bool { return field.Name == "grpc-status" })].Value
		}
	}
}
