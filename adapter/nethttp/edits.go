package nethttp

import (
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/protoguard/protoguard/internal/transport/httpapi"
)

// changes returns a handler's edits to a header. "Name: value" adds a value. "Name" removes all
// values, and keeps net/http from adding its default. "Name:" deletes the field. A record holds
// edits and not their result, since middleware further out sets its own fields again for a replay.
func changes(before, after http.Header) (edits []string) {
	names := slices.AppendSeq(slices.Collect(maps.Keys(before)), maps.Keys(after))
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		values, replaced := httpapi.Added(before[name], after[name])
		_, was := before[name]
		_, is := after[name]
		if replaced || !was && len(values) == 0 {
			edits = append(edits, name)
		}
		if !is {
			edits = append(edits, name+":")
		}
		for _, value := range values {
			edits = append(edits, name+": "+value)
		}
	}
	return edits
}

func apply(h http.Header, edits ...string) {
	for _, edit := range edits {
		if name, value, ok := strings.Cut(edit, ": "); ok {
			h[name] = append(slices.Clip(h[name]), value) // middleware may share its values among requests
		} else if name, ok := strings.CutSuffix(edit, ":"); ok {
			delete(h, name)
		} else {
			h[edit] = nil
		}
	}
}

// without returns the edits, less those of the fields that drop reports.
func without(edits []string, drop func(name string) bool) []string {
	return slices.DeleteFunc(slices.Clone(edits), func(edit string) bool {
		name, _, _ := strings.Cut(edit, ":")
		return drop(name)
	})
}
