package admin

import (
	"context"
	"slices"
	"strings"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/policy/describe"
)

// A Method is the rules that apply to one method, after inheritance.
type Method struct {
	// Name has the form "/shop.v1.Orders/Create".
	Name string `json:"method"`
	// Rules is in the order in which a call meets them.
	Rules []Rule `json:"rules"`
}

// A Rule is one rule of a [Method].
type Rule struct {
	Name string `json:"name"`
	// Kind is "rate limit", "idempotency", "lock" or "shed".
	Kind string `json:"kind"`
	// Level is "file", "base", "service", "method" or, in a policy file, "entry".
	Level string `json:"level"`
	// DeclaredIn is the file, service or method at that level, or the entry's selector.
	DeclaredIn string `json:"declared_in"`
	// File is the .proto file or policy file that holds the rule. Line is 0 where
	// descriptors have no positions, as in a server's own.
	File string `json:"file"`
	Line int    `json:"line,omitempty"`
	// Key holds the expressions whose values a [Target] or a [RecordKey] gives.
	Key []string `json:"key,omitempty"`
	// Permits is what a lock declares. It is zero with permits_from, and for other rules.
	Permits int `json:"permits,omitempty"`
	// Summary describes it in a few lines, whose wording may change.
	Summary []string `json:"summary"`
	// Source is the declaration in protobuf text format, a field to a line.
	Source string `json:"source"`
	// Overrides holds the overrides for single keys, and the one that governs all other callers.
	Overrides []Override `json:"overrides,omitempty"`
}

// Explain returns the rules of a method. Given "", it returns those of every method that has any.
// If the overrides cannot be read, it returns the rules without them, together with
// [ErrUnavailable].
func (a *Admin) Explain(ctx context.Context, method string) ([]Method, error) {
	plans, err := a.findPlans(method)
	if err != nil {
		return nil, err
	}
	inForce, err := a.readOverrides(ctx)
	methods := []Method{}
	for _, plan := range plans {
		m := Method{Name: plan.FullMethod, Rules: []Rule{}}
		for _, r := range describe.Plan(plan, oneLine) {
			rule := Rule{
				Name: r.Name, Kind: r.Kind, Level: string(r.Level), DeclaredIn: r.DeclaredIn, File: r.File, Line: r.Line,
				Key: slices.Clone(r.KeySource), Summary: r.Facts, Source: r.Source,
			}
			if i := slices.IndexFunc(plan.Locks, func(l *policy.Lock) bool { return &l.Rule == r.Rule }); i >= 0 {
				rule.Permits = plan.Locks[i].Permits
			}
			if r.Kind == describe.RateLimit || r.Kind == describe.Lock {
				rule.Overrides = inForce.on(plan.FullMethod, r.Name)
			}
			m.Rules = append(m.Rules, rule)
		}
		methods = append(methods, m)
	}
	return methods, err
}

func oneLine(expression string) string { return strings.Join(strings.Fields(expression), " ") }
