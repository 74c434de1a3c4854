package policy

import "fmt"

// EvalError reports an expression that failed for one call. Every method that
// takes a [Call] fails with one. Its text holds no value from the call, so the
// caller may see it.
type EvalError struct {
	// Rule is the rule's name, and Field the option within it, such as "key[0]".
	Rule, Field string
	// Reason says what went wrong.
	Reason string
	// Err is the error from [Call.Var], if that was the cause.
	Err error
	// MalformedVar says that the value at fault came from vars, and not from the caller.
	MalformedVar bool
}

func (e *EvalError) Error() string {
	return fmt.Sprintf("rule %q: %s: %s", e.Rule, e.Field, e.Reason)
}

// Unwrap returns Err.
func (e *EvalError) Unwrap() error { return e.Err }
