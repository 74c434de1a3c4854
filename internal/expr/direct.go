package expr

import (
	"math"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/expr/canonical"
)

type source uint8

const (
	fromConstant source = iota
	fromRequest
	fromResponse
	fromClientIP
	fromUser
	fromHeader
	fromVar
	fromStatusCode
	fromStatusMessage
	fromEqual
	fromNotEqual
	fromChoice
	fromList
)

// direct evaluates the commonest expressions without CEL, to the same results.
type direct struct {
	source source
	// kind is that of the value, or of a repeated field's elements.
	kind     protoreflect.Kind
	constant protoreflect.Value
	// name is the header's or the var's.
	name string
	// path leads from the request or the response to a field.
	path []protoreflect.FieldDescriptor
	// operands holds a comparison's sides, a choice's condition and values, or a list's elements.
	operands []*direct
}

// field returns the field at the end of the path, if there is one.
func (d *direct) field() protoreflect.FieldDescriptor {
	if len(d.path) == 0 {
		return nil
	}
	return d.path[len(d.path)-1]
}

// value evaluates everything but fromList.
func (d *direct) value(e *Expression, call Call) (protoreflect.Value, error) {
	switch d.source {
	case fromRequest:
		return d.follow(e.readRequest(call))
	case fromResponse:
		return d.follow(e.readResponse(call))
	case fromClientIP:
		var buffer [64]byte
		return protoreflect.ValueOfString(string(e.appendIP(buffer[:0], call.ClientIP()))), nil
	case fromUser:
		return protoreflect.ValueOfString(call.User()), nil
	case fromHeader:
		return protoreflect.ValueOfString(call.Header(d.name)), nil
	case fromVar:
		text, err := e.readVar(call, d.name)
		return protoreflect.ValueOfString(text), err
	case fromStatusCode:
		status, _ := call.Status()
		return protoreflect.ValueOfInt64(int64(status)), nil
	case fromStatusMessage:
		_, message := call.Status()
		return protoreflect.ValueOfString(message), nil
	case fromEqual, fromNotEqual:
		equal, err := d.equal(e, call)
		return protoreflect.ValueOfBool(equal == (d.source == fromEqual)), err
	case fromChoice:
		holds, err := d.operands[0].value(e, call)
		if err != nil {
			return holds, err
		}
		if holds.Bool() {
			return d.operands[1].value(e, call)
		}
		return d.operands[2].value(e, call)
	default:
		return d.constant, nil
	}
}

func (d *direct) follow(m protoreflect.Message, err error) (protoreflect.Value, error) {
	if err != nil {
		return protoreflect.Value{}, err
	}
	v := protoreflect.ValueOfMessage(m)
	for _, field := range d.path {
		m = v.Message()
		// Rules compiled from a descriptor set meet generated messages, whose
		// fields have descriptors of their own.
		if descriptor := m.Descriptor(); descriptor != field.ContainingMessage() {
			own := descriptor.Fields().ByName(field.Name())
			if !sameType(own, field) {
				return protoreflect.Value{}, errWrongMessage
			}
			field = own
		}
		v = m.Get(field)
	}
	return v, nil
}

func sameType(a, b protoreflect.FieldDescriptor) bool {
	if a == nil || a.Kind() != b.Kind() || a.IsList() != b.IsList() || a.IsMap() != b.IsMap() {
		return false
	}
	return !a.IsMap() || sameType(a.MapKey(), b.MapKey()) && sameType(a.MapValue(), b.MapValue())
}

// equal compares two strings or two signed integers.
func (d *direct) equal(e *Expression, call Call) (bool, error) {
	left, right := d.operands[0], d.operands[1]
	a, err := left.value(e, call)
	if err != nil {
		return false, err
	}
	b, err := right.value(e, call)
	if err != nil {
		return false, err
	}
	if left.kind == protoreflect.StringKind {
		return a.String() == b.String(), nil
	}
	return asInteger(left.kind, a) == asInteger(right.kind, b), nil
}

func (d *direct) append(b []byte, e *Expression, call Call) (_ []byte, err error) {
	if d.source != fromList {
		return d.appendValue(b, e, call)
	}
	b = canonical.AppendList(b, len(d.operands))
	for _, element := range d.operands {
		if b, err = element.appendValue(b, e, call); err != nil {
			return nil, err
		}
	}
	return b, nil
}

func (d *direct) appendValue(b []byte, e *Expression, call Call) ([]byte, error) {
	if d.source == fromClientIP {
		var buffer [64]byte
		return canonical.AppendString(b, e.appendIP(buffer[:0], call.ClientIP())), nil
	}
	v, err := d.value(e, call)
	if err != nil {
		return nil, err
	}
	if field := d.field(); field != nil {
		return canonical.AppendField(b, field, v, e.unknown)
	}
	return canonical.AppendSingle(b, d.kind, v, e.unknown)
}

func asInteger(kind protoreflect.Kind, v protoreflect.Value) int64 {
	switch kind {
	case protoreflect.EnumKind:
		return int64(v.Enum())
	case protoreflect.Uint32Kind, protoreflect.Uint64Kind, protoreflect.Fixed32Kind, protoreflect.Fixed64Kind:
		return int64(min(v.Uint(), math.MaxInt64))
	default:
		return v.Int()
	}
}
