package policy

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
	"unicode"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/ground/duration"
	"github.com/protoguard/protoguard/internal/ground/suggest"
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
	// level is where the rule is declared. For an entry's rule, it is the level of a .proto file
	// that the entry acts as.
	level    Level
	defaults inheritance
	// method and env are nil for a rule that applies to no method.
	method protoreflect.MethodDescriptor
	env    *expr.Env

	// What the rule's expressions read, so far.
	reads   Reads
	headers []string
	vars    []string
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
		m.Element = string(c.method.FullName())
	}
	own, _ := c.ownStore()
	if from := c.defaults.store; field == "store" && own == "" && from != nil && from.entry != nil {
		c.report(from, field, m) // the entry brought the store, and the rule may be sound without it
		return
	}
	c.report(c.in, joinPath(c.path, field), m)
}

// rule compiles what all kinds have. Call it after the kind's own expressions,
// so that Reads is complete.
func (c *ruleCompiler) rule(k expr.Key, kind string, stores []string) Rule {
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
		KeySource:  k.Sources(),
		key:        k,
		when:       c.optional("when", c.option.GetWhen(), expr.Condition),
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
	name, hasStore := c.ownStore()
	if !hasStore {
		return ""
	}
	if !c.hasStore(name, stores) {
		c.mistake("store", "no %s store %q is registered%s", kind, name, suggest.Closest(name, append(slices.Clone(stores), MemoryStore)))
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
		permitsFrom: c.optional("permits_from", option.GetPermitsFrom(), expr.Units),
		Wait:        c.duration("wait", option.GetWait(), defaultWait, 0, maxWait),
		Lease:       c.duration("lease", option.GetLease(), defaultLease, minLease, maxDuration),
		ForEach:     option.GetForEach() != "",
	}
	if l.PermitsFrom == "" {
		l.Permits = int(min(cmp.Or(option.GetPermits(), 1), math.MaxInt32))
	} else if option.GetPermits() != 0 {
		c.mistake("permits_from", "set only one of permits and permits_from")
	}
	if option.GetPermits() > math.MaxInt32 {
		c.mistake("permits", "must be at most %d", math.MaxInt32)
	}
	single := l.Permits == 1
	if l.permitsFrom != nil && l.permitsFrom.IsConstant() {
		n, err := l.permitsFrom.Units(nil)
		if single = n == 1; err != nil || n > math.MaxInt32 {
			c.mistake("permits_from", "must be between 0 and %d", math.MaxInt32)
		}
	}
	l.SparesDeadline = !single && option.GetWait() == ""
	l.OnStoreError = cmp.Or(option.GetOnStoreError(), protoguardv1.OnStoreError_ON_STORE_ERROR_REFUSE)
	if l.Optional() && single {
		c.mistake("on_store_error", "is for a lock with several permits: without its store, this lock could have two holders")
	}
	k, forEach := c.key("key", option.GetKey(), expr.StateKey), c.optional("for_each", option.GetForEach(), expr.StateKeys)
	l.Rule = c.rule(k, "lock", c.config.LockStores)
	if l.ForEach {
		l.key = append(l.key, forEach)
		l.KeySource = l.key.Sources()
	}
	c.checkSameLock(l)
	return l
}

// unscoped suggests the empty string, since that is the scope of the records that were made without a user.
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
		scope:          c.key("scope", option.GetScope(), expr.RecordKey),
		fingerprint:    c.key("fingerprint", option.GetFingerprint(), expr.RecordKey),
		storeIf:        c.optional("store_if", option.GetStoreIf(), expr.Condition.AfterHandler()),
	}
	if c.env != nil {
		c.addDefaultParts(i)
	}
	i.ScopeSource = i.scope.Sources()
	parts := option.GetKey()
	if len(parts) == 0 {
		parts = []string{`metadata["idempotency-key"]`}
	}
	i.Rule = c.rule(c.key("key", parts, expr.RecordKey), "idempotency", c.config.IdempotencyStores)
	i.KeyVersion = option.GetKeyVersion()
	return i
}

func (c *ruleCompiler) addDefaultParts(i *Idempotency) {
	if len(i.scope) == 0 {
		if !c.config.HasUser && !c.config.Offline {
			c.mistake("scope", "%s", unscoped)
		}
		i.scope = expr.Key{c.env.User(c.name, "scope")}
	}
	i.wholeRequest = expr.Key{c.env.WholeRequest(c.name, "fingerprint")}
	if len(i.fingerprint) == 0 {
		i.fingerprint, c.reads.Request = i.wholeRequest, true
	}
}
