package main

import (
	"cmp"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/protoguard/protoguard/idempotency"
)

// errPostgresURL does not quote the URL: in one that is malformed, any part may be the password.
var errPostgresURL = errors.New("--postgres takes postgres://user:password@host:5432/database, with punctuation in the password " +
	"percent-encoded; check also its parameters, and the files that they name")

// A database is where the servers' PostgresStore keeps its records.
type database struct {
	Postgres          string `help:"The URL of the database with the servers' idempotency records, for rules that name such a store." placeholder:"URL" env:"PROTOGUARD_POSTGRES"`
	PostgresNamespace string `help:"Their PostgresOptions.Namespace. Default: that of --namespace." placeholder:"NAME" env:"PROTOGUARD_POSTGRES_NAMESPACE"`
}

// openPostgres does not connect.
func (d *database) openPostgres(namespace string, timeout time.Duration) (*idempotency.PostgresStore, error) {
	scheme, rest, _ := strings.Cut(strings.TrimSpace(d.Postgres), "://")
	if !strings.EqualFold(scheme, "postgres") && !strings.EqualFold(scheme, "postgresql") {
		return nil, errPostgresURL
	}
	config, err := pgx.ParseConfig("postgres://" + rest)
	// Errors quote the user, the host and the database. An unencoded @ or / moves part of
	// a password into them, and so does a mix-up of ? and &.
	if err != nil || strings.Count(rest, "@") > 1 || strings.Contains(config.Database, "@") ||
		strings.Contains(config.User+config.Host+config.Database, "password=") {
		return nil, errPostgresURL
	}
	d.PostgresNamespace = cmp.Or(d.PostgresNamespace, namespace)
	return idempotency.NewPostgresStore(stdlib.OpenDB(*config), idempotency.PostgresOptions{Namespace: d.PostgresNamespace, Timeout: timeout, CleanEvery: -1})
}
