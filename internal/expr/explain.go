package expr

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common"
	"cel.dev/cel-go/common/types"

	"github.com/protoguard/protoguard/internal/ground/suggest"
)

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
func explain(env *cel.Env, text, message string, as Role) string {
	if match := undefinedField.FindStringSubmatch(message); match != nil {
		if owner := ownerOf(env, text, match[1]); owner != "" {
			fields, _ := env.CELTypeProvider().FindStructFieldNames(owner)
			return fmt.Sprintf("%s has no field %q%s", owner, match[1], suggest.Closest(match[1], fields))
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
	return match[0] + suggest.Closest(name, names)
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
