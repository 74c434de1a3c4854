package billing

import (
	"context"
	"time"

	"github.com/protoguard/protoguard/internal/journal"
	"github.com/protoguard/protoguard/internal/limiter"
)

// HasLedger reports whether there is a ledger.
func (b *Books) HasLedger() bool { return b.ledger != nil }

// LedgerIdentity is [journal.Ledger.Identity].
func (b *Books) LedgerIdentity(ctx context.Context) (string, error) { return b.ledger.Identity(ctx) }

// Overages is [journal.Ledger.Overages] for the Books' namespace.
func (b *Books) Overages(ctx context.Context, endsAfter time.Time) (map[journal.KeyPeriod]journal.Overage, error) {
	return b.ledger.Overages(ctx, b.namespace, endsAfter)
}

// Counters is [journal.Ledger.Counters] for the Books' namespace.
func (b *Books) Counters(ctx context.Context, endsAfter time.Time, visit func([]journal.Counter) error) error {
	return b.ledger.Counters(ctx, b.namespace, endsAfter, visit)
}

// Examine is [limiter.Limiter.Examine], for a rule that the Books restore.
func (b *Books) Examine(ctx context.Context, t Target, now time.Time) (limiter.Examined, error) {
	return b.limiter.Examine(ctx, t.Rule, t.Key, now)
}
