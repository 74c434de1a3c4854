// Command protoc-gen-protoguard makes buf generate or protoc fail on a bad rule.
// With the option "markdown", it also writes a page of each method's rules.
package main

import (
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/pluginpb"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/policy/policyfile"
	"github.com/protoguard/protoguard/internal/policy/sourceinfo"
	"github.com/protoguard/protoguard/rules"
)

const usage = `protoc-gen-protoguard checks protoguard's rules. It is run by buf or protoc:

  protoc --protoguard_out=. shop.proto
  protoc --protoguard_out=docs --protoguard_opt=markdown shop.proto

The option "markdown" writes each method's rules to shop.protoguard.md.
The option "policy_file=PATH" adds the rules of a policy file, and may be repeated.
`

func main() {
	if info, ok := debug.ReadBuildInfo(); ok && len(os.Args) == 2 && os.Args[1] == "--version" {
		fmt.Println("protoc-gen-protoguard", info.Main.Version)
		return
	}
	if len(os.Args) > 1 {
		fmt.Fprint(os.Stderr, usage)
		if os.Args[1] != "-h" && os.Args[1] != "--help" {
			os.Exit(2)
		}
		return
	}
	if err := run(os.Stdin, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "protoc-gen-protoguard:", err)
		os.Exit(1)
	}
}

// run does without protogen, which would demand a go_package of every file.
func run(in io.Reader, out io.Writer) error {
	input, err := io.ReadAll(in)
	if err != nil {
		return err
	}
	var request pluginpb.CodeGeneratorRequest
	if err := proto.Unmarshal(input, &request); err != nil {
		return fmt.Errorf("standard input is not a request from buf or protoc: %w", err)
	}
	response := &pluginpb.CodeGeneratorResponse{
		SupportedFeatures: proto.Uint64(uint64(pluginpb.CodeGeneratorResponse_FEATURE_PROTO3_OPTIONAL |
			pluginpb.CodeGeneratorResponse_FEATURE_SUPPORTS_EDITIONS)),
		MinimumEdition: proto.Int32(int32(descriptorpb.Edition_EDITION_PROTO2)),
		MaximumEdition: proto.Int32(int32(descriptorpb.Edition_EDITION_2024)),
	}
	if response.File, err = generate(&request); err != nil {
		// The compiler puts a prefix before the text. After a line break, the first
		// mistake too starts with the position that editors look for.
		response.Error = new("\n" + err.Error())
	}
	output, err := proto.Marshal(response)
	if err != nil {
		return err
	}
	_, err = out.Write(output)
	return err
}

func generate(request *pluginpb.CodeGeneratorRequest) ([]*pluginpb.CodeGeneratorResponse_File, error) {
	o, err := parseOptions(request.GetParameter())
	if err != nil {
		return nil, err
	}
	sourceinfo.Trim(request.GetProtoFile())
	files, err := protodesc.NewFiles(&descriptorpb.FileDescriptorSet{File: request.GetProtoFile()})
	if err != nil {
		return nil, err
	}
	set, err := compileRules(files, request.GetFileToGenerate(), o.policyFiles)
	if err != nil || !o.markdown {
		return nil, err
	}
	var pages []*pluginpb.CodeGeneratorResponse_File
	for _, path := range request.GetFileToGenerate() {
		file, err := files.FindFileByPath(path)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		if text := page(file, set); text != "" {
			pages = append(pages, &pluginpb.CodeGeneratorResponse_File{
				Name:    new(strings.TrimSuffix(path, ".proto") + ".protoguard.md"),
				Content: new(text),
			})
		}
	}
	return pages, nil
}

type options struct {
	markdown    bool
	policyFiles []rules.PolicyFile
}

func parseOptions(parameter string) (o options, err error) {
	for option := range strings.SplitSeq(parameter, ",") {
		name, value, hasValue := strings.Cut(option, "=")
		switch strings.ReplaceAll(strings.ToLower(strings.TrimSpace(name)), "-", "_") {
		case "":
		case "markdown":
			if o.markdown = true; hasValue {
				if o.markdown, err = strconv.ParseBool(strings.TrimSpace(value)); err != nil {
					return o, fmt.Errorf("option markdown is true or false, not %q", value)
				}
			}
		case "policy_file":
			file, err := rules.ReadPolicyFile(strings.TrimSpace(value))
			if err != nil {
				return o, fmt.Errorf("option policy_file takes a path from where buf or protoc runs: %w", err)
			}
			o.policyFiles = append(o.policyFiles, file)
		default:
			return o, fmt.Errorf(`unknown option %q: there are "markdown" and "policy_file=PATH"`, option)
		}
	}
	return o, nil
}

// compileRules leaves out the entries for packages that are not being generated, since
// buf runs a plugin once for each directory, and a server links APIs of others.
func compileRules(files *protoregistry.Files, generated []string, policies []rules.PolicyFile) (*policy.Set, error) {
	packages := map[protoreflect.FullName]bool{}
	for _, path := range generated {
		if file, err := files.FindFileByPath(path); err == nil {
			packages[file.Package()] = true
		}
	}
	var unchecked []rules.Mistake
	for i := range policies {
		policies[i].Tolerate = func(selector string, m rules.Mistake) bool {
			beyond := policyfile.ReachesBeyond(selector, packages)
			if beyond {
				unchecked = append(unchecked, m)
			}
			return beyond
		}
	}
	// Imports are checked too, as they are by the server that links them.
	set, err := policy.Compile(files, policy.Config{Offline: true, PolicyFiles: policies})
	if len(unchecked) > 0 {
		fmt.Fprintf(os.Stderr, "protoc-gen-protoguard: warning: this run sees too little of the API to check %d of the names in policy files. The first: %v\n", len(unchecked), unchecked[0])
	}
	return set, err
}
