// Package sourceinfo drops the source positions that no mistake in a rule can
// point to. They take more memory than the rest of a descriptor.
package sourceinfo

import (
	"slices"

	"google.golang.org/protobuf/types/descriptorpb"
)

// The fields of a FileDescriptorProto in which rules are declared.
const (
	serviceField = 6
	optionsField = 8
)

// Trim keeps only the positions within the files' services and options.
func Trim(files []*descriptorpb.FileDescriptorProto) {
	for _, file := range files {
		if info := file.GetSourceCodeInfo(); info != nil {
			info.Location = slices.DeleteFunc(info.Location, func(l *descriptorpb.SourceCodeInfo_Location) bool {
				path := l.GetPath()
				return len(path) == 0 || path[0] != serviceField && path[0] != optionsField
			})
		}
	}
}
