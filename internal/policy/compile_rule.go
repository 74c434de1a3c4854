package policy

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
	"unicode"

	"cel.dev/cel-go/common/types"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/ground/duration"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
	"github.com/protoguard/protoguard/rules"
)

const (
	maxNameBytes = 256
	maxDuration  = 3660 * 24 * time.Hour
	maxWait      = 24 * time.Hour
	minLease     = 10 * time.Millisecond

	defaultWait    = 10 * time.Second
	defaultLease   = 10 * time.Second
	defaultTTL     = 24 * time.Hour
	defaultTimeout = time.Minute
)

// ruleCompiler compiles one rule for one method.
type ruleCompiler struct {
	*compiler
	*declaredRule
	// level is the one in a .proto file that the rule acts on, also for an entry's.
	level    Level
	defaults inheritance
	// env is nil for a rule that applies to no method.
	env   *environment
	reads Reads
	// failed keeps a faulty rule from being compared with its namesakes.
	failed bool
}

func (c *ruleCompiler) mistake(field, format string, args ...any) {
	c.failed = true
	m := rules.Mistake{Rule: c.name, Field: field, Problem: fmt.Sprintf(format, args...)}
	if c.name == "" {
		m.Field = joinPath(c.path, field)
	}
	if c.env != nil {
		m.Element = string(c.env.method.FullName())
	}
	if from := c.defaults.store; field == "store" && c.option.GetStore() == "" && from != nil && from.entry != nil {
		c.report(from, field, m) // the entry brought the store, and the rule may be sound without it
		return
	}
	c.report(c.in, joinPath(c.path, field), m)
}

// rule compiles what all kinds have. Call it after the kind's own expressions,
// so that Reads is complete.
func (c *ruleCompiler) rule(k key, kind string, stores []string) Rule {
	c.compiled = true
	c.checkName()
	c.checkKnown("", c.option.ProtoReflect())
	r := Rule{
		Name:       c.name,
		Message:    c.option.GetMessage(),
		Store:      c.store(kind, stores),
		OnReject:   c.option.GetOnReject(),
		Level:      c.level,
		DeclaredIn: c.in.name(),
		File:       c.in.file(),
		Source:     strings.Join(textFields(c.option.ProtoReflect()), "\n"),
		KeySource:  k.sources(),
		key:        k,
		when:       c.optional("when", c.option.GetWhen(), asCondition),
		allow:      c.allowlist("allow", c.option.GetAllow(), k),
	}
	if r.Line, _ = c.in.position(c.path); c.in.entry != nil {
		r.Level = LevelEntry
	}
	if problem := c.checkHandler(r.OnReject); problem != "" {
		c.mistake("on_reject", "%s", problem)
	}
	if r.OnReject == "" && c.defaults.onReject != nil {
		r.OnReject = c.defaults.onReject.policy.GetOnReject()
	}
	r.Reads = c.reads
	return r
}

func (c *ruleCompiler) checkName() {
	switch {
	case c.name == "":
		c.mistake("name", "is required")
	case c.name == idempotencyName && c.path != "idempotency":
		c.mistake("name", "is reserved for the idempotency rule")
	case len(c.name) > maxNameBytes:
		c.mistake("name", "is longer than %d bytes", maxNameBytes)
	case strings.TrimSpace(c.name) != c.name || strings.ContainsFunc(c.name, unicode.IsControl):
		c.mistake("name", "has a control character, or a space at one end")
	}
}

func (c *ruleCompiler) store(kind string, stores []string) string {
	name := c.option.GetStore()
	if !c.hasStore(name, stores) {
		c.mistake("store", "no %s store %q is registered%s", kind, name, suggest(name, append(slices.Clone(stores), MemoryStore)))
	}
	from := c.defaults.store
	if name != "" || from == nil {
		return name
	}
	// A name that no kind has is reported once, at its policy.
	name = from.policy.GetStore()
	if !c.hasStore(name, stores) && c.hasStore(name, c.allStores()) {
		c.mistake("store", "the rule takes the store %q from %s, but no %s store has that name: register one, or give the rule its own store",
			name, from.name(), kind)
	}
	return name
}

// duration returns unset where the field is left out, and after a mistake.
func (c *ruleCompiler) duration(field, text string, unset, least, most time.Duration) time.Duration {
	if text == "" {
		return unset
	}
	d, err := duration.Parse(text)
	switch {
	case err != nil:
		c.mistake(field, "%v", err)
	case d < least:
		c.mistake(field, "%q is too short: the least is %s", text, duration.Format(least))
	case d > most && most == maxWait:
		c.mistake(field, "%q is too long: the most is 24h", text)
	case d > most:
		c.mistake(field, "%q is too long: the most is %dd", text, most/(24*time.Hour))
	case d%time.Millisecond != 0:
		c.mistake(field, "%q is not a whole number of milliseconds", text)
	default:
		return d
	}
	return unset
}

func (c *ruleCompiler) lock(option *protoguardv1.Lock) *Lock {
	l := &Lock{
		PermitsFrom: option.GetPermitsFrom(),
		permitsFrom: c.units("permits_from", option.GetPermitsFrom(), asUnits),
		Wait:        c.duration("wait", option.GetWait(), defaultWait, 0, maxWait),
		Lease:       c.duration("lease", option.GetLease(), defaultLease, minLease, maxDuration),
		forEach:     option.GetForEach() != "",
	}
	if l.PermitsFrom == "" {
		l.Permits = int(min(cmp.Or(option.GetPermits(), 1), math.MaxInt32))
	} else if option.GetPermits() != 0 {
		c.mistake("permits_from", "set only one of permits and permits_from")
	}
	if option.GetPermits() > math.MaxInt32 {
		c.mistake("permits", "must be at most %d", math.MaxInt32)
	}
	k, forEach := c.key("key", option.GetKey()), c.optional("for_each", option.GetForEach(), asList)
	l.Rule = c.rule(k, "lock", c.config.LockStores)
	if l.forEach {
		l.key = append(l.key, forEach)
		l.KeySource = l.key.sources()
	}
	l.key.dropUnknown()
	c.checkSameLock(l)
	return l
}

// unscoped names the empty string, since records made without a user have that scope.
const unscoped = `callers who send the same key would get each other's answers: add interceptor.WithUser, or set a scope. ` +
	`For anonymous callers, or to keep the records that this method already has, set scope: "''"`

func (c *ruleCompiler) idempotency(option *protoguardv1.Idempotency) *Idempotency {
	i := &Idempotency{
		Required:       option.GetRequired(),
		RerunAbandoned: option.GetRerunAbandoned(),
		TTL:            c.duration("ttl", option.GetTtl(), defaultTTL, time.Millisecond, maxDuration),
		Wait:           c.duration("wait", option.GetWait(), defaultWait, 0, maxWait),
		Timeout:        c.duration("timeout", option.GetTimeout(), defaultTimeout, time.Millisecond, maxDuration),
		Lease:          c.duration("lease", option.GetLease(), defaultLease, minLease, maxDuration),
		scope:          c.key("scope", option.GetScope()),
		fingerprint:    c.key("fingerprint", option.GetFingerprint()),
		storeIf:        c.optional("store_if", option.GetStoreIf(), asCondition.afterHandler()),
	}
	// The defaults are built by hand, so that this request stays a message even if
	// it is of a well-known type.
	if len(i.scope) == 0 && c.env != nil {
		if !c.config.HasUser && !c.config.Offline {
			c.mistake("scope", "%s", unscoped)
		}
		user := c.newExpression("scope", "user")
		user.direct, user.shape = &direct{source: fromUser, kind: protoreflect.StringKind}, shape{of: types.StringType}
		i.scope = key{user}
	}
	if len(i.fingerprint) == 0 && c.env != nil {
		request := c.newExpression("fingerprint", "request")
		request.direct = &direct{source: fromRequest, kind: protoreflect.MessageKind}
		i.fingerprint, c.reads.Request = key{request}, true
	}
	i.ScopeSource = i.scope.sources()
	parts := option.GetKey()
	if len(parts) == 0 {
		parts = []string{`metadata["idempotency-key"]`}
	}
	i.Rule = c.rule(c.key("key", parts), "idempotency", c.config.IdempotencyStores)
	i.KeyVersion = option.GetKeyVersion()
	for _, e := range slices.Concat(i.key, i.scope, i.fingerprint) {
		if e != nil {
			e.networkOnly = true
		}
	}
	return i
}
