package main

import (
	"cmp"
	"database/sql"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/ledger"
)

// A database is where the servers keep their ledger and their PostgresStore's records.
type database struct {
	LedgerURL         string `name:"ledger" help:"The URL of the PostgreSQL database with the servers' ledger." placeholder:"URL" env:"PROTOGUARD_LEDGER"`
	Postgres          string `help:"The URL of the database with the servers' idempotency records, for rules that name such a store." placeholder:"URL" env:"PROTOGUARD_POSTGRES"`
	PostgresNamespace string `help:"Their PostgresOptions.Namespace. Default: that of --namespace." placeholder:"NAME" env:"PROTOGUARD_POSTGRES_NAMESPACE"`
}

// openPostgres does not connect.
func (d *database) openPostgres(namespace string, timeout time.Duration) (*idempotency.PostgresStore, error) {
	db, err := openDatabase("--postgres", d.Postgres, timeout)
	if err != nil {
		return nil, err
	}
	d.PostgresNamespace = cmp.Or(d.PostgresNamespace, namespace)
	return idempotency.NewPostgresStore(db, idempotency.PostgresOptions{Namespace: d.PostgresNamespace, Timeout: timeout, CleanEvery: -1})
}

// openLedger does not connect. It returns nil if no ledger is given.
func (d *database) openLedger(timeout time.Duration) (*ledger.Postgres, error) {
	if strings.TrimSpace(d.LedgerURL) == "" {
		return nil, nil
	}
	db, err := openDatabase("--ledger", d.LedgerURL, timeout)
	if err != nil {
		return nil, err
	}
	return ledger.NewPostgres(db, ledger.Options{Timeout: timeout, Logger: slog.New(slog.DiscardHandler)})
}

func openDatabase(flag, url string, timeout time.Duration) (*sql.DB, error) {
	// It does not quote the URL: in one that is malformed, any part may be the password.
	malformed := fmt.Errorf("%s takes postgres://user:password@host:5432/database, with punctuation in the password "+
		"percent-encoded; check also its parameters, and the files that they name", flag)
	scheme, rest, _ := strings.Cut(strings.TrimSpace(url), "://")
	if !strings.EqualFold(scheme, "postgres") && !strings.EqualFold(scheme, "postgresql") {
		return nil, malformed
	}
	config, err := pgx.ParseConfig("postgres://" + rest)
	// Errors quote the user, the host and the database. An unencoded @ or / moves part of
	// a password into them, and so does a mix-up of ? and &.
	if err != nil || strings.Count(rest, "@") > 1 || strings.Contains(config.Database, "@") ||
		strings.Contains(config.User+config.Host+config.Database, "password=") {
		return nil, malformed
	}
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, timeout)
	return stdlib.OpenDB(*config), nil
}
