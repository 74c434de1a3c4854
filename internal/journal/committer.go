package journal

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

const (
	maxBatch = 1000
	// Rejected rows are tried again so many at a time, since each may take a statement of its own.
	rejectedBatch = 16
	rejectedPause = time.Second

	firstPause = 20 * time.Millisecond
	maxPause   = 400 * time.Millisecond
	// With no rows waiting, an outage is watched for this long after a caller has last met it.
	probeFor = 3 * time.Second
)

// A sentRow is a waitingRow as it was when a commit took it. The source may grow meanwhile.
type sentRow struct {
	Row
	source  *waitingRow
	waiters []waiter

	// The outcome. With neither committed nor rejection, the database has failed.
	committed  bool
	seq, total int64
	rejection  error
}

// start runs the committer, unless it is running. The mutex is held.
func (l *Ledger) start() {
	if !l.committing {
		l.committing = true
		go l.commitAll()
	}
}

func (l *Ledger) nudge() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

func (l *Ledger) commitAll() {
	for pause := firstPause; ; {
		batch, wait, more := l.take()
		if !more {
			return
		}
		if wait == 0 {
			err := l.send(batch)
			if l.settle(batch, err); err == nil {
				pause = firstPause
				continue
			}
			if closed(err) {
				l.giveUp()
				return
			}
			wait, pause = pause/2+rand.N(pause/2), min(2*pause, maxPause)
		}
		select {
		case <-time.After(wait):
		case <-l.wake:
		}
	}
}

// take returns the next batch, or how long to wait for one. During an outage an empty batch is a probe.
func (l *Ledger) take() (batch []sentRow, wait time.Duration, more bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	from, n := &l.queue, maxBatch
	switch {
	case len(l.rejected) > 0 && l.outage.err == nil && !now.Before(l.retryAt):
		from, n, l.retryAt = &l.rejected, rejectedBatch, now.Add(rejectedPause)
	case len(l.queue) > 0:
	case l.outage.err != nil && (len(l.rejected) > 0 || now.Sub(l.askedAt) < probeFor):
	case len(l.rejected) > 0:
		return nil, l.retryAt.Sub(now), true
	default:
		if l.committing = false; l.outage.err != nil {
			l.outage = newOutage() // the next caller finds out whether it is over
			l.judge(now)
		}
		return nil, 0, false
	}
	batch = make([]sentRow, min(n, len(*from)))
	for i := range batch {
		row := (*from)[i]
		batch[i], (*from)[i] = sentRow{Row: row.Row, source: row, waiters: row.waiters}, nil
	}
	*from, l.sending = (*from)[len(batch):], batch
	return batch, 0, true
}

// giveUp ends the committer, since a closed pool never comes back.
func (l *Ledger) giveUp() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.committing = false
}

// send commits the batch. If the database rejects it for what it holds, each half is sent alone.
func (l *Ledger) send(batch []sentRow) error {
	start := time.Now()
	err := l.commit(batch)
	if o := l.observer.Load(); o != nil {
		(*o).Committed(len(batch), time.Since(start), err)
	}
	switch {
	case err == nil || len(batch) == 0 || !rejects(err):
		return err
	case len(batch) == 1:
		batch[0].rejection = err
		return nil
	}
	if err := l.send(batch[:len(batch)/2]); err != nil {
		return err
	}
	return l.send(batch[len(batch)/2:])
}

// settle tells the waiters of the committed rows, and puts the other rows back.
func (l *Ledger) settle(batch []sentRow, failure error) {
	for i := range batch {
		for _, w := range batch[i].waiters {
			if batch[i].committed && w.committed != nil {
				w.committed(w.index, batch[i].seq, batch[i].total)
			}
		}
	}
	var again []*waitingRow
	var newlyRejected []*sentRow
	l.mu.Lock()
	now := time.Now()
	for i := range batch {
		sent, row := &batch[i], batch[i].source
		switch {
		case sent.committed:
			if row.reason != nil {
				row.reason, l.retryAt = nil, now // the others may pass too
			}
			for _, w := range sent.waiters {
				w.finish(nil)
			}
			if row.waiters = row.waiters[len(sent.waiters):]; len(row.waiters) == 0 {
				delete(l.rows, row.id)
			} else {
				row.since, l.queue = now, append(l.queue, row)
			}
		case sent.rejection != nil:
			if row.reason == nil {
				newlyRejected = append(newlyRejected, sent)
			}
			row.reason, l.rejected = fmt.Errorf("a row was rejected: %w", sent.rejection), append(l.rejected, row)
			for _, w := range row.waiters {
				w.finish(row.reason)
			}
		case row.reason != nil:
			l.rejected = append(l.rejected, row)
		default:
			again = append(again, row)
		}
	}
	l.queue, l.sending = slices.Insert(l.queue, 0, again...), nil
	changed := l.setFailure(failure, now)
	l.mu.Unlock()

	if changed {
		l.logOutage(failure)
	}
	if len(newlyRejected) > 0 {
		first := newlyRejected[0]
		l.opts.Logger.Error("protoguard: PostgreSQL rejects rows of the ledger; they wait and are tried again",
			"rows", len(newlyRejected), "rule", first.Rule, "call_id", first.CallID, "error", first.rejection)
	}
}

// closed recognizes the error of a closed sql.DB, which has no exported name.
func closed(err error) bool {
	var failure *databaseError
	return errors.As(err, &failure) && failure.cause.Error() == "sql: database is closed"
}
