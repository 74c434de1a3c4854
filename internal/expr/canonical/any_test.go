package canonical_test

import (
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/typepb"

	"github.com/protoguard/protoguard/internal/expr/canonical"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func TestDroppingUnknownFieldsAtAnyDepth(t *testing.T) {
	// build pads the message at one depth: the top, a list's element, an Any, or its content.
	build := func(padded int, unknown canonical.Unknown) []byte {
		pad := func(depth int, m proto.Message) {
			if depth == padded {
				m.ProtoReflect().SetUnknown([]byte{0xf8, 0x07, 0x01})
			}
		}
		content := &typepb.Field{Name: "content", Number: 1}
		pad(3, content)
		packed, err := anypb.New(content)
		expect.NoError(t, err)
		pad(2, packed)
		element := &typepb.Option{Name: "element", Value: packed}
		pad(1, element)
		top := &typepb.Type{Name: "top", Options: []*typepb.Option{element}}
		pad(0, top)
		digest, err := canonical.AppendMessage(nil, top.ProtoReflect(), unknown)
		expect.NoError(t, err)
		return digest
	}
	clean := build(-1, canonical.KeepUnknown)
	for depth := -1; depth < 4; depth++ {
		expect.Equal(t, "dropped", build(depth, canonical.DropUnknown), clean)
		expect.Equal(t, "kept", string(build(depth, canonical.KeepUnknown)) != string(clean), depth >= 0)
	}
}
