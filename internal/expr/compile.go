package expr

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/expr/budget"
	"github.com/protoguard/protoguard/internal/expr/syntax"
	"github.com/protoguard/protoguard/internal/ground/suggest"
)

// A Source is the text of an expression, and where it stands.
type Source struct {
	// Rule is the rule's name, and Field the option within it, such as "key[0]".
	Rule, Field string
	Text        string
}

// CheckSyntax returns what is wrong with an expression that belongs to no method.
func CheckSyntax(text string) (problems []string) {
	_, _, problems = parse(baseEnv, text)
	return problems
}

func parse(load func() (*cel.Env, error), text string) (_ *cel.Env, _ *cel.Ast, problems []string) {
	if strings.TrimSpace(text) == "" {
		return nil, nil, []string{"the expression is empty"}
	}
	env, err := load()
	if err != nil {
		return nil, nil, []string{fmt.Sprint("CEL cannot use the method's messages: ", err)}
	}
	tree, issues := env.Parse(text)
	if issues.Err() != nil {
		first := issues.Errors()[0] // the others mostly follow from it
		return nil, nil, []string{withCaret(text, first.Location, first.Message)}
	}
	return env, tree, nil
}

// Compile returns either an Expression or what is wrong with its text.
func (v *Env) Compile(source Source, as Role) (_ *Expression, problems []string) {
	env, checked, problems := v.check(source.Text, as)
	if len(problems) > 0 {
		return nil, problems
	}
	e, tree := v.newExpression(source, as), checked.NativeRep()
	e.noteInputs(tree)
	e.direct = recognizer{tree, v.method}.direct(tree.Expr())
	if e.shape = newShape(checked.OutputType(), e.direct, env.CELTypeProvider()); as.eachElement {
		e.shape = e.shape.element()
	}
	if e.direct != nil {
		return e, nil
	}
	var err error
	if e.program, err = budget.Program(env, checked); err != nil {
		return nil, []string{err.Error()}
	}
	return e, nil
}

// User returns the expression `user`, whether or not the server identifies users.
func (v *Env) User(rule, field string) *Expression {
	e := v.newExpression(Source{rule, field, "user"}, RecordKey)
	e.direct, e.shape = &direct{source: fromUser, kind: protoreflect.StringKind}, shape{of: types.StringType}
	return e
}

// WholeRequest returns the expression `request`. Unlike the compiled one, it takes the
// request as a message even if that is of a well-known type.
func (v *Env) WholeRequest(rule, field string) *Expression {
	e := v.newExpression(Source{rule, field, "request"}, RecordKey)
	e.direct, e.inputs.Request = &direct{source: fromRequest, kind: protoreflect.MessageKind}, true
	return e
}

func (v *Env) newExpression(source Source, as Role) *Expression {
	return &Expression{source: source, unknown: as.unknown, variables: variables{
		request: v.request, response: v.response, lastSent: IsStream(v.method), address: as.address, ipv6Bits: v.server.IPv6Prefix,
	}}
}

func (v *Env) check(text string, as Role) (_ *cel.Env, _ *cel.Ast, problems []string) {
	load := v.before
	if as.outcome {
		load = v.after
	}
	env, tree, problems := parse(load, text)
	if len(problems) > 0 {
		return nil, nil, problems
	}
	checked, issues := env.Check(tree)
	if issues.Err() != nil {
		for _, issue := range issues.Errors() {
			problems = append(problems, withCaret(text, issue.Location, explain(env, text, issue.Message, as)))
		}
		return nil, nil, problems
	}
	switch problems, result := v.server.checkVariables(text, checked.NativeRep()), checked.OutputType(); {
	case len(problems) > 0:
		return nil, nil, problems
	case as.kinds != nil && !slices.Contains(as.kinds, result.Kind()):
		return nil, nil, []string{fmt.Sprintf("%q must give %s, but gives %s", text, as.want, cel.FormatCELType(result))}
	case result.Kind() == types.TypeKind:
		return nil, nil, []string{fmt.Sprintf("%q is a type, not a value", text)}
	}
	return env, checked, nil
}

// checkVariables checks that the server provides what an expression reads.
func (s *Server) checkVariables(text string, tree *ast.AST) (problems []string) {
	for _, use := range ast.MatchDescendants(ast.NavigateAST(tree), ast.KindMatcher(ast.IdentKind)) {
		if syntax.IsMacroVariable(use) {
			continue
		}
		if problem := s.checkVariable(use); problem != "" {
			problems = append(problems, withCaret(text, tree.SourceInfo().GetStartLocation(use.ID()), problem))
		}
	}
	return problems
}

func (s *Server) checkVariable(use ast.NavigableExpr) (problem string) {
	switch name := syntax.VariableName(use); {
	case name == "client_ip" && s.ProxiesUnknown && !s.Offline:
		return "behind a proxy that is not named, all callers have the same client_ip: " +
			"add interceptor.WithTrustedProxies with your proxies' networks, or with none if callers connect directly"
	case name == "user" && !s.HasUser && !s.Offline:
		return "the server does not identify users: add interceptor.WithUser"
	case name == "metadata":
		return checkHeader(use)
	case name == "vars":
		return s.checkVar(use)
	}
	return ""
}

var headerName = regexp.MustCompile(`^:?[0-9A-Za-z_.-]+$`)

func checkHeader(use ast.NavigableExpr) (problem string) {
	const usage = `headers are read one at a time: write metadata["name"], or "name" in metadata`
	parent, ok := use.Parent()
	if !ok {
		return usage
	}
	if _, name, ok := syntax.Lookup(parent); ok {
		if !headerName.MatchString(name) {
			return fmt.Sprintf("no gRPC header can be named %q", name)
		}
		return ""
	}
	call := parent.AsCall()
	if call.FunctionName() == operators.Index && call.Args()[0].ID() == use.ID() ||
		call.FunctionName() == operators.In && call.Args()[1].ID() == use.ID() {
		return ""
	}
	return usage
}

func (s *Server) checkVar(use ast.NavigableExpr) (problem string) {
	if parent, ok := use.Parent(); ok {
		if _, name, ok := syntax.Lookup(parent); ok {
			if s.Offline || slices.Contains(s.Vars, name) {
				return ""
			}
			return fmt.Sprintf("no var %q is registered with interceptor.WithVar%s", name, suggest.Closest(name, s.Vars))
		}
	}
	return `vars are read by a fixed name: write vars.name or vars["name"]`
}
