package billing

import (
	"context"
	"testing"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// noticed is how long a running call may take to meet a change.
const noticed = time.Second

func (s *service) grant(id string, units int64) admin.Adjusted {
	s.t.Helper()
	done, err := s.admin().Grant(s.t.Context(), ann("tokens"), admin.Adjustment{ID: id, Units: units, UntilUsed: true})
	expect.NoError(s.t, err)
	return done
}

func (s *service) override(rule string, change admin.Change) {
	s.t.Helper()
	_, _, err := s.admin().SetOverride(s.t.Context(), ann(rule), change)
	expect.NoError(s.t, err)
}

func TestAStreamMeetsANewCount(t *testing.T) {
	t.Parallel()
	open := func(t *testing.T, count int) (*service, *stream) {
		t.Helper()
		t.Parallel()
		st := newStream()
		s := start(t, redistest.Shared(t, "redis"), rig.Methods{"Chat": budget("tokens", `count_from: "int(vars.count)"`, `cost: "4000"`)}, st.handle)
		s.setVar("count", number(count))
		return s, st
	}
	t.Run("an upgrade at the last moment", func(t *testing.T) {
		s, st := open(t, 1000)
		st.open(s)
		expect.NoError(t, st.spend(1000))
		s.setVar("count", "5000")
		expect.NoError(t, st.spend(2000))
		st.close()
		s.wantSum("tokens", 3000)
	})
	t.Run("an upgrade spares a grant", func(t *testing.T) {
		s, st := open(t, 1000)
		s.grant("top-up", 3000)
		st.open(s)
		expect.NoError(t, st.spend(900))
		s.setVar("count", "5000")
		time.Sleep(noticed)
		expect.NoError(t, st.spend(2000))
		st.close()
		expect.Equal(t, "granted", s.usage("tokens").Granted, 3000)
	})
	t.Run("a downgrade", func(t *testing.T) {
		s, st := open(t, 5000)
		st.open(s)
		expect.NoError(t, st.spend(900))
		s.setVar("count", "1000")
		time.Sleep(noticed)
		wantRefusal(t, st.spend(101), "1000 per year")
		expect.NoError(t, st.spend(100))
		st.close()
		s.wantSum("tokens", 1000)
	})
}

func TestAStreamFollowsItsCustomerIntoANewCycle(t *testing.T) {
	t.Parallel()
	st := newStream()
	s := startRecorded(t, redistest.Shared(t, "redis"), rig.Methods{"Chat": `rate_limit: {name: "tokens" key: "user" metered: true cost: "500"
		limit: {count_from: "int(vars.count)" starts_at: "vars.start" resets_at: "vars.end"}}`}, st.handle)
	end := time.Now().Add(240 * time.Hour).Format(time.RFC3339)
	plan := func(count int, began time.Duration) {
		s.setVar("start", time.Now().Add(-began).Format(time.RFC3339))
		s.setVar("end", end)
		s.setVar("count", number(count))
	}
	plan(1000, 100*time.Hour)
	st.open(s)
	expect.NoError(t, st.spend(800))
	plan(5000, 0)
	s.call(1, "Chat", 1000).Is(rig.OK)
	time.Sleep(noticed)
	expect.NoError(t, st.spend(4000))
	wantRefusal(t, st.spend(1), "5000 per")
	st.close()
	billed, _ := s.billed("tokens")
	expect.Equal(t, "billed in both cycles", billed, 5800)
	expect.Equal(t, "used in the second", s.usage("tokens").Used, 5000)
}

func TestARevokedGrantStopsAStreamThatHasReservedIt(t *testing.T) {
	t.Parallel()
	st := newStream()
	s := startRecorded(t, redistest.Shared(t, "redis"), rig.Methods{"Chat": budget("tokens", "count: 0", `cost: "100000"`)}, st.handle)
	s.grant("payment", 100000)
	st.open(s)
	expect.NoError(t, st.spend(1))
	_, err := s.admin().Revoke(t.Context(), ann("tokens"), "payment")
	expect.NoError(t, err)
	spent := int64(1)
	for ; spent < 200 && st.spend(1) == nil; spent++ {
		time.Sleep(noticed / 20)
	}
	wantRefusal(t, st.spend(1), "no credit is left")
	st.close()
	s.wantSum("tokens", spent)
}

func TestABlockStopsARunningStream(t *testing.T) {
	t.Parallel()
	for _, rule := range []string{"tokens", "calls"} {
		t.Run(rule, func(t *testing.T) {
			t.Parallel()
			st := newStream()
			s := start(t, redistest.Shared(t, "redis"),
				rig.Methods{"Chat": budget("tokens", "count: 0", `cost: "4000"`) + `rate_limit: {name: "calls" key: "user" limit: {count: 10 per: "1m"}}`}, st.handle)
			s.grant("top-up", 10_000)
			st.open(s)
			expect.NoError(t, st.spend(1))
			s.override(rule, admin.Change{Counts: []admin.Count{{}}})
			wantRefusal(t, st.spend(1), "allows no calls ("+rule)
			st.close()
			s.call(0, "Chat", 1).Is("COST_EXCEEDS_LIMIT").By(rule)
			s.wantSum("tokens", 1)
		})
	}
}

func TestAnOverrideStopsNoBilling(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]admin.Change{"shadow": {Shadow: true}, "off": {Off: true}} {
		for kind, options := range map[string]string{"metered": "metered: true", "plain": `cost: "request.n"`, "settled": `final_cost: "request.n"`} {
			t.Run(name+" "+kind, func(t *testing.T) {
				t.Parallel()
				s := startRecorded(t, redistest.Shared(t, "redis"),
					rig.Methods{"Chat": `rate_limit: {name: "tokens" key: "user" limit: {count_from: "int(vars.count)" calendar: CALENDAR_YEAR} ` + options + `}`},
					func(ctx context.Context, req *rig.Request) (_ *rig.Response, err error) {
						if kind == "metered" {
							err = interceptor.Spend(ctx, "tokens", req.GetN())
						}
						return &rig.Response{}, err
					})
				s.setVar("count", "100")
				s.grant("top-up", 50)
				s.override("tokens", change)
				for range 3 {
					s.call(0, "Chat", 120).Is(rig.OK)
				}
				s.setVar("count", "down")
				s.call(0, "Chat", 1).Is(rig.OK)
				s.wantSum("tokens", 361)
				expect.Equal(t, "granted", s.usage("tokens").Granted, 0)
			})
		}
	}
}

func TestOverageIsMarkedEverywhere(t *testing.T) {
	t.Parallel()
	rig.EachTopology(t, func(t *testing.T, redis redistest.Endpoint) {
		s := startRecorded(t, redis, rig.Methods{"Chat": budget("tokens", `count: 100 overage_from: "int(vars.count)"`, `cost: "25"`)}, spending("tokens"))
		s.setVar("count", "500")
		s.grant("top-up", 30)
		expect.Equal(t, "outcomes", rig.Flood(20, func(i int) rig.Result { return s.call(i, "Chat", 20) }), rig.Tally{rig.OK: 20})
		s.wantSum("tokens", 400)
		_, reported := s.reported("tokens")
		_, billed := s.billed("tokens")
		quotas, err := s.replicas[1].Guard.Peek(metadata.NewIncomingContext(t.Context(), metadata.Pairs("user", "ann")), rig.FullMethod("Chat"), &rig.Request{})
		expect.NoError(t, err)
		expect.Equal(t, "overage in events, rows and Peek, and what is left", []int64{reported, billed, quotas[0].Overage, quotas[0].OverageLeft}, []int64{270, 270, 270, 230})
		s.call(0, "Chat", 231).Is("RATE_LIMITED")
	})
}

func TestEachThresholdIsAnnouncedOnce(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T, redistest.Endpoint, rig.Methods, rig.Handler, ...interceptor.Option) *service{"alone": start, "with a ledger": startRecorded} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			st := newStream()
			s := start(t, redistest.Shared(t, "redis"), rig.Methods{"Chat": budget("tokens", "count: 1000 notify_at: [100, 50, 80]", `cost: "100"`)}, st.handle)
			st.open(s)
			expect.NoError(t, st.spend(499))
			time.Sleep(2 * noticed)
			expect.Equal(t, "for a reservation", s.announced(), nil)
			expect.NoError(t, st.spend(1))
			expect.Await(t, "the first threshold, in mid-stream", func() bool { return len(s.announced()) > 0 })
			st.close()
			rig.Flood(10, func(i int) rig.Result { return s.call(i, "Chat", 50) })
			for s.call(0, "Chat", 50).Outcome == rig.OK { //nolint:revive // any that the others' reservations kept out
			}
			expect.Equal(t, "announced", s.announced(), []int{50, 80, 100})
		})
	}
}

func TestAnEmptyWalletSaysSo(t *testing.T) {
	t.Parallel()
	st := newStream()
	s := start(t, redistest.Shared(t, "redis"), rig.Methods{"Chat": budget("tokens", "count: 0", "")}, st.handle)
	s.grant("top-up", 10)
	st.open(s)
	wantRefusal(t, st.spend(11), "not enough credit is left (tokens: 10)")
	expect.NoError(t, st.spend(10))
	wantRefusal(t, st.spend(1), "no credit is left (tokens)")
	st.close()
}
