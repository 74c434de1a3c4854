package journal

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

type rowID = keyhash.ID

func (r *Row) rowID(kind string) rowID {
	return keyhash.Sum(r.Namespace, string(r.ID[:]), kind, r.CallID, strconv.FormatInt(r.Period.Start, 36), strconv.FormatInt(r.Period.End, 36))
}

// A waitingRow merges the writes of one row that are not yet committed.
type waitingRow struct {
	Row
	id      rowID
	since   time.Time
	waiters []waiter
	reason  error // why the database has rejected it
}

func (w *waitingRow) merge(r *Row) {
	if r.Units > w.Units {
		w.Units, w.Labels = r.Units, r.Labels
	}
	w.Overage = max(w.Overage, r.Overage)
	if later(r.Checkpoint, w.Checkpoint) {
		w.Checkpoint = r.Checkpoint
	}
}

func later(a, b count.Checkpoint) bool {
	return cmp.Or(cmp.Compare(a.Seq, b.Seq), cmp.Compare(a.At, b.At)) > 0
}

// A waiter is one row of one call of Write.
type waiter struct {
	*write
	index int
}

// A write is a call of Write. The Ledger's mutex guards left and err.
type write struct {
	committed func(i int, seq, total int64)
	left      int
	err       error
	done      chan struct{}
}

// finish counts one row as committed or, with an error, ends the wait for all.
func (w *write) finish(err error) {
	if w.left == 0 {
		return
	}
	if w.left--; err != nil {
		w.left, w.err = 0, err
	}
	if w.left == 0 {
		close(w.done)
	}
}

// A Ticket is for waiting until rows are committed. The zero value has nothing to wait for.
type Ticket struct {
	write   *write
	outage  *outage
	timeout time.Duration
}

// Write queues rows for the next shared commit, and never blocks or drops one. It keeps their Key
// and Labels, which must not change afterwards. After the commit, committed (if not nil) gets each
// row's index with the counter's Seq and the period's total, or zeros for a row without a balance.
// It is called on the ledger's goroutine.
func (l *Ledger) Write(rows []Row, committed func(i int, seq, total int64)) Ticket {
	if len(rows) == 0 {
		return Ticket{}
	}
	w := &write{committed: committed, left: len(rows), done: make(chan struct{})}
	now := time.Now()
	fresh := make([]waitingRow, len(rows))
	for i := range rows {
		fresh[i] = waitingRow{Row: rows[i], id: rows[i].rowID(kindCall), since: now}
		if rows[i].Time.IsZero() {
			fresh[i].Time = now
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range fresh {
		row := l.rows[fresh[i].id]
		if row == nil {
			row = &fresh[i]
			l.rows[row.id], l.queue = row, append(l.queue, row)
		}
		row.merge(&rows[i])
		if row.waiters = append(row.waiters, waiter{w, i}); row.reason != nil {
			w.finish(row.reason)
		}
	}
	l.judge(now)
	if l.start(); l.outage.err == nil {
		l.nudge()
	}
	return Ticket{w, l.outage, l.opts.Timeout}
}

// Wait returns once the rows are committed. While PostgreSQL is failing it returns early, with an
// error, and the rows go on waiting. It takes at most twice the Timeout: one commit, and then their own.
func (t Ticket) Wait() error {
	if t.write == nil {
		return nil
	}
	timer := time.NewTimer(2 * t.timeout)
	defer timer.Stop()
	var err error
	select {
	case <-t.write.done:
	case <-t.outage.begun:
		err = t.outage.first
	case <-timer.C:
		err = fmt.Errorf("%w: rows arrive faster than they are committed", ErrUnavailable)
	}
	select {
	case <-t.write.done:
		return t.write.err
	default:
		return err
	}
}

// behind returns a Ticket for the rows of a counter that are waiting now.
func (l *Ledger) behind(c counterID) Ticket {
	w := &write{done: make(chan struct{})}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, row := range l.rows {
		if row.identity() == c && row.reason == nil {
			w.left++
			row.waiters = append(row.waiters, waiter{write: w})
		}
	}
	if w.left == 0 {
		return Ticket{}
	}
	return Ticket{w, l.outage, l.opts.Timeout}
}

// Waiting returns how many rows are not yet committed, and for how long the oldest has waited.
func (l *Ledger) Waiting() (rows int, longest time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	longest = l.longestWait(now)
	for _, row := range l.rejected {
		longest = max(longest, now.Sub(row.since))
	}
	return len(l.rows), longest
}

// longestWait leaves out rejected rows, so that one of them cannot stop every call.
func (l *Ledger) longestWait(now time.Time) (longest time.Duration) {
	if len(l.queue) > 0 {
		longest = now.Sub(l.queue[0].since)
	}
	if len(l.sending) > 0 && l.sending[0].source.reason == nil {
		longest = max(longest, now.Sub(l.sending[0].source.since))
	}
	return longest
}

// Flush waits until every row is committed or ctx ends. Its error counts the rows and units that
// are not. A stream's row counts with its total, of which an earlier commit may hold a part.
func (l *Ledger) Flush(ctx context.Context) error {
	tick := time.NewTicker(2 * time.Millisecond)
	defer tick.Stop()
	l.mu.Lock()
	l.askedAt, l.retryAt = time.Time{}, time.Time{} // nobody is left to probe for
	if len(l.rows) > 0 {
		l.start()
	}
	l.nudge()
	l.mu.Unlock()
	for {
		if rows, _ := l.Waiting(); rows == 0 {
			return nil
		}
		select {
		case <-tick.C:
		case <-ctx.Done():
			return l.uncommitted(ctx.Err())
		}
	}
}

func (l *Ledger) uncommitted(cause error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var rows, units int64
	for _, row := range l.rows {
		if row.CallID != "" {
			rows, units = rows+1, min(units+row.Units, maxBalance)
		}
	}
	if len(l.rows) == 0 {
		return nil
	}
	if len(l.rejected) > 0 {
		cause = l.rejected[0].reason
	}
	return fmt.Errorf("%d rows with %d units are not in the ledger: %w", rows, units, cmp.Or(l.outage.err, cause))
}
