package lock

import (
	"time"

	"github.com/protoguard/protoguard/internal/locking"
)

// A Request says which lock to take, and how. Only Name is required.
type Request struct {
	// Name is the kind of resource, such as "account": at most 256 bytes, with no
	// space at either end. Stores keep it readable.
	Name string
	// Keys picks resources of that kind: at most 1,024 strings of any bytes, which
	// stores see only as hashes. All are held or none. Order and repeats do not
	// matter, and requests with overlapping keys never deadlock. No keys is the
	// same as the one key "", which does not exclude other keys.
	Keys []string
	// Permits is how many may hold each key at once. The default is 1. Where
	// requests disagree, each enters while the holders are fewer than its own number.
	Permits int
	// Wait is how long to queue, for all keys together. Zero refuses at once.
	Wait time.Duration
	// Lease is how long the lock outlives a dead holder: at least 10ms, and 10s by
	// default. A living holder renews it.
	Lease time.Duration
}

// Validate returns the [ErrInvalid] that [Locker.Acquire] would, or nil. Use it
// to check configuration at start-up.
func (r Request) Validate() error { return r.forLocker().Validate() }

func (r Request) forLocker() locking.Request {
	return locking.Request{Name: r.Name, Keys: r.Keys, Permits: r.Permits, Wait: r.Wait, Lease: r.Lease}
}
