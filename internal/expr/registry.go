package expr

import (
	"errors"
	"math/big"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/pb"
	"google.golang.org/protobuf/reflect/protoreflect"
)

var errNameTaken = errors.New("another file declares the same name")

// registry holds CEL's descriptions of the messages of all methods. They are
// large, and methods mostly import the same files, so each file is added once.
type registry struct {
	types *types.Registry
	// declaredIn numbers the file of each message, enum value and extension, by
	// CEL's name for it. It leaves out the types that CEL always knows.
	declaredIn map[string]int
	// imports has, by path, a bit for the file and for all that it imports.
	imports map[string]*big.Int
	// shared says that several methods use the registry. It then refuses a file that declares a name
	// again.
	shared bool
}

func newRegistry(shared bool) (*registry, error) {
	known, err := types.NewRegistry()
	r := &registry{types: known, declaredIn: map[string]int{}, imports: map[string]*big.Int{}, shared: shared}
	for _, file := range pb.DefaultDb.FileDescriptions() {
		r.imports[file.GetName()] = new(big.Int)
	}
	return r, err
}

// typesOf adds what the method's messages import, and returns that part.
func (r *registry) typesOf(method protoreflect.MethodDescriptor) (*methodTypes, error) {
	request, requestErr := r.add(method.Input().ParentFile())
	response, responseErr := r.add(method.Output().ParentFile())
	err := errors.Join(requestErr, responseErr)
	if errors.Is(err, errNameTaken) {
		// A program can tell protobuf to allow that. The method must still get the
		// declaration that it imports, so it has a registry to itself.
		if r, err = newRegistry(false); err == nil {
			return r.typesOf(method)
		}
	}
	if err != nil {
		return nil, err
	}
	return &methodTypes{registry: r, request: request, response: response}, nil
}

// add returns the file's entry in imports.
func (r *registry) add(file protoreflect.FileDescriptor) (*big.Int, error) {
	if files := r.imports[file.Path()]; files != nil {
		return files, nil
	}
	files := new(big.Int)
	for i := range file.Imports().Len() {
		imported, err := r.add(file.Imports().Get(i).FileDescriptor)
		if err != nil {
			return nil, err
		}
		files.Or(files, imported)
	}
	names, number := appendNames(nil, file), len(r.imports)
	for _, name := range names {
		if _, taken := r.declaredIn[name]; taken && r.shared {
			return nil, errNameTaken
		}
	}
	for _, name := range names {
		r.declaredIn[name] = number
	}
	r.imports[file.Path()] = files.SetBit(files, number, 1)
	return files, r.types.RegisterDescriptor(file)
}

// namespace is a file or a message.
type namespace interface {
	Messages() protoreflect.MessageDescriptors
	Enums() protoreflect.EnumDescriptors
	Extensions() protoreflect.ExtensionDescriptors
}

func appendNames(names []string, in namespace) []string {
	for i := range in.Messages().Len() {
		message := in.Messages().Get(i)
		names = appendNames(append(names, string(message.FullName())), message)
	}
	for i := range in.Enums().Len() {
		enum := in.Enums().Get(i)
		for j := range enum.Values().Len() {
			names = append(names, string(enum.FullName().Append(enum.Values().Get(j).Name())))
		}
	}
	for i := range in.Extensions().Len() {
		names = append(names, string(in.Extensions().Get(i).FullName()))
	}
	return names
}
