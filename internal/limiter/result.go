package limiter

import (
	"strconv"
	"time"

	"github.com/protoguard/protoguard/internal/count"
)

// A Verdict is what one rule says of a call.
type Verdict uint8

const (
	// Allowed means that the rule has room.
	Allowed Verdict = iota
	// Limited means that a limit is full.
	Limited
	// Banned means that the key hit a limit and its ban has not ended.
	Banned
	// TooCostly means that the cost would not fit even an unused limit, with the key's grants.
	TooCostly
)

func (v Verdict) String() string {
	if v > TooCostly {
		return "Verdict(" + strconv.Itoa(int(v)) + ")"
	}
	return [...]string{"allowed", "limited", "banned", "too costly"}[v]
}

// A Result is one rule's part in a [Decision].
type Result struct {
	Verdict Verdict
	// RetryAfter is the time until this rule has room, other traffic aside. If the rule has
	// a period or the check is Metered, and only reservations are in the way, it is a guess
	// at their end: at most a second, or a minute if they are older than that.
	RetryAfter time.Duration
	// BannedFor is what is left of a ban. A full limit can outlast it.
	BannedFor time.Duration
	// Limits has an element for each of the rule's limits, or none if the
	// counters were not read. It may be shared, and must not be changed.
	Limits []count.Usage
	// Degraded reports that the store failed, so that OnStoreError decided.
	Degraded bool
	// Meter is set for a Metered check of a call that was allowed.
	Meter *Meter
	// Reserved is what a Metered check has set aside, which can be less than its Cost. Limits count it as used.
	Reserved int64
}

func (op *operation) result() Result {
	r := Result{Limits: op.Usage, Degraded: op.degraded}
	switch op.Status {
	case count.Fits, count.Queued:
	case count.Held, count.Limited, count.NeedsBalance:
		r.Verdict, r.RetryAfter = Limited, op.Delay
	case count.Banned:
		r.Verdict, r.RetryAfter, r.BannedFor = Banned, op.Delay, op.BanLeft
	case count.TooCostly:
		r.Verdict, r.BannedFor = TooCostly, op.BanLeft
	}
	return r
}

// inspection is the result of an operation that was inspected.
func (op *operation) inspection() Result {
	result := op.result()
	if op.rule.terms().MarkTooCostly(op.Cost, result.Limits) {
		result.Verdict, result.RetryAfter = TooCostly, 0
	}
	return result
}
