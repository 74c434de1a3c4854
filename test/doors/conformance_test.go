package doors_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
	"github.com/protoguard/protoguard/lock"
)

const (
	key        = "Idempotency-Key"
	forwarded  = "X-Forwarded-For"
	idempotent = `idempotency: {wait: "0s"}`
	notStored  = "IDEMPOTENCY_RESULT_NOT_STORED"
)

// limit declares a rule that admits count calls a minute for each id.
func limit(count int, more string) string {
	return fmt.Sprintf(`rate_limit: {name: "r" key: "request.id" limit: {count: %d per: "1m"} %s}`, count, more)
}

func TestRefusal(t *testing.T) {
	s := start(t, limit(1, `message: "Später, \"bitte\"\r\nX: y"`))
	s.each(func(t *testing.T, d door) {
		req := &request{Id: d.name}
		d.ask(t, req).is(t, "OK").says(t, d.name).has(t, "ratelimit", "", "ratelimit-limit", "")
		r := d.ask(t, req).is(t, rig.Limited)
		expect.Equal(t, "the code", r.status.Code(), codes.ResourceExhausted)
		expect.Equal(t, "the message", r.status.Message(), "Später, \"bitte\"\r\nX: y")
		expect.Equal(t, "runs", s.ran(d.name), 1)
		if d.name != "route" {
			expect.Equal(t, "details", len(r.status.Details()), 3)
		}
		if d.name == "do" {
			return
		}
		r.has(t, "retry-after", "60", "ratelimit-limit", "1", "ratelimit-remaining", "0", "ratelimit-reset", "60", "x", "")
		if d.plain {
			expect.Equal(t, "the status", r.httpStatus, http.StatusTooManyRequests)
			r.has(t, "ratelimit-policy", `"r/1m";q=1;w=60`, "ratelimit", `"r/1m";a=0;w=60;r=0;t=60`, "grpc-retry-pushback-ms", "")
		} else { // the wait is no shorter than the call's deadline
			r.has(t, "grpc-retry-pushback-ms", "-1", "ratelimit", "", "protoguard-http", "")
		}
	})
}

func TestEveryQuotaIsReported(t *testing.T) {
	s := start(t, `
		rate_limit: {name: "r" key: "request.id" limit: {count: 2 per: "1m"} limit: {count: 9 calendar: CALENDAR_MONTH}}
		rate_limit: {name: "fast" key: "request.id" cost: "request.n + 1" limit: {count: 5 per: "500ms"}}`, interceptor.WithQuotaTrailers())
	s.each(func(t *testing.T, d door) {
		r := d.ask(t, &request{Id: d.name}).is(t, "OK").has(t, "ratelimit-limit", "2", "ratelimit-remaining", "1", "retry-after", "")
		costly := d.ask(t, &request{Id: d.name, N: 5}).is(t, "COST_EXCEEDS_LIMIT").has(t, "retry-after", "", "ratelimit", "")
		if d.plain {
			r.has(t, "ratelimit-policy", `"r/1m";q=2;w=60, "fast/500ms";q=5, "r/month";q=9`,
				"ratelimit", `"r/1m";a=1;w=60;r=1;t=60, "fast/500ms";a=4;w=1;r=4;t=1, "r/month";a=8;w=3600;r=8;t=3600`)
			costly.has(t, "ratelimit-policy", `"fast/500ms";q=5`)
		}
	}, "do")
}

func TestCountIfSeesTheCode(t *testing.T) {
	s := start(t, limit(2, `count_if: "status.code == UNAUTHENTICATED"`))
	s.handle = func(ctx context.Context, req *request, header, trailer metadata.MD) (*response, error) {
		res, err := answer(ctx, req, header, trailer)
		if req.GetPhone() == "status" { // which no door turns into its own error
			err = fmt.Errorf("wrapped: %w", err)
		}
		return res, err
	}
	s.each(func(t *testing.T, d door) {
		for range 3 {
			d.ask(t, &request{Id: d.name}).is(t, "OK")
			d.ask(t, &request{Id: d.name, N: int64(codes.NotFound)}).is(t, "NotFound")
		}
		d.ask(t, &request{Id: d.name, N: int64(codes.Unauthenticated)}).is(t, "Unauthenticated")
		sent := "Unauthenticated"
		if strings.HasPrefix(d.name, "v") {
			sent = "Unknown" // Connect sends no code but its own, and the rule counts it all the same
		}
		d.ask(t, &request{Id: d.name, N: int64(codes.Unauthenticated), Phone: "status"}).is(t, sent)
		d.ask(t, &request{Id: d.name}).is(t, rig.Limited)
	})
}

func TestStoreIfSeesTheCode(t *testing.T) {
	s := start(t, `idempotency: {store_if: "!(status.code in [UNAVAILABLE, ABORTED])"}`)
	s.each(func(t *testing.T, d door) {
		for code, runs := range map[codes.Code]int{codes.OK: 1, codes.NotFound: 1, codes.Internal: 1, codes.Unavailable: 2, codes.Aborted: 2} {
			req := &request{Id: d.name + code.String(), N: int64(code)}
			d.ask(t, req, key, req.GetId()).is(t, code.String()).has(t, "idempotency-replayed", "")
			again := d.ask(t, req, key, req.GetId()).is(t, code.String())
			expect.Equal(t, "runs after "+code.String(), s.ran(req.GetId()), runs)
			expect.Equal(t, "marked as a replay", again.field("idempotency-replayed") == "true", runs == 1 && d.name != "do")
		}
	})
}

func TestErrorsOfVariables(t *testing.T) {
	s := start(t, `rate_limit: {name: "r" key: "vars.plan" limit: {count: 1 per: "1m"}}`,
		interceptor.WithVar("plan", func(_ context.Context, req proto.Message) (string, error) {
			err := status.Error(codes.PermissionDenied, "no plan")
			return "", map[string]error{"grpc": err, "v1": asV1(err), "v2": asV2(err), "plain": errors.New("secret")}[req.(*request).GetId()]
		}))
	s.each(func(t *testing.T, d door) {
		expect.Equal(t, "the message", d.ask(t, &request{Id: "grpc"}).is(t, "PermissionDenied").status.Message(), "no plan")
		d.ask(t, &request{Id: "plain"}).is(t, "RULE_EVALUATION_FAILED")
		if version, _, ok := strings.Cut(d.name, "-"); ok {
			d.ask(t, &request{Id: version}).is(t, "PermissionDenied")
		}
	}, "proxy") // whose vars come from headers alone
}

func TestIdempotencyKey(t *testing.T) {
	s := start(t, `idempotency: {required: true wait: "0s"}`)
	s.each(func(t *testing.T, d door) {
		wantStatus := func(r result, plain, connect int) {
			t.Helper()
			if strings.HasPrefix(d.name, "v") {
				plain = connect // its protocol has one status for each code
			}
			if d.plain {
				expect.Equal(t, "the status", r.httpStatus, plain)
			}
		}
		req := &request{Id: d.name}
		wantStatus(d.ask(t, req).is(t, "IDEMPOTENCY_KEY_MISSING"), 400, 400)
		d.ask(t, req, key, d.name).is(t, "OK")
		wantStatus(d.ask(t, &request{Id: "other"}, key, d.name).is(t, "IDEMPOTENCY_KEY_REUSED"), 422, 400)
		if d.speaksGRPC() { // whose metadata is no structured field
			return
		}
		d.ask(t, req, key, `"`+d.name+`"`).is(t, "OK").says(t, d.name)
		d.ask(t, req, key, `""`).is(t, "IDEMPOTENCY_KEY_MISSING")
		for _, pairs := range [][]string{{key, `"open`}, {key, "a", key, "b"}, {key, "a, b"}, {key, "clé"}} {
			r := d.ask(t, req, pairs...).is(t, "InvalidArgument")
			wantStatus(r, 400, 400)
			expect.Equal(t, "the message names the header", strings.Contains(r.status.Message(), key), true)
		}
		expect.Equal(t, "runs", s.ran(d.name), 1)
	})
}

func TestAKeyThatNoRuleReadsIsNotChecked(t *testing.T) {
	start(t, `idempotency: {key: "request.id"}`).each(func(t *testing.T, d door) {
		d.ask(t, &request{Id: d.name}, key, `"open`).is(t, "OK")
	}, "gateway") // which does not know the rules
}

func TestCaller(t *testing.T) {
	s := start(t, `rate_limit: {name: "r" key: ["client_ip", "metadata['tenant-bin']"] limit: {count: 1 per: "1m"}}`)
	var n atomic.Int32
	first := s.grpcDoor()
	s.each(func(t *testing.T, d door) {
		ip := fmt.Sprint("203.0.113.", n.Add(1))
		first.ask(t, &request{}, forwarded, ip, "Tenant-Bin", "/wA").is(t, "OK")
		d.ask(t, &request{}, forwarded, "192.0.2.1", forwarded, "192.0.2.2, "+ip, "Tenant-Bin", "/wA=").is(t, rig.Limited)
		d.ask(t, &request{}, forwarded, ip, "Tenant-Bin", "/wE").is(t, "OK")
	})
}

// Otherwise all of a door's callers would be anonymous, and get each other's answers.
func TestUsersFunctionsFindTheHeaders(t *testing.T) {
	s := start(t, idempotent+`rate_limit: {name: "r" key: "vars.who" limit: {count: 2 per: "1m"}}`,
		interceptor.WithUser(func(ctx context.Context) string { return rig.Header(ctx, "authorization") }),
		interceptor.WithVar("who", func(ctx context.Context, _ proto.Message) (string, error) {
			return rig.Header(ctx, "authorization"), nil
		}))
	first := s.grpcDoor()
	s.each(func(t *testing.T, d door) {
		req := &request{Id: d.name}
		first.ask(t, req, key, "k", "Authorization", "alice at "+d.name).is(t, "OK")
		d.ask(t, req, key, "k", "Authorization", "bob at "+d.name).is(t, "OK")
		d.ask(t, req, key, "k", "Authorization", "alice at "+d.name)
		d.ask(t, req, "Authorization", "alice at "+d.name).is(t, rig.Limited)
		expect.Equal(t, "runs", s.ran(d.name), 2)
	})
}

func TestUsersFunctionsFindTheHost(t *testing.T) {
	s := start(t, `rate_limit: {name: "r" key: "vars.host" when: "vars.host != '' && vars.host == metadata[':authority']" limit: {count: 0 per: "1m"}}`,
		interceptor.WithVar("host", func(ctx context.Context, _ proto.Message) (string, error) { return rig.Header(ctx, ":authority"), nil }))
	s.each(func(t *testing.T, d door) { d.ask(t, &request{}).is(t, "COST_EXCEEDS_LIMIT") }, "do")
}

func TestHandlersContext(t *testing.T) {
	s := start(t, idempotent+`lock: {name: "l" key: "request.id"}
		rate_limit: {name: "r" key: "client_ip" metered: true limit: {count: 10 per: "1m"}}`)
	s.handle = func(ctx context.Context, req *request, _, _ metadata.MD) (*response, error) {
		if req.GetId() == "peek" {
			quotas, err := s.guard.Peek(ctx, rig.FullMethod("Call"), nil)
			if err != nil {
				return nil, err
			}
			return &response{Text: fmt.Sprint(quotas[0].Remaining)}, nil
		}
		_, locked := lock.Token(ctx, "l")
		return &response{Text: fmt.Sprint(idempotency.Key(ctx), " ", locked, " ", interceptor.Quotas(ctx)[0].Count)}, interceptor.Spend(ctx, "r", req.GetN())
	}
	var n atomic.Int32
	s.each(func(t *testing.T, d door) {
		ip := fmt.Sprint("203.0.113.", n.Add(1))
		d.ask(t, &request{Id: d.name, N: 7}, key, d.name, forwarded, ip).is(t, "OK").says(t, d.name+" true 10")
		d.call(t.Context(), "Free", &request{Id: "peek"}, headers(forwarded, ip)).is(t, "OK").says(t, "3")
		r := d.ask(t, &request{Id: d.name, N: 4}, forwarded, ip).is(t, rig.Limited)
		if d.name != "do" {
			r.has(t, "retry-after", "60")
		}
	}, "proxy") // whose handler gets headers: see test/proxy
}

func TestOnReject(t *testing.T) {
	s := start(t, `idempotency: {on_reject: "same"}`+limit(4, `on_reject: "cached"`),
		interceptor.WithRejectHandler("same", func(_ context.Context, r interceptor.Rejection) (proto.Message, error) { return r.Response, r.Err }),
		interceptor.WithRejectHandler("cached", func(_ context.Context, r interceptor.Rejection) (proto.Message, error) {
			return &response{Text: "cached " + r.Request.(*request).GetId()}, status.Error(codes.Code(r.Request.(*request).GetN()), "instead")
		}))
	s.each(func(t *testing.T, d door) {
		for range 2 {
			d.ask(t, &request{Id: d.name}, key, d.name).is(t, "OK").says(t, d.name)
			d.ask(t, &request{Id: d.name, N: int64(codes.NotFound)}, key, d.name+"-fails").is(t, "NotFound")
		}
		d.ask(t, &request{Id: d.name}).is(t, "OK").says(t, "cached "+d.name).has(t, "grpc-retry-pushback-ms", "")
		d.ask(t, &request{Id: d.name, N: int64(codes.PermissionDenied)}).is(t, "PermissionDenied")
		expect.Equal(t, "runs", s.ran(d.name), 2)
	})
}

func TestPanic(t *testing.T) {
	s := start(t, idempotent+`lock: {name: "l" key: "request.id" wait: "0s"}`)
	s.handle = func(_ context.Context, req *request, _, _ metadata.MD) (*response, error) {
		if req.GetPhone() == "bug" {
			panic("a bug")
		}
		return &response{}, nil
	}
	s.each(func(t *testing.T, d door) {
		req := &request{Id: d.name, Phone: "bug"}
		expect.Equal(t, "the call failed", d.ask(t, req, key, d.name).status.Err() != nil, true)
		d.ask(t, req, key, d.name).is(t, "IDEMPOTENCY_OUTCOME_UNKNOWN")
		d.ask(t, &request{Id: d.name}).is(t, "OK")
	})
}

func TestARetryGetsTheAnswerThatItsCallerLeft(t *testing.T) {
	s := start(t, idempotent+`lock: {name: "l" key: "request.id" wait: "0s"}`)
	release := make(chan struct{})
	s.handle = func(ctx context.Context, req *request, header, trailer metadata.MD) (*response, error) {
		select {
		case <-release:
		case <-t.Context().Done():
		}
		return answer(ctx, req, header, trailer)
	}
	s.each(func(t *testing.T, d door) {
		req := &request{Id: d.name}
		ctx, leave := context.WithCancel(t.Context())
		left := make(chan result, 1)
		go func() { left <- d.call(ctx, "Call", req, headers(key, d.name)) }()
		expect.Await(t, "the handler", func() bool { return s.ran(d.name) == 1 })
		leave()
		if d.name != "do" { // which returns with its handler
			<-left
		}
		r := d.ask(t, req, key, d.name).is(t, "IDEMPOTENCY_IN_PROGRESS")
		if d.plain {
			expect.Equal(t, "the status", r.httpStatus, http.StatusConflict)
		}
		d.ask(t, req).is(t, rig.Busy)
		release <- struct{}{}
		expect.Await(t, "the result", func() bool { return d.ask(t, req, key, d.name).text == d.name })
		expect.Equal(t, "runs", s.ran(d.name), 1)
	})
}
