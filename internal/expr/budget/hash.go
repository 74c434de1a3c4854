package budget

import (
	"hash/maphash"
	"math"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// precision is how finely hashes tell values apart.
type precision int

const (
	exactHashes precision = iota
	// CEL compares an integer with a double as a double, so a double of 2^53 or
	// more equals several integers.
	roundedHashes
	// An error inside a list equals anything, and so nothing can be told apart.
	noHashes
)

var hashSeed = maphash.MakeSeed()

// hasher gives the same hash to values that CEL finds equal, and pays as it goes. It sets needs to
// the precision that the values require. If that is coarser than precision, hash them again.
type hasher struct {
	budget           *budget
	bytePrice        int64
	precision, needs precision
	nans             uint64
}

func mix(a, b uint64) uint64 { return maphash.Comparable(hashSeed, [2]uint64{a, b}) }

func (h *hasher) value(v ref.Val) uint64 {
	h.budget.spend(1, priceValue)
	switch v := v.(type) {
	case types.String:
		return h.text(string(v))
	case types.Bytes:
		return h.bytes(v)
	case types.Bool:
		return maphash.Comparable(hashSeed, v)
	case types.Int:
		return h.integer(uint64(v), float64(v))
	case types.Uint:
		return h.integer(uint64(v), float64(v))
	case types.Double:
		return h.double(float64(v))
	case types.Timestamp:
		return mix(uint64(v.Unix()), uint64(v.Nanosecond()))
	case types.Duration:
		return uint64(v.Duration)
	case *types.Err:
		h.needs = noHashes
	case traits.Lister:
		sum := uint64(size(v))
		for i := range size(v) {
			sum = mix(sum, h.value(at(v, i)))
		}
		return sum
	case traits.Mapper:
		return h.entries(v)
	case Message:
		return h.message(messageOf(v))
	}
	return 0
}

func (h *hasher) text(s string) uint64 {
	h.budget.spend(len(s), h.bytePrice)
	return maphash.String(hashSeed, s)
}

func (h *hasher) bytes(b []byte) uint64 {
	h.budget.spend(len(b), h.bytePrice)
	return maphash.Bytes(hashSeed, b)
}

func (h *hasher) integer(exact uint64, rounded float64) uint64 {
	if h.precision == exactHashes && math.Abs(rounded) >= 1<<53 {
		return exact
	}
	return floatBits(rounded)
}

func (h *hasher) double(f float64) uint64 {
	if math.IsNaN(f) { // which equals nothing
		h.nans++
		return h.nans
	}
	if math.Abs(f) >= 1<<53 {
		h.needs = max(h.needs, roundedHashes)
	}
	return floatBits(f)
}

// floatBits is the same for both zeros.
func floatBits(f float64) uint64 {
	if f == 0 {
		return 0
	}
	return math.Float64bits(f)
}

func (h *hasher) entries(m traits.Mapper) (sum uint64) {
	var keyType ref.Type
	for keys := m.Iterator(); keys.HasNext() == types.True; {
		key := keys.Next()
		if keyType != nil && key.Type() != keyType {
			// 1 and 1u can be two keys here, and both find the same one in another map.
			h.needs = noHashes
		}
		keyType = key.Type()
		sum += mix(h.value(key), h.value(m.Get(key)))
	}
	return sum
}

func (h *hasher) message(m protoreflect.Message) uint64 {
	chargeMessage(h.budget, m)
	if isAny(m) {
		packed := asAny(m)
		if content := unpack(h.budget, packed); content != nil {
			return h.message(content)
		}
		return h.bytes(packed.GetValue())
	}
	// Unknown fields are equal in any order, so only their length counts.
	h.budget.spend(len(m.GetUnknown()), h.bytePrice)
	sum := uint64(len(m.GetUnknown()))
	for field, v := range m.Range {
		sum += mix(uint64(field.Number()), h.field(field, v))
	}
	return sum
}

func (h *hasher) field(field protoreflect.FieldDescriptor, v protoreflect.Value) (sum uint64) {
	switch {
	case field.IsList():
		for i := range v.List().Len() {
			sum = mix(sum, h.single(field, v.List().Get(i)))
		}
	case field.IsMap():
		for key, value := range v.Map().Range {
			sum += mix(h.single(field.MapKey(), key.Value()), h.single(field.MapValue(), value))
		}
	default:
		sum = h.single(field, v)
	}
	return sum
}

func (h *hasher) single(field protoreflect.FieldDescriptor, v protoreflect.Value) uint64 {
	h.budget.spend(1, priceValue)
	switch field.Kind() {
	case protoreflect.MessageKind, protoreflect.GroupKind:
		return h.message(v.Message())
	case protoreflect.StringKind:
		return h.text(v.String())
	case protoreflect.BytesKind:
		return h.bytes(v.Bytes())
	case protoreflect.FloatKind, protoreflect.DoubleKind:
		return floatBits(v.Float())
	default:
		return maphash.Comparable(hashSeed, v.Interface())
	}
}
