package doors_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/protoguard/protoguard/adapter/nethttp"
	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

const outcomeUnknown = "IDEMPOTENCY_OUTCOME_UNKNOWN"

// startAnonymous is a guard that stands before authentication. Its handler opens a session.
func startAnonymous(t *testing.T, policy string) *server {
	t.Helper()
	s := start(t, policy, interceptor.WithUser(func(context.Context) string { return "" }))
	s.handle = func(_ context.Context, req *request, header, _ metadata.MD) (*response, error) {
		header.Set("set-cookie", "session=first")
		return &response{Text: req.GetId()}, nil
	}
	return s
}

func (r result) hasCookie() bool {
	return r.field("set-cookie") != "" || r.field("grpc-metadata-set-cookie") != ""
}

func TestOtherCredentialsGetNoAnswerUnderAnEmptyScope(t *testing.T) {
	s := startAnonymous(t, idempotent)
	s.each(func(t *testing.T, d door) {
		for _, name := range []string{"Authorization", "Cookie", "X-Api-Key", "X-Session-Id"} {
			if d.name == "gateway" && name == "X-Session-Id" {
				continue // it reaches neither the guard nor the handler
			}
			req := &request{Id: d.name + name}
			d.ask(t, req, key, req.GetId(), name, "a=1").is(t, "OK")
			for _, other := range [][]string{{name, "a=2"}, nil} {
				got := d.ask(t, req, append(other, key, req.GetId())...).is(t, outcomeUnknown).says(t, "")
				expect.Equal(t, "another's cookie", got.hasCookie(), false)
			}
			d.ask(t, req, key, req.GetId(), name, "a=1", "Traceparent", "new").is(t, "OK").says(t, req.GetId())
			expect.Equal(t, "runs", s.ran(req.GetId()), 1)
		}
	})
}

func TestOnlyAProvenCallerGetsACookieAgain(t *testing.T) {
	s := startAnonymous(t, idempotent)
	s.each(func(t *testing.T, d door) {
		for name, again := range map[string]bool{"Authorization": true, "Cookie": false, "Accept-Language": false} {
			req := &request{Id: d.name + name}
			expect.Equal(t, "the first cookie", d.ask(t, req, key, req.GetId(), name, "a=1").hasCookie(), true)
			expect.Equal(t, "the replay's cookie with "+name, d.ask(t, req, key, req.GetId(), name, "a=1").says(t, req.GetId()).hasCookie(), again)
		}
	}, "do")
}

func TestCredentialsAreTheSameAtEveryDoor(t *testing.T) {
	s := startAnonymous(t, idempotent)
	s.grpcDoor().ask(t, &request{Id: "1"}, key, "1", "Authorization", "ann", "Cookie", "b=2", "Cookie", "a=1").is(t, "OK")
	s.each(func(t *testing.T, d door) {
		d.ask(t, &request{Id: "1"}, key, "1", "Authorization", "ann", "Cookie", "a=1; b=2").says(t, "1")
	}, s.routeDoor().name)
	expect.Equal(t, "runs", s.ran("1"), 1)
}

func TestWhichScopesNameNobody(t *testing.T) {
	for scope, second := range map[string]string{
		`"''"`:                     outcomeUnknown,
		`"request.phone"`:          outcomeUnknown,
		`["'v'", "request.phone"]`: outcomeUnknown,
		`["request.id", "user"]`:   outcomeUnknown,
		`"'tenant:' + user"`:       outcomeUnknown,
		`"request.id"`:             "OK",
		`"'everyone'"`:             "OK",
	} {
		t.Run(scope, func(t *testing.T) {
			d := startAnonymous(t, `idempotency: {scope: `+scope+`}`).grpcDoor()
			d.ask(t, &request{Id: "1"}, key, "1", "Authorization", "ann").is(t, "OK")
			d.ask(t, &request{Id: "1"}, key, "1", "Authorization", "bob").is(t, second)
		})
	}

	d := start(t, idempotent).grpcDoor() // a user's refreshed token
	d.ask(t, &request{Id: "1"}, key, "1", "Authorization", "old").is(t, "OK")
	d.ask(t, &request{Id: "1"}, key, "1", "Authorization", "new").says(t, "1")
}

func TestAClientCertificateIsACredential(t *testing.T) {
	s := startAnonymous(t, idempotent)
	middleware, err := nethttp.Middleware(s.guard, rig.FullMethod("Call"), decode)
	expect.NoError(t, err)
	route := middleware(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	for _, name := range []string{"ann", "bob", "ann"} {
		state := tls.ConnectionState{PeerCertificates: []*x509.Certificate{{Raw: []byte(name)}}}
		ctx := peer.NewContext(t.Context(), &peer.Peer{AuthInfo: credentials.TLSInfo{State: state}})
		got := s.doDoor().call(ctx, "Call", &request{Id: "1"}, headers(key, "1"))
		expect.Equal(t, name+" is refused by Do", got.reason == outcomeUnknown, name == "bob")

		r, w := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", strings.NewReader("{}")), httptest.NewRecorder()
		r.TLS, r.Header = &state, headers(key, "2")
		route.ServeHTTP(w, r)
		expect.Equal(t, name+" is refused by the route", strings.Contains(w.Body.String(), outcomeUnknown), name == "bob")
	}
}

// An earlier release's answers are like this one.
func TestAnAnswerWithoutCredentialsIsReplayedWithoutCookies(t *testing.T) {
	s := startAnonymous(t, idempotent)
	s.handle = answer
	d, req := s.grpcDoor(), &request{N: 14}
	d.ask(t, req, key, "1", "Authorization", "old").is(t, "Unavailable")
	expect.NoError(t, s.guard.Admin().ResolveRecord(t.Context(), admin.RecordKey{Method: rig.FullMethod("Call"), Key: []string{"1"}},
		admin.Answer{Response: &response{Text: "paid"}, Header: metadata.Pairs("set-cookie", "session=first")}))
	expect.Equal(t, "the cookie", d.ask(t, req, key, "1", "Authorization", "new").says(t, "paid").hasCookie(), false)
}
