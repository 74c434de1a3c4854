package limiter

import (
	"context"
	"fmt"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

// A Store keeps the counters. It needs to know nothing about algorithms: see
// [Transaction], and check it with package ratelimittest.
type Store interface {
	// Apply reads the values of tx.Keys, passes them to tx.Run, and makes the
	// writes that Run returns, all as one atomic change. Stores are compared with
	// ==, so implement Apply on a pointer.
	Apply(ctx context.Context, tx *Transaction) error
}

// A Transaction is one change to the counters of one call.
type Transaction struct {
	kind   kind
	change *count.Adjustment // of an adjustment
	ops    []operation

	// reached says that one of our stores has got it, and ran that a user's store has called Run.
	// With neither, a failure has surely changed nothing.
	reached, ran atomic.Bool

	// What a RedisStore has made of it.
	doubt   atomic.Int32
	slot    slot
	err     error    // its batch ran, but left it out
	rewrite *rewrite // that has yet to store its outcome
}

// A Write sets a key to a value for a time. An empty Value deletes the key.
type Write struct {
	Key, Value string
	TTL        time.Duration
}

// keyKind begins every key. The value says which format it has.
const keyKind = "r1"

// Keys returns the distinct keys to read. They hold no caller's value.
func (tx *Transaction) Keys() []string {
	keys := make([]string, len(tx.ops))
	for i := range tx.ops {
		op := &tx.ops[i]
		keys[i] = keyKind + ":" + url.QueryEscape(op.rule.Name) + ":" + op.id.String()
	}
	return keys
}

// Run takes the store's time and the value of each key, empty where there is
// none. A store that finds its reads outdated may call Run again.
func (tx *Transaction) Run(now time.Time, values []string) ([]Write, error) {
	tx.ran.Store(true)
	keys := tx.Keys()
	if len(values) != len(keys) {
		return nil, fmt.Errorf("ratelimit: %d values for %d keys", len(values), len(keys))
	}
	micros, states := now.UnixMicro(), make([]*count.State, len(keys))
	for i, value := range values {
		states[i] = &count.State{}
		if err := states[i].Decode(value, micros); err != nil && tx.kind != resetting {
			return nil, fmt.Errorf("key %s: %w", keys[i], err)
		}
	}
	tx.run(micros, states)
	var writes []Write
	var saver snapshotSaver
	defer saver.done()
	for i, s := range states {
		var value []byte
		end := s.Expiry()
		if end > s.Now {
			value = s.Encode(nil, end)
		}
		if op := &tx.ops[i]; op.seen != nil {
			saver.save(op, s, string(value), micros)
		}
		switch {
		case !s.Changed || tx.kind == inspecting:
		case value == nil:
			writes = append(writes, Write{Key: keys[i]})
		default:
			writes = append(writes, Write{Key: keys[i], Value: count.AsText(value), TTL: duration(end - micros)})
		}
	}
	return writes, nil
}

type kind uint8

const (
	taking kind = iota + 1
	settling
	resetting
	inspecting
	restoring // from a ledger
	// An adjustment has two operations: the key's, with the units as its final cost, and
	// that of the ID, with a hash of the change.
	adjusting
	// rewriting stores the outcome of other transactions: see rewrite.go.
	rewriting
)

// An operation is one rule's part in a Transaction.
type operation struct {
	request
	outcome
	hold *holding // set if it is a meter's
}

// A request is what an operation asks. No store changes it.
type request struct {
	count.Request
	rule      *Rule
	limiter   *Limiter
	store     Store
	seen      *lastSeen // set if the operation may fall back
	id        keyhash.ID
	beside    *keyhash.ID // for an adjustment's ID, the key whose slot it must share
	valueHash uint32      // of the key alone, which chooses its partition
	index     uint8       // among the call's checks

	keyed          bool // not a rule that counts all callers together
	mixedKeys      bool // the call also has a rule with another key, which may refuse only some of this key's callers
	provisional    bool // reserve was set only until the call's other parts have answered
	callerConfirms bool // or until Decision.Confirm
	degraded       bool
	billed         bool
	recorded       bool // its key is in the ledger
}

// An outcome is what a store has made of an operation.
type outcome struct {
	count.Outcome
	settled *count.Statement // of a charge's settlement
	inRedis bool             // a RedisStore has decided it
	again   bool             // a RedisStore has applied the call's other operations, and is to send this one by itself
	key     int32            // the index of its key in a batch
	err     error            // this operation's part of a Cluster failed
}

// arithmetic returns the operation as a state sees it.
func (op *operation) arithmetic() *count.Op {
	counted := &count.Op{Rule: op.rule.terms(), Request: &op.Request, Outcome: &op.Outcome}
	if op.hold != nil {
		counted.Hold = &op.hold.Holding
	}
	return counted
}

func duration(micros int64) time.Duration { return time.Duration(micros) * time.Microsecond }

func bit(b bool) int64 {
	if b {
		return 1
	}
	return 0
}

// worst returns the status of the call as a whole and, if it must queue, the
// operation that keeps it waiting longest.
func worst(ops []operation) (overall count.Status, slowest *operation) {
	for i := range ops {
		op := &ops[i]
		if op.rule.Shadow || op.err != nil {
			continue
		}
		overall = max(overall, op.Status)
		if op.Status == count.Queued && (slowest == nil || op.Delay > slowest.Delay) {
			slowest = op
		}
	}
	return overall, slowest
}

// shouldCharge reports whether the operation is to be charged. A call that must queue takes a
// place only in its slowest rule, and is checked against the others after the wait:
// charging them now would make all their callers wait behind this one.
func (op *operation) shouldCharge(overall count.Status, slowest *operation) bool {
	return overall == count.Fits && (op.Status <= count.Queued || op.Forced && op.Status != count.NeedsBalance) || overall == count.Queued && op == slowest
}

// run applies the transaction to the states, one for each operation.
func (tx *Transaction) run(clock int64, states []*count.State) {
	if tx.kind == adjusting {
		tx.adjust(clock, states[0], states[1])
		return
	}
	for i := range tx.ops {
		switch op, s := &tx.ops[i], states[i]; tx.kind {
		case taking:
			s.Decide(op.arithmetic(), clock)
		case settling:
			s.ApplySettlement(op.arithmetic(), clock)
		case resetting:
			s.Reset(clock, !op.degraded)
		case restoring:
			s.Restore(op.arithmetic(), clock)
		default:
			s.Inspect(op.arithmetic(), clock)
		}
	}
	overall, slowest := worst(tx.ops)
	for i := range tx.ops {
		op, s := &tx.ops[i], states[i]
		if tx.kind == taking && op.shouldCharge(overall, slowest) {
			s.Charge(op.arithmetic())
		}
		if tx.kind == taking && op.Status != count.NeedsBalance {
			s.Describe(op.arithmetic())
		}
		if st := op.Statement; st != nil && st.Checkpoint.At > 0 {
			st.Checkpoint.Value = string(s.Encode(nil, 0))
		}
	}
}
