package limiter

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/count"
)

// A Decision is the answer to one call.
type Decision struct {
	// Allowed reports that every check was charged. Otherwise none was.
	Allowed bool
	// RetryAfter is the time after which the same call would be allowed, other
	// traffic aside. In a refusal, zero means that it never would. See
	// [Result.RetryAfter] for a call that only reservations keep out.
	RetryAfter time.Duration
	// Waited is the time spent queueing.
	Waited time.Duration
	// Results has an element for each check, in order.
	Results []Result

	limiter  *Limiter
	charges  []*operation
	reserved uint32 // a bit for each Reserve check
	settled  atomic.Bool
	onlyHeld bool // it was refused for units that running calls may give back

	// Inline storage, so that a call with one limit allocates only the Decision.
	first     Transaction
	oneOp     [1]operation
	oneResult [1]Result
	oneCharge [1]*operation
	fewUsages [1]count.Usage
}

var errSettled = fmt.Errorf("%w call: the decision was already settled or cancelled", ErrInvalid)

// Settle gives the true cost of each Reserve check, in order. A lower cost is
// given back to the window that it came from, if that is still open; a higher
// one is charged now, in full. Settle works after ctx has ended, and does nothing
// for a refused call. After an error from Redis, the Limiter goes on trying.
func (d *Decision) Settle(ctx context.Context, costs ...int64) error {
	var finals [maxChecks]int64
	n := 0
	for i := range d.Results {
		if d.reserved&(1<<i) == 0 {
			continue
		}
		if n < len(costs) {
			if finals[i] = min(costs[n], count.MaxUnits); costs[n] < 0 {
				return fmt.Errorf("%w cost: %d is negative", ErrInvalid, costs[n])
			}
		}
		n++
	}
	if n != len(costs) {
		return fmt.Errorf("%w call: %d costs for %d reservations", ErrInvalid, len(costs), n)
	}
	if d.settled.Swap(true) {
		return errSettled
	}
	ops := make([]operation, 0, n)
	for _, op := range d.charges {
		if op.Reserve && !op.provisional {
			op.Final = finals[op.index]
			ops = append(ops, op.settlement(op.Final))
		}
	}
	ops, err := d.limiter.settle(ctx, ops)
	for _, op := range d.charges {
		if op.Reserve && !op.provisional {
			op.Counted, op.settled, ops = ops[0].Counted, ops[0].Statement, ops[1:]
		}
	}
	return err
}

// Confirm makes the provisional checks ordinary charges, which Cancel can still give
// back. Do not call it while Settle or Cancel runs.
func Confirm(ctx context.Context, d *Decision) {
	for _, op := range d.charges {
		op.callerConfirms = false
	}
	d.limiter.confirm(ctx, d.charges)
}

// Cancel gives back every charge, reserved or not, for a call that did not take
// place. Call it instead of Settle. It too works after ctx has ended.
func (d *Decision) Cancel(ctx context.Context) error {
	if d.settled.Swap(true) {
		return errSettled
	}
	charges := d.charges
	d.charges = nil // so that a later Confirm does nothing
	return d.limiter.refund(ctx, charges)
}

func (op *operation) settlement(final int64) operation {
	s := operation{request: op.request}
	s.Final, s.StartAt, s.PeriodEnd = final, op.StartAt, op.PeriodEnd
	if final == 0 && !op.Reserve && op.Statement != nil {
		s.CancelledOverage = op.Statement.Overage
	}
	if s.Balance != nil {
		s.Balance = noBalance
	}
	return s
}

func (l *Limiter) refund(ctx context.Context, charges []*operation) error {
	ops := make([]operation, 0, len(charges))
	var errs []error
	for _, op := range charges {
		if op.hold == nil {
			ops = append(ops, op.settlement(0))
			continue
		}
		unused := op.hold.pool.adopt(op, nil, 0)
		unused.release()
		errs = append(errs, op.hold.pool.report(context.WithoutCancel(ctx), false))
	}
	_, err := l.settle(ctx, ops)
	return errors.Join(append(errs, err)...)
}

// settle sends each operation to the store that charged it, and returns the outcomes. After an error from Redis,
// it is sent again in the background.
func (l *Limiter) settle(ctx context.Context, ops []operation) (_ []operation, err error) {
	if len(ops) == 0 {
		return nil, nil
	}
	ops = l.deliver(context.WithoutCancel(ctx), ops)
	for i := range ops {
		if op := &ops[i]; op.err != nil {
			l.fallback.mirror(op)
			l.settled(op)
			err = errors.Join(err, &StoreError{Rule: op.rule, Err: op.err})
		}
	}
	raisePanic(err)
	return ops, err
}
