package client

import "sync/atomic"

const (
	// maxShedRetries is how often one call is sent again after it was shed.
	maxShedRetries = 2
	// So many calls must succeed to pay for one retry, and so many retries can be saved up.
	successesPerRetry = 10
	savedRetries      = 10
)

// A budget rations the retries of shed calls, each of which adds to the overload. It starts full.
type budget struct {
	owed atomic.Int64 // in successes
}

func (b *budget) earn() { b.add(-1) }

// spend reports whether there is enough for a retry, and takes it.
func (b *budget) spend() bool { return b.add(successesPerRetry) }

func (b *budget) add(n int64) bool {
	for {
		owed := b.owed.Load()
		if owed+n < 0 || owed+n > savedRetries*successesPerRetry {
			return false
		}
		if b.owed.CompareAndSwap(owed, owed+n) {
			return true
		}
	}
}
