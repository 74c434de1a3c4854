package top

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func TestMain(m *testing.M) { redistest.Main(m) }

var list = List{Rule: "r", Name: Charged}

// feed spreads a skewed stream over the stores, and returns the true counts.
func feed(t *testing.T, calls int, stores ...Store) map[Item]int64 {
	t.Helper()
	random, exact := rand.New(rand.NewPCG(1, 2)), map[Item]int64{}
	zipf := rand.NewZipf(random, 1.1, 1, 1_000_000)
	for i := range calls {
		item, n := Item{Method: "/a.B/C", Key: fmt.Sprint("\x00\n:\xff ", zipf.Uint64())}, 1+random.Int64N(9)
		store := stores[random.IntN(len(stores))]
		exact[item] += n
		if store.Add(list, item, n); i%2000 == 0 {
			expect.NoError(t, store.Flush(t.Context()))
		}
	}
	for _, store := range stores {
		expect.NoError(t, store.Flush(t.Context()))
	}
	return exact
}

func wantStatedError(t *testing.T, store Store, exact map[Item]int64) {
	t.Helper()
	s, _, err := store.Read(t.Context(), list, MaxMinutes)
	expect.NoError(t, err)
	var total int64
	for item, n := range exact {
		if total += n; s.Counts[item] > n || s.Counts[item]+s.Error < n {
			t.Fatalf("%q has %d and an error of %d, want %d", item.Key, s.Counts[item], s.Error, n)
		}
	}
	expect.Equal(t, "the total", s.Total, total)
	expect.Equal(t, "the busiest", s.Ranked()[0].Key, "\x00\n:\xff 0")
	if s.Error == 0 || s.Error > total/(Size+1) {
		t.Errorf("the error is %d of %d", s.Error, total)
	}
}

func onRedis(t *testing.T, client redis.UniversalClient, namespace string) *Redis {
	t.Helper()
	link, err := redislink.Open(client, redislink.Options{Namespace: namespace, Timeout: expect.Timeout})
	expect.NoError(t, err)
	t.Cleanup(func() { _ = link.Close() })
	return NewRedis(link)
}

func TestTheErrorIsAsStated(t *testing.T) {
	memory := NewMemory(nil)
	wantStatedError(t, memory, feed(t, 20_000, memory))
	for _, deployment := range []string{"miniredis", "redis", "cluster"} {
		t.Run(deployment, func(t *testing.T) {
			client, namespace := redistest.Shared(t, deployment).Client(t), redistest.Namespace(t)
			exact := feed(t, 20_000, onRedis(t, client, namespace), onRedis(t, client, namespace), onRedis(t, client, namespace))
			wantStatedError(t, onRedis(t, client, namespace), exact)
		})
	}
}

func TestAMillionKeysTakeFixedMemory(t *testing.T) {
	s, busy := newSummary(), Item{Key: "busy"}
	for i := range 1_000_000 {
		if s.add(Item{Key: fmt.Sprint(i)}, 1); i%100 == 0 {
			s.add(busy, 1)
		}
		if len(s.Counts) > 2*Size {
			t.Fatalf("%d items after %d keys", len(s.Counts), i)
		}
	}
	expect.Equal(t, "the busiest", s.Ranked()[0], busy)
}

func TestOldMinutesAreForgotten(t *testing.T) {
	now := time.Date(2030, 1, 1, 12, 0, 30, 0, time.UTC)
	m := NewMemory(func() time.Time { return now })
	for range 40 {
		now = now.Add(time.Minute)
		m.Add(list, Item{}, 1)
		expect.NoError(t, m.Flush(t.Context()))
	}
	s, since, err := m.Read(t.Context(), list, 5)
	expect.NoError(t, err)
	expect.Equal(t, "five minutes and this one", fmt.Sprint(s.Total, " ", since.Format(time.TimeOnly)), "6 12:35:00")
	expect.Equal(t, "minutes kept", len(m.minutes), MaxMinutes+1)
}

func TestWhatRedisKeeps(t *testing.T) {
	client, namespace := redistest.Shared(t, "redis").Client(t), redistest.Namespace(t)
	store := onRedis(t, client, namespace)
	feed(t, 5000, store)
	keys := client.Keys(t.Context(), namespace+":k1:r:*").Val()
	if len(keys) == 0 {
		t.Fatal("nothing is stored")
	}
	for _, key := range keys {
		if ttl := client.PTTL(t.Context(), key).Val(); ttl <= 0 || ttl > (MaxMinutes+1)*time.Minute {
			t.Errorf("%s lives for %v", key, ttl)
		}
		value := client.Get(t.Context(), key).Val()
		if lines := strings.Count(value, "\n"); lines > Size+1 {
			t.Errorf("%s has %d lines", key, lines)
		}
		// The ring's place holds another minute, as after a clock was set back.
		expect.NoError(t, client.Set(t.Context(), key, "1"+value, time.Minute).Err())
	}
	s, _, err := store.Read(t.Context(), list, MaxMinutes)
	expect.NoError(t, err)
	expect.Equal(t, "the total of other minutes", s.Total, 0)
}
