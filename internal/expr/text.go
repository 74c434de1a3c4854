package expr

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"cel.dev/cel-go/common/types"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/protoguard/protoguard/internal/expr/canonical"
	"github.com/protoguard/protoguard/internal/ground/duration"
)

// shape is an expression's static type. It says how to read a text as a value of the expression.
type shape struct {
	of *types.Type
	// field tells enums from ints and floats from doubles, which CEL does not. It
	// is nil unless the expression is a plain path.
	field    protoreflect.FieldDescriptor
	messages types.Provider
}

func newShape(of *types.Type, d *direct, messages types.Provider) shape {
	s := shape{of: of, messages: messages}
	if d != nil && len(d.operands) > 0 && d.source == fromList {
		d = d.operands[0]
	}
	if d != nil && d.field() != nil {
		s.field = elementOf(d.field())
	}
	return s
}

// element is the shape of a list's elements or a map's values.
func (s shape) element() shape {
	if parameters := s.of.Parameters(); len(parameters) > 0 {
		s.of = parameters[len(parameters)-1]
	}
	return s
}

// FromText returns the key whose parts have these values, written as a person would.
func (k Key) FromText(values []string) (string, error) {
	if len(values) != len(k) {
		return "", fmt.Errorf("got %d values, but need %d: one for each of %q", len(values), len(k), k.Sources())
	}
	var b []byte
	for i, e := range k {
		text, err := e.addressFromText(values[i])
		start := len(b)
		if err == nil {
			b, err = e.shape.appendText(b, text)
		}
		if err != nil {
			return "", fmt.Errorf("%s: %w", e.source.Text, err)
		}
		b = canonical.Shorten(b, start)
	}
	return string(b), nil
}

// addressFromText turns an address into what client_ip would be for it, also for
// a key such as `user != "" ? user : client_ip`.
func (e *Expression) addressFromText(text string) (string, error) {
	if !e.inputs.ClientIP || text == "" {
		return text, nil
	}
	trimmed := strings.TrimSpace(text)
	addr, err := netip.ParseAddr(trimmed)
	if network, notNetwork := netip.ParsePrefix(trimmed); notNetwork == nil && network.Addr().Is6() && network.Bits() == e.ipv6Bits {
		addr, err = network.Addr(), nil
	}
	switch {
	case err == nil:
		return string(e.appendIP(nil, addr)), nil
	case e.IsClientIP():
		return "", fmt.Errorf("%q is not an IP address", text)
	default:
		return text, nil
	}
}

// appendText encodes the value that text stands for.
func (s shape) appendText(b []byte, text string) ([]byte, error) {
	trimmed := strings.TrimSpace(text)
	expect := func(b []byte, err error, what string) ([]byte, error) {
		if err != nil {
			return nil, fmt.Errorf("%q is not %s", text, what)
		}
		return b, nil
	}
	switch s.of.Kind() {
	case types.StringKind:
		return canonical.AppendString(b, text), nil
	case types.BytesKind:
		v, err := base64.StdEncoding.DecodeString(trimmed)
		return expect(canonical.AppendBytes(b, v), err, "base64")
	case types.BoolKind:
		v, err := strconv.ParseBool(trimmed)
		return expect(canonical.AppendBool(b, v), err, "true or false")
	case types.IntKind:
		v, err := strconv.ParseInt(trimmed, 10, 64)
		if err != nil && s.field != nil && s.field.Enum() != nil {
			return appendEnum(b, s.field.Enum(), trimmed)
		}
		return expect(canonical.AppendInt(b, v), err, "an integer")
	case types.UintKind:
		v, err := strconv.ParseUint(strings.TrimPrefix(trimmed, "+"), 10, 64)
		return expect(canonical.AppendUint(b, v), err, "an integer of zero or more")
	case types.DoubleKind:
		v, err := strconv.ParseFloat(trimmed, 64)
		if s.field != nil && s.field.Kind() == protoreflect.FloatKind {
			v = float64(float32(v))
		}
		return expect(canonical.AppendFloat(b, v), err, "a number")
	case types.TimestampKind:
		v, err := time.Parse(time.RFC3339Nano, trimmed)
		return expect(canonical.AppendTime(b, v), err, "a time such as 2030-01-31T12:00:00Z")
	case types.DurationKind:
		v, err := duration.Parse(text)
		return canonical.AppendDuration(b, v), err
	case types.ListKind:
		return s.appendList(b, text)
	case types.MapKind:
		return s.appendMap(b, text)
	case types.StructKind:
		return s.appendMessage(b, text)
	default:
		// The type is known only at run time: JSON decides, and all else is a string.
		var v structpb.Value
		if protojson.Unmarshal([]byte(text), &v) == nil {
			return new(celEncoder).append(b, types.DefaultTypeAdapter.NativeToValue(&v), maxKeyValue, 0)
		}
		return canonical.AppendString(b, text), nil
	}
}

func appendEnum(b []byte, enum protoreflect.EnumDescriptor, name string) ([]byte, error) {
	var names []string
	for i := range enum.Values().Len() {
		names = append(names, string(enum.Values().Get(i).Name()))
	}
	for _, spelling := range []string{name, strings.ToUpper(name)} {
		if value := enum.Values().ByName(protoreflect.Name(spelling)); value != nil {
			return canonical.AppendInt(b, int64(value.Number())), nil
		}
	}
	return nil, fmt.Errorf("%q is not a value of %s, which has %s", name, enum.FullName(), strings.Join(names, ", "))
}

// appendJSON is appendText for a value inside a list or a map.
func (s shape) appendJSON(b []byte, raw json.RawMessage) ([]byte, error) {
	var text string
	if s.of.Kind() == types.DynKind || json.Unmarshal(raw, &text) != nil {
		text = string(raw)
	}
	return s.appendText(b, text)
}

func (s shape) appendList(b []byte, text string) (_ []byte, err error) {
	var elements []json.RawMessage
	if json.Unmarshal([]byte(text), &elements) != nil {
		return nil, fmt.Errorf("%q is not a JSON array", text)
	}
	b = canonical.AppendList(b, len(elements))
	for i := 0; i < len(elements) && err == nil; i++ {
		b, err = s.element().appendJSON(b, elements[i])
	}
	return b, err
}

func (s shape) appendMap(b []byte, text string) ([]byte, error) {
	var object map[string]json.RawMessage
	if json.Unmarshal([]byte(text), &object) != nil {
		return nil, fmt.Errorf("%q is not a JSON object", text)
	}
	var entries [][]byte
	for name, raw := range object {
		entry, err := shape{of: s.of.Parameters()[0]}.appendText(nil, name)
		if err != nil {
			return nil, err
		}
		if entry, err = s.element().appendJSON(entry, raw); err != nil {
			return nil, err
		}
		entries = append(entries, entry)
	}
	return canonical.AppendMap(b, entries), nil
}

func (s shape) appendMessage(b []byte, text string) ([]byte, error) {
	empty, ok := s.messages.NewValue(s.of.TypeName(), nil).Value().(proto.Message)
	if !ok {
		return nil, errors.New("a value of this type cannot be given as text")
	}
	message := empty.ProtoReflect().New()
	if err := protojson.Unmarshal([]byte(text), message.Interface()); err != nil {
		return nil, fmt.Errorf("%q is not %s in JSON: %w", text, s.of.TypeName(), err)
	}
	return canonical.AppendMessage(b, message, canonical.DropUnknown) // JSON has none
}
