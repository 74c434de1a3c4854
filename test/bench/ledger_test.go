package bench

import (
	"context"
	"testing"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
	"github.com/protoguard/protoguard/ledger"
)

// insertConnections is the pool of the hook that makes one INSERT for each call.
const insertConnections = 32

// BenchmarkLedger bills a monthly quota on 10,000 keys with 256 callers. PostgreSQL waits for its disk.
func BenchmarkLedger(b *testing.B) {
	s, url := single(b), pgtest.StartDurable(b).NewDatabase(b)
	quota := func(opts ...interceptor.Option) work {
		return through(guard(b, rateLimit("r", key, monthly), append(opts, interceptor.WithRedis(s.connect(b)))...), manyKeys, answer)
	}
	book, err := ledger.NewPostgres(pgtest.Open(b, url), ledger.Options{})
	must(b, err)
	must(b, book.Migrate(b.Context()))

	db := pgtest.Open(b, url)
	db.SetMaxOpenConns(insertConnections)
	db.SetMaxIdleConns(insertConnections)
	_, err = db.Exec(`CREATE TABLE usage (id text PRIMARY KEY, rule text, customer text, period_end timestamptz, units bigint, at timestamptz)`)
	must(b, err)
	insert := func(ctx context.Context, e interceptor.UsageEvent) {
		if _, err := db.ExecContext(ctx, `INSERT INTO usage VALUES ($1, $2, $3, $4, $5, $6)`, e.ID, e.Rule, e.Key[0], e.PeriodEnd, e.Units, e.Time); err != nil {
			b.Error(err)
		}
	}

	// Each turn begins on an empty Redis, so a longer one lets the ledger's keys be restored before it counts.
	r := s.race(b, callers, 4**turn, ours(quota(interceptor.WithLedger(book))),
		contender{"no ledger", "bare", quota()}, contender{"an INSERT for each call", "insert", quota(interceptor.WithUsageHook(insert))})
	t := newTable("ledger")
	t.speed("A month, with a ledger", r, 0.5, "bare")
	t.speed("", r, 5, "insert")
}
