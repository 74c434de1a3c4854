package proxy_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
	"github.com/protoguard/protoguard/internal/testing/proctest"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
	"github.com/protoguard/protoguard/ledger"
)

const (
	tokens = `rate_limit: {name: "tokens" key: "request.id" shared: true metered: true cost: "10" spend: "response.used"
		labels: {key: "model" value: "request.phone"} limit: {count: 100 calendar: CALENDAR_YEAR}}`
	yearly = `rate_limit: {name: "calls" key: "request.id" limit: {count: 100 calendar: CALENDAR_YEAR}}`
)

// generate answers with n messages of 30 units each. With the header hold, it then waits for its caller to leave.
func generate(s grpc.ServerStream) error {
	req := new(request)
	err := s.RecvMsg(req)
	for i := int64(0); i < req.GetN() && err == nil; i++ {
		err = s.SendMsg(&response{Used: 30})
	}
	if rig.Header(s.Context(), "hold") != "" {
		<-s.Context().Done()
	}
	return err
}

func TestSpendAndTheLedger(t *testing.T) {
	t.Parallel()
	database := pgtest.Start(t).NewDatabase(t)
	book, err := ledger.NewPostgres(pgtest.Open(t, database), ledger.Options{Timeout: expect.Timeout})
	expect.NoError(t, err)
	billed := func(rule, id string) (units int64) {
		t.Helper()
		lines, err := book.Report(t.Context(), ledger.Query{Rule: rule, Key: []string{id}})
		expect.NoError(t, err)
		for _, line := range lines {
			if units += line.Units; rule == "tokens" {
				expect.Equal(t, "the labels", line.Labels, map[string]string{"model": "large"})
			}
		}
		return units
	}
	methods := rig.Methods{"Ask": tokens + yearly + anonymous, "Stream": tokens + yearly}
	redis := redistest.Start(t)
	flags := []string{"--ledger", database, "--redis", "redis://" + redis.Addr, "--store-timeout", "1m"}
	f := start(t, methods, flags...)
	f.handleWith(generate)
	ask := func(id string, n int64) *request { return &request{Id: id, Phone: "large", N: n} }
	// The row of a stream that is open, or whose caller has left, comes a little later.
	wantBilled := func(t *testing.T, id string, units, calls int64) {
		t.Helper()
		expect.NoError(t, expect.Retry("the rows", func(context.Context) error {
			if got := [2]int64{billed("tokens", id), billed("calls", id)}; got != [2]int64{units, calls} {
				return fmt.Errorf("tokens and calls: got %d, want %d and %d", got, units, calls)
			}
			return nil
		}))
	}

	t.Run("a replay is free", func(t *testing.T) {
		f.Call("Ask", ask("unary", 1), key, "k").Is(rig.OK)
		f.Call("Ask", ask("unary", 1), key, "k").Is(rig.Replayed)
		f.Call("Ask", ask("unary", 1)).Is(rig.OK)
		wantBilled(t, "unary", 60, 2)
	})
	t.Run("a message past the budget is withheld", func(t *testing.T) {
		r, received := f.Stream(t.Context(), "Stream", ask("greedy", 9), 99)
		r.Is(rig.Limited).By("tokens")
		expect.Equal(t, "messages", received, 3)
		wantBilled(t, "greedy", 90, 1)
	})
	t.Run("a caller who leaves pays for what was sent", func(t *testing.T) {
		r, _ := f.Stream(t.Context(), "Stream", ask("leaving", 2), 2, "hold", "1")
		r.Is("Canceled")
		wantBilled(t, "leaving", 60, 1)
	})
	t.Run("an open stream is billed before it ends", func(t *testing.T) {
		ctx, leave := context.WithCancel(t.Context())
		defer leave()
		go f.Stream(ctx, "Stream", ask("open", 1), 99, "hold", "1")
		wantBilled(t, "open", 30, 1)
	})
	t.Run("a call that finds no upstream has no row", func(t *testing.T) {
		p := proxytest.Start(t, binary, append(slices.Clone(flags), "--timeout", "1m",
			"--image", image(t, methods), "--upstream", proctest.Address(proctest.Port(t)))...)
		c := rig.Dial(t, p.Addr)
		c.Call("Ask", ask("lost", 1), key, "lost").Is("Unavailable")
		r, _ := c.Stream(t.Context(), "Stream", ask("lost", 1), 99)
		r.Is("Unavailable")
		expect.NoError(t, p.Signal(syscall.SIGTERM))
		awaitExit(t, p)
		wantBilled(t, "lost", 0, 0)
		_, received := f.Stream(t.Context(), "Stream", ask("lost", 9), 99)
		expect.Equal(t, "messages that the budget still has", received, 3)
	})
	t.Run("usage that Redis has lost comes back", func(t *testing.T) {
		expect.NoError(t, redis.Client(t).FlushAll(t.Context()).Err())
		next := start(t, methods, flags...)
		next.handleWith(generate)
		r, received := next.Stream(t.Context(), "Stream", ask("unary", 9), 99)
		r.Is(rig.Limited)
		expect.Equal(t, "messages", received, 1)
		wantBilled(t, "unary", 90, 3)
	})
}

const halfway = `rate_limit: {name: "calls" key: "request.id" limit: {count: 4 calendar: CALENDAR_YEAR notify_at: [50]}}`

func TestAThresholdIsPostedOnceForAllReplicas(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	var posts []string
	open := make(chan struct{})
	webhook := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		select {
		case <-open:
		case <-t.Context().Done():
		}
		mu.Lock()
		defer mu.Unlock()
		if posts = append(posts, string(body)); len(posts) == 1 {
			http.Redirect(w, r, "/login", http.StatusFound)
		}
	}))
	t.Cleanup(webhook.Close)
	namespace := redistest.Namespace(t)
	flags := append(onRedis(t, namespace), "--threshold-webhook", webhook.URL)
	replicas := []front{start(t, rig.Methods{"Get": halfway}, flags...), start(t, rig.Methods{"Get": halfway}, flags...)}
	for i := range 4 { // while the webhook hangs
		replicas[i%2].Call("Get", &request{Id: "ann"}).Is(rig.OK)
	}
	close(open)
	for _, f := range replicas {
		expect.NoError(t, f.proxy.Signal(syscall.SIGTERM))
		awaitExit(t, f.proxy)
	}

	mu.Lock()
	defer mu.Unlock()
	if len(posts) != 2 || posts[0] != posts[1] {
		t.Fatalf("got %q, want one notice and its retry", posts)
	}
	var got map[string]any
	expect.NoError(t, json.Unmarshal([]byte(posts[1]), &got))
	expect.Equal(t, "the notice", got, map[string]any{
		"namespace": namespace, "method": rig.FullMethod("Get"), "rule": "calls", "key": []any{"ann"}, "percent": 50.0, "used": 2.0, "included": 4.0,
		"period_end": fmt.Sprint(time.Now().UTC().Year()+1, "-01-01T00:00:00Z"),
	})
}

func TestAThresholdThatReachesNobodyIsLoggedWithoutSecrets(t *testing.T) {
	t.Parallel()
	for said, flags := range map[string][]string{
		"there is no --threshold-webhook": nil,
		"has missed a notice":             {"--timeout", "100ms", "--threshold-webhook", "http://" + proctest.Address(proctest.Port(t)) + "/secret"},
	} {
		f := start(t, rig.Methods{"Get": halfway}, flags...)
		for range 2 {
			f.Call("Get", &request{Id: "secret"}).Is(rig.OK)
		}
		expect.NoError(t, f.proxy.Signal(syscall.SIGTERM))
		awaitExit(t, f.proxy)
		contains(t, f.proxy.Log(), said, "rule=calls percent=50")
		expect.Equal(t, "the log has a secret", strings.Contains(f.proxy.Log(), "secret"), false)
	}
}
