package budget

import (
	"bytes"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

func runEquals(ev *Evaluation, args []ref.Val) ref.Val { return equal(&ev.budget, args[0], args[1]) }

func runNotEquals(ev *Evaluation, args []ref.Val) ref.Val {
	return types.Bool(equal(&ev.budget, args[0], args[1]) != types.True)
}

func runIn(ev *Evaluation, args []ref.Val) ref.Val {
	switch container := args[1].(type) {
	case traits.Lister:
		for i := range size(container) {
			ev.budget.spend(1, priceValue)
			if equal(&ev.budget, args[0], at(container, i)) == types.True {
				return types.True
			}
		}
		return types.False
	case traits.Mapper:
		ev.budget.spend(byteLength(args[0]), priceHashByte)
		return container.Contains(args[0])
	}
	return types.NoSuchOverloadErr()
}

// equal is CEL's ==, within the budget. It first looks for a difference itself, paying as it goes.
// If it finds none, it has paid for all that CEL will read, and lets CEL decide.
func equal(b *budget, x, y ref.Val) ref.Val {
	if differ(b, x, y) {
		return types.False
	}
	return types.Equal(x, y)
}

func differ(b *budget, x, y ref.Val) bool {
	switch x := x.(type) {
	case traits.Lister:
		other, ok := y.(traits.Lister)
		return !ok || listsDiffer(b, x, other)
	case traits.Mapper:
		other, ok := y.(traits.Mapper)
		return !ok || mapsDiffer(b, x, other)
	case Message:
		m, other := messageOf(x), messageOf(y)
		return other == nil || messagesDiffer(b, m, other)
	}
	if n := byteLength(x); n == byteLength(y) {
		b.spend(n, priceCompareByte)
	}
	return types.Equal(x, y) == types.False
}

// messageOf returns nil for a value that is no message to CEL.
func messageOf(v ref.Val) protoreflect.Message {
	if _, ok := v.(Message); ok {
		if m, ok := v.Value().(proto.Message); ok {
			return m.ProtoReflect()
		}
	}
	return nil
}

func listsDiffer(b *budget, x, y traits.Lister) bool {
	if size(x) != size(y) {
		return true
	}
	for i := range size(x) {
		b.spend(1, priceValue)
		if differ(b, at(x, i), at(y, i)) {
			return true
		}
	}
	return false
}

func mapsDiffer(b *budget, x, y traits.Mapper) bool {
	if size(x) != size(y) {
		return true
	}
	b.spend(size(x), priceEntry) // all at once, since an iterator copies the keys
	for keys := x.Iterator(); keys.HasNext() == types.True; {
		key := keys.Next()
		b.spend(byteLength(key), priceHashByte)
		other, found := y.Find(key)
		if !found || differ(b, x.Get(key), other) {
			return true
		}
	}
	return false
}

func messagesDiffer(b *budget, x, y protoreflect.Message) bool {
	if x.Descriptor() != y.Descriptor() {
		return true
	}
	chargeMessage(b, x)
	if isAny(x) {
		return anysDiffer(b, x, y)
	}
	if len(x.GetUnknown()) != len(y.GetUnknown()) {
		return true
	}
	b.spend(len(x.GetUnknown()), priceConvertByte)
	for field, v := range x.Range {
		if !y.Has(field) || fieldsDiffer(b, field, v, y.Get(field)) {
			return true
		}
	}
	return false
}

func anysDiffer(b *budget, x, y protoreflect.Message) bool {
	packedX, packedY := asAny(x), asAny(y)
	b.spend(min(len(packedX.GetTypeUrl()), len(packedY.GetTypeUrl())), priceCompareByte)
	b.spend(min(len(packedX.GetValue()), len(packedY.GetValue())), priceCompareByte)
	if packedX.GetTypeUrl() != packedY.GetTypeUrl() {
		return true
	}
	if bytes.Equal(packedX.GetValue(), packedY.GetValue()) {
		return false
	}
	x, y = unpack(b, packedX), unpack(b, packedY)
	return x == nil || y == nil || messagesDiffer(b, x, y)
}

func fieldsDiffer(b *budget, field protoreflect.FieldDescriptor, x, y protoreflect.Value) (found bool) {
	switch {
	case field.IsList():
		found = x.List().Len() != y.List().Len()
		for i := 0; i < x.List().Len() && !found; i++ {
			found = valuesDiffer(b, field, x.List().Get(i), y.List().Get(i))
		}
	case field.IsMap():
		if x.Map().Len() != y.Map().Len() {
			return true
		}
		x.Map().Range(func(key protoreflect.MapKey, v protoreflect.Value) bool {
			b.spend(valueLength(field.MapKey(), key.Value()), priceHashByte)
			found = !y.Map().Has(key) || valuesDiffer(b, field.MapValue(), v, y.Map().Get(key))
			return !found
		})
	default:
		found = valuesDiffer(b, field, x, y)
	}
	return found
}

func valuesDiffer(b *budget, field protoreflect.FieldDescriptor, x, y protoreflect.Value) bool {
	b.spend(1, priceValue)
	if field.Message() != nil {
		return messagesDiffer(b, x.Message(), y.Message())
	}
	if n := valueLength(field, x); n == valueLength(field, y) {
		b.spend(n, priceCompareByte)
	}
	return !x.Equal(y)
}

// valueLength is zero for all but strings and bytes.
func valueLength(field protoreflect.FieldDescriptor, v protoreflect.Value) int {
	switch field.Kind() {
	case protoreflect.StringKind:
		return len(v.String())
	case protoreflect.BytesKind:
		return len(v.Bytes())
	default:
		return 0
	}
}

// chargeMessage pays for finding the fields that are set.
func chargeMessage(b *budget, m protoreflect.Message) {
	b.spend(1, priceMessage+int64(m.Descriptor().Fields().Len())*priceValue/8)
}

// A Message is a message as CEL holds it.
type Message interface {
	ref.Val
	traits.Indexer
	traits.FieldTester
}
