package idempotency

import (
	"bytes"
	"time"

	"github.com/protoguard/protoguard/internal/ground/expiry"
)

// An entry is a record in a MemoryStore.
type entry struct {
	expiry.Index
	id, token, fingerprint [16]byte
	fingerprintVersion     uint32
	state                  State // stays Running when the lease lapses
	attempt                int
	result                 []byte
	leaseEnd, expires      time.Time
}

func (e *entry) ExpiresBefore(other *entry) bool { return e.expires.Before(other.expires) }

func (e *entry) heldBy(t Ticket) bool { return e != nil && e.state == Running && e.token == t.Token }

func (e *entry) fillableBy(t Ticket, now time.Time) bool {
	return e.stateAt(now) == Abandoned && e.fingerprint == t.Fingerprint
}

func (e *entry) stateAt(now time.Time) State {
	if e.state == Running && !e.leaseEnd.After(now) {
		return Abandoned
	}
	return e.state
}

func (e *entry) record(now time.Time) Record {
	r := Record{
		State: e.stateAt(now), Attempt: e.attempt, Result: bytes.Clone(e.result),
		Fingerprint: e.fingerprint, FingerprintVersion: e.fingerprintVersion,
	}
	if r.State == Running {
		r.LeaseLeft = e.leaseEnd.Sub(now)
	}
	return r
}
