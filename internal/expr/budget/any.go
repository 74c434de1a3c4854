package budget

import (
	"errors"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"
)

const (
	anyName = "google.protobuf.Any"
	// maxNestedAnyBytes bounds the sum of the layers of an Any that holds an Any.
	maxNestedAnyBytes = 64 << 20
)

// ErrNestedAny is the error of [CheckNesting].
var ErrNestedAny = errors.New("a google.protobuf.Any is nested too deeply")

func isAny(m protoreflect.Message) bool { return m.Descriptor().FullName() == anyName }

// asAny also takes a dynamic message, and copies no bytes.
func asAny(m protoreflect.Message) *anypb.Any {
	fields := m.Descriptor().Fields()
	return &anypb.Any{TypeUrl: m.Get(fields.ByName("type_url")).String(), Value: m.Get(fields.ByName("value")).Bytes()}
}

// unpack returns nil where CEL too could not read the content.
func unpack(b *budget, packed *anypb.Any) protoreflect.Message {
	b.spend(len(packed.GetTypeUrl())+len(packed.GetValue()), priceConvertByte)
	content, err := packed.UnmarshalNew()
	if err != nil {
		return nil
	}
	return content.ProtoReflect()
}

// CheckNesting must pass before CEL unpacks m. CEL keeps a copy of each layer of an Any
// in an Any, which takes memory in proportion to the square of the size of the request.
func CheckNesting(m protoreflect.Message) error {
	if !isAny(m) {
		return nil
	}
	total := 0
	for layer := asAny(m); strings.HasSuffix(layer.GetTypeUrl(), anyName); {
		if total += len(layer.GetValue()); total > maxNestedAnyBytes {
			return ErrNestedAny
		}
		if proto.Unmarshal(layer.GetValue(), layer) != nil {
			break
		}
	}
	return nil
}
