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
	"github.com/protoguard/protoguard/internal/testing/expect"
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

// A flakyStore is a user's own, which fails before it has run a transaction, or after.
type flakyStore struct {
	mu            sync.Mutex
	values        map[string]string
	before, after error
}

func (s *flakyStore) fail(before, after error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.before, s.after = before, after
}

func (s *flakyStore) Apply(_ context.Context, tx *ratelimit.Transaction) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.before != nil {
		return s.before
	}
	writes, err := tx.Run(time.Now(), []string{s.values[tx.Keys()[0]]})
	for _, w := range writes {
		s.values[w.Key] = w.Value
	}
	return errors.Join(err, s.after)
}

func TestASettlementThatAUsersStoreFailsIsRepeatedOrReported(t *testing.T) {
	for name, late := range map[string]bool{"before it ran": false, "after it ran": true} {
		t.Run(name, func(t *testing.T) {
			store := &flakyStore{values: map[string]string{}}
			lim, rule := ratelimit.New(store, ratelimit.Options{}), yearly(1000, 0)
			d := take(t, lim, true, reserve(rule, 400))
			store.fail(map[bool]error{false: errDown}[late], errDown)
			expect.Equal(t, "Settle failed", errors.Is(d.Settle(t.Context(), 10), errDown), true)
			store.fail(nil, nil)
			expect.Equal(t, "Close reports it", lim.Close() != nil, late)
			wantRemaining(t, lim, rule, 990)
		})
	}
}

func TestALongCallThatBeganInAnOutagePaysItsFinalCost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &flakyStore{values: map[string]string{}, before: errDown}
		lim, rule := ratelimit.New(store, ratelimit.Options{}), yearly(1000, ratelimit.OnStoreErrorLocal)
		d := take(t, lim, true, reserve(rule, 100))
		store.fail(nil, nil)
		time.Sleep(10 * time.Minute)
		expect.NoError(t, errors.Join(d.Settle(t.Context(), 30), lim.Close()))
		wantRemaining(t, lim, rule, 970)
	})
}
