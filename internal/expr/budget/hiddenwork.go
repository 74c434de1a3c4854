package budget

import (
	"slices"

	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/pb"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
	"cel.dev/cel-go/interpreter"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/expr/syntax"
)

// Some work is not a function call, and CEL counts it as one step whatever its size: hashing a
// map's key, copying a value into a message, and copying a Struct or an Any each time that it is
// read. Inside a macro such work is quadratic. So exposeHiddenWork wraps those values in the
// functions below, which pay for it. No expression can spell their names.
const (
	hashedKey   = "@hashed_key"
	copied      = "@copied"
	copiedField = "@copied_field"
	readOnce    = "@read_once"
)

func exposeHiddenWork(checked *ast.AST) {
	wrappers := map[int64][]string{}
	for _, e := range ast.MatchDescendants(ast.NavigateAST(checked), ast.AllMatcher()) {
		parent, ok := e.Parent()
		if !ok {
			continue
		}
		if e.Kind() == ast.LiteralKind {
			// CEL charges nothing for a turn of filter(v, false).
			if parent.AsCall().FunctionName() == operators.Conditional && e.Type().Kind() == types.BoolKind && isInLoop(e) {
				wrappers[e.ID()] = []string{copied}
			}
			continue
		}
		var names []string
		if isInLoop(e) {
			switch {
			case isFieldOfCall(e) && holdsDynamicValues(e.Type()):
				names = append(names, readOnce)
			case isCopiedOnRead(e):
				names = append(names, copiedField)
			}
			if isKey(e, parent) {
				names = append(names, hashedKey)
			}
		}
		if parent.Kind() == ast.StructKind {
			names = append(names, copied)
		}
		wrappers[e.ID()] = names
	}
	factory, id := ast.NewExprFactory(), ast.MaxID(checked)
	ast.PostOrderVisit(checked.Expr(), ast.NewExprVisitor(func(e ast.Expr) {
		for _, name := range wrappers[e.ID()] {
			id++
			inner := factory.NewUnspecifiedExpr(id)
			inner.SetKindCase(e)
			checked.SetType(id, checked.GetType(e.ID()))
			if reference := checked.ReferenceMap()[e.ID()]; reference != nil {
				checked.SetReference(id, reference)
			}
			checked.SetReference(e.ID(), ast.NewFunctionReference(name))
			e.SetKindCase(factory.NewCall(e.ID(), name, inner))
		}
	}))
}

func isInLoop(e ast.NavigableExpr) bool {
	parent, ok := e.Parent()
	if !ok {
		return false
	}
	return parent.Kind() == ast.ComprehensionKind && parent.AsComprehension().LoopStep().ID() == e.ID() || isInLoop(parent)
}

func isSelection(e ast.Expr) bool { return e.Kind() == ast.SelectKind && !e.AsSelect().IsTestOnly() }

// isFieldOfCall reports a path into the request or the response, which has one
// value throughout a loop.
func isFieldOfCall(e ast.NavigableExpr) bool {
	if !isSelection(e) {
		return false
	}
	operand := e.Children()[0]
	if operand.Kind() != ast.IdentKind {
		return isFieldOfCall(operand)
	}
	name := syntax.VariableName(operand)
	return (name == "request" || name == "response") && !syntax.IsMacroVariable(operand)
}

// holdsDynamicValues reports CEL's types for Any, Struct, Value and ListValue,
// and lists and maps of those.
func holdsDynamicValues(t *types.Type) bool {
	return t.Kind() == types.AnyKind || t.Kind() == types.DynKind || slices.ContainsFunc(t.Parameters(), holdsDynamicValues)
}

func isCopiedOnRead(e ast.NavigableExpr) bool {
	if isSelection(e) && e.Children()[0].Type().Kind() == types.StructKind {
		return holdsDynamicValues(e.Type())
	}
	isRead := isSelection(e) || e.Kind() == ast.IdentKind || e.AsCall().FunctionName() == operators.Index
	return isRead && e.Type().Kind() == types.AnyKind
}

func isKey(e, parent ast.NavigableExpr) bool {
	if e.Type().Kind() != types.StringKind && !holdsDynamicValues(e.Type()) {
		return false
	}
	switch call := parent.AsCall(); call.FunctionName() {
	case operators.Index:
		return call.Args()[1].ID() == e.ID()
	case operators.In: // CEL makes a set of a constant list
		return call.Args()[0].ID() == e.ID() && call.Args()[1].Kind() == ast.ListKind
	}
	return slices.ContainsFunc(parent.AsMap().Entries(), func(entry ast.EntryExpr) bool { return entry.AsMapEntry().Key().ID() == e.ID() })
}

func runHashedKey(ev *Evaluation, args []ref.Val) ref.Val {
	ev.budget.spend(byteLength(args[0]), priceHashByte)
	return args[0]
}

// runCopied pays by hashing the value, which reads all of it as a copy does.
func runCopied(ev *Evaluation, args []ref.Val) ref.Val {
	h := hasher{budget: &ev.budget, bytePrice: priceScanByte}
	h.value(args[0])
	return args[0]
}

func runCopiedField(ev *Evaluation, args []ref.Val) ref.Val {
	switch args[0].Value().(type) {
	case protoreflect.List, *pb.Map: // they have the types of a ListValue and a Struct, but are read in place
		return args[0]
	}
	return runCopied(ev, args)
}

// cachedField is a call of readOnce.
type cachedField struct {
	id    int64
	field interpreter.InterpretableV2
}

func (c *cachedField) ID() int64 { return c.id }

func (c *cachedField) Eval(vars interpreter.Activation) ref.Val {
	return interpreter.EvalActivation(vars, c.Exec)
}

func (c *cachedField) Exec(frame *interpreter.ExecutionFrame) ref.Val {
	ev := evaluationOf(frame)
	if v := ev.fields[c.id]; v != nil {
		return v
	}
	v := c.field.Exec(frame)
	if list, ok := v.(traits.Lister); ok {
		v = newList(elements(list))
	}
	if ev.fields == nil {
		ev.fields = map[int64]ref.Val{}
	}
	ev.fields[c.id] = v
	return v
}
