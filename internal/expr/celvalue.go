package expr

import (
	"errors"
	"reflect"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/expr/canonical"
)

func (e *Expression) encodeCEL(call Call, limit int) ([]byte, error) {
	v, err := e.evalCEL(call)
	if err != nil {
		return nil, err
	}
	return (&celEncoder{unknown: e.unknown}).append(make([]byte, 0, 64), v, limit, 0)
}

// celEncoder remembers the digest of each message inside a value. A list can repeat a large
// message many times, and the limit on the result's size would not stop that, since a digest is
// short.
type celEncoder struct {
	unknown canonical.Unknown
	digests map[proto.Message][]byte
}

// append encodes v as the canonical package encodes a field of equal value.
// It gives up once b is longer than limit: a list can repeat a large value at
// next to no cost to CEL.
func (e *celEncoder) append(b []byte, v ref.Val, limit, depth int) (_ []byte, err error) {
	if len(b) > limit {
		return nil, errTooLarge
	}
	if depth > canonical.MaxDepth {
		return nil, canonical.ErrTooDeep
	}
	switch v := v.(type) {
	case types.String:
		return canonical.AppendString(b, string(v)), nil
	case types.Bytes:
		return canonical.AppendBytes(b, v), nil
	case types.Bool:
		return canonical.AppendBool(b, bool(v)), nil
	case types.Int:
		return canonical.AppendInt(b, int64(v)), nil
	case types.Uint:
		return canonical.AppendUint(b, uint64(v)), nil
	case types.Double:
		return canonical.AppendFloat(b, float64(v)), nil
	case types.Null:
		return canonical.AppendNull(b), nil
	case types.Timestamp:
		return canonical.AppendTime(b, v.Time), nil
	case types.Duration:
		return canonical.AppendDuration(b, v.Duration), nil
	case *types.Err:
		return nil, withoutValues(v)
	case traits.Lister:
		n := size(v)
		b = canonical.AppendList(b, n)
		for i := 0; i < n && err == nil; i++ {
			b, err = e.append(b, at(v, i), limit, depth+1)
		}
		return b, err
	case traits.Mapper:
		return e.appendMap(b, v, limit, depth)
	}
	if message, ok := v.Value().(proto.Message); ok {
		return e.appendMessage(b, message)
	}
	return nil, errors.New("a value of this type cannot be part of a key")
}

func (e *celEncoder) appendMessage(b []byte, m proto.Message) (_ []byte, err error) {
	if reflect.TypeOf(m).Kind() != reflect.Pointer { // so it may not do as a map's key
		return canonical.AppendMessage(b, m.ProtoReflect(), e.unknown)
	}
	digest := e.digests[m]
	if digest == nil {
		if digest, err = canonical.AppendMessage(nil, m.ProtoReflect(), e.unknown); err != nil {
			return nil, err
		}
		if e.digests == nil {
			e.digests = map[proto.Message][]byte{}
		}
		e.digests[m] = digest
	}
	return append(b, digest...), nil
}

func (e *celEncoder) appendMap(b []byte, m traits.Mapper, limit, depth int) ([]byte, error) {
	var entries [][]byte
	room := limit - len(b)
	for keys := m.Iterator(); keys.HasNext() == types.True; {
		key := keys.Next()
		entry, err := e.append(nil, key, room, depth+1)
		if err != nil {
			return nil, err
		}
		if entry, err = e.append(entry, m.Get(key), room, depth+1); err != nil {
			return nil, err
		}
		entries, room = append(entries, entry), room-len(entry)
	}
	return canonical.AppendMap(b, entries), nil
}

func size(v traits.Sizer) int {
	n, _ := v.Size().(types.Int)
	return int(n)
}

func at(list traits.Lister, i int) ref.Val { return list.Get(types.Int(i)) }
