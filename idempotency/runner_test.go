package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

// inBubble runs test on a fake clock, and fails it if a goroutine is left over.
func inBubble(t *testing.T, opts idempotency.Options, test func(*testing.T, *idempotency.Runner, *faultyStore)) {
	synctest.Test(t, func(t *testing.T) {
		store := &faultyStore{Store: newMemory()}
		test(t, newRunner(t, store, opts), store)
	})
}

func TestReplayLastsForTheTTL(t *testing.T) {
	inBubble(t, idempotency.Options{}, func(t *testing.T, r *idempotency.Runner, _ *faultyStore) {
		wantRun(t, r, pay, "first")
		time.Sleep(24*time.Hour - time.Millisecond)
		wantReplay(t, r, pay, "first")
		time.Sleep(time.Millisecond)
		wantRun(t, r, pay, "second")
	})
}

func TestNoPathSkipsTheFingerprint(t *testing.T) {
	inBubble(t, idempotency.Options{MaxResultSize: 5}, func(t *testing.T, r *idempotency.Runner, _ *faultyStore) {
		for name, end := range map[string]func(*idempotency.Claim){
			"running":   func(*idempotency.Claim) {},
			"completed": func(c *idempotency.Claim) { expect.NoError(t, c.Complete([]byte("ok"))) },
			"dropped":   func(c *idempotency.Claim) { expect.NoError(t, c.Complete([]byte("too large"))) },
			"abandoned": (*idempotency.Claim).Abandon,
		} {
			req := with(payRerun, func(r *idempotency.Request) { r.Key = name })
			end(begin(t, r, req))
			if name == "running" { // with a local queue to join
				go r.Begin(t.Context(), req) //nolint:errcheck // ends with the test
				synctest.Wait()
			}
			for _, req.Fingerprint = range [][]byte{nil, []byte("99 EUR")} {
				start := time.Now()
				_ = wantRefusal(t, r, req, idempotency.ErrKeyReused)
				if waited := time.Since(start); waited > 0 {
					t.Errorf("%s: waited %v for a refusal", name, waited)
				}
			}
		}
	})
}

func TestRecordsAreNotSharedByAccident(t *testing.T) {
	r := newRunner(t, newMemory(), idempotency.Options{})
	for _, parts := range [][3]string{
		{"pay", "ada", "1"}, {"refund", "ada", "1"}, {"pay", "bob", "1"}, {"pay", "", "1"},
		{"pay", "ada1", "1"}, {"pay", "ada", "11"}, {"paya", "da", "1"}, {"pay", "ada", " 1"},
	} {
		wantRun(t, r, idempotency.Request{Name: parts[0], Scope: parts[1], Key: parts[2]}, "result")
	}
}

func TestBadRequestsNameTheField(t *testing.T) {
	r := newRunner(t, newMemory(), idempotency.Options{})
	for field, req := range map[string]idempotency.Request{
		"Key":     {Name: "pay"}, // calls without a key must never share a record
		"Name":    {Key: "k", Name: strings.Repeat("n", 1025)},
		"TTL":     {Key: "k", TTL: 3600}, // seconds were meant
		"Lease":   {Key: "k", Lease: -time.Second},
		"Timeout": {Key: "k", Timeout: 1<<63 - 1},
	} {
		if err := wantRefusal(t, r, req, idempotency.ErrInvalid); !strings.Contains(fmt.Sprint(err), field) {
			t.Errorf("%v does not name %s", err, field)
		}
	}
}

func TestFunctionOutlivesItsCaller(t *testing.T) {
	inBubble(t, idempotency.Options{}, func(t *testing.T, r *idempotency.Runner, _ *faultyStore) {
		type traceKey struct{}
		ctx, cancel := context.WithTimeout(context.WithValue(t.Context(), traceKey{}, "trace"), time.Second)
		defer cancel()
		go r.Do(ctx, pay, func(ctx context.Context) ([]byte, error) { //nolint:errcheck // the retry checks the result
			time.Sleep(45 * time.Second) // several leases
			return fmt.Append(nil, ctx.Value(traceKey{}), " ", idempotency.Key(ctx), " ", idempotency.Attempt(ctx), ctx.Err()), nil
		})
		time.Sleep(40 * time.Second)
		wantReplay(t, r, payRerun, "trace order-1 1 <nil>")
	})
}

func TestTimeoutIsTheFunctionsDeadline(t *testing.T) {
	inBubble(t, idempotency.Options{}, func(t *testing.T, r *idempotency.Runner, _ *faultyStore) {
		start, claim := time.Now(), begin(t, r, pay)
		<-claim.Context().Done()
		if took, err := time.Since(start), claim.Context().Err(); took != time.Minute || !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("the context ended after %v with %v", took, err)
		}
		time.Sleep(time.Hour) // a function that ignores its deadline keeps the key
		_ = wantRefusal(t, r, payRerun, idempotency.ErrInProgress)
		expect.NoError(t, claim.Complete([]byte("slow")))
		wantReplay(t, r, pay, "slow")
	})
}

func TestErrorsAndPanics(t *testing.T) {
	declined := errors.New("declined")
	for name, test := range map[string]struct {
		fail func() error
		free bool
	}{
		"no effect": {func() error { return errors.Join(declined, idempotency.ErrNoEffect) }, true},
		"error":     {func() error { return declined }, false},
		"panic":     {func() error { panic(declined) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRunner(t, newMemory(), idempotency.Options{})
			ctx, cancel := context.WithCancel(t.Context())
			var err error
			func() {
				defer func() {
					if p, ok := recover().(error); ok {
						err = p
					}
				}()
				_, err = r.Do(ctx, pay, func(context.Context) ([]byte, error) { cancel(); return nil, test.fail() })
			}()
			if !errors.Is(err, declined) {
				t.Fatalf("the caller got %v", err)
			}
			if test.free {
				wantRun(t, r, pay, "retry")
				return
			}
			_ = wantRefusal(t, r, pay, idempotency.ErrOutcomeUnknown)
			got, err := r.Do(t.Context(), payRerun, func(ctx context.Context) ([]byte, error) {
				return fmt.Append(nil, idempotency.Attempt(ctx)), nil
			})
			if err != nil || string(got.Value) != "2" || got.Attempt != 2 {
				t.Fatalf("rerun = %+v, %v", got, err)
			}
			wantReplay(t, r, pay, "2")
		})
	}
}

func TestFailureIsReplayedOutsideATransaction(t *testing.T) {
	r := newRunner(t, newMemory(), idempotency.Options{})
	claim := begin(t, r, pay)
	if idempotency.Tx(claim.Context()) != nil {
		t.Error("the memory store gave a transaction")
	}
	claim.Fail([]byte("declined"))
	claim.Release() // only the first ending counts
	wantReplay(t, r, pay, "declined")
}

func TestOversizedResultKeepsTheFact(t *testing.T) {
	r := newRunner(t, newMemory(), idempotency.Options{})
	largest := strings.Repeat("x", 4<<20)
	wantRun(t, r, pay, largest)
	wantReplay(t, r, pay, largest)
	req := with(payRerun, func(r *idempotency.Request) { r.Key = "larger" })
	wantRun(t, r, req, largest+"x")
	_ = wantRefusal(t, r, req, idempotency.ErrResultNotStored)
}

func TestOperatorResolvesOrDeletes(t *testing.T) {
	r := newRunner(t, newMemory(), idempotency.Options{MaxResultSize: 10})
	key := idempotency.Request{Name: pay.Name, Scope: pay.Scope, Key: pay.Key}
	want := func(err, target error) {
		t.Helper()
		if !errors.Is(err, target) {
			t.Errorf("got %v, want %v", err, target)
		}
	}
	want(r.Resolve(t.Context(), key, nil), idempotency.ErrNotAbandoned)
	claim := begin(t, r, pay)
	want(r.Resolve(t.Context(), key, nil), idempotency.ErrNotAbandoned)
	want(r.Delete(t.Context(), key), idempotency.ErrInProgress)
	claim.Abandon()
	awaitState(t, r, key, idempotency.Abandoned)

	want(r.Resolve(t.Context(), key, make([]byte, 11)), idempotency.ErrInvalid)
	expect.NoError(t, r.Resolve(t.Context(), key, []byte("by hand")))
	want(r.Resolve(t.Context(), key, []byte("again")), idempotency.ErrNotAbandoned)
	wantReplay(t, r, pay, "by hand")
	expect.NoError(t, r.Delete(t.Context(), key))
	wantRun(t, r, pay, "anew")
}

func TestMemoryStoreRefusesRatherThanEvicts(t *testing.T) {
	now := time.Now()
	store := idempotency.NewMemoryStore(idempotency.MemoryOptions{MaxKeys: 3, MaxBytes: 10, Now: func() time.Time { return now }})
	r := newRunner(t, store, idempotency.Options{})
	key := func(k string) idempotency.Request { return idempotency.Request{Key: k, TTL: time.Hour} }
	wantRun(t, r, key("a"), "123456")
	wantRun(t, r, key("b"), "123456")
	wantRun(t, r, key("c"), "1234")
	_ = wantRefusal(t, r, key("d"), idempotency.ErrUnavailable)
	wantReplay(t, r, key("a"), "123456")
	_ = wantRefusal(t, r, key("b"), idempotency.ErrResultNotStored)
	wantReplay(t, r, key("c"), "1234")

	now = now.Add(time.Hour)
	wantRun(t, r, key("d"), "1234567890")
	wantReplay(t, r, key("d"), "1234567890")
	if n := store.Tracked() + r.Tracked(); n != 1 {
		t.Errorf("%d things are remembered, want the one live record", n)
	}
}
