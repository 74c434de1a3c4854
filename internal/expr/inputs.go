package expr

import (
	"errors"
	"slices"
	"strings"

	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"

	"github.com/protoguard/protoguard/internal/expr/syntax"
)

// Inputs says what some expressions read of a call.
type Inputs struct {
	Request, Response, ClientIP, User bool
	Vars                              []string
	// Headers are in lower case. It lacks those whose names are computed.
	Headers []string
}

// InputsOf returns what any of the expressions reads. It skips those that are nil.
func InputsOf(expressions ...*Expression) (all Inputs) {
	for _, e := range expressions {
		if e != nil {
			in := e.inputs
			all = Inputs{
				Request: all.Request || in.Request, Response: all.Response || in.Response,
				ClientIP: all.ClientIP || in.ClientIP, User: all.User || in.User,
				Vars: slices.Concat(all.Vars, in.Vars), Headers: slices.Concat(all.Headers, in.Headers),
			}
		}
	}
	return all
}

// noteInputs records what e reads, and which of its parts depend on vars and on nothing from the caller.
func (e *Expression) noteInputs(tree *ast.AST) {
	root := ast.NavigateAST(tree)
	for _, use := range ast.MatchDescendants(root, ast.KindMatcher(ast.IdentKind)) {
		if syntax.IsMacroVariable(use) {
			continue
		}
		name := ""
		if parent, ok := use.Parent(); ok {
			name = nameLookedUp(parent)
		}
		switch syntax.VariableName(use) {
		case "request":
			e.inputs.Request = true
		case "response":
			e.inputs.Response = true
		case "client_ip":
			e.inputs.ClientIP = true
		case "user":
			e.inputs.User = true
		case "vars":
			e.inputs.Vars = append(e.inputs.Vars, name)
		case "metadata":
			if name != "" {
				e.inputs.Headers = append(e.inputs.Headers, strings.ToLower(name))
			}
		}
	}
	if len(e.inputs.Vars) > 0 {
		e.partsFromVars = map[int64]bool{}
		e.valueFromVars = e.trace(root) == originVars
	}
}

// nameLookedUp returns the x of m.x, m["x"] or "x" in m, or else "".
func nameLookedUp(node ast.Expr) string {
	if _, name, ok := syntax.Lookup(node); ok {
		return name
	}
	if call := node.AsCall(); call.FunctionName() == operators.In {
		if key := call.Args()[0]; key.Kind() == ast.LiteralKind {
			name, _ := key.AsLiteral().Value().(string)
			return name
		}
	}
	return ""
}

// An origin is who supplies a value, and so who is at fault if it is malformed.
// A value made from several has the greatest of their origins.
type origin uint8

const (
	originRule origin = iota
	originVars
	originCaller
)

// trace returns the origin of a node's value, and notes those of the nodes below it.
func (e *Expression) trace(node ast.NavigableExpr) (from origin) {
	if node.Kind() == ast.IdentKind {
		switch name := syntax.VariableName(node); {
		case syntax.IsMacroVariable(node), name == "request", name == "metadata":
			from = originCaller
		case name == "vars":
			from = originVars
		}
	}
	isChoice := node.Kind() == ast.CallKind && node.AsCall().FunctionName() == operators.Conditional
	for i, child := range node.Children() {
		if supplied := e.trace(child); !isChoice || i > 0 { // a condition only picks the value
			from = max(from, supplied)
		}
	}
	e.partsFromVars[node.ID()] = from == originVars
	return from
}

// A partError is a failure that CEL has placed at one node of an expression.
type partError struct {
	error
	fromVars bool
}

// blame returns one of CEL's errors without the values that it quotes. It adds whether those came
// from vars, if that is known.
func (e *Expression) blame(err error) error {
	if at, ok := errors.AsType[*types.Err](err); ok {
		if fromVars, known := e.partsFromVars[at.NodeID()]; known {
			return &partError{withoutValues(err), fromVars}
		}
	}
	return withoutValues(err)
}
