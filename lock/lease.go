package lock

import (
	"context"

	"github.com/protoguard/protoguard/internal/locking"
)

// A Lease is a held lock, with all of its keys. It is safe for concurrent use.
type Lease struct{ lease *locking.Lease }

// Context returns the context for work under the lock. It carries the fencing
// tokens, and ends with the context given to Acquire, on Release, or with the
// cause [ErrLost] before the lease can run out.
func (h *Lease) Context() context.Context { return h.lease.Context() }

// Release frees the lock, also after the context has ended, and may be called
// more than once. It waits for one call to the store; if that fails it is retried
// in the background. Its only error is [ErrLost]: the lease ended before the work.
func (h *Lease) Release() error { return h.lease.Release() }

// Token returns the fencing token of the innermost lock of that name that ctx
// runs under. It reports false if there is none, or if that lock has several
// keys, each with its own token: see [TokenFor].
//
// Each holder of a key has a higher token than all before it. Pass the token
// with every write, and have the resource refuse one below the highest it has seen.
func Token(ctx context.Context, name string) (token int64, ok bool) { return locking.Token(ctx, name) }

// TokenFor is [Token] for one key of a lock that has several. Under a guard's rule
// with for_each, the key is the list's element, as text.
func TokenFor(ctx context.Context, name, key string) (token int64, ok bool) {
	return locking.TokenFor(ctx, name, key)
}
