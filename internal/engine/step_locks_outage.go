package engine

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/locking"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/redislink"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

// fallbackLease is long, since the fallback dies with its holders, and a pause must not empty it.
const fallbackLease = time.Hour

// fallbackOf returns where the process counts its own holders of the lock, or nil if it does not.
func (e *Engine) fallbackOf(rule *policy.Lock) *locking.Locker {
	if rule.OnStoreError != protoguardv1.OnStoreError_ON_STORE_ERROR_LOCAL || e.Lockers[rule.Store] == e.Lockers[MemoryStore] {
		return nil
	}
	return e.Lockers[MemoryStore]
}

// countLocally adds a holder to the fallback, so that an outage starts from the calls that are running.
func (c *call) countLocally(rule *policy.Lock) {
	fallback := c.method.engine.fallbackOf(rule)
	if fallback == nil {
		return
	}
	req := *c.locking.latest
	req.Permits, req.Wait, req.Lease = math.MaxInt32, 0, fallbackLease
	if lease, err := fallback.Acquire(context.Background(), req); err == nil { // else it is full
		c.locking.local = append(c.locking.local, lease)
	}
}

// goesOnWithout reports whether on_store_error answers this failure of a lock's store.
func (c *call) goesOnWithout(rule *policy.Lock, err error) bool {
	e := c.method.engine
	if !rule.Optional() || !errors.Is(err, locking.ErrUnavailable) || c.handlerCtx.Err() != nil || e.calls.Closed() {
		return false
	}
	// While Redis is up, other replicas go on counting there, and a count of our own would add to theirs.
	isUp := errors.Is(err, redislink.ErrOverloaded) || errors.Is(err, redislink.ErrEvicts)
	return rule.OnStoreError == protoguardv1.OnStoreError_ON_STORE_ERROR_ALLOW || e.fallbackOf(rule) != nil && !isUp
}

// lockWithoutStore lets the call pass, or has the fallback decide. The handler gets no fencing token.
func (c *call) lockWithoutStore(rule *policy.Lock, cause error, start time.Time) error {
	l := &c.locking
	l.rules = l.rules[:len(l.leases)]
	d := telemetry.Decision{Rule: rule.Name, Result: telemetry.Allowed, Degraded: true, Err: cause}
	if fallback := c.method.engine.fallbackOf(rule); fallback != nil {
		req := *l.latest
		req.Wait, req.Lease = max(req.Wait-time.Since(start), 0), fallbackLease
		lease, err := fallback.Acquire(c.handlerCtx, req)
		if busy := c.lockBusy(rule, err); busy != nil {
			d.Result, d.Reason, d.Waited = telemetry.Refused, busy.Reason, time.Since(start)
			c.decided(d)
			return busy
		} else if err != nil {
			return c.lockFailed(rule, err, 0)
		}
		l.local = append(l.local, lease)
	}
	d.Waited = time.Since(start)
	c.decided(d)
	return nil
}
