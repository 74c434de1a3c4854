package claims

import (
	"cmp"
	"time"
)

// Nobody knows when a running call will end; this keeps retries cheap but prompt.
const retryHint = time.Second

// An answer is what became of an attempt to claim a key.
type answer struct {
	Record
	granted bool
	sent    time.Time // a granted lease runs from no earlier than this
	err     error
}

func (a *answer) mustWait(t Ticket) bool {
	return a.err == nil && !a.granted && a.State == Running && !a.reused(t)
}

func (a *answer) reused(t Ticket) bool {
	hidden := a.State == Running && a.Fingerprint == [16]byte{}
	return a.Fingerprint != t.Fingerprint && !hidden
}

// replay turns a claim that was not granted into what its caller gets.
func (a *answer) replay(t Ticket) (Result, error) {
	switch {
	case a.err != nil:
		return Result{}, a.err
	case a.State == Unreadable:
		return Result{}, ErrOutcomeUnknown
	case a.reused(t):
		return Result{}, a.mismatch(t)
	case a.State == Completed:
		return Result{Value: a.Result, Replayed: true, Attempt: a.Attempt}, nil
	case a.State == ResultDropped:
		return Result{}, ErrResultNotStored
	case a.State == Running:
		return Result{}, &InProgressError{RetryAfter: a.recheckAfter(retryHint)}
	default:
		return Result{}, ErrOutcomeUnknown
	}
}

// mismatch is the error for a record with another fingerprint than t's.
func (a *answer) mismatch(t Ticket) error {
	switch {
	case t.FingerprintVersion == 0:
		return ErrKeyReused
	case a.FingerprintVersion == 0, a.FingerprintVersion == t.FingerprintVersion:
		return &MismatchError{Err: ErrKeyReused, Record: a.Record}
	default:
		return &MismatchError{Err: ErrOutcomeUnknown, Record: a.Record}
	}
}

// recheckAfter shortens d to just past the end of the record's lease.
func (a *answer) recheckAfter(d time.Duration) time.Duration {
	return min(d, cmp.Or(a.LeaseLeft, d)+time.Millisecond)
}
