package doors_test

import (
	"context"
	"testing"

	"google.golang.org/grpc/metadata"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

func TestEveryDoorReportsWhatWasSpent(t *testing.T) {
	for _, idempotency := range []string{"", `idempotency: {key: "request.id" scope: "'all'" when: "request.n == 1"}`} {
		s := start(t, limit(500, `metered: true cost: "10"`)+idempotency, interceptor.WithQuotaTrailers())
		s.handle = func(ctx context.Context, _ *request, _, _ metadata.MD) (*response, error) {
			return &response{}, interceptor.Spend(ctx, "r", 250)
		}
		s.each(func(t *testing.T, d door) {
			d.ask(t, &request{Id: t.Name(), N: 1}).is(t, rig.OK).has(t, "ratelimit-remaining", "250")
			d.ask(t, &request{Id: t.Name()}).is(t, rig.OK).has(t, "ratelimit-remaining", "0")
		}, "do", "proxy") // whose handler cannot call Spend
	}
}
