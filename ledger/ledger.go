// Package ledger records what calls have used in PostgreSQL, so that an invoice survives a crash
// and Redis can be restored from it.
//
//	book, err := ledger.NewPostgres(db, ledger.Options{})
//	...
//	err = book.Migrate(ctx)
//	...
//	guard, err := interceptor.New(interceptor.WithRedis(client), interceptor.WithLedger(book))
//
// The Guard then writes a row to the table protoguard_usage for each call and each rule with a
// period or a meter, before the call's answer ends. The sum of the column units is the invoice.
// docs/billing.md describes the tables, and what a crash or an outage can lose.
package ledger

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"time"

	"github.com/protoguard/protoguard/internal/journal"
)

// ErrUnavailable is wrapped by the errors that come from a failure of the database.
var ErrUnavailable = journal.ErrUnavailable

// Options configures a [Postgres]. The zero value is ready for use.
type Options struct {
	// Timeout bounds each commit and each read that a call waits for, the wait for a connection
	// included. One that takes longer begins an outage. Default 2s.
	Timeout time.Duration
	// MaxWaitingRows and MaxWait bound the rows that wait in memory during an outage, and that a
	// crash would lose. Past either, calls that need a row are refused. Default 100,000 rows and 30s.
	MaxWaitingRows int
	MaxWait        time.Duration
	// Logger hears when an outage begins and ends. Default: [slog.Default].
	Logger *slog.Logger
}

// A Postgres is a ledger in PostgreSQL, through any database/sql driver. Calls share one connection
// for writing and one for reading. It needs no Close: closing the Guard commits the rows that wait.
type Postgres journal.Ledger

// NewPostgres returns a ledger on db, without connecting. Its tables come from
// [Postgres.Migrate] or [PostgresSchema].
func NewPostgres(db *sql.DB, opts Options) (*Postgres, error) {
	l, err := journal.New(db, journal.Options(opts))
	if err != nil {
		return nil, fmt.Errorf("ledger: %w", err)
	}
	return (*Postgres)(l), nil
}

// PostgresSchema returns the statements that [Postgres.Migrate] runs, for use with your own migration tool.
func PostgresSchema() string { return journal.Schema }

// Migrate creates the tables in the connection's default schema if they are missing.
// Every replica may call it at every start.
func (p *Postgres) Migrate(ctx context.Context) error {
	if err := (*journal.Ledger)(p).Migrate(ctx); err != nil {
		return fmt.Errorf("ledger: creating the tables: %w", err)
	}
	return nil
}

// Prune deletes the rows of protoguard_usage, in every namespace, that were last written before the given
// time and whose period had ended by then. It returns their number, and deletes a few thousand at a time.
// What is needed to restore Redis stays, and so does every adjustment's ID.
func (p *Postgres) Prune(ctx context.Context, before time.Time) (deleted int64, err error) {
	if deleted, err = (*journal.Ledger)(p).Prune(ctx, before); err != nil {
		err = fmt.Errorf("ledger: pruning: %w", err)
	}
	return deleted, err
}

// A Query chooses the rows of a report. A field that is not set leaves no row out.
type Query struct {
	// Rule may be in any letter case.
	Namespace, Rule string
	// Key has the values that a row's key begins with.
	Key []string
	// Since and Until choose rows by their time, which is not before Since and is before Until.
	Since, Until time.Time
	// PeriodFrom and PeriodUntil choose the periods that end after the one and no later than the other.
	// From 1 May until 1 June is therefore May. A row without a period goes by its own time.
	PeriodFrom, PeriodUntil time.Time
	// Labels names the labels that divide a key's sum. Nil means all, and an empty slice none.
	Labels []string
}

// A Line is the sum of one key's rows with the same period and labels.
type Line struct {
	// Scope is the method, or empty for a shared rule.
	Namespace, Scope, Rule string
	Key                    []string
	// PeriodStart is zero unless the rule has starts_at, and PeriodEnd if it has no period.
	PeriodStart, PeriodEnd time.Time
	Labels                 map[string]string
	// Units includes charges and refunds, and Overage is a part of it.
	Calls, Units, Overage int64
}

// Report sums protoguard_usage, in order of rule, key and period.
func (p *Postgres) Report(ctx context.Context, q Query) ([]Line, error) {
	sums, err := (*journal.Ledger)(p).Report(ctx, journal.Query(q))
	if err != nil {
		return nil, fmt.Errorf("ledger: reporting: %w", err)
	}
	lines := make([]Line, len(sums))
	for i, sum := range sums {
		lines[i] = Line(sum)
	}
	return lines, nil
}
