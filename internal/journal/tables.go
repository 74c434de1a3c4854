package journal

import (
	"context"
	"database/sql"
	_ "embed"
	"fmt"
	"strings"
	"time"
)

// Schema has the statements that Migrate runs.
//
//go:embed schema.sql
var Schema string

// Migrate creates the tables that are missing.
func (l *Ledger) Migrate(ctx context.Context) error {
	if err := l.migrate(ctx); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.setFailure(nil, time.Now())
	l.nudge()
	return nil
}

func (l *Ledger) migrate(ctx context.Context) error {
	tx, err := l.begin(ctx)
	if err != nil {
		return err
	}
	defer tx.Rollback()

	// Two concurrent CREATE TABLE IF NOT EXISTS can collide.
	if _, err := tx.ExecContext(ctx, `SELECT pg_advisory_xact_lock(7842301, 2)`); err != nil {
		return err
	}
	// Even with IF NOT EXISTS, CREATE INDEX would block the running replicas' commits.
	var present bool
	var encoding string
	err = tx.QueryRowContext(ctx, `
		SELECT count(*) = 7, current_setting('server_encoding') FROM pg_class WHERE pg_table_is_visible(oid) AND relname IN (
		    'protoguard_usage', 'protoguard_balances', 'protoguard_adjustments', 'protoguard_counters', 'protoguard_checkpoints',
		    'protoguard_notices', 'protoguard_identity')`,
	).Scan(&present, &encoding)
	if err != nil || present {
		return err
	}
	if encoding != "UTF8" && encoding != "SQL_ASCII" {
		return fmt.Errorf("the database's encoding is %s, which cannot hold every key: use one with UTF8", encoding)
	}
	for statement := range strings.SplitSeq(strings.TrimSuffix(strings.TrimSpace(Schema), ";"), ";") {
		if _, err := tx.ExecContext(ctx, statement); err != nil {
			return err
		}
	}
	return tx.Commit()
}

// The second statement is for tables that were copied without their rows, as from a dump of the schema.
var identitySQL = [...]string{
	`SELECT id::text FROM protoguard_identity`,
	`INSERT INTO protoguard_identity DEFAULT VALUES ON CONFLICT (the_row) DO UPDATE SET the_row = true RETURNING id::text`,
}

// Identity returns what tells this ledger from any other but its own copies.
func (l *Ledger) Identity(ctx context.Context) (string, error) {
	for _, statement := range identitySQL {
		ids, err := query(ctx, l, statement, nil, func(rows *sql.Rows) (id string, err error) {
			err = rows.Scan(&id)
			return id, err
		})
		if err != nil {
			return "", err
		}
		if len(ids) > 0 {
			return ids[0], nil
		}
	}
	return "", unavailable(sql.ErrNoRows)
}

const pruneBatch = 5000

// A threshold that is forgotten could be announced again, so notices outlast a yearly period.
var pruneSQL = [...]string{
	`DELETE FROM protoguard_usage WHERE id IN (
	    SELECT id FROM protoguard_usage WHERE used_at < $1 AND updated_at < $1 AND (period_end IS NULL OR period_end <= $1)
	    LIMIT $2 FOR UPDATE SKIP LOCKED)`,
	`DELETE FROM protoguard_balances WHERE ctid = ANY (ARRAY(
	    SELECT ctid FROM protoguard_balances b WHERE period_end <= $1 AND 2 = (
	        SELECT count(*) FROM (
	            SELECT FROM protoguard_balances WHERE counter = b.counter AND namespace = b.namespace AND period_end > b.period_end LIMIT 2
	        ) AS newer)
	    LIMIT $2 FOR UPDATE SKIP LOCKED))`,
	`DELETE FROM protoguard_notices WHERE ctid = ANY (ARRAY(
	    SELECT ctid FROM protoguard_notices WHERE made_at < $1 AND made_at < now() - interval '400 days'
	    LIMIT $2 FOR UPDATE SKIP LOCKED))`,
}

// Prune is as ledger.Postgres.Prune.
func (l *Ledger) Prune(ctx context.Context, before time.Time) (usageRows int64, err error) {
	if before.After(time.Now()) {
		return 0, fmt.Errorf("%s is in the future, so running periods would lose their rows", before.Format(time.RFC3339))
	}
	for i, statement := range pruneSQL {
		for deleted := int64(pruneBatch); deleted == pruneBatch; {
			result, err := l.db.ExecContext(ctx, statement, before, pruneBatch)
			if err == nil {
				deleted, err = result.RowsAffected()
			}
			if err != nil {
				return usageRows, unavailable(err)
			}
			if i == 0 {
				usageRows += deleted
			}
		}
	}
	return usageRows, nil
}
