package proxy

import (
	"compress/zlib"
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	_ "google.golang.org/grpc/encoding/gzip" // registers itself
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// A wire is a message as it travels. Its buffers are gRPC's, and sending it hands them back.
// Those of a message that is never sent are left to the garbage collector.
type wire struct{ data mem.BufferSlice }

// decode leaves w as it is, so that the very bytes that the rules have read are forwarded.
func (w *wire) decode(into proto.Message) error {
	buffer := w.data.MaterializeToBuffer(mem.DefaultBufferPool())
	defer buffer.Free()
	if err := proto.Unmarshal(buffer.ReadOnlyData(), into); err != nil {
		return status.Error(codes.Internal, "the message cannot be read: "+err.Error())
	}
	return nil
}

// codec receives into a wire. It sends a wire, or the message of a replay.
type codec struct{}

// Name is empty, so that the content type stays the caller's.
func (codec) Name() string { return "" }

func (codec) Marshal(v any) (data mem.BufferSlice, err error) {
	if w, ok := v.(*wire); ok {
		data, w.data = w.data, nil
		return data, nil
	}
	encoded, err := proto.Marshal(v.(proto.Message))
	return mem.BufferSlice{mem.SliceBuffer(encoded)}, err
}

func (codec) Unmarshal(data mem.BufferSlice, v any) error {
	data.Ref()
	v.(*wire).data = data
	return nil
}

// deflate is the other compression of the gRPC libraries for Node, Python and C++.
type deflate struct{}

func init() { encoding.RegisterCompressor(deflate{}) }

func (deflate) Name() string                                 { return "deflate" }
func (deflate) Compress(w io.Writer) (io.WriteCloser, error) { return zlib.NewWriter(w), nil }
func (deflate) Decompress(r io.Reader) (io.Reader, error)    { return zlib.NewReader(r) }
