package policy

import (
	"fmt"

	"github.com/protoguard/protoguard/internal/expr"
)

// expression returns nil after a mistake. It also does for a rule that applies to no
// method, where only the syntax can be checked.
func (c *ruleCompiler) expression(field, text string, as expr.Role) (e *expr.Expression) {
	var problems []string
	if c.env == nil {
		problems = expr.CheckSyntax(text)
	} else {
		e, problems = c.env.Compile(expr.Source{Rule: c.name, Field: field, Text: text}, as)
	}
	for _, problem := range problems {
		c.mistake(field, "%s", problem)
	}
	c.noteInputs(e)
	return e
}

func (c *ruleCompiler) noteInputs(e *expr.Expression) {
	in := expr.InputsOf(e)
	c.reads = c.reads.and(Reads{Request: in.Request, Vars: len(in.Vars) > 0, Response: in.Response})
	c.vars = append(c.vars, in.Vars...)
	if option, ok := c.option.(interface{ GetShadow() bool }); !ok || !option.GetShadow() {
		c.headers = append(c.headers, in.Headers...)
	}
}

// optional compiles an expression that may be left out.
func (c *ruleCompiler) optional(field, text string, as expr.Role) *expr.Expression {
	if text == "" {
		return nil
	}
	return c.expression(field, text, as)
}

func (c *ruleCompiler) key(field string, parts []string, as expr.Role) expr.Key {
	k := make(expr.Key, len(parts))
	for i, text := range parts {
		k[i] = c.expression(fmt.Sprintf("%s[%d]", field, i), text, as)
	}
	return k
}

// units compiles a cost or a count.
func (c *ruleCompiler) units(field, text string, as expr.Role) *expr.Expression {
	e := c.optional(field, text, as)
	if e != nil && e.IsConstant() {
		if n, err := e.Units(nil); err != nil || n > expr.MaxUnits {
			c.mistake(field, "must be between 0 and 10^15")
		}
	}
	return e
}

// isZero reports whether a cost is the constant 0.
func isZero(cost *expr.Expression) bool {
	if cost == nil || !cost.IsConstant() {
		return false
	}
	n, err := cost.Units(nil)
	return n == 0 && err == nil
}
