package policy

import (
	"slices"

	"github.com/protoguard/protoguard/internal/expr/canonical"
)

// Anonymous reports whether scope, the call's [Idempotency.Scope], names nobody: it is
// empty, or has nothing but its literal parts, or it reads user and the call has none.
// A constant that is not empty names an owner, which all callers then are.
func (i *Idempotency) Anonymous(call Call, scope string) bool {
	if canonical.IsEmpty([]byte(scope)) || slices.ContainsFunc(i.scope, func(e *expression) bool { return e.inputs.User }) && call.User() == "" {
		return true
	}
	if i.scope.isConstant() || !slices.ContainsFunc(i.scope, (*expression).isConstant) {
		return false
	}
	var buffer [keyBuffer]byte
	for _, part := range i.scope {
		if part.isConstant() {
			continue
		}
		if value, err := part.append(buffer[:0], call, maxKeyValue); err == nil && !canonical.IsEmpty(value) {
			return false
		}
	}
	return true
}

func (k key) isConstant() bool {
	return !slices.ContainsFunc(k, func(e *expression) bool { return !e.isConstant() })
}

func (e *expression) isConstant() bool { return e.direct != nil && e.direct.source == fromConstant }
