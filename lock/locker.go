// Package lock provides leased locks and semaphores, fair across processes.
//
// Most callers want [Locker.Do]. A lock is renewed while its holder lives, and
// the holder's context is cancelled before the lease can run out. Since a paused
// process cannot notice that, a resource that must never see two writers should
// also check the fencing token: see [Token].
package lock

import (
	"context"
	"errors"

	"github.com/protoguard/protoguard/internal/locking"
)

// Options configures a [Locker]. The zero value is ready to use.
type Options struct {
	// MaxQueue bounds the waiters for one key, across processes. Default 1,024.
	MaxQueue int
	// MaxWaiters bounds this Locker's waiters for all keys together. Those for one
	// key may take four fifths of the places. Default 16,384.
	MaxWaiters int
	// OnLost, if set, is told once of each lease that is lost, after the lease's
	// context is cancelled. It must not block.
	OnLost func(name string, cause error)
}

// A Locker takes locks in a [Store]. It is safe for concurrent use.
type Locker struct{ locker *locking.Locker }

// New returns a Locker on store. A bound in opts that is not above zero takes its default.
func New(store Store, opts Options) *Locker {
	if s, ok := store.(*RedisStore); ok {
		store = s.internal() // in which several keys share a script
	}
	return &Locker{locker: locking.New(store, locking.Options(opts))}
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
// ends. Locks are not reentrant. To nest several, take them in one order everywhere.
//
// After an error nothing is held. It is ctx's own error, [ErrBusy],
// [ErrTooManyWaiters], [ErrInvalid] or [ErrUnavailable].
func (l *Locker) Acquire(ctx context.Context, req Request) (*Lease, error) {
	held, err := l.locker.Acquire(ctx, req.forLocker())
	if busy, ok := errors.AsType[*locking.BusyError](err); ok {
		return nil, (*BusyError)(busy)
	} else if err != nil {
		return nil, err
	}
	return &Lease{lease: held}, nil
}

// Inspect returns who holds one key of a lock and who waits for it. The key of a
// request without keys is "".
func (l *Locker) Inspect(ctx context.Context, name, key string) (State, error) {
	return l.locker.Inspect(ctx, name, key)
}

// StopWaiting is for the start of a shutdown. It refuses the requests that wait,
// now or later, with [ErrUnavailable]. Holders go on, and a free lock is granted.
func (l *Locker) StopWaiting() { l.locker.StopWaiting() }

// Close refuses waiters and new requests with [ErrUnavailable], and cancels the
// holders' contexts with [ErrLost]. It waits up to a second for their releases;
// a lock that is still held then is left to lapse. Close the store afterwards. The
// error is always nil.
func (l *Locker) Close() error { return l.locker.Close() }
