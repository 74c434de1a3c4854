package rules

import (
	"fmt"
	"strings"
)

// Mistake is one thing wrong with the options. Fields that do not apply are zero.
type Mistake struct { //nolint:errname // An entry in a report, read as data more often than as an error.
	// File is the path of the .proto file or policy file that holds the mistake.
	File string
	// Line and Column count from 1. Descriptors linked into a Go program have
	// no positions.
	Line, Column int
	// Element is the full name of the method or service concerned, or an entry's selector.
	Element string
	// Rule is the rule's name.
	Rule string
	// Field is a path within the rule or policy, such as "limit[0].per".
	Field string
	// Problem says what is wrong. For an expression, two more lines show where.
	Problem string
}

// Error has the form "file:line:column: element: rule "name": field: problem".
func (m Mistake) Error() string {
	place := m.File
	if m.Line > 0 {
		place = fmt.Sprintf("%s:%d:%d", m.File, m.Line, m.Column)
	}
	rule := ""
	if m.Rule != "" {
		rule = fmt.Sprintf("rule %q", m.Rule)
	}
	var text strings.Builder
	for _, part := range []string{place, m.Element, rule, m.Field} {
		if part != "" {
			text.WriteString(part + ": ")
		}
	}
	return text.String() + m.Problem
}

// Mistakes lists everything that is wrong with a set of rules. errors.As finds it in
// the errors of interceptor.New and admin.New.
type Mistakes []Mistake //nolint:errname // Named for its elements.

// Error starts a line for each mistake.
func (m Mistakes) Error() string {
	lines := make([]string, len(m))
	for i, mistake := range m {
		lines[i] = mistake.Error()
	}
	return strings.Join(lines, "\n")
}
