// Package lease keeps a lease in a store alive, and says when it no longer can.
//
// A store starts a term when a request arrives, which is after it was sent. So a
// term measured from the sending, on the local monotonic clock, ends no later
// than the store's, whatever time either clock shows.
package lease

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// Why a lease was lost.
var (
	ErrGone    = errors.New("the store no longer has the lease")
	ErrExpired = errors.New("the lease could not be renewed in time")
)

const (
	renewalsPerTerm = 3
	// The last tenth of a term is left for the holder to stop in, and for clocks
	// that run at different rates.
	marginDivisor = 10
	retryDivisor  = 20
	maxRetryPause = 250 * time.Millisecond
)

// Terms describes a lease that a store has granted.
type Terms struct {
	// Sent is a time.Now from before the granting request was sent.
	Sent time.Time
	// Duration, above zero, is how long the grant and each renewal last.
	Duration time.Duration
	// First, if set, is a shorter Duration for the grant alone. The first
	// renewal then comes early.
	First time.Duration
	// Renew extends the lease to Duration from now, and reports whether the store
	// still had it. It must return soon after ctx ends. Calls never overlap.
	Renew func(ctx context.Context) (held bool, err error)
	// Lost is called at most once, with ErrGone or ErrExpired in the cause's chain.
	// It runs in a goroutine of the Keeper's, or inside Stop, and may call Stop.
	Lost func(cause error)
}

// A Keeper renews one lease. Between renewals it is a timer and no goroutine.
type Keeper struct {
	terms Terms

	mu       sync.Mutex
	timer    *time.Timer
	due      time.Time // of the next renewal
	deadline time.Time // at which the lease counts as lost
	flight   *flight
	failure  error // of the latest renewal
	lost     error
	stopped  bool
}

// A flight is a renewal that has not returned yet.
type flight struct {
	cancel context.CancelFunc
	done   chan struct{}
}

// Keep renews the lease three times in each Duration until Stop or its loss.
func Keep(terms Terms) *Keeper {
	k := &Keeper{terms: terms}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.granted(terms.Sent, terms.Duration)
	if terms.First > 0 && terms.First < terms.Duration {
		k.granted(terms.Sent, terms.First)
		if early := time.Now().Add(terms.First / retryDivisor); early.Before(k.due) {
			k.due = early
		}
	}
	k.timer = time.AfterFunc(time.Until(k.due), k.tick)
	return k
}

// Stop ends the renewals: once it returns, none is running or will start. It
// returns the cause if the lease was lost, also where no timer has noticed that
// yet, as after a pause of the process. It may be called more than once.
func (k *Keeper) Stop() error {
	k.mu.Lock()
	overdue := k.active() && !time.Now().Before(k.deadline)
	if overdue {
		k.lost = k.expired()
	}
	k.stopped = true
	k.halt()
	f, lost := k.flight, k.lost
	k.mu.Unlock()

	if overdue {
		k.terms.Lost(lost)
	}
	if f != nil {
		<-f.done
	}
	return lost
}

// Valid reports whether the store must still have the lease, by the latest renewal.
func (k *Keeper) Valid() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return time.Now().Before(k.deadline)
}

// granted counts from the sending, so slow replies never make the schedule drift.
func (k *Keeper) granted(sent time.Time, term time.Duration) {
	k.due = sent.Add(term / renewalsPerTerm)
	k.deadline = sent.Add(term - term/marginDivisor)
}

func (k *Keeper) tick() {
	k.mu.Lock()
	lost := k.advance()
	k.mu.Unlock()
	if lost != nil {
		k.terms.Lost(lost)
	}
}

// advance does what is due, and returns the cause if that loses the lease.
func (k *Keeper) advance() error {
	if now := time.Now(); k.active() && k.flight == nil && !now.Before(k.due) && now.Before(k.deadline) {
		if gone := k.renew(now); gone && k.active() {
			return k.lose(ErrGone)
		}
	}
	switch {
	case !k.active():
	case !time.Now().Before(k.deadline):
		return k.lose(k.expired())
	case k.flight == nil:
		k.timer.Reset(min(time.Until(k.due), time.Until(k.deadline)))
	}
	return nil
}

// renew gives up k.mu while it asks the store.
func (k *Keeper) renew(sent time.Time) (gone bool) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	k.flight = &flight{cancel: cancel, done: make(chan struct{})}
	k.timer.Reset(time.Until(k.deadline)) // reports the loss even if Renew hangs

	k.mu.Unlock()
	held, err := k.terms.Renew(ctx)
	k.mu.Lock()

	close(k.flight.done)
	k.flight, k.failure = nil, err
	if err != nil {
		k.due = time.Now().Add(min(k.terms.Duration/retryDivisor, maxRetryPause))
	} else if held {
		k.granted(sent, k.terms.Duration)
	}
	return err == nil && !held
}

func (k *Keeper) active() bool { return !k.stopped && k.lost == nil }

func (k *Keeper) lose(cause error) error {
	k.lost = cause
	k.halt()
	return cause
}

func (k *Keeper) halt() {
	k.timer.Stop()
	if k.flight != nil {
		k.flight.cancel()
	}
}

func (k *Keeper) expired() error {
	if k.failure == nil {
		return ErrExpired
	}
	return fmt.Errorf("%w: %v", ErrExpired, k.failure) //nolint:errorlint // a store's context error must not pass for the holder's
}
