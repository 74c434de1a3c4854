package engine_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/metric/noop"
	"google.golang.org/genproto/googleapis/rpc/code"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/internal/transport/adapt"
	"github.com/protoguard/protoguard/internal/transport/clientip"
	"github.com/protoguard/protoguard/lock"
)

// A job is one call over a transport that has no wire, and is that transport.
type job struct {
	from    string
	headers map[string][]string

	keyReads int
	written  []string // the metadata, in order
}

// A jobError is the transport's own kind of error.
type jobError struct {
	code    code.Code
	message string
	details []*anypb.Any
}

func (e *jobError) Error() string { return fmt.Sprint(e.code, ": ", e.message) }

func (j *job) Addr(context.Context) (peer, resolved netip.Addr) {
	peer, _ = netip.ParseAddr(j.from)
	return peer, resolved
}

func (j *job) Header(_ context.Context, name string) []string {
	if name == "idempotency-key" {
		j.keyReads++
	}
	return j.headers[name]
}

func (j *job) PeerHeader(ctx context.Context, name string) []string { return j.Header(ctx, name) }

func (*job) WithHeaders(ctx context.Context) context.Context { return ctx }

func (*job) Status(err error) (code.Code, string, bool) {
	if e, ok := errors.AsType[*jobError](err); ok {
		return e.code, e.message, true
	}
	return 0, "", false
}

func (*job) Details(err error) []*anypb.Any {
	if e, ok := errors.AsType[*jobError](err); ok {
		return e.details
	}
	return nil
}

func (*job) Error(s *spb.Status) error {
	return &jobError{code.Code(s.GetCode()), s.GetMessage(), s.GetDetails()}
}

func (j *job) Rejected(_ context.Context, r engine.Reply) {
	j.written = append(j.written, r.Header["receipt"]...)
}

func (j *job) Report(_ context.Context, r engine.Reply, quotas []rate.Quota) {
	if r.Replayed {
		j.written = append(j.written, "replayed")
	}
	if r.Refusal != nil {
		j.written = append(j.written, fmt.Sprint("retry ", r.Refusal.RetryAfter > 0))
	}
	for _, q := range quotas {
		j.written = append(j.written, fmt.Sprint(q.Rule, " has ", q.Remaining))
	}
}

// run returns the text of the response or of the error.
func (j *job) run(m *engine.Method, request string, handler func(context.Context) (string, error)) (string, error) {
	response, err := m.Unary(context.Background(), j, wrapperspb.String(request), func(ctx context.Context, record bool) engine.Reply {
		text, err := handler(ctx)
		r := engine.Reply{Response: wrapperspb.String(text), Err: err}
		if record {
			r.Header = map[string][]string{"receipt": {"for " + request}}
		}
		return r
	})
	if err != nil {
		return err.Error(), err
	}
	return response.(*wrapperspb.StringValue).GetValue(), nil
}

func (j *job) expect(t *testing.T, m *engine.Method, request string, handler func(context.Context) (string, error), want string, written ...string) {
	t.Helper()
	got, _ := j.run(m, request, handler)
	expect.Equal(t, "the answer", got, want)
	expect.Equal(t, "the metadata", j.written, written)
}

func answering(text string, err error) func(context.Context) (string, error) {
	return func(context.Context) (string, error) { return text, err }
}

func withKey(key string) *job { return &job{headers: map[string][]string{"idempotency-key": {key}}} }

// serve returns a method under the options. With "stream", its requests are one.
func serve(t *testing.T, stream, options string) *engine.Method {
	t.Helper()
	files := prototest.File(t, `import "google/protobuf/wrappers.proto"; service S {
		rpc Call(`+stream+` google.protobuf.StringValue) returns (google.protobuf.StringValue) { option (protoguard.v1.method) = {`+options+`}; } }`)
	set, err := policy.Compile(files, policy.Config{HasUser: true})
	expect.NoError(t, err)
	now := time.Now()
	e, err := engine.New(&engine.Config{
		Stores: engine.NewStores(), Callers: &adapt.Callers{Proxies: clientip.Proxies{netip.MustParsePrefix("10.0.0.0/8")}},
		RefusalError: func(r *engine.Refusal) error { return &jobError{code: r.Code, message: r.Reason} },
		Now:          func() time.Time { return now }, CloseTimeout: expect.Timeout, ReportQuotas: true,
		Logger: slog.New(slog.DiscardHandler), Meters: noop.NewMeterProvider(),
	}, set)
	expect.NoError(t, err)
	t.Cleanup(func() { expect.NoError(t, e.Close()) })
	return e.Method("/test.v1.S/Call")
}

const limited = "RESOURCE_EXHAUSTED: RATE_LIMITED"

func TestLimitsReadTheTransportsAddressAndHeaders(t *testing.T) {
	m := serve(t, "", `rate_limit: {name: "ip" key: "client_ip" limit: {count: 2, per: "1h"}}`)
	ok, forwarded := answering("ok", nil), map[string][]string{"x-forwarded-for": {"192.0.2.1"}}
	(&job{from: "192.0.2.1"}).expect(t, m, "", ok, "ok", "ip has 1")
	(&job{from: "::ffff:10.0.0.1", headers: forwarded}).expect(t, m, "", ok, "ok", "ip has 0")
	(&job{from: "192.0.2.1"}).expect(t, m, "", ok, limited, "retry true")
	(&job{from: "192.0.2.2", headers: forwarded}).expect(t, m, "", ok, "ok", "ip has 1")
}

func TestOutcomesReadTheTransportsCodes(t *testing.T) {
	m := serve(t, "", `rate_limit: {name: "misses" count_if: "status.code == NOT_FOUND && status.message == 'gone'" limit: {count: 1, per: "1h"}}`)
	new(job).expect(t, m, "", answering("", errors.New("gone")), "gone", "misses has 1")
	new(job).expect(t, m, "", answering("", &jobError{code: code.Code_NOT_FOUND, message: "gone"}), "NOT_FOUND: gone", "misses has 0")
	new(job).expect(t, m, "", answering("ok", nil), limited, "retry true")
}

func TestReplaysComeBackInTheTransportsTerms(t *testing.T) {
	m, again := serve(t, "", `idempotency: {}`), answering("a second run", nil)
	withKey("1").expect(t, m, "a", answering("first", nil), "first")
	withKey("1").expect(t, m, "a", again, "first", "for a", "replayed")
	withKey("1").expect(t, m, "b", again, "INVALID_ARGUMENT: IDEMPOTENCY_KEY_REUSED", "retry false")

	withKey("2").expect(t, m, "a", answering("", context.Canceled), "context canceled")
	withKey("2").expect(t, m, "a", again, "CANCELLED: context canceled", "for a", "replayed")

	detail := &anypb.Any{TypeUrl: "test/Detail", Value: []byte("why")}
	withKey("3").expect(t, m, "a", answering("", &jobError{code.Code_NOT_FOUND, "gone", []*anypb.Any{detail}}), "NOT_FOUND: gone")
	text, err := withKey("3").run(m, "a", again)
	if details := new(job).Details(err); text != "NOT_FOUND: gone" || len(details) != 1 || !proto.Equal(details[0], detail) {
		t.Errorf("the replay is %q with the details %v", text, details)
	}
}

func TestAnIdempotentCallEvaluatesItsKeyOnce(t *testing.T) {
	m := serve(t, "", `idempotency: {}`)
	for _, key := range []string{"short", strings.Repeat("long", 50)} {
		j := withKey(key)
		j.expect(t, m, "", func(ctx context.Context) (string, error) { return idempotency.Key(ctx), nil }, key)
		expect.Equal(t, "reads of the key's header", j.keyReads, 1)
	}
}

func TestLocksAreHeldAroundTheHandler(t *testing.T) {
	m, ok := serve(t, "", `lock: {name: "l" key: "metadata['account']" wait: "0s"}`), answering("ok", nil)
	account := func(name string) *job { return &job{headers: map[string][]string{"account": {name}}} }
	account("a").expect(t, m, "", func(ctx context.Context) (string, error) {
		account("a").expect(t, m, "", ok, "ABORTED: LOCK_BUSY", "retry true")
		account("b").expect(t, m, "", ok, "ok")
		_, held := lock.Token(ctx, "l")
		return fmt.Sprint("held: ", held), nil
	}, "held: true")
	account("a").expect(t, m, "", ok, "ok")
}

// A queue is a stream of so many empty messages.
type queue int

func (q *queue) SendMsg(any) error { return nil }

func (q *queue) RecvMsg(any) error {
	if *q--; *q < 0 {
		return io.EOF
	}
	return nil
}

func TestARefusedMessageEndsTheStream(t *testing.T) {
	m := serve(t, "stream", `rate_limit: {name: "each" each_message: true limit: {count: 2, per: "1h"}}`)
	j, received := new(job), 0
	err := m.Stream(t.Context(), j, new(queue(5)), func(s *engine.Stream) error {
		for s.RecvMsg(&wrapperspb.StringValue{}) == nil {
			received++
		}
		return nil
	})
	expect.Equal(t, "the messages, the end and the metadata", fmt.Sprint(received, err, j.written), "2 "+limited+" [retry true]")
}
