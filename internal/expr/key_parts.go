package expr

import (
	"strings"

	"cel.dev/cel-go/common"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/parser"

	"github.com/protoguard/protoguard/internal/expr/syntax"
)

// A KeyPart is all that decides how one part of a key or a scope is made from a call.
type KeyPart struct {
	Expression string `json:"expression"`
	// Type is "string", "bytes", "number" or, for any other value, "". Account "42"
	// and account 42 are different keys.
	Type string `json:"type,omitempty"`
	// IPv6Prefix is zero unless the expression reads client_ip.
	IPv6Prefix int `json:"ipv6_prefix,omitempty"`
}

var partTypes = map[types.Kind]string{
	types.StringKind: "string", types.BytesKind: "bytes", types.IntKind: "number", types.UintKind: "number", types.DoubleKind: "number",
}

// Type returns what [KeyPart] says of the expression's type.
func (e *Expression) Type() string { return partTypes[e.shape.of.Kind()] }

// Parts describes each part.
func (k Key) Parts() (parts []KeyPart) {
	for _, e := range k {
		part := KeyPart{Expression: e.source.Text, Type: e.Type()}
		if e.inputs.ClientIP {
			part.IPv6Prefix = e.ipv6Bits
		}
		parts = append(parts, part)
	}
	return parts
}

// Equal reports whether the two differ at most in spelling: spaces, quotes, comments, needless
// parentheses, the case of a header's name, and vars.name for vars["name"].
func (p KeyPart) Equal(other KeyPart) bool {
	return p.Type == other.Type && p.IPv6Prefix == other.IPv6Prefix &&
		(p.Expression == other.Expression || respell(p.Expression) == respell(other.Expression))
}

// respell prints an expression as CEL does. That may change with CEL's version, so the
// result is only for comparing, never for storing. Macros stay as they were written.
func respell(text string) string {
	p, err := parser.NewParser()
	if err != nil {
		return text
	}
	tree, mistakes := p.Parse(common.NewTextSource(text))
	if len(mistakes.GetErrors()) > 0 {
		return text
	}
	build := ast.NewExprFactory()
	ast.PostOrderVisit(tree.Expr(), ast.NewExprVisitor(func(e ast.Expr) {
		variable, name, ok := syntax.Lookup(e)
		if variable == "metadata" {
			name = strings.ToLower(name)
		}
		if ok && (variable == "metadata" || variable == "vars") {
			e.SetKindCase(build.NewCall(e.ID(), operators.Index, build.NewIdent(0, variable), build.NewLiteral(0, types.String(name))))
		}
	}))
	printed, err := parser.Unparse(tree.Expr(), tree.SourceInfo())
	if err != nil {
		return text
	}
	return printed
}
