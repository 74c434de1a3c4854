package limiter_test

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/ratelimit"
	"github.com/protoguard/protoguard/ratelimit/ratelimittest"
)

// mapStore is all that a store of one's own takes.
type mapStore struct {
	mu       sync.Mutex
	values   map[string]string
	expiries map[string]time.Time
	applied  int
	broken   error
}

func newMapStore() *mapStore {
	return &mapStore{values: map[string]string{}, expiries: map[string]time.Time{}}
}

func (m *mapStore) Apply(_ context.Context, tx *ratelimit.Transaction) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.applied++; m.broken != nil {
		return m.broken
	}
	now := time.Now()
	values := make([]string, len(tx.Keys()))
	for i, key := range tx.Keys() {
		if m.expiries[key].After(now) {
			values[i] = m.values[key]
		}
	}
	writes, err := tx.Run(now, values)
	for _, w := range writes {
		m.values[w.Key], m.expiries[w.Key] = w.Value, now.Add(w.TTL)
	}
	return err
}

func newRedisStore(t testing.TB, client redis.UniversalClient, namespace string) *ratelimit.RedisStore {
	t.Helper()
	store, err := ratelimit.NewRedisStore(client, ratelimit.RedisOptions{Namespace: namespace, Timeout: 20 * time.Second})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = store.Close() })
	return store
}

func TestConformance(t *testing.T) {
	t.Run("memory", func(t *testing.T) {
		ratelimittest.TestStore(t, ratelimit.NewMemoryStore(ratelimit.MemoryOptions{}))
	})
	t.Run("own", func(t *testing.T) { ratelimittest.TestStore(t, newMapStore()) })
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		ratelimittest.TestStore(t, newRedisStore(t, client, redistest.Namespace(t)))
	})
	t.Run("by rewrites alone", func(t *testing.T) {
		redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
			store := newRedisStore(t, client, redistest.Namespace(t))
			store.LeaveAllToGo()
			ratelimittest.TestStore(t, store)
		})
	})
}

func TestFullMemoryStoreKeepsItsKeysAndRefusesNewOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lim := ratelimit.New(ratelimit.NewMemoryStore(ratelimit.MemoryOptions{MaxKeys: 100}), ratelimit.Options{})
		rule := newRule(ratelimit.FixedWindow, 1, time.Minute)
		for i := range 1000 {
			if _, err := lim.Allow(t.Context(), rule, strconv.Itoa(i)); errors.Is(err, ratelimit.ErrUnavailable) != (i >= 100) {
				t.Fatalf("key %d: %v", i, err)
			}
		}
		if d, err := lim.Allow(t.Context(), rule, "0"); err != nil || d.Allowed {
			t.Fatalf("a flood of keys cleared the first one: %+v, %v", d, err)
		}
		time.Sleep(time.Minute)
		for i := range 100 {
			if d, err := lim.Allow(t.Context(), rule, "later"+strconv.Itoa(i)); err != nil || !d.Allowed {
				t.Fatalf("expired keys still take up room: %v", err)
			}
		}
	})
}

// inside gives a test what only the engine has.
func inside(lim *ratelimit.Limiter) *limiter.Limiter { return (*limiter.Limiter)(lim) }
