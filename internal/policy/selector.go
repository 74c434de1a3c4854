package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/ground/suggest"
	"github.com/protoguard/protoguard/internal/policy/policyfile"
)

// Each search for a near miss reads every method's name.
const maxSelectorSearches = 20

// selectorIndex explains the selectors that match no method.
type selectorIndex struct {
	services map[string]protoreflect.ServiceDescriptor
	// valid holds each selector that matches in any service, and folded the same by
	// their lower case. Both are built for the first mistake.
	valid    []string
	folded   map[string]string
	searches int
}

func (x *selectorIndex) build() {
	valid := map[string]bool{}
	for _, service := range x.services {
		for i := range service.Methods().Len() {
			for _, selector := range policyfile.Selectors(service.Methods().Get(i).FullName()) {
				valid[selector] = true
			}
		}
	}
	x.valid, x.folded = slices.Sorted(maps.Keys(valid)), map[string]string{}
	for _, selector := range x.valid {
		x.folded[strings.ToLower(selector)] = selector
	}
}

// whyUnmatched says why a selector matches no method. certain says that further descriptors would
// not make it match.
func (x *selectorIndex) whyUnmatched(selector string) (problem string, certain bool) {
	if selector == "" {
		return "is required", true
	}
	if x.folded == nil {
		x.build()
	}
	if _, found := slices.BinarySearch(x.valid, selector); found {
		return fmt.Sprintf("%q matches only services that WithServices leaves out", selector), false
	}
	problem = fmt.Sprintf("%.200q matches no method", selector)
	folded := strings.ToLower(strings.Join(strings.Fields(selector), ""))
	if meant := cmp.Or(x.folded[folded], x.folded[strings.TrimRight(folded, ".*")+".*"]); meant != "" {
		return problem + suggest.DidYouMean(meant), true
	}
	if !policyfile.ValidSelector(selector) {
		return problem + `: write one method's full name, or a prefix that ends in ".*"` + x.nearMiss(selector), true
	}
	return problem + x.nearMiss(selector), false
}

func (x *selectorIndex) nearMiss(selector string) string {
	if x.searches++; x.searches > maxSelectorSearches || len(selector) > maxNameBytes {
		return ""
	}
	// The package, or the service too, may have been left out.
	tail := "." + strings.ToLower(selector)
	for _, valid := range x.valid {
		if lower := strings.ToLower(valid); strings.HasSuffix(lower, tail) || strings.HasSuffix(lower, tail+".*") {
			return suggest.DidYouMean(valid)
		}
	}
	return suggest.Closest(selector, x.valid)
}
