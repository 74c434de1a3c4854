package policy

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"

	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

// role is what an expression is for.
type role struct {
	// want names the kinds of value that it may give. None means any.
	want  string
	kinds []types.Kind
	// outcome lets it read response and status.
	outcome bool
	// byPrefix makes an IPv6 client_ip stand for its network.
	byPrefix bool
}

var (
	asKey            = role{byPrefix: true}
	asList           = role{want: "a list", kinds: []types.Kind{types.ListKind, types.DynKind}, byPrefix: true}
	asCondition      = role{want: "a bool", kinds: []types.Kind{types.BoolKind, types.DynKind}}
	asUnits          = role{want: "an integer", kinds: []types.Kind{types.IntKind, types.UintKind, types.DynKind}}
	asTime           = role{want: "a timestamp or a string in RFC 3339", kinds: []types.Kind{types.TimestampKind, types.StringKind, types.DynKind}}
	asAllowlistValue = role{want: "a string, bytes, a number, an enum or a bool", kinds: []types.Kind{
		types.StringKind, types.BytesKind, types.IntKind, types.UintKind, types.DoubleKind, types.BoolKind,
	}}
)

func (r role) afterHandler() role {
	r.outcome = true
	return r
}

// optional compiles an expression that may be left out.
func (c *ruleCompiler) optional(field, text string, as role) *expression {
	if text == "" {
		return nil
	}
	return c.expression(field, text, as)
}

func (c *ruleCompiler) key(field string, parts []string) key {
	k := make(key, len(parts))
	for i, text := range parts {
		k[i] = c.expression(fmt.Sprintf("%s[%d]", field, i), text, asKey)
	}
	return k
}

// units compiles a cost or a count.
func (c *ruleCompiler) units(field, text string, as role) *expression {
	e := c.optional(field, text, as)
	if e != nil && e.direct != nil && e.direct.source == fromConstant {
		if n := asInteger(e.direct.kind, e.direct.constant); n < 0 || n > maxUnits {
			c.mistake(field, "must be between 0 and 10^15")
		}
	}
	return e
}

// expression returns nil after a mistake, and where there is no method to check
// more than the syntax against.
func (c *ruleCompiler) expression(field, text string, as role) *expression {
	if strings.TrimSpace(text) == "" {
		c.mistake(field, "the expression is empty")
		return nil
	}
	env, checked := c.check(field, text, as)
	if checked == nil {
		return nil
	}
	tree := checked.NativeRep()
	e := c.newExpression(field, text)
	if as.byPrefix {
		e.ipv6Bits = c.config.IPv6Prefix
	}
	if !c.checkVariables(e, checked) {
		return nil
	}
	e.noteInputs(tree)
	e.lastSent = isStream(c.env.method)
	result := checked.OutputType()
	if as.kinds != nil && !slices.Contains(as.kinds, result.Kind()) {
		c.mistake(field, "%q must give %s, but gives %s", text, as.want, cel.FormatCELType(result))
		return nil
	}
	if result.Kind() == types.TypeKind {
		c.mistake(field, "%q is a type, not a value", text)
		return nil
	}
	e.direct = recognizer{tree, c.env.method}.direct(tree.Expr())
	e.shape = newShape(result, e.direct, env.CELTypeProvider())
	if e.direct != nil {
		return e
	}
	exposeHiddenWork(tree)
	orderMaps(tree)
	var err error
	if e.program, err = env.Program(checked, cel.CostLimit(maxCost), cel.CustomDecoratorV2(meterCalls), cel.EvalOptions(cel.OptOptimize)); err != nil {
		c.mistake(field, "%v", err)
		return nil
	}
	return e
}

func (c *ruleCompiler) newExpression(field, text string) *expression {
	return &expression{source: text, rule: c.name, field: field, request: c.env.request, response: c.env.response}
}

func (c *ruleCompiler) check(field, text string, as role) (*cel.Env, *cel.Ast) {
	load := baseEnv
	if c.env != nil && as.outcome {
		load = c.env.after
	} else if c.env != nil {
		load = c.env.before
	}
	env, err := load()
	if err != nil {
		c.mistake(field, "CEL cannot use the method's messages: %v", err)
		return nil, nil
	}
	tree, issues := env.Parse(text)
	if issues.Err() != nil {
		// Syntax errors after the first mostly follow from it.
		first := issues.Errors()[0]
		c.mistake(field, "%s", withCaret(text, first.Location, first.Message))
		return nil, nil
	}
	if c.env == nil {
		return nil, nil
	}
	checked, issues := env.Check(tree)
	if issues.Err() != nil {
		for _, issue := range issues.Errors() {
			c.mistake(field, "%s", withCaret(text, issue.Location, explain(env, text, issue.Message, as)))
		}
		return nil, nil
	}
	return env, checked
}

// checkVariables notes what e reads, and checks that the server provides it.
func (c *ruleCompiler) checkVariables(e *expression, checked *cel.Ast) bool {
	tree, ok := checked.NativeRep(), true
	for _, use := range ast.MatchDescendants(ast.NavigateAST(tree), ast.KindMatcher(ast.IdentKind)) {
		if isMacroVariable(use) {
			continue
		}
		problem := ""
		switch variableName(use) {
		case "request":
			c.reads.Request = true
		case "response":
			c.reads.Response = true
		case "client_ip":
			e.readsClientIP = true
			if c.config.ProxiesUnknown && !c.config.Offline {
				problem = "behind a proxy that is not named, all callers have the same client_ip: " +
					"add interceptor.WithTrustedProxies with your proxies' networks, or with none if callers connect directly"
			}
		case "user":
			if !c.config.HasUser && !c.config.Offline {
				problem = "the server does not identify users: add interceptor.WithUser"
			}
		case "metadata":
			problem = c.checkHeader(use)
		case "vars":
			c.reads.Vars = true
			problem = c.checkVar(use)
		}
		if problem != "" {
			c.mistake(e.field, "%s", withCaret(e.source, tree.SourceInfo().GetStartLocation(use.ID()), problem))
			ok = false
		}
	}
	return ok
}

// isMacroVariable tells the user in `request.users.all(user, user != "")` from ours.
func isMacroVariable(use ast.NavigableExpr) bool {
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

var headerName = regexp.MustCompile(`^:?[0-9A-Za-z_.-]+$`)

func (c *ruleCompiler) checkHeader(use ast.NavigableExpr) (problem string) {
	const usage = `headers are read one at a time: write metadata["name"], or "name" in metadata`
	parent, ok := use.Parent()
	if !ok {
		return usage
	}
	if _, name, ok := lookup(parent); ok {
		if !headerName.MatchString(name) {
			return fmt.Sprintf("no gRPC header can be named %q", name)
		}
		if limit, _ := c.option.(*protoguardv1.RateLimit); !limit.GetShadow() {
			c.env.headers = append(c.env.headers, strings.ToLower(name))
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

func (c *ruleCompiler) checkVar(use ast.NavigableExpr) (problem string) {
	if parent, ok := use.Parent(); ok {
		if _, name, ok := lookup(parent); ok {
			if c.config.Offline || slices.Contains(c.config.Vars, name) {
				return ""
			}
			return fmt.Sprintf("no var %q is registered with interceptor.WithVar%s", name, suggest(name, c.config.Vars))
		}
	}
	return `vars are read by a fixed name: write vars.name or vars["name"]`
}
