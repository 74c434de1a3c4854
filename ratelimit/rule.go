package ratelimit

import (
	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/limiter"
)

// A Rule is a set of limits that are counted together for each key. It must not change
// once used. To change a limit, pass a new Rule with the same Name: what a key has used
// then stays used. Its fields are:
//
//	Name, Scope  string        // identify the counters; Name is required, and is legible in the store's keys
//	Algorithm    Algorithm     // for the limits that have a Per
//	Limits       []Limit       // one to eight, with different periods, which must all have room
//	Wait         time.Duration // how long a call may queue for room, at most 24 hours
//	Ban          time.Duration // refuses a key for this long from its first refused call
//	Shadow       bool          // counts and reports, but never refuses or delays a call
//	OnStoreError OnStoreError
//	Store        Store         // if set, replaces the Limiter's
//	Prefetch     int64         // how many units of a busy key the Limiter may take at once
//
// With a Wait of zero, only a call that running reservations keep out waits, for up to 10 seconds.
//
// Prefetched units are handed out with no round trip. No window admits more than its Count,
// but a call can be refused while other Limiters hold units, which they do for up to a second.
// Prefetch needs a FixedWindow with no Wait or Ban, and checks that are neither Reserve nor Metered.
//
// Every call checks its Rule. The method Validate() error lets a program fail at start-up instead.
type Rule = limiter.Rule

// A Limit allows Count units in each period. Exactly one of Per, Calendar and ResetsAt says
// what the period is. Its fields are:
//
//	Count    int64          // at most 1e15; zero refuses every call that no Grant covers
//	Per      time.Duration  // whole milliseconds, up to 3660 days
//	Burst    int64          // a token bucket's capacity; zero means Count
//	Exempt   bool           // lets this call past the limit, uncounted
//	Calendar Calendar       // counts by the calendar, on the store's clock
//	Location *time.Location // the Calendar's time zone; nil means UTC
//	ResetsAt time.Time      // the end of the key's own billing period
//	StartsAt time.Time      // its start; a later one opens a new period at once
//	Overage  int64          // units beyond Count and the grants; for the longest limit, if it has a period
//
// The store keeps the earliest ResetsAt that is still to come, and resets the counter once that has
// passed and a call brings a later one. A caller who does not know it passes time.Unix(0, 0).
type Limit = count.Limit

// NoWait as a Rule's Wait refuses at once, even a call that only running reservations keep out.
const NoWait = limiter.NoWait

// An Algorithm decides when used room comes back.
type Algorithm = count.Algorithm

const (
	// FixedWindow opens a window at the first counted call, and returns all the room when it ends.
	FixedWindow = count.FixedWindow
	// SlidingWindow admits at most Count in any span of Per. Room may come back up to Per/30 late.
	SlidingWindow = count.SlidingWindow
	// TokenBucket refills evenly, and admits up to Burst at once.
	TokenBucket = count.TokenBucket
	// LeakyBucket starts calls Per/Count apart.
	LeakyBucket = count.LeakyBucket
)

// A Calendar is a unit of the calendar, in which a limit counts in place of a Per.
type Calendar = count.Calendar

// Each period begins as the time zone's clocks show it. A week begins on Monday.
const (
	CalendarHour  = count.CalendarHour
	CalendarDay   = count.CalendarDay
	CalendarWeek  = count.CalendarWeek
	CalendarMonth = count.CalendarMonth
	CalendarYear  = count.CalendarYear
)

// OnStoreError says what becomes of a call whose store fails.
type OnStoreError = limiter.OnStoreError

const (
	// OnStoreErrorDefault is OnStoreErrorRefuse for a quota, which is a rule with a Calendar
	// or ResetsAt, or a Metered check. For any other it is OnStoreErrorLocal.
	OnStoreErrorDefault = limiter.OnStoreErrorDefault
	// OnStoreErrorAllow admits the call uncounted.
	OnStoreErrorAllow = limiter.OnStoreErrorAllow
	// OnStoreErrorRefuse fails the call with a [StoreError].
	OnStoreErrorRefuse = limiter.OnStoreErrorRefuse
	// OnStoreErrorLocal enforces the same limits within this process, from the usage that it
	// last saw, and adds what it admits to the store afterwards. A store that is merely
	// overloaded fails the call instead: see [ErrOverloaded].
	OnStoreErrorLocal = limiter.OnStoreErrorLocal
)
