package locking

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/ground/lease"
	"github.com/protoguard/protoguard/internal/redislink"
)

// A Lease is a held lock, with all of its keys. It is safe for concurrent use.
type Lease struct {
	locker   *Locker
	name     string
	outer    *Lease // the lease that the request's context ran under
	ctx      context.Context
	cancel   context.CancelCauseFunc
	fences   []fence // fixed once Acquire returns
	lost     atomic.Pointer[error]
	once     sync.Once
	missing  bool // the store lacked a claim when it was freed
	optional bool // see Request

	mu      sync.Mutex // against Close
	claims  []Claim    // what the store has, or may have
	keepers []*lease.Keeper
}

func newLease(ctx context.Context, l *Locker, name string) *Lease {
	held := &Lease{locker: l, name: name, outer: leaseFrom(ctx)}
	held.ctx, held.cancel = context.WithCancelCause(context.WithValue(ctx, leaseKey{}, held))
	return held
}

// Context returns the context for work under the lock.
func (h *Lease) Context() context.Context { return h.ctx }

// Release frees the lock. Its only error is [ErrLost]: the lease ended before the work.
func (h *Lease) Release() error {
	h.once.Do(func() {
		h.stop()
		// A missing claim was lost, unless its lease ran out only while the release was on its way.
		if h.free(); h.missing && slices.ContainsFunc(h.keepers, (*lease.Keeper).Valid) {
			h.lose(lease.ErrGone)
		}
		h.locker.leases.Forget(h)
	})
	if lost := h.lost.Load(); lost != nil {
		return *lost
	}
	return nil
}

// LeaveToLapse keeps Release from freeing the locks that ctx runs under, for work that may go on
// elsewhere. They end with their leases. It must not run at the same time as Release.
func LeaveToLapse(ctx context.Context) {
	for h := leaseFrom(ctx); h != nil; h = h.outer {
		h.mu.Lock()
		h.claims = nil
		h.mu.Unlock()
	}
}

// stop ends the work under the lock.
func (h *Lease) stop() {
	h.stopRenewing()
	h.cancel(nil)
}

// free removes the claims that are still in the store.
func (h *Lease) free() {
	if len(h.claims) > 1 {
		ReleaseTogether([]*Lease{h}, func(*redislink.Sequel) {})
	}
	h.missing = h.locker.release(h.claims) || h.missing
}

// acquire takes the keys in order, renewing the first while it waits for the rest.
func (h *Lease) acquire(req sortedRequest, s *Series) error {
	deadline := time.Now().Add(req.wait)
	if !req.cutoff.IsZero() && req.cutoff.Before(deadline) {
		deadline = req.cutoff
	}
	var token int64
	for i, t := range req.targets {
		if i == 0 || t.hash != req.targets[i-1].hash {
			a, err := s.take(h.ctx, deadline)
			h.adopt(a, err == nil)
			if err != nil || h.ctx.Err() != nil {
				s.Close()
				return h.undoAcquire(err)
			}
			token = a.place.Token
		}
		h.fences = append(h.fences, fence{target: t, token: token})
	}
	return nil
}

// adopt takes over what an attempt left in the store.
func (h *Lease) adopt(a *attempt, granted bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if a.stored {
		h.claims = append(h.claims, a.claim)
	}
	if !granted {
		return
	}
	store, claim := h.locker.store, a.claim
	h.keepers = append(h.keepers, lease.Keep(lease.Terms{
		Sent:     a.sent,
		First:    a.term,
		Duration: claim.Lease,
		Lost:     h.lose,
		Renew: func(ctx context.Context) (bool, error) {
			place, err := store.Renew(ctx, claim)
			return place.Status == Held, err
		},
	}))
}

// undoAcquire undoes a failed acquire, and returns the error for its caller.
func (h *Lease) undoAcquire(err error) error {
	defer h.locker.leases.Forget(h)
	if cause := context.Cause(h.ctx); errors.Is(cause, errClosing) {
		err = errClosed
	} else if cause != nil {
		err = unavailable(h.name, cause) // Acquire prefers the caller's own error
	}
	h.stopRenewing()
	h.cancel(err)
	if errors.Is(err, ErrUnavailable) {
		// The caller has left, or has already waited out one store timeout.
		h.locker.releaseLater(h.claims...)
	} else {
		// A retry must not find its own first attempt in the way.
		h.free()
	}
	return err
}

func (h *Lease) stopRenewing() {
	h.mu.Lock()
	keepers := h.keepers
	h.mu.Unlock()
	for _, k := range keepers {
		if cause := k.Stop(); cause != nil {
			h.lose(cause) // the keeper's own report may still be on its way
		}
	}
}

// abandon leaves the lock to lapse.
func (h *Lease) abandon() {
	h.stopRenewing()
	h.lose(errors.New("the Locker was closed"))
}

func (h *Lease) lose(cause error) {
	err := fmt.Errorf("%w: %q: %w", ErrLost, h.name, cause)
	if !h.lost.CompareAndSwap(nil, &err) {
		return
	}
	if !h.optional {
		h.cancel(err)
	}
	if tell := h.locker.opts.OnLost; tell != nil {
		tell(h.name, err)
	}
}
