// Package locktest checks that an implementation of [lock.Store] keeps its contract.
package locktest

import (
	"crypto/rand"
	"slices"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/testing/conformance"
	"github.com/protoguard/protoguard/lock"
)

const (
	// Leases are either too long to lapse in a test, or waited out. So a slow
	// machine makes the suite slower, but does not fail it.
	long  = time.Hour
	brief = 30 * time.Millisecond
)

// TestStore runs the conformance suite on the real clock, in parallel subtests.
// Each calls newStore once and uses lock names of its own, so the stores may
// share a server.
func TestStore(t *testing.T, newStore func(t *testing.T) lock.Store) {
	t.Helper()
	for name, test := range map[string]func(*rig){
		"Exclusion":                exclusion,
		"LocksAreApart":            locksAreApart,
		"Permits":                  permits,
		"OwnPermitsDecide":         ownPermitsDecide,
		"WaitersDoNotBlockOthers":  waitersDoNotBlockOthers,
		"RepeatedAcquire":          repeatedAcquire,
		"RepeatedRelease":          repeatedRelease,
		"FirstComeFirstServed":     firstComeFirstServed,
		"QueueIsBounded":           queueIsBounded,
		"HandOverKeepsExpiry":      handOverKeepsExpiry,
		"HandOverIsAnnounced":      handOverIsAnnounced,
		"LapsedHolder":             lapsedHolder,
		"LapsedWaiter":             lapsedWaiter,
		"RenewNeverShortens":       renewNeverShortens,
		"TokensRise":               tokensRise,
		"ContendedLock":            func(r *rig) { contend(r, 1) },
		"ContendedSemaphore":       func(r *rig) { contend(r, 3) },
		"OverlappingKeysAllFinish": overlappingKeys,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(&rig{T: conformance.T{T: t}, store: newStore(t), id: lock.ID{Name: "test " + rand.Text(), Hash: "AAAAAAAAAAAAAAAAAAAAAA"}})
		})
	}
}

// A rig is one lock in one store.
type rig struct {
	conformance.T
	store lock.Store
	id    lock.ID
}

func (r *rig) claim(permits, maxQueue int) lock.Claim {
	return lock.Claim{
		ID: r.id, Owner: "host/1/" + rand.Text(), Permits: permits, Lease: long, QueueLease: long, MaxQueue: maxQueue,
	}
}

func (r *rig) holder(permits int) (lock.Claim, int64) {
	r.Helper()
	c := r.claim(permits, 0)
	return c, r.acquire(c, lock.Held).Token
}

func (r *rig) waiter(permits int) lock.Claim {
	r.Helper()
	c := r.claim(permits, 100)
	r.acquire(c, lock.Queued)
	return c
}

func (r *rig) acquire(c lock.Claim, want lock.Status) lock.Place {
	r.Helper()
	place, err := r.store.Acquire(r.Context(), c)
	r.check("Acquire", place, err, want)
	return place
}

func (r *rig) renew(c lock.Claim, want lock.Status) lock.Place {
	r.Helper()
	place, err := r.store.Renew(r.Context(), c)
	r.check("Renew", place, err, want)
	return place
}

func (r *rig) check(method string, place lock.Place, err error, want lock.Status) {
	r.Helper()
	if err != nil || place.Status != want || want == lock.Held && place.Token <= 0 {
		r.Fatalf("%s() = %+v, %v; want status %d (0 absent, 1 queued, 2 held, with a token)", method, place, err, want)
	}
}

func (r *rig) release(c lock.Claim, want bool) {
	r.Helper()
	if found, err := r.store.Release(r.Context(), c); err != nil || found != want {
		r.Fatalf("Release() = %v, %v; want %v", found, err, want)
	}
}

func (r *rig) inspect() lock.State {
	r.Helper()
	state, err := r.store.Inspect(r.Context(), r.id)
	r.Must(err)
	return state
}

// expect checks that the claims are all there are, and that so many of them hold.
func (r *rig) expect(holders int, claims ...lock.Claim) {
	r.Helper()
	state := r.inspect()
	same := func(e lock.Entry, c lock.Claim) bool { return e.Owner == c.Owner && e.Permits == c.Permits }
	if !slices.EqualFunc(state.Holders, claims[:holders], same) || !slices.EqualFunc(state.Queue, claims[holders:], same) {
		r.Fatalf("Inspect() = %+v\nwant holders %+v\nand queue %+v", state, claims[:holders], claims[holders:])
	}
}

func (r *rig) awaitLapse(c lock.Claim) {
	r.Helper()
	r.Await("a claim for "+brief.String()+" to lapse", func() bool {
		state := r.inspect()
		return !slices.ContainsFunc(slices.Concat(state.Holders, state.Queue), func(e lock.Entry) bool { return e.Owner == c.Owner })
	})
}
