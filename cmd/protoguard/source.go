package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"

	// What an image may leave out, and the usual details of a status.
	_ "google.golang.org/genproto/googleapis/rpc/errdetails"
	_ "google.golang.org/protobuf/types/known/anypb"
	_ "google.golang.org/protobuf/types/known/apipb"
	_ "google.golang.org/protobuf/types/known/durationpb"
	_ "google.golang.org/protobuf/types/known/emptypb"
	_ "google.golang.org/protobuf/types/known/fieldmaskpb"
	_ "google.golang.org/protobuf/types/known/structpb"
	_ "google.golang.org/protobuf/types/known/timestamppb"
	_ "google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/protoguard/protoguard/internal/policy/sourceinfo"
	"github.com/protoguard/protoguard/rules"
)

// maxDescriptorBytes bounds an image, once unpacked, and a reply of reflection.
const maxDescriptorBytes = 256 << 20

// A source says where the rules come from.
type source struct {
	Image   string   `help:"A buf image or descriptor set: binary or JSON, plain or gzipped; - for standard input." placeholder:"FILE" env:"PROTOGUARD_IMAGE"`
	Server  string   `help:"A running server with gRPC reflection." placeholder:"HOST:PORT" env:"PROTOGUARD_SERVER"`
	Service []string `help:"Only these services, by full name, as in the servers' WithServices." placeholder:"NAME" env:"PROTOGUARD_SERVICE"`

	PolicyFile []string `help:"The servers' WithPolicyFile; may be repeated, in their order." placeholder:"FILE" env:"PROTOGUARD_POLICY_FILE"`
	policies   []rules.PolicyFile

	Plaintext  bool        `help:"Reach the server without TLS." env:"PROTOGUARD_PLAINTEXT"`
	Header     []string    `help:"A header for the server; may be repeated." short:"H" sep:"none" placeholder:"'NAME: VALUE'" env:"PROTOGUARD_HEADER"`
	CACert     string      `help:"Trust these PEM certificates instead of the system's." name:"ca-cert" placeholder:"FILE" env:"PROTOGUARD_CA_CERT"`
	Cert       string      `help:"A PEM client certificate." placeholder:"FILE" and:"cert" env:"PROTOGUARD_CERT"`
	CertKey    string      `help:"Its private key." placeholder:"FILE" and:"cert" env:"PROTOGUARD_CERT_KEY"`
	ServerName string      `help:"The name to expect in the server's certificate." placeholder:"NAME" env:"PROTOGUARD_SERVER_NAME"`
	certAsked  atomic.Bool // the server wanted a client certificate, and there was none
	// transport, if set, takes the place of the flags for TLS.
	transport credentials.TransportCredentials
	// forProxy says that the rules will be enforced, and that the server may be in any language.
	forProxy bool
}

func (s *source) given() bool { return s.Image != "" || s.Server != "" }

// load returns the descriptors, and the services whose rules count. If they are not required and
// cannot be had, it goes on as if no source had been given.
func (s *source) load(ctx context.Context, timeout time.Duration, required bool) (*protoregistry.Files, []string, error) {
	files, services, err := s.read(ctx, timeout)
	if err == nil || required {
		return files, services, err
	}
	if s.given() {
		warn("going on without the rules: " + err.Error())
	}
	s.Image, s.Server, s.policies = "", "", nil
	return &protoregistry.Files{}, nil, nil
}

func (s *source) read(ctx context.Context, timeout time.Duration) (*protoregistry.Files, []string, error) {
	if s.Image != "" && s.Server != "" { // a flag beats the environment
		if s.Image == os.Getenv("PROTOGUARD_IMAGE") && s.Server != os.Getenv("PROTOGUARD_SERVER") {
			s.Image = ""
		} else if s.Server == os.Getenv("PROTOGUARD_SERVER") && s.Image != os.Getenv("PROTOGUARD_IMAGE") {
			s.Server = ""
		}
	}
	var err error
	if s.policies, err = readPolicyFiles(s.PolicyFile); err != nil {
		return nil, nil, err
	}
	switch {
	case !s.given():
		return nil, nil, errors.New("give the rules with --image FILE (from `buf build -o FILE`) or --server HOST:PORT")
	case s.Image != "" && s.Server != "":
		return nil, nil, errors.New("give --image or --server, not both; PROTOGUARD_IMAGE and PROTOGUARD_SERVER count too")
	case s.Server != "":
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		return s.reflect(ctx)
	}
	files, err := readImage(s.Image)
	if err != nil {
		return nil, nil, fmt.Errorf("--image %s: %w", s.Image, err)
	}
	return files, s.Service, nil
}

// link resolves the files' references. A missing import is taken from this program's own
// descriptors, or else as empty. That is enough for an import that only holds options.
func link(files []*descriptorpb.FileDescriptorProto) (*protoregistry.Files, error) {
	set, have := &descriptorpb.FileDescriptorSet{}, map[string]bool{}
	add := func(file *descriptorpb.FileDescriptorProto) {
		if !have[file.GetName()] {
			have[file.GetName()], set.File = true, append(set.File, file)
		}
	}
	for _, file := range files {
		add(file)
	}
	var missing []string
	for i := 0; i < len(set.File); i++ { //nolint:intrange // the list grows
		for _, path := range set.File[i].GetDependency() {
			if builtIn, err := protoregistry.GlobalFiles.FindFileByPath(path); err == nil && !have[path] {
				add(protodesc.ToFileDescriptorProto(builtIn))
			} else if !have[path] {
				missing = append(missing, path)
				add(&descriptorpb.FileDescriptorProto{Name: new(path)})
			}
		}
	}
	sourceinfo.Trim(set.File)
	linked, err := protodesc.NewFiles(set)
	if err != nil && len(missing) > 0 {
		return nil, fmt.Errorf("the imports %q are missing: build without buf's --exclude-imports, or with protoc's --include_imports\n%w", missing, err)
	}
	return linked, err
}

// A typeResolver finds what a google.protobuf.Any holds: among the service's own
// messages, and then among this program's.
type typeResolver struct{ *dynamicpb.Types }

func newTypeResolver(files *protoregistry.Files) typeResolver {
	return typeResolver{dynamicpb.NewTypes(files)}
}

func (r typeResolver) FindMessageByURL(url string) (protoreflect.MessageType, error) {
	if own, err := r.Types.FindMessageByURL(url); err == nil {
		return own, nil
	}
	return protoregistry.GlobalTypes.FindMessageByURL(url)
}
