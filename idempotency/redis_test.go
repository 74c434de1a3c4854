package idempotency_test

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func redisRunner(t testing.TB, client redis.UniversalClient, opts idempotency.RedisOptions) *idempotency.Runner {
	return newRunner(t, newRedis(t, client, opts), idempotency.Options{})
}

func TestRedisStoredFormat(t *testing.T) {
	var fixtures []struct {
		Key, RedisKey, Hex, State, Result string
		Attempt                           int
		FingerprintVersion                uint32
	}
	text, err := os.ReadFile("testdata/redis.json")
	expect.NoError(t, err)
	expect.NoError(t, json.Unmarshal(text, &fixtures))
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		r := redisRunner(t, client, idempotency.RedisOptions{})
		for _, f := range fixtures {
			value, err := hex.DecodeString(f.Hex)
			expect.NoError(t, err)
			expect.NoError(t, client.Set(t.Context(), f.RedisKey, value, time.Minute).Err())
			req := with(payRerun, func(r *idempotency.Request) { r.Key, r.Wait = f.Key, idempotency.NoWait })
			got, err := r.Inspect(t.Context(), req)
			if err != nil || got.State.String() != f.State || got.Attempt != f.Attempt || string(got.Result) != f.Result || got.FingerprintVersion != f.FingerprintVersion {
				t.Errorf("%s reads as %+v, %v", f.Key, got, err)
			}
			switch f.State {
			case "completed":
				wantReplay(t, r, req, f.Result)
			case "abandoned", "absent":
				wantRun(t, r, req, "rerun")
			}
		}
	})
}

func TestUnreadableRecordNeverRunsAgain(t *testing.T) {
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		ctx, namespace := t.Context(), redistest.Namespace(t)
		r := redisRunner(t, client, idempotency.RedisOptions{Namespace: namespace})
		key := namespace + ":i1:pay:d04KZ1xeXURrVK4Q8OLH5w"
		begin(t, r, pay).Abandon()
		good, err := client.Get(ctx, key).Result()
		expect.NoError(t, err)
		for _, damage := range []func() error{
			func() error { return client.Set(ctx, key, "", 0).Err() },
			func() error { return client.Set(ctx, key, good[:30], 0).Err() },
			func() error { return client.Set(ctx, key, good[:45], 0).Err() },
			func() error { return client.Set(ctx, key, good+"x", 0).Err() },
			func() error { return client.Set(ctx, key, "3"+good[1:], 0).Err() },
			func() error { return client.Set(ctx, key, "2z"+good[2:], 0).Err() },
			func() error { return client.Set(ctx, key, "1v"+good[2:], 0).Err() }, // one byte from a free key
			func() error { return client.Set(ctx, key, "1v!"+good[3:], 0).Err() },
			func() error { return client.HSet(ctx, key, "another", "type").Err() },
		} {
			expect.NoError(t, damage())
			_ = wantRefusal(t, r, payRerun, idempotency.ErrOutcomeUnknown)
			awaitState(t, r, pay, idempotency.Unreadable)
			expect.NoError(t, r.Delete(ctx, pay))
		}
		wantRun(t, r, pay, "after the deletion")
	})
}

func TestRedisKeysExpireAndHoldNoValues(t *testing.T) {
	client := redistest.Start(t).Client(t)
	r := redisRunner(t, client, idempotency.RedisOptions{})
	req := func(key string) idempotency.Request {
		return idempotency.Request{Name: "pay", Scope: "secret", Key: "{secret}" + key, Fingerprint: []byte("secret")}
	}
	begin(t, r, req("running"))
	begin(t, r, req("abandoned")).Abandon()
	wantRun(t, r, req("completed"), "result")
	keys := client.Keys(t.Context(), "pg:i1:*").Val()
	if len(keys) != 3 {
		t.Fatalf("keys: %q", keys)
	}
	for _, key := range keys {
		value, ttl := client.Get(t.Context(), key).Val(), client.PTTL(t.Context(), key).Val()
		if strings.Contains(key+value, "secret") || ttl < 23*time.Hour || ttl > 25*time.Hour {
			t.Errorf("%s = %q for %v", key, value, ttl)
		}
	}
	wantRun(t, redisRunner(t, client, idempotency.RedisOptions{Namespace: "other"}), req("completed"), "theirs")
}

func TestRedisTraffic(t *testing.T) {
	server := redistest.Start(t)
	admin, proxy := server.Client(t), redistest.NewProxy(t, server.Addr)
	running := goleak.IgnoreCurrent()
	t.Run("calls", func(t *testing.T) {
		r := redisRunner(t, proxy.Client(t), idempotency.RedisOptions{})
		scripts := func(f func()) int { before := proxy.Batches(); f(); return proxy.Batches() - before }
		published := func() bool { return strings.Contains(admin.Info(t.Context(), "commandstats").Val(), "cmdstat_publish") }
		slow := with(pay, func(r *idempotency.Request) { r.Lease, r.Wait = time.Hour, expect.Timeout })

		if n := scripts(func() { wantRun(t, r, slow, "first") }); n != 2 || published() {
			t.Errorf("a first call took %d round trips; published: %t", n, published())
		}
		if n := scripts(func() { wantReplay(t, r, slow, "first") }); n != 1 {
			t.Errorf("a replay took %d round trips", n)
		}

		slow.Key = "contended"
		claim := begin(t, r, slow)
		var wg sync.WaitGroup
		start := time.Now()
		n := scripts(func() {
			for i := range 100 {
				wg.Go(func() { wantReplay(t, r, slow, "first") })
				expect.Await(t, "the duplicate to wait", func() bool { return r.Waiters() == i+1 })
			}
			expect.NoError(t, claim.Complete([]byte("first")))
			wg.Wait()
		})
		if polls := int(time.Since(start).Seconds()); n > 5+polls || !published() {
			t.Errorf("100 duplicates took %d round trips; published: %t", n, published())
		}
	})
	proxy.Cut()
	goleak.VerifyNone(t, running)
}

func TestEachReplyLostInTurn(t *testing.T) {
	for _, name := range []string{"redis", "cluster"} {
		t.Run(name, func(t *testing.T) {
			proxy, client := redistest.Through(t, redistest.Shared(t, name))
			r := redisRunner(t, client, idempotency.RedisOptions{Namespace: redistest.Namespace(t)})
			large := strings.Repeat("x", 100_000) // too large for a receipt
			const rounds = 10
			for n := 1; n <= rounds; n++ {
				req := idempotency.Request{Key: strconv.Itoa(n), Lease: time.Hour, Wait: idempotency.NoWait, RerunAbandoned: true}
				proxy.LoseReply(n)
				begin(t, r, req).Release()
				begin(t, r, req).Abandon()
				claim := begin(t, r, req)
				if attempt := idempotency.Attempt(claim.Context()); attempt != 2 {
					t.Errorf("reply %d lost: attempt %d, want 2", n, attempt)
				}
				expect.NoError(t, claim.Complete([]byte(large)))
				wantReplay(t, r, req, large)
				expect.NoError(t, r.Delete(t.Context(), req))
				wantRun(t, r, req, "anew")
				if proxy.Lost() != n {
					t.Fatalf("%d replies were lost, want %d", proxy.Lost(), n)
				}
			}
		})
	}
}

func TestScriptFlushAndRestartGoUnnoticed(t *testing.T) {
	server := redistest.Start(t)
	client := server.Client(t)
	r := redisRunner(t, client, idempotency.RedisOptions{})
	claim := begin(t, r, pay)
	expect.NoError(t, client.ScriptFlush(t.Context()).Err())
	expect.NoError(t, claim.Complete([]byte("first")))
	expect.NoError(t, client.ScriptFlush(t.Context()).Err())
	wantReplay(t, r, pay, "first")

	req := idempotency.Request{Key: "across a restart"}
	claim = begin(t, r, req)
	server.Restart(t)
	expect.NoError(t, claim.Complete([]byte("kept")))
	awaitState(t, r, req, idempotency.Completed)
}

// hasty returns a Runner with a short store timeout, and one that sees the truth.
func hasty(t *testing.T, server *redistest.Server, client redis.UniversalClient, replicas int) (r, witness *idempotency.Runner) {
	r = redisRunner(t, client, idempotency.RedisOptions{Timeout: 300 * time.Millisecond, Replicas: replicas})
	awaitState(t, r, pay, idempotency.Absent)
	return r, redisRunner(t, server.Client(t), idempotency.RedisOptions{})
}

func TestResultSurvivesARedisOutage(t *testing.T) {
	server := redistest.Start(t)
	admin, proxy := server.Client(t), redistest.NewProxy(t, server.Addr)
	r, witness := hasty(t, server, proxy.Client(t), 0)
	for name, outage := range map[string]func(){
		"refusing":      proxy.Refuse,
		"silent":        proxy.Silence,
		"out of memory": func() { expect.NoError(t, admin.ConfigSet(t.Context(), "maxmemory", "1").Err()) },
	} {
		req := idempotency.Request{Key: name, Lease: time.Hour}
		var claim *idempotency.Claim
		expect.Await(t, "a claim", func() bool { claim, _, _ = r.Begin(t.Context(), req); return claim != nil })
		outage()
		expect.NoError(t, claim.Complete([]byte("first")))
		_ = wantRefusal(t, r, idempotency.Request{Key: "during " + name}, idempotency.ErrUnavailable)
		proxy.Restore()
		expect.NoError(t, admin.ConfigSet(t.Context(), "maxmemory", "0").Err())
		awaitState(t, witness, req, idempotency.Completed)
		wantReplay(t, witness, req, "first")
	}
}

func TestClaimThatRanUnheardIsUndone(t *testing.T) {
	for _, how := range []string{"timed out", "cancelled"} {
		t.Run(how, func(t *testing.T) {
			server := redistest.Start(t)
			proxy := redistest.NewProxy(t, server.Addr)
			r, witness := hasty(t, server, proxy.Client(t), 0)
			want := idempotency.ErrUnavailable
			if how == "cancelled" {
				r, want = redisRunner(t, proxy.Client(t), idempotency.RedisOptions{}), context.Canceled
				awaitState(t, r, pay, idempotency.Absent)
			}
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			proxy.HoldReplies()
			failed := make(chan error)
			go func() { _, err := r.Do(ctx, pay, returns("unwanted")); failed <- err }()
			awaitState(t, witness, pay, idempotency.Running)
			if how == "cancelled" {
				cancel()
			}
			if err := <-failed; !errors.Is(err, want) {
				t.Fatalf("Do: %v, want %v", err, want)
			}
			proxy.Refuse() // the reply never comes
			proxy.Restore()
			awaitState(t, witness, pay, idempotency.Absent)
			wantRun(t, witness, pay, "retry")
		})
	}
}

// The Runner's own undo is dropped when its backlog is full.
func TestStoreUndoesAGrantThatArrivesLate(t *testing.T) {
	server := redistest.Start(t)
	proxy := redistest.NewProxy(t, server.Addr)
	store, witness := newRedis(t, proxy.Client(t), idempotency.RedisOptions{}), newRedis(t, server.Client(t), idempotency.RedisOptions{})
	ticket := idempotency.Ticket{TTL: time.Hour, Lease: time.Hour}
	await := func(s idempotency.Store, want idempotency.State) {
		expect.Await(t, "the record to be "+want.String(), func() bool {
			record, err := s.Get(t.Context(), ticket.ID)
			return err == nil && record.State == want
		})
	}
	await(store, idempotency.Absent) // opens a connection
	proxy.HoldReplies()
	ctx, cancel := context.WithCancel(t.Context())
	failed := make(chan error)
	go func() { _, _, err := store.Claim(ctx, ticket); failed <- err }()
	await(witness, idempotency.Running)
	cancel()
	if err := <-failed; !errors.Is(err, context.Canceled) {
		t.Fatalf("Claim: %v", err)
	}
	proxy.Restore()
	await(witness, idempotency.Absent)
}

func TestUndoThatOvertakesItsClaim(t *testing.T) {
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		store := newRedis(t, client, idempotency.RedisOptions{Namespace: redistest.Namespace(t)})
		ticket := func(token byte) idempotency.Ticket {
			return idempotency.Ticket{Token: [16]byte{token}, TTL: time.Hour, Lease: time.Hour}
		}
		for token := range byte(20) {
			_, err := store.Finish(t.Context(), ticket(token+1), idempotency.Ending{State: idempotency.Absent})
			expect.NoError(t, err)
		}
		for token := byte(5); token <= 21; token++ {
			if _, granted, _ := store.Claim(t.Context(), ticket(token)); granted != (token == 21) {
				t.Errorf("claim %d granted: %t", token, granted)
			}
		}
	})
}

func TestClaimsAndResultsWaitForReplicas(t *testing.T) {
	server := redistest.Start(t)
	replica := server.StartReplica(t)
	wantRun(t, redisRunner(t, server.Client(t), idempotency.RedisOptions{Replicas: 1}), idempotency.Request{Key: "k"}, "first")
	if keys := replica.Client(t).Keys(t.Context(), "pg:i1:*").Val(); len(keys) != 1 {
		t.Fatalf("the replica has %q", keys)
	}

	r, witness := hasty(t, server, server.Client(t), 1)
	replica.Freeze(t)
	_ = wantRefusal(t, r, pay, idempotency.ErrUnavailable)
	store := newRedis(t, server.Client(t), idempotency.RedisOptions{Timeout: 300 * time.Millisecond, Replicas: 1})
	if _, err := store.Finish(t.Context(), idempotency.Ticket{TTL: time.Hour}, idempotency.Ending{State: idempotency.Completed}); err == nil {
		t.Error("a result counted as stored without its replica")
	}
	replica.Thaw(t)
	wantRun(t, witness, with(pay, func(r *idempotency.Request) { r.Wait = expect.Timeout }), "retry")
}
