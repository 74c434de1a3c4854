package doors_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/adapter/gateway"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func serveOnce(h http.Handler, path, from, body string, header http.Header) *httptest.ResponseRecorder {
	r, w := httptest.NewRequest(http.MethodPost, path, strings.NewReader(body)), httptest.NewRecorder()
	r.RemoteAddr, r.Header = from, header
	h.ServeHTTP(w, r)
	return w
}

func TestACallerKeepsItsAddressAtTheGateway(t *testing.T) {
	s := start(t, `rate_limit: {name: "r" key: "client_ip" limit: {count: 1 per: "1m"}}`)
	mux := s.newGateway(runtime.WithLegacyHeaderMatching())
	const client, balancer = "203.0.113.7", "127.0.0.8:4000"
	expect.Equal(t, "the first call", serveOnce(mux, "/Call", client+":4000", "{}", headers()).Code, http.StatusOK)
	for _, c := range []struct {
		from   string
		header http.Header
	}{
		{client + ":4001", headers(forwarded, "192.0.2.1")},
		{client + ":4001", headers("Grpc-Metadata-"+forwarded, "192.0.2.2")},
		{client, headers(forwarded, "192.0.2.3")}, // as middleware leaves it, without a port
		{balancer, headers(forwarded, "é, "+client)},
		{balancer, headers(forwarded, "\xff, "+client)},
		{balancer, headers(forwarded, "a\tb,\t"+client)},
		{balancer, headers(forwarded, "192.0.2.4", forwarded, "é, "+client)},
	} {
		if got := serveOnce(mux, "/Call", c.from, "{}", c.header).Code; got != http.StatusTooManyRequests {
			t.Errorf("from %s with %q: got %d", c.from, c.header, got)
		}
	}
	// A peer that cannot be read is no proxy, so its callers share the gateway's address.
	expect.Equal(t, "from nowhere", serveOnce(mux, "/Call", "tunnel", "{}", headers(forwarded, "192.0.2.5")).Code, http.StatusOK)
	expect.Equal(t, "again", serveOnce(mux, "/Call", "tunnel", "{}", headers(forwarded, "192.0.2.6")).Code, http.StatusTooManyRequests)
}

func TestGatewayWithItsOwnErrorHandler(t *testing.T) {
	s := start(t, idempotent+limit(1, ""))
	mux := s.newGateway(runtime.WithErrorHandler(gateway.ErrorHandler(
		func(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, _ *http.Request, err error) {
			http.Error(w, "ours", runtime.HTTPStatusFromCode(status.Code(err)))
		})))
	serveOnce(mux, "/Call", "", "{}", headers(key, "k"))
	w := serveOnce(mux, "/Call", "", "{}", headers())
	expect.Equal(t, "a refusal", []any{w.Code, w.Header().Get("Retry-After"), w.Body.String()}, []any{429, "60", "ours\n"})
	expect.Equal(t, "a reused key", serveOnce(mux, "/Call", "", `{"id": "b"}`, headers(key, "k")).Code, http.StatusUnprocessableEntity)
}
