package main

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/internal/policy/policyfile"
	"github.com/protoguard/protoguard/rules"
)

func readPolicyFiles(paths []string) (policies []rules.PolicyFile, err error) {
	for _, path := range paths {
		if path = strings.TrimSpace(path); path == "" {
			continue
		}
		file, err := rules.ReadPolicyFile(path)
		if err != nil {
			return nil, fmt.Errorf("--policy-file: %w", err)
		}
		policies = append(policies, file)
	}
	return policies, nil
}

// tolerateOtherPackages only warns of entries for packages that files lacks. A
// server links more than an image holds: grpc.health.v1, for one.
func tolerateOtherPackages(policies []rules.PolicyFile, files *protoregistry.Files) {
	packages := map[protoreflect.FullName]bool{}
	for file := range files.RangeFiles {
		packages[file.Package()] = true
	}
	for i := range policies {
		policies[i].Tolerate = func(selector string, m rules.Mistake) bool {
			beyond := policyfile.ReachesBeyond(selector, packages)
			if beyond {
				warn(m.Error() + "\ngoing on, since the servers may have services that are not seen here")
			}
			return beyond
		}
	}
}

// namedServices returns the names in the entries that may be those of services:
// the ones selected, and the ones extended.
func namedServices(policies []rules.PolicyFile) (selected, extended []string) {
	for _, file := range policies {
		entries, _ := policyfile.Parse(file.Content) // the compiler reports the problems
		for _, e := range entries {
			if service := protoreflect.FullName(e.Selector).Parent(); service.IsValid() {
				selected = append(selected, string(service))
			}
			extended = append(extended, e.Policy.GetExtends())
		}
	}
	return selected, extended
}
