package limiter

import (
	"context"
	"sync"

	"github.com/protoguard/protoguard/internal/count"
)

// A fetch takes at most these parts of the recent demand and of the room that is left.
const demandDivisor, roomDivisor = 2, 8

// A hotKey is one counter that is in demand in this process.
type hotKey struct {
	prefetcher *prefetcher
	name       counterName

	mu      sync.Mutex
	stock   *stock // nil during a trip
	trip    *trip
	changes uint64 // rises whenever the units that are held may have risen, or gone back
	retired bool   // the prefetcher has forgotten it

	rule *Rule // of the latest call
	room int64 // what the store last had left under that rule; zero if unknown
	// The units that calls have asked for since a time, and in the stockLife before it.
	demand, formerDemand, since int64
}

// A trip refunds a key's stock, and may then fetch the next. A key has one at a time.
type trip struct {
	rule      *Rule // nil if it fetches nothing
	unclaimed int64 // what the calls that wait for it leave of its units
	stock     *stock
	done      chan struct{}
}

func (t *trip) wait(ctx context.Context) bool {
	select {
	case <-t.done:
		return true
	case <-ctx.Done():
		return false
	}
}

// prefetchesLike reports whether units that were charged under one rule may serve the other.
func (r *Rule) prefetchesLike(o *Rule) bool {
	return r == o || o != nil && r.Prefetch == o.Prefetch && r.Store == o.Store && r.decidesLike(o)
}

// draw takes the check's cost from the stock, which it fetches if that is worthwhile.
// Without a stock in the result, the call is for the store to decide.
func (k *hotKey) draw(ctx context.Context, c Check, now int64) draw {
	k.mu.Lock()
	k.addDemand(c, now)
	d := draw{key: k, changes: k.changes, at: now}
	if s := k.stock; s != nil && now < s.expires && s.left >= c.Cost && c.Rule.prefetchesLike(s.charge.rule) {
		s.left -= c.Cost
		d.stock, d.left = s, s.left
		k.mu.Unlock()
		return d
	}
	t := k.claim(ctx, c)
	k.mu.Unlock()
	if t == nil || !t.wait(ctx) && k.dropClaim(t, c.Cost) {
		return d
	}
	if d.at = k.prefetcher.now(); t.stock != nil && d.at < t.stock.expires {
		d.stock, d.left = t.stock, t.unclaimed
	} else if t.stock != nil {
		_ = t.stock.putBack(ctx, c.Cost) // what cannot be given back counts
	}
	return d
}

// addDemand notes a call. The caller holds k.mu.
func (k *hotKey) addDemand(c Check, now int64) {
	if !c.Rule.prefetchesLike(k.rule) {
		k.rule, k.room = c.Rule, 0
	}
	if age := now - k.since; age >= stockLife {
		k.demand, k.formerDemand, k.since = 0, k.demand*bit(age < 2*stockLife), now
	}
	k.demand = min(k.demand+min(c.Cost, c.Rule.Prefetch), count.MaxUnits)
}

// claim sets the check's cost aside in a fetch, or returns nil. Calls that the fetch will
// not cover go on, so that a small Prefetch does not cap the rate. The caller holds k.mu.
func (k *hotKey) claim(ctx context.Context, c Check) *trip {
	if k.trip == nil {
		units := min(c.Rule.Prefetch, max(k.demand, k.formerDemand)/demandDivisor, k.room/roomDivisor)
		if c.Cost == 0 || units/2 < c.Cost || k.retired || k.prefetcher.closed.Load() {
			return nil
		}
		k.startTrip(ctx, Check{Rule: k.rule, Key: k.name.key, Cost: units})
	}
	if k.trip.unclaimed < c.Cost || !c.Rule.prefetchesLike(k.trip.rule) {
		return nil
	}
	k.trip.unclaimed -= c.Cost
	return k.trip
}

// dropClaim is for a call that gives up. It reports false if the trip has ended after all.
func (k *hotKey) dropClaim(t *trip, cost int64) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.trip == t {
		t.unclaimed += cost
	}
	return k.trip == t
}

// startTrip refunds the stock, and then fetches next unless that is zero. It outlives the
// call that starts it, since others wait for it too. The caller holds k.mu.
func (k *hotKey) startTrip(ctx context.Context, next Check) {
	t, former := &trip{rule: next.Rule, unclaimed: next.Cost, done: make(chan struct{})}, k.stock
	k.trip, k.stock = t, nil
	go func() {
		defer close(t.done)
		var s *stock
		var room int64
		// Nothing changes a stock once the key has let go of it.
		if (former == nil || former.refund(ctx, former.left) == nil) && next.Cost > 0 {
			s, room = k.fetch(ctx, next)
		}
		k.mu.Lock()
		defer k.mu.Unlock()
		if k.trip, k.stock, t.stock = nil, s, s; s != nil {
			s.left = t.unclaimed
		}
		if k.changes++; next.Rule == k.rule {
			k.room = room
		}
	}()
}

// setRoom notes what the store had left for a call that it decided.
func (k *hotKey) setRoom(rule *Rule, room int64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if rule.prefetchesLike(k.rule) {
		k.room = room
	}
}

// dropStock begins to refund the stock, if anything is left of it. The caller holds k.mu.
func (k *hotKey) dropStock(ctx context.Context) {
	if k.stock != nil && k.stock.left > 0 {
		k.startTrip(ctx, Check{})
	}
	k.stock = nil
}

// flush refunds what the key holds or is fetching.
func (k *hotKey) flush(ctx context.Context) {
	for {
		k.mu.Lock()
		idle := k.trip == nil
		if idle {
			k.dropStock(ctx)
		}
		t := k.trip
		k.mu.Unlock()
		if t == nil || !t.wait(ctx) || idle {
			return
		}
	}
}

func (k *hotKey) changesSoFar() uint64 {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.changes
}

// expire refunds a stock that is too old, and reports whether the key is to be forgotten.
func (k *hotKey) expire(now int64) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.stock != nil && now >= k.stock.expires {
		k.dropStock(context.Background())
	}
	k.retired = k.stock == nil && k.trip == nil && now-k.since >= 2*stockLife
	return k.retired
}
