package e2e_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
	"github.com/protoguard/protoguard/lock"
)

// Leases are long, so that no renewal adds a round trip.
const (
	tripsKey     = `idempotency: {wait: "0s", lease: "1h"}`
	tripsLimit   = `rate_limit: {name: "calls", limit: {count: 100, per: "24h"}}`
	tripsOutcome = `rate_limit: {name: "spend", cost: "5", final_cost: "2", wait: "0s", limit: {count: 6, per: "24h"}, algorithm: ALGORITHM_SLIDING_WINDOW}`
	tripsEach    = `lock: {name: "each", for_each: "request.list", wait: "0s", lease: "1h"}`
)

var tenElements = strings.Split("abcdefghij", "")

// userLock is a lock on the caller, which does not wait.
func userLock(name string) string {
	return fmt.Sprintf(`lock: {name: %q, key: "user", wait: "0s", lease: "1h"}`, name)
}

// A watched is a replica on one node, whose round trips a test can count and hold up.
type watched struct {
	rig.Replica
	t         *testing.T
	backend   *rig.Backend
	redis     redis.UniversalClient // not the replica's
	namespace string
	around    atomic.Pointer[rig.ScriptHook]
	trips     sync.Map // its keys are the scripts, each once however often it was sent
}

// startWatched runs inHandler, if set, before the backend.
func startWatched(t *testing.T, methods rig.Methods, inHandler func(context.Context, *watched), opts ...interceptor.Option) *watched {
	t.Helper()
	node := redistest.Shared(t, "redis")
	w := &watched{t: t, backend: rig.NewBackend(t), redis: node.Client(t), namespace: redistest.Namespace(t)}
	// With so small a pool no caller sends its own script, so one can leave while a hook holds that up.
	client := node.Client(t, func(o *redis.UniversalOptions) { o.PoolSize = 9 })
	client.AddHook(rig.ScriptHook(func(args string, send func() error) error {
		if around := w.around.Load(); around != nil {
			return (*around)(args, send)
		}
		if !isProbe(args) {
			w.trips.Store(args, nil)
		}
		return send()
	}))
	w.Replica = rig.Start(t, methods, func(ctx context.Context, req *rig.Request) (*rig.Response, error) {
		if inHandler != nil {
			inHandler(ctx, w)
		}
		return w.backend.Handle(ctx, req)
	}, append(opts, interceptor.WithRedis(client), interceptor.WithNamespace(w.namespace))...)
	return w
}

func (w *watched) hook(h rig.ScriptHook) { w.around.Store(&h) }

// keys returns the keys of a kind, such as "l1", or "l1:name".
func (w *watched) keys(kind string) []string {
	keys, err := w.redis.Keys(context.Background(), w.namespace+":"+kind+":*").Result()
	if err != nil {
		w.t.Error(err)
	}
	return keys
}

// held counts the holders of the keys of the locks whose names match.
func (w *watched) held(name string) (n int) {
	for _, key := range w.keys("l1:" + name) {
		n += int(w.redis.ZLexCount(context.Background(), key, "[h ", "(h!").Val())
	}
	return n
}

func (w *watched) resultStored() bool {
	return slices.ContainsFunc(w.keys("i1"), func(key string) bool {
		return strings.HasPrefix(w.redis.Get(context.Background(), key).Val(), "2c")
	})
}

func TestRoundTripsOfAnUncontendedCall(t *testing.T) {
	t.Parallel()
	three := userLock("a") + userLock("b") + tripsEach
	for name, tc := range map[string]struct {
		policy       string
		locks, trips int
	}{
		"a lock":                      {userLock("a"), 1, 2},
		"a limit, a key and a lock":   {tripsLimit + tripsKey + userLock("a"), 1, 3},
		"ten elements":                {tripsEach, 10, 2},
		"a limit, a key and ten":      {tripsLimit + tripsKey + tripsEach, 10, 3},
		"three locks":                 {three, 12, 2},
		"a limit, a key and three":    {tripsLimit + tripsKey + three, 12, 3},
		"a lock that does not apply":  {tripsKey + `lock: {name: "aa", when: "request.n == 1"}` + three, 12, 2},
		"a variable that a limit has": {`rate_limit: {name: "r", key: "vars.v", limit: {count: 9, per: "24h"}} lock: {name: "v", key: "vars.v", lease: "1h"}` + tripsKey, 1, 3},
	} {
		t.Run(name, func(t *testing.T) {
			var held atomic.Int64
			w := startWatched(t, rig.Methods{"Pay": tc.policy}, func(_ context.Context, w *watched) { held.Store(int64(w.held("*"))) },
				interceptor.WithVar("v", func(context.Context, proto.Message) (string, error) { return "v", nil }))
			w.Call("Pay", &rig.Request{List: tenElements}, key, "k").Is(rig.OK)
			trips := 0
			for range w.trips.Range {
				trips++
			}
			expect.Equal(t, "round trips", trips, tc.trips)
			expect.Equal(t, "locks held in the handler", int(held.Load()), tc.locks)
			expect.Equal(t, "locks held after the call", w.held("*"), 0)
			expect.Equal(t, "the result is stored", w.resultStored(), strings.Contains(tc.policy, tripsKey))
		})
	}
}

func TestNothingAfterTheHandlerWaitsForAReply(t *testing.T) {
	t.Parallel()
	replies := make(chan struct{})
	letRepliesThrough := sync.OnceFunc(func() { close(replies) })
	defer letRepliesThrough()
	var limitKey, reserved atomic.Value
	value := func(w *watched) string { return w.redis.Get(context.Background(), limitKey.Load().(string)).Val() }
	w := startWatched(t, rig.Methods{"Pay": tripsOutcome + tripsKey + userLock("a") + tripsEach}, func(_ context.Context, w *watched) {
		limitKey.Store(w.keys("*:spend")[0])
		reserved.Store(value(w))
		w.hook(func(_ string, send func() error) error {
			err := send()
			if !redis.HasErrorPrefix(err, "NOSCRIPT") {
				<-replies
			}
			return err
		})
	})
	result := w.Go("Pay", &rig.Request{List: tenElements}, key, "k")
	w.backend.AwaitRuns(t, 1)
	expect.Await(t, "the result, the settlement and the unlock", func() bool {
		return w.resultStored() && w.held("*") == 0 && value(w) != reserved.Load()
	})
	letRepliesThrough()
	result().Is(rig.OK)
}

// A lock's key outlasts its holder, so its absence shows that nobody held it.
func TestACallThatDoesNotRunNeverHoldsALock(t *testing.T) {
	t.Parallel()
	const scoped = `idempotency: {scope: "'all'", wait: "0s", lease: "1h"} lock: {name: "a", when: "user == 'second'", lease: "1h"}`
	w := startWatched(t, rig.Methods{
		"Pay":     scoped,
		"Once":    scoped + `rate_limit: {name: "once", limit: {count: 1, per: "24h"}, algorithm: ALGORITHM_SLIDING_WINDOW}`,
		"Outcome": scoped + tripsOutcome,
	}, nil)
	second := func(method, id, k, want string) {
		t.Helper()
		w.Call(method, &rig.Request{Id: id}, key, k, "user", "second").Is(want)
		expect.Equal(t, "lock keys after "+want, w.keys("l1"), []string{})
	}
	first := w.Go("Pay", &rig.Request{Id: "1"}, key, "k", "hold", "yes")
	w.backend.AwaitRuns(t, 1)
	second("Pay", "1", "k", "IDEMPOTENCY_IN_PROGRESS")
	w.backend.Release(t)
	first().Is(rig.OK)
	second("Pay", "1", "k", rig.Replayed)
	second("Pay", "2", "k", "IDEMPOTENCY_KEY_REUSED")
	for _, method := range []string{"Once", "Outcome"} {
		w.Call(method, &rig.Request{Id: "1"}, key, "k").Is(rig.OK)
		second(method, "1", "other", rig.Limited)
	}
	expect.Equal(t, "records", len(w.keys("i1")), 3)
}

func TestLocksAreEvaluatedEarlyOnlyWhereThatCannotShow(t *testing.T) {
	t.Parallel()
	var w *watched
	var computed, heldThen atomic.Int64
	w = startWatched(t, rig.Methods{
		"Var":   tripsKey + userLock("a") + `lock: {name: "b", key: "vars.v", lease: "1h"}`,
		"Fails": tripsKey + userLock("a") + `lock: {name: "c", permits_from: "metadata['permits'] == '' ? 1 : int(metadata['permits'])"}`,
	}, nil, interceptor.WithVar("v", func(context.Context, proto.Message) (string, error) {
		computed.Add(1)
		heldThen.Store(int64(w.held("a")))
		return "v", nil
	}))
	w.Call("Var", &rig.Request{}, key, "k").Is(rig.OK)
	w.Call("Var", &rig.Request{}, key, "k").Is(rig.Replayed)
	expect.Equal(t, "computations of the variable", computed.Load(), 1)
	expect.Equal(t, "earlier locks held meanwhile", heldThen.Load(), 1)

	w.Call("Fails", &rig.Request{}, key, "k").Is(rig.OK)
	for permits, refusal := range map[string]string{"0": rig.Busy, "many": "RULE_EVALUATION_FAILED"} {
		w.Call("Fails", &rig.Request{}, key, "k", "permits", permits).Is(rig.Replayed)
		w.Call("Fails", &rig.Request{}, key, "new", "permits", permits).Is(refusal).By("c")
		expect.Equal(t, "locks left", w.held("*"), 0)
	}
}

func TestAWaiterHoldsNoLaterLock(t *testing.T) {
	t.Parallel()
	const b = `lock: {name: "b", key: "user", wait: "1m", lease: "1h"}`
	for _, idempotency := range []string{"", tripsKey} {
		w := startWatched(t, rig.Methods{"Hold": b, "Pay": idempotency + userLock("a") + b + userLock("c")}, nil)
		holder := w.Go("Hold", &rig.Request{}, "hold", "yes")
		w.backend.AwaitRuns(t, 1)
		waiter := w.Go("Pay", &rig.Request{}, key, "k")
		expect.Await(t, "the waiter", func() bool { return w.redis.ZLexCount(t.Context(), w.keys("l1:b")[0], "[q ", "(q!").Val() == 1 })
		expect.Equal(t, "holders of the earlier lock", w.held("a"), 1)
		expect.Equal(t, "keys of the later lock", w.keys("l1:c"), []string{})
		w.backend.Release(t)
		holder().Is(rig.OK)
		waiter().Is(rig.OK)
	}
}

func TestARetryFindsNoLockOfACallerWhoLeftDuringItsClaim(t *testing.T) {
	t.Parallel()
	w := startWatched(t, rig.Methods{"Pay": tripsKey + userLock("a")}, nil)
	ctx, leave := context.WithCancel(metadata.NewIncomingContext(t.Context(), metadata.Pairs(key, "k")))
	defer leave()
	left := make(chan struct{})
	w.hook(func(args string, send func() error) error {
		if strings.Contains(args, " release ") && !strings.Contains(args, ":i1:") {
			return replyError{} // only the release of the key gets through
		}
		err := send()
		if err == nil && strings.Contains(args, " claim ") && ctx.Err() == nil {
			leave()
			<-left
		}
		return err
	})
	outcome := w.Direct(ctx, "Pay", &rig.Request{}).Outcome
	close(left)
	expect.Equal(t, "the first call", outcome, codes.Canceled.String())
	expect.Await(t, "the key to be freed", func() bool {
		keys := w.keys("i1")
		return len(keys) == 0 || !strings.HasPrefix(w.redis.Get(t.Context(), keys[0]).Val(), "1r")
	})
	expect.Equal(t, "locks held once the key is free", w.held("*"), 0)
	w.around.Store(nil)
	w.Call("Pay", &rig.Request{}, key, "k").Is(rig.OK).Says("run 1")
}

// A replyError passes for a reply of Redis, and so is no outage.
type replyError struct{}

func (replyError) Error() string { return "ERR not now" }
func (replyError) RedisError()   {}

func TestLocksTakenAheadAreFreedAfterAPanic(t *testing.T) {
	t.Parallel()
	for _, rule := range []string{"idempotency", "a"} {
		w := startWatched(t, rig.Methods{"Pay": tripsKey + userLock("a") + userLock("b")}, nil,
			interceptor.WithDecisionHook(func(_ context.Context, d interceptor.Decision) {
				if d.Rule == rule {
					panic("boom")
				}
			}))
		func() {
			defer func() { expect.Equal[any](t, "the panic", recover(), "boom") }()
			w.Direct(metadata.NewIncomingContext(t.Context(), metadata.Pairs(key, "k")), "Pay", &rig.Request{})
		}()
		expect.Equal(t, "locks left", w.held("*"), 0)
	}
}

func TestALockThatLapsedBeforeItsTurnIsAskedForAgain(t *testing.T) {
	t.Parallel()
	claimed, taken := make(chan struct{}), make(chan struct{})
	w := startWatched(t, rig.Methods{
		"Pay":  tripsKey + `lock: {name: "a", wait: "0s", lease: "200ms"}` + userLock("b"),
		"Hold": `lock: {name: "a", wait: "1m", lease: "1h"}`,
	}, nil, interceptor.WithDecisionHook(func(_ context.Context, d interceptor.Decision) {
		if d.Rule == "idempotency" {
			close(claimed)
			<-taken
		}
	}))
	stalled := w.Go("Pay", &rig.Request{}, key, "k")
	<-claimed
	holder := w.Go("Hold", &rig.Request{}, "hold", "yes")
	w.backend.AwaitRuns(t, 1)
	close(taken)
	stalled().Is(rig.Busy).By("a")
	expect.Equal(t, "holders of the later lock", w.held("b"), 0)
	w.backend.Release(t)
	holder().Is(rig.OK)
}

func TestADamagedLockHarmsNeitherTheKeyNorTheOtherLocks(t *testing.T) {
	t.Parallel()
	w := startWatched(t, rig.Methods{"Pay": tripsKey + userLock("a") + userLock("b")}, func(ctx context.Context, w *watched) {
		w.redis.Set(ctx, w.keys("l1:b")[0], "text", 0)
	})
	w.Call("Pay", &rig.Request{}, key, "k").Is(rig.OK)
	expect.Equal(t, "holders of the sound lock", w.held("a"), 0)
	w.Call("Pay", &rig.Request{}, key, "k").Is(rig.Replayed)
	w.Call("Pay", &rig.Request{}, key, "new").Is(rig.Unavailable).By("b")
	expect.Equal(t, "holders of the sound lock", w.held("a"), 0)
	expect.Equal(t, "records", len(w.keys("i1")), 1)
}

func TestKeysTakenTogetherHaveRisingTokensAndReportTheirLoss(t *testing.T) {
	t.Parallel()
	client, namespace := redistest.Shared(t, "redis").Client(t), redistest.Namespace(t)
	store, err := lock.NewRedisStore(client, lock.RedisOptions{Namespace: namespace, Timeout: expect.Timeout})
	expect.NoError(t, err)
	defer store.Close()
	locker := lock.New(store, lock.Options{})
	defer locker.Close()
	many := lock.Request{Name: "many", Lease: expect.Timeout * 10}
	for i := range 300 { // more than one script takes
		many.Keys = append(many.Keys, fmt.Sprint(i))
	}
	latest := map[string]int64{}
	for _, n := range []int{300, 10, 10} {
		req := many
		req.Keys = many.Keys[:n]
		expect.NoError(t, locker.Do(t.Context(), req, func(ctx context.Context) error {
			for _, k := range req.Keys {
				token, _ := lock.TokenFor(ctx, "many", k)
				state, err := locker.Inspect(ctx, "many", k)
				if err != nil || len(state.Holders) != 1 || state.Holders[0].Token != token || token <= latest[k] {
					return fmt.Errorf("key %s has the token %d after %d, and is %+v: %w", k, token, latest[k], state, err)
				}
				latest[k] = token
			}
			return nil
		}))
	}

	many.Name, many.Keys = "lost", tenElements
	err = locker.Do(t.Context(), many, func(ctx context.Context) error {
		return client.Del(ctx, client.Keys(ctx, namespace+":l1:lost:*").Val()[0]).Err()
	})
	expect.Equal(t, "a key that Redis lost is reported", errors.Is(err, lock.ErrLost), true)
}
