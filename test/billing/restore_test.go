package billing

import (
	"context"
	"testing"
	"time"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

const plainQuota = `rate_limit: {name: "tokens" key: "user" cost: "request.n" limit: {count: 100 calendar: CALENDAR_YEAR} `

func answer(context.Context, *rig.Request) (*rig.Response, error) { return &rig.Response{}, nil }

func TestUsageGrantsAndIDsComeBackToAnEmptyRedis(t *testing.T) {
	t.Parallel()
	redis := redistest.Start(t)
	s := startRecorded(t, redis.Endpoint, rig.Methods{"Chat": plainQuota + "}"}, answer)
	flush := func() { expect.NoError(t, redis.Client(t).FlushAll(t.Context()).Err()) }
	s.grant("top-up", 50)
	s.call(0, "Chat", 1).Is(rig.OK)
	s.call(1, "Chat", 119).Is(rig.OK)

	flush()
	expect.Equal(t, "calls at once on what was left", rig.Flood(40, func(i int) rig.Result { return s.call(i, "Chat", 1) })[rig.OK], 30)
	flush()
	expect.Equal(t, "a top-up that is delivered again", s.grant("top-up", 50).Duplicate, true)
	s.call(1, "Chat", 1).Is("RATE_LIMITED")
	s.wantSum("tokens", 150)

	_, err := s.admin().Refund(t.Context(), ann("tokens"), admin.Adjustment{ID: "refund", Units: 20})
	expect.NoError(t, err)
	s.wantSum("tokens", 130)
	flush()
	expect.Equal(t, "granted after a refund", s.usage("tokens").Granted, 20)
	s.wantSum("tokens", 130)

	_, err = s.admin().Reset(t.Context(), ann("tokens"))
	expect.NoError(t, err)
	flush()
	s.call(0, "Chat", 120).Is(rig.OK)
	billed, _ := s.billed("tokens")
	expect.Equal(t, "billed, since a reset forgives no row", billed, 250)
}

func TestAFailoverThatLosesTheLastWritesIsCorrected(t *testing.T) {
	t.Parallel()
	redis := redistest.Start(t)
	s, client := startRecorded(t, redis.Endpoint, rig.Methods{"Chat": plainQuota + "}"}, answer), redis.Client(t)
	s.call(0, "Chat", 10).Is(rig.OK)
	key := client.Keys(t.Context(), "*:r1:tokens:*").Val()[0]
	replicated := client.Get(t.Context(), key).Val()
	s.grant("top-up", 50)
	s.call(1, "Chat", 130).Is(rig.OK)

	expect.NoError(t, client.Set(t.Context(), key, replicated, time.Hour).Err())
	time.Sleep(noticed) // no failover is faster
	s.call(0, "Chat", 11).Is("RATE_LIMITED")
	s.call(0, "Chat", 10).Is(rig.OK)
	s.wantSum("tokens", 150)
}

func TestAStreamOutlivesAnEmptiedRedis(t *testing.T) {
	t.Parallel()
	redis, st := redistest.Start(t), newStream()
	s := startRecorded(t, redis.Endpoint, rig.Methods{"Chat": budget("tokens", "count: 10000", `cost: "100"`)}, st.handle)
	st.open(s)
	for i := range 40 {
		if expect.NoError(t, st.spend(30)); i%13 == 12 {
			expect.NoError(t, redis.Client(t).FlushAll(t.Context()).Err())
		}
		time.Sleep(50 * time.Millisecond)
	}
	st.close()
	s.wantSum("tokens", 1200)
}

func TestWhatIsServedInAnOutageIsBilledAndCountedOnce(t *testing.T) {
	t.Parallel()
	for _, policy := range []string{"LOCAL", "ALLOW"} {
		t.Run(policy, func(t *testing.T) {
			t.Parallel()
			redis := redistest.Start(t)
			s := startRecorded(t, redis.Endpoint, rig.Methods{"Chat": plainQuota + "on_store_error: ON_STORE_ERROR_" + policy + "}"}, answer,
				interceptor.WithStoreTimeout(250*time.Millisecond))
			served := int64(0)
			call := func() {
				expect.Await(t, "an answer", func() bool { return s.call(0, "Chat", 10).Outcome == rig.OK })
				served += 10
			}
			call()
			redis.Stop(t)
			call()
			call()
			redis.Restart(t) // empty
			expect.Await(t, "Redis", func() bool {
				_, err := s.admin().Usage(t.Context(), ann("tokens"))
				return err == nil
			})
			time.Sleep(noticed) // in which a debt would be repaid too
			s.wantSum("tokens", served)
		})
	}
}

func TestAFirstCallInAnOverduePeriodCountsOnce(t *testing.T) {
	t.Parallel()
	s := startRecorded(t, redistest.Shared(t, "redis"), rig.Methods{
		"Chat": `rate_limit: {name: "tokens" key: "user" cost: "request.n" limit: {count: 100 resets_at: "'2020-01-01T00:00:00Z'"}}`,
	}, answer)
	s.call(0, "Chat", 60).Is(rig.OK)
	s.call(1, "Chat", 40).Is(rig.OK)
	s.wantSum("tokens", 100)
}
