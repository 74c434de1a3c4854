package budget

import (
	"slices"
	"testing"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

// A new function in CEL fails this test until it is metered, or known to take constant time.
func TestEveryFunctionIsMetered(t *testing.T) {
	env, err := library()
	expect.NoError(t, err)
	var unmetered []string
	for name, declared := range env.Functions() {
		if _, ok := meteredFunctions[name]; !ok && !declared.IsDeclarationDisabled() {
			unmetered = append(unmetered, name)
		}
	}
	slices.Sort(unmetered)
	constant := []string{"!_", "-_", "@not_strictly_false", "_%_", "_&&_", "_*_", "_-_", "_/_", "_?_:_", "_[_]", "_||_", "dyn", "type"}
	expect.Equal(t, "the functions that are not metered", unmetered, constant)
}
