package limiter

import (
	"errors"
	"fmt"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/redislink"
)

// OnStoreError says what becomes of a call whose store fails.
type OnStoreError uint8

const (
	// OnStoreErrorDefault is OnStoreErrorRefuse for a quota, which is a rule with a Calendar
	// or ResetsAt, or a Metered check. For any other it is OnStoreErrorLocal.
	OnStoreErrorDefault OnStoreError = iota
	// OnStoreErrorAllow admits the call uncounted.
	OnStoreErrorAllow
	// OnStoreErrorRefuse fails the call with a [StoreError].
	OnStoreErrorRefuse
	// OnStoreErrorLocal enforces the same limits within this process, from the usage
	// that it last saw, and adds what it admits to the store afterwards. A store
	// that is merely overloaded fails the call instead: see [ErrOverloaded].
	OnStoreErrorLocal
)

// NoWait as a Rule's Wait refuses at once even a call that only the
// reservations of running calls keep out.
const NoWait time.Duration = -1

const (
	maxWait   = 24 * time.Hour
	maxChecks = 32
)

// A Rule is a set of limits that are counted together for each key. It must not
// change once used; to change a limit, pass a new Rule with the same Name. What a
// key has used then stays used.
type Rule struct {
	// Name and Scope identify the counters. Name is required, and is legible in
	// the store's keys.
	Name, Scope string
	// Algorithm applies to the limits that have a Per. The others are fixed windows.
	Algorithm count.Algorithm
	// Limits, from one to eight, must all have room. No two have the same Per or
	// Calendar, and at most one has ResetsAt.
	Limits []count.Limit
	// Wait is how long a call may queue for room, at most 24 hours. With zero,
	// only a call kept out by running reservations waits, for up to 10 seconds.
	Wait time.Duration
	// Ban refuses a key for this long from the first call that a limit refuses.
	Ban time.Duration
	// Shadow counts and reports, but never refuses or delays a call, and stores no ban.
	Shadow       bool
	OnStoreError OnStoreError
	// Store, if set, replaces the Limiter's for this rule.
	Store Store
	// Prefetch lets the Limiter take up to this many units of a busy key at once, and
	// hand them out with no round trip. No window admits more than its Count, but a call
	// can be refused while other Limiters hold units. Those go back within a second, and
	// at [Limiter.Close]; a Reset or an Adjust takes as long to reach them.
	//
	// It needs a FixedWindow with no Wait or Ban, and checks that are neither Reserve nor
	// Metered. It has no effect on a Shadow rule or in a [MemoryStore].
	Prefetch int64

	reservationWait time.Duration // replaces defaultReservationWait
}

// Errors to test for with [errors.Is].
var (
	// ErrInvalid marks a rule or a cost that is out of bounds.
	ErrInvalid = errors.New("ratelimit: invalid")
	// ErrUnavailable marks every [StoreError].
	ErrUnavailable = errors.New("ratelimit: store unavailable")
	// ErrOverloaded marks a [StoreError] of a Redis that is up, but for which the
	// call has waited too long.
	ErrOverloaded = redislink.ErrOverloaded
	// ErrLimited is how [Limiter.Wait] refuses.
	ErrLimited = errors.New("ratelimit: limit reached")
)

// A StoreError reports that a rule's store failed.
type StoreError struct {
	Rule *Rule
	Err  error
}

func (e *StoreError) Error() string {
	return fmt.Sprintf("%v for rule %q: %v", ErrUnavailable, e.Rule.Name, e.Err)
}

// Unwrap returns [ErrUnavailable] and the store's error.
func (e *StoreError) Unwrap() []error { return []error{ErrUnavailable, e.Err} }

func (r *Rule) invalid(format string, args ...any) error {
	return fmt.Errorf("%w rule %q: %s", ErrInvalid, r.Name, fmt.Sprintf(format, args...))
}

// Validate reports the first field that is out of bounds. Every call does so
// too; Validate lets a program fail at start-up instead.
func (r *Rule) Validate() error {
	switch {
	case r == nil:
		return fmt.Errorf("%w rule: nil", ErrInvalid)
	case r.Name == "":
		return r.invalid("Name is empty")
	case r.Algorithm > count.LeakyBucket:
		return r.invalid("unknown Algorithm %d", r.Algorithm)
	case r.OnStoreError > OnStoreErrorLocal:
		return r.invalid("unknown OnStoreError %d", r.OnStoreError)
	case len(r.Limits) == 0 || len(r.Limits) > count.MaxLimits:
		return r.invalid("%d Limits, want 1 to %d", len(r.Limits), count.MaxLimits)
	case r.Wait < NoWait || r.Wait > maxWait:
		return r.invalid("Wait is %v, want 0 to 24h or NoWait", r.Wait)
	case r.Ban != 0 && (r.Ban < time.Millisecond || r.Ban > count.MaxSpan):
		return r.invalid("Ban is %v, want 1ms to 3660 days", r.Ban)
	}
	for i := range r.Limits {
		if err := r.validateLimit(i); err != nil {
			return err
		}
	}
	if r.Prefetch != 0 {
		return r.validatePrefetch()
	}
	return nil
}

func (r *Rule) validateLimit(i int) error {
	l := &r.Limits[i]
	periods := bit(l.Per != 0) + bit(l.Calendar != 0) + bit(!l.ResetsAt.IsZero())
	switch {
	case l.Count < 0 || l.Count > count.MaxUnits:
		return r.invalid("Limits[%d].Count is %d, want 0 to 1e15", i, l.Count)
	case l.Burst < 0 || l.Burst > count.MaxUnits:
		return r.invalid("Limits[%d].Burst is %d, want 0 to 1e15", i, l.Burst)
	case l.Burst != 0 && r.terms().AlgorithmOf(l) != count.TokenBucket:
		return r.invalid("Limits[%d].Burst is set, but only a TokenBucket with a Per has one", i)
	case l.Calendar > count.CalendarYear:
		return r.invalid("unknown Limits[%d].Calendar %d", i, l.Calendar)
	case l.Location != nil && l.Calendar == 0:
		return r.invalid("Limits[%d].Location is set, but only a Calendar has one", i)
	case !l.StartsAt.IsZero() && l.ResetsAt.IsZero():
		return r.invalid("Limits[%d].StartsAt is set, but only a limit with ResetsAt has one", i)
	case l.Overage < 0 || l.Overage > count.MaxUnits:
		return r.invalid("Limits[%d].Overage is %d, want 0 to 1e15", i, l.Overage)
	case l.Overage > 0 && (l.Per != 0 || i != r.terms().Longest()):
		return r.invalid("Limits[%d].Overage is set, but only the longest limit can have one, if it has a Calendar or ResetsAt", i)
	case r.Prefetch != 0 && (l.Overage > 0 || !l.StartsAt.IsZero()):
		return r.invalid("Prefetch is set, but prefetched units cannot follow Limits[%d]'s Overage or StartsAt", i)
	case periods > 1:
		return r.invalid("Limits[%d] has more than one of Per, Calendar and ResetsAt", i)
	case periods == 0 || l.Per < 0 || l.Per > count.MaxSpan || l.Per%time.Millisecond != 0:
		return r.invalid("Limits[%d].Per is %v, want whole milliseconds from 1ms to 3660 days", i, l.Per)
	}
	for j := range i {
		switch other := &r.Limits[j]; {
		case other.Per != l.Per || other.Calendar != l.Calendar:
		case l.Per != 0:
			return r.invalid("Limits[%d] and Limits[%d] are both per %v", j, i, l.Per)
		case l.Calendar != 0:
			return r.invalid("Limits[%d] and Limits[%d] have the same Calendar", j, i)
		default:
			return r.invalid("Limits[%d] and Limits[%d] both have ResetsAt", j, i)
		}
	}
	return nil
}

// terms returns what the arithmetic needs of the rule.
func (r *Rule) terms() *count.Rule {
	return &count.Rule{Limits: r.Limits, Wait: r.Wait, Ban: r.Ban, Algorithm: r.Algorithm, Shadow: r.Shadow}
}

// decidesLike reports whether the rules give the same answers on the same state.
func (r *Rule) decidesLike(o *Rule) bool { return r == o || r.terms().Equal(o.terms()) }
