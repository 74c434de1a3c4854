package doors_test

import (
	"net/http"
	"testing"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

func TestExpressionsSeeHeadersAsTheyArrived(t *testing.T) {
	s := start(t, limit(1, `count_if: "metadata['X-Paid'] == 'yes'"`))
	route := s.route("Call", func(_ http.ResponseWriter, r *http.Request) { r.Header.Del("X-Paid") })
	for _, want := range []int{http.StatusOK, http.StatusTooManyRequests} {
		expect.Equal(t, "the status", serveOnce(route, "/", "192.0.2.1:1", "{}", headers("X-Paid", "yes")).Code, want)
	}
}
