package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/ground/suggest"
	"github.com/protoguard/protoguard/internal/policy/policyfile"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
	"github.com/protoguard/protoguard/rules"
)

// entry is what a declaration in a policy file has in place of an owner.
type entry struct {
	*policyfile.Entry
	file *rules.PolicyFile
	// rank orders the entries from the farthest to the nearest: by file, and then by the length of
	// the selector.
	rank rank
	// matched says that the selector fits some method. open says that neither the .proto file nor an
	// earlier policy file has disabled all of those methods. applied says that the entry has taken
	// effect on one.
	matched, open, applied bool
	// inherited holds the names of the rules that reach it, on any method.
	inherited map[string]bool
}

// rank is zero for the levels in .proto files.
type rank struct{ file, specificity int }

func (r rank) compare(other rank) int {
	return cmp.Or(cmp.Compare(r.file, other.file), cmp.Compare(r.specificity, other.specificity))
}

// level is the level in a .proto file that the entry acts as.
func (e *entry) level() Level {
	if strings.HasSuffix(e.Selector, "*") {
		return LevelService
	}
	return LevelMethod
}

// policyFiles is the compiler's state for the entries of all files.
type policyFiles struct {
	entries []*declaration
	// bySelector has a map for each file.
	bySelector []map[string]*declaration
	// incomplete says that rules may be missing, so disable_rules cannot be judged.
	incomplete bool
}

func (c *compiler) readPolicyFile(file *rules.PolicyFile) {
	entries, problems := policyfile.Parse(file.Content)
	if len(entries) == 0 && len(problems) == 0 { // as a failed template, mount or download leaves it
		problems = []policyfile.Problem{{Text: `the file has no entries, so it would enforce nothing: ` +
			`restore its rules, or write entry { selector: "*" } if it is meant to have none`}}
	}
	for _, p := range problems {
		c.incomplete = true
		c.mistakes = append(c.mistakes, rules.Mistake{File: file.Name, Line: p.Line, Column: p.Column, Problem: p.Text + suggest.Choice(p.Typed, p.Choices)})
	}
	bySelector := map[string]*declaration{}
	for _, e := range entries {
		d := &declaration{entry: &entry{Entry: e, file: file, inherited: map[string]bool{}}, policy: cmp.Or(e.Policy, &protoguardv1.Policy{})}
		d.entry.rank = rank{file: len(c.bySelector) + 1, specificity: len(strings.TrimSuffix(e.Selector, "*"))}
		d.listRules()
		c.entries = append(c.entries, d)
		if first := bySelector[e.Selector]; first == nil {
			bySelector[e.Selector] = d
		} else if e.Selector != "" {
			at, _ := first.entry.Find("selector")
			c.mistakes = append(c.mistakes, d.selectorMistake("%.200q is also on line %d: join the two entries", e.Selector, at.Line))
			d.entry.matched, c.incomplete = true, true // or it would be reported again
		}
	}
	c.bySelector = append(c.bySelector, bySelector)
}

// entriesOf returns the entries that match a method, the farthest first.
func (c *compiler) entriesOf(method protoreflect.MethodDescriptor) (entries []*declaration) {
	for _, bySelector := range c.bySelector {
		for _, selector := range policyfile.Selectors(method.FullName()) {
			if d := bySelector[selector]; d != nil {
				d.entry.matched, entries = true, append(entries, d)
			}
		}
	}
	return entries
}

// inheritEntries applies a method's entries, and returns false if one disables it.
func (c *compiler) inheritEntries(inherited inheritance, entries []*declaration) (_ inheritance, enabled bool) {
	off := slices.IndexFunc(entries, func(d *declaration) bool { return d.policy.GetDisabled() })
	for _, d := range entries {
		// Within one file, disabled is meant to switch the other entries off. But rules in a later
		// file that a disabled entry hides are a mistake.
		d.entry.open = d.entry.open || off < 0 || d.entry.rank.file <= entries[off].entry.rank.file
	}
	for _, d := range entries {
		if d.policy.GetDisabled() {
			for _, rule := range inherited.rules {
				rule.displaced = true
			}
			return inheritance{}, false
		}
		inherited.rank = d.entry.rank
		if d.entry.level() == LevelService {
			for _, base := range c.bases(d) {
				inherited = c.inherit(inherited, base, LevelBase)
			}
		}
		if d.entry.applied = true; len(d.policy.GetDisableRules()) > 0 {
			for _, rule := range inherited.rules {
				d.entry.inherited[rule.name] = true
			}
		}
		inherited = c.inherit(inherited, d, d.entry.level())
	}
	return inherited, true
}

// checkEntries checks what shows only once every method has been seen.
func (c *compiler) checkEntries() {
	selectors := &selectorIndex{services: c.services}
	for _, d := range c.entries {
		switch e := d.entry; {
		case !e.matched && (e.Selector != "" || !e.Damaged):
			problem, certain := selectors.whyUnmatched(e.Selector)
			if m := d.selectorMistake("%s", problem); certain || !e.tolerates(e.Selector, m) {
				c.mistakes = append(c.mistakes, m)
			}
		case e.matched && !e.open && len(d.rules) > 0 && !d.policy.GetDisabled() && !c.incomplete:
			m := d.selectorMistake("the rules apply to nothing: every method that %q matches is disabled in its .proto file or an earlier policy file", e.Selector)
			if !e.tolerates(e.Selector, m) {
				c.mistakes = append(c.mistakes, m)
			}
		case e.applied && !c.incomplete:
			c.checkDisableRules(d)
		}
		if d.entry.applied || !d.entry.matched && !d.policy.GetDisabled() {
			c.checkPolicy(d, d.entry.level())
			c.checkUnused(d)
		}
	}
}

// checkDisableRules requires each rule on only one of the entry's methods, since they may inherit
// different rules.
func (c *compiler) checkDisableRules(d *declaration) {
	for i, name := range d.policy.GetDisableRules() {
		if !d.entry.inherited[name] {
			field := fmt.Sprintf("disable_rules[%d]", i)
			m := rules.Mistake{Field: field, Problem: noInheritedRule(name, slices.Collect(maps.Keys(d.entry.inherited)))}
			if !d.entry.tolerates(d.entry.Selector, d.locate(field, m)) {
				c.report(d, field, m)
			}
		}
	}
}

func (e *entry) tolerates(selector string, m rules.Mistake) bool {
	return e != nil && e.file.Tolerate != nil && policyfile.ValidSelector(selector) && e.file.Tolerate(selector, m)
}

func (d *declaration) selectorMistake(format string, args ...any) rules.Mistake {
	at, _ := d.entry.Find("selector")
	return rules.Mistake{File: d.entry.file.Name, Line: at.Line, Column: at.Column, Field: "selector", Problem: fmt.Sprintf(format, args...)}
}
