package doors_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/adapter/nethttp"
	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
)

func TestMiddlewareMistakes(t *testing.T) {
	s := start(t, limit(1, `count_if: "response.used > 0"`))
	_, err := nethttp.Middleware(s.guard, call, decode)
	wantError(t, err, "read response")
	_, err = nethttp.Middleware(s.guard, call, nil)
	wantError(t, err, "is nil")
	_, err = nethttp.Middleware(s.guard, call, decode, nethttp.WithMaxBodySize(0))
	wantError(t, err, "WithMaxBodySize")
	_, err = nethttp.Middleware(s.guard, call, decode, nethttp.WithMaxUploadSize(0))
	wantError(t, err, "WithMaxUploadSize")
}

func TestProblem(t *testing.T) {
	route := start(t, limit(1, "")).route("Call", func(http.ResponseWriter, *http.Request) {})
	serveOnce(route, "/", "", "{}", headers())
	expect.Equal(t, "the body", serveOnce(route, "/", "", "{}", headers()).Body.String(),
		`{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded","title":"Too Many Requests","status":429,`+
			`"detail":"rate limit exceeded (r: 1 per 1m)","code":"RESOURCE_EXHAUSTED","reason":"RATE_LIMITED","rule":"r","violated-policies":["r/1m"]}`+"\n")

	w := httptest.NewRecorder()
	nethttp.Error(w, errors.New("secret"))
	expect.Equal(t, "a plain error", w.Body.String(), `{"title":"Internal Server Error","status":500,"code":"UNKNOWN"}`+"\n")
}

func TestTheBodyReachesTheHandler(t *testing.T) {
	s := start(t, idempotent)
	guarded, err := nethttp.Middleware(s.guard, call, func(r *http.Request) (proto.Message, error) {
		defer r.Body.Close()
		switch r.URL.Path {
		case "/form":
			return &request{Id: r.FormValue("id")}, nil
		case "/bad":
			return nil, errors.New("no id")
		case "/wrong":
			return &response{}, nil
		}
		_, err := r.Body.Read(make([]byte, 2))
		return &request{}, err
	}, nethttp.WithMaxBodySize(8))
	expect.NoError(t, err)
	route := guarded(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, err := io.Copy(w, r.Body); err != nil {
			w.WriteHeader(http.StatusBadRequest)
		}
	}))
	for _, c := range []struct {
		path, body string
		status     int
		want       string
	}{
		{"/form", "id=12345", 200, "id=12345"},
		{"/form", "id=123456", 413, "larger than 8 bytes"},
		{"/part", "longer than the limit", 200, "longer than the limit"},
		{"/bad", "", 400, "no id"},
		{"/wrong", "", 500, "not a test.v1.Response"},
	} {
		w := serveOnce(route, c.path, "", c.body, headers("Content-Type", "application/x-www-form-urlencoded"))
		if w.Code != c.status || !strings.Contains(w.Body.String(), c.want) {
			t.Errorf("%s with %q: got %d %s", c.path, c.body, w.Code, w.Body)
		}
	}

	broken, w := httptest.NewRequest(http.MethodPost, "/part", io.MultiReader(strings.NewReader("who"), iotest.ErrReader(io.ErrUnexpectedEOF))), httptest.NewRecorder()
	broken.Header.Set(key, "k")
	route.ServeHTTP(w, broken)
	expect.Equal(t, "a broken upload", w.Code, http.StatusBadRequest)
	expect.Equal(t, "its retry", serveOnce(route, "/part", "", "whole", headers(key, "k")).Body.String(), "whole")
}

// The function may check a webhook's signature, and a policy file may take the rules away.
func TestTheRequestIsBuiltWithAndWithoutRules(t *testing.T) {
	s := start(t, limit(9, ""))
	for _, method := range unaryMethods {
		route := s.route(method, func(http.ResponseWriter, *http.Request) { t.Error("the handler ran for", method) })
		expect.Equal(t, method, serveOnce(route, "/", "", "forged", headers()).Code, http.StatusBadRequest)
	}
}

func TestARouteReplaysItsResponse(t *testing.T) {
	s := start(t, idempotent+limit(9, ""), interceptor.WithQuotaTrailers())
	var calls, runs atomic.Int32
	route := s.route("Call", func(w http.ResponseWriter, _ *http.Request) {
		runs.Add(1)
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Add("Set-Cookie", "cart=1")
		w.Header().Set("Cache-Control", "private")
		w.Header().Del("X-Default")
		w.Header().Set("Trailer", "Checksum")
		w.WriteHeader(http.StatusCreated)
		w.Header().Set("Too-Late", "1")
		fmt.Fprint(w, "\x00\xff")
		fmt.Fprint(w, "body")
		w.Header().Set("Checksum", "abc")
	})
	url := s.listen(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Set-Cookie", fmt.Sprint("call=", calls.Add(1)))
		w.Header().Set("Cache-Control", "no-store")
		w.Header().Set("X-Default", "1")
		route.ServeHTTP(w, r)
	}))
	for i, replayed := range []string{"", "true"} {
		r := s.post(t.Context(), url, &request{}, headers(key, "k")).says(t, "\x00\xffbody").
			has(t, "idempotency-replayed", replayed, "x-default", "", "too-late", "", "ratelimit-remaining", fmt.Sprint(8-i))
		expect.Equal(t, "the status", r.httpStatus, http.StatusCreated)
		expect.Equal(t, "cookies", r.header["set-cookie"], []string{fmt.Sprint("call=", i+1), "cart=1"})
		expect.Equal(t, "a replaced header", r.header["cache-control"], []string{"private"})
		expect.Equal(t, "the trailer", r.trailer["checksum"], []string{"abc"})
	}
	expect.Equal(t, "runs", runs.Load(), 1)
}

func TestFieldsOfOneConnectionAreNotReplayed(t *testing.T) {
	route := start(t, idempotent).route("Call", func(w http.ResponseWriter, _ *http.Request) {
		maps.Copy(w.Header(), headers("Connection", "close", "Keep-Alive", "timeout=5", "Date", "Thu, 31 Jan 2030 23:00:00 GMT", "Location", "/7"))
	})
	serveOnce(route, "/", "", "{}", headers(key, "k"))
	expect.Equal(t, "the replay", serveOnce(route, "/", "", "{}", headers(key, "k")).Header(), headers("Location", "/7", "Idempotency-Replayed", "true"))
}

func TestAnAnswerToHEADIsNotReplayedWithoutItsBody(t *testing.T) {
	route := start(t, `idempotency: {fingerprint: "request.id"}`).route("Call", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get(key) == "whole" {
			fmt.Fprint(w, "receipt")
		} else {
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader("receipt"))
		}
	})
	for k, want := range map[string]string{"whole": "receipt", "bare": notStored} {
		for range 2 {
			r, w := httptest.NewRequest(http.MethodHead, "/", strings.NewReader("{}")), httptest.NewRecorder()
			r.Header.Set(key, k)
			route.ServeHTTP(w, r)
			expect.Equal(t, "the status", w.Code, http.StatusOK)
		}
		if got := serveOnce(route, "/", "", "{}", headers(key, k)).Body.String(); !strings.Contains(got, want) {
			t.Errorf("after a HEAD with the key %q: got %q, want %q", k, got, want)
		}
	}
}

func TestALargeResponseIsSentButNotStored(t *testing.T) {
	s := start(t, idempotent, interceptor.WithMaxResultSize(1000))
	for _, code := range []int{http.StatusOK, http.StatusNotFound} {
		first := httptest.NewRecorder()
		route := s.route("Call", func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(code)
			for i := range 10 {
				fmt.Fprint(w, strings.Repeat("x", 300))
				expect.Equal(t, "held back", first.Body.Len() == 0, i < 3)
			}
		})
		r := httptest.NewRequest(http.MethodPost, "/", strings.NewReader("{}"))
		r.Header.Set(key, fmt.Sprint(code))
		route.ServeHTTP(first, r)
		expect.Equal(t, "the first answer", []int{first.Code, first.Body.Len()}, []int{code, 3000})
		expect.Equal(t, "the retry is refused", strings.Contains(serveOnce(route, "/", "", "{}", r.Header).Body.String(), notStored), true)
	}
}

func TestFlushAndAClientThatLeaves(t *testing.T) {
	s := start(t, idempotent)
	route := s.route("Call", func(w http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(w)
		fmt.Fprint(w, "one")
		w.(http.Flusher).Flush()
		<-r.Context().Value(callerLeft{}).(<-chan struct{})
		_, err := fmt.Fprint(w, strings.Repeat(" ", 1<<16)+"two")
		if err := errors.Join(err, control.Flush()); err != nil {
			t.Error(err)
		}
	})
	url := s.listen(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		route.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callerLeft{}, r.Context().Done())))
	}))
	r, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, strings.NewReader("{}"))
	expect.NoError(t, err)
	r.Header.Set(key, "k")
	res, err := s.client.Do(r)
	expect.NoError(t, err)
	_, err = io.ReadFull(res.Body, make([]byte, len("one")))
	expect.NoError(t, errors.Join(err, res.Body.Close()))
	expect.Await(t, "the whole response", func() bool {
		return s.post(t.Context(), url, &request{}, headers(key, "k")).text == "one"+strings.Repeat(" ", 1<<16)+"two"
	})
}

type callerLeft struct{}

func TestAHijackedConnectionIsNotReplayed(t *testing.T) {
	s := start(t, idempotent)
	s.client = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}} // HTTP/1
	url := s.listen(s.route("Call", func(w http.ResponseWriter, _ *http.Request) {
		control := http.NewResponseController(w)
		err := control.SetWriteDeadline(time.Now().Add(expect.Timeout))
		conn, _, failed := control.Hijack()
		if err := errors.Join(err, failed); err != nil {
			t.Error(err)
			return
		}
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nraw")
	}))
	s.post(t.Context(), url, &request{}, headers(key, "k")).says(t, "raw")
	expect.Await(t, "the refusal", func() bool {
		return strings.Contains(s.post(t.Context(), url, &request{}, headers(key, "k")).text, notStored)
	})
}

func TestAHandlerThatGivesUpHasNotSucceeded(t *testing.T) {
	s := start(t, `idempotency: {timeout: "10ms"}`)
	route := s.route("Call", func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	expect.Equal(t, "the status", serveOnce(route, "/", "", "{}", headers(key, "k")).Code, http.StatusGatewayTimeout)
	s.grpcDoor().ask(t, &request{}, key, "k").is(t, "IDEMPOTENCY_OUTCOME_UNKNOWN")
}

func TestNoDoorAnswersBeforeTheCommit(t *testing.T) {
	db := pgtest.Open(t, pgtest.Start(t).NewDatabase(t))
	store, err := idempotency.NewPostgresStore(db, idempotency.PostgresOptions{Timeout: expect.Timeout})
	expect.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	expect.NoError(t, store.Migrate(t.Context()))
	_, err = db.ExecContext(t.Context(), "CREATE TABLE orders (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
	expect.NoError(t, err)
	spoil := func(ctx context.Context) {
		if _, err := idempotency.Tx(ctx).ExecContext(ctx, "INSERT INTO orders VALUES (1), (1)"); err != nil {
			t.Error(err)
		}
	}
	s := startWith(t, `idempotency: {store: "sql"}`, interceptor.WithIdempotencyStore("sql", store), interceptor.WithMaxResultSize(1000))
	s.handle = func(ctx context.Context, _ *request, _, _ metadata.MD) (*response, error) {
		spoil(ctx)
		return &response{Text: "ordered"}, nil
	}
	s.each(func(t *testing.T, d door) {
		d.ask(t, &request{}, key, d.name).is(t, "STORE_UNAVAILABLE").says(t, "")
	}, "proxy") // whose handler cannot join a transaction

	route := s.route("Call", func(w http.ResponseWriter, r *http.Request) {
		spoil(r.Context())
		w.Header().Set("Location", "/orders/1")
		body := strings.Repeat(r.Header.Get(key), 500)
		w.Header().Set("Content-Length", fmt.Sprint(len(body)))
		fmt.Fprint(w, body)
		w.(http.Flusher).Flush()
	})
	url := s.listen(route)
	r := s.post(t.Context(), url, &request{}, headers(key, "k")).has(t, "location", "")
	expect.Equal(t, "a flushed response", r.httpStatus, http.StatusServiceUnavailable)
	recovering := s.listen(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer func() { _ = recover() }()
		route.ServeHTTP(w, r)
	}))
	for protocol, client := range map[string]*http.Client{"HTTP/2": s.client, "HTTP/1": {Transport: &http.Transport{DisableKeepAlives: true}}} {
		s.client = client
		for name, url := range map[string]string{"bare": url, "recovering": recovering} {
			expect.Equal(t, "a large one is cut off in "+protocol+", "+name, s.post(t.Context(), url, &request{}, headers(key, "large")).status.Err() != nil, true)
		}
	}
}
