package canonical

import "google.golang.org/protobuf/reflect/protoreflect"

// AppendField appends the value of a field of any kind.
func AppendField(b []byte, field protoreflect.FieldDescriptor, v protoreflect.Value, unknown Unknown) ([]byte, error) {
	var err error
	switch {
	case field.IsList():
		list := v.List()
		b = AppendList(b, list.Len())
		for i := 0; i < list.Len() && err == nil; i++ {
			b, err = AppendSingle(b, field.Kind(), list.Get(i), unknown)
		}
		return b, err
	case field.IsMap():
		entries, err := mapEntries(field, v.Map(), unknown)
		return AppendMap(b, entries), err
	}
	return AppendSingle(b, field.Kind(), v, unknown)
}

func mapEntries(field protoreflect.FieldDescriptor, m protoreflect.Map, unknown Unknown) (entries [][]byte, err error) {
	m.Range(func(k protoreflect.MapKey, v protoreflect.Value) bool {
		entry, _ := AppendSingle(nil, field.MapKey().Kind(), k.Value(), unknown)
		entry, err = AppendSingle(entry, field.MapValue().Kind(), v, unknown)
		entries = append(entries, entry)
		return err == nil
	})
	return entries, err
}

// AppendSingle appends a value that is neither a list nor a map. An enum is its
// number. Only a message can fail.
func AppendSingle(b []byte, kind protoreflect.Kind, v protoreflect.Value, unknown Unknown) ([]byte, error) {
	switch kind {
	case protoreflect.StringKind:
		return AppendString(b, v.String()), nil
	case protoreflect.BytesKind:
		return AppendBytes(b, v.Bytes()), nil
	case protoreflect.BoolKind:
		return AppendBool(b, v.Bool()), nil
	case protoreflect.EnumKind:
		return AppendInt(b, int64(v.Enum())), nil
	case protoreflect.Uint32Kind, protoreflect.Uint64Kind, protoreflect.Fixed32Kind, protoreflect.Fixed64Kind:
		return AppendUint(b, v.Uint()), nil
	case protoreflect.FloatKind, protoreflect.DoubleKind:
		return AppendFloat(b, v.Float()), nil
	case protoreflect.MessageKind, protoreflect.GroupKind:
		return AppendMessage(b, v.Message(), unknown)
	default:
		return AppendInt(b, v.Int()), nil
	}
}
