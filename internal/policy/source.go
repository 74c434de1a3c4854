package policy

import (
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
)

// textFields writes each set field of an option in text format. Unlike
// prototext's, the output is the same in every build, so it can be committed.
func textFields(m protoreflect.Message) []string {
	var lines []string
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		if !m.Has(field) {
			continue
		}
		label := string(field.Name()) + ": "
		if field.IsMap() {
			var entries []string
			m.Get(field).Map().Range(func(key protoreflect.MapKey, value protoreflect.Value) bool {
				entries = append(entries, label+"{key: "+strconv.Quote(key.String())+", value: "+textValue(field.MapValue(), value)+"}")
				return true
			})
			lines = append(lines, slices.Sorted(slices.Values(entries))...)
			continue
		}
		if !field.IsList() {
			lines = append(lines, label+textValue(field, m.Get(field)))
			continue
		}
		var values []string
		for list := m.Get(field).List(); len(values) < list.Len(); {
			values = append(values, textValue(field, list.Get(len(values))))
		}
		if field.Message() == nil && len(values) > 1 {
			values = []string{"[" + strings.Join(values, ", ") + "]"}
		}
		for _, value := range values {
			lines = append(lines, label+value)
		}
	}
	return lines
}

func textValue(field protoreflect.FieldDescriptor, v protoreflect.Value) string {
	switch field.Kind() {
	case protoreflect.MessageKind:
		return "{" + strings.Join(textFields(v.Message()), ", ") + "}"
	case protoreflect.StringKind:
		return strconv.Quote(v.String())
	case protoreflect.EnumKind:
		if value := field.Enum().Values().ByNumber(v.Enum()); value != nil {
			return string(value.Name())
		}
		return v.String()
	default:
		return v.String()
	}
}
