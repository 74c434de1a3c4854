package examples_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"

	"github.com/protoguard/protoguard/adapter/gateway"
	pb "github.com/protoguard/protoguard/examples/internal/recipesv1"
	"github.com/protoguard/protoguard/interceptor"
)

func newGateway(ctx context.Context, conn *grpc.ClientConn) (http.Handler, error) {
	mux := runtime.NewServeMux(gateway.Options()...)
	return mux, pb.RegisterOrderServiceHandler(ctx, mux, conn)
}

func Example_behindGRPCGateway() {
	s := start(&pb.OrderService_ServiceDesc, &shop{},
		interceptor.WithTrustedProxies(netip.MustParsePrefix("127.0.0.1/32")), // the gateway
	)
	defer s.stop()
	mux := must(newGateway(context.Background(), s.conn))

	post(mux, "203.0.113.7", http.Header{"Idempotency-Key": {"a"}})
	post(mux, "203.0.113.7", http.Header{"Idempotency-Key": {"a"}})
	post(mux, "203.0.113.7", http.Header{"X-Forwarded-For": {"192.0.2.1"}}) // made up
	post(mux, "203.0.113.8", http.Header{})

	// Output:
	// 203.0.113.7: 200, order 1
	// 203.0.113.7: 200, order 1, Idempotency-Replayed: true
	// 203.0.113.7: 429, RATE_LIMITED, Retry-After: 60, RateLimit-Remaining: 0
	// 203.0.113.8: 200, order 2
}

// Whatever a caller writes before the load balancer's hop, they keep their address.
func Example_gatewayBehindALoadBalancer() {
	s := start(&pb.OrderService_ServiceDesc, &shop{},
		interceptor.WithTrustedProxies(netip.MustParsePrefix("127.0.0.1/32"), netip.MustParsePrefix("10.0.8.0/24")),
	)
	defer s.stop()
	mux := must(newGateway(context.Background(), s.conn))

	for range 2 {
		post(mux, "10.0.8.1", http.Header{"X-Forwarded-For": {"203.0.113.7"}, "Idempotency-Key": {`"a"`}})
	}
	for _, lines := range [][]string{
		{"é, 203.0.113.7"},
		{"\xff, 203.0.113.7"},
		{"a\tb,\t203.0.113.7"},
		{"192.0.2.1", "é, 203.0.113.7"},
		{"é, 203.0.113.8"},
	} {
		post(mux, "10.0.8.1", http.Header{"X-Forwarded-For": lines})
	}

	// Output:
	// 10.0.8.1: 200, order 1
	// 10.0.8.1: 200, order 1, Idempotency-Replayed: true
	// 10.0.8.1: 429, RATE_LIMITED, Retry-After: 60, RateLimit-Remaining: 0
	// 10.0.8.1: 429, RATE_LIMITED, Retry-After: 60, RateLimit-Remaining: 0
	// 10.0.8.1: 429, RATE_LIMITED, Retry-After: 60, RateLimit-Remaining: 0
	// 10.0.8.1: 429, RATE_LIMITED, Retry-After: 60, RateLimit-Remaining: 0
	// 10.0.8.1: 200, order 2
}

func Example_gatewayStream() {
	s := start(&pb.OrderService_ServiceDesc, &shop{})
	defer s.stop()
	mux := must(newGateway(context.Background(), s.conn))

	for range 2 {
		w := httptest.NewRecorder()
		mux.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/v1/orders", nil))
		fmt.Printf("%d, Retry-After: %q\n", w.Code, w.Result().Header.Get("Retry-After"))
		s.advance(1500 * time.Millisecond)
	}

	// Output:
	// 200, Retry-After: ""
	// 429, Retry-After: "59"
}

// Do not do this: the gateway would call the handler directly, past all rules.
func Example_gatewayWithoutInterceptors() {
	orders := &shop{}
	s := start(&pb.OrderService_ServiceDesc, orders)
	defer s.stop()
	mux := runtime.NewServeMux(gateway.Options()...)
	if err := pb.RegisterOrderServiceHandlerServer(context.Background(), mux, orders); err != nil {
		panic(err)
	}

	w := httptest.NewRecorder()
	mux.ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/v1/orders", strings.NewReader(`{"item": "tea"}`)))
	var body struct{ Message string }
	if err := json.Unmarshal(w.Body.Bytes(), &body); err != nil {
		panic(err)
	}
	fmt.Println(w.Code, body.Message)
	post(must(newGateway(context.Background(), s.conn)), "203.0.113.7", http.Header{})

	// Output:
	// 500 protoguard: /recipes.v1.OrderService/CreateOrder was registered with Register...HandlerServer, which skips the guard: use Register...Handler, with a connection to the gRPC server
	// 203.0.113.7: 200, order 1
}

// post hands mux a request as its HTTP server would for a client at ip.
func post(mux http.Handler, ip string, header http.Header) {
	r := httptest.NewRequest(http.MethodPost, "/v1/orders", strings.NewReader(`{"item": "tea"}`))
	r.RemoteAddr, r.Header = ip+":40000", header
	w := httptest.NewRecorder()
	mux.ServeHTTP(w, r)

	var body struct {
		Number  int
		Details []struct{ Reason string }
	}
	if err := json.Unmarshal(w.Body.Bytes(), &body); err != nil {
		panic(err)
	}
	fmt.Printf("%s: %d", ip, w.Code)
	if body.Number != 0 {
		fmt.Print(", order ", body.Number)
	}
	for _, detail := range body.Details {
		if detail.Reason != "" {
			fmt.Print(", ", detail.Reason)
		}
	}
	for _, name := range []string{"Retry-After", "RateLimit-Remaining", "Idempotency-Replayed"} {
		if value := w.Result().Header.Get(name); value != "" {
			fmt.Printf(", %s: %s", name, value)
		}
	}
	fmt.Println()
}
