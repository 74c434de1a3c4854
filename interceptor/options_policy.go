package interceptor

import (
	"io/fs"

	"github.com/protoguard/protoguard/internal/policy/policyfile"
	"github.com/protoguard/protoguard/rules"
)

// WithPolicyFile adds the rules of a policy file, in protobuf text format:
//
//	entry {
//	  selector: "shop.v1.Orders.*"
//	  policy { rate_limit { name: "per-ip" key: "client_ip" limit { count: 50 per: "1m" } } }
//	}
//
// Its entries are further levels after those of the .proto files: a rule replaces
// the one of its name, and the more specific selector wins. The option may be
// repeated, and all of a later file comes after all of an earlier one. [New] reads
// the file once.
func WithPolicyFile(path string) Option {
	return func(c *config) {
		file, err := rules.ReadPolicyFile(path)
		if c.require(path != "", "WithPolicyFile: the path is empty") && c.require(err == nil, "WithPolicyFile: %w", err) {
			c.policyFiles = append(c.policyFiles, file)
		}
	}
}

// WithPolicyFS is [WithPolicyFile] for a file in fsys, such as an embed.FS.
func WithPolicyFS(fsys fs.FS, path string) Option {
	return func(c *config) {
		if !c.require(fsys != nil, "WithPolicyFS: the file system is nil") {
			return
		}
		content, err := policyfile.Read(fsys.Open, path)
		if c.require(err == nil, "WithPolicyFS: %w", err) {
			c.policyFiles = append(c.policyFiles, rules.PolicyFile{Name: path, Content: content})
		}
	}
}
