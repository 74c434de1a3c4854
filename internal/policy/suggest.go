package policy

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common"
	"cel.dev/cel-go/common/types"
	"github.com/agnivade/levenshtein"
)

// suggest returns "; did you mean ...?" if a candidate is close to name.
func suggest(name string, candidates []string) string {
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
	return didYouMean(best)
}

func didYouMean(name string) string { return fmt.Sprintf("; did you mean %q?", name) }

// suggestChoice is suggest for a few fixed names. It knows an enum value without
// its prefix, and lists the choices if none is close.
func suggestChoice(typed string, choices []string) string {
	if len(choices) == 0 || len(typed) > maxNameBytes {
		return ""
	}
	for _, choice := range choices {
		if strings.HasSuffix("_"+choice, "_"+strings.ToUpper(typed)) {
			return didYouMean(choice)
		}
	}
	return cmp.Or(suggest(typed, choices), "; the choices are "+strings.Join(choices, ", "))
}

// withCaret adds CEL's two lines that point into the expression.
func withCaret(text string, at common.Location, problem string) string {
	shown := common.NewError(0, "", at).ToDisplayString(common.NewTextSource(text))
	if _, caret, ok := strings.Cut(shown, "\n"); ok {
		return problem + "\n" + caret
	}
	return problem
}

var (
	undefinedField = regexp.MustCompile(`^undefined field '([^']+)'`)
	undeclaredName = regexp.MustCompile(`^undeclared reference to '([^']+)'`)
)

// explain adds to one of the type checker's messages what the author likely meant.
func explain(env *cel.Env, text, message string, as role) string {
	if match := undefinedField.FindStringSubmatch(message); match != nil {
		if owner := ownerOf(env, text, match[1]); owner != "" {
			fields, _ := env.CELTypeProvider().FindStructFieldNames(owner)
			return fmt.Sprintf("%s has no field %q%s", owner, match[1], suggest(match[1], fields))
		}
	}
	match := undeclaredName.FindStringSubmatch(message)
	if match == nil {
		return message
	}
	name := match[1]
	switch {
	case (name == "response" || name == "status") && !as.outcome:
		return name + " is not known before the handler runs: only count_if, final_cost and store_if can read it"
	case name == "status":
		return "write status.code or status.message"
	}
	var names []string
	for _, variable := range env.Variables() {
		names = append(names, variable.Name())
	}
	for function := range env.Functions() {
		names = append(names, function)
	}
	for _, variable := range env.Variables() {
		if fields, _ := env.CELTypeProvider().FindStructFieldNames(variable.Type().TypeName()); slices.Contains(fields, name) {
			return fmt.Sprintf("%s; did you mean %q?", match[0], variable.Name()+"."+name)
		}
	}
	return match[0] + suggest(name, names)
}

// ownerOf returns the message in which the checker looked for a missing field.
// Its error does not say, so the check is run again and watched.
func ownerOf(env *cel.Env, text, field string) string {
	watcher := &fieldWatcher{Provider: env.CELTypeProvider(), field: field}
	if watched, err := env.Extend(cel.CustomTypeProvider(watcher)); err == nil {
		watched.Compile(text)
	}
	return watcher.owner
}

type fieldWatcher struct {
	types.Provider
	field, owner string
}

func (w *fieldWatcher) FindStructFieldType(message, field string) (*types.FieldType, bool) {
	found, ok := w.Provider.FindStructFieldType(message, field)
	if !ok && field == w.field && w.owner == "" {
		w.owner = message
	}
	return found, ok
}
