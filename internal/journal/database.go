package journal

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
)

const (
	// A driver that ignores its context keeps a goroutine and a connection for each statement that hangs.
	maxHanging = 32
	// After a restart, a pool hands out dead connections before it makes a new one.
	quickTries = 3

	undefinedTable       = "42P01"
	serializationFailure = "40001"
)

type databaseError struct{ cause error }

func (e *databaseError) Error() string {
	if sqlState(e.cause) == undefinedTable {
		return fmt.Sprintf("%v: %v", errMissing, e.cause)
	}
	return fmt.Sprintf("%v: %v", ErrUnavailable, e.cause)
}

func (e *databaseError) Unwrap() []error {
	if sqlState(e.cause) == undefinedTable {
		return []error{errMissing, e.cause}
	}
	return []error{ErrUnavailable, e.cause}
}

func unavailable(err error) error {
	if err == nil {
		return nil
	}
	return &databaseError{err}
}

func sqlState(err error) string {
	var coded interface{ SQLState() string }
	if errors.As(err, &coded) {
		return coded.SQLState()
	}
	return ""
}

// rejects reports whether a statement failed for its data: a bad value, a constraint, a size or a trigger.
func rejects(err error) bool {
	state := sqlState(err)
	return len(state) == 5 && slices.Contains([]string{"22", "23", "54", "P0"}, state[:2])
}

// bounded runs f, and returns when the Timeout has passed or ctx has ended, even if the driver does not.
func bounded[T any](ctx context.Context, l *Ledger, f func(context.Context) (T, error)) (T, error) {
	type outcome struct {
		value T
		err   error
	}
	var none T
	if l.hanging.Load() >= maxHanging {
		return none, unavailable(errors.New("earlier statements still hang"))
	}
	limited, cancel := context.WithTimeout(ctx, l.opts.Timeout)
	defer cancel()
	done := make(chan outcome, 1)
	var decided atomic.Bool
	go func() {
		value, err := f(limited)
		if done <- (outcome{value, err}); decided.Swap(true) {
			l.hanging.Add(-1)
		}
	}()
	var o outcome
	select {
	case o = <-done:
	case <-limited.Done():
		if decided.Swap(true) {
			o = <-done
		} else {
			l.hanging.Add(1)
			o.err = limited.Err()
		}
	}
	switch {
	case o.err == nil:
		return o.value, nil
	case ctx.Err() != nil:
		return none, ctx.Err()
	case limited.Err() != nil:
		return none, unavailable(fmt.Errorf("no answer within %v", l.opts.Timeout))
	}
	return none, unavailable(o.err)
}

// query runs a statement that is harmless to repeat, and returns what scan makes of each row.
func query[T any](ctx context.Context, l *Ledger, statement string, args []any, scan func(*sql.Rows) (T, error)) ([]T, error) {
	return bounded(ctx, l, func(ctx context.Context) (found []T, err error) {
		for range quickTries {
			if found, err = queryOnce(ctx, l, statement, args, scan); err == nil || rejects(err) || ctx.Err() != nil {
				break
			}
			if sqlState(err) == serializationFailure {
				l.strict.Store(true)
			}
		}
		return found, err
	})
}

// queryOnce spends two more round trips on a transaction only where the default isolation level has proved too strict.
func queryOnce[T any](ctx context.Context, l *Ledger, statement string, args []any, scan func(*sql.Rows) (T, error)) ([]T, error) {
	if !l.strict.Load() {
		rows, err := l.db.QueryContext(ctx, statement, args...)
		return collect(rows, err, scan)
	}
	tx, err := l.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer tx.Rollback()
	rows, err := tx.QueryContext(ctx, statement, args...)
	found, err := collect(rows, err, scan)
	if err != nil {
		return nil, err
	}
	return found, tx.Commit()
}

func (l *Ledger) begin(ctx context.Context) (*sql.Tx, error) {
	return l.db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
}

// collect reads to the end, which is where a statement's own commit may yet fail.
func collect[T any](rows *sql.Rows, err error, scan func(*sql.Rows) (T, error)) (found []T, _ error) {
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		value, err := scan(rows)
		if err != nil {
			return nil, err
		}
		found = append(found, value)
	}
	return found, rows.Err()
}
