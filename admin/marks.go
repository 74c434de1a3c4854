package admin

import (
	"context"
	"time"

	"github.com/protoguard/protoguard/internal/engine/billmark"
	"github.com/protoguard/protoguard/internal/ground/retry"
)

// A server that has just started may need a moment to name its ledger in its mark.
const (
	markTries = 12
	markPause = 250 * time.Millisecond
)

// serversMarks returns what records the servers' usage. With recorded, it fails unless the Admin's
// ledger is theirs: another would miss a change, and would restore their keys to its own figures.
func (a *Admin) serversMarks(ctx context.Context, recorded bool) (billmark.Marks, error) {
	marks, err := a.host().ServersMarks(ctx)
	if err != nil {
		return marks, unavailable(err)
	}
	if !recorded || marks.Ledger == "" && marks.Clash == "" {
		return marks, nil
	}
	own, err := a.backend().Books.LedgerIdentity(ctx)
	for try := 0; err == nil && marks.Ledger == billmark.Unknown && try < markTries && retry.Sleep(ctx, markPause); try++ {
		marks, err = a.host().ServersMarks(ctx)
	}
	switch {
	case err != nil:
		return marks, unavailable(err)
	case marks.Clash != "":
		return marks, fail(ErrConflict, "the servers of this namespace write to different ledgers, %s: give them all the same database", marks.Clash)
	case marks.Ledger == billmark.Unknown:
		return marks, fail(ErrUnavailable, "the servers have not reached their ledger, so there is no telling whether this one is theirs")
	case marks.Ledger != "" && marks.Ledger != own:
		return marks, fail(ErrInvalid, "this is not the servers' ledger: its identity is %s, and theirs is %s. "+
			"Check the database of --ledger or Options.Ledger", own, marks.Ledger)
	}
	return marks, nil
}

// checkRecorded fails if the servers have a ledger that would not get a change to the counter.
// Otherwise it reports whether they have a usage hook that this Admin cannot call.
func (a *Admin) checkRecorded(ctx context.Context, c *counter) (missesHook bool, err error) {
	marks, err := a.serversMarks(ctx, c.books.Records(c.limit))
	if err != nil {
		return false, err
	}
	if marks.Ledger != "" && c.limit.Billed && !c.books.HasLedger() {
		r, _ := a.host().Redis()
		return false, fail(ErrInvalid, "the servers keep a ledger, which would miss this change: give it with --ledger or Options.Ledger. "+
			"If they no longer do, delete the Redis key %q", r.Marks.LedgerKey())
	}
	return marks.Hook && !c.limit.Shadow, nil
}
