package billing

import (
	"context"
	"crypto/rand"
	"errors"
	"strconv"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/journal"
	"github.com/protoguard/protoguard/internal/limiter"
)

// A Target is one key of one rule, as an operator names it.
type Target struct {
	Method string
	Limit  *rate.Limit
	// Rule has 1e15 for a count or an overage that only a call could give.
	Rule *limiter.Rule
	// Key is the limiter's, and Values are its parts as [policy.RateLimit.KeyValuesFromText] gives them.
	Key    string
	Values []string
}

func (b *Books) counter(l *rate.Limit, id keyhash.ID, values []string) journal.Counter {
	return journal.Counter{Namespace: b.namespace, ID: id, Scope: l.Bound.Scope, Rule: l.Name, Key: values}
}

func (b *Books) counterOf(t Target) journal.Counter {
	return b.counter(t.Limit, keyhash.Sum(t.Rule.Scope, t.Rule.Name, t.Key), t.Values)
}

// Inspect is [limiter.Limiter.Recall]. With restore it restores the key first, and reports whether
// it could. While the ledger is down it goes by the store alone.
func (b *Books) Inspect(ctx context.Context, t Target, restore bool) (result limiter.Result, restored bool, err error) {
	if restore && b.Restores(t.Limit) {
		if key, err := b.limiter.Restore(ctx, t.Rule, t.Key); err == nil {
			return key.Result, true, nil
		}
	}
	result, err = b.limiter.Recall(ctx, t.Rule, t.Key)
	return result, false, err
}

// Peek is Inspect for a call's own check.
func (b *Books) Peek(ctx context.Context, l *rate.Limit, check limiter.Check) (result limiter.Result, err error) {
	if b.Restores(l) {
		_, _ = b.limiter.Restore(ctx, check.Rule, check.Key) // while the ledger is down, the store alone answers
	}
	result, err = b.limiter.Inspect(ctx, check.Rule, check.Key)
	for i := range result.Limits {
		if u := &result.Limits[i]; check.Blocked && u.Count == 0 {
			u.Remaining = 0
		}
	}
	return result, err
}

// Adjust makes an operator's adjustment, records it, and tells the usage hooks of a charge or a refund.
// Its errors are those of [limiter.Limiter.Adjust], also for the ledger.
func (b *Books) Adjust(ctx context.Context, t Target, a limiter.Adjustment) (done limiter.Adjusted, err error) {
	change, err := a.Change(t.Rule)
	if err != nil {
		return done, err
	}
	entry := journal.Entry{Counter: b.counterOf(t), ID: a.ID, Method: t.Method, Adjustment: change, Limit: change.Units}
	if b.Restores(t.Limit) {
		done, err = b.adjustInLedger(ctx, t, &entry)
	} else if done, err = b.limiter.Adjust(ctx, t.Rule, t.Key, a); err == nil && b.Records(t.Limit) {
		if !done.Duplicate { // a duplicate is recorded too, in case that failed the first time
			entry.Limit = done.Units
		}
		_, _, err = b.record(ctx, t, &entry)
	}
	b.report(ctx, t, a, done, entry.Overage)
	return done, err
}

// Reset forgets what a key has used. The ledger keeps its rows.
func (b *Books) Reset(ctx context.Context, t Target) error {
	entry := journal.Entry{Counter: b.counterOf(t), ID: rand.Text(), Method: t.Method, Adjustment: count.Adjustment{Change: count.Resetting}}
	if b.Restores(t.Limit) {
		_, err := b.adjustInLedger(ctx, t, &entry)
		if !errors.Is(err, count.ErrCorrupt) {
			return err
		}
	}
	if b.Records(t.Limit) {
		if _, _, err := b.record(ctx, t, &entry); err != nil {
			return err
		}
	}
	return b.limiter.Reset(ctx, t.Limit.Bound, t.Key)
}

func (b *Books) record(ctx context.Context, t Target, e *journal.Entry) (count.Adjustment, bool, error) {
	applied, duplicate, err := b.ledger.Adjust(ctx, *e)
	if errors.Is(err, journal.ErrIDReused) {
		err = limiter.IDReused(t.Rule, e.ID)
	} else if err != nil {
		err = &limiter.StoreError{Rule: t.Rule, Err: err}
	}
	return applied, duplicate, err
}

// adjustInLedger commits the adjustment first. The key then gets it as it would get anything that it
// has lost, so a failure in between only delays it until the key's next call.
func (b *Books) adjustInLedger(ctx context.Context, t Target, e *journal.Entry) (done limiter.Adjusted, err error) {
	before, err := b.limiter.Restore(ctx, t.Rule, t.Key)
	if err != nil {
		return done, err
	}
	longest := t.Limit.LongestIndex()
	if e.Period, e.Limit = before.Statement.Period, before.Statement.Used; e.Change == count.Refunding {
		e.Overage = min(e.Units, before.Result.Limits[longest].Overage)
	}
	if e.Change == count.Revoking {
		e.Limit = before.Statement.Checkpoint.LeftOf(e.Grant)
	} else if done.Duplicate, err = b.limiter.Adjusted(ctx, t.Rule, t.Key, e.ID, &e.Adjustment); err != nil || done.Duplicate {
		done.Result = before.Result
		return done, err
	}
	applied, duplicate, err := b.record(ctx, t, e)
	if err != nil {
		return done, err
	}
	if done.Duplicate = duplicate; !duplicate {
		done.Units, done.Time = applied.Units, time.UnixMicro(applied.At).UTC()
		_, done.PeriodEnd = count.Counting{PeriodEnd: e.Period.End}.Times()
	}
	after, err := b.limiter.Restore(ctx, t.Rule, t.Key)
	if err != nil {
		return done, err
	}
	if done.Result = after.Result; e.Change == count.Revoking && after.Statement.Checkpoint.Seq == applied.Seq {
		if done.Units = after.Units; after.Units == 0 { // a call may have applied it first
			done.Units = min(applied.Units, max(before.Result.Limits[longest].Granted-after.Result.Limits[longest].Granted, 0))
		}
		if done.Units != applied.Units && b.ledger.Revoked(ctx, e.Counter, applied.Seq, done.Units) != nil {
			done.Units = applied.Units // it is revoked all the same, and the operator is told what the ledger has
		}
	}
	// Without the checkpoint, the key would only be restored from an earlier one.
	_ = b.ledger.Write([]journal.Row{{Counter: e.Counter, Checkpoint: after.Statement.Checkpoint}}, nil).Wait()
	return done, nil
}

// report sends the usage event of a charge or a refund that has taken effect.
func (b *Books) report(ctx context.Context, t Target, a limiter.Adjustment, done limiter.Adjusted, overage int64) {
	if !b.telemetry.WantsUsage() || a.Kind != limiter.Charge && a.Kind != limiter.Refund || done.Units == 0 || t.Limit.Shadow {
		return
	}
	e := telemetry.UsageEvent{Method: t.Method, Rule: t.Limit.Name, Key: t.Values, Units: done.Units, PeriodEnd: done.PeriodEnd, Time: done.Time}
	if a.Kind == limiter.Refund {
		e.Units, e.Overage = -e.Units, -max(overage, done.Overage)
	}
	// An adjustment's ID is unique only to its counter, and only while the store remembers it.
	counter := keyhash.Sum(append([]string{t.Rule.Scope, t.Rule.Name, strconv.FormatInt(e.Time.UnixMicro(), 10)}, t.Values...)...)
	e.ID = a.ID + "/" + counter.String()
	b.telemetry.Usage(ctx, e)
}
