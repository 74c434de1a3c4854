package doors_test

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"mime/multipart"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/felixge/httpsnoop"
	"github.com/gorilla/handlers"
	"github.com/gorilla/sessions"
	"github.com/klauspost/compress/gzhttp"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/adapter/nethttp"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// The property: a call that no rule stops is answered as without the guard, leaves nothing
// behind, and its replay equals it. With one permit and no waiting, a lock or a reservation
// that is left behind refuses the next call.
const passable = idempotent + `
	lock: {name: "l" wait: "0s" key: "'all'"}
	rate_limit: {name: "attempts" key: "client_ip" limit: {count: 1000000 per: "1m"}}
	rate_limit: {name: "running" key: "request.id" count_if: "false" wait: "0s" limit: {count: 1 per: "1m"}}`

// seeds runs a case for each of n seeds, or for the one in PROTOGUARD_SEED.
func seeds(t *testing.T, n uint64, run func(t *testing.T, seed uint64)) {
	first := uint64(0)
	if only, err := strconv.ParseUint(os.Getenv("PROTOGUARD_SEED"), 10, 64); err == nil {
		first, n = only, 1
	}
	for seed := first; seed < first+n && !t.Failed(); seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { run(t, seed) })
	}
}

func pick[T any](random *rand.Rand, from ...T) T { return from[random.IntN(len(from))] }

type middleware struct {
	name string
	wrap func(http.Handler) http.Handler
}

var cookies = sessions.NewCookieStore([]byte("a key that signs the tests' cookies"))

// session saves as the response begins, like the session managers that need no call from the handler.
func session(name string) middleware {
	return middleware{"session", func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			s, _ := cookies.New(r, name)
			s.Options.MaxAge = 0
			save := sync.OnceFunc(func() { _ = s.Save(r, w) })
			defer save()
			next.ServeHTTP(httpsnoop.Wrap(w, httpsnoop.Hooks{
				WriteHeader: func(write httpsnoop.WriteHeaderFunc) httpsnoop.WriteHeaderFunc {
					return func(status int) { save(); write(status) }
				},
				Write: func(write httpsnoop.WriteFunc) httpsnoop.WriteFunc {
					return func(p []byte) (int, error) { save(); return write(p) }
				},
				Flush: func(flush httpsnoop.FlushFunc) httpsnoop.FlushFunc { return func() { save(); flush() } },
			}), r)
		})
	}}
}

var (
	timeout  = middleware{"timeout", func(h http.Handler) http.Handler { return http.TimeoutHandler(h, expect.Timeout, "") }}
	defaults = middleware{"defaults", func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Cache-Control", "no-store")
			w.Header().Add("Link", "</style>")
			next.ServeHTTP(w, r)
		})
	}}
	gzipLate  = middleware{"gzhttp", func(h http.Handler) http.Handler { return gzhttp.GzipHandler(h) }}
	gzipEarly = middleware{"gorilla's compression", handlers.CompressHandler}
)

// stack returns some of the middleware, in some order.
func stack(random *rand.Rand, from ...middleware) (names []string, wrap func(http.Handler) http.Handler) {
	random.Shuffle(len(from), func(i, j int) { from[i], from[j] = from[j], from[i] })
	chosen := from[:random.IntN(len(from)+1)]
	for _, m := range chosen {
		names = append(names, m.name)
	}
	return names, func(h http.Handler) http.Handler {
		for _, m := range slices.Backward(chosen) {
			h = m.wrap(h)
		}
		return h
	}
}

type editable interface {
	Add(name, value string)
	Set(name, value string)
	Del(name string)
}

// editHeader makes up to three edits, some of them to what middleware has set.
func editHeader(random *rand.Rand, h editable) {
	for range random.IntN(4) {
		name, value := pick(random, "Cache-Control", "Link", "Set-Cookie", "Receipt"), fmt.Sprint("v=", random.IntN(100))
		pick(random, h.Add, h.Set, func(name, _ string) { h.Del(name) })(name, value)
	}
}

// respond does what seed says with w, and tells what it has read of r.
func respond(seed uint64, w http.ResponseWriter, r *http.Request) {
	random := rand.New(rand.NewPCG(seed, 1))
	if err := r.ParseMultipartForm(0); errors.Is(err, http.ErrNotMultipart) {
		n, err := io.Copy(io.Discard, r.Body)
		w.Header().Set("Read", fmt.Sprint(n, err))
	} else {
		w.Header().Set("Read", fmt.Sprint(r.MultipartForm.File["file"][0].Size))
		if r.Header.Get("Guarded") == "" { // middleware has copied r, so nobody else would
			defer r.MultipartForm.RemoveAll() //nolint:errcheck // the test looks
		}
	}
	editHeader(random, w.Header())
	if kind := pick(random, "", "", "application/json", "image/png"); kind != "" {
		w.Header().Set("Content-Type", kind)
	}
	trailer := pick(random, "", "", "Checksum", http.TrailerPrefix+"Checksum")
	if trailer == "Checksum" {
		w.Header().Set("Trailer", trailer)
	}
	if status := pick(random, 0, 0, 0, 200, 201, 202, 303, 400, 404, 422, 500); status != 0 {
		if w.WriteHeader(status); random.IntN(4) == 0 {
			w.Header().Set("Too-Late", "1")
		}
	}
	for range random.IntN(4) {
		if random.IntN(5) == 0 {
			_ = http.NewResponseController(w).Flush() // not all middleware can
		}
		_, _ = io.WriteString(w, strings.Repeat(pick(random, "<html>", "{}", "\x00\xff"), pick(random, 1, 5, 3000)))
	}
	if trailer != "" {
		w.Header().Set(trailer, "abc")
	}
}

// comparableFields lists a header, less what differs from one response to the next.
func comparableFields(h map[string][]string) (lines []string) {
	for name, values := range h {
		if name = strings.ToLower(name); slices.Contains([]string{"date", "content-length", "idempotency-replayed"}, strings.TrimPrefix(strings.TrimPrefix(name, "trailer-"), "grpc-metadata-")) {
			continue
		}
		values = slices.Clone(values)
		for i, value := range values {
			if cookie, _, _ := strings.Cut(value, "="); strings.HasSuffix(cookie, "-session") { // which is signed with the time
				values[i] = cookie
			}
		}
		lines = append(lines, fmt.Sprintf("%s: %q", name, values))
	}
	slices.Sort(lines)
	return lines
}

func gunzip(t *testing.T, body []byte) []byte {
	t.Helper()
	reader, err := gzip.NewReader(bytes.NewReader(body))
	expect.NoError(t, err)
	body, err = io.ReadAll(reader)
	expect.NoError(t, err)
	return body
}

func TestARouteIsAnsweredAsWithoutTheGuard(t *testing.T) {
	folder := t.TempDir()
	t.Setenv("TMPDIR", folder)
	s := start(t, passable)
	guard, err := nethttp.Middleware(s.guard, rig.FullMethod("Call"), func(r *http.Request) (proto.Message, error) {
		_, _ = r.Body.Read(make([]byte, 3))
		return &request{}, nil
	}, nethttp.WithMaxBodySize(100))
	expect.NoError(t, err)
	var current atomic.Pointer[http.Handler]
	var serving sync.Mutex // a flushed response may arrive before its call has ended
	url := s.listen(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		serving.Lock()
		defer serving.Unlock()
		(*current.Load()).ServeHTTP(w, r)
	}))
	http1 := &http.Client{Transport: &http.Transport{}}
	defer http1.CloseIdleConnections()

	seeds(t, 300, func(t *testing.T, seed uint64) {
		random := rand.New(rand.NewPCG(seed, 0))
		compression := pick(random, gzipLate, gzipEarly)
		outside, inside := []middleware{session("outer-session"), timeout, defaults}, []middleware{session("inner-session"), timeout}
		side := pick(random, &outside, &inside)
		*side = append(*side, compression)
		outerNames, outer := stack(random, outside...)
		innerNames, inner := stack(random, inside...)
		t.Log(outerNames, "guard", innerNames)
		runs := 0
		handler := inner(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			runs++
			respond(seed, w, r)
		}))
		client := *pick(random, s.client, http1)
		client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
		content, asForm, coding := strings.Repeat("x", pick(random, 0, 10, 100, 101, 5000)), random.IntN(3) == 0, pick(random, "gzip", "identity")

		send := func(h http.Handler, pairs ...string) (seen []any, replayed bool) {
			current.Store(&h)
			body, header := bytes.NewBufferString(content), headers(append(pairs, "Accept-Encoding", coding)...)
			if asForm {
				body = new(bytes.Buffer)
				form := multipart.NewWriter(body) // with a new boundary each time
				file, _ := form.CreateFormFile("file", "scan.png")
				_, _ = io.WriteString(file, content)
				expect.NoError(t, form.Close())
				header.Set("Content-Type", form.FormDataContentType())
			}
			r, err := http.NewRequestWithContext(context.Background(), http.MethodPost, url+"/orders?n=1", body)
			expect.NoError(t, err)
			r.Header = header
			res, err := client.Do(r)
			expect.NoError(t, err)
			defer res.Body.Close()
			got, err := io.ReadAll(res.Body)
			if expect.NoError(t, err); res.Header.Get("Content-Encoding") == "gzip" && len(got) > 0 {
				got = gunzip(t, got)
			}
			return []any{res.StatusCode, comparableFields(res.Header), comparableFields(res.Trailer), len(got), crc32.ChecksumIEEE(got)}, res.Header.Get("Idempotency-Replayed") == "true"
		}

		want, _ := send(outer(handler))
		marker := ""
		if len(innerNames) == 0 {
			marker = "by the guard alone"
		}
		for _, k := range []string{"", fmt.Sprint(seed), fmt.Sprint(seed)} {
			before := runs
			got, replayed := send(outer(guard(handler)), key, k, "Guarded", marker)
			expect.Equal(t, fmt.Sprintf("the answer with %s (replayed: %t)", cmp.Or(k, "no key"), replayed), got, want)
			expect.Equal(t, "it ran unless it was replayed", runs > before, !replayed)
		}
		expect.Equal(t, "runs", runs, 3)
		serving.Lock()
		defer serving.Unlock()
		left, err := os.ReadDir(folder)
		expect.NoError(t, err)
		expect.Equal(t, "temporary files", len(left), 0)
	})
}
