package canonical

import (
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"
)

// maxAnyDepth bounds how often one byte is unpacked. Deeper content counts as it arrived.
const maxAnyDepth = 4

// withoutUnknown returns m, or for an Any whose content has unknown fields, one
// whose content lacks them. Other content keeps its bytes, and so its digest.
func (w *writer) withoutUnknown(m protoreflect.Message, depth int) (protoreflect.Message, error) {
	descriptor := m.Descriptor()
	if descriptor.FullName() != "google.protobuf.Any" || w.anyDepth == maxAnyDepth {
		return m, nil
	}
	fields := descriptor.Fields()
	packed := &anypb.Any{TypeUrl: m.Get(fields.ByName("type_url")).String(), Value: m.Get(fields.ByName("value")).Bytes()}
	content, err := packed.UnmarshalNew()
	if err != nil {
		return m, nil //nolint:nilerr // content of a type that is not linked is only bytes
	}
	inner := writer{unknown: DropUnknown, anyDepth: w.anyDepth + 1}
	if err := inner.message(content.ProtoReflect(), depth+1); err != nil || !inner.dropped {
		return m, err
	}
	packed.Value, w.dropped = inner.bytes(), true
	return packed.ProtoReflect(), nil
}
