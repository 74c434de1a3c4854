// Package rules holds what a program handles when it loads rules: a [PolicyFile], and
// the [Mistakes] that were found in it or in the options of a .proto file.
//
// interceptor.New compiles the rules and enforces them. To check or list rules
// without a server, call admin.New with a nil client.
package rules

import (
	"os"

	"github.com/protoguard/protoguard/internal/policy/policyfile"
)

// A PolicyFile holds rules outside the .proto files: a protoguard.v1.PolicyFile
// in text format, of at most 4 MiB.
type PolicyFile struct {
	// Name stands for the file in mistakes and explanations.
	Name    string
	Content []byte
	// Tolerate is for tools that see only a part of an API, and may be nil. It is asked
	// about each mistake that the missing descriptors might mend, with the selector of
	// the methods in question. If it returns true, those methods are left out and the
	// mistake is not reported.
	Tolerate func(selector string, m Mistake) bool
}

// ReadPolicyFile reads the file at path. Its rules are checked when they are compiled.
func ReadPolicyFile(path string) (PolicyFile, error) {
	content, err := policyfile.Read(os.Open, path)
	return PolicyFile{Name: path, Content: content}, err
}
