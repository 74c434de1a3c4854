package ratelimit

import (
	"context"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/limiter"
)

// Options configures a [Limiter]. The zero value is ready to use.
type Options struct {
	// MaxWaiters caps the calls that wait at once, of which one key may have four
	// fifths; further ones that would have to wait are refused. Default 10,000.
	MaxWaiters int
	// MaxLocalKeys caps the memory store that stands in for a failed one, as
	// [MemoryOptions.MaxKeys] does.
	MaxLocalKeys int
	// Now replaces the clock of that store and of remembered refusals, for tests.
	Now func() time.Time
}

// A Limiter decides calls. It is safe for concurrent use, and one serves any
// number of rules. Close it at shutdown, so that its stores get what they still lack.
type Limiter limiter.Limiter

// New returns a Limiter that counts in store or, if that is nil, in memory.
func New(store Store, opts Options) *Limiter {
	return (*Limiter)(limiter.New(store, limiter.Options(opts)))
}

func (l *Limiter) internal() *limiter.Limiter { return (*limiter.Limiter)(l) }

// Allow takes one unit if there is room now, and never waits.
func (l *Limiter) Allow(ctx context.Context, rule *Rule, key string) (*Decision, error) {
	return l.internal().Allow(ctx, rule, key)
}

// Reserve takes cost until Settle tells the true one. It waits as the
// rule allows.
func (l *Limiter) Reserve(ctx context.Context, rule *Rule, key string, cost int64) (*Decision, error) {
	return l.internal().Reserve(ctx, rule, key, cost)
}

// Wait takes cost, queueing for up to the rule's Wait or, where that is zero, for
// up to 24 hours. It fails at once with [ErrLimited] if room will not come within
// that time and ctx's deadline.
func (l *Limiter) Wait(ctx context.Context, rule *Rule, key string, cost int64) error {
	return l.internal().Wait(ctx, rule, key, cost)
}

// A Check requests units from one rule.
type Check struct {
	Rule *Rule
	// Key selects the counter, such as a user's ID. Stores see only its hash.
	Key string
	// Cost is the units to take. Note that zero takes none.
	Cost int64
	// Reserve marks the cost as an estimate until the Decision is settled. Calls that would
	// fit without it wait for the outcome. If it is never settled, it stays charged.
	Reserve bool
	// Metered makes Cost the first reservation of the result's [Meter], which Settle and
	// Cancel leave alone. If less is left it takes that; a call that waits takes one unit.
	Metered bool
}

// Take charges up to 32 checks, all or none, waiting as their rules allow. A
// refusal is a Decision, not an error. The error is ctx's, an [ErrInvalid], or a
// [StoreError] where a rule's OnStoreError leaves no other answer.
func (l *Limiter) Take(ctx context.Context, checks ...Check) (*Decision, error) {
	var few [4]limiter.Check
	all := slices.Grow(few[:0], len(checks))
	for _, c := range checks {
		all = append(all, limiter.Check{Rule: c.Rule, Key: c.Key, Cost: c.Cost, Reserve: c.Reserve, Metered: c.Metered})
	}
	return l.internal().Take(ctx, all...)
}

// Inspect returns the result that a call of cost 1 would get, and charges nothing.
// Units that other Limiters have prefetched count as used.
func (l *Limiter) Inspect(ctx context.Context, rule *Rule, key string) (Result, error) {
	return l.internal().Inspect(ctx, rule, key)
}

// Reset forgets what a key has used and the end of its billing period, and lifts its
// ban. What is left of its grants stays, with what running calls have reserved of them,
// and so do the IDs of its adjustments.
func (l *Limiter) Reset(ctx context.Context, rule *Rule, key string) error {
	return l.internal().Reset(ctx, rule, key)
}

// StopWaiting is for a shutdown. It fails the calls that wait, now or later, with
// a [StoreError], and returns once their charges are given back. Other calls go on.
func (l *Limiter) StopWaiting() {
	l.internal().StopWaiting()
}

// Close gives the stores what they lack, so call it before closing them: prefetched units,
// what meters have spent, settlements that an outage delayed, and what was admitted
// during it. Its error says how much they did not get. Later calls work, and prefetch nothing.
func (l *Limiter) Close() error {
	return l.internal().Close()
}
