package idempotency

import (
	"context"
	_ "embed"
	"fmt"
	"strings"

	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/ground/retry"
)

//go:embed postgres_schema.sql
var postgresSchema string

const cleanBatch = 1000

// PostgresSchema returns the statements that [PostgresStore.Migrate] runs, for
// use with your own migration tool.
func PostgresSchema() string { return postgresSchema }

// Migrate creates the table protoguard_idempotency in the connection's default
// schema if it is missing. Every replica may call it at every start.
func (s *PostgresStore) Migrate(ctx context.Context) error {
	if err := s.migrate(ctx); err != nil {
		return fmt.Errorf("idempotency: creating the table protoguard_idempotency: %w", err)
	}
	return nil
}

func (s *PostgresStore) migrate(ctx context.Context) error {
	tx, err := s.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()

	// Even with IF NOT EXISTS, CREATE INDEX would wait for every running call and
	// block new ones meanwhile. The index is the last thing that the schema makes.
	var present bool
	err = tx.QueryRowContext(ctx, `SELECT to_regclass('protoguard_idempotency_expiry') IS NOT NULL`).Scan(&present)
	if err != nil || present {
		return err
	}
	// Two concurrent CREATE TABLE IF NOT EXISTS can collide.
	const serialize = `SELECT pg_advisory_xact_lock(7842301, 1);`
	for statement := range strings.SplitSeq(strings.TrimSuffix(serialize+strings.TrimSpace(postgresSchema), ";"), ";") {
		if _, err := tx.ExecContext(ctx, statement); err != nil {
			return err
		}
	}
	return tx.Commit()
}

// DeleteExpired deletes this namespace's expired rows, a thousand at a time, and
// returns their number. An expired row is ignored even before it is deleted.
func (s *PostgresStore) DeleteExpired(ctx context.Context) (deleted int64, err error) {
	for {
		bounded, cancel := context.WithTimeout(ctx, s.opts.Timeout)
		rows, err := affected(s.db.ExecContext(bounded, `
			DELETE FROM protoguard_idempotency WHERE namespace = $1 AND id IN (
			    SELECT id FROM protoguard_idempotency WHERE namespace = $1 AND expires_at <= now()
			    LIMIT $2 FOR UPDATE SKIP LOCKED
			)`, s.opts.Namespace, cleanBatch))
		cancel()
		if deleted += rows; err != nil {
			return deleted, claims.Unavailable(err)
		}
		if rows < cleanBatch {
			return deleted, nil
		}
	}
}

func (s *PostgresStore) clean(ctx context.Context) {
	for failing := false; retry.Sleep(ctx, s.opts.CleanEvery); {
		_, err := s.DeleteExpired(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			s.opts.Logger.Warn("protoguard: expired idempotency rows cannot be deleted", "error", err)
		}
		failing = err != nil
	}
}
