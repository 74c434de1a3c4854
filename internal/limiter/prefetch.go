package limiter

import (
	"context"
	"fmt"
	"hash/maphash"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/count"
)

// A prefetch is an ordinary charge, larger than the call that causes it. Its units are a
// stock, from which later calls draw, and what is left of it is refunded.
//
// A unit is thus used later than it was charged. Only to a fixed window does that make
// no difference, and only until it ends. A sliding window or a bucket would free the
// room too early, and no correction afterwards would survive a crash.

const (
	// A stock serves calls for stockLife, in microseconds, and the next sweep refunds
	// the rest. Together they are the second that Rule.Prefetch promises.
	stockLife  = 750_000
	stockSweep = 250 * time.Millisecond

	// Further or longer keys are decided call by call.
	maxHotKeys, maxHotKeyLength = 10_000, 1024

	sightingSlots = 4096
)

// A PrefetchEvent reports units that a Limiter has taken ahead of calls, or given back.
type PrefetchEvent struct {
	Rule              *Rule
	Fetched, Returned int64
	// Err is a [StoreError] if unused units could not be given back.
	Err error
}

// A prefetcher holds the keys that are in demand under rules with Prefetch.
type prefetcher struct {
	limiter *Limiter
	now     func() int64
	observe atomic.Pointer[func(PrefetchEvent)]
	closed  atomic.Bool

	// sightings has the hashes of recent keys, so that one that comes only once takes no memory.
	sightings [sightingSlots]atomic.Uint64
	seed      maphash.Seed
	keys      sync.Map // from counterName to *hotKey

	mu       sync.Mutex // held to change keys
	count    int
	sweeping bool
}

// A counterName is what an operation's id is the hash of.
type counterName struct{ scope, rule, key string }

func nameOf(rule *Rule, key string) counterName { return counterName{rule.Scope, rule.Name, key} }

func newPrefetcher(l *Limiter, now func() int64) *prefetcher {
	return &prefetcher{limiter: l, seed: maphash.MakeSeed(), now: now}
}

// ObservePrefetch has f called, from any goroutine, for each [PrefetchEvent]. Calls may
// be waiting for it to return.
func (l *Limiter) ObservePrefetch(f func(PrefetchEvent)) { l.prefetcher.observe.Store(&f) }

func (p *prefetcher) report(e PrefetchEvent) {
	if f := p.observe.Load(); f != nil && *f != nil {
		(*f)(e)
	}
}

// close gives back the units that were not used. It fails only if a store hangs.
func (p *prefetcher) close(ctx context.Context) error {
	p.closed.Store(true)
	var all sync.WaitGroup
	for _, k := range p.keys.Range {
		all.Go(func() { k.(*hotKey).flush(ctx) })
	}
	if all.Wait(); ctx.Err() != nil {
		return fmt.Errorf("ratelimit: giving back prefetched units: %w", ctx.Err())
	}
	return nil
}

// find returns nil unless the key is in demand.
func (p *prefetcher) find(rule *Rule, key string) *hotKey {
	found, _ := p.keys.Load(nameOf(rule, key))
	k, _ := found.(*hotKey)
	return k
}

// track is find for a call. It adds a key that comes for the second time in a stock's life.
func (p *prefetcher) track(rule *Rule, key string, now int64) *hotKey {
	if k := p.find(rule, key); k != nil || len(key) > maxHotKeyLength {
		return k
	}
	name := nameOf(rule, key)
	hash := maphash.Comparable(p.seed, name)
	if sighting := hash + uint64(now/stockLife); p.sightings[hash%sightingSlots].Swap(sighting) != sighting {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if k := p.find(rule, key); k != nil || p.count == maxHotKeys {
		return k
	}
	name.key = strings.Clone(key) // it may be part of a large request
	k := &hotKey{prefetcher: p, name: name, since: now}
	p.keys.Store(name, k)
	if p.count++; !p.sweeping {
		p.sweeping = true
		repeat(p, stockSweep, (*prefetcher).sweep)
	}
	return k
}

// sweep refunds the stocks that have expired and forgets idle keys. It reports whether any remain.
func (p *prefetcher) sweep() bool {
	now := p.now()
	for name, k := range p.keys.Range {
		if k.(*hotKey).expire(now) {
			p.mu.Lock()
			p.keys.Delete(name)
			p.count--
			p.mu.Unlock()
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sweeping = p.count > 0
	return p.sweeping
}

// flush gives back what is held for a key, so that its store has the true count.
func (p *prefetcher) flush(ctx context.Context, rule *Rule, key string) {
	if k := p.find(rule, key); k != nil {
		k.flush(ctx)
	}
}

func (r *Rule) validatePrefetch() error {
	switch {
	case r.Prefetch < 0 || r.Prefetch > count.MaxUnits:
		return r.invalid("Prefetch is %d, want 0 to 1e15", r.Prefetch)
	case r.Algorithm != count.FixedWindow:
		return r.invalid("Prefetch needs a FixedWindow, since units that are used late would exceed any other Algorithm")
	case r.Wait > 0:
		return r.invalid("Prefetch and Wait are both set, but prefetched units would overtake the queue")
	case r.Ban > 0:
		return r.invalid("Prefetch and Ban are both set, but units that another replica holds could begin a ban")
	}
	return nil
}
