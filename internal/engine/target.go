package engine

import (
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// A Target is a method that the user's code has named, as in Do, Peek or a plain HTTP route.
type Target struct {
	Descriptor protoreflect.MethodDescriptor
	// Rules is nil if it has none.
	Rules *Method

	name string
}

func (e *Engine) find(fullMethod string) (Target, error) {
	if m := e.Method(fullMethod); m != nil {
		return Target{m.Method, m, fullMethod}, nil
	}
	service, name, _ := strings.Cut(strings.TrimPrefix(fullMethod, "/"), "/")
	found, _ := e.Files.FindDescriptorByName(protoreflect.FullName(service + "." + name))
	if method, ok := found.(protoreflect.MethodDescriptor); ok && fullMethod == "/"+service+"/"+string(method.Name()) {
		return Target{method, nil, fullMethod}, nil
	}
	return Target{}, fmt.Errorf(`there is no method %q; a full name has the form "/shop.v1.Orders/Create"`, fullMethod)
}

// FindUnary returns a unary method of a service whose rules the Engine enforces.
func (e *Engine) FindUnary(fullMethod string) (Target, error) {
	t, err := e.find(fullMethod)
	switch {
	case err != nil:
		return t, err
	case t.Descriptor.IsStreamingClient() || t.Descriptor.IsStreamingServer():
		return t, fmt.Errorf("%s is a streaming method", fullMethod)
	case len(e.config.Services) > 0 && !slices.Contains(e.config.Services, string(t.Descriptor.Parent().FullName())):
		return t, fmt.Errorf("WithServices leaves out %s, so the rules of %s are not enforced", t.Descriptor.Parent().FullName(), fullMethod)
	}
	return t, nil
}

// CheckRequest returns an error unless request is of the method's type.
func (t Target) CheckRequest(request proto.Message) error {
	want := t.Descriptor.Input().FullName()
	if request == nil || !request.ProtoReflect().IsValid() {
		return fmt.Errorf("%s takes a %s, not nil", t.name, want)
	}
	return t.checkType(request)
}

func (t Target) checkType(request proto.Message) error {
	if got, want := proto.MessageName(request), t.Descriptor.Input().FullName(); got != want {
		return fmt.Errorf("%s takes a %s, not a %s", t.name, want, got)
	}
	return nil
}
