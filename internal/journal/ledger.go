// Package journal keeps the ledger in PostgreSQL. Package ledger is its public face.
//
// Calls' rows wait in a queue, and one goroutine commits whatever is waiting in a single
// statement. Rows are running totals, so a commit whose outcome is unknown is simply repeated.
// Times of type int64 are microseconds since 1970, as in package count.
package journal

import (
	"cmp"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

var (
	// ErrUnavailable wraps every failure of the database.
	ErrUnavailable = errors.New("the ledger is unavailable")
	// ErrNoTables comes with ErrUnavailable if the database has not been migrated.
	ErrNoTables = errors.New("its tables are missing: call Migrate")
	// ErrIDReused means that an adjustment's ID was used for a different change.
	ErrIDReused = errors.New("the ID was used for a different adjustment")
)

// Options is as ledger.Options.
type Options struct {
	Timeout        time.Duration
	MaxWaitingRows int
	MaxWait        time.Duration
	Logger         *slog.Logger
}

// A Counter is one key of one rule.
type Counter struct {
	Namespace   string     // with ID, identifies the counter
	ID          keyhash.ID // keyhash.Sum(Scope, Rule, the encoded key)
	Scope, Rule string     // Scope is the method, or empty for a shared rule
	Key         []string   // the key's values, as text
}

type counterID struct {
	namespace string
	id        keyhash.ID
}

func (c *Counter) identity() counterID { return counterID{c.Namespace, c.ID} }

// A Row is one call's use of one counter in one period. Units and Overage are running totals: a later
// write of the same call, counter and period raises them, and a repeated or older one changes nothing.
type Row struct {
	Counter
	// CallID should come from NewCallID.
	CallID, Method string
	Period         count.Period // zero for a metered rule without a period; such a row has no balance
	Units, Overage int64
	Labels         map[string]string
	Time           time.Time
	Checkpoint     count.Checkpoint // may be zero. A Row without a CallID carries only this.
}

// An Observer hears of every attempt to commit rows.
type Observer interface {
	Committed(rows int, took time.Duration, err error)
}

// A Ledger needs no Close: it has goroutines only while there is work.
type Ledger struct {
	db   *sql.DB
	opts Options

	refusal  atomic.Pointer[error] // what Ready returns
	observer atomic.Pointer[Observer]
	hanging  atomic.Int32 // statements that have timed out, and that the driver has not given up
	// strict is set once the database's default isolation level has aborted a statement.
	strict atomic.Bool

	mu         sync.Mutex
	rows       map[rowID]*waitingRow // every row that is not committed
	queue      []*waitingRow         // those for the next commits, oldest first
	sending    []sentRow
	rejected   []*waitingRow // those that the database refuses, which are tried again apart
	retryAt    time.Time     // for the rejected
	committing bool          // the goroutine is running
	wake       chan struct{} // ends its pause
	outage     *outage       // the present one or, while its err is nil, the next
	askedAt    time.Time     // when a caller last met the outage

	reader reader
}

// New returns a Ledger on db, without connecting.
func New(db *sql.DB, opts Options) (*Ledger, error) {
	switch {
	case db == nil:
		return nil, errors.New("the database is nil")
	case opts.Timeout < 0:
		return nil, fmt.Errorf("the Timeout is negative: %v", opts.Timeout)
	case opts.MaxWaitingRows < 0:
		return nil, fmt.Errorf("MaxWaitingRows is negative: %d", opts.MaxWaitingRows)
	case opts.MaxWait < 0:
		return nil, fmt.Errorf("MaxWait is negative: %v", opts.MaxWait)
	}
	opts.Timeout = cmp.Or(opts.Timeout, 2*time.Second)
	opts.MaxWaitingRows = cmp.Or(opts.MaxWaitingRows, 100_000)
	opts.MaxWait = cmp.Or(opts.MaxWait, 30*time.Second)
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	return &Ledger{db: db, opts: opts, rows: map[rowID]*waitingRow{}, wake: make(chan struct{}, 1), outage: newOutage()}, nil
}

// Observe sets the Observer.
func (l *Ledger) Observe(o Observer) { l.observer.Store(&o) }
