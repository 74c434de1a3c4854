package limiter

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/redislink"
)

// What is rare, such as a changed rule, a renewal, a grant, a reset or a queue, is decided
// in Go and written by compare-and-set.
//
// On a key that other replicas keep charging, the comparison would fail for ever. So one
// that fails latches the key: it puts a mark in front of the value, and other calls wait
// until the next try has written the key, or the mark has expired.

const (
	// A latch is latchMark, a token and its end.
	latchMark, latchSize = 3, 17
	// Each latch of a rewrite lasts twice as long as the one before.
	firstLatch, lastLatch = 50 * count.Millisecond, 800 * count.Millisecond
	maxRewriteTries       = 8
)

// A rewrite stores what Go has made of some transactions of one batch.
type rewrite struct {
	txs      []*Transaction
	keys     []rewrittenKey
	now      int64 // when they were read
	token    int64
	latchFor int64

	written bool                // the answer to the latest try
	late    chan redislink.Fate // of a try that failed

	done chan struct{} // closed once err is set
	err  error
	// known is closed once fate is set, which after an error can take long.
	known chan struct{}
	fate  redislink.Fate
}

type rewrittenKey struct {
	request
	read, next string
	expires    int64
}

func newRewrite(now int64) *rewrite {
	return &rewrite{
		now: now, token: 1 + rand.Int64N(count.MaxExact-1), latchFor: firstLatch,
		late: make(chan redislink.Fate, 1), done: make(chan struct{}), known: make(chan struct{}),
	}
}

func (k *rewrittenKey) set(s *count.State) {
	switch end := s.Expiry(); {
	case !s.Changed:
		k.next, k.expires = k.read, 0
	case end <= s.Now:
		k.next, k.expires = "", 0
	default:
		k.next, k.expires = string(s.Encode(nil, end)), end
	}
}

// attempt returns the transaction that writes the keys.
func (w *rewrite) attempt() *Transaction {
	tx := &Transaction{kind: rewriting, rewrite: w, ops: make([]operation, len(w.keys))}
	for i, k := range w.keys {
		tx.ops[i].request = k.request
	}
	return tx
}

// answer takes the reply to an attempt. After a conflict it keeps the keys as they are now.
func (w *rewrite) answer(r *reply, tx *Transaction) {
	if w.written = !r.exceptions[tx.slot.first].found; w.written {
		return
	}
	w.now = r.now
	for i := range w.keys {
		w.keys[i].read = r.keys[tx.ops[i].key].value
	}
}

// redo decides the transactions again, on keys that it has latched.
func (w *rewrite) redo() error {
	states, errs := make([]count.State, len(w.keys)), make([]error, len(w.keys))
	for i, k := range w.keys {
		if errs[i] = openValue(&states[i], k.read, w.now, w.token); errs[i] != nil && !errors.Is(errs[i], count.ErrCorrupt) {
			return errs[i]
		}
	}
	for _, tx := range w.txs {
		tx.runOn(w.now, func(op *operation) (*count.State, *error) {
			i := slices.IndexFunc(w.keys, func(k rewrittenKey) bool { return k.id == op.id })
			return &states[i], &errs[i]
		})
	}
	for i := range w.keys {
		w.keys[i].set(&states[i])
	}
	w.latchFor = min(2*w.latchFor, lastLatch)
	return nil
}

// commit writes the keys, and then lets the callers go on. It outlives any one of them.
func (w *rewrite) commit(k *keyspace) {
	defer close(w.known)
	route := redislink.Route{Slot: k.slot(&w.keys[0].request), Weight: len(w.keys), Urgent: true}
	w.fate = redislink.NeverRan
	for try := 1; w.err == nil; try++ {
		if w.err = k.batcher.Do(context.Background(), w.attempt(), route); w.err != nil && !errors.Is(w.err, redislink.ErrNotSent) {
			close(w.done)
			w.awaitFate(k.link.Closed())
			return
		}
		if w.err == nil && w.written {
			w.fate = redislink.Ran
			w.saveSnapshots()
			break
		}
		if w.err == nil && try == maxRewriteTries {
			w.err = errLatched
		} else if w.err == nil {
			w.err = w.redo()
		}
	}
	close(w.done)
}

func (w *rewrite) awaitFate(closed <-chan struct{}) {
	select {
	case w.fate = <-w.late:
		if w.fate == redislink.Ran && !w.written {
			w.fate = redislink.NeverRan
		}
	case <-closed:
		w.fate = redislink.Unknown
	}
}

func (w *rewrite) saveSnapshots() {
	var saver snapshotSaver
	defer saver.done()
	for _, k := range w.keys {
		if s := new(count.State); k.seen != nil && s.Decode(k.next, w.now) == nil {
			saver.save(&operation{request: k.request}, s, k.next, w.now)
		}
	}
}
