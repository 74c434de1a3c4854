package doors_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
	"github.com/protoguard/protoguard/lock"
)

// eachStream runs a scenario for each kind of stream, through every door that has them all.
func (s *server) eachStream(scenario func(t *testing.T, d door, method string, req *request), except ...string) {
	s.each(func(t *testing.T, d door) {
		for method := range streamMethods {
			t.Run(method, func(t *testing.T) { scenario(t, d, method, &request{Id: d.name + method}) })
		}
	}, append(except, "do", "route", "gateway", "v1-get", "v2-get")...)
}

func TestStreamOpening(t *testing.T) {
	s := start(t, limit(1, `count_if: "status.code == NOT_FOUND"`), interceptor.WithQuotaTrailers())
	s.eachStream(func(t *testing.T, d door, method string, req *request) {
		remaining := "1" // trailers know that the stream did not count
		if d.plain {
			remaining = "0" // headers leave while its unit is reserved
		}
		admitted := d.stream(t.Context(), method, req).is(t, "OK").says(t, req.GetId()).has(t, "ratelimit-remaining", remaining)
		d.stream(t.Context(), method, &request{Id: req.GetId(), N: int64(codes.NotFound)}).is(t, "NotFound")
		refused := d.stream(t.Context(), method, req).is(t, rig.Limited).says(t, "").has(t, "retry-after", "60")
		expect.Equal(t, "details", len(refused.status.Details()), 3)
		if !d.plain {
			refused.has(t, "grpc-retry-pushback-ms", "60000", "protoguard-http", "")
			return
		}
		for _, r := range []result{admitted, refused} {
			expect.Equal(t, "the header", r.header["ratelimit"], []string{`"r/1m";a=0;w=60;r=0;t=60`})
			expect.Equal(t, "the trailer, which the draft forbids", len(r.trailer["ratelimit"]), 0)
		}
	})
}

func TestEachMessage(t *testing.T) {
	start(t, limit(2, "each_message: true")).eachStream(func(t *testing.T, d door, method string, req *request) {
		reqs := []*request{req, req, req}
		if method == "Down" {
			reqs = reqs[:1]
			d.stream(t.Context(), method, req).is(t, "OK")
			d.stream(t.Context(), method, req).is(t, "OK")
		}
		d.stream(t.Context(), method, reqs...).is(t, rig.Limited).has(t, "retry-after", "60").
			says(t, map[string]string{"Both": req.GetId() + req.GetId()}[method])
	})
}

func TestStreamOnReject(t *testing.T) {
	s := start(t, limit(1, `on_reject: "cached"`), interceptor.WithRejectHandler("cached",
		func(context.Context, interceptor.Rejection) (proto.Message, error) {
			return &response{Text: "cached"}, nil
		}))
	s.eachStream(func(t *testing.T, d door, method string, req *request) {
		d.stream(t.Context(), method, req).is(t, "OK").says(t, req.GetId())
		d.stream(t.Context(), method, req).is(t, "OK").says(t, "cached")
	})
}

func TestAStreamThatItsClientLeavesPaysAndUnlocks(t *testing.T) {
	s := start(t, limit(10, "metered: true")+`lock: {name: "l" key: "request.id" wait: "1m"}`)
	spent := make(chan struct{}, 1)
	s.stream = func(ctx context.Context, _ string, stream messages) error {
		req := new(request)
		if err := stream.receive(req); err != nil {
			return err
		}
		if err := interceptor.Spend(ctx, "r", 6); err != nil {
			return err
		}
		if _, ok := lock.Token(ctx, "l"); !ok || len(interceptor.Quotas(ctx)) != 1 {
			t.Error("the handler has no token or no quota")
		}
		spent <- struct{}{}
		<-ctx.Done()
		return ctx.Err()
	}
	s.eachStream(func(t *testing.T, d door, method string, req *request) {
		ctx, leave := context.WithCancel(t.Context())
		go func() {
			<-spent
			leave()
		}()
		d.stream(ctx, method, req).is(t, "Canceled")
		d.stream(t.Context(), method, req).is(t, rig.Limited).has(t, "retry-after", "60")
	}, "proxy") // whose handler cannot call Spend
}

// Otherwise a client could take its answers, send a bad message, and pay for the empty response of an error.
func TestAStreamThatBreaksPaysItsCost(t *testing.T) {
	var charged atomic.Int64
	s := start(t, limit(99, `cost: "6" final_cost: "response.used"`),
		interceptor.WithUsageHook(func(_ context.Context, e interceptor.UsageEvent) { charged.Add(e.Units) }))
	s.stream = func(ctx context.Context, method string, stream messages) error {
		return echo(ctx, method, messages{stream.receive, func(m any) error {
			if res := m.(*response); res.GetText() == "unsendable" {
				res.Text = "\xff"
			}
			return stream.send(m)
		}})
	}
	unreadable := new(request)
	unreadable.ProtoReflect().SetUnknown([]byte{0xff})
	for _, d := range append(s.connectDoors(), s.grpcDoor()) {
		for name, last := range map[string]*request{"receiving": unreadable, "sending": {Id: "unsendable"}} {
			if last == unreadable && strings.HasSuffix(d.name, "-connect") { // whose JSON leaves it out
				continue
			}
			t.Run(d.name+"/"+name, func(t *testing.T) {
				charged.Store(0)
				expect.Equal(t, "the stream failed", d.stream(t.Context(), "Both", &request{Id: t.Name()}, last).status.Err() != nil, true)
				expect.Await(t, "the charge", func() bool { return charged.Load() == 6 })
			})
		}
	}
}

func TestGatewayStream(t *testing.T) {
	// A rule for each message has no quota yet when the stream opens.
	for rule, policies := range map[string]string{"": `"r/1m";q=1;w=60, "all/1h";q=9;w=3600`, "each_message: true": ""} {
		s := start(t, limit(1, rule)+`rate_limit: {name: "all" limit: {count: 9 per: "1h"} `+rule+`}`, interceptor.WithQuotaTrailers())
		url := s.gatewayDoor().url + "/Down"
		r := s.post(t.Context(), url, &request{Id: "tea"}, headers()).
			has(t, "ratelimit-policy", policies, "grpc-metadata-protoguard-http", "", "retry-after", "")
		expect.Equal(t, "the answer", fmt.Sprint(r.httpStatus, strings.Contains(r.text, "tea")), "200 true")
		r = s.post(t.Context(), url, &request{Id: "tea"}, headers()).
			has(t, "retry-after", "60", "ratelimit", `"r/1m";a=0;w=60;r=0;t=60`, "grpc-metadata-protoguard-http", "")
		expect.Equal(t, "the status", r.httpStatus, http.StatusTooManyRequests)
	}
}
