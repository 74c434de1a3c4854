package interop_test

import (
	"context"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/interop"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

const plenty = `name: "r" limit { count: 1000000000 per: "1h" }`

func entry(method, policy string) string {
	return `entry { selector: "grpc.testing.TestService.` + method + `" policy { ` + policy + ` } }`
}

// policies send the cases along each of the proxy's ways. No rule refuses a call.
var policies = map[string]string{
	"without rules": entry("CacheableUnaryCall", `rate_limit { `+plenty+` }`),
	"counted":       entry("*", `rate_limit { `+plenty+` }`),
	"decoded": entry("EmptyCall", `lock { name: "l" }`) +
		entry("UnaryCall", `idempotency { key: "request" scope: "''" } rate_limit { `+plenty+` final_cost: "size(response.payload.body)" }`) +
		entry("StreamingInputCall", `rate_limit { `+plenty+` each_message: true cost: "size(request.payload.body)" }`) +
		entry("StreamingOutputCall", `rate_limit { `+plenty+` key: "request.response_type" metered: true spend: "size(response.payload.body)" }`) +
		entry("FullDuplexCall", `lock { name: "room" permits: 10 } rate_limit { `+plenty+` each_message: true cost: "size(request.payload.body)" }`),
}

// These are all the cases that need neither Google's credentials nor a load balancer.
var cases = map[string]func(context.Context, testpb.TestServiceClient, ...grpc.CallOption){
	"empty_unary":                 interop.DoEmptyUnaryCall,
	"large_unary":                 interop.DoLargeUnaryCall,
	"client_streaming":            interop.DoClientStreaming,
	"server_streaming":            interop.DoServerStreaming,
	"ping_pong":                   interop.DoPingPong,
	"empty_stream":                interop.DoEmptyStream,
	"timeout_on_sleeping_server":  interop.DoTimeoutOnSleepingServer,
	"cancel_after_begin":          interop.DoCancelAfterBegin,
	"cancel_after_first_response": interop.DoCancelAfterFirstResponse,
	"custom_metadata":             interop.DoCustomMetadata,
	"status_code_and_message":     interop.DoStatusCodeAndMessage,
	"special_status_message":      interop.DoSpecialStatusMessage,
}

// A case that fails prints why, and ends the process.
func TestInterop(t *testing.T) {
	binary, err := proxytest.Build("../..", t.TempDir())
	expect.NoError(t, err)
	image, err := proto.Marshal(&descriptorpb.FileDescriptorSet{File: []*descriptorpb.FileDescriptorProto{
		protodesc.ToFileDescriptorProto(testpb.File_grpc_testing_empty_proto),
		protodesc.ToFileDescriptorProto(testpb.File_grpc_testing_messages_proto),
		protodesc.ToFileDescriptorProto(testpb.File_grpc_testing_test_proto),
	}})
	expect.NoError(t, err)
	server, listener := grpc.NewServer(), proxytest.Listen(t)
	testpb.RegisterTestServiceServer(server, interop.NewTestServer())
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	for way, policy := range policies {
		t.Run(way, func(t *testing.T) {
			p := proxytest.Start(t, binary, "--upstream", listener.Addr().String(),
				"--image", proxytest.File(t, "rules.binpb", image), "--policy-file", proxytest.File(t, "policy.txtpb", []byte(policy)))
			p.AwaitReady()
			conn := rig.Dial(t, p.Addr).Conn
			ctx, cancel := context.WithTimeout(t.Context(), 4*expect.Timeout)
			defer cancel()
			for name, run := range cases {
				t.Run(name, func(*testing.T) {
					run(ctx, testpb.NewTestServiceClient(conn))
					run(ctx, testpb.NewTestServiceClient(conn), grpc.UseCompressor(gzip.Name))
				})
			}
			t.Run("unimplemented_method", func(*testing.T) { interop.DoUnimplementedMethod(ctx, conn) })
			t.Run("unimplemented_service", func(*testing.T) { interop.DoUnimplementedService(ctx, testpb.NewUnimplementedServiceClient(conn)) })

			metrics, err := p.Get("/metrics")
			expect.NoError(t, err)
			expect.Equal(t, "rules have seen the calls", strings.Contains(metrics, `result="allowed"`), way != "without rules")
		})
	}
}
