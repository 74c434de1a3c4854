package expr

import (
	"math/big"
	"strings"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/pb"
	"cel.dev/cel-go/common/types/ref"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/expr/budget"
)

// methodTypes shows CEL only what one method's messages import. Otherwise a
// rule's meaning would depend on which other services are compiled with it.
type methodTypes struct {
	registry *registry
	// The entries of the two messages' files in registry.imports.
	request, response *big.Int
}

func (t *methodTypes) hides(name string) bool {
	file, ok := t.registry.declaredIn[strings.TrimPrefix(name, ".")]
	return ok && t.request.Bit(file) == 0 && t.response.Bit(file) == 0
}

func (t *methodTypes) EnumValue(name string) ref.Val {
	if t.hides(name) {
		return types.NewErr("unknown enum name '%s'", name)
	}
	return t.registry.types.EnumValue(name)
}

func (t *methodTypes) FindIdent(name string) (ref.Val, bool) {
	if t.hides(name) {
		return nil, false
	}
	return t.registry.types.FindIdent(name)
}

func (t *methodTypes) FindStructType(name string) (*types.Type, bool) {
	if t.hides(name) {
		return nil, false
	}
	return t.registry.types.FindStructType(name)
}

func (t *methodTypes) FindStructFieldNames(message string) ([]string, bool) {
	return t.registry.types.FindStructFieldNames(message)
}

func (t *methodTypes) FindStructFieldType(message, name string) (*types.FieldType, bool) {
	if isExtension := strings.Contains(name, "."); isExtension && t.hides(name) {
		return nil, false
	}
	field, ok := t.registry.types.FindStructFieldType(message, name)
	if ok && field.Type.Kind() == types.AnyKind {
		field.GetFrom = checkingNesting(protoreflect.Name(name), field.GetFrom)
	}
	return field, ok
}

// checkingNesting wraps the function that reads and unpacks a field of type Any.
func checkingNesting(name protoreflect.Name, get ref.FieldGetter) ref.FieldGetter {
	return func(target any) (any, error) {
		if m := asMessage(target); m != nil {
			if field := m.Descriptor().Fields().ByName(name); field != nil && field.Message() != nil {
				if err := budget.CheckNesting(m.Get(field).Message()); err != nil {
					return nil, err
				}
			}
		}
		return get(target)
	}
}

// asMessage returns nil if the value is no message.
func asMessage(value any) protoreflect.Message {
	switch v := value.(type) {
	case proto.Message:
		return v.ProtoReflect()
	case protoreflect.Message:
		return v
	case protoreflect.Value:
		return asMessage(v.Interface())
	}
	return nil
}

func (t *methodTypes) NewValue(message string, fields map[string]ref.Val) ref.Val {
	return t.restrict(t.registry.types.NewValue(message, fields))
}

// NativeToValue also hides types inside lists, maps and messages, since a google.protobuf.Any
// among them can hold any type.
func (t *methodTypes) NativeToValue(value any) ref.Val {
	switch v := value.(type) {
	case ref.Val:
		return v
	case protoreflect.List:
		return types.NewProtoList(t, v)
	case *pb.Map:
		return types.NewProtoMap(t, v)
	}
	if m := asMessage(value); m != nil {
		if err := budget.CheckNesting(m); err != nil {
			return types.WrapErr(err)
		}
	}
	return t.restrict(t.registry.types.NativeToValue(value))
}

func (t *methodTypes) restrict(v ref.Val) ref.Val {
	m, ok := v.(budget.Message)
	if !ok {
		return v
	}
	if name := v.Type().TypeName(); t.hides(name) {
		return types.NewErr("unknown type: '%s'", name)
	}
	return &methodMessage{m, t}
}

// methodMessage is a message whose fields are read through methodTypes.
type methodMessage struct {
	budget.Message
	types *methodTypes
}

// Get is called where the type checker did not know the message's type.
func (m *methodMessage) Get(index ref.Val) ref.Val {
	name, ok := index.(types.String)
	if !ok {
		return types.MaybeNoSuchOverloadErr(index)
	}
	field, ok := m.types.FindStructFieldType(m.Type().TypeName(), string(name))
	if !ok {
		return types.NewErr("no such field '%s'", name)
	}
	value, err := field.GetFrom(m.Value())
	if err != nil {
		return types.WrapErr(err)
	}
	return m.types.NativeToValue(value)
}
