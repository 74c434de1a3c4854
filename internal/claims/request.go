package claims

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"time"

	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

// NoWait is the [Request.Wait] that refuses a duplicate of a running call at once.
const NoWait time.Duration = -1

const (
	defaultTTL     = 24 * time.Hour
	defaultWait    = 10 * time.Second
	defaultLease   = 10 * time.Second
	defaultTimeout = time.Minute

	maxDuration = 3660 * 24 * time.Hour
	maxNameSize = 1024
)

// A Request is an idempotency.Request, and a PlainKey.
type Request struct {
	Name, Scope, Key string
	// PlainKey is what [Key] returns to the function, where the Key field holds
	// an encoding of it. Default: Key.
	PlainKey           string
	Fingerprint        []byte
	FingerprintVersion uint32

	TTL, Wait, Lease, Timeout time.Duration
	RerunAbandoned            bool
}

// A Result is what the function returned, in this call or an earlier one.
type Result struct {
	Value    []byte
	Replayed bool
	Attempt  int
}

func (r *Request) id() (ID, error) {
	switch {
	case r.Key == "":
		return ID{}, fmt.Errorf("%w: Key is empty", ErrInvalid)
	case len(r.Name) > maxNameSize:
		return ID{}, fmt.Errorf("%w: Name has %d bytes, more than %d", ErrInvalid, len(r.Name), maxNameSize)
	}
	return ID{Name: r.Name, Hash: keyhash.Sum(r.Name, r.Scope, r.Key)}, nil
}

// ticket checks the request and makes a new token for it.
func (r *Request) ticket() (Ticket, error) {
	id, err := r.id()
	if err != nil {
		return Ticket{}, err
	}
	t := Ticket{
		ID:             id,
		Fingerprint:    keyhash.Sum(string(r.Fingerprint)),
		TTL:            cmp.Or(r.TTL, defaultTTL),
		Lease:          cmp.Or(r.Lease, defaultLease),
		Timeout:        cmp.Or(r.Timeout, defaultTimeout),
		RerunAbandoned: r.RerunAbandoned,

		FingerprintVersion: r.FingerprintVersion,
	}
	for i, d := range [...]time.Duration{t.TTL, t.Lease, t.Timeout} {
		if d < time.Millisecond || d > maxDuration {
			field := [...]string{"TTL", "Lease", "Timeout"}[i]
			return Ticket{}, fmt.Errorf("%w: %s is %v, not between 1ms and 3660 days", ErrInvalid, field, d)
		}
	}
	_, _ = rand.Read(t.Token[:]) // never fails
	return t, nil
}
