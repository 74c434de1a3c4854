package policyfile

import (
	"strings"
	"unicode"

	"google.golang.org/protobuf/reflect/protoreflect"
)

// CleanSelector also takes a name as gRPC or a descriptor spells it:
// "/shop.v1.Orders/Create", ".shop.v1.Orders.Create".
func CleanSelector(typed string) string {
	return strings.TrimPrefix(strings.ReplaceAll(strings.TrimSpace(typed), "/", "."), ".")
}

// ValidSelector reports whether a clean selector could match a method.
func ValidSelector(selector string) bool {
	return selector == "*" || protoreflect.FullName(strings.TrimSuffix(selector, ".*")).IsValid()
}

// Selectors returns all that match a method, the least specific first.
func Selectors(method protoreflect.FullName) []string {
	selectors := []string{"*"}
	for i, r := range method {
		if r == '.' {
			selectors = append(selectors, string(method[:i])+".*")
		}
	}
	return append(selectors, string(method))
}

// ReachesBeyond reports whether a valid selector may match methods outside these
// packages. It goes by the convention that a service's name has a capital first
// letter and a package's does not.
func ReachesBeyond(selector string, packages map[protoreflect.FullName]bool) bool {
	name, wildcard := strings.CutSuffix(selector, ".*")
	for service := protoreflect.FullName(name); service != ""; service = service.Parent() {
		if unicode.IsUpper(rune(service.Name()[0])) && packages[service.Parent()] {
			return false
		}
	}
	return wildcard || !packages[protoreflect.FullName(name).Parent()] || selector == "*"
}
