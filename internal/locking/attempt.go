package locking

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/protoguard/protoguard/internal/redislink"
)

const (
	// How long dead waiters, however many, can hold up a queue.
	maxQueueLease = 2 * time.Second
	pollsPerLease = 4
	// How often a grant may arrive half spent before the store counts as too slow.
	maxStaleGrants = 3
)

// An attempt takes one key.
//
// A place in the queue is itself a short lease, which each poll renews and a
// hand-over keeps. So a waiter that is told its token knows that it holds the lock
// until sent + term, however late the message is, and need not ask the store.
type attempt struct {
	locker   *Locker
	series   *Series
	claim    Claim
	deadline time.Time // for waiting
	turn     *turn     // among this process's waiters for the key

	standing
	stale       int  // how many grants have arrived half spent
	storeFailed bool // the latest request failed, and not because the caller left
}

// A standing is what the store last said of a claim.
type standing struct {
	place  Place
	sent   time.Time     // when the request that place answers was sent
	term   time.Duration // how long the claim lasts from sent
	stored bool          // the store may have the claim, so it needs a release
}

// unparked is the turn of a waiter that always polls.
var unparked = &turn{}

func (a *attempt) run(ctx context.Context) error {
	lines, line := &a.locker.lines, lineID{a.claim.ID, a.claim.Permits}
	a.turn = unparked
	if a.locker.redis != nil && time.Now().Before(a.deadline) {
		a.turn = lines.join(line)
		defer func() { lines.leave(line, a.turn, a.storeFailed && !a.mayHavePlace()) }()
	}
	for {
		if err := a.join(ctx); err != nil || a.place.Status == Held {
			return err
		}
		// The claim lapsed while this process stalled, or the store lost it.
		if !a.turn.parked() {
			lines.lapsed(line)
		}
	}
}

// join makes one claim, and follows it until it is held or has lapsed. Each claim
// has a new owner, so no message about an earlier one can be taken for a grant.
func (a *attempt) join(ctx context.Context) error {
	l := a.locker
	a.claim.Owner, a.claim.MaxQueue = l.newOwner(a.turn.parked()), 0
	mayWait := time.Now().Before(a.deadline)
	var wake <-chan string
	if mayWait && l.waiters.HasPlace(a.claim.ID) {
		a.claim.MaxQueue = l.opts.MaxQueue
		var stop func()
		wake, stop = l.store.Watch(a.claim.Owner)
		defer stop()
	}

	if err := a.request(ctx, a.series.acquire); err != nil {
		a.stored = !errors.Is(err, redislink.ErrNotSent)
		return err
	}
	switch {
	case a.place.Status == Queued:
		if err := a.queue(ctx, wake); err != nil {
			return err
		}
	case a.place.Status == Absent && mayWait:
		return a.tooManyWaiters()
	case a.place.Status == Absent:
		return busy(a.claim, a.place)
	}
	return a.renewIfStale(ctx)
}

// queue waits until the claim is no longer queued. It rides out store errors for
// as long as the place lasts.
func (a *attempt) queue(ctx context.Context, wake <-chan string) error {
	l := a.locker
	if !l.waiters.Enter(a.claim.ID) {
		return a.tooManyWaiters()
	}
	defer l.waiters.Leave(a.claim.ID)
	interval := a.claim.QueueLease / pollsPerLease
	pause := func() time.Duration {
		if a.turn.parked() {
			return min(max(time.Until(a.sent.Add(parkedLease*2/3)), interval), time.Until(a.deadline))
		}
		return min(interval, time.Until(a.deadline))
	}
	poll, called := time.NewTimer(pause()), a.turn.called
	defer poll.Stop()
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-l.stopping:
			return errClosed
		case <-called:
			called = nil
			poll.Reset(min(time.Until(a.sent.Add(interval)), pause()))
			continue
		case <-poll.C:
		case <-a.turn.dropped:
		case message := <-wake:
			if token, err := strconv.ParseInt(message, 10, 64); err == nil {
				a.place = Place{Status: Held, Token: token}
				return nil
			}
		}
		err := a.request(ctx, l.store.Renew)
		over := !time.Now().Before(a.deadline)
		switch {
		case err != nil && (over || !a.mayHavePlace()):
			return err
		case a.place.Status != Queued:
			return nil
		case over:
			return busy(a.claim, a.place)
		}
		poll.Reset(pause())
	}
}

// mayHavePlace reports whether the claim may still be queued, although the store has been failing.
// A parked claim lives as long as the polling ones before it, so its own term starts when it is called.
func (a *attempt) mayHavePlace() bool {
	return a.turn.parked() || time.Since(a.sent) < a.term || time.Since(a.turn.calledAt) < a.term
}

// renewIfStale renews a grant that is half spent, so that no work starts on a lease
// which has run out or is about to.
func (a *attempt) renewIfStale(ctx context.Context) error {
	for a.place.Status == Held && time.Since(a.sent) > a.term/2 {
		if a.stale++; a.stale > maxStaleGrants {
			return unavailable(a.claim.Name, fmt.Errorf("it answers too slowly for a lease of %v", a.claim.Lease))
		}
		if err := a.request(ctx, a.locker.store.Renew); err != nil {
			return err
		}
	}
	return nil
}

// request sends the claim to the store. After an error the standing stays, since the earlier answer still holds.
func (a *attempt) request(ctx context.Context, method func(context.Context, Claim) (Place, error)) error {
	sent, claim := time.Now(), a.claim
	if a.turn.parked() {
		claim.QueueLease = min(claim.QueueLease+max(a.deadline.Sub(sent), 0), parkedLease)
	}
	place, err := method(ctx, claim)
	if a.storeFailed = err != nil && ctx.Err() == nil; err != nil {
		return unavailable(a.claim.Name, err)
	}
	a.standing = standing{place: place, sent: sent, term: a.claim.QueueLease, stored: place.Status != Absent}
	if place.Status == Held {
		a.term = a.claim.Lease
	}
	return nil
}

func (a *attempt) tooManyWaiters() error {
	return fmt.Errorf("%w for %q", ErrTooManyWaiters, a.claim.Name)
}
