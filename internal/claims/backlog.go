package claims

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/ground/retry"
	"github.com/protoguard/protoguard/internal/redislink"
)

// The bounds of a Runner's backlog.
const (
	// MaxBacklog counts writes. Half of the places are kept for those with a result.
	MaxBacklog = 10_000
	// Past MaxBacklogBytes of results, a write records only that its call has finished.
	MaxBacklogBytes = 64 << 20
)

const maxRetryPause = 250 * time.Millisecond

// A backlog repeats the endings that the store failed to take.
type backlog struct {
	runner  *Runner
	retries *retry.Pool

	mu     sync.Mutex
	writes map[[16]byte][]*write
	bytes  int
	lost   int // results given up because the Runner closed
}

type write struct {
	ticket  Ticket
	end     Ending
	undoes  *redislink.Sequel // of a claim that failed, and may have taken locks
	done    atomic.Bool
	sending chan struct{} // holds a token during a try, so that one copy travels at a time
}

func (b *backlog) add(t Ticket, end Ending, undoes *redislink.Sequel) {
	room := MaxBacklog
	if !Finished(end.State) {
		room /= 2
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(end.Result) > 0 && b.bytes+len(end.Result) > MaxBacklogBytes {
		end.State, end.Result = ResultDropped, nil
	}
	end.Result = bytes.Clone(end.Result)
	w := &write{ticket: t, end: end, undoes: undoes, sending: make(chan struct{}, 1)}
	if !b.retries.Go(room, b.task(w)) {
		b.logLoss(t, end, "no room to try again")
		return
	}
	b.writes[t.ID.Hash] = append(b.writes[t.ID.Hash], w)
	b.bytes += len(end.Result)
}

// task repeats w. A healthy store may refuse just this result, for its size, say. So the claim
// is renewed between tries, and after the last one the record says that the result was dropped.
func (b *backlog) task(w *write) retry.Task {
	store, hasResult := b.runner.store, w.end.State == Completed
	var failure error
	return retry.Task{
		For: b.runner.opts.RetryFor, MaxPause: min(maxRetryPause, w.ticket.Lease/3),
		Try: func(ctx context.Context) bool {
			if failure = b.try(ctx, w); failure != nil && hasResult {
				_, _ = store.Renew(ctx, w.ticket)
			}
			return failure == nil
		},
		End: func(ctx context.Context, _ bool) {
			switch {
			case w.done.Load():
				failure = nil
			case ctx.Err() != nil:
				failure = errClosed
			case hasResult:
				_, failure = store.Finish(ctx, w.ticket, Ending{State: ResultDropped, Attempt: w.end.Attempt})
			}
			b.remove(w, failure, ctx.Err() != nil)
		},
	}
}

func (b *backlog) try(ctx context.Context, w *write) error {
	select {
	case w.sending <- struct{}{}:
		defer func() { <-w.sending }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if w.done.Load() {
		return nil
	}
	err := b.runner.finish(ctx, w.ticket, w.end, undo(w.undoes))
	if err == nil {
		w.done.Store(true)
	}
	return err
}

// flush makes the writes of one key now.
func (b *backlog) flush(ctx context.Context, id ID) error {
	if b.retries.Len() == 0 {
		return nil
	}
	b.mu.Lock()
	owed := slices.Clone(b.writes[id.Hash])
	b.mu.Unlock()
	for _, w := range owed {
		if err := b.try(ctx, w); err != nil {
			return err
		}
	}
	return nil
}

func (b *backlog) remove(w *write, failure error, closed bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	id := w.ticket.ID.Hash
	if b.writes[id] = slices.DeleteFunc(b.writes[id], func(o *write) bool { return o == w }); len(b.writes[id]) == 0 {
		delete(b.writes, id)
	}
	b.bytes -= len(w.end.Result)
	if failure == nil || !Finished(w.end.State) {
		return
	}
	if closed {
		b.lost++
	}
	b.logLoss(w.ticket, w.end, failure.Error())
}

func (b *backlog) logLoss(t Ticket, end Ending, reason string) {
	if Finished(end.State) {
		b.runner.opts.Logger.Error("protoguard: an idempotent call's result was not stored, so its outcome will be unknown",
			"name", t.ID.Name, "reason", reason)
	}
}

// close waits for the writes until grace ends.
func (b *backlog) close(grace context.Context) (lost int) {
	b.retries.Close(grace)
	return b.lost
}
