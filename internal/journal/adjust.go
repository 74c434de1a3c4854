package journal

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

// kinds has what the column kind calls each change.
var kinds = map[count.Change]string{
	count.Granting: "grant", count.GrantingUntilUsed: "lasting grant", count.Revoking: "revocation",
	count.Charging: "charge", count.Refunding: "refund", count.Resetting: "reset",
}

func changeOf(kind string) count.Change {
	for change, name := range kinds {
		if name == kind {
			return change
		}
	}
	return 0
}

// An Entry is an adjustment to record.
type Entry struct {
	Counter
	ID, Method       string // without an ID, it gets a random one. A revocation has its grant's
	count.Adjustment        // as asked for, without Seq and At

	Period  count.Period // in which a charge, a refund or a reset counts; zero if the rule has none
	Overage int64        // the part of a charge or a refund that is overage; not negative
	Limit   int64        // the most that a refund may take effect with, or what a revocation is expected to take
}

type adjusted struct {
	count.Adjustment
	duplicate, reused bool
}

// Adjust commits an adjustment in a transaction of its own, before Redis hears of it. Seq is the larger
// of the counter's last plus one and the database's time, and At is that time.
//
// A charge or a refund also gets a row in protoguard_usage, and moves the period's balance. A refund is cut
// to Limit and to that balance. A reset sets the counter's balances to zero, and leaves its rows.
// An ID is remembered for good: the same change again is a duplicate, and another is [ErrIDReused].
// A revocation is never a duplicate, but has no units if an earlier one has taken its grant.
func (l *Ledger) Adjust(ctx context.Context, e Entry) (applied count.Adjustment, duplicate bool, err error) {
	if kinds[e.Change] == "" {
		return applied, false, fmt.Errorf("unknown change %d", e.Change)
	}
	e.ID = cmp.Or(e.ID, rand.Text())
	// A refund or a reset is to cover the calls that this replica has already served.
	if err := l.behind(e.identity()).Wait(); err != nil {
		return applied, false, err
	}
	done, err := bounded(ctx, l, func(ctx context.Context) (adjusted, error) {
		tx, err := l.begin(ctx)
		if err != nil {
			return adjusted{}, err
		}
		defer tx.Rollback()
		done, err := e.record(ctx, tx)
		if err != nil || done.duplicate {
			return done, err
		}
		return done, tx.Commit()
	})
	if done.reused {
		return applied, false, ErrIDReused
	}
	return done.Adjustment, done.duplicate, err
}

// The timeout frees the counter if this process freezes.
const nextSeqSQL = `
INSERT INTO protoguard_counters AS c (counter, namespace, scope, rule, key, seq)
SELECT $1::bytea, $2::text, $3::text, $4::text, $5::text::text[], (extract(epoch FROM clock_timestamp()) * 1000000)::bigint
FROM set_config('idle_in_transaction_session_timeout', '10s', true)
ON CONFLICT (counter, namespace) DO UPDATE SET seq = greatest(c.seq + 1, (extract(epoch FROM clock_timestamp()) * 1000000)::bigint)
RETURNING seq, clock_timestamp()`

const earlierSQL = `
SELECT seq, made_at, kind, units_asked, units, grant_id, expires_at FROM protoguard_adjustments
WHERE counter = $1 AND namespace = $2 AND id_hash = $3`

const adjustmentSQL = `
INSERT INTO protoguard_adjustments (counter, namespace, scope, rule, key, seq, id, id_hash, kind, units_asked, units, grant_id, expires_at, period_end, made_at)
VALUES ($1, $2, $3, $4, $5::text::text[], $6, $7, $8, $9, $10, $11, $12, $13, $14, $15)`

// Balances are locked in the order that commit.sql uses.
const resetSQL = `
UPDATE protoguard_balances SET units = 0, seq = $3 WHERE counter = $1 AND namespace = $2 AND (period_end, period_start) IN (
    SELECT period_end, period_start FROM protoguard_balances WHERE counter = $1 AND namespace = $2 AND units <> 0
    ORDER BY period_end, period_start FOR UPDATE
)`

const revocableSQL = `
SELECT CASE WHEN EXISTS (
    SELECT FROM protoguard_adjustments WHERE counter = $1 AND namespace = $2 AND kind = 'revocation' AND grant_id = $3 AND units > 0
) THEN 0 ELSE $4::bigint END`

const lockBalanceSQL = `
SELECT units FROM protoguard_balances WHERE counter = $1 AND namespace = $2 AND period_start = $3 AND period_end = $4 FOR UPDATE`

const moveBalanceSQL = `
INSERT INTO protoguard_balances AS b (counter, namespace, scope, rule, key, period_start, period_end, used_at, units, seq)
VALUES ($1, $2, $3, $4, $5::text::text[], $6, $7, $8, $9, $10)
ON CONFLICT (counter, namespace, period_end, period_start) DO UPDATE
SET units = least(b.units + excluded.units, 4000000000000000000), seq = excluded.seq`

const usageSQL = `
INSERT INTO protoguard_usage (counter, namespace, scope, rule, key, id, kind, call_id, method, labels,
                              period_start, period_end, used_at, updated_at, units, last_added, overage)
VALUES ($1, $2, $3, $4, $5::text::text[], $6, $7, $8, $9, '{}', $10, $11, $12, $12, $13, $13, $14)`

// with returns the counter's five columns, and then more.
func (c *Counter) with(more ...any) []any {
	return append([]any{c.ID[:], escape(c.Namespace), escape(c.Scope), escape(c.Rule), textArray(c.Key)}, more...)
}

func (e *Entry) record(ctx context.Context, tx *sql.Tx) (adjusted, error) {
	a := e.Adjustment
	var at time.Time
	if err := tx.QueryRowContext(ctx, nextSeqSQL, e.with()...).Scan(&a.Seq, &at); err != nil {
		return adjusted{}, err
	}
	a.At = at.UnixMicro()
	idHash := keyhash.Sum(e.ID)
	if a.Change == count.Revoking { // which is harmless to repeat, and may have come before its grant
		idHash = keyhash.Sum(e.ID, rand.Text())
	}
	if earlier, err := e.earlier(ctx, tx, idHash); !errors.Is(err, sql.ErrNoRows) {
		return earlier, err
	}
	var err error
	switch a.Change {
	case count.Charging:
		err = e.bill(ctx, tx, a, 1)
	case count.Refunding:
		if a.Units, err = e.refundable(ctx, tx); err == nil && a.Units > 0 {
			err = e.bill(ctx, tx, a, -1)
		}
	case count.Revoking:
		err = tx.QueryRowContext(ctx, revocableSQL, e.Counter.ID[:], escape(e.Namespace), a.Grant, e.Limit).Scan(&a.Units)
	case count.Resetting:
		_, err = tx.ExecContext(ctx, resetSQL, e.Counter.ID[:], escape(e.Namespace), a.Seq)
	default:
	}
	if err == nil {
		_, err = tx.ExecContext(ctx, adjustmentSQL, e.with(a.Seq, escape(e.ID), idHash[:], kinds[a.Change], e.Units, a.Units,
			a.Grant, timestamp(a.Expires), timestamp(e.Period.End), at)...)
	}
	return adjusted{Adjustment: a}, err
}

// earlier returns the adjustment that has the entry's ID, or sql.ErrNoRows.
func (e *Entry) earlier(ctx context.Context, tx *sql.Tx, idHash keyhash.ID) (adjusted, error) {
	var (
		a           count.Adjustment
		kind        string
		asked       int64
		at, expires sql.NullTime
	)
	err := tx.QueryRowContext(ctx, earlierSQL, e.Counter.ID[:], escape(e.Namespace), idHash[:]).Scan(&a.Seq, &at, &kind, &asked, &a.Units, &a.Grant, &expires)
	a.At, a.Change, a.Expires = micros(at), changeOf(kind), micros(expires)
	return adjusted{a, true, a.Change != e.Change || asked != e.Units || a.Grant != e.Grant || a.Expires != e.Expires}, err
}

func (e *Entry) refundable(ctx context.Context, tx *sql.Tx) (int64, error) {
	units := max(min(e.Units, e.Limit), 0)
	if e.Period.End == 0 {
		return units, nil
	}
	var balance int64
	err := tx.QueryRowContext(ctx, lockBalanceSQL, e.Counter.ID[:], escape(e.Namespace), timestamp(e.Period.Start).Time, timestamp(e.Period.End)).Scan(&balance)
	if errors.Is(err, sql.ErrNoRows) {
		return 0, nil
	}
	return min(units, balance), err
}

// bill writes the row of a charge or, with the sign -1, of a refund, and moves the balance.
func (e *Entry) bill(ctx context.Context, tx *sql.Tx, a count.Adjustment, sign int64) error {
	row := Row{Counter: e.Counter, CallID: e.ID, Period: e.Period}
	start, end, at := timestamp(e.Period.Start), timestamp(e.Period.End), timestamp(a.At)
	_, err := tx.ExecContext(ctx, usageSQL, e.with(primaryKey(e.ID, row.rowID(kinds[a.Change])), kinds[a.Change], escape(e.ID), escape(e.Method),
		start, end, at, sign*a.Units, sign*min(e.Overage, a.Units))...)
	if err == nil && end.Valid {
		_, err = tx.ExecContext(ctx, moveBalanceSQL, e.with(start.Time, end, at, sign*a.Units, a.Seq)...)
	}
	return err
}

const revokedSQL = `UPDATE protoguard_adjustments SET units = $4 WHERE counter = $1 AND namespace = $2 AND seq = $3 RETURNING units`

// Revoked corrects the units of a revocation, where calls drew on the grant while it was being made.
func (l *Ledger) Revoked(ctx context.Context, c Counter, seq, units int64) error {
	_, err := query(ctx, l, revokedSQL, []any{c.ID[:], escape(c.Namespace), seq, units}, func(rows *sql.Rows) (set int64, err error) {
		err = rows.Scan(&set)
		return set, err
	})
	return err
}

const onceSQL = `
INSERT INTO protoguard_notices AS n (counter, namespace, name, token) VALUES ($1, $2, $3, $4)
ON CONFLICT (counter, namespace, name) DO UPDATE SET token = n.token RETURNING token`

// Once reports whether this is the first time that any replica has asked with this name.
// The engine names a threshold of a period by it.
func (l *Ledger) Once(ctx context.Context, c Counter, name string) (first bool, err error) {
	if err := l.down(); err != nil {
		return false, err
	}
	mine := rand.Text()
	tokens, err := query(ctx, l, onceSQL, []any{c.ID[:], escape(c.Namespace), escape(name), mine}, func(rows *sql.Rows) (token string, err error) {
		err = rows.Scan(&token)
		return token, err
	})
	return len(tokens) == 1 && tokens[0] == mine, err
}
