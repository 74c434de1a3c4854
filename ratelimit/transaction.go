package ratelimit

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/url"
	"sync/atomic"
	"time"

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
	kind kind
	ops  []operation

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
	keys := tx.Keys()
	if len(values) != len(keys) {
		return nil, fmt.Errorf("ratelimit: %d values for %d keys", len(values), len(keys))
	}
	micros, states := now.UnixMicro(), make([]*state, len(keys))
	for i, value := range values {
		states[i] = &state{}
		if err := states[i].decode(value, micros); err != nil && tx.kind != resetting {
			return nil, fmt.Errorf("key %s: %w", keys[i], err)
		}
	}
	tx.run(micros, states)
	var writes []Write
	var saver snapshotSaver
	defer saver.done()
	for i, s := range states {
		var value []byte
		end := s.expiry()
		if end > s.now {
			value = s.encode(nil, end)
		}
		if op := &tx.ops[i]; op.seen != nil {
			saver.save(op, s, string(value), micros)
		}
		switch {
		case !s.changed || tx.kind == inspecting:
		case value == nil:
			writes = append(writes, Write{Key: keys[i]})
		default:
			writes = append(writes, Write{Key: keys[i], Value: textPrefix + base64.RawStdEncoding.EncodeToString(value), TTL: duration(end - micros)})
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
	// An adjustment has two operations: the key's, with the units as its final cost, and
	// that of the ID, with a hash of the change. These numbers are part of that hash.
	granting
	grantingUntilUsed
	charging
	refunding
	// rewriting stores the outcome of other transactions: see rewrite.go.
	rewriting
)

func (k kind) adjusts() bool { return k >= granting && k <= refunding }

// status is what one rule says of a call, from best to worst.
type status uint8

const (
	fits status = iota
	queued
	held // only reservations of running calls are in the way
	limited
	banned
	tooCostly // the cost needs a grant, and has none
)

// An operation is one rule's part in a Transaction.
type operation struct {
	request
	outcome
	hold *holding // set if it is a meter's
}

// A request is what an operation asks. No store changes it.
type request struct {
	rule       *Rule
	limiter    *Limiter
	store      Store
	seen       *lastSeen // set if the operation may fall back
	id         keyhash.ID
	beside     *keyhash.ID // for an adjustment's ID, the key whose slot it must share
	cost       int64
	most       int64  // what a meter would like to hold, if there is room for more than cost
	final      int64  // when settling
	waitBudget int64  // the longest that it may queue
	valueHash  uint32 // of the key alone, which chooses its partition
	index      uint8  // among the call's checks

	keyed          bool // not a rule that counts all callers together
	mixedKeys      bool // the call also has a rule with another key, which may refuse only some of this key's callers
	reserve        bool
	provisional    bool // reserve was set only until the call's other parts have answered
	callerConfirms bool // or until Decision.Confirm
	running        bool // a Spend, for which other meters give back what they hold
	degraded       bool
}

// An outcome is what a store has made of an operation. A settlement has its charge's.
type outcome struct {
	status    status
	charged   bool
	inRedis   bool  // a RedisStore has decided it
	again     bool  // a RedisStore has applied the call's other operations, and is to send this one by itself
	key       int32 // the index of its key in a batch
	freePlace int16 // the index of the place that it would take, or -1
	startAt   int64 // when its cost is, or could be, taken
	periodEnd int64 // of the longest limit when it was charged, if a settlement needs to know
	taken     int64 // what it added to its hold
	moved     int64 // the units that it drew from grants, or that it adjusted
	delay     time.Duration
	banLeft   time.Duration
	counted   counting // of an adjustment, or of what a settlement adds
	usage     []Usage
	err       error // this operation's part of a Cluster failed
}

func duration(micros int64) time.Duration { return time.Duration(micros) * time.Microsecond }

// worst returns the status of the call as a whole and, if it must queue, the
// operation that keeps it waiting longest.
func worst(ops []operation) (overall status, slowest *operation) {
	for i := range ops {
		op := &ops[i]
		if op.rule.Shadow || op.err != nil {
			continue
		}
		overall = max(overall, op.status)
		if op.status == queued && (slowest == nil || op.delay > slowest.delay) {
			slowest = op
		}
	}
	return overall, slowest
}

// shouldCharge reports whether the operation is to be charged. A call that must queue takes a
// place only in its slowest rule, and is checked against the others after the wait:
// charging them now would make all their callers wait behind this one.
func (op *operation) shouldCharge(overall status, slowest *operation) bool {
	return overall == fits && op.status <= queued || overall == queued && op == slowest
}

// run applies the transaction to the states, one for each operation.
func (tx *Transaction) run(clock int64, states []*state) {
	if tx.kind.adjusts() {
		tx.adjust(clock, states[0], states[1])
		return
	}
	for i := range tx.ops {
		op, s := &tx.ops[i], states[i]
		switch now := clock + s.skew; tx.kind {
		case taking:
			if s.refresh(op.rule, now, true); op.hold != nil {
				s.applyReport(op.rule, &op.hold.report)
			}
			if s.evaluate(op); op.running && op.status == held {
				s.want()
			}
			s.setDelay(op, now)
			op.charged = false
		case settling:
			s.refresh(op.rule, now, false)
			s.settle(op)
			s.noteSettlement(op)
		case resetting:
			if op.degraded { // a fallback gets the grants from its store again
				s.grants = nil
			}
			s.reset(now)
		default:
			s.clone().inspect(op, now)
		}
	}
	if tx.kind != taking {
		return
	}
	overall, slowest := worst(tx.ops)
	for i := range tx.ops {
		op := &tx.ops[i]
		if op.shouldCharge(overall, slowest) {
			states[i].charge(op)
		}
		states[i].describe(op)
	}
}

// noteSettlement fills in the outcome of a settlement that has been applied.
func (s *state) noteSettlement(op *operation) {
	if op.hold != nil {
		op.hold.view = s.viewOf(op.rule, op.hold.owner)
	} else if op.final > op.cost {
		op.counted = s.counting(op.rule)
	}
}
