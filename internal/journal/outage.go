package journal

import (
	"errors"
	"fmt"
	"time"
)

// An outage is a time during which the database fails. The Ledger's mutex guards err.
type outage struct {
	begun chan struct{}
	first error // may be read once begun is closed
	err   error // the latest
}

func newOutage() *outage { return &outage{begun: make(chan struct{})} }

// Ready fails while rows have waited past the stated bound, in number or in age, or the
// tables are known to be missing. While it succeeds it is one atomic load.
func (l *Ledger) Ready() error {
	refusal := l.refusal.Load()
	if refusal == nil {
		return nil
	}
	_ = l.down() // keeps the probes going
	return *refusal
}

// down returns the error of the present outage, or nil.
func (l *Ledger) down() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.outage.err != nil {
		l.askedAt = time.Now()
	}
	return l.outage.err
}

// failed begins an outage that a read has found. The committer finds its end.
func (l *Ledger) failed(err error) {
	l.mu.Lock()
	l.askedAt = time.Now()
	changed := l.setFailure(err, l.askedAt)
	l.start()
	l.mu.Unlock()
	if changed {
		l.logOutage(err)
	}
}

// setFailure begins or, with nil, ends an outage, and reports whether that is news. The mutex is held.
func (l *Ledger) setFailure(err error, now time.Time) (changed bool) {
	changed = (err == nil) != (l.outage.err == nil)
	switch {
	case err == nil && changed:
		l.outage = newOutage()
	case changed:
		l.outage.first = err
		close(l.outage.begun)
	}
	l.outage.err = err
	l.judge(now)
	return changed
}

func (l *Ledger) logOutage(err error) {
	if err == nil {
		l.opts.Logger.Info("protoguard: the ledger works again")
		return
	}
	l.opts.Logger.Error("protoguard: the ledger is failing; rows wait in memory, and past the bound calls are refused",
		"max_rows", l.opts.MaxWaitingRows, "max_wait", l.opts.MaxWait, "error", err)
}

var (
	errTooMany = fmt.Errorf("%w: MaxWaitingRows rows are waiting", ErrUnavailable)
	errTooOld  = fmt.Errorf("%w: rows have waited for longer than MaxWait", ErrUnavailable)
	errMissing = fmt.Errorf("%w: %w", ErrUnavailable, ErrNoTables)
)

// judge sets what Ready returns. The mutex is held.
func (l *Ledger) judge(now time.Time) {
	var refusal *error
	switch {
	case l.outage.err != nil && errors.Is(l.outage.err, ErrNoTables):
		refusal = &errMissing
	case len(l.rows) >= l.opts.MaxWaitingRows:
		refusal = &errTooMany
	case l.longestWait(now) > l.opts.MaxWait:
		refusal = &errTooOld
	}
	if l.refusal.Load() != refusal {
		l.refusal.Store(refusal)
	}
}
