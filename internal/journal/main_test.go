package journal

import (
	"context"
	"database/sql"
	"log/slog"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// The cases share a server, and each has a database of its own.
func TestPostgres(t *testing.T) {
	server := pgtest.Start(t)
	for name, test := range map[string]func(*testing.T, *fixture){
		"rows are running totals":        testRunningTotals,
		"replicas write the same rows":   testReplicas,
		"text stays text":                testText,
		"extreme numbers":                testExtremes,
		"a rejected row":                 testRejectedRow,
		"the latest periods":             testLatestPeriods,
		"checkpoints":                    testCheckpoints,
		"adjustments":                    testAdjustments,
		"an ID is used once":             testAdjustmentIDs,
		"a total matches its seq":        testTotalsMatchSeq,
		"a reset covers waiting rows":    testResetAfterWaitingRows,
		"once":                           testOnce,
		"identity":                       testIdentity,
		"overages":                       testOverages,
		"prune":                          testPrune,
		"report":                         testReport,
		"counters":                       testCounters,
		"a commit that hangs":            testHang,
		"a read that hangs":              testHangingRead,
		"missing tables":                 testMissingTables,
		"migrating beside a transaction": testMigrateBlocksNothing,
	} {
		t.Run(name, func(t *testing.T) { test(t, newFixture(t, server)) })
	}
}

type fixture struct {
	*Ledger
	url string
}

func newFixture(t *testing.T, server *pgtest.Server) *fixture {
	f := &fixture{url: server.NewDatabase(t)}
	f.Ledger = f.replica(t, Options{Timeout: expect.Timeout})
	expect.NoError(t, f.Migrate(t.Context()))
	return f
}

func (f *fixture) replica(t *testing.T, opts Options) *Ledger {
	opts.Logger = slog.New(slog.DiscardHandler)
	l, err := New(pgtest.Open(t, f.url), opts)
	expect.NoError(t, err)
	return l
}

func (f *fixture) exec(t *testing.T, statement string) {
	t.Helper()
	_, err := f.db.ExecContext(t.Context(), statement)
	expect.NoError(t, err)
}

// want compares the one value that a query returns, as text.
func (f *fixture) want(t *testing.T, query, want string) {
	t.Helper()
	var got sql.NullString
	expect.NoError(t, f.db.QueryRowContext(t.Context(), "SELECT ("+query+")::text").Scan(&got))
	expect.Equal(t, query, got.String, want)
}

// lock blocks every use of a table until unlock is called.
func (f *fixture) lock(t *testing.T, table string) (unlock func()) {
	tx, err := f.db.BeginTx(t.Context(), nil)
	expect.NoError(t, err)
	_, err = tx.Exec("LOCK TABLE " + table)
	expect.NoError(t, err)
	return func() { expect.NoError(t, tx.Rollback()) }
}

func (f *fixture) write(t *testing.T, rows ...Row) {
	t.Helper()
	expect.NoError(t, f.Write(rows, nil).Wait())
}

func (f *fixture) balance(t *testing.T, c Counter) count.Balance {
	t.Helper()
	b, err := f.Balance(t.Context(), c.Namespace, c.ID)
	expect.NoError(t, err)
	return b
}

func (f *fixture) wantUse(t *testing.T, c Counter, period count.Period, want int64) {
	t.Helper()
	got := int64(-1)
	for _, use := range f.balance(t, c).Use {
		if use.Period == period {
			got = use.Units
		}
	}
	expect.Equal(t, "the balance", got, want)
}

func flush(t *testing.T, l *Ledger) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), expect.Timeout)
	defer cancel()
	expect.NoError(t, l.Flush(ctx))
}

func counter(key ...string) Counter {
	return Counter{Namespace: "shop", ID: keyhash.Sum(key...), Rule: "tokens", Key: key}
}

func month(year int, m time.Month) count.Period {
	return count.Period{End: time.Date(year, m+1, 1, 0, 0, 0, 0, time.UTC).UnixMicro()}
}

var (
	ada, bob = counter("acme", "ada"), counter("acme", "bob")
	may      = month(2020, time.May)
)

// row is dated a day before its period ends.
func row(c Counter, callID string, period count.Period, units int64) Row {
	return Row{Counter: c, CallID: callID, Method: "/m", Period: period, Units: units, Time: time.UnixMicro(period.End).AddDate(0, 0, -1)}
}
