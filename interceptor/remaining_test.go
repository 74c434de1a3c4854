package interceptor_test

import (
	"context"
	"fmt"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/ratelimit"
)

const remaining = "ratelimit-remaining"

// useN spends the request's n in five parts, if there is a meter, and reports it as used.
func useN(ctx context.Context, req *request) (*response, error) {
	for range 5 {
		_ = spend(ctx, req.GetN()/5)
	}
	return &response{Used: req.GetN()}, nil
}

func TestWhatRemainsIsAfterTheTrueCost(t *testing.T) {
	eachStore(t, func(t *testing.T, opts func() []interceptor.Option) {
		for _, fields := range []string{
			`final_cost: "response.used"`, `cost: "0" final_cost: "response.used"`, `cost: "240" final_cost: "response.used"`,
			`metered: true`, `metered: true cost: "100"`, `metered: true cost: "300"`, `metered: true cost: "500"`,
		} {
			t.Run(fields, func(t *testing.T) {
				r := start(t, limit("tokens", fields+` limit: {count: 500, calendar: CALENDAR_YEAR}`)+byID, append(opts(), interceptor.WithQuotaTrailers())...)
				r.handle = useN
				r.call(&request{Id: "a", N: 250}).ok().trails(remaining, "250", "ratelimit-limit", "500")
				r.call(&request{Id: "b", N: 0}).ok().trails(remaining, "250")
				r.call(&request{Id: "c", N: 10}).ok().trails(remaining, "240")
				r.call(&request{Id: "d", N: 240}).ok().trails(remaining, "0")
			})
		}
	})
}

func TestWhatRemainsAfterARefundOrAnOverrun(t *testing.T) {
	for algorithm, reset := range map[string]string{"FIXED_WINDOW": "100", "TOKEN_BUCKET": "30"} {
		r := start(t, limit("a", `cost: "5" count_if: "response.used > 0" final_cost: "response.used" limit: {count: 10, per: "100s"} algorithm: ALGORITHM_`+algorithm),
			interceptor.WithQuotaTrailers())
		r.handle = useN
		r.call(&request{}).ok().trails(remaining, "10", "ratelimit-reset", "0")
		r.call(&request{N: 3}).ok().trails(remaining, "7", "ratelimit-reset", reset)
		r.call(&request{N: 99}).ok().trails(remaining, "0")
	}
}

func TestWhatRemainsTakesNoOperation(t *testing.T) {
	for _, fields := range []string{`final_cost: "response.used"`, `metered: true`} {
		uses := func(opts ...interceptor.Option) int64 {
			own := &countingStore{Store: ratelimit.NewMemoryStore(ratelimit.MemoryOptions{})}
			r := start(t, limit("tokens", `store: "own" cost: "20" `+fields+plenty), append(opts, interceptor.WithRateLimitStore("own", own))...)
			r.handle = useN
			r.call(&request{N: 50}).ok()
			return own.uses.Load()
		}
		expect.Equal(t, fields, uses(interceptor.WithQuotaTrailers()), uses())
	}
}

// A client could otherwise take its answers, and then provoke an error to pay less for them.
func TestAStreamPaysForItsLastTotal(t *testing.T) {
	for last, code := range map[string]codes.Code{"ok": codes.OK, "fail": codes.Unknown, "refuse": codes.ResourceExhausted} {
		r := rig{
			service: rpc(bidiStream, limit("tokens", `cost: "4" final_cost: "response.used" limit: {count: 100, per: "1m"}`)+
				limit("each", `each_message: true when: "request.id == 'refuse'" limit: {count: 0, per: "1m"}`)),
			opts: []interceptor.Option{interceptor.WithQuotaTrailers()},
			stream: func(s grpc.ServerStream) error {
				_ = s.SendMsg(&response{Used: 30})
				req := &request{}
				if err := s.RecvMsg(req); err != nil || req.GetId() == "ok" {
					return err
				}
				return fmt.Errorf("cannot %s", req.GetId())
			},
		}.start(t)
		got := r.converse(&request{Id: last}).fails(code)
		expect.Equal(t, last, r.used("tokens"), 30)
		if last != "refuse" {
			got.trails(remaining, "70")
		}
	}
}
