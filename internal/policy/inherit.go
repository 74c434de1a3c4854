package policy

import (
	"fmt"
	"slices"
	"strings"

	"github.com/protoguard/protoguard/internal/ground/suggest"
	"github.com/protoguard/protoguard/rules"
)

// inheritance is what the levels down to some point add up to.
type inheritance struct {
	rules []inheritedRule
	// The nearest declarations that set each default.
	store, onReject *declaration
	// rank is that of the nearest level.
	rank rank
}

type inheritedRule struct {
	*declaredRule
	level Level
	rank  rank
}

// inherit applies d, at the next level, to a copy of outer.
func (c *compiler) inherit(outer inheritance, d *declaration, level Level) inheritance {
	c.checkPolicy(d, level)
	var names []string
	for _, rule := range outer.rules {
		names = append(names, rule.name)
	}
	dropped := slices.Clone(d.policy.GetDisableRules())
	for i, name := range dropped {
		// A base service may disable a rule of its own file, which the services that extend it never
		// had. An entry is checked later, once all its methods are known.
		if level != LevelBase && d.entry == nil && !slices.Contains(names, name) {
			c.policyMistake(d, fmt.Sprintf("disable_rules[%d]", i), "%s", noInheritedRule(name, names))
		}
	}
	for _, rule := range d.rules {
		dropped = append(dropped, rule.name)
	}
	inner := outer
	inner.rules = slices.DeleteFunc(slices.Clone(outer.rules), func(rule inheritedRule) bool {
		drop := slices.Contains(dropped, rule.name)
		rule.displaced = rule.displaced || drop && d.entry != nil
		return drop
	})
	for _, rule := range d.rules {
		inner.rules = append(inner.rules, inheritedRule{rule, level, outer.rank})
	}
	if d.policy.GetStore() != "" {
		inner.store = d
	}
	if d.policy.GetOnReject() != "" {
		inner.onReject = d
	}
	return inner
}

func noInheritedRule(name string, inherited []string) string {
	return fmt.Sprintf("no inherited rule is named %q%s", name, suggest.Closest(name, inherited))
}

// bases returns the services that a service or an entry extends, the farthest first.
func (c *compiler) bases(service *declaration) []*declaration {
	var bases []*declaration
	chain := []string{service.name()}
	for d := service; d.policy.GetExtends() != ""; {
		name := strings.TrimPrefix(strings.TrimSpace(d.policy.GetExtends()), ".")
		base := c.services[name]
		if base == nil {
			c.missingBase(d, name)
			break
		}
		if slices.Contains(chain, name) {
			c.policyMistake(service, "extends", "services extend each other in a cycle: %s -> %s", strings.Join(chain, " -> "), name)
			break
		}
		d = c.declaration(base)
		bases, chain = append(bases, d), append(chain, name)
	}
	slices.Reverse(bases)
	return bases
}

func (c *compiler) missingBase(d *declaration, name string) {
	if d.baseMissing {
		return
	}
	d.baseMissing = true
	hint := suggest.Closest(name, c.serviceNames)
	if d.entry != nil {
		c.incomplete = true
	} else if full := string(d.owner.ParentFile().Package()) + "." + name; c.services[full] != nil {
		hint = suggest.DidYouMean(full)
	}
	m := rules.Mistake{Field: "extends", Problem: fmt.Sprintf("there is no service %q: give its full name, and import its file%s", name, hint)}
	if !d.entry.tolerates(name+".*", d.locate(m.Field, m)) {
		c.report(d, m.Field, m)
	}
}

// checkPolicy checks what does not depend on other levels.
func (c *compiler) checkPolicy(d *declaration, level Level) {
	if d.policy.GetExtends() != "" && (level == LevelFile || level == LevelMethod) {
		problem := "only a service can extend another"
		if d.entry != nil {
			problem = `only an entry whose selector ends in "*" can extend a service`
		}
		c.policyMistake(d, "extends", "%s", problem)
	}
	if name := d.policy.GetStore(); !c.hasStore(name, c.allStores()) {
		c.policyMistake(d, "store", "no store %q is registered%s", name, suggest.Closest(name, append(c.allStores(), MemoryStore)))
	}
	if problem := c.checkHandler(d.policy.GetOnReject()); problem != "" {
		c.policyMistake(d, "on_reject", "%s", problem)
	}
	seen := map[string]bool{}
	for _, rule := range d.rules {
		if seen[rule.name] && rule.name != "" {
			c.report(d, rule.path+".name", rules.Mistake{Rule: rule.name, Field: "name", Problem: "another rule in the same policy has this name"})
		}
		seen[rule.name] = true
	}
}

func (c *compiler) allStores() []string {
	return slices.Concat(c.config.RateLimitStores, c.config.IdempotencyStores, c.config.LockStores)
}

func (c *compiler) hasStore(name string, registered []string) bool {
	return name == "" || name == MemoryStore || c.config.Offline || slices.Contains(registered, name)
}

func (c *compiler) checkHandler(name string) (problem string) {
	if name == "" || c.config.Offline || slices.Contains(c.config.Handlers, name) {
		return ""
	}
	return fmt.Sprintf("no handler %q is registered%s", name, suggest.Closest(name, c.config.Handlers))
}
