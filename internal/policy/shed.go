package policy

import (
	"math"
	"strconv"
	"time"

	"github.com/protoguard/protoguard/internal/expr"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

const defaultShedWait = time.Second

// Shed is a compiled protoguard.v1.Shed, with its defaults filled in. Its Store is always "".
type Shed struct {
	Rule
	// Priority is the expression's text, or "".
	Priority string
	// Min is at least 1. Max is zero if there is none.
	Min, Max int
	// Wait is zero only for "0s": do not wait.
	Wait   time.Duration
	Shadow bool

	priority *expr.Expression
}

// Place returns what decides the call's place in the queue.
func (s *Shed) Place(call expr.Call) (priority int64, key string, err error) {
	if s.priority != nil {
		priority, err = s.priority.Int(call)
	}
	if err == nil && len(s.key) > 0 {
		key, err = s.key.Build(call)
	}
	return priority, key, err
}

func (c *ruleCompiler) shed(option *protoguardv1.Shed) *Shed {
	bound := func(field string, n uint32) int {
		if n > math.MaxInt32 {
			c.mistake(field, "must be at most %d", math.MaxInt32)
			return 0
		}
		return int(n)
	}
	s := &Shed{
		Priority: option.GetPriority(),
		priority: c.optional("priority", option.GetPriority(), expr.Units),
		Min:      max(bound("min", option.GetMin()), 1),
		Max:      bound("max", option.GetMax()),
		Wait:     c.duration("wait", option.GetWait(), defaultShedWait, 0, maxWait),
		Shadow:   option.GetShadow(),
	}
	if s.Max > 0 && s.Min > s.Max {
		c.mistake("min", "is %d, which is above max (%d)", s.Min, s.Max)
	}
	s.Rule = c.rule(c.key("key", option.GetKey(), expr.StateKey), "shed", nil)
	c.checkSameShed(s)
	return s
}

func (c *ruleCompiler) checkSameShed(s *Shed) {
	if c.failed || c.env == nil {
		return
	}
	first, ok := c.sheds[s.Name]
	if !ok {
		c.sheds[s.Name] = firstUse[*Shed]{s, string(c.method.FullName())}
		return
	}
	describeMax := func(s *Shed) string {
		if s.Max == 0 {
			return "unset"
		}
		return strconv.Itoa(s.Max)
	}
	c.agree("min", strconv.Itoa(s.Min), strconv.Itoa(first.rule.Min), first.method)
	c.agree("max", describeMax(s), describeMax(first.rule), first.method)
	c.agree("shadow", strconv.FormatBool(s.Shadow), strconv.FormatBool(first.rule.Shadow), first.method)
	c.agreeOnKeyTypes(s.key, first.rule.key, first.method)
}
