package limiter

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/redislink"
)

const (
	resendInterval = 100 * time.Millisecond
	// Each settlement ends a call that Redis had admitted, so an outage adds no more than
	// were running. The bound is for a Redis that keeps failing only these.
	maxUnsent = 1_000_000
	// atOnce is how many keys a background round works on at a time: a full batch.
	atOnce = 256
)

// An outbox keeps the settlements that Redis has surely not run, until it has. One whose
// reply was lost comes here only once its receipt has shown that.
type outbox struct {
	doubts atomic.Int64 // transactions whose fate the link has yet to tell

	mu      sync.Mutex
	unsent  []operation
	sending int
	lost    int
	running bool
}

// deliver sends settlements, and keeps those that are to be sent again. ctx is not a caller's,
// since one that ends in the queue would lose them.
func (l *Limiter) deliver(ctx context.Context, ops []operation) []operation {
	ops = applyByStore(ctx, &Transaction{kind: settling, ops: ops})
	for i := range ops {
		if op := &ops[i]; op.err == nil {
			l.settled(op)
		} else if errors.Is(op.err, redislink.ErrNotSent) {
			l.sendLater(op)
		} else if errors.Is(op.err, errUnknownFate) {
			l.outbox.addLost()
		}
	}
	return ops
}

// settled tells those who wait for the key that room may have come back.
func (l *Limiter) settled(op *operation) {
	if op.Final != count.Unreserve {
		l.refusals.forget(op.id)
	}
	l.waiters.wake(op.id)
}

func (l *Limiter) sendLater(op *operation) {
	o := &l.outbox
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case op.hold != nil: // its pool reports again
	case op.recorded && op.Cost == 0: // the ledger has it
	case len(o.unsent) >= maxUnsent || errors.Is(op.err, redislink.ErrClosed):
		o.lost++
	default:
		final := op.Final
		if op.recorded { // any more comes from the ledger
			final = min(final, op.Cost)
		}
		if o.unsent = append(o.unsent, op.settlement(final)); !o.running {
			o.running = true
			repeat(l, resendInterval, (*Limiter).keepResending)
		}
	}
}

func (l *Limiter) keepResending() bool {
	l.resend()
	o := &l.outbox
	o.mu.Lock()
	defer o.mu.Unlock()
	o.running = len(o.unsent) > 0
	return o.running
}

// resend goes through the outbox until a whole batch fails.
func (l *Limiter) resend() {
	o := &l.outbox
	for progress := true; progress; {
		o.mu.Lock()
		n := min(len(o.unsent), atOnce)
		ops := o.unsent[:n:n]
		o.unsent, o.sending = o.unsent[n:], o.sending+n
		o.mu.Unlock()

		var all sync.WaitGroup
		var arrived atomic.Bool
		for i := range ops {
			all.Go(func() {
				if l.deliver(context.Background(), ops[i:i+1])[0].err == nil {
					arrived.Store(true)
				}
			})
		}
		all.Wait()
		o.mu.Lock()
		o.sending -= n
		o.mu.Unlock()
		progress = arrived.Load()
	}
}

func (o *outbox) addLost() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.lost++
}

// count returns how many settlements Redis has yet to get, and how many it never will.
func (o *outbox) count() (unsent, lost int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.unsent) + o.sending, o.lost
}

// The states of Transaction.doubt.
const (
	doubtCounted = 1
	doubtEnded   = 2
)

// expectFollowUp counts a transaction that has failed in doubt, so that Close waits for it.
func (tx *Transaction) expectFollowUp() {
	if tx.doubt.CompareAndSwap(0, doubtCounted) {
		tx.ops[0].limiter.outbox.doubts.Add(1)
	}
}

// followUp makes good a transaction whose caller got an error from a RedisStore. It gives
// back what was charged, and sends again what was not settled.
func followUp(tx *Transaction, fate redislink.Fate) {
	if tx.kind == rewriting {
		tx.rewrite.late <- fate
		return
	}
	l := tx.ops[0].limiter
	defer func() {
		if tx.doubt.Swap(doubtEnded) == doubtCounted {
			l.outbox.doubts.Add(-1)
		}
	}()
	if w := tx.rewrite; w != nil && fate == redislink.Ran {
		<-w.known
		fate = w.fate
	}
	if fate == redislink.Ran && tx.err != nil {
		fate = redislink.NeverRan
	}
	var refunds []operation
	for i := range tx.ops {
		switch op := &tx.ops[i]; {
		case op.hold != nil: // its pool finds out from its next report
		case tx.kind == taking && op.Charged && fate == redislink.Ran:
			refunds = append(refunds, op.settlement(0))
		case tx.kind != settling:
		case fate == redislink.Ran:
			l.settled(op)
		case fate == redislink.NeverRan:
			l.sendLater(op)
		default:
			l.outbox.addLost()
		}
	}
	if len(refunds) > 0 {
		l.deliver(context.Background(), refunds)
	}
}
