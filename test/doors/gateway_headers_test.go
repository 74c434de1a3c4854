package doors_test

import (
	"context"
	"net/http"
	"strings"
	"testing"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/adapter/gateway"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

func once(expression string) string {
	return `rate_limit: {name: "r" key: "` + expression + `" limit: {count: 1 per: "1m"}}`
}

// statuses sends a request for each value of a header.
func statuses(mux http.Handler, path, header string, values ...string) (codes []int) {
	for _, value := range values {
		codes = append(codes, serveOnce(mux, path, "203.0.113.7:1", "{}", headers(header, value)).Code)
	}
	return codes
}

func TestHeadersThatRulesReadPassTheGateway(t *testing.T) {
	for _, header := range []string{"X-Api-Key", "X-Request-Id", "Authorization", "Cookie", "User-Agent", "Origin", "X-Tenant"} {
		read := func(ctx context.Context) string {
			return strings.Join(metadata.ValueFromIncomingContext(ctx, header), "+")
		}
		for _, expression := range []string{"metadata['" + header + "']", "user", "vars.v"} {
			s := start(t, once(expression), interceptor.WithUser(read),
				interceptor.WithVar("v", func(ctx context.Context, _ proto.Message) (string, error) { return read(ctx), nil }))
			mux := s.newGateway()
			if header == "X-Tenant" {
				mux = s.newGateway(gateway.WithHeaders(" x-TENANT "))
			}
			expect.Equal(t, header+" in "+expression, statuses(mux, "/Call", header, "a", "b", "a"), []int{200, 200, 429})
			expect.Equal(t, "on a stream", statuses(mux, "/Down", header, "a", "b", "a"), []int{200, 200, 429})
			if header != "User-Agent" { // which gRPC's client sets itself
				s.grpcDoor().ask(t, &request{}, header, "b").is(t, "RATE_LIMITED")
			}
		}
	}
}

func TestARequestIDIsAKeyAtTheGateway(t *testing.T) {
	s := start(t, `idempotency: {key: "metadata['x-request-id']" scope: "metadata['x-api-key']"}`)
	mux := s.newGateway()
	for _, apiKey := range []string{"a", "a", "b"} {
		serveOnce(mux, "/Call", "", "{}", headers("X-Request-Id", "1", "X-Api-Key", apiKey))
	}
	expect.Equal(t, "runs", s.ran(""), 2)
}

func TestAHeaderThatTheGatewayDropsEndsTheCall(t *testing.T) {
	s := start(t, once("metadata['X-Tenant'] + metadata['x-api-key']")+
		`rate_limit: {name: "s" shadow: true key: "metadata['x-trial']" limit: {count: 1 per: "1m"}}`)
	mux := s.newGateway()
	for _, path := range []string{"/Call", "/Down"} {
		w := serveOnce(mux, path, "", "{}", headers("X-Tenant", "a"))
		expect.Equal(t, path, []any{w.Code, strings.Contains(w.Body.String(), `gateway.WithHeaders(\"x-tenant\")`)}, []any{400, true})
	}
	expect.Equal(t, "a value that gRPC cannot carry", statuses(mux, "/Call", "X-Api-Key", "é"), []int{400})
	expect.Equal(t, "runs", s.ran(""), 0)
	expect.Equal(t, "a method without rules", statuses(mux, "/Free", "X-Tenant", "a"), []int{200})
	expect.Equal(t, "a shadow rule's header", statuses(mux, "/Call", "X-Trial", "a"), []int{200})
}

func TestAHeaderThatARuleOnlyLooksForMustPassTheGatewayToo(t *testing.T) {
	s := start(t, `rate_limit: {name: "r" when: "'x-bulk' in metadata" limit: {count: 1 per: "1m"}}`)
	expect.Equal(t, "dropped", statuses(s.newGateway(), "/Call", "X-Bulk", "yes"), []int{400})
	expect.Equal(t, "passed on", statuses(s.newGateway(gateway.WithHeaders("X-Bulk")), "/Call", "X-Bulk", "yes", "yes"), []int{200, 429})
}

func TestACallerCannotWriteWhatTheGatewayVouchesFor(t *testing.T) {
	s := start(t, once("user + metadata['x-api-key']"),
		interceptor.WithUser(func(ctx context.Context) string { return rig.Header(ctx, "x-user") }))
	s.handle = func(ctx context.Context, _ *request, _, _ metadata.MD) (*response, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		expect.Equal(t, "the handler's metadata", [][]string{md["x-user"], md["x-api-key"]}, [][]string{nil, {"ours"}})
		return &response{}, nil
	}
	mux := s.newGateway(runtime.WithMetadata(func(context.Context, *http.Request) metadata.MD { return metadata.Pairs("x-api-key", "ours") }))
	expect.Equal(t, "another user", statuses(mux, "/Call", "X-User", "alice", "bob"), []int{200, 429})
	expect.Equal(t, "another key", statuses(mux, "/Call", "X-Api-Key", "theirs"), []int{429})
}

func TestWithHeadersRefusesWhatIsNoName(t *testing.T) {
	for _, name := range []string{"", "X-Tenant:", "X-A, X-B", "Connection"} {
		func() {
			defer func() { expect.Equal(t, "a panic for "+name, recover() != nil, true) }()
			gateway.WithHeaders(name)
		}()
	}
}

func TestTheGatewayLetsOtherPanicsTravelOn(t *testing.T) {
	mux := start(t, limit(1, "")).newGateway(runtime.WithMetadata(func(context.Context, *http.Request) metadata.MD { panic(http.ErrAbortHandler) }))
	defer func() { expect.Equal(t, "the panic", recover(), any(http.ErrAbortHandler)) }()
	serveOnce(mux, "/Call", "", "{}", headers())
}
