package limiter

import (
	"context"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/count"
)

// precharge charges the keyed rules that have room, for as long as the call waits.
// Otherwise one caller could take every place in a shared queue, with calls that
// its own limits would refuse when their turn came. If a rule has filled up
// meanwhile and lets nobody wait, precharge returns the operations that refuse the call.
func (c *call) precharge(ctx context.Context, ops []operation, wait time.Duration) (precharges []*operation, refusal []operation) {
	tx := &Transaction{kind: taking}
	for i := range ops {
		op := &ops[i]
		if !op.keyed || op.Status != count.Fits || op.rule.Shadow || op.degraded {
			continue
		}
		// Skip a limit whose period ends within the wait: it would count the call twice.
		rule := *op.rule
		rule.Limits = slices.Clone(rule.Limits)
		for j, l := range rule.Limits {
			left := l.Per
			if left == 0 {
				left = op.Usage[j].PeriodEnd.Sub(time.UnixMicro(op.StartAt))
			}
			rule.Limits[j].Exempt = l.Exempt || left <= wait
		}
		if rule.terms().Exempt() < len(rule.Limits) {
			again := c.limiter.retry(op)
			again.rule, again.WaitBudget, again.Most = &rule, 0, min(again.Most, again.Cost)
			tx.ops = append(tx.ops, again)
		}
	}
	if len(tx.ops) == 0 {
		return nil, nil
	}
	ops = c.limiter.takeInStores(ctx, tx)
	for i := range ops {
		if ops[i].Charged {
			precharges = append(precharges, &ops[i])
		}
	}
	refuses := func(op operation) bool {
		return op.Status >= count.Banned || op.Status == count.Limited && op.Delay > op.rule.Wait
	}
	if !slices.ContainsFunc(ops, refuses) {
		c.limiter.confirm(ctx, precharges)
		return precharges, nil
	}
	for i := range ops {
		if op := &ops[i]; op.err == nil {
			c.Results[op.index] = op.result()
		}
	}
	c.undo(ctx, precharges)
	return nil, ops
}

// releaseLeakyPlaces gives up the leaky buckets' places from earlier rounds, and returns
// the operations that request new ones. If calls kept those places while they waited for
// another rule, they could all start together. A call that now waits for a second leaky
// bucket keeps its place, or it would alternate between the two queues without end.
func (c *call) releaseLeakyPlaces(ctx context.Context, current *operation) (again []operation) {
	if current != nil && current.rule.Algorithm == count.LeakyBucket {
		return nil
	}
	var passed []*operation
	c.charges = slices.DeleteFunc(c.charges, func(op *operation) bool {
		if op.rule.Algorithm != count.LeakyBucket {
			return false
		}
		passed, again = append(passed, op), append(again, c.limiter.retry(op))
		return true
	})
	c.undo(ctx, passed)
	return again
}
