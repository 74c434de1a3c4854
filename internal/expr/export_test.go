package expr

import "cel.dev/cel-go/common/types/ref"

// Evaluate returns CEL's value for the first part of the key.
func (k Key) Evaluate(call Call) (ref.Val, error) { return k[0].evalCEL(call) }
