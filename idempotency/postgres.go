package idempotency

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/redislink"
)

// PostgresOptions configures a [PostgresStore]. The zero value is ready for use.
type PostgresOptions struct {
	// Namespace keeps services that share the table apart. Default "pg".
	Namespace string
	// Timeout bounds each operation, the wait for a connection included. Default 5s.
	Timeout time.Duration
	// Isolation is that of the transactions. Default: the database's.
	Isolation sql.IsolationLevel
	// CleanEvery is how often expired rows are deleted. Default 1 minute; if it
	// is negative, call [PostgresStore.DeleteExpired] yourself.
	CleanEvery time.Duration
	// Logger hears when that clean-up fails. Default: [slog.Default].
	Logger *slog.Logger
}

// A PostgresStore is a [TxStore] on PostgreSQL, through any database/sql driver.
// A running call holds one connection; a waiting duplicate holds none.
type PostgresStore struct {
	db   *sql.DB
	opts PostgresOptions
	open sync.Map // token to *transaction

	stopCleaning context.CancelFunc
	cleaner      sync.WaitGroup
}

type transaction struct {
	*sql.Tx
	abort    context.CancelFunc
	id       int64  // PostgreSQL's
	settings string // at the claim: see settingsSQL
}

// NewPostgresStore returns a store on db, without connecting. Its table comes
// from [PostgresStore.Migrate] or [PostgresSchema].
func NewPostgresStore(db *sql.DB, opts PostgresOptions) (*PostgresStore, error) {
	if db == nil {
		return nil, errors.New("idempotency: the database is nil")
	}
	if opts.Timeout < 0 {
		return nil, fmt.Errorf("idempotency: the store timeout is negative: %v", opts.Timeout)
	}
	opts.Namespace = url.QueryEscape(cmp.Or(strings.TrimSpace(opts.Namespace), redislink.DefaultNamespace))
	opts.Timeout = cmp.Or(opts.Timeout, 5*time.Second)
	opts.CleanEvery = cmp.Or(opts.CleanEvery, time.Minute)
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	ctx, stop := context.WithCancel(context.Background())
	s := &PostgresStore{db: db, opts: opts, stopCleaning: stop}
	if opts.CleanEvery > 0 {
		s.cleaner.Go(func() { s.clean(ctx) })
	}
	return s, nil
}

// Close stops the clean-up. It leaves the database open.
func (s *PostgresStore) Close() error {
	s.stopCleaning()
	s.cleaner.Wait()
	return nil
}

// The primary key is what makes a call unique. The advisory lock only lets a
// duplicate see that the row is being written, without blocking on it. The row
// starts without a result, so a function that wrongly commits by itself still
// cannot run twice. The session's timeout frees the key of a frozen process.
const claimSQL = `
WITH attempt AS (
    SELECT pg_try_advisory_xact_lock($6) AS locked, set_config('idle_in_transaction_session_timeout', $7, true)
)
INSERT INTO protoguard_idempotency AS r (namespace, id, name, version, fingerprint, expires_at)
SELECT $1::text, $2::bytea, $3::text, 1, $4::bytea, clock_timestamp() + $5::bigint * interval '1 millisecond'
FROM attempt WHERE locked
ON CONFLICT (namespace, id) DO UPDATE
SET version = 1, fingerprint = excluded.fingerprint, result = NULL, expires_at = excluded.expires_at
WHERE r.expires_at <= clock_timestamp()
RETURNING txid_current(), ` + settingsSQL

// This always meets the claim's row. An UPDATE would read the table to find it,
// and under SERIALIZABLE that makes calls with different keys abort each other.
// It writes nothing if the function has ended the claim's transaction.
const completeSQL = `
INSERT INTO protoguard_idempotency (namespace, id, name, version, fingerprint, expires_at, result)
SELECT $1::text, $2::bytea, $3::text, 1, $4::bytea, clock_timestamp() + $5::bigint * interval '1 millisecond',
       CASE WHEN $6 THEN coalesce($7::bytea, '') END
WHERE txid_current() = $8
ON CONFLICT (namespace, id) DO UPDATE SET result = excluded.result, expires_at = excluded.expires_at`

const getSQL = `
SELECT version, fingerprint, result IS NOT NULL, result FROM protoguard_idempotency
WHERE namespace = $1 AND id = $2 AND expires_at > clock_timestamp()`

// A bigint advisory lock shows in pg_locks as two halves.
const runningSQL = `
SELECT EXISTS (
    SELECT FROM pg_locks
    WHERE locktype = 'advisory' AND objsubid = 1 AND granted AND (classid::bigint << 32 | objid::bigint) = $1
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
)`

// Claim implements [Store].
func (s *PostgresStore) Claim(ctx context.Context, t Ticket) (Record, bool, error) {
	mine := Record{State: Running, Fingerprint: t.Fingerprint, Attempt: 1}
	if s.Tx(t) != nil {
		return mine, true, nil
	}
	ctx, cancel := context.WithTimeout(ctx, s.opts.Timeout)
	defer cancel()
	if record, err := s.read(ctx, t.ID); err != nil || record.State != Absent {
		return record, false, err
	}
	if granted, err := s.begin(ctx, t); err != nil {
		return Record{}, false, err
	} else if granted {
		return mine, true, nil
	}
	// Another call is running, or has committed since the read.
	record, err := s.read(ctx, t.ID)
	if record.State == Absent {
		record = Record{State: Running, Attempt: 1}
	}
	return record, false, err
}

// begin opens a transaction that outlives ctx, and keeps it if it wins the key.
func (s *PostgresStore) begin(ctx context.Context, t Ticket) (granted bool, err error) {
	life, abort := context.WithCancel(context.WithoutCancel(ctx))
	detach := context.AfterFunc(ctx, abort)
	defer func() {
		if !granted {
			detach()
			abort()
		}
	}()
	tx, err := s.db.BeginTx(life, &sql.TxOptions{Isolation: s.opts.Isolation})
	if err != nil {
		return false, cmp.Or(ctx.Err(), err)
	}
	idle := strconv.FormatInt(min((t.Timeout+t.Lease+time.Millisecond-1).Milliseconds(), math.MaxInt32), 10)
	claimed := &transaction{Tx: tx, abort: abort}
	err = tx.QueryRowContext(ctx, claimSQL, s.opts.Namespace, t.ID.Hash[:], url.QueryEscape(t.ID.Name),
		t.Fingerprint[:], t.TTL.Milliseconds(), s.lockID(t.ID), idle).Scan(&claimed.id, &claimed.settings)
	if err == nil && detach() {
		s.open.Store(t.Token, claimed)
		return true, nil
	}
	_ = tx.Rollback()
	if errors.Is(err, sql.ErrNoRows) {
		return false, ctx.Err()
	}
	// Under repeatable read, this is how a row newer than the snapshot shows.
	var coded interface{ SQLState() string }
	if errors.As(err, &coded) && coded.SQLState() == "40001" {
		return false, nil
	}
	return false, cmp.Or(ctx.Err(), err)
}

// Tx implements [TxStore].
func (s *PostgresStore) Tx(t Ticket) *sql.Tx {
	stored, _ := s.open.Load(t.Token)
	if tx, ok := stored.(*transaction); ok {
		return tx.Tx
	}
	return nil
}

// Renew implements [Store]. A transaction needs no renewal.
func (s *PostgresStore) Renew(_ context.Context, t Ticket) (bool, error) { return s.Tx(t) != nil, nil }

// Finish implements [Store].
func (s *PostgresStore) Finish(ctx context.Context, t Ticket, end Ending) (bool, error) {
	stored, _ := s.open.LoadAndDelete(t.Token)
	tx, ok := stored.(*transaction)
	if !ok {
		return false, nil
	}
	ctx, cancel := context.WithTimeout(ctx, s.opts.Timeout)
	defer cancel()
	context.AfterFunc(ctx, tx.abort) // Commit and Rollback take no context of their own

	if !claims.Finished(end.State) {
		_ = tx.Rollback() // if it fails, the connection is closed, with the same effect
		return true, nil
	}
	var rows int64
	err := tx.withOwnSettings(ctx, func() (err error) {
		rows, err = affected(tx.ExecContext(ctx, completeSQL, s.opts.Namespace, t.ID.Hash[:], url.QueryEscape(t.ID.Name),
			t.Fingerprint[:], t.TTL.Milliseconds(), end.State == Completed, end.Result, tx.id))
		return err
	})
	if err != nil || rows != 1 {
		_ = tx.Rollback()
		return false, err
	}
	err = tx.Commit()
	return err == nil, err
}

// Watch implements [Store]. Since database/sql cannot LISTEN, duplicates poll.
func (*PostgresStore) Watch(ID) (wake <-chan string, stop func()) { return nil, func() {} }

// Get implements [Store].
func (s *PostgresStore) Get(ctx context.Context, id ID) (Record, error) {
	ctx, cancel := context.WithTimeout(ctx, s.opts.Timeout)
	defer cancel()
	// In this order, a call that commits between the two is seen by at least one.
	var running bool
	if err := s.db.QueryRowContext(ctx, runningSQL, s.lockID(id)).Scan(&running); err != nil {
		return Record{}, err
	}
	record, err := s.read(ctx, id)
	if running && record.State == Absent {
		record = Record{State: Running, Attempt: 1}
	}
	return record, err
}

// Delete implements [Store].
func (s *PostgresStore) Delete(ctx context.Context, id ID) (free bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, s.opts.Timeout)
	defer cancel()
	err = s.db.QueryRowContext(ctx, `
		WITH attempt AS (SELECT pg_try_advisory_xact_lock($3) AS locked),
		deleted AS (DELETE FROM protoguard_idempotency WHERE namespace = $1 AND id = $2 AND (SELECT locked FROM attempt))
		SELECT locked FROM attempt`, s.opts.Namespace, id.Hash[:], s.lockID(id)).Scan(&free)
	return free, err
}

// read returns the committed record.
func (s *PostgresStore) read(ctx context.Context, id ID) (Record, error) {
	var (
		version     int
		fingerprint []byte
		kept        bool
	)
	r := Record{State: ResultDropped, Attempt: 1}
	err := s.db.QueryRowContext(ctx, getSQL, s.opts.Namespace, id.Hash[:]).Scan(&version, &fingerprint, &kept, &r.Result)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return Record{}, nil
	case err != nil:
		return Record{}, err
	case version != 1 || len(fingerprint) != len(r.Fingerprint):
		return Record{State: Unreadable}, nil
	case kept:
		r.State = Completed
	}
	copy(r.Fingerprint[:], fingerprint)
	return r, nil
}

func (s *PostgresStore) lockID(id ID) int64 {
	sum := keyhash.Sum(s.opts.Namespace, string(id.Hash[:]))
	return int64(binary.BigEndian.Uint64(sum[:]) >> 1)
}

func affected(result sql.Result, err error) (int64, error) {
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}
