package count

import (
	"slices"
	"time"
)

// An Algorithm decides when used room comes back.
type Algorithm uint8

// The numbers are part of the stored format.
const (
	// FixedWindow opens a window at the first counted call, and returns all the
	// room when it ends.
	FixedWindow Algorithm = iota
	// SlidingWindow admits at most Count in any span of Per. Room may come back
	// up to Per/30 late.
	SlidingWindow
	// TokenBucket refills evenly, and admits up to Burst at once.
	TokenBucket
	// LeakyBucket starts calls Per/Count apart.
	LeakyBucket
)

func (a Algorithm) isBucket() bool { return a >= TokenBucket }

// The bounds of a rule.
const (
	MaxUnits  = 1_000_000_000_000_000 // see maxExact
	MaxSpan   = 3660 * 24 * time.Hour
	MaxLimits = 8
)

// A Rule is the part of a limiter's rule that decides a call.
type Rule struct {
	Limits    []Limit
	Wait, Ban time.Duration
	Algorithm Algorithm
	Shadow    bool
}

// A Limit allows Count units in each period. Exactly one of Per, Calendar and
// ResetsAt says what that is.
type Limit struct {
	// Count is at most 1e15. Zero refuses every call that no [Grant] covers.
	Count int64
	// Per is a whole number of milliseconds, up to 3660 days.
	Per time.Duration
	// Burst is a token bucket's capacity. Zero means Count.
	Burst int64
	// Exempt lets this call past the limit, uncounted.
	Exempt bool
	// Calendar counts in periods of the calendar, by the store's clock.
	Calendar Calendar
	// Location is the Calendar's time zone. Nil means UTC.
	Location *time.Location
	// ResetsAt is the end of the key's own billing period. The store keeps the earliest end that
	// is still to come. It resets the counter once that has passed and a call brings a
	// later end, and until then no call queues for room. A counter that is not
	// renewed is kept for 400 days after its end or its last charge.
	//
	// A caller who does not know the end passes time.Unix(0, 0), which changes nothing.
	// An end more than 3660 days ahead counts as that.
	ResetsAt time.Time
	// StartsAt, beside ResetsAt, is when the billing period began. A later one than the store
	// has opens a new period at once, and a call with an earlier one cannot change the period.
	StartsAt time.Time
	// Overage is how many units are admitted beyond Count and the grants, and marked as overage.
	// It is for a rule's longest limit, if that has a Calendar or ResetsAt.
	Overage int64
}

// capacity is the largest cost that can ever fit.
func (l *Limit) capacity() int64 {
	if l.Burst > 0 && l.Count > 0 {
		return l.Burst
	}
	return l.Count
}

// Exempt returns how many of the limits let the call past.
func (r *Rule) Exempt() (n int) {
	for i := range r.Limits {
		if r.Limits[i].Exempt {
			n++
		}
	}
	return n
}

// Equal reports whether the rules give the same answers on the same state.
func (r *Rule) Equal(o *Rule) bool {
	return r.Algorithm == o.Algorithm && r.Wait == o.Wait && r.Ban == o.Ban && r.Shadow == o.Shadow &&
		slices.Equal(r.Limits, o.Limits)
}
