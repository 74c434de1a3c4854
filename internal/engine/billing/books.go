// Package billing turns final charges into what an invoice is made from: the rows of a ledger,
// usage events, and notices that usage has crossed a threshold.
package billing

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/journal"
	"github.com/protoguard/protoguard/internal/limiter"
)

const (
	// Close waits for the usage hooks while one returns at least every hookPatience, and for the
	// ledger for ledgerPatience.
	hookPatience, ledgerPatience = 5 * time.Second, 10 * time.Second
	closePoll                    = 10 * time.Millisecond
)

// Books bill the charges of one Limiter. They are safe for concurrent use.
type Books struct {
	limiter   *limiter.Limiter
	telemetry *telemetry.Reporter
	ledger    *journal.Ledger // nil without one
	namespace string

	notices notices
	// The usage events that exist and have yet to get through the hooks, and their units.
	events, units atomic.Int64
}

// New gives the ledger, unless that is nil, to the Limiter too.
func New(l *limiter.Limiter, t *telemetry.Reporter, ledger *journal.Ledger, namespace string) *Books {
	b := &Books{limiter: l, telemetry: t, ledger: ledger, namespace: namespace}
	if ledger != nil {
		l.UseLedger(balances{b})
	}
	return b
}

type balances struct{ *Books }

func (b balances) Balance(ctx context.Context, id keyhash.ID) (count.Balance, error) {
	return b.ledger.Balance(ctx, b.namespace, id)
}

// Wants reports whether anything follows from a charge to l.
func (b *Books) Wants(l *rate.Limit) bool {
	return !l.Shadow && (b.telemetry.WantsUsage() || b.Itemizes(l))
}

// Itemizes reports whether a charge to l needs its store's statement.
func (b *Books) Itemizes(l *rate.Limit) bool { return b.Records(l) || l.Billed && len(l.NotifyAt) > 0 }

// Records reports whether l's charges go into a ledger.
func (b *Books) Records(l *rate.Limit) bool { return b.ledger != nil && l.Billed }

// Restores reports whether l's keys come back from a ledger.
func (b *Books) Restores(l *rate.Limit) bool { return b.Records(l) && l.Quota }

// Ready fails if a charge to l would go unrecorded.
func (b *Books) Ready(l *rate.Limit) error {
	if !b.Records(l) {
		return nil
	}
	return b.ledger.Ready()
}

// Flush waits for the ledger and the usage hooks. Its error counts what they have not got.
func (b *Books) Flush() (err error) {
	if b.ledger != nil {
		ctx, cancel := context.WithTimeout(context.Background(), ledgerPatience)
		defer cancel()
		err = b.ledger.Flush(ctx)
	}
	for least, since := b.events.Load(), time.Now(); b.events.Load() > 0; time.Sleep(closePoll) {
		if left := b.events.Load(); left < least {
			least, since = left, time.Now()
		} else if time.Since(since) >= hookPatience {
			return errors.Join(err, fmt.Errorf("the usage hook has not taken %d events, of %d units in all", left, b.units.Load()))
		}
	}
	return err
}
