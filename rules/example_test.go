package rules_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/bufbuild/protocompile"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/rules"
)

// A tool can check rules without a server, and without generated code.
func ExampleMistakes() {
	const source = `syntax = "proto3";
import "protoguard/v1/policy.proto";
message Request { string phone = 1; }
service Codes {
  rpc Send(Request) returns (Request) {
    option (protoguard.v1.method).rate_limit = {
      name: "per-phone", key: "request.phon", limit: {count: 1, per: "1m"}
    };
  }
}`
	compiler := protocompile.Compiler{Resolver: protocompile.WithStandardImports(protocompile.CompositeResolver{
		&protocompile.SourceResolver{Accessor: protocompile.SourceAccessorFromMap(map[string]string{"codes.proto": source})},
		&protocompile.SourceResolver{ImportPaths: []string{"../proto"}},
	})}
	compiled, err := compiler.Compile(context.Background(), "codes.proto")
	if err != nil {
		panic(err)
	}
	var files protoregistry.Files
	if err := files.RegisterFile(compiled[0]); err != nil {
		panic(err)
	}

	_, err = admin.New(nil, admin.Options{Files: &files})
	mistakes, _ := errors.AsType[rules.Mistakes](err)
	for _, mistake := range mistakes {
		fmt.Println(mistake)
	}
	// Output:
	// codes.proto: Codes.Send: rule "per-phone": key[0]: Request has no field "phon"; did you mean "phone"?
	//  | request.phon
	//  | .......^
}
