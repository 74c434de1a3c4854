// Package suggest words the hint that follows a mistyped name in an error.
package suggest

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// maxTyped is the length above which a text is no attempt at a name.
const maxTyped = 256

// Closest returns "; did you mean ...?" if a candidate is close to name.
func Closest(name string, candidates []string) string {
	fold := func(s string) string { return strings.ToLower(strings.ReplaceAll(s, "_", "")) }
	best, bound := "", max(2, len(name)/3)+1
	for _, candidate := range slices.Sorted(slices.Values(candidates)) {
		distance := levenshtein.ComputeDistance(fold(name), fold(candidate))
		if distance < bound && distance < len(name) && candidate != name {
			best, bound = candidate, distance
		}
	}
	if best == "" {
		return ""
	}
	return DidYouMean(best)
}

// DidYouMean returns the hint for a name that is known to be the right one.
func DidYouMean(name string) string { return fmt.Sprintf("; did you mean %q?", name) }

// Choice is Closest for a few fixed names. It knows an enum value without
// its prefix, and lists the choices if none is close.
func Choice(typed string, choices []string) string {
	if len(choices) == 0 || len(typed) > maxTyped {
		return ""
	}
	for _, choice := range choices {
		if strings.HasSuffix("_"+choice, "_"+strings.ToUpper(typed)) {
			return DidYouMean(choice)
		}
	}
	return cmp.Or(Closest(typed, choices), "; the choices are "+strings.Join(choices, ", "))
}
