// Package keyscheme records in a namespace how each rule makes its keys. A deploy that changes
// them no longer finds the rule's state: retries run again, and a quota's usage and grants vanish.
// So a server that differs from the record is refused, until the rule has a new key_version.
//
// Each version has an entry of its own, which the first server writes and none changes.
// Old and new servers therefore run side by side, and a rollback finds its entry.
package keyscheme

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/protoguard/protoguard/internal/expr"
)

// A Scheme is what decides where a call's state lies, besides the names of its method
// and its rule. Its JSON is stored: see docs/formats.md.
type Scheme struct {
	Key    []expr.KeyPart `json:"key,omitempty"`
	Scope  []expr.KeyPart `json:"scope,omitempty"`
	Shared bool           `json:"shared,omitempty"`
	Store  string         `json:"store"`
}

// differences lists how s differs from a stored scheme.
func (s Scheme) differences(stored string) (all []string) {
	var was Scheme
	if err := json.Unmarshal([]byte(stored), &was); err != nil {
		return []string{fmt.Sprintf("the namespace's entry is unreadable: %.100q", stored)}
	}
	add := func(same bool, what string, before, now any) {
		if !same {
			all = append(all, fmt.Sprintf("%s was %v, and is now %v", what, before, now))
		}
	}
	add(slices.EqualFunc(was.Key, s.Key, expr.KeyPart.Equal), "key", describe(was.Key), describe(s.Key))
	add(slices.EqualFunc(was.Scope, s.Scope, expr.KeyPart.Equal), "scope", describe(was.Scope), describe(s.Scope))
	add(was.Shared == s.Shared, "shared", was.Shared, s.Shared)
	add(was.Store == s.Store, "store", strconv.Quote(was.Store), strconv.Quote(s.Store))
	return all
}

func describe(parts []expr.KeyPart) string {
	var texts []string
	for _, p := range parts {
		notes := cmp.Or(p.Type, "of another type")
		if p.IPv6Prefix != 0 {
			notes += fmt.Sprintf(", with an IPv6 prefix of %d", p.IPv6Prefix)
		}
		texts = append(texts, fmt.Sprintf("%#q (%s)", p.Expression, notes))
	}
	return cmp.Or(strings.Join(texts, " + "), "none")
}
