package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	identityv1 "github.com/protoguard/protoguard/proto/protoguard/identity/v1"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
	"github.com/protoguard/protoguard/rules"
)

var errReflection = errors.New("cannot read the rules by reflection")

// reflect returns the server's descriptors, and the services that they cover.
func (s *source) reflect(ctx context.Context) (*protoregistry.Files, []string, error) {
	for _, header := range s.Header {
		name, value, ok := strings.Cut(header, ":")
		if !ok {
			return nil, nil, errors.New("--header takes 'name: value'") // without the text, which may be a secret
		}
		ctx = metadata.AppendToOutgoingContext(ctx, strings.TrimSpace(name), strings.TrimSpace(value))
	}
	transport, err := s.credentials()
	if err != nil {
		return nil, nil, err
	}
	conn, err := grpc.NewClient(strings.TrimSpace(s.Server), grpc.WithTransportCredentials(transport),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxDescriptorBytes)))
	if err != nil {
		return nil, nil, fmt.Errorf("--server: %w", err)
	}
	defer conn.Close()

	r := reflector{services: map[string]bool{}, forProxy: s.forProxy}
	var services []string
	if r.stream, err = reflectionpb.NewServerReflectionClient(conn).ServerReflectionInfo(ctx); err == nil {
		services, err = r.fetchServices(s.Service, s.policies)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("%w from %s: %s%s", errReflection, s.Server, status.Convert(err).Message(), s.advice(err))
	}
	stripped := s.forProxy && r.optionsStripped()
	// Otherwise the server would log a cancelled call.
	_ = r.stream.CloseSend()
	_, _ = r.stream.Recv()
	if stripped {
		return nil, nil, errStripped
	}
	files, err := linkReflected(r.files)
	return files, services, err
}

func (s *source) advice(err error) string {
	switch code := status.Code(err); {
	case code == codes.Unimplemented:
		return "\nthe server has no reflection service: use --image"
	case code == codes.Unauthenticated || code == codes.PermissionDenied:
		return "\npass credentials with -H 'authorization: Bearer ...'"
	case s.certAsked.Load():
		return "\nthe server asks for a client certificate: give --cert and --cert-key"
	case !s.Plaintext && strings.Contains(err.Error(), "does not look like a TLS handshake"):
		return "\nthe server does not speak TLS: add --plaintext"
	}
	return ""
}

func (s *source) credentials() (credentials.TransportCredentials, error) {
	if s.transport != nil {
		return s.transport, nil
	}
	if s.Plaintext && s.CACert+s.Cert+s.ServerName != "" {
		return nil, errors.New("--ca-cert, --cert and --server-name are for TLS, which --plaintext turns off")
	}
	if s.Plaintext {
		return insecure.NewCredentials(), nil
	}
	config := &tls.Config{ServerName: s.ServerName}
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		if len(config.Certificates) == 0 { // under TLS 1.3, the server's refusal often reads as a broken connection
			s.certAsked.Store(true)
			return &tls.Certificate{}, nil
		}
		return &config.Certificates[0], nil
	}
	if s.CACert != "" {
		pem, err := os.ReadFile(s.CACert)
		if err != nil {
			return nil, fmt.Errorf("--ca-cert: %w", err)
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("--ca-cert: %s holds no PEM certificate", s.CACert)
		}
	}
	if s.Cert != "" {
		certificate, err := tls.LoadX509KeyPair(s.Cert, s.CertKey)
		if err != nil {
			return nil, fmt.Errorf("--cert: %w", err)
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return credentials.NewTLS(config), nil
}

// A reflector collects files. With each, a server sends the imports not yet sent.
type reflector struct {
	stream reflectionpb.ServerReflection_ServerReflectionInfoClient
	files  []*descriptorpb.FileDescriptorProto
	// services holds the names in files, since a server would send a whole file
	// again for each of its services.
	services map[string]bool
	forProxy bool
}

// fetchServices fetches the named services or else all, those that the policy files
// name, and those that they extend.
func (r *reflector) fetchServices(names []string, policies []rules.PolicyFile) ([]string, error) {
	symbols := names
	if len(names) == 0 {
		reply, err := r.roundTrip(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}})
		if err != nil {
			return nil, err
		}
		for _, service := range reply.GetListServicesResponse().GetService() {
			if !r.forProxy || service.GetName() != identityv1.IdentityService_ServiceDesc.ServiceName { // callers cannot reach it
				symbols = append(symbols, service.GetName())
			}
		}
	}
	var found []string
	for _, symbol := range symbols {
		if err := r.fetch(symbol); status.Code(err) == codes.NotFound && len(names) == 0 {
			warn(fmt.Sprintf("the server has no descriptor for %q, so its rules are not known", symbol))
			continue
		} else if err != nil {
			return nil, fmt.Errorf("%s: %w", symbol, err)
		}
		found = append(found, symbol)
	}

	// Neither a base nor an entry's service need be served, or even imported. The
	// compiler reports a missing one.
	requested := map[string]bool{"": true}
	try := func(name string) error {
		if name = strings.TrimPrefix(strings.TrimSpace(name), "."); requested[name] {
			return nil
		}
		requested[name] = true
		if err := r.fetch(name); status.Code(err) != codes.NotFound {
			return err
		}
		return nil
	}
	selected, extended := namedServices(policies)
	for _, name := range slices.Concat(selected, extended) {
		if err := try(name); err != nil {
			return nil, err
		}
	}
	for _, name := range selected {
		if r.services[name] && len(names) == 0 {
			found = append(found, name)
		}
	}
	for i := 0; i < len(r.files); i++ { //nolint:intrange // the list grows
		for _, service := range r.files[i].GetService() {
			policy, _ := proto.GetExtension(service.GetOptions(), protoguardv1.E_Service).(*protoguardv1.Policy)
			if err := try(policy.GetExtends()); err != nil {
				return nil, err
			}
		}
	}
	return found, nil
}

func (r *reflector) fetch(symbol string) error {
	if r.services[symbol] {
		return nil
	}
	reply, err := r.roundTrip(&reflectionpb.ServerReflectionRequest{
		MessageRequest: &reflectionpb.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: symbol},
	})
	for _, encoded := range reply.GetFileDescriptorResponse().GetFileDescriptorProto() {
		file := &descriptorpb.FileDescriptorProto{}
		if err := proto.Unmarshal(encoded, file); err != nil {
			return err
		}
		r.files = append(r.files, file)
		for _, service := range file.GetService() {
			r.services[string(protoreflect.FullName(file.GetPackage()).Append(protoreflect.Name(service.GetName())))] = true
		}
	}
	return err
}

func (r *reflector) roundTrip(request *reflectionpb.ServerReflectionRequest) (*reflectionpb.ServerReflectionResponse, error) {
	if err := r.stream.Send(request); err != nil && !errors.Is(err, io.EOF) { // after EOF, Recv has the cause
		return nil, err
	}
	reply, err := r.stream.Recv()
	if refusal := reply.GetErrorResponse(); refusal != nil {
		return nil, status.Error(codes.Code(refusal.GetErrorCode()), refusal.GetErrorMessage())
	}
	return reply, err
}
