package proxy_test

import (
	"testing"

	"google.golang.org/grpc"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// A rebuiltReflection answers with the file of each symbol alone, as Node's does.
type rebuiltReflection map[string][]byte

func (r rebuiltReflection) ServerReflectionInfo(s grpc.BidiStreamingServer[reflectionpb.ServerReflectionRequest, reflectionpb.ServerReflectionResponse]) error {
	for req, err := s.Recv(); err == nil; req, err = s.Recv() {
		res := new(reflectionpb.ServerReflectionResponse)
		switch file, known := r[req.GetFileContainingSymbol()]; {
		case req.GetFileContainingSymbol() == "":
			res.MessageResponse = &reflectionpb.ServerReflectionResponse_ListServicesResponse{ListServicesResponse: &reflectionpb.ListServiceResponse{
				Service: []*reflectionpb.ServiceResponse{{Name: "test.v1.S"}, {Name: "protoguard.identity.v1.IdentityService"}},
			}}
		case known:
			res.MessageResponse = &reflectionpb.ServerReflectionResponse_FileDescriptorResponse{
				FileDescriptorResponse: &reflectionpb.FileDescriptorResponse{FileDescriptorProto: [][]byte{file}},
			}
		default:
			res.MessageResponse = &reflectionpb.ServerReflectionResponse_ErrorResponse{ErrorResponse: &reflectionpb.ErrorResponse{ErrorCode: 5}}
		}
		_ = s.Send(res) // a failure shows on receiving
	}
	return nil
}

func TestReflectionWithGaps(t *testing.T) {
	t.Parallel()
	const service = `name: "test_v1.proto" package: "test.v1" syntax: "proto3"
		service {name: "S" method {name: "Get" input_type: ".test.v1.M" output_type: ".test.v1.M" options {}}}`
	withField := func(typeName string) string {
		return service + `message_type {name: "M" field {name: "f" number: 99 label: LABEL_OPTIONAL type: TYPE_MESSAGE type_name: "` + typeName + `"}}`
	}
	plain := withField("M")
	policy := proxytest.File(t, "policy.txtpb", []byte(`entry { selector: "test.v1.S.Get" policy { `+oneAnHour+` } }`))
	for name, c := range map[string]struct {
		files   map[string]string
		refusal string
	}{
		"an import of the schema": {map[string]string{"test.v1.S": plain + `dependency: "protoguard/v1/policy.proto"`}, "leave out options"},
		"a loaded schema":         {map[string]string{"test.v1.S": plain, "protoguard.v1.Policy": `name: "protoguard_v1.proto"`}, "leave out options"},
		"an unknown type":         {map[string]string{"test.v1.S": withField("other.v1.Money")}, "other.v1.Money"},
		"a well-known type":       {map[string]string{"test.v1.S": withField("google.protobuf.Duration")}, ""},
		"a broken IdentityService": {map[string]string{
			"test.v1.S": plain, "protoguard.identity.v1.IdentityService": `name: "identity.proto" message_type {name: "A"} message_type {name: "A"}`,
		}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			u, server := newUpstream(t), rebuiltReflection{}
			for symbol, text := range c.files {
				file := new(descriptorpb.FileDescriptorProto)
				expect.NoError(t, prototext.Unmarshal([]byte(text), file))
				encoded, err := proto.Marshal(file)
				expect.NoError(t, err)
				server[symbol] = encoded
			}
			reflectionpb.RegisterServerReflectionServer(u.server, server)
			flags := []string{"--upstream", u.serve(proxytest.Listen(t)), "--policy-file", policy, "--timeout", "1m"}
			if c.refusal != "" {
				contains(t, refusal(t, flags...), c.refusal, "--image")
				return
			}
			client := rig.Dial(t, proxytest.Start(t, binary, flags...).Addr)
			client.Call("Get", &request{}).Is(rig.OK)
			client.Call("Get", &request{}).Is(rig.Limited)
		})
	}
}
