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

func TestOverageIsBilledThroughAnOutage(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ before, spent, recorded, overage int64 }{
		"spent from a reservation": {before: 1500, spent: 40, overage: 540},
		"recorded":                 {before: 1500, recorded: 777, overage: 1277},
		"across the count's end":   {before: 950, spent: 40, recorded: 777, overage: 767},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			proxy := redistest.NewProxy(t, redistest.Shared(t, "redis").Addrs[0])
			began, down := make(chan struct{}), make(chan struct{})
			s := startRecorded(t, redistest.Endpoint{Addrs: []string{proxy.Addr}}, rig.Methods{"Chat": budget("tokens", `count: 1000 overage_from: "5000"`, `cost: "100"`)},
				func(ctx context.Context, req *rig.Request) (*rig.Response, error) {
					if req.GetN() > 0 {
						return &rig.Response{}, interceptor.Spend(ctx, "tokens", req.GetN())
					}
					close(began)
					<-down
					expect.NoError(t, interceptor.Spend(ctx, "tokens", c.spent))
					return &rig.Response{}, interceptor.RecordUsage(ctx, map[string]int64{"tokens": c.recorded})
				}, interceptor.WithStoreTimeout(250*time.Millisecond))
			s.call(1, "Chat", c.before).Is(rig.OK)
			ended := s.replicas[0].Go("Chat", &rig.Request{}, "user", "ann")
			<-began
			proxy.Refuse()
			close(down)
			ended().Is(rig.OK)
			proxy.Restore()

			expect.Await(t, "Redis to have it all, without a call or a look that would restore the key", func() bool {
				check, err := s.admin().CheckLedger(t.Context(), admin.Target{})
				return err == nil && check.Compared == 1 && len(check.Differences) == 0
			})
			s.wantSum("tokens", c.before+c.spent+c.recorded)
			_, reported := s.reported("tokens")
			_, billed := s.billed("tokens")
			expect.Equal(t, "overage counted, reported and billed", []int64{s.usage("tokens").Overage, reported, billed}, []int64{c.overage, c.overage, c.overage})
		})
	}
}
