package expr

import (
	"strings"

	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/expr/syntax"
)

// recognizer finds the expressions that direct can evaluate.
type recognizer struct {
	checked *ast.AST
	method  protoreflect.MethodDescriptor
}

// direct returns nil if the expression needs CEL.
func (r recognizer) direct(e ast.Expr) *direct {
	if e.Kind() != ast.ListKind {
		return r.value(e)
	}
	list := &direct{source: fromList}
	for _, element := range e.AsList().Elements() {
		operand := r.value(element)
		if operand == nil {
			return nil
		}
		list.operands = append(list.operands, operand)
	}
	return list
}

func (r recognizer) value(e ast.Expr) *direct {
	if reference := r.checked.ReferenceMap()[e.ID()]; reference != nil && reference.Value != nil {
		return constant(reference.Value)
	}
	if variable, name, ok := syntax.Lookup(e); ok {
		switch variable {
		case "metadata":
			return &direct{source: fromHeader, kind: protoreflect.StringKind, name: strings.ToLower(name)}
		case "vars":
			return &direct{source: fromVar, kind: protoreflect.StringKind, name: name}
		}
	}
	switch e.Kind() {
	case ast.LiteralKind:
		return constant(e.AsLiteral())
	case ast.IdentKind:
		return r.variable(syntax.VariableName(e))
	case ast.SelectKind:
		return r.field(e.AsSelect())
	case ast.CallKind:
		if e.AsCall().FunctionName() == operators.Conditional {
			return r.choice(e.AsCall().Args())
		}
		return r.comparison(e.AsCall())
	default:
		return nil
	}
}

func constant(v ref.Val) *direct {
	var kind protoreflect.Kind
	switch v.(type) {
	case types.String:
		kind = protoreflect.StringKind
	case types.Bytes:
		kind = protoreflect.BytesKind
	case types.Bool:
		kind = protoreflect.BoolKind
	case types.Int:
		kind = protoreflect.Int64Kind
	case types.Uint:
		kind = protoreflect.Uint64Kind
	case types.Double:
		kind = protoreflect.DoubleKind
	default:
		return nil
	}
	return &direct{source: fromConstant, kind: kind, constant: protoreflect.ValueOf(v.Value())}
}

func (r recognizer) variable(name string) *direct {
	switch name {
	case "request":
		if !convertedByCEL(r.method.Input()) {
			return &direct{source: fromRequest, kind: protoreflect.MessageKind}
		}
	case "response":
		if !convertedByCEL(r.method.Output()) {
			return &direct{source: fromResponse, kind: protoreflect.MessageKind}
		}
	case "client_ip":
		return &direct{source: fromClientIP, kind: protoreflect.StringKind}
	case "user":
		return &direct{source: fromUser, kind: protoreflect.StringKind}
	case "method":
		return constant(types.String(FullMethod(r.method)))
	case "status.code":
		return &direct{source: fromStatusCode, kind: protoreflect.Int64Kind}
	case "status.message":
		return &direct{source: fromStatusMessage, kind: protoreflect.StringKind}
	}
	return nil
}

func (r recognizer) field(selection ast.SelectExpr) *direct {
	d := r.value(selection.Operand())
	if d == nil || selection.IsTestOnly() {
		return nil
	}
	var message protoreflect.MessageDescriptor
	switch parent := d.field(); {
	case parent != nil && !parent.IsMap():
		message = parent.Message()
	case parent == nil && d.source == fromRequest:
		message = r.method.Input()
	case parent == nil && d.source == fromResponse:
		message = r.method.Output()
	}
	if message == nil {
		return nil
	}
	field := message.Fields().ByName(protoreflect.Name(selection.FieldName()))
	if field == nil {
		return nil
	}
	if element := elementOf(field); convertedByCEL(element.Message()) || convertedByCEL(element.Enum()) {
		return nil
	}
	d.kind, d.path = field.Kind(), append(d.path, field)
	return d
}

func (r recognizer) comparison(call ast.CallExpr) *direct {
	d := &direct{source: fromEqual, kind: protoreflect.BoolKind}
	if call.FunctionName() == operators.NotEquals {
		d.source = fromNotEqual
	} else if call.FunctionName() != operators.Equals {
		return nil
	}
	for _, side := range call.Args() {
		kind, operand := r.checked.GetType(side.ID()).Kind(), r.value(side)
		if operand == nil || kind != types.StringKind && kind != types.IntKind {
			return nil
		}
		d.operands = append(d.operands, operand)
	}
	return d
}

// choice finds a choice among integer constants, as in "vars.plan == 'pro' ? 10 : 1".
func (r recognizer) choice(args []ast.Expr) *direct {
	d := &direct{source: fromChoice, kind: protoreflect.Int64Kind}
	for i, arg := range args {
		operand := r.value(arg)
		switch {
		case operand == nil, i == 0 && r.checked.GetType(arg.ID()).Kind() != types.BoolKind:
			return nil
		case i > 0 && operand.source != fromChoice && (operand.source != fromConstant || operand.kind != d.kind):
			return nil
		}
		d.operands = append(d.operands, operand)
	}
	return d
}

// convertedByCEL reports a well-known type. CEL turns most of those into values
// of its own: a StringValue into a string or null, a Struct into a map.
func convertedByCEL(descriptor protoreflect.Descriptor) bool {
	return descriptor != nil && descriptor.FullName().Parent() == "google.protobuf"
}

func elementOf(field protoreflect.FieldDescriptor) protoreflect.FieldDescriptor {
	if field.IsMap() {
		return field.MapValue()
	}
	return field
}
