package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

// Some servers' reflection, such as Node's, rebuilds the files and leaves out their options and imports.

const useImage = "give --image FILE (from `buf build -o FILE`)"

var errStripped = errors.New("the server has loaded protoguard's policy.proto, but its reflection shows no rule, so it seems to leave out options\n" + useImage)

// optionsStripped reports whether no file has a rule, although the server has the schema for rules.
func (r *reflector) optionsStripped() bool {
	schema, imported := (&protoguardv1.Policy{}).ProtoReflect().Descriptor(), false
	for _, file := range r.files {
		if proto.HasExtension(file.GetOptions(), protoguardv1.E_File) || slices.ContainsFunc(file.GetService(), hasRules) {
			return false
		}
		imported = imported || slices.Contains(file.GetDependency(), schema.ParentFile().Path())
	}
	if imported {
		return true
	}
	_, err := r.roundTrip(&reflectionpb.ServerReflectionRequest{
		MessageRequest: &reflectionpb.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: string(schema.FullName())},
	})
	return err == nil
}

func hasRules(service *descriptorpb.ServiceDescriptorProto) bool {
	return proto.HasExtension(service.GetOptions(), protoguardv1.E_Service) ||
		slices.ContainsFunc(service.GetMethod(), func(method *descriptorpb.MethodDescriptorProto) bool {
			return proto.HasExtension(method.GetOptions(), protoguardv1.E_Method)
		})
}

// linkReflected falls back on this program's well-known types.
func linkReflected(files []*descriptorpb.FileDescriptorProto) (*protoregistry.Files, error) {
	linked, err := link(files)
	if err == nil {
		return linked, nil
	}
	files = slices.DeleteFunc(files, func(file *descriptorpb.FileDescriptorProto) bool { return file.GetPackage() == "google.protobuf" })
	for _, file := range files {
		importWellKnown(file, file.GetMessageType())
		for _, service := range file.GetService() {
			for _, method := range service.GetMethod() {
				importIfWellKnown(file, method.GetInputType())
				importIfWellKnown(file, method.GetOutputType())
			}
		}
	}
	if linked, err := link(files); err == nil {
		return linked, nil
	}
	return nil, fmt.Errorf("the server's reflection is incomplete: %w\n%s", err, useImage)
}

func importWellKnown(file *descriptorpb.FileDescriptorProto, messages []*descriptorpb.DescriptorProto) {
	for _, message := range messages {
		for _, field := range message.GetField() {
			importIfWellKnown(file, field.GetTypeName())
		}
		importWellKnown(file, message.GetNestedType())
	}
}

func importIfWellKnown(file *descriptorpb.FileDescriptorProto, typeName string) {
	found, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(strings.TrimPrefix(typeName, ".")))
	if err == nil && found.ParentFile().Package() == "google.protobuf" && !slices.Contains(file.GetDependency(), found.ParentFile().Path()) {
		file.Dependency = append(file.Dependency, found.ParentFile().Path())
	}
}
