package engine

import (
	"context"
	"errors"
	"time"

	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/locking"
)

// keyLockName names the locks on idempotency keys. A rule may share it, since its keys are encoded differently.
const keyLockName = "protoguard/idempotency"

// A pendingKey is a key that is claimed only after the reservations and the locks.
// A claim that is a transaction holds a connection, and calls that waited with
// one would let a single busy account drain the pool.
type pendingKey struct {
	request claims.Request
	waited  time.Duration // for duplicates
	// lease keeps duplicates out of the queues until the claim does. The claim
	// alone prevents a second run, so a call goes on without it if it must.
	lease       *locking.Lease
	stopTimeout context.CancelFunc
}

// lockKey is step 2 for a pending key: it waits for duplicates and replays, but claims nothing.
func (c *call) lockKey(req claims.Request) (*Reply, error) {
	rule, start := c.method.Idempotency, time.Now()
	p := &pendingKey{request: req}
	c.pending = p
	var lockErr error
	p.lease, lockErr = c.method.engine.Lockers[""].Acquire(c, locking.Request{
		Name: keyLockName, Keys: []string{keyhash.Sum(req.Name, req.Scope, req.Key).String()}, Wait: rule.Wait, Lease: rule.Lease,
	})
	p.waited = time.Since(start)

	record, err := c.method.runner.Inspect(c, req)
	if err != nil {
		return nil, c.claimFailed(err, p.waited)
	}
	if record.State != claims.Absent {
		if replay, err := c.awaitAnswer(); replay != nil || err != nil {
			return replay, err
		}
	}
	if errors.Is(lockErr, locking.ErrBusy) || errors.Is(lockErr, locking.ErrTooManyWaiters) {
		return nil, c.claimFailed(errTryAgain, p.waited)
	}
	c.handlerCtx, p.stopTimeout = context.WithTimeout(context.WithoutCancel(c), rule.Timeout)
	return nil, nil
}

// awaitAnswer spends the rest of the rule's wait on the call that has the key.
// It returns nothing if that call leaves the key free.
func (c *call) awaitAnswer() (*Reply, error) {
	p, start := c.pending, time.Now()
	req := p.request
	if req.Wait -= p.waited; req.Wait <= 0 {
		req.Wait = claims.NoWait
	}
	claim, earlier, err := c.begin(c, req, nil)
	p.waited += time.Since(start)
	if claim != nil {
		claim.Release()
		return nil, nil
	}
	return c.replay(earlier, err, p.waited)
}

// claimPendingKey claims the key, now that the call has nothing left to wait for.
func (c *call) claimPendingKey() (*Reply, error) {
	p := c.pending
	if p == nil {
		return nil, nil
	}
	rule, locked, req := &c.method.Idempotency.Rule, c.handlerCtx, p.request
	deadline, _ := locked.Deadline()
	req.Wait, req.Timeout = claims.NoWait, max(time.Until(deadline), time.Millisecond)
	claim, earlier, err := c.begin(locked, req, nil)
	switch {
	case errors.Is(err, claims.ErrInProgress):
		return c.yieldToDuplicate()
	case err != nil && locked.Err() != nil:
		return nil, c.interrupted(rule)
	case claim == nil:
		return c.replay(earlier, err, p.waited)
	}
	c.claim = claim
	p.unlock()
	c.decided(telemetry.Decision{Rule: rule.Name, Result: telemetry.Allowed, Waited: p.waited})
	if locked.Err() != nil {
		return nil, c.interrupted(rule)
	}

	// A claim's context has a deadline of its own, but would not end with a lost lock.
	ctx, cancel := context.WithCancelCause(claim.Context())
	context.AfterFunc(locked, func() {
		if !errors.Is(locked.Err(), context.DeadlineExceeded) {
			cancel(context.Cause(locked))
		}
	})
	c.handlerCtx = ctx
	return nil, nil
}

// yieldToDuplicate waits for a duplicate that claimed the key without locking it.
// That one may be waiting for what this call holds, so this call lets go first.
func (c *call) yieldToDuplicate() (*Reply, error) {
	c.closeMeters(errReturned)
	c.settle(c.reserved, false)
	c.unlock()
	c.reserved, c.locking = nil, callLocks{}
	if replay, err := c.awaitAnswer(); replay != nil || err != nil {
		return replay, err
	}
	return nil, c.claimFailed(errTryAgain, c.pending.waited)
}

func (p *pendingKey) unlock() {
	if p.lease != nil {
		_ = p.lease.Release() // its loss harms nothing
	}
}

func (p *pendingKey) close() {
	p.unlock()
	if p.stopTimeout != nil {
		p.stopTimeout()
	}
}
