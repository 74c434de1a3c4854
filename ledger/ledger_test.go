package ledger_test

import (
	"database/sql"
	"errors"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/journal"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
	"github.com/protoguard/protoguard/ledger"
)

func TestBadOptions(t *testing.T) {
	if _, err := ledger.NewPostgres(nil, ledger.Options{}); err == nil {
		t.Error("a nil database was accepted")
	}
	for _, opts := range []ledger.Options{{Timeout: -1}, {MaxWait: -1}, {MaxWaitingRows: -1}} {
		if _, err := ledger.NewPostgres(new(sql.DB), opts); err == nil {
			t.Errorf("%+v was accepted", opts)
		}
	}
}

func TestWithYourOwnMigrationTool(t *testing.T) {
	db := pgtest.Open(t, pgtest.Start(t).NewDatabase(t))
	book, err := ledger.NewPostgres(db, ledger.Options{Timeout: expect.Timeout})
	expect.NoError(t, err)
	if _, err := book.Report(t.Context(), ledger.Query{}); !errors.Is(err, ledger.ErrUnavailable) {
		t.Errorf("without tables: %v", err)
	}
	_, err = db.Exec(ledger.PostgresSchema())
	expect.NoError(t, err)
	expect.NoError(t, book.Migrate(t.Context()))

	row := journal.Row{Counter: journal.Counter{Namespace: "pg", Rule: "tokens", Key: []string{"ada"}}, CallID: "1", Units: 5}
	expect.NoError(t, (*journal.Ledger)(book).Write([]journal.Row{row}, nil).Wait())
	lines, err := book.Report(t.Context(), ledger.Query{})
	expect.NoError(t, err)
	expect.Equal(t, "the report", lines, []ledger.Line{{Namespace: "pg", Rule: "tokens", Key: row.Key, Labels: map[string]string{}, Calls: 1, Units: 5}})
	deleted, err := book.Prune(t.Context(), time.Now())
	expect.NoError(t, err)
	expect.Equal(t, "rows pruned", deleted, 1)
}
