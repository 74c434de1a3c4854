package lock_test

import (
	"context"
	"encoding/json"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/lock"
	"github.com/protoguard/protoguard/lock/locktest"
)

func TestRedisStore(t *testing.T) {
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		locktest.TestStore(t, func(t *testing.T) lock.Store {
			return newRedisStore(t, client, lock.RedisOptions{Namespace: redistest.Namespace(t)})
		})
	})
}

func TestRingIsRefused(t *testing.T) {
	ring := redis.NewRing(&redis.RingOptions{})
	defer ring.Close()
	if _, err := lock.NewRedisStore(ring, lock.RedisOptions{}); err == nil || !strings.Contains(err.Error(), "Ring") {
		t.Errorf("got %v, want an error about the Ring", err)
	}
}

func claim(owner string) lock.Claim {
	return lock.Claim{ID: lock.ID{Name: "job", Hash: "h"}, Owner: owner, Permits: 1, Lease: time.Hour, QueueLease: time.Hour, MaxQueue: 9}
}

func TestReleaseBarsTheAcquireThatItOvertook(t *testing.T) {
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		store := newRedisStore(t, client, lock.RedisOptions{Namespace: redistest.Namespace(t)})
		if _, err := store.Release(t.Context(), claim("late")); err != nil {
			t.Fatal(err)
		}
		if place, err := store.Acquire(t.Context(), claim("late")); err != nil || place.Status != lock.Absent {
			t.Errorf("the overtaken Acquire() = %+v, %v", place, err)
		}
		if place, err := store.Acquire(t.Context(), claim("next")); err != nil || place.Status != lock.Held {
			t.Errorf("the next Acquire() = %+v, %v", place, err)
		}
	})
}

func TestKeysExpireAndTokensStillRise(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client(t)
	locker := newLocker(t, newRedisStore(t, client, lock.RedisOptions{}))
	req := lock.Request{Name: "job", Keys: []string{"+15550100"}, Lease: time.Hour}
	held := acquire(t, locker, req)
	for _, key := range client.Keys(t.Context(), "*").Val() {
		ttl := client.PTTL(t.Context(), key).Val()
		if ttl <= 0 || strings.Contains(key, ":l1:") && ttl < 59*time.Minute {
			t.Errorf("%s expires in %v", key, ttl)
		}
		if stored := key + strings.Join(client.ZRange(t.Context(), key, 0, -1).Val(), ""); strings.Contains(stored, "+15550100") {
			t.Errorf("the caller's key is stored in %q", stored)
		}
	}
	release(t, held)
	expect.Await(t, "the key to expire", func() bool { return len(client.Keys(t.Context(), "pg:l1:*").Val()) == 0 })
	if token(t, acquire(t, locker, req), "job") <= token(t, held, "job") {
		t.Error("the token fell")
	}
}

// The fixture's times lie in the future, as they would after Redis's clock was set back.
func TestFormatVersion1(t *testing.T) {
	var fixture struct {
		Name, Key, RedisKey string
		Members             []string
	}
	data, err := os.ReadFile("testdata/l1.json")
	if err == nil {
		err = json.Unmarshal(data, &fixture)
	}
	if err != nil {
		t.Fatal(err)
	}
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		ctx, namespace := t.Context(), redistest.Namespace(t)
		key := namespace + strings.TrimPrefix(fixture.RedisKey, "pg")
		for _, member := range fixture.Members {
			client.ZAdd(ctx, key, redis.Z{Member: member})
		}
		store := newRedisStore(t, client, lock.RedisOptions{Namespace: namespace})
		locker := newLocker(t, store)
		state, err := locker.Inspect(ctx, fixture.Name, fixture.Key)
		if err != nil || len(state.Holders) != 1 || len(state.Queue) != 1 ||
			state.Holders[0].Owner != "web-1/7/A" || state.Holders[0].Token != 7000000000000001 || state.Queue[0].Owner != "web-2/7/B" {
			t.Fatalf("Inspect() = %+v, %v", state, err)
		}

		c := claim("web-1/7/A")
		c.ID = lock.ID{Name: fixture.Name, Hash: key[len(key)-22:]}
		if place, err := store.Renew(ctx, c); err != nil || place.Status != lock.Held {
			t.Fatalf("Renew() = %+v, %v", place, err)
		}
		if got := client.ZRange(ctx, key, 0, -1).Val(); !slices.Equal(got, fixture.Members) {
			t.Errorf("written back as %q", got)
		}
		for _, c.Owner = range []string{"web-1/7/A", "web-2/7/B"} {
			if found, err := store.Release(ctx, c); !found || err != nil {
				t.Fatalf("Release(%s) = %v, %v", c.Owner, found, err)
			}
		}
		held := acquire(t, locker, lock.Request{Name: fixture.Name, Keys: []string{fixture.Key}})
		if got := token(t, held, fixture.Name); got != 7000000000000003 {
			t.Errorf("the next token is %d", got)
		}
	})
}

func TestUnreadableLockIsNeverGranted(t *testing.T) {
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		namespace := redistest.Namespace(t)
		store := newRedisStore(t, client, lock.RedisOptions{Namespace: namespace})
		client.ZAdd(t.Context(), namespace+":l1:job:h", redis.Z{Member: "t garbage"})
		if place, err := store.Acquire(t.Context(), claim("a")); err == nil || !strings.Contains(err.Error(), "cannot be read") {
			t.Errorf("Acquire() = %+v, %v", place, err)
		}
		acquire(t, newLocker(t, store), job)
	})
}

func TestKeysOfOneNameSpreadOverTheCluster(t *testing.T) {
	client, namespace := redistest.Shared(t, "cluster").Client(t), redistest.Namespace(t)
	req := lock.Request{Name: "{account}", Lease: time.Hour}
	for i := range 90 {
		req.Keys = append(req.Keys, "{tag}"+strconv.Itoa(i))
	}
	held := acquire(t, newLocker(t, newRedisStore(t, client, lock.RedisOptions{Namespace: namespace})), req)
	cluster, _ := client.(*redis.ClusterClient)
	err := cluster.ForEachMaster(t.Context(), func(ctx context.Context, node *redis.Client) error {
		keys, err := node.Keys(ctx, namespace+":l1:*").Result()
		if len(keys) < 5 {
			t.Errorf("%v has %d of 90 keys", node, len(keys))
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	release(t, held)
}

func TestOnlyTheNextWaiterIsToldOnOneSubscription(t *testing.T) {
	ctx, server := t.Context(), redistest.Start(t)
	client := server.Client(t)
	store := newRedisStore(t, client, lock.RedisOptions{})
	var wakes []<-chan string
	for i := range 20 {
		wake, stop := store.Watch(strconv.Itoa(i))
		defer stop()
		wakes = append(wakes, wake)
		if _, err := store.Acquire(ctx, claim(strconv.Itoa(i))); err != nil {
			t.Fatal(err)
		}
	}
	expect.Await(t, "one subscription", func() bool { return client.PubSubNumSub(ctx, "pg:wake1").Val()["pg:wake1"] == 1 })
	for _, wake := range wakes { // the message that follows the subscription
		select {
		case <-wake:
		case <-time.After(10 * time.Millisecond):
		}
	}
	if _, err := store.Release(ctx, claim("0")); err != nil {
		t.Fatal(err)
	}
	told := <-wakes[1]
	if place, err := store.Renew(ctx, claim("1")); err != nil || told != strconv.FormatInt(place.Token, 10) {
		t.Errorf("told %q; Renew() = %+v, %v", told, place, err)
	}
	if stats := client.Info(ctx, "commandstats").Val(); !strings.Contains(stats, "cmdstat_publish:calls=1,") {
		t.Errorf("want one PUBLISH in\n%s", stats)
	}
}

// An earlier release keeps no index of waiters, and leaves ours behind when it removes one.
func TestWaitersOfAnEarlierRelease(t *testing.T) {
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		ctx, namespace := t.Context(), redistest.Namespace(t)
		store := newRedisStore(t, client, lock.RedisOptions{Namespace: namespace})
		claims := map[string]lock.Claim{}
		for i, owner := range []string{"a", "b", "c", "free", "gone", "pro"} {
			c := claim(owner)
			c.Permits, c.MaxQueue, c.Lease, c.QueueLease = []int{3, 3, 3, 2, 3, 3}[i], 9, time.Hour, time.Hour
			claims[owner] = c
			if _, err := store.Acquire(ctx, c); err != nil {
				t.Fatal(err)
			}
		}
		key := namespace + ":l1:" + claims["a"].Name + ":" + claims["a"].Hash
		for _, member := range client.ZRange(ctx, key, 0, -1).Val() {
			if indexed := member[0] == 'w'; indexed && strings.Contains(member, "free") || !indexed && strings.Contains(member, "gone") {
				client.ZRem(ctx, key, member)
			}
		}
		for _, step := range [][]string{{"a", "pro"}, {"b"}, {"c", "free"}} {
			if _, err := store.Release(ctx, claims[step[0]]); err != nil {
				t.Fatal(err)
			}
			for _, next := range step[1:] {
				if place, err := store.Renew(ctx, claims[next]); err != nil || place.Status != lock.Held {
					t.Fatalf("%s: Renew() = %+v, %v", next, place, err)
				}
			}
		}
	})
}
