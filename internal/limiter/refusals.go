package limiter

import (
	"encoding/binary"
	"slices"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

const (
	refusalSlots = 4096
	// The longest that a refund or a reset on another replica goes unnoticed, in
	// microseconds. Halfway, one call goes to Redis to renew the entry.
	refusalLife = 100_000
)

// A refusalCache remembers recent refusals, so that a flood on a full key stays away
// from Redis. It answers only a call that is the same in every check: another
// key or cost could meet other full limits and deserve a longer wait.
type refusalCache struct {
	now   func() int64
	slots [refusalSlots]atomic.Pointer[refusal]
	// Refunds and resets in this process are numbered, and each slot has the number of its
	// latest. A refusal from before that is out of date.
	refunds    atomic.Uint64
	lastRefund [refusalSlots]atomic.Uint64
}

type refusal struct {
	cacheMiss
	ops        []operation
	results    []Result
	retryAfter time.Duration
	repliedAt  int64
	renewing   atomic.Bool
}

// A cacheMiss records the moment before a request to the store, for remember.
type cacheMiss struct {
	slot        *atomic.Pointer[refusal] // nil: not to be remembered
	refunds     uint64
	requestedAt int64
}

func slotOf(id keyhash.ID) uint32 { return binary.LittleEndian.Uint32(id[:]) % refusalSlots }

func (r *refusalCache) forget(id keyhash.ID) { r.lastRefund[slotOf(id)].Store(r.refunds.Add(1)) }

// lookup refuses d if the same call was refused a moment ago.
func (r *refusalCache) lookup(d *Decision) cacheMiss {
	var slot uint32
	ops := d.first.ops
	if len(ops) != len(d.Results) {
		return cacheMiss{}
	}
	for i := range ops {
		if _, inMemory := ops[i].store.(*MemoryStore); inMemory {
			return cacheMiss{}
		}
		slot += slotOf(ops[i].id)
	}
	m := cacheMiss{slot: &r.slots[slot%refusalSlots], refunds: r.refunds.Load(), requestedAt: r.now()}
	known := m.slot.Load()
	if known == nil || !slices.EqualFunc(known.ops, ops, sameRequest) {
		return m
	}
	// Redis computed RetryAfter at some moment between our request and its reply. The
	// cached refusal ages from the request, so that it never refuses for too long. The
	// hint ages from the reply, so that clients never retry too early. A call that could
	// queue for the remaining time goes to Redis.
	age, since := m.requestedAt-known.requestedAt, duration(max(m.requestedAt-known.repliedAt, 0))
	for i := range ops {
		res := &known.results[i]
		if res.Verdict == Allowed || ops[i].rule.Shadow { // a refund there would change nothing
			continue
		}
		if r.lastRefund[slotOf(ops[i].id)].Load() > known.refunds || res.Verdict != TooCostly && res.RetryAfter-duration(age) <= max(ops[i].rule.Wait, 0) {
			return m
		}
	}
	if age < 0 || age >= refusalLife || age >= refusalLife/2 && known.renewing.CompareAndSwap(false, true) {
		return m
	}
	d.Allowed, d.RetryAfter = false, max(known.retryAfter-since, 0)
	for i, res := range known.results {
		usage := ops[i].Usage
		for j, u := range res.Limits {
			u.Reset = max(u.Reset-since, 0)
			usage[j] = u
		}
		res.RetryAfter, res.BannedFor, res.Limits = max(res.RetryAfter-since, 0), max(res.BannedFor-since, 0), usage
		d.Results[i] = res
	}
	return cacheMiss{}
}

func sameRequest(a, b operation) bool {
	return a.id == b.id && a.Cost == b.Cost && (a.Most > 0) == (b.Most > 0) && a.store == b.store && a.rule.decidesLike(b.rule)
}

// remember caches d, which took one round, if Redis refused it.
func (r *refusalCache) remember(m cacheMiss, d *Decision) {
	if m.slot == nil || slices.ContainsFunc(d.Results, func(res Result) bool { return res.Degraded }) {
		return // after a store's failure, d.first does not hold the outcome
	}
	if overall, _ := worst(d.first.ops); overall < count.Limited || overall == count.NeedsBalance {
		if known := m.slot.Load(); known != nil && known.ops[0].id == d.first.ops[0].id {
			m.slot.CompareAndSwap(known, nil)
		}
		return
	}
	if slices.ContainsFunc(d.first.ops, func(op operation) bool { return !op.inRedis }) {
		return // nothing is known of how a user's store changes
	}
	m.slot.Store(&refusal{
		cacheMiss: m, ops: d.first.ops, results: slices.Clone(d.Results), retryAfter: d.RetryAfter, repliedAt: r.now(),
	})
}
