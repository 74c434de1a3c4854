package engine

import (
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"

	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/locking"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/redislink"
)

var errNoPermits = errors.New("no permits")

// reasonNoPermits has no retry hint, since no holder's end will help.
var reasonNoPermits = reason{reasonLockBusy.name, code.Code_RESOURCE_EXHAUSTED, 0, "the lock has no permits for this call"}

// callLocks is how far a call has come with its method's locks.
type callLocks struct {
	evaluated int              // how many of the method's lock rules have been evaluated
	rules     []*policy.Lock   // the evaluated rules that apply to this call
	leases    []*locking.Lease // for the first of those rules
	series    *locking.Series  // has the requests for the rest
	latest    *locking.Request // of the latest optional lock
	// local are the call's permits in this process's own count, for ON_STORE_ERROR_LOCAL.
	local []*locking.Lease
}

func (l *callLocks) pending() bool { return len(l.leases) < len(l.rules) }

// close frees what was taken ahead for a call that did not get that far.
func (l *callLocks) close() {
	if l.pending() {
		l.series.Close()
	}
}

// lock takes the locks in the plan's order, which is the same in every method, and
// makes sure that nothing taken earlier was lost during the wait.
func (c *call) lock() error {
	if !c.hasKey() || len(c.method.Locks) == 0 {
		return c.lockAll()
	}
	// The handler outlives its caller, but the wait for its locks should not.
	// The context is released with the key.
	ctx, cancel := context.WithCancel(c.handlerCtx)
	stop := context.AfterFunc(c.Context, cancel)
	c.handlerCtx = ctx
	err := c.lockAll()
	if !stop() && err == nil {
		return c.contextError(c.Err())
	}
	return err
}

func (c *call) lockAll() error {
	for l := &c.locking; l.pending() || l.evaluated < len(c.method.Locks); {
		step := c.lockNext
		if !l.pending() {
			step = c.requestLocks
		}
		if err := step(); err != nil {
			return err
		}
	}
	if c.hasKey() && c.handlerCtx.Err() != nil {
		return c.interrupted(&c.method.Idempotency.Rule)
	}
	return nil
}

// requestLocks evaluates the next rule, and those behind it that can share its round trip.
func (c *call) requestLocks() error {
	rule := c.method.Locks[c.locking.evaluated]
	req, err := c.evaluateLock(rule, c)
	if err == nil {
		err = c.addLock(rule, req)
	}
	switch {
	case errors.Is(err, errNoPermits):
		return c.refuse(c.refusal(reasonNoPermits, &rule.Rule, nil), 0)
	case err != nil:
		return c.evaluationFailed(&rule.Rule, err)
	}
	if !rule.Optional() {
		c.requestLocksEarly()
	}
	return nil
}

// requestLocksEarly evaluates rules ahead of time, so that their keys can share a round trip. It stops
// at one that would refuse the call or compute a variable: that must wait until the earlier locks are held.
// An optional lock is always asked for alone, since the others must not go on when it does.
func (c *call) requestLocksEarly() {
	for c.method.inRedis && c.locking.evaluated < len(c.method.Locks) {
		rule, input := c.method.Locks[c.locking.evaluated], &earlyCall{call: c}
		if rule.Optional() {
			return
		}
		if req, err := c.evaluateLock(rule, input); err != nil || input.tooEarly || c.addLock(rule, req) != nil {
			return
		}
	}
}

// locksAhead returns nil, or a sequel with which the call's claim takes its locks.
// An outcome limit lies between the two, and a call that it refuses must hold no lock.
func (c *call) locksAhead() *redislink.Sequel {
	if len(c.method.outcome) > 0 {
		return nil
	}
	if c.requestLocksEarly(); !c.locking.pending() {
		return nil
	}
	return c.locking.series.Sequel()
}

// An earlyCall has only those variables that the call has computed already.
type earlyCall struct {
	*call
	tooEarly bool
}

func (c *earlyCall) Var(name string) (string, error) {
	c.caller.mu.Lock()
	defer c.caller.mu.Unlock()
	for _, v := range c.caller.vars {
		if v.name == name {
			return v.value, v.err
		}
	}
	c.tooEarly = true
	return "", errors.ErrUnsupported
}

// evaluateLock returns a request without keys if the rule does not apply.
func (c *call) evaluateLock(rule *policy.Lock, input expr.Call) (none locking.Request, err error) {
	applies, err := rule.Applies(input)
	var keys, labels []string
	if applies {
		keys, labels, err = rule.LabelledKeys(input)
	}
	if err != nil || len(keys) == 0 {
		return none, err
	}
	permits, overridden := c.method.engine.Watcher.Table(c.Context).For(c.method.FullMethod, rule.Name).Permits(rule.Name, keys[0])
	if !overridden {
		permits, err = rule.Resolve(input)
	}
	if err == nil && permits == 0 { // which a locking.Request would take for the default
		err = errNoPermits
	}
	req := lockRequest(rule, permits, keys, labels)
	// In an overload each permit goes to the oldest waiter, which must have time left to use it.
	if deadline, ok := c.Deadline(); ok && rule.SparesDeadline {
		req.Cutoff = deadline.Add(-time.Until(deadline) / 2)
	}
	return req, err
}

// addLock counts the rule as evaluated, unless its request is invalid.
func (c *call) addLock(rule *policy.Lock, req locking.Request) error {
	l := &c.locking
	if len(req.Keys) > 0 {
		if !l.pending() {
			l.series = c.method.engine.Lockers[rule.Store].NewSeries()
		}
		if err := l.series.Add(req); err != nil {
			return err
		}
		if l.rules = append(l.rules, rule); rule.Optional() {
			l.latest = new(req)
		}
	}
	l.evaluated++
	return nil
}

func (c *call) lockNext() error {
	l, start := &c.locking, time.Now()
	rule := l.rules[len(l.leases)]
	lease, err := l.series.Next(c.handlerCtx)
	waited := time.Since(start)
	if err != nil && c.goesOnWithout(rule, err) {
		return c.lockWithoutStore(rule, err, start)
	} else if err != nil {
		return c.lockFailed(rule, err, waited)
	}
	l.leases, c.handlerCtx = append(l.leases, lease), lease.Context()
	c.countLocally(rule)
	c.decided(telemetry.Decision{Rule: rule.Name, Result: telemetry.Allowed, Waited: waited})
	return nil
}

func lockRequest(r *policy.Lock, permits int, keys, labels []string) locking.Request {
	return locking.Request{Name: r.Name, Keys: keys, Labels: labels, Permits: permits, Wait: r.Wait, Lease: r.Lease, Optional: r.Optional()}
}

// lockBusy returns nil unless err says that the lock is taken.
func (c *call) lockBusy(rule *policy.Lock, err error) *Refusal {
	if !errors.Is(err, locking.ErrBusy) && !errors.Is(err, locking.ErrTooManyWaiters) {
		return nil
	}
	r := c.refusal(reasonLockBusy, &rule.Rule, nil)
	if rule.Permits != 1 { // with permits_from, every plan gets the same code
		r.Code = code.Code_RESOURCE_EXHAUSTED
	}
	if busy, ok := errors.AsType[*locking.BusyError](err); ok {
		r.RetryAfter = busy.RetryAfter
	}
	return r
}

func (c *call) lockFailed(rule *policy.Lock, err error, waited time.Duration) error {
	switch busy := c.lockBusy(rule, err); {
	case busy != nil:
		return c.refuse(busy, waited)
	case c.handlerCtx.Err() != nil:
		return c.interrupted(&rule.Rule)
	default:
		return c.storeFailed(&rule.Rule, err)
	}
}

// interrupted explains why the handler's context ended before the handler began:
// the caller left, the idempotency timeout passed, or a lease was lost.
func (c *call) interrupted(rule *policy.Rule) error {
	if err := c.handlerCtx.Err(); errors.Is(err, context.DeadlineExceeded) {
		return c.contextError(err)
	}
	return c.storeFailed(rule, context.Cause(c.handlerCtx))
}

func (c *call) unlock() {
	for _, lease := range c.locking.local {
		_ = lease.Release() // its loss harms nothing
	}
	for i, lease := range slices.Backward(c.locking.leases) {
		if err := lease.Release(); err != nil {
			c.incident(telemetry.LeaseLost, c.locking.rules[i].Name, err)
		}
	}
}
