package proxy_test

import (
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/metadata"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

func TestNoOtherSpellingOfAPathReachesTheUpstream(t *testing.T) {
	t.Parallel()
	f := start(t, rig.Methods{"Pay": oneAnHour}, "--identify", "upstream")
	for _, path := range []string{
		"test.v1.S/Pay", "//test.v1.S/Pay", "/test.v1.S//Pay", "/test.v1.S/Pay/", "/test.v1.S/Pay?x", "/test.v1.S/Pay#x", "/test.v1.S/Pay;x",
		"/test.v1.S/P%61y", "/test.v1.S%2FPay", "/x/../test.v1.S/Pay", "/x/test.v1.S/Pay", "/./test.v1.S/Pay", "/.test.v1.S/Pay", "/test/v1.S/Pay",
		"/test.v1/S.Pay", "/test.v1.S/pay", "/TEST.v1.s/Pay", "/test.v1.S/Pay ", `/test.v1.S\Pay`, "/test.v1.ſ/Pay",
		"/protoguard.identity.v1.IdentityService/Identify", "/protoguard.identity.v1.identityservice/identify",
	} {
		expect.Equal(t, path, finish(open(t, t.Context(), f.Conn, path), &request{}).Code(), codes.Unimplemented)
	}
	expect.Equal(t, "calls that got through", f.calls()+f.asked(), 0)
	for _, path := range []string{"/test.v1.S/Newer", "/other.S/Pay", "/NoPackage/get_it"} {
		expect.Equal(t, path, finish(open(t, t.Context(), f.Conn, path), &request{}).Code(), codes.OK)
	}
}

func TestAMethodThatWouldMissItsServicesRulesIsRefused(t *testing.T) {
	t.Parallel()
	policy := proxytest.File(t, "policy.txtpb", []byte(`
		entry { selector: "test.v1.S.*" policy { rate_limit { name: "r" limit { count: 1 per: "1h" } } } }
		entry { selector: "test.v1.S.Free" policy { disabled: true } }`))
	f := start(t, rig.Methods{"Get": "", "Free": ""}, "--policy-file", policy)
	f.Call("Get", &request{}).Is(rig.OK)
	f.Call("Get", &request{}).Is(rig.Limited)
	f.Call("Free", &request{}).Is(rig.OK)
	f.Call("Newer", &request{}).Is("Unimplemented")
}

func TestTheUpstreamGetsNothingThatTheRulesMightHaveReadOtherwise(t *testing.T) {
	t.Parallel()
	const rule = `rate_limit: {name: "r" key: ["request.id", "metadata['x-api-key']"] limit: {count: 9 per: "1h"}}`
	f := start(t, rig.Methods{"Get": rule, "Stream": rule})
	unreadable := new(request)
	unreadable.ProtoReflect().SetUnknown([]byte{0xff})
	for _, method := range []string{"Get", "Stream"} {
		path := rig.FullMethod(method)
		expect.Equal(t, "two requests", finish(open(t, t.Context(), f.Conn, path), &request{}, &request{Id: "b"}).Code(), codes.Internal)
		expect.Equal(t, "no request", finish(open(t, t.Context(), f.Conn, path)).Code(), codes.Internal)
		expect.Equal(t, "a bad request", finish(open(t, t.Context(), f.Conn, path), unreadable).Code(), codes.Internal)
		asJSON := []grpc.CallOption{grpc.ForceCodecV2(encoding.GetCodecV2("proto")), grpc.CallContentSubtype("json")}
		expect.Equal(t, "another codec", finish(open(t, t.Context(), f.Conn, path, asJSON...), &request{}).Code(), codes.Unimplemented)
		twice := metadata.AppendToOutgoingContext(t.Context(), "x-api-key", "fresh", "x-api-key", "real")
		expect.Equal(t, "a header twice", finish(open(t, twice, f.Conn, path), &request{}).Code(), codes.InvalidArgument)
		expect.Equal(t, "a header that cannot be forwarded", callByFrames(t, f.proxy.Addr, method, "x-api-key", "é"), "3")
	}
	expect.Equal(t, "calls that got through", f.calls(), 0)

	expect.Equal(t, "another such header", callByFrames(t, f.proxy.Addr, "Get", "x-name", "é", "x-name", "e", "x-forwarded-for", "é, 192.0.2.1"), "0")
	expect.Equal(t, "its value", f.header("x-name"), "e")
	expect.Equal(t, "the hops", f.header("x-forwarded-for"), "?, 192.0.2.1, 127.0.0.1")
}
