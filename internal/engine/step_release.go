package engine

import (
	"slices"
	"sync"

	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/internal/locking"
	"github.com/protoguard/protoguard/internal/redislink"
)

// settleAndUnlock ends the reservations and the locks, and stores a result that
// was left to it. In Redis the result and the locks share a script, and the
// settlement travels beside it.
func (c *call) settleAndUnlock(started bool) {
	c.locking.close()
	if c.method.endsAtOnce && (c.admitted.reserves() || c.afterRead.reserves() || c.reserved.reserves()) {
		var stored sync.WaitGroup
		defer c.unlock()
		defer stored.Wait()
		stored.Go(c.storeAndFree) // settling may run the user's code, whose panic must reach the caller
		c.settle(&c.admitted, started)
		c.settle(c.afterRead, started)
		c.settle(c.reserved, started)
		return
	}
	c.settle(&c.admitted, started)
	c.settle(c.afterRead, started)
	c.settle(c.reserved, started)
	c.storeAndFree()
	c.unlock()
}

func (ch *charge) reserves() bool {
	return ch.granted() && slices.ContainsFunc(ch.checks, func(check limiter.Check) bool { return check.Reserve })
}

// storeAndFree stores the result, and frees the locks if one script can. unlock frees the rest.
func (c *call) storeAndFree() {
	locking.ReleaseTogether(c.locking.leases, func(unlock *redislink.Sequel) {
		if c.hasResult {
			_ = c.claim.Complete(c.result, unlock) // fails only in a transaction
		}
	})
}
