package limiter_test

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/ratelimit"
)

func proxied(t *testing.T, opts ratelimit.Options) (*redistest.Proxy, *ratelimit.Limiter, *ratelimit.Limiter) {
	t.Helper()
	endpoint, namespace := redistest.Shared(t, "redis"), redistest.Namespace(t)
	proxy, client := redistest.Through(t, endpoint)
	lim := ratelimit.New(newRedisStore(t, client, namespace), opts)
	take(t, lim, true, one(named("warm-up", newRule(ratelimit.FixedWindow, 1, time.Hour))))
	return proxy, lim, ratelimit.New(newRedisStore(t, endpoint.Client(t), namespace), ratelimit.Options{})
}

func remains(t *testing.T, lim *ratelimit.Limiter, rule *ratelimit.Rule, want int64) func() bool {
	t.Helper()
	return func() bool {
		result, err := lim.Inspect(t.Context(), rule, "")
		return err == nil && result.Limits[0].Remaining == want
	}
}

func TestLostReplyChargesAndRefundsOnce(t *testing.T) {
	for _, algorithm := range allAlgorithms[:3] {
		for lost := 1; lost <= 4; lost++ {
			proxy, lim, direct := proxied(t, ratelimit.Options{})
			rule := newRule(algorithm, 10, 999*time.Hour)
			proxy.LoseReply(lost)
			take(t, lim, true, one(rule))
			d := take(t, lim, true, reserve(rule, 6))
			expect.NoError(t, d.Settle(t.Context(), 4))
			take(t, lim, true, ratelimit.Check{Rule: rule, Cost: 5}) // fills it: a second run would refuse
			if wantRemaining(t, direct, rule, 0); proxy.Lost() != 1 {
				t.Fatalf("%d replies were lost, want 1", proxy.Lost())
			}
			wantRemaining(t, direct, newRule(algorithm, 20, 999*time.Hour), 10)
		}
	}
}

func TestSeveralRulesTakeOneRoundTrip(t *testing.T) {
	proxy, lim, _ := proxied(t, ratelimit.Options{})
	before := proxy.Batches()
	var checks []ratelimit.Check
	for i, algorithm := range allAlgorithms {
		checks = append(checks, reserve(named(strconv.Itoa(i), newRule(algorithm, 5, time.Hour)), 1))
	}
	if take(t, lim, true, checks...); proxy.Batches() != before+1 {
		t.Errorf("%d scripts ran", proxy.Batches()-before)
	}
}

func TestChargeOfACallerWhoLeftIsGivenBack(t *testing.T) {
	proxy, lim, direct := proxied(t, ratelimit.Options{})
	rule := newRule(ratelimit.FixedWindow, 5, time.Hour)
	proxy.HoldReplies()
	ctx, cancel := context.WithCancel(t.Context())
	left := make(chan error)
	go func() { _, err := lim.Reserve(ctx, rule, "", 2); left <- err }()
	expect.Await(t, "the charge", remains(t, direct, rule, 3))
	cancel()
	if err := <-left; !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	proxy.Restore()
	expect.Await(t, "the refund", remains(t, direct, rule, 5))
}

func TestSettlementOutlastsAnOutage(t *testing.T) {
	proxy, lim, direct := proxied(t, ratelimit.Options{})
	rule := newRule(ratelimit.SlidingWindow, 5, time.Hour)
	d := take(t, lim, true, reserve(rule, 4))
	proxy.Refuse()
	if !take(t, lim, true, one(rule)).Results[0].Degraded {
		t.Fatal("the store did not fail")
	}
	if err := d.Settle(t.Context(), 1); !errors.Is(err, ratelimit.ErrUnavailable) {
		t.Fatalf("got %v", err)
	}
	proxy.Restore()
	expect.Await(t, "the refund, and the fallback's charge", remains(t, direct, rule, 3))
}

func TestRememberedRefusal(t *testing.T) {
	var millis atomic.Int64
	proxy, lim, other := proxied(t, ratelimit.Options{Now: func() time.Time { return time.UnixMilli(1e12 + millis.Load()) }})
	rule := newRule(ratelimit.FixedWindow, 2, time.Hour)
	fill := func() *ratelimit.Decision {
		expect.NoError(t, lim.Reset(t.Context(), rule, ""))
		d := take(t, lim, true, ratelimit.Check{Rule: rule, Cost: 2})
		take(t, lim, false, one(rule))
		return d
	}

	fill()
	before := proxy.Scripts()
	for range 1000 {
		if d := take(t, lim, false, one(rule)); d.RetryAfter < 59*time.Minute || !d.Results[0].Limits[0].Full {
			t.Fatalf("a remembered refusal lost its details: %+v", d)
		}
		millis.Add(1)
	}
	if sent := proxy.Scripts() - before; sent > 25 {
		t.Errorf("%d of 1000 refusals reached Redis", sent)
	}

	take(t, lim, true, one(newRule(ratelimit.FixedWindow, 3, time.Hour))) // a raised limit
	expect.NoError(t, fill().Cancel(t.Context()))
	take(t, lim, true, one(rule)) // a refund here
	fill()
	expect.NoError(t, other.Reset(t.Context(), rule, ""))
	millis.Add(100)
	take(t, lim, true, one(rule)) // a reset elsewhere
}

func TestRememberedRefusalAnswersOnlyTheSameCall(t *testing.T) {
	frozen := time.Now()
	_, lim, other := proxied(t, ratelimit.Options{Now: func() time.Time { return frozen }})

	rule := newRule(ratelimit.FixedWindow, 2, time.Hour)
	take(t, lim, true, one(rule))
	take(t, lim, false, ratelimit.Check{Rule: rule, Cost: 2})
	take(t, lim, true, one(rule)) // a lower cost

	take(t, lim, false, one(rule))
	neighbour, id := one(rule), keyhash.Sum("", rule.Name, "")
	for i := 0; ; i++ {
		neighbour.Key = strconv.Itoa(i)
		if near := keyhash.Sum("", rule.Name, neighbour.Key); near[0] == id[0] && near[1] == id[1] {
			break
		}
	}
	take(t, lim, true, neighbour) // another key, remembered in the same slot

	hasty := waiting(ratelimit.NoWait, named("hasty", newRule(ratelimit.FixedWindow, 1, time.Hour)))
	running := take(t, other, true, reserve(hasty, 1))
	take(t, lim, false, one(hasty))
	expect.NoError(t, running.Settle(t.Context(), 0))
	take(t, lim, true, one(hasty)) // only a reservation was in the way

	queueing := waiting(10*time.Hour, named("queueing", newRule(ratelimit.FixedWindow, 1, time.Hour)))
	take(t, lim, true, one(queueing))
	if d, err := lim.Allow(t.Context(), queueing, ""); err != nil || d.Allowed {
		t.Fatalf("%+v, %v", d, err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := lim.Wait(ctx, queueing, "", 1); !errors.Is(err, context.Canceled) {
		t.Fatalf("a call that may queue got %v", err)
	}
}

func TestRememberedHintIsNotShortenedByASlowReply(t *testing.T) {
	var millis atomic.Int64
	proxy, lim, _ := proxied(t, ratelimit.Options{Now: func() time.Time { return time.UnixMilli(1e12 + millis.Load()) }})
	rule := newRule(ratelimit.FixedWindow, 1, time.Hour)
	take(t, lim, true, one(rule))
	proxy.HoldReplies()
	before, refused := proxy.Scripts(), make(chan *ratelimit.Decision, 1)
	go func() { d, _ := lim.Take(t.Context(), one(rule)); refused <- d }()
	expect.Await(t, "the question", func() bool { return proxy.Scripts() > before })
	millis.Add(30)
	proxy.Restore()
	first := <-refused
	millis.Add(10)
	if second := take(t, lim, false, one(rule)); first.RetryAfter-second.RetryAfter != 10*time.Millisecond {
		t.Errorf("the hint went from %v to %v in 10ms", first.RetryAfter, second.RetryAfter)
	}
}

func TestKeysAreSmallExpiringAndHoldNoValue(t *testing.T) {
	client, namespace := redistest.Shared(t, "redis").Client(t), redistest.Namespace(t)
	lim := ratelimit.New(newRedisStore(t, client, namespace), ratelimit.Options{})
	for i, algorithm := range allAlgorithms {
		rule := named("a {rule} "+strconv.Itoa(i), newRule(algorithm, 1e12, 20*time.Second))
		var callers sync.WaitGroup
		for range 50 {
			callers.Go(func() {
				for range 40 {
					if algorithm != ratelimit.LeakyBucket {
						take(t, lim, true, ratelimit.Check{Rule: rule, Key: "{+15550100}", Cost: 1e8})
					}
				}
			})
		}
		callers.Wait()
		take(t, lim, true, ratelimit.Check{Rule: rule, Key: "{+15550100}", Cost: 5e11})
	}
	keys := client.Keys(t.Context(), namespace+":r1:*").Val()
	if len(keys) != len(allAlgorithms) {
		t.Fatalf("keys: %q", keys)
	}
	for _, key := range keys {
		size, ttl := client.StrLen(t.Context(), key).Val(), client.PTTL(t.Context(), key).Val()
		if strings.ContainsAny(key, "{} ") || strings.Contains(key, "15550100") || size > 1200 || ttl <= 0 || ttl > 21*time.Second {
			t.Errorf("key %q has %d bytes and expires in %v", key, size, ttl)
		}
	}
}

func TestForeignValueFailsOnlyItsOwnKey(t *testing.T) {
	client, namespace := redistest.Shared(t, "redis").Client(t), redistest.Namespace(t)
	lim := ratelimit.New(newRedisStore(t, client, namespace), ratelimit.Options{})
	rule := newRule(ratelimit.FixedWindow, 1000, time.Hour)
	rule.OnStoreError = ratelimit.OnStoreErrorRefuse
	take(t, lim, true, one(rule))
	key := client.Keys(t.Context(), namespace+":r1:*").Val()[0]
	for _, junk := range []string{"two words", "[]", "[1,2]", `{"a":1}`, "[1,0,0,99999999999]", "[1,0,0,0,2,1000,5,0,0,0,0]", "4001xxxxxxxxxxxxxxx", "9999999999999999999"} {
		expect.NoError(t, client.Set(t.Context(), key, junk, time.Hour).Err())
		var callers sync.WaitGroup
		for i := range 20 {
			callers.Go(func() {
				if _, err := lim.Allow(t.Context(), rule, strings.Repeat("x", i%2)); (err != nil) != (i%2 == 0) {
					t.Errorf("value %q, caller %d: %v", junk, i, err)
				}
			})
		}
		callers.Wait()
		expect.NoError(t, lim.Reset(t.Context(), rule, ""))
		wantRemaining(t, lim, rule, 1000)
	}
}

func TestKeysSpreadOverTheCluster(t *testing.T) {
	client, namespace := redistest.Shared(t, "cluster").Client(t), redistest.Namespace(t)
	lim := ratelimit.New(newRedisStore(t, client, namespace), ratelimit.Options{})
	for i := range 300 {
		take(t, lim, true, ratelimit.Check{Rule: newRule(ratelimit.FixedWindow, 1, time.Hour), Key: "{tag}" + strconv.Itoa(i), Cost: 1})
	}
	cluster, ok := client.(*redis.ClusterClient)
	if !ok {
		t.Fatalf("the client is a %T", client)
	}
	expect.NoError(t, cluster.ForEachMaster(t.Context(), func(ctx context.Context, node *redis.Client) error {
		if n := len(node.Keys(ctx, namespace+":r1:*").Val()); n < 60 {
			t.Errorf("%v holds %d of 300 keys", node, n)
		}
		return nil
	}))
}

func TestAQuotaIsRefusedOnARedisThatEvicts(t *testing.T) {
	client := redistest.Start(t).Client(t)
	expect.NoError(t, errors.Join(client.ConfigSet(t.Context(), "maxmemory-policy", "volatile-lru").Err(), client.ConfigSet(t.Context(), "maxmemory", "1gb").Err()))
	for _, allowed := range []bool{false, true} {
		store, err := ratelimit.NewRedisStore(client, ratelimit.RedisOptions{AllowEviction: allowed, Timeout: 20 * time.Second})
		expect.NoError(t, err)
		lim := ratelimit.New(store, ratelimit.Options{})
		take(t, lim, true, one(named("plain", newRule(ratelimit.FixedWindow, 5, time.Hour))))
		if _, err := lim.Take(t.Context(), one(yearly(5, ratelimit.OnStoreErrorLocal))); (err == nil) != allowed {
			t.Errorf("with AllowEviction %v: %v", allowed, err)
		}
		expect.NoError(t, store.Close())
	}
}
