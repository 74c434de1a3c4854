// Package lock provides leased locks and semaphores, fair across processes.
//
// Most callers want [Locker.Do]. A lock is renewed while its holder lives, and
// the holder's context is cancelled before the lease can run out. Since a paused
// process cannot notice that, a resource that must never see two writers should
// also check the fencing token: see [Token].
package lock

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/ground/drain"
	"github.com/protoguard/protoguard/internal/ground/retry"
	"github.com/protoguard/protoguard/internal/ground/waitroom"
)

const (
	defaultMaxQueue   = 1024
	defaultMaxWaiters = 16384
	closeGrace        = time.Second
)

// Options configures a [Locker]. The zero value is ready to use.
type Options struct {
	// MaxQueue bounds the waiters for one key, across processes. Default 1,024.
	MaxQueue int
	// MaxWaiters bounds this Locker's waiters, for all keys, of which one may have
	// four fifths. Default 16,384.
	MaxWaiters int
	// OnLost, if set, is told once of each lease that is lost, after the lease's
	// context is cancelled. It must not block.
	OnLost func(name string, cause error)
}

// A Locker takes locks in a [Store]. It is safe for concurrent use.
type Locker struct {
	store     Store
	redis     *RedisStore // store, if it is one
	opts      Options
	process   string // begins each owner
	serial    atomic.Uint64
	waiters   *waitroom.Room[ID]
	lines     lines
	stopping  chan struct{} // closed by StopWaiting
	stop      sync.Once
	retries   *retry.Pool
	leases    drain.Set[*Lease] // held, or being acquired
	closeOnce sync.Once
}

// New returns a Locker on store. A bound in opts that is not above zero takes its default.
func New(store Store, opts Options) *Locker {
	opts.MaxQueue = cmp.Or(max(opts.MaxQueue, 0), defaultMaxQueue)
	opts.MaxWaiters = cmp.Or(max(opts.MaxWaiters, 0), defaultMaxWaiters)
	host, _ := os.Hostname() // only operators read it
	redis, _ := store.(*RedisStore)
	return &Locker{
		redis:    redis,
		store:    store,
		opts:     opts,
		process:  fmt.Sprintf("%.64s/%d/%.16s", url.QueryEscape(host), os.Getpid(), rand.Text()),
		waiters:  waitroom.New[ID](opts.MaxWaiters),
		lines:    lines{byKey: map[ID][]*turn{}},
		stopping: make(chan struct{}),
		retries:  retry.NewPool(),
	}
}

// Do runs f under the lock, with the lease's context, and releases the lock even
// if f panics. It returns Acquire's error or else f's, joined with [ErrLost] if
// the lease did not last until f returned.
func (l *Locker) Do(ctx context.Context, req Request, f func(ctx context.Context) error) (err error) {
	held, err := l.Acquire(ctx, req)
	if err != nil {
		return err
	}
	defer func() {
		if lost := held.Release(); lost != nil && !errors.Is(err, lost) {
			err = errors.Join(err, lost)
		}
	}()
	return f(held.Context())
}

// Acquire takes the lock, queueing first come, first served for up to req.Wait.
// The caller must release the lease, which is renewed until then even if ctx
// ends. Locks are not reentrant. To nest several, take them in order of Name.
//
// After an error nothing is held. It is ctx's own error, [ErrBusy],
// [ErrTooManyWaiters], [ErrInvalid] or [ErrUnavailable].
func (l *Locker) Acquire(ctx context.Context, req Request) (*Lease, error) {
	s := series{locker: l}
	if err := s.Add(req); err != nil {
		return nil, err
	}
	return s.Next(ctx)
}

// Inspect returns who holds one key of a lock and who waits for it. The key of a
// request without keys is "".
func (l *Locker) Inspect(ctx context.Context, name, key string) (State, error) {
	if err := validateName(name); err != nil {
		return State{}, err
	}
	state, err := l.store.Inspect(ctx, ID{Name: name, Hash: hashKey(key)})
	if err != nil {
		return State{}, cmp.Or(ctx.Err(), unavailable(name, err))
	}
	return state, nil
}

// StopWaiting is for the start of a shutdown. It refuses the requests that wait,
// now or later, with [ErrUnavailable]. Holders go on, and a free lock is granted.
func (l *Locker) StopWaiting() { l.stop.Do(func() { close(l.stopping) }) }

// Close refuses waiters and new requests with [ErrUnavailable], and cancels the
// holders' contexts with [ErrLost]. It waits up to a second for their releases;
// a lock that is still held then is left to lapse. Close the store afterwards. The
// error is always nil.
func (l *Locker) Close() error {
	l.closeOnce.Do(func() {
		grace, cancel := context.WithTimeout(context.Background(), closeGrace)
		defer cancel()
		l.leases.Close()
		for _, held := range l.leases.Members() {
			held.cancel(errClosing)
		}
		l.leases.Wait(grace)
		for _, held := range l.leases.Members() {
			held.abandon()
		}
		l.retries.Close(grace)
	})
	return nil
}

func (l *Locker) newOwner(parked bool) string {
	if parked {
		return l.process + parkedMark + strconv.FormatUint(l.serial.Add(1), 36)
	}
	return l.process + strconv.FormatUint(l.serial.Add(1), 36)
}
