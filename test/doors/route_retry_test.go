package doors_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/adapter/nethttp"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

const (
	reused  = "IDEMPOTENCY_KEY_REUSED"
	unknown = "IDEMPOTENCY_OUTCOME_UNKNOWN"
)

// blind puts h under the rules of Call, with a message that tells nothing of the request.
func (s *server) blind(h http.Handler, opts ...nethttp.Option) http.Handler {
	guarded, err := nethttp.Middleware(s.guard, call, func(*http.Request) (proto.Message, error) { return &request{}, nil }, opts...)
	expect.NoError(s.t, err)
	return guarded(h)
}

// send returns the status, followed by a refusal's reason or else the body.
func send(h http.Handler, target string, body io.Reader, pairs ...string) string {
	method, url, _ := strings.Cut(target, " ")
	r, w := httptest.NewRequest(method, url, body), httptest.NewRecorder()
	r.Header = headers(pairs...)
	h.ServeHTTP(w, r)
	text := w.Body.String()
	if w.Header().Get("Content-Type") == "application/problem+json" {
		var problem struct{ Reason string }
		_ = json.Unmarshal(w.Body.Bytes(), &problem)
		text = problem.Reason
	}
	return strings.TrimSpace(fmt.Sprint(w.Code, " ", text))
}

// counting answers with the number of its run, and that of the bytes it has read.
func counting() http.HandlerFunc {
	runs := 0
	return func(w http.ResponseWriter, r *http.Request) {
		runs++
		n, err := io.Copy(io.Discard, r.Body)
		if err != nil {
			w.WriteHeader(http.StatusBadRequest)
		}
		fmt.Fprint(w, "run ", runs, " read ", n)
	}
}

func TestTheMethodURLAndBodyCount(t *testing.T) {
	const first, body = "POST /a/invoices/1/pay?x=1", "0123456789"
	for policy, other := range map[string]string{idempotent: "422 " + reused, `idempotency: {fingerprint: "request.id"}`: "200 run 1 read 10"} {
		route, mux := start(t, policy).blind(counting(), nethttp.WithMaxBodySize(4)), http.NewServeMux()
		mux.Handle("/a/", http.StripPrefix("/a", route))
		mux.Handle("/b/", http.StripPrefix("/b", route))
		for _, c := range []struct{ target, body, want string }{
			{first, body, "200 run 1 read 10"},
			{"POST http://replica-2/a/invoices/1/pay?x=1", body, "200 run 1 read 10"},
			{"POST /a/invoices/2/pay?x=1", body, other},
			{"POST /b/invoices/1/pay?x=1", body, other},
			{"POST /a/invoices/1/pay?x=2", body, other},
			{"PUT /a/invoices/1/pay?x=1", body, other},
			{first, "x123456789", other},
			{first, "012345678x", other},
		} {
			expect.Equal(t, c.target+" "+c.body, send(mux, c.target, strings.NewReader(c.body), key, "k"), c.want)
		}
	}
}

func TestAFormCountsByItsContent(t *testing.T) {
	for _, parsedOutside := range []bool{false, true} {
		route := start(t, idempotent).blind(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
		upload := func(field, content string) string {
			var body bytes.Buffer
			form := multipart.NewWriter(&body)
			file, _ := form.CreateFormFile("file", "scan.png")
			fmt.Fprint(file, content)
			expect.NoError(t, form.WriteField("field", field))
			expect.NoError(t, form.Close())
			return send(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if parsedOutside {
					r.FormValue("csrf")
				}
				route.ServeHTTP(w, r)
			}), "POST /", &body, key, "k", "Content-Type", form.FormDataContentType())
		}
		expect.Equal(t, "the answers", []string{upload("a", "a"), upload("a", "a"), upload("b", "a"), upload("a", "b")},
			[]string{"200", "200", "422 " + reused, "422 " + reused})
	}
}

func TestAnotherMessageAtAnotherDoorIsAReusedKey(t *testing.T) {
	s := start(t, idempotent)
	route, grpc := s.routeDoor(), s.grpcDoor()
	for _, pair := range [][2]door{{route, grpc}, {grpc, route}} {
		pair[0].ask(t, &request{Id: "a"}, key, pair[0].name).is(t, "OK")
		pair[1].ask(t, &request{Id: "b"}, key, pair[0].name).is(t, reused)
	}
}

func TestALargeUploadThatBreaksOffIsNotStored(t *testing.T) {
	folder := t.TempDir()
	t.Setenv("TMPDIR", folder)
	route := start(t, idempotent).blind(counting(), nethttp.WithMaxUploadSize(8<<20))
	upload := func(size int) io.Reader { return bytes.NewReader(make([]byte, size)) }
	expect.Equal(t, "a broken one", send(route, "POST /", io.MultiReader(upload(6<<20), iotest.ErrReader(io.ErrUnexpectedEOF)), key, "k"), "400")
	expect.Equal(t, "one that is too large", send(route, "POST /", upload(8<<20+1), key, "k"), "413")
	for range 2 {
		expect.Equal(t, "the whole", send(route, "POST /", upload(8<<20), key, "k"), "200 run 1 read 8388608")
	}
	expect.Equal(t, "without a key", send(route, "POST /", upload(8<<20+1)), "200 run 2 read 8388609")
	left, _ := os.ReadDir(folder)
	expect.Equal(t, "temporary files", len(left), 0)

	t.Setenv("TMPDIR", filepath.Join(folder, "missing"))
	expect.Equal(t, "with nowhere to keep it", send(route, "POST /", upload(5<<20), key, "k2"), "503 STORE_UNAVAILABLE")
	expect.Equal(t, "one that fits in memory", send(route, "POST /", upload(4<<20), key, "k2"), "200 run 3 read 4194304")
}

func TestARoutersOwnAnswerIsNotStored(t *testing.T) {
	mux, redirects := http.NewServeMux(), 0
	mux.Handle("POST /orders/", counting())
	mux.HandleFunc("POST /pay", func(w http.ResponseWriter, r *http.Request) {
		redirects++
		http.Redirect(w, r, "/receipt", http.StatusTemporaryRedirect)
	})
	route := start(t, idempotent).blind(mux)
	for target, want := range map[string]string{"POST /orders": "307", "POST /a/../orders/": "307", "POST //orders/": "307", "POST /order": "404", "PUT /orders/": "405"} {
		expect.Equal(t, target, send(route, target, nil, key, "k")[:3], want)
	}
	expect.Equal(t, "the call that follows", send(route, "POST /orders/", nil, key, "k"), "200 run 1 read 0")
	for range 2 {
		expect.Equal(t, "a handler's redirect", send(route, "POST /pay", nil, key, "pay"), "307")
	}
	expect.Equal(t, "its runs", redirects, 1)

	r := httptest.NewRequest(http.MethodPost, "/orders/7", nil)
	route.ServeHTTP(httptest.NewRecorder(), r)
	expect.Equal(t, "the pattern, for metrics further out", r.Pattern, "POST /orders/")
}

func TestHalfAResponseIsNotStored(t *testing.T) {
	s := start(t, `idempotency: {timeout: "50ms"}`)
	half := func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "half")
		<-r.Context().Done()
	}
	for name, c := range map[string]struct {
		handler      http.Handler
		first, retry string
	}{
		"cut":        {http.HandlerFunc(half), "504", "400 " + unknown},
		"compressed": {gzipLate.wrap(http.HandlerFunc(half)), "504", "400 " + unknown},
		"of a known length": {http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Length", "4")
			half(w, r)
		}), "200 half", "200 half"},
		"shorter than its length": {http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", "5")
			fmt.Fprint(w, "half")
		}), "", "400 IDEMPOTENCY_"},
		"late but whole": {http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			<-r.Context().Done()
			fmt.Fprint(w, "paid")
		}), "200 paid", "200 paid"},
	} {
		for _, want := range []string{c.first, c.retry} {
			if got := send(s.blind(c.handler), "POST /", nil, key, name, "Accept-Encoding", "gzip"); !strings.HasPrefix(got, want) {
				t.Errorf("%s: got %q, want %q", name, got, want)
			}
		}
	}

	url := s.listen(s.blind(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		half(w, r)
	})))
	expect.Equal(t, "a flushed half is broken off", s.post(t.Context(), url, &request{}, headers(key, "flushed")).status.Err() != nil, true)
	expect.Equal(t, "its retry", strings.Contains(s.post(t.Context(), url, &request{}, headers(key, "flushed")).text, unknown), true)
}

func TestTwoNeverRunUnderTimeoutHandler(t *testing.T) {
	for _, side := range []string{"inside", "outside"} {
		s := start(t, idempotent)
		var runs atomic.Int32
		started, release := make(chan struct{}, 2), make(chan struct{})
		slow := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			runs.Add(1)
			started <- struct{}{}
			<-release
			fmt.Fprint(w, "paid")
		})
		route, want := s.blind(http.TimeoutHandler(slow, time.Millisecond, "slow")), "400 "+unknown
		retry := route
		if side == "outside" {
			retry, want = s.blind(slow), "409 IDEMPOTENCY_IN_PROGRESS"
			route = http.TimeoutHandler(retry, 200*time.Millisecond, "slow")
		}
		expect.Equal(t, side, send(route, "POST /", nil, key, "k"), "503 slow")
		<-started
		expect.Equal(t, side+": a retry meanwhile", send(retry, "POST /", nil, key, "k"), want)
		if close(release); side == "outside" {
			expect.Await(t, "the answer", func() bool { return send(retry, "POST /", nil, key, "k") == "200 paid" })
		}
		expect.Equal(t, side+": runs", runs.Load(), 1)
	}
}

func TestALockOutlastsTheAnswerOfATimeoutHandlerFurtherOut(t *testing.T) {
	s := start(t, `lock: {name: "l" wait: "0s"}`)
	started, release := make(chan struct{}), make(chan struct{})
	slow := s.blind(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		close(started)
		<-release
	}))
	quick := s.blind(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "ran") }))
	expect.Equal(t, "the slow call", send(http.TimeoutHandler(slow, 200*time.Millisecond, "slow"), "POST /", nil), "503 slow")
	<-started
	expect.Equal(t, "another while it runs on", send(quick, "POST /", nil), "409 LOCK_BUSY")
	close(release)
	expect.Await(t, "the lock", func() bool { return send(quick, "POST /", nil) == "200 ran" })
}

func TestOnlyTheHandlerCanSayThatNothingHappened(t *testing.T) {
	s := start(t, idempotent)
	down := status.Error(codes.Unavailable, "down")
	type row struct {
		handler http.HandlerFunc
		runs    int
	}
	rows := map[string]row{
		"a marked error": {func(w http.ResponseWriter, _ *http.Request) { nethttp.Error(w, interceptor.NoEffect(down)) }, 2},
		"an inner call's": {func(w http.ResponseWriter, r *http.Request) {
			_, err := s.guard.Do(r.Context(), rig.FullMethod("Free"), &request{}, func(context.Context) (proto.Message, error) { return nil, interceptor.NoEffect(down) })
			nethttp.Error(w, err)
		}, 1},
	}
	for _, code := range []int{200, 401, 403, 409, 429, 500, 502, 503, 504} {
		answer := func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) }
		rows[fmt.Sprint(code)] = row{answer, 1}
		rows[fmt.Sprint(code, " after NoEffect")] = row{timeout.wrap(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			nethttp.NoEffect(r.Context())
			answer(w, r)
		})).ServeHTTP, 2}
	}
	for name, c := range rows {
		runs := 0
		route := s.blind(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			runs++
			c.handler(w, r)
		}))
		want := send(route, "POST /", nil)
		expect.Equal(t, name, send(route, "POST /", nil, key, name), want)
		send(route, "POST /", nil, key, name)
		expect.Equal(t, name+": runs", runs-1, c.runs)
	}
}

func TestAReplayIsNotCompressedForOneWhoCannotReadIt(t *testing.T) {
	s, text := start(t, idempotent), strings.Repeat("paid", 1000)
	route := s.blind(gzipEarly.wrap(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, text) })))
	for coding, want := range map[string]string{"gzip": "200 " + text, "deflate": "400 " + notStored} {
		first := send(route, "POST /", nil, key, coding, "Accept-Encoding", coding)
		expect.Equal(t, "it is compressed", len(first) < 1000, true)
		expect.Equal(t, "a true retry", send(route, "POST /", nil, key, coding, "Accept-Encoding", "br, "+strings.ToUpper(coding)+"; q=0.5"), first)
		for _, accepted := range []string{"", "identity", "*, " + coding + ";q=0"} {
			expect.Equal(t, "a retry that accepts "+accepted, send(route, "POST /", nil, key, coding, "Accept-Encoding", accepted), want)
		}
	}
}
