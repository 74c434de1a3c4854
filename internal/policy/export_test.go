package policy

import (
	"slices"

	"cel.dev/cel-go/common/types/ref"
)

var LoadZone = loadZone

// UsesCEL reports whether a key, count_if or final_cost in the plan runs in CEL.
func UsesCEL(plan *Plan) bool {
	var all []*expression
	for _, r := range plan.RateLimits {
		all = append(append(all, r.key...), r.countIf, r.finalCost)
	}
	for _, l := range plan.Locks {
		all = append(all, l.key...)
	}
	return slices.ContainsFunc(all, func(e *expression) bool { return e != nil && e.program != nil })
}

// Evaluate returns CEL's value for the first part of the key.
func (r *RateLimit) Evaluate(call Call) (ref.Val, error) { return r.key[0].evalCEL(call) }

// UnmeteredFunctions lists the functions that do not pay from the budget.
func UnmeteredFunctions() ([]string, error) {
	env, err := baseEnv()
	if err != nil {
		return nil, err
	}
	var names []string
	for name, declared := range env.Functions() {
		if _, ok := meteredFunctions[name]; !ok && !declared.IsDeclarationDisabled() {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names, nil
}

func (l *Lock) Keys(call Call) ([]string, error) {
	keys, _, err := l.LabelledKeys(call)
	return keys, err
}
