// Package ratelimit counts calls against limits, exactly, in one process or across many
// through Redis.
//
// # Limits
//
// A [Rule] has one or more limits, and counts apart for each key. Most programs need only
// [Limiter.Allow]:
//
//	limiter := ratelimit.New(store, ratelimit.Options{})
//	search := &ratelimit.Rule{Name: "search", Limits: []ratelimit.Limit{{Count: 20, Per: time.Minute}}}
//	d, err := limiter.Allow(ctx, search, userID)
//
// A refusal is a [Decision], not an error. [Limiter.Wait] queues for room instead, and
// [Limiter.Take] decides several rules at once, all or nothing.
//
// # Costs that are known later
//
// [Limiter.Reserve] takes an estimate, which the Decision settles once the work is done:
//
//	d, err := limiter.Reserve(ctx, tokens, userID, 4000)
//	...
//	err = d.Settle(ctx, used)
//
// A long call that spends as it goes uses a Metered [Check], and gets a [Meter].
// [Limiter.Adjust] grants, charges or refunds units for one key.
//
// # Stores
//
// Counters live in a [RedisStore], a [MemoryStore] or a [Store] of your own. A rule's
// [OnStoreError] says what happens while its store is down.
package ratelimit
