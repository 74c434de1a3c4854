// Package syntax answers questions about the variables in a CEL expression's tree.
package syntax

import (
	"strings"

	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"
)

// VariableName drops the dot with which CEL marks a name as global.
func VariableName(e ast.Expr) string { return strings.TrimPrefix(e.AsIdent(), ".") }

// Lookup takes apart `variable.name` and `variable["name"]`.
func Lookup(e ast.Expr) (variable, name string, ok bool) {
	if e.Kind() == ast.SelectKind && !e.AsSelect().IsTestOnly() {
		return VariableName(e.AsSelect().Operand()), e.AsSelect().FieldName(), true
	}
	if e.Kind() != ast.CallKind || e.AsCall().FunctionName() != operators.Index {
		return "", "", false
	}
	args := e.AsCall().Args()
	text, ok := args[1].AsLiteral().(types.String)
	return VariableName(args[0]), string(text), ok
}

// IsMacroVariable reports whether a macro has declared the name, as `request.users.all(user, user != "")`
// declares user. It then hides the variable of that name.
func IsMacroVariable(use ast.NavigableExpr) bool {
	for child := use; ; {
		parent, ok := child.Parent()
		if !ok {
			return false
		}
		if parent.Kind() == ast.ComprehensionKind {
			if loop := parent.AsComprehension(); loop.IterVar() == use.AsIdent() && loop.IterRange().ID() != child.ID() {
				return true
			}
		}
		child = parent
	}
}
