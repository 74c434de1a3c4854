package doors_test

import (
	"context"
	"strings"
	"testing"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	stored "github.com/protoguard/protoguard/internal/engine/answer"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

// A routeRecords store ends each call with a route's response, as it was stored while
// only the message was fingerprinted: as it still is at the other doors.
type routeRecords struct{ idempotency.Store }

func (s routeRecords) Finish(ctx context.Context, t idempotency.Ticket, end idempotency.Ending) (_ bool, err error) {
	end.Result, err = stored.Answer{FingerprintVersion: t.FingerprintVersion, Header: map[string][]string{
		":status": {"201"}, ":header": {"Location: /7", "Trailer: Checksum"}, ":body": {"created"}, ":trailer": {"Checksum: abc"},
	}}.Encode()
	if err != nil {
		return false, err
	}
	return s.Store.Finish(ctx, t, end)
}

func TestARecordWithTheMessagesFingerprintIsReplayed(t *testing.T) {
	s := start(t, `idempotency: {store: "old"}`, interceptor.WithIdempotencyStore("old", routeRecords{idempotency.NewMemoryStore(idempotency.MemoryOptions{})}))
	s.grpcDoor().ask(t, &request{}, key, "k").is(t, "OK")
	route := s.blind(counting())
	expect.Equal(t, "a retry", send(route, "POST /orders", strings.NewReader("{}"), key, "k"), "201 created")
	s.post(t.Context(), s.listen(route), &request{}, headers(key, "k")).has(t, "location", "/7", "checksum", "abc", "idempotency-replayed", "true")
}
