package doors_test

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/adapter/nethttp"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

const (
	perIP   = `rate_limit: {name: "ip" key: "client_ip" limit: {count: 3 per: "1m"}}`
	limited = "429 " + rig.Limited
)

// webhook takes the body as the request's id, unless it is "forged" or "garbled".
func (s *server) webhook() http.Handler {
	guarded, err := nethttp.Middleware(s.guard, call, func(r *http.Request) (proto.Message, error) {
		body, err := io.ReadAll(r.Body)
		switch string(body) {
		case "forged":
			err = status.Error(codes.Unauthenticated, "wrong signature")
		case "garbled":
			err = io.ErrUnexpectedEOF
		}
		return &request{Id: string(body)}, err
	})
	expect.NoError(s.t, err)
	return guarded(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
}

func TestLimitsAndTheRequestsBuilder(t *testing.T) {
	const (
		failures = `rate_limit: {name: "failures" key: "client_ip" count_if: "status.code == UNAUTHENTICATED" limit: {count: 2 per: "1m"}}`
		quota    = `rate_limit: {name: "quota" key: "client_ip" limit: {count: 1 calendar: CALENDAR_MONTH}}`
	)
	// A body that ends in "!" must not be read.
	for name, c := range map[string]struct{ policy, bodies, want string }{
		"bad requests count":         {perIP, "forged garbled a b!", "401 400 200 429"},
		"beside a rule on request":   {perIP + limit(1, ""), "forged a garbled b!", "401 200 400 429"},
		"a refusal by that refunds":  {perIP + limit(1, ""), "a a a b c d!", "200 429 429 200 200 429"},
		"the same with idempotency":  {idempotent + perIP + limit(1, ""), "a a a b c d!", "200 429 429 200 200 429"},
		"count_if sees the code":     {failures, "garbled a forged garbled forged a!", "400 200 401 400 401 429"},
		"also after the key":         {idempotent + failures, "garbled a forged forged forged a", "400 200 401 401 429 429"},
		"count_if on request":        {perIP + limit(1, `count_if: "request.id == 'a'"`), "b b a", "200 200 200"},
		"a quota needs the handler":  {quota, "forged forged a b!", "401 401 200 429"},
		"the same beside attempts":   {quota + perIP, "forged a b!", "401 200 429"},
		"the same with a key's rule": {idempotent + quota, "forged forged a b", "401 401 200 429"},
	} {
		route := start(t, c.policy).webhook()
		var got []string
		for text := range strings.FieldsSeq(c.bodies) {
			body := strings.NewReader(text)
			got = append(got, send(route, "POST /", body)[:3])
			expect.Equal(t, name+": "+text+" is left unread", body.Len() == len(text), strings.HasSuffix(text, "!"))
		}
		expect.Equal(t, name, strings.Join(got, " "), c.want)
	}
}

func TestARefusedUploadWithAKeyIsNotRead(t *testing.T) {
	route := start(t, idempotent+limit(1, "")).blind(counting())
	send(route, "POST /", nil)
	body := strings.NewReader("upload")
	expect.Equal(t, "the answer", send(route, "POST /", body, key, "k"), limited)
	expect.Equal(t, "what is left", body.Len(), len("upload"))
}

func TestOnRejectGetsTheRequestOfAnEarlyRefusal(t *testing.T) {
	route := start(t, `rate_limit: {name: "ip" key: "client_ip" on_reject: "cached" limit: {count: 1 per: "1m"}}`,
		interceptor.WithRejectHandler("cached", func(_ context.Context, r interceptor.Rejection) (proto.Message, error) {
			return &response{Text: r.Request.(*request).GetId()}, nil
		})).webhook()
	send(route, "POST /", strings.NewReader("a"))
	expect.Equal(t, "a good request", textOf(send(route, "POST /", strings.NewReader("b"))[4:]), "b")
	expect.Equal(t, "a forged one", send(route, "POST /", strings.NewReader("forged")), limited)
}

func TestBothPartsOfAdmissionAreReportedAndBilled(t *testing.T) {
	billed := map[string]int64{}
	route := start(t, `
		rate_limit: {name: "before" key: "client_ip" limit: {count: 9 calendar: CALENDAR_MONTH}}
		rate_limit: {name: "after" key: "request.id" cost: "5" final_cost: "2" limit: {count: 7 calendar: CALENDAR_MONTH}}`,
		interceptor.WithQuotaTrailers(),
		interceptor.WithUsageHook(func(_ context.Context, e interceptor.UsageEvent) { billed[e.Rule] += e.Units })).webhook()
	for _, body := range []string{"forged", "a", "a", "a"} { // the last is refused
		serveOnce(route, "/", "", body, headers())
	}
	expect.Equal(t, "the units", billed, map[string]int64{"before": 2, "after": 4})
	report := serveOnce(route, "/", "", "b", headers()).Header().Get("RateLimit")
	expect.Equal(t, report, strings.Contains(report, `"before/month";a=6`) && strings.Contains(report, `"after/month"`), true)
}
