package doors_test

import (
	"net/http"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

const overloaded = "SERVER_OVERLOADED"

// A route decides a rule that reads the request only after the limits that do not.
func TestShedCallIsFree(t *testing.T) {
	for _, place := range []string{`key: "user"`, `priority: "request.n" key: "request.id"`} {
		s := start(t, idempotent+`shed: {name: "gpu" `+place+`} rate_limit: {name: "r" key: "metadata['idempotency-key']" limit: {count: 1 per: "1m"}}`)
		gpu := engine.Of(s.guard).Shedders["gpu"]
		s.each(func(t *testing.T, d door) {
			end := gpu.Pin(0)
			r := d.ask(t, &request{Id: d.name}, key, d.name).is(t, overloaded)
			expect.Equal(t, "the code", r.status.Code(), codes.Unavailable)
			if d.name != "do" && r.field("retry-after") == "" {
				t.Error("no retry-after")
			}
			if d.plain {
				expect.Equal(t, "the status", r.httpStatus, http.StatusServiceUnavailable)
			}
			end()
			d.ask(t, &request{Id: d.name}, key, d.name).is(t, "OK").says(t, d.name)
			expect.Equal(t, "runs", s.ran(d.name), 1)
			expect.Equal(t, "slots in use", gpu.Stats().Running, 0)
		})
	}
}

func TestShedStream(t *testing.T) {
	s := start(t, `shed: {name: "gpu" max: 1 wait: "0s" key: "request.id"}`)
	s.each(func(t *testing.T, d door) {
		if d.stream == nil {
			return
		}
		for method := range streamMethods {
			end := engine.Of(s.guard).Shedders["gpu"].Pin(0)
			d.stream(t.Context(), method, &request{Id: d.name}).is(t, overloaded)
			end()
			d.stream(t.Context(), method, &request{Id: d.name}).is(t, "OK").says(t, d.name)
		}
	})
}
