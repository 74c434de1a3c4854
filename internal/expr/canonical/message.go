package canonical

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"math"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// MaxDepth is how deep messages may nest.
const MaxDepth = 100

// ErrTooDeep is the only error of this package.
var ErrTooDeep = fmt.Errorf("messages are nested more than %d deep", MaxDepth)

// Unknown says whether a message's unknown fields are part of its value.
type Unknown bool

const (
	// KeepUnknown is for values that must be the same whether or not a build knows a field.
	KeepUnknown Unknown = false
	// DropUnknown is for keys that a caller would gain by varying.
	DropUnknown Unknown = true
)

// AppendMessage appends a digest of m, which is taken over protobuf's wire
// format with fields ordered by number and map entries by their encoded keys.
// Only the wire format can be the same for a build that knows a field and for
// one that holds it as unknown bytes.
func AppendMessage(b []byte, m protoreflect.Message, unknown Unknown) ([]byte, error) {
	w := writer{unknown: unknown}
	if err := w.message(m, 1); err != nil {
		return b, err
	}
	if w.size == 0 {
		return append(b, tagEmptyMessage), nil
	}
	sum := sha256.Sum256(w.bytes())
	return append(append(b, tagMessage), sum[:]...), nil
}

// writer writes back to front. A message's length is then known when its prefix
// is due, so no level of nesting is measured or moved a second time.
type writer struct {
	buf  []byte
	size int

	unknown  Unknown
	dropped  bool // some unknown field was
	anyDepth int  // how many Anys hold what is written
}

func (w *writer) bytes() []byte { return w.buf[len(w.buf)-w.size:] }

// front returns n new bytes before all that is written.
func (w *writer) front(n int) []byte {
	if w.size+n > len(w.buf) {
		grown := make([]byte, max(2*len(w.buf), w.size+n)+128)
		copy(grown[len(grown)-w.size:], w.bytes())
		w.buf = grown
	}
	w.size += n
	return w.bytes()[:n]
}

func (w *writer) raw(b []byte) { copy(w.front(len(b)), b) }

func (w *writer) varint(v uint64) { protowire.AppendVarint(w.front(protowire.SizeVarint(v))[:0], v) }

func (w *writer) tag(number protowire.Number, wire protowire.Type) {
	w.varint(protowire.EncodeTag(number, wire))
}

// delimit makes a field of all that was written since the size was mark.
func (w *writer) delimit(number protowire.Number, mark int) {
	w.varint(uint64(w.size - mark))
	w.tag(number, protowire.BytesType)
}

type knownField struct {
	descriptor protoreflect.FieldDescriptor
	value      protoreflect.Value
}

func (w *writer) message(m protoreflect.Message, depth int) (err error) {
	if depth > MaxDepth {
		return ErrTooDeep
	}
	raw := m.GetUnknown()
	if w.unknown == DropUnknown {
		raw, w.dropped = nil, w.dropped || len(raw) > 0
		if m, err = w.withoutUnknown(m, depth); err != nil {
			return err
		}
	}
	var known []knownField
	m.Range(func(descriptor protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		known = append(known, knownField{descriptor, value})
		return true
	})
	slices.SortFunc(known, func(a, b knownField) int { return cmp.Compare(a.descriptor.Number(), b.descriptor.Number()) })

	unknown, ok := splitRecords(raw, false)
	if !ok {
		w.raw(raw)
	}
	for _, field := range slices.Backward(known) {
		unknown = w.records(unknown, field.descriptor.Number(), 0)
		if err := w.field(field.descriptor, field.value, depth); err != nil {
			return err
		}
	}
	w.records(unknown, 0, 0)
	return nil
}

func (w *writer) field(field protoreflect.FieldDescriptor, v protoreflect.Value, depth int) error {
	if field.IsMap() {
		return w.entries(field, v.Map(), depth)
	}
	if !field.IsList() {
		return w.single(field, v, depth)
	}
	list, mark, packed := v.List(), w.size, field.IsPacked()
	for i := list.Len() - 1; i >= 0; i-- {
		if packed {
			w.scalar(field.Kind(), list.Get(i))
		} else if err := w.single(field, list.Get(i), depth); err != nil {
			return err
		}
	}
	if packed {
		w.delimit(field.Number(), mark)
	}
	return nil
}

func (w *writer) entries(field protoreflect.FieldDescriptor, m protoreflect.Map, depth int) error {
	type entry struct {
		key   []byte
		value protoreflect.Value
	}
	entries := make([]entry, 0, m.Len())
	var keys writer
	m.Range(func(k protoreflect.MapKey, v protoreflect.Value) bool {
		mark := keys.size
		keys.tag(1, keys.scalar(field.MapKey().Kind(), k.Value()))
		entries = append(entries, entry{keys.bytes()[:keys.size-mark], v})
		return true
	})
	slices.SortFunc(entries, func(a, b entry) int { return bytes.Compare(a.key, b.key) })
	for _, e := range slices.Backward(entries) {
		mark := w.size
		if err := w.single(field.MapValue(), e.value, depth); err != nil {
			return err
		}
		w.raw(e.key)
		w.delimit(field.Number(), mark)
	}
	return nil
}

func (w *writer) single(field protoreflect.FieldDescriptor, v protoreflect.Value, depth int) (err error) {
	switch mark := w.size; field.Kind() {
	case protoreflect.MessageKind:
		err = w.message(v.Message(), depth+1)
		w.delimit(field.Number(), mark)
	case protoreflect.GroupKind:
		w.tag(field.Number(), protowire.EndGroupType)
		err = w.message(v.Message(), depth+1)
		w.tag(field.Number(), protowire.StartGroupType)
	default:
		w.tag(field.Number(), w.scalar(field.Kind(), v))
	}
	return err
}

// scalar writes v without a tag, and returns its wire type.
func (w *writer) scalar(kind protoreflect.Kind, v protoreflect.Value) protowire.Type {
	switch kind {
	case protoreflect.StringKind:
		text := v.String()
		copy(w.front(len(text)), text)
		w.varint(uint64(len(text)))
		return protowire.BytesType
	case protoreflect.BytesKind:
		data := v.Bytes()
		w.raw(data)
		w.varint(uint64(len(data)))
		return protowire.BytesType
	case protoreflect.Fixed32Kind, protoreflect.Sfixed32Kind, protoreflect.FloatKind:
		protowire.AppendFixed32(w.front(4)[:0], uint32(bits(kind, v)))
		return protowire.Fixed32Type
	case protoreflect.Fixed64Kind, protoreflect.Sfixed64Kind, protoreflect.DoubleKind:
		protowire.AppendFixed64(w.front(8)[:0], bits(kind, v))
		return protowire.Fixed64Type
	default:
		w.varint(bits(kind, v))
		return protowire.VarintType
	}
}

func bits(kind protoreflect.Kind, v protoreflect.Value) uint64 {
	switch kind {
	case protoreflect.BoolKind:
		return protowire.EncodeBool(v.Bool())
	case protoreflect.EnumKind:
		return uint64(v.Enum())
	case protoreflect.Sint32Kind, protoreflect.Sint64Kind:
		return protowire.EncodeZigZag(v.Int())
	case protoreflect.Uint32Kind, protoreflect.Uint64Kind, protoreflect.Fixed32Kind, protoreflect.Fixed64Kind:
		return v.Uint()
	case protoreflect.FloatKind:
		return uint64(math.Float32bits(float32(v.Float())))
	case protoreflect.DoubleKind:
		return math.Float64bits(v.Float())
	default:
		return uint64(v.Int())
	}
}
