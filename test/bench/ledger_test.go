package bench

import (
	"context"
	"sync"
	"testing"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
	"github.com/protoguard/protoguard/ledger"
)

// insertConnections is the pool of the hook that makes one INSERT for each call.
const insertConnections = 32

// BenchmarkLedger bills a monthly quota with 256 callers. PostgreSQL waits for its disk.
func BenchmarkLedger(b *testing.B) {
	s, url := single(b), pgtest.StartDurable(b).NewDatabase(b)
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

	t := newTable("ledger")
	for _, row := range []struct {
		name, title string
		keys        []*message
	}{
		{"few", "A month with a ledger, on 100 keys", manyKeys[:100]},
		{"many", "The same on 10,000 keys", manyKeys},
		{"grpc", "The same on 10,000 keys, over gRPC", manyKeys},
	} {
		b.Run(row.name, func(b *testing.B) {
			quota := func(opts ...interceptor.Option) work {
				intercept := guard(b, rateLimit("r", key, monthly), append(opts, interceptor.WithRedis(s.connect(b)))...)
				if row.name == "grpc" {
					return overGRPC(b, intercept, row.keys)
				}
				return through(intercept, row.keys, answer)
			}
			recorded := ours(quota(interceptor.WithLedger(book)))
			// Each turn begins on an empty Redis, and would otherwise measure how fast that is restored.
			s.prepare = map[string]func(){recorded.name: func() { callEach(b, recorded.work, len(row.keys)) }}
			r := s.race(b, callers, 3**turn, recorded,
				contender{"no ledger", "bare", quota()}, contender{"an INSERT for each call", "insert", quota(interceptor.WithUsageHook(insert))})
			t.speed(row.title, r, 0.5, "bare")
			t.speed("", r, 5, "insert")
		})
	}
}

func callEach(b *testing.B, call work, keys int) {
	b.Helper()
	var all sync.WaitGroup
	for caller := range callers {
		all.Go(func() {
			for n := caller; n < keys; n += callers {
				if err := call(b.Context(), caller, n); err != nil {
					b.Error(err)
				}
			}
		})
	}
	all.Wait()
}
