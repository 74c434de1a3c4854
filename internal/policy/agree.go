package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/ground/duration"
)

// firstUse is the rule that later ones of its name must agree with.
type firstUse[R interface{ *RateLimit | *Lock | *Shed }] struct {
	rule   R
	method string
}

// agree reports a difference from the rule of the same name on another method.
func (c *ruleCompiler) agree(field, here, there, method string) {
	if here != there {
		c.mistake(field, "is %s here but %s on %s, which shares this rule's state", here, there, method)
	}
}

func (c *ruleCompiler) checkSameCounters(r *RateLimit) {
	if !r.Shared || c.failed || c.env == nil {
		return
	}
	first, ok := c.shared[r.Name]
	if !ok {
		c.shared[r.Name] = firstUse[*RateLimit]{r, string(c.method.FullName())}
		return
	}
	c.agree("limit", describeLimits(r), describeLimits(first.rule), first.method)
	c.agree("algorithm", r.Algorithm.String(), first.rule.Algorithm.String(), first.method)
	c.agree("store", describeStore(r.Store), describeStore(first.rule.Store), first.method)
	c.agreeOnKeyTypes(r.key, first.rule.key, first.method)
	// A threshold could be crossed on a method that does not announce it.
	c.agree("limit", fmt.Sprint("notify_at ", r.NotifyAt), fmt.Sprint("notify_at ", first.rule.NotifyAt), first.method)
	// A dry run would use up the other's counters.
	c.agree("shadow", strconv.FormatBool(r.Shadow), strconv.FormatBool(first.rule.Shadow), first.method)
	// Units that lie unused for one method could begin a ban or a queue on another.
	c.agree("prefetch", strconv.FormatInt(r.Prefetch, 10), strconv.FormatInt(first.rule.Prefetch, 10), first.method)
	// A key's count would leave out some of its calls.
	c.agree("track_top", strconv.FormatBool(r.TrackTop), strconv.FormatBool(first.rule.TrackTop), first.method)
}

func (c *ruleCompiler) checkSameLock(l *Lock) {
	if c.failed || c.env == nil {
		return
	}
	first, ok := c.locks[l.Name]
	if !ok {
		c.locks[l.Name] = firstUse[*Lock]{l, string(c.method.FullName())}
		return
	}
	field := "permits"
	if l.PermitsFrom != "" {
		field = "permits_from"
	}
	c.agree(field, describeCount(int64(l.Permits), l.PermitsFrom), describeCount(int64(first.rule.Permits), first.rule.PermitsFrom), first.method)
	c.agree("store", describeStore(l.Store), describeStore(first.rule.Store), first.method)
	c.agreeOnKeyTypes(l.key, first.rule.key, first.method)
}

// agreeOnKeyTypes reports a part of another type, since account "42" and account 42 are different keys.
func (c *ruleCompiler) agreeOnKeyTypes(key, other expr.Key, method string) {
	if len(key) != len(other) {
		return
	}
	for i, e := range key {
		if here, there := typeNames[e.Type()], typeNames[other[i].Type()]; here != "" && there != "" {
			c.agree(e.Source().Field, here, there, method)
		}
	}
}

func describeLimits(r *RateLimit) string {
	var texts []string
	byPeriod := func(a, b *Limit) int { return cmp.Or(cmp.Compare(a.Period, b.Period), cmp.Compare(a.Per, b.Per)) }
	for _, l := range slices.SortedFunc(slices.Values(r.Limits), byPeriod) {
		text := describeCount(l.Count, l.CountFrom) + " per " + duration.FormatPeriod(l.Per, l.Period)
		if l.Location != nil {
			text += " in " + l.Location.String()
		} else if l.ResetsAt != "" {
			text += " until " + describeExpression(l.ResetsAt)
		}
		if l.StartsAt != "" {
			text += " from " + describeExpression(l.StartsAt)
		}
		if l.OverageFrom != "" {
			text += " with overage " + describeExpression(l.OverageFrom)
		}
		if l.Burst != 0 && l.Burst != l.Count {
			text += fmt.Sprintf(" with burst %d", l.Burst)
		}
		texts = append(texts, text)
	}
	return strings.Join(texts, " and ")
}

func describeCount(count int64, from string) string {
	if from != "" {
		return describeExpression(from)
	}
	return strconv.FormatInt(count, 10)
}

func describeExpression(text string) string {
	return "(" + strings.Join(strings.Fields(text), " ") + ")"
}

func describeStore(name string) string {
	if name == "" {
		return "the default store"
	}
	return strconv.Quote(name)
}

var typeNames = map[string]string{"string": "a string", "bytes": "bytes", "number": "a number"}
