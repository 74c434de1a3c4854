package lock_test

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/locking"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/lock"
)

var longJob = lock.Request{Name: "job", Wait: time.Hour, Lease: time.Hour}

func TestParkedWaitersKeepTheirOrderAcrossProcesses(t *testing.T) {
	t.Parallel()
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		t.Parallel()
		const waiters = 30
		opts := lock.RedisOptions{Namespace: redistest.Namespace(t)}
		lockers := []*lock.Locker{newLocker(t, newRedisStore(t, client, opts)), newLocker(t, newRedisStore(t, redistest.Another(t, client), opts))}
		held := acquire(t, lockers[0], longJob)
		var all sync.WaitGroup
		var mu sync.Mutex
		var order []int
		for i := range waiters {
			all.Go(func() {
				err := lockers[i/7%2].Do(t.Context(), longJob, func(context.Context) error {
					mu.Lock()
					defer mu.Unlock()
					order = append(order, i)
					return nil
				})
				if err != nil {
					t.Error(err)
				}
			})
			await(t, lockers[0], "job", 1, i+1)
		}
		time.Sleep(2500 * time.Millisecond) // longer than a place lasts without a poll
		release(t, held)
		if all.Wait(); len(order) != waiters || !slices.IsSorted(order) {
			t.Errorf("they held the lock in the order %v", order)
		}
	})
}

// Each waiter of the dead process would keep its place for an hour.
func TestParkedWaitersGoWithTheirProcess(t *testing.T) {
	t.Parallel()
	endpoint, opts := redistest.Shared(t, "redis"), lock.RedisOptions{Namespace: redistest.Namespace(t)}
	proxy, client := redistest.Through(t, endpoint)
	dying, living := newLocker(t, newRedisStore(t, client, opts)), newLocker(t, newRedisStore(t, endpoint.Client(t), opts))
	held := acquire(t, living, longJob)
	for range 100 {
		start(t.Context(), dying, longJob)
	}
	await(t, living, "job", 1, 100)
	next := start(t.Context(), living, longJob)
	await(t, living, "job", 1, 101)
	proxy.Refuse()
	await(t, living, "job", 1, 1)
	release(t, held)
	granted(t, next)
}

// The process dies with only parked claims in the queue.
func TestAParkedClaimIsHandedTheLockOnlyBriefly(t *testing.T) {
	t.Parallel()
	store := newRedisStore(t, redistest.Shared(t, "redis").Client(t), lock.RedisOptions{Namespace: redistest.Namespace(t)})
	const process = "host/1/0123456789abcdef"
	for _, owner := range []string{"holder", process + "~1", process + "~2", process + "~3", "living"} {
		if _, err := store.Acquire(t.Context(), claim(owner)); err != nil {
			t.Fatal(err)
		}
	}
	if _, err := store.Release(t.Context(), claim("holder")); err != nil {
		t.Fatal(err)
	}
	holders := map[string]bool{}
	expect.Await(t, "the living waiter's turn", func() bool {
		place, _ := store.Renew(t.Context(), claim("living"))
		state, _ := store.Inspect(t.Context(), claim("").ID)
		for _, h := range state.Holders {
			holders[h.Owner] = true
		}
		return place.Status == lock.Held
	})
	if holders[process+"~2"] || holders[process+"~3"] {
		t.Errorf("the lock went to %v", holders)
	}
}

func TestAParkedWaiterThatGetsTheLockHoldsItForItsLeaseAlone(t *testing.T) {
	t.Parallel()
	store := newRedisStore(t, redistest.Shared(t, "redis").Client(t), lock.RedisOptions{Namespace: redistest.Namespace(t)})
	parked := claim("host/1/0123456789abcdef~1")
	if _, err := store.Acquire(t.Context(), parked); err != nil {
		t.Fatal(err)
	}
	parked.Lease = time.Minute
	_, err := store.Renew(t.Context(), parked)
	if state, _ := store.Inspect(t.Context(), parked.ID); err != nil || state.Holders[0].ExpiresIn > time.Minute {
		t.Errorf("%+v, %v", state, err)
	}
}

// A crowd is one process's waiters, most of them parked, behind another's holder.
type crowd struct {
	outage          outage
	store           lock.Store // of the holder
	holder, waiting *lock.Locker
	held            *lock.Lease
	leave           context.CancelFunc // of the first waiter
	results         chan error
}

const crowdSize = 30

// An outage is a hook that fails commands at once, so that a test decides how long it lasts.
type outage struct{ atomic.Bool }

func (*outage) DialHook(next redis.DialHook) redis.DialHook { return next }

func (*outage) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (o *outage) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if o.Load() {
			return errDown
		}
		return next(ctx, cmd)
	}
}

func newCrowd(t *testing.T) *crowd {
	endpoint, opts := redistest.Shared(t, "redis"), lock.RedisOptions{Namespace: redistest.Namespace(t)}
	c := &crowd{store: newRedisStore(t, endpoint.Client(t), opts), results: make(chan error, crowdSize)}
	c.holder = newLocker(t, c.store)
	c.held = acquire(t, c.holder, longJob)
	client := endpoint.Client(t)
	client.AddHook(&c.outage)
	waiting := newLocker(t, newRedisStore(t, struct{ redis.UniversalClient }{client}, opts)) // wrapped, so that every command meets the hook
	first, leave := context.WithCancel(t.Context())
	c.waiting, c.leave = waiting, leave
	start(first, waiting, longJob)
	await(t, c.holder, "job", 1, 1)
	for range crowdSize {
		go func() { c.results <- waiting.Do(t.Context(), longJob, func(context.Context) error { return nil }) }()
	}
	await(t, c.holder, "job", 1, 1+crowdSize)
	return c
}

func (c *crowd) queue(t *testing.T) []lock.Entry {
	state, err := c.holder.Inspect(t.Context(), "job", "")
	expect.NoError(t, err)
	return state.Queue
}

func TestParkedWaitersOutlastAShortOutage(t *testing.T) {
	t.Parallel()
	c := newCrowd(t)
	time.Sleep(2350 * time.Millisecond) // longer than a place lasts without a poll
	c.outage.Store(true)
	_, err := c.waiting.Inspect(t.Context(), "job", "")
	wantError(t, err, lock.ErrUnavailable)
	time.Sleep(200 * time.Millisecond) // the first waiter's fifth poll fails
	c.leave()
	time.Sleep(100 * time.Millisecond)
	c.outage.Store(false)
	expect.Await(t, "the end of the outage", func() bool {
		_, err := c.waiting.Inspect(t.Context(), "job", "")
		return err == nil
	})
	release(t, c.held)
	for range crowdSize {
		expect.NoError(t, <-c.results)
	}
}

func TestParkedWaitersFailTogetherInALongOutage(t *testing.T) {
	t.Parallel()
	c := newCrowd(t)
	c.outage.Store(true)
	wantError(t, <-c.results, lock.ErrUnavailable)
	// Four at a time, each for the 2 s of a place, would take seven times as long.
	late := time.After(6 * time.Second)
	for i := 1; i < crowdSize; i++ {
		select {
		case err := <-c.results:
			wantError(t, err, lock.ErrUnavailable)
		case <-late:
			t.Fatalf("%d of %d waiters have been refused", i, crowdSize)
		}
	}
}

// Redis drops a process's claims like this when the process stalls.
func TestDroppedWaitersAllQueueAgain(t *testing.T) {
	t.Parallel()
	c := newCrowd(t)
	for _, waiter := range slices.Backward(c.queue(t)) {
		_, err := c.store.Release(t.Context(), lock.Claim{ID: locking.IDOf("job", ""), Owner: waiter.Owner})
		expect.NoError(t, err)
	}
	expect.Await(t, "all to queue again", func() bool {
		return len(c.queue(t)) == 1+crowdSize && c.queue(t)[0].Age < 15*time.Second // sooner than a parked one's own renewal
	})
}

// The released script honours a parked claim's expiry, whatever became of its process.
func TestAParkedClaimLastsHalfAMinuteAndIsRenewed(t *testing.T) {
	t.Parallel()
	c := newCrowd(t)
	// The waiters reach Redis in any order, so even the last may be one that polls.
	queue := c.queue(t)
	before := queue[slices.IndexFunc(queue, func(e lock.Entry) bool { return strings.Contains(e.Owner, "~") })]
	if before.ExpiresIn < 5*time.Second || before.ExpiresIn > 30*time.Second {
		t.Fatalf("a parked claim lasts %v", before.ExpiresIn)
	}
	time.Sleep(15 * time.Second)
	expect.Await(t, "its renewal", func() bool {
		queue := c.queue(t)
		at := slices.IndexFunc(queue, func(e lock.Entry) bool { return e.Owner == before.Owner })
		return at >= 0 && queue[at].ExpiresIn > 20*time.Second
	})
}
