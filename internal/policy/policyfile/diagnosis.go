package policyfile

import (
	"fmt"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"
)

// A diagnosis reads a file that prototext has refused, one field at a time.
type diagnosis struct{ problems []Problem }

// readFields fills m. It drops from the outline what it cannot read, so that the
// two count repeated fields alike.
func (d *diagnosis) readFields(outer *field, m protoreflect.Message) {
	written, firstLine := outer.fields, map[string]int{}
	outer.fields = nil
	for _, f := range written {
		if len(d.problems) > maxProblems {
			outer.damaged = true
			return
		}
		var problem *Problem
		switch descriptor := m.Descriptor().Fields().ByTextName(f.name); {
		case descriptor == nil:
			problem = unknownField(f, m.Descriptor())
		case descriptor.Cardinality() != protoreflect.Repeated && firstLine[f.name] > 0:
			problem = &Problem{Text: fmt.Sprintf("%s is already set on line %d", f.name, firstLine[f.name])}
		default:
			firstLine[f.name] = f.Line
			problem = d.readField(f, m, descriptor)
		}
		if problem == nil {
			outer.fields, outer.damaged = append(outer.fields, f), outer.damaged || f.damaged
			continue
		}
		if problem.Position = f.Position; len(d.problems) >= maxProblems {
			problem = &Problem{Position: f.Position, Text: "there are too many mistakes to read on"}
		}
		d.problems, outer.damaged = append(d.problems, *problem), true
	}
}

func (d *diagnosis) readField(f *field, m protoreflect.Message, descriptor protoreflect.FieldDescriptor) *Problem {
	switch {
	case f.value != "":
		one := m.New().Interface()
		if prototext.Unmarshal([]byte(f.name+":"+f.value), one) != nil {
			return badValue(f, descriptor)
		}
		proto.Merge(m.Interface(), one)
	case descriptor.Message() == nil:
		return badValue(f, descriptor)
	case descriptor.IsMap():
		entry := dynamicpb.NewMessage(descriptor.Message())
		if d.readFields(f, entry); !f.damaged {
			m.Mutable(descriptor).Map().Set(entry.Get(descriptor.MapKey()).MapKey(), entry.Get(descriptor.MapValue()))
		}
	case descriptor.IsList():
		d.readFields(f, m.Mutable(descriptor).List().AppendMutable().Message())
	default:
		d.readFields(f, m.Mutable(descriptor).Message())
	}
	return nil
}

func unknownField(f *field, in protoreflect.MessageDescriptor) *Problem {
	if in.IsMapEntry() {
		return &Problem{Text: fmt.Sprintf(`write a name and its value as { key: %.40q value: "..." }`, f.name)}
	}
	p := &Problem{Text: fmt.Sprintf("%s has no field %.40q", in.Name(), f.name), Typed: f.name}
	for i := range in.Fields().Len() {
		known := in.Fields().Get(i)
		if inner := known.Message(); inner != nil && inner.Fields().ByTextName(f.name) != nil {
			return &Problem{Text: fmt.Sprintf("%s; it belongs inside %s { }", p.Text, known.Name())}
		}
		p.Choices = append(p.Choices, string(known.Name()))
	}
	return p
}

func badValue(f *field, descriptor protoreflect.FieldDescriptor) *Problem {
	quoted := strings.IndexAny(f.value, `"'`) == 0
	var want string
	p := &Problem{}
	switch descriptor.Kind() {
	case protoreflect.MessageKind:
		want = "fields in { }"
	case protoreflect.BoolKind:
		want = "true or false, without quotes"
	case protoreflect.EnumKind:
		want, p.Typed = fmt.Sprintf("a value of %s, without quotes", descriptor.Enum().Name()), strings.Trim(f.value, `"'`)
		for i := range descriptor.Enum().Values().Len() {
			if value := descriptor.Enum().Values().Get(i); value.Number() != 0 {
				p.Choices = append(p.Choices, string(value.Name()))
			}
		}
	case protoreflect.StringKind:
		if !utf8.ValidString(f.value) {
			return &Problem{Text: f.name + " is not in UTF-8: save the file in that encoding"}
		} else if quoted {
			return &Problem{Text: f.name + ` has an invalid escape: write a backslash as \\`}
		}
		want = "a string in quotes"
	default:
		want = fmt.Sprintf("a whole number (%s), without quotes or separators", descriptor.Kind())
	}
	found := fmt.Sprintf("%.40q", strings.Trim(f.value, `"'`))
	if f.value == "" {
		found = "a message"
	} else if quoted {
		found = "the string " + found
	}
	p.Text = fmt.Sprintf("%s takes %s, not %s", f.name, want, found)
	return p
}
