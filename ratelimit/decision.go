package ratelimit

import (
	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/limiter"
)

// A Decision is the answer to one call. Its fields are:
//
//	Allowed    bool          // every check was charged; otherwise none was
//	RetryAfter time.Duration // until the same call would be allowed; zero in a refusal means never
//	Waited     time.Duration // the time spent queueing
//	Results    []Result      // one for each check, in order
//
// Its methods are:
//
//	Settle(ctx context.Context, costs ...int64) error
//	Cancel(ctx context.Context) error
//	Charges() []FinalCharge
//
// Settle gives the true cost of each Reserve check, in order. A lower cost goes back to the
// window that it came from, if that is still open, and a higher one is charged now, in full.
// Cancel, called instead, gives back every charge of a call that did not take place. Both
// work after ctx has ended, and after an error from Redis the Limiter goes on trying.
//
// Charges returns what stands in the end, apart from shadow rules and meters.
type Decision = limiter.Decision

// A Result is one rule's part in a [Decision]. Its fields are:
//
//	Verdict    Verdict
//	RetryAfter time.Duration // until this rule has room, other traffic aside
//	BannedFor  time.Duration // what is left of a ban
//	Limits     []Usage       // one for each limit, or none if the counters were not read; do not change it
//	Degraded   bool          // the store failed, so OnStoreError decided
//	Meter      *Meter        // set for a Metered check of a call that was allowed
//	Reserved   int64         // what a Metered check has set aside, which can be less than its Cost
type Result = limiter.Result

// A Verdict is what one rule says of a call.
type Verdict = limiter.Verdict

const (
	// Allowed means that the rule has room.
	Allowed = limiter.Allowed
	// Limited means that a limit is full.
	Limited = limiter.Limited
	// Banned means that the key hit a limit and its ban has not ended.
	Banned = limiter.Banned
	// TooCostly means that the cost would not fit even an unused limit, with the key's grants.
	TooCostly = limiter.TooCostly
)

// Usage is where a key stands with one limit. Its fields are:
//
//	Count     int64         // the limit's size; for a token bucket, its capacity
//	Used      int64         // with reservations, queued calls and what grants paid for; it can exceed Count
//	Remaining int64         // what could be taken at once, Granted included
//	Reset     time.Duration // until all the room is back
//	Full      bool          // this limit had no room for the call
//	PeriodEnd time.Time     // of a fixed window or a period, in UTC; zero if there is none
//	Granted   int64         // what is left of the key's grants
//
//	Overage, OverageLeft int64 // the part of Used that is overage, and how much more may be; not in Remaining
type Usage = count.Usage

// A Meter charges a running call for what it spends. It holds units ahead of its spending,
// so that few Spends need the store, which learns within a second what has been spent. A
// Meter is safe for concurrent use, and must be closed. Its methods are:
//
//	Spend(ctx context.Context, units int64) (*Decision, error)
//	Close(ctx context.Context) error
//	Charges() []FinalCharge
//
// Spend spends units, all or none. They are spent if the error is nil, and the Decision is
// nil or Allowed. If only other Meters' unspent units keep it out, it waits for those to come
// back: for the rule's Wait, or else for 2 seconds.
//
// Close gives back what is held and not spent. It works after ctx has ended.
//
// Charges returns those that have become final since it was last called. There is one for
// each period, once a unit is spent in another or the Meter is closed.
type Meter = limiter.Meter

// A FinalCharge is units that a rule has counted for good. Its fields are:
//
//	Check     int       // the index of the check that it comes from
//	Units     int64
//	Overage   int64     // the part of Units that neither the count nor a grant paid for
//	PeriodEnd time.Time // of the rule's longest limit
//	Time      time.Time // when the store counted the units, by its clock
type FinalCharge = limiter.FinalCharge
