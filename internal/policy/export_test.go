package policy

import (
	"slices"

	"github.com/protoguard/protoguard/internal/expr"
)

// UsesCEL reports whether a key, count_if or final_cost in the plan runs in CEL.
func UsesCEL(plan *Plan) bool {
	var all []*expr.Expression
	for _, r := range plan.RateLimits {
		all = append(append(all, r.key...), r.countIf, r.finalCost)
	}
	for _, l := range plan.Locks {
		all = append(all, l.key...)
	}
	return slices.ContainsFunc(all, func(e *expr.Expression) bool { return e != nil && e.UsesCEL() })
}

func (l *Lock) Keys(call expr.Call) ([]string, error) {
	keys, _, err := l.LabelledKeys(call)
	return keys, err
}

func (i *Idempotency) Key(call expr.Call) (string, error) {
	key, _, err := i.KeyAndText(call)
	return key, err
}

func (i *Idempotency) KeyText(call expr.Call) (string, error) {
	_, text, err := i.KeyAndText(call)
	return text, err
}
