package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/ground/suggest"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
	"github.com/protoguard/protoguard/rules"
)

// Compile checks and compiles the rules of the services in files. If anything
// is wrong, the error is [rules.Mistakes], and lists all of it.
func Compile(files *protoregistry.Files, config Config) (*Set, error) {
	c := &compiler{
		config:       config,
		services:     map[string]protoreflect.ServiceDescriptor{},
		declarations: map[protoreflect.Descriptor]*declaration{},
		reported:     map[mistakeID]bool{},
		shared:       map[string]firstUse[*RateLimit]{},
		locks:        map[string]firstUse[*Lock]{},
		sheds:        map[string]firstUse[*Shed]{},
		set:          &Set{byMethod: map[string]*Plan{}},
	}
	if config.IPv6Prefix < 0 || config.IPv6Prefix > 128 {
		c.mistakes = append(c.mistakes, rules.Mistake{Problem: fmt.Sprintf("an IPv6 prefix has 1 to 128 bits, not %d", config.IPv6Prefix)})
	}
	c.expressions = expr.NewCompiler(expr.Server{
		Vars: config.Vars, HasUser: config.HasUser, ProxiesUnknown: config.ProxiesUnknown,
		IPv6Prefix: cmp.Or(config.IPv6Prefix, 64), Offline: config.Offline,
	})

	for i := range config.PolicyFiles {
		c.readPolicyFile(&config.PolicyFiles[i])
	}
	services := c.selectServices(files)
	for _, service := range services {
		c.compileService(service)
	}
	c.finishPlans()
	for _, service := range services {
		c.checkUnusedRules(service)
	}
	c.checkEntries()
	if len(c.mistakes) > 0 {
		slices.SortStableFunc(c.mistakes, func(a, b rules.Mistake) int {
			return cmp.Or(cmp.Compare(a.File, b.File), cmp.Compare(a.Line, b.Line))
		})
		return nil, c.mistakes
	}
	return c.set, nil
}

type compiler struct {
	config Config
	policyFiles
	pending []pendingRule
	// services holds all of them, since any may be extended.
	services     map[string]protoreflect.ServiceDescriptor
	serviceNames []string
	declarations map[protoreflect.Descriptor]*declaration
	shared       map[string]firstUse[*RateLimit]
	locks        map[string]firstUse[*Lock]
	sheds        map[string]firstUse[*Shed]
	expressions  *expr.Compiler
	set          *Set
	mistakes     rules.Mistakes
	reported     map[mistakeID]bool
}

type mistakeID struct {
	in            *declaration
	path, problem string
}

// report adds a mistake at a path within d. If many methods inherit the mistake, it is reported
// only for the first.
func (c *compiler) report(d *declaration, path string, m rules.Mistake) {
	id := mistakeID{d, path, m.Problem}
	if c.reported[id] {
		return
	}
	c.reported[id] = true
	if d.entry != nil && d.entry.Damaged {
		if _, written := d.entry.Find("policy." + path); !written {
			return // it may be the part that could not be read
		}
	}
	c.mistakes = append(c.mistakes, d.locate(path, m))
}

func (c *compiler) policyMistake(d *declaration, field, format string, args ...any) {
	c.report(d, field, rules.Mistake{Field: field, Problem: fmt.Sprintf(format, args...)})
}

func (c *compiler) selectServices(files *protoregistry.Files) []protoreflect.ServiceDescriptor {
	var bare []protoreflect.FileDescriptor
	// The callback only collects: the global registry is locked while it runs.
	for file := range files.RangeFiles {
		if file.Services().Len() == 0 {
			bare = append(bare, file)
		}
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			c.services[string(service.FullName())] = service
			c.serviceNames = append(c.serviceNames, string(service.FullName()))
		}
	}
	names := c.config.Services
	if len(names) == 0 {
		names = c.serviceNames
		for _, file := range bare {
			if d := c.declaration(file); len(d.rules) > 0 && !d.policy.GetDisabled() {
				c.policyMistake(d, "", "the file's rules apply to nothing: it declares no service, and files that import it do not inherit them")
			}
		}
	}
	var services []protoreflect.ServiceDescriptor
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		if service := c.services[name]; service != nil {
			services = append(services, service)
		} else {
			c.mistakes = append(c.mistakes, rules.Mistake{Problem: fmt.Sprintf("there is no service %q%s", name, suggest.Closest(name, c.serviceNames))})
		}
	}
	return services
}

func (c *compiler) compileService(service protoreflect.ServiceDescriptor) {
	file, own := c.declaration(service.ParentFile()), c.declaration(service)
	disabled := file.policy.GetDisabled() || own.policy.GetDisabled()
	var inherited inheritance
	if !disabled {
		inherited = c.inherit(inherited, file, LevelFile)
		for _, base := range c.bases(own) {
			inherited = c.inherit(inherited, base, LevelBase)
		}
		inherited = c.inherit(inherited, own, LevelService)
	}
	for i := range service.Methods().Len() {
		method := service.Methods().Get(i)
		entries := c.entriesOf(method)
		if disabled || c.declaration(method).policy.GetDisabled() {
			continue
		}
		if effective, enabled := c.inheritEntries(c.inherit(inherited, c.declaration(method), LevelMethod), entries); enabled {
			c.compileMethod(method, effective)
		}
	}
}

func (c *compiler) compileMethod(method protoreflect.MethodDescriptor, effective inheritance) {
	plan, env := &Plan{FullMethod: expr.FullMethod(method), Method: method}, c.expressions.Env(method)
	c.set.plans = append(c.set.plans, plan)
	for _, rule := range effective.rules {
		r := &ruleCompiler{compiler: c, declaredRule: rule.declaredRule, level: rule.level, defaults: effective, method: method, env: env}
		r.failed = rule.in.entry != nil && rule.in.entry.Damaged
		if from := effective.store; from != nil && from.entry != nil && from.entry.rank.compare(rule.rank) > 0 {
			rule.rank = from.entry.rank
		}
		if rule.rank == (rank{}) {
			r.addTo(plan)
		} else {
			c.pending = append(c.pending, pendingRule{r, plan, rule.rank})
		}
	}
}

// pendingRule is a rule that an entry of a policy file declares or changes. Such rules are
// compiled last, in order of rank. If two rules disagree, the mistake is then reported at the
// nearer level.
type pendingRule struct {
	*ruleCompiler
	plan *Plan
	rank rank
}

func (c *compiler) finishPlans() {
	slices.SortStableFunc(c.pending, func(a, b pendingRule) int { return a.rank.compare(b.rank) })
	for _, rule := range c.pending {
		rule.addTo(rule.plan)
	}
	c.set.plans = slices.DeleteFunc(c.set.plans, func(plan *Plan) bool {
		return len(plan.RateLimits) == 0 && plan.Idempotency == nil && len(plan.Locks) == 0 && len(plan.Sheds) == 0
	})
	for _, plan := range c.set.plans {
		slices.SortFunc(plan.Locks, compareLocks)
		slices.SortFunc(plan.Sheds, func(a, b *Shed) int { return strings.Compare(a.Name, b.Name) })
		c.set.byMethod[plan.FullMethod] = plan
	}
}

func (c *compiler) checkUnusedRules(service protoreflect.ServiceDescriptor) {
	for _, d := range []*declaration{c.declaration(service.ParentFile()), c.declaration(service)} {
		if d.policy.GetDisabled() {
			return
		}
		c.checkUnused(d)
	}
	for i := range service.Methods().Len() {
		d := c.declaration(service.Methods().Get(i))
		if slices.ContainsFunc(d.rules, func(rule *declaredRule) bool { return rule.displaced }) {
			c.checkUnused(d)
		}
	}
}

// checkUnused checks the rules that no method has inherited, as far as that is possible without a
// method. A rule that an entry has displaced may name a store or a handler that is not registered.
func (c *compiler) checkUnused(d *declaration) {
	offline := c.config.Offline
	for _, rule := range d.rules {
		if !rule.compiled {
			c.config.Offline = offline || rule.displaced
			(&ruleCompiler{compiler: c, declaredRule: rule}).addTo(&Plan{})
		}
	}
	c.config.Offline = offline
}

// addTo compiles the rule into plan.
func (c *ruleCompiler) addTo(plan *Plan) {
	defer func() {
		plan.Headers = slices.Compact(slices.Sorted(slices.Values(append(plan.Headers, c.headers...))))
		plan.Vars = slices.Compact(slices.Sorted(slices.Values(append(plan.Vars, c.vars...))))
		plan.Inherits = plan.Inherits || c.level != LevelMethod && (c.in.entry == nil || strings.HasSuffix(c.in.entry.Selector, "*"))
	}()
	switch option := c.option.(type) {
	case *protoguardv1.RateLimit:
		limit := c.rateLimit(option)
		plan.RateLimits = append(plan.RateLimits, limit)
		if len(plan.RateLimits) == maxRateLimits+1 {
			c.mistake("", "a method can have at most %d rate limits", maxRateLimits)
		}
		if limit.EachMessage {
			return
		}
	case *protoguardv1.Lock:
		plan.Locks = append(plan.Locks, c.lock(option))
	case *protoguardv1.Shed:
		plan.Sheds = append(plan.Sheds, c.shed(option))
	case *protoguardv1.Idempotency:
		if c.env == nil || !expr.IsStream(c.method) {
			plan.Idempotency = c.idempotency(option)
		} else if c.level == LevelMethod {
			c.mistake("", "a stream cannot be replayed: idempotency is for unary methods")
		}
	}
	plan.Reads = plan.Reads.and(c.reads)
}
