package claims

import (
	"context"
	"database/sql"
	"strconv"
	"time"
)

// Package idempotency declares these types again, with their documentation. The structs
// are aliases of unnamed types in both places, which makes the two declarations one type.
// So any idempotency.Store is a Store here, and a field that only one has does not compile.

// A Store keeps records.
type Store interface {
	Claim(ctx context.Context, t Ticket) (record Record, granted bool, err error)
	Renew(ctx context.Context, t Ticket) (held bool, err error)
	Finish(ctx context.Context, t Ticket, end Ending) (applied bool, err error)
	Watch(id ID) (wake <-chan string, stop func())
	Get(ctx context.Context, id ID) (Record, error)
	Delete(ctx context.Context, id ID) (free bool, err error)
}

// A TxStore makes each claim a transaction.
type TxStore interface {
	Store
	Tx(t Ticket) *sql.Tx
}

// An ID names a record.
type ID = struct {
	Name string
	Hash [16]byte
}

// A Ticket is one call's request for a key.
type Ticket = struct {
	ID                  ID
	Token               [16]byte
	Fingerprint         [16]byte
	TTL, Lease, Timeout time.Duration
	RerunAbandoned      bool
	Watching            bool
	FingerprintVersion  uint32
}

// An Ending is how a claim ends.
type Ending = struct {
	State   State
	Attempt int
	Result  []byte
}

// A Record is what a store knows about a key.
type Record = struct {
	State              State
	Fingerprint        [16]byte
	Attempt            int
	Result             []byte
	LeaseLeft          time.Duration
	FingerprintVersion uint32
}

// A State is a stage in a record's life.
type State int

// The states of a [Record].
const (
	Absent State = iota
	Running
	Abandoned
	Completed
	ResultDropped
	Unreadable
)

func (s State) String() string {
	names := [...]string{"absent", "running", "abandoned", "completed", "result dropped", "unreadable"}
	if s < 0 || int(s) >= len(names) {
		return "State(" + strconv.Itoa(int(s)) + ")"
	}
	return names[s]
}

// Finished reports whether the function has returned a result.
func Finished(s State) bool { return s == Completed || s == ResultDropped }
