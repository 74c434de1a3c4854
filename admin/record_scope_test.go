package admin_test

import (
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func TestAConstantScopeNeedsNoValue(t *testing.T) {
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		for _, scope := range []string{`"''"`, `"'all'"`, `["'v'", "2"]`} {
			s := newSite(t, client, `idempotency: {key: "request.id" scope: `+scope+`}`)
			expect.NoError(t, errorOf(s.replica().call("A", &request{Id: "1"})))
			expect.NoError(t, errorOf(s.Record(t.Context(), recordOf("1"))))
		}
	})
}
