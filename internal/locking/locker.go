// Package locking takes leased locks in a Store. A Locker queues for each key of a request,
// renews the keys that it holds, and frees them, if need be in the background.
//
// Package lock is its public face, and documents what callers may rely on. The engine uses
// it directly, to take a call's locks as one [Series] and free them with [ReleaseTogether].
package locking

import (
	"cmp"
	"context"
	"crypto/rand"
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

// Options is lock.Options.
type Options struct {
	MaxQueue, MaxWaiters int
	OnLost               func(name string, cause error)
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
		lines:    lines{byKey: map[lineID][]*turn{}},
		stopping: make(chan struct{}),
		retries:  retry.NewPool(),
	}
}

// Acquire takes the lock, for which it queues up to req.Wait. After an error nothing is held.
func (l *Locker) Acquire(ctx context.Context, req Request) (*Lease, error) {
	s := l.NewSeries()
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
	state, err := l.store.Inspect(ctx, IDOf(name, key))
	if err != nil {
		return State{}, cmp.Or(ctx.Err(), unavailable(name, err))
	}
	return state, nil
}

// StopWaiting refuses the requests that wait, now or later.
func (l *Locker) StopWaiting() { l.stop.Do(func() { close(l.stopping) }) }

// Close refuses all requests, cancels the holders' contexts, and waits briefly for their releases.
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
