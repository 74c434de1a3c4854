package lock_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/protoguard/protoguard/lock"
)

// inBubble runs f on a fake clock. It fails if a goroutine outlives the Lockers.
func inBubble(t *testing.T, f func(t *testing.T, store lock.Store)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { f(t, lock.NewMemoryStore(lock.MemoryOptions{})) })
}

func wantElapsed(t *testing.T, since time.Time, least, most time.Duration) {
	t.Helper()
	if took := time.Since(since); took < least || took > most {
		t.Errorf("took %v, want %v to %v", took, least, most)
	}
}

var (
	job        = lock.Request{Name: "job"}
	waitingJob = lock.Request{Name: "job", Wait: time.Minute}
)

func TestInvalidRequestsNameTheirFault(t *testing.T) {
	store := faulty(lock.NewMemoryStore(lock.MemoryOptions{}))
	locker := newLocker(t, store)
	for want, req := range map[string]lock.Request{
		"Name is empty":      {},
		"ends with a space":  {Name: "job "},
		"257 bytes":          {Name: strings.Repeat("n", 257)},
		"1025 Keys":          {Name: "job", Keys: make([]string, 1025)},
		"Permits is -1":      {Name: "job", Permits: -1},
		"Wait is negative":   {Name: "job", Wait: -time.Second},
		"Lease is 10ns":      {Name: "job", Lease: 10},
		"Lease is -1s":       {Name: "job", Lease: -time.Second},
		"10ms to 3660 days":  {Name: "job", Lease: 1<<63 - 1},
		`"\x1b[2J": Permits`: {Name: "\x1b[2J", Permits: -1},
	} {
		if _, err := locker.Acquire(t.Context(), req); !errors.Is(err, lock.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want ErrInvalid with %q", err, want)
		}
	}
	if n := store.count("Acquire"); n != 0 {
		t.Errorf("%d invalid requests reached the store", n)
	}
	_, err := locker.Inspect(t.Context(), "", "")
	wantError(t, err, lock.ErrInvalid)
}

func TestLongestWaitDoesNotOverflow(t *testing.T) {
	locker := newLocker(t, lock.NewMemoryStore(lock.MemoryOptions{}))
	held := acquire(t, locker, job)
	waiter := start(t.Context(), locker, lock.Request{Name: "job", Wait: 1<<63 - 1})
	await(t, locker, "job", 1, 1)
	release(t, held)
	granted(t, waiter)
}

func TestDoReleasesAfterAnErrorOrAPanic(t *testing.T) {
	inBubble(t, func(t *testing.T, store lock.Store) {
		locker := newLocker(t, store)
		wantError(t, locker.Do(t.Context(), job, func(context.Context) error { return errDown }), errDown)
		defer func() {
			if p := recover(); p != "boom" || !has(locker, "job", "", 0, 0) {
				t.Errorf("recovered %v, or the lock is still held", p)
			}
		}()
		_ = locker.Do(t.Context(), job, func(context.Context) error { panic("boom") })
	})
}

func TestBusyHintGrowsWithTheHoldAndTheQueue(t *testing.T) {
	inBubble(t, func(t *testing.T, store lock.Store) {
		locker := newLocker(t, store)
		held := acquire(t, locker, job)
		wantHint := func(want time.Duration) {
			t.Helper()
			_, err := locker.Acquire(t.Context(), job)
			wantError(t, err, lock.ErrBusy)
			if busy, ok := errors.AsType[*lock.BusyError](err); !ok || busy.RetryAfter != want || busy.Name != "job" {
				t.Errorf("got %v, want a hint of %v", err, want)
			}
		}
		wantHint(20 * time.Millisecond)
		time.Sleep(time.Second)
		wantHint(time.Second)
		waiter := start(t.Context(), locker, waitingJob)
		synctest.Wait()
		wantHint(2 * time.Second)
		time.Sleep(30 * time.Second)
		wantHint(10 * time.Second)
		release(t, held)
		granted(t, waiter)
	})
}

func TestSeveralKeysAreAllOrNone(t *testing.T) {
	inBubble(t, func(t *testing.T, store lock.Store) {
		locker := newLocker(t, store)
		keys := []string{"a", "b", "c", "b"}
		for _, taken := range keys {
			held := acquire(t, locker, lock.Request{Name: "account", Keys: []string{taken}})
			begin := time.Now()
			_, err := locker.Acquire(t.Context(), lock.Request{Name: "account", Keys: keys, Wait: time.Minute})
			wantError(t, err, lock.ErrBusy)
			wantElapsed(t, begin, time.Minute, time.Minute)
			release(t, held)
			release(t, acquire(t, locker, lock.Request{Name: "account", Keys: keys}))
		}
	})
}

func TestTokensOfNestedLocks(t *testing.T) {
	inBubble(t, func(t *testing.T, store lock.Store) {
		locker, ctx := newLocker(t, store), t.Context()
		for _, req := range []lock.Request{
			{Name: "account", Keys: []string{"a", "b"}},
			{Name: "job"},
			{Name: "order", Keys: []string{"7", "7"}},
		} {
			ctx = granted(t, start(ctx, locker, req)).Context()
		}
		stored := func(name, key string) int64 {
			state, _ := locker.Inspect(ctx, name, key)
			return state.Holders[0].Token
		}
		want := func(want int64) func(int64, bool) {
			return func(got int64, ok bool) {
				t.Helper()
				if got != want || ok != (want != 0) {
					t.Errorf("got %d, %v; want %d", got, ok, want)
				}
			}
		}
		want(stored("job", ""))(lock.Token(ctx, "job"))
		want(stored("order", "7"))(lock.Token(ctx, "order"))
		want(stored("order", "7"))(lock.TokenFor(ctx, "order", "7"))
		want(stored("account", "a"))(lock.TokenFor(ctx, "account", "a"))
		want(stored("account", "b"))(lock.TokenFor(context.WithoutCancel(ctx), "account", "b"))
		want(0)(lock.Token(ctx, "account"))
		want(0)(lock.TokenFor(ctx, "account", "c"))
		want(0)(lock.Token(t.Context(), "job"))
	})
}

func TestCloseEndsWaitersAndHolders(t *testing.T) {
	inBubble(t, func(t *testing.T, store lock.Store) {
		locker := newLocker(t, store)
		held := acquire(t, locker, job)
		waiter := start(t.Context(), locker, waitingJob)
		synctest.Wait()
		go func() {
			<-held.Context().Done()
			time.Sleep(100 * time.Millisecond)
			if err := held.Release(); err != nil {
				t.Errorf("a lease released in time was reported lost: %v", err)
			}
		}()
		begin := time.Now()
		locker.Close()
		wantElapsed(t, begin, 100*time.Millisecond, 100*time.Millisecond)
		wantError(t, context.Cause(held.Context()), lock.ErrLost)
		wantError(t, (<-waiter).err, lock.ErrUnavailable)
		_, err := locker.Acquire(t.Context(), job)
		wantError(t, err, lock.ErrUnavailable)
		acquire(t, newLocker(t, store), job)
	})
}

func TestCloseIsBoundedAndFreesNoLockInUse(t *testing.T) {
	inBubble(t, func(t *testing.T, memory lock.Store) {
		store := faulty(memory)
		locker := newLocker(t, store)
		stubborn, unlucky := acquire(t, locker, job), acquire(t, locker, lock.Request{Name: "other"})
		store.set(down)
		release(t, unlucky)
		begin := time.Now()
		locker.Close()
		wantElapsed(t, begin, time.Second, time.Second)

		releases := store.count("Release")
		acquire(t, newLocker(t, memory), waitingJob)
		wantElapsed(t, begin, 10*time.Second, 11*time.Second)
		if store.count("Renew") > 0 || store.count("Release") > releases {
			t.Error("the closed Locker still calls its store")
		}
		wantError(t, stubborn.Release(), lock.ErrLost)
	})
}
