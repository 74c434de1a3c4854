package policy

import "github.com/protoguard/protoguard/internal/expr"

// The names of the built-in stores. Every server has the first, and one with Redis the second.
const (
	MemoryStore = "memory"
	RedisStore  = "redis"
)

// Rule is what all kinds of rule have in common.
type Rule struct {
	Name string
	// Message is the text for a refusal; "" if the rule gives none.
	Message string
	// Store and OnReject include the policies' defaults; "" if no level sets one.
	Store, OnReject string
	Level           Level
	// DeclaredIn is the path of the file, the full name of the service or method,
	// or the selector of the entry, that declares the rule.
	DeclaredIn string
	// File is the .proto file or policy file that holds the rule. Line counts from
	// 1, and is 0 in descriptors without positions, such as those linked into Go.
	File string
	Line int
	// Source is the rule as declared, in protobuf text format, a field to a line.
	Source string
	// KeySource holds the expressions of the key's parts. For a lock, for_each
	// comes last.
	KeySource []string
	// KeyVersion is zero for a lock, and for a rate limit without a period.
	KeyVersion uint32
	// Reads covers all of the rule's expressions.
	Reads Reads

	key   expr.Key
	when  *expr.Expression
	allow allowlist
}

// Applies reports whether the call passes `when` and is on no allowlist.
func (r *Rule) Applies(call expr.Call) (bool, error) {
	if r.when != nil {
		if applies, err := r.when.Bool(call); !applies {
			return false, err
		}
	}
	allowed, err := r.allow.matches(call)
	return !allowed && err == nil, err
}

// KeyFromText returns the key of a call whose parts have these values, one for
// each of KeySource, written as a person would: +15550100, 2001:db8::1, 42,
// PLAN_PRO. Lists, maps and messages are written in JSON.
func (r *Rule) KeyFromText(values ...string) (string, error) {
	return r.key.FromText(values)
}

// KeyParts describes each of KeySource.
func (r *Rule) KeyParts() []expr.KeyPart { return r.key.Parts() }

// KeyValues returns the values of the key's parts for a call: see [expr.Key.Values].
func (r *Rule) KeyValues(call expr.Call) ([]string, error) { return r.key.Values(call) }

// KeyValuesFromText returns what [Rule.KeyValues] would for a key that a person has written.
func (r *Rule) KeyValuesFromText(values ...string) ([]string, error) {
	return r.key.ValuesFromText(values...)
}
