package limiter

import (
	"errors"
	"slices"
	"strings"
	"sync"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/redislink"
)

// The script replies with these records:
//
//	REPLY      Redis's time; the number of exceptions
//	EXCEPTION  for each operation that did not go as asked: its index; 1 if it was applied;
//	           the units that it took
//
// Then comes each key's value as the batch has left it, either bare or behind SIZED: a
// zero byte and the length.
//
// What the script has applied stands, and Go only describes it. Any other transaction Go
// decides on those values. A refusal mostly changes nothing; the rest needs a rewrite.

var (
	errMalformed = errors.New("ratelimit: malformed reply from Redis")
	errMoved     = errors.New("ratelimit: the key has moved to another partition")
	errLatched   = errors.New("ratelimit: another call is rewriting the key")
)

// A reply is scratch space for one decoding.
type reply struct {
	now        int64
	exceptions []exception // by the index of the operation
	keys       []replyKey
}

type exception struct {
	found, applied bool
	units          int64
}

type replyKey struct {
	value   string
	state   count.State
	err     error // why it cannot be used, if it cannot
	visited bool  // by describeApplied
	rewound bool
	rewrite *rewrite
}

var replies = sync.Pool{New: func() any { return new(reply) }}

// decodeBatch gives the transactions their outcomes. Those with a rewrite have them
// only once that is committed.
func decodeBatch(txs []*Transaction, text string) (now int64, rewrites []*rewrite, err error) {
	r := replies.Get().(*reply)
	defer replies.Put(r)
	if !r.load(txs, text) {
		return 0, nil, errMalformed
	}
	var left []*Transaction
	var saver snapshotSaver
	for _, tx := range slices.Backward(txs) {
		if tx.kind == rewriting {
			tx.rewrite.answer(r, tx)
		} else if r.save(&saver, tx); !r.describeApplied(tx) {
			left = append(left, tx)
		}
	}
	saver.done()
	slices.Reverse(left)
	return r.now, r.decide(left), nil
}

func (r *reply) load(txs []*Transaction, text string) bool {
	operations, keys := 0, int32(0)
	for _, tx := range txs {
		operations += len(tx.ops)
		for i := range tx.ops {
			keys = max(keys, tx.ops[i].key+1)
		}
	}
	in := count.Reader{Rest: text}
	r.now, r.exceptions = in.Number(1, count.MaxTime), append(r.exceptions[:0], make([]exception, operations)...)
	for n := in.Count(); n > 0 && !in.Failed; n-- {
		index := in.Count()
		if e := (exception{true, in.Byte() == 1, in.Number(0, count.MaxExact)}); index < operations {
			r.exceptions[index] = e
		}
	}
	r.keys = slices.Grow(r.keys[:0], int(keys))[:keys]
	for i := range r.keys {
		if in.Failed || in.Rest == "" {
			return false
		}
		k := &r.keys[i]
		if k.visited, k.rewound, k.rewrite, k.err = false, false, nil, nil; in.Rest[0] == 0 {
			in.Take(1)
			k.value = in.Take(in.Count() | in.Count()<<16)
			k.err = openValue(&k.state, k.value, r.now, 0)
			continue
		}
		var n int
		n, k.err = k.state.DecodeFirst(in.Rest)
		k.value = in.Take(n)
	}
	return !in.Failed && in.Rest == ""
}

// openValue decodes a value from Redis, which may be latched or have moved. A latch is no
// obstacle if it has expired, or has the given token.
func openValue(s *count.State, value string, now, token int64) error {
	latched := value != "" && value[0] == latchMark && len(value) >= latchSize
	var err error
	if latched {
		latch := count.Reader{Rest: value[1:latchSize]}
		if whose, end := latch.Number(0, count.MaxExact), latch.Number(0, count.MaxExact); whose != token && end > now {
			err = errLatched
		}
		value = value[latchSize:]
	}
	if strings.HasPrefix(value, redislink.Moved) {
		err = errMoved
	}
	if err != nil {
		s.Clear()
		return err
	}
	err = s.Decode(value, now)
	s.Changed = s.Changed || latched
	return err
}

// save gives the fallback the keys that it has yet to get from this reply.
func (r *reply) save(saver *snapshotSaver, tx *Transaction) {
	for i := range tx.ops {
		op := &tx.ops[i]
		k := &r.keys[op.key]
		if !k.visited && op.seen != nil && k.err == nil && !k.state.Changed {
			saver.save(op, &k.state, k.value, r.now)
		}
		k.visited = true
	}
}

// applied reports whether the script applied operation i, and how many units it took.
func (r *reply) applied(tx *Transaction, i int) (units int64, ok bool) {
	op, e := &tx.ops[i], r.exceptions[int(tx.slot.first)+i]
	if !e.found {
		return op.Cost, true
	}
	return e.units, e.applied && (op.hold != nil || tx.kind != taking || int64(tx.slot.rank) < e.units/max(op.Cost, 1))
}

// describeApplied fills in the outcome if the script has applied tx. It is called from the
// last transaction to the first, and takes each charge out of the state for those before it.
func (r *reply) describeApplied(tx *Transaction) bool {
	some := false
	for i := range tx.ops {
		_, ok := r.applied(tx, i)
		if some = some || ok; !ok && (tx.kind != taking || !tx.ops[i].rule.Shadow) {
			return false
		}
	}
	if !some {
		return false
	}
	for i := range tx.ops {
		op := &tx.ops[i]
		k := &r.keys[op.key]
		units, ok := r.applied(tx, i)
		op.inRedis = true
		if !ok {
			r.decideShadow(op, k)
			continue
		}
		if tx.kind == taking {
			op.Status, op.Charged, op.StartAt, op.Delay, op.Taken = count.Fits, true, r.now, 0, units
		}
		if k.err != nil {
			k.state.Clear()
		}
		if tx.kind == settling {
			k.state.DescribeSettled(op.arithmetic(), r.now)
		} else {
			k.state.DescribeCharged(op.arithmetic(), r.now)
			k.rewound = true
		}
		if st := op.Statement; st != nil && st.Checkpoint.At > 0 {
			st.Checkpoint.Value = k.value
		}
	}
	return true
}

// decideShadow decides a shadow rule that the script has left out of a call which it
// admitted. If that changes the key, the operation is to be sent again by itself.
func (r *reply) decideShadow(op *operation, k *replyKey) {
	var s count.State
	alone := Transaction{kind: taking, ops: []operation{*op}}
	if openValue(&s, k.value, r.now, 0) == nil {
		alone.run(r.now, []*count.State{&s})
	} else {
		s.Changed = true
	}
	if op.again = s.Changed; !op.again {
		op.outcome = alone.ops[0].outcome
	}
}

// decide runs in Go the transactions that the script has left. Those that share a key share a rewrite.
func (r *reply) decide(txs []*Transaction) (rewrites []*rewrite) {
	if len(txs) == 0 {
		return nil
	}
	for i := range r.keys {
		if k := &r.keys[i]; k.rewound {
			k.err = openValue(&k.state, k.value, r.now, 0)
		}
	}
	stateOf := func(op *operation) (*count.State, *error) { return &r.keys[op.key].state, &r.keys[op.key].err }
	for _, tx := range txs {
		tx.runOn(r.now, stateOf)
	}
	for _, tx := range txs {
		if tx.err == nil && slices.ContainsFunc(tx.ops, func(op operation) bool { return r.keys[op.key].needsWrite() }) {
			r.addToRewrite(tx)
		}
	}
	for _, tx := range txs {
		if w := tx.rewrite; w != nil && w.txs[0] == tx {
			rewrites = append(rewrites, w)
		}
	}
	return rewrites
}

func (k *replyKey) needsWrite() bool {
	return k.state.Changed && (k.value != "" || k.state.Expiry() > k.state.Now)
}

// addToRewrite joins tx, and the rewrites of its keys, into one.
func (r *reply) addToRewrite(tx *Transaction) {
	var w *rewrite
	for i := range tx.ops {
		switch other := r.keys[tx.ops[i].key].rewrite; {
		case w == nil:
			w = other
		case other != nil && other != w:
			w.txs, w.keys = append(w.txs, other.txs...), append(w.keys, other.keys...)
			for _, joined := range other.txs {
				joined.rewrite = w
				for j := range joined.ops {
					r.keys[joined.ops[j].key].rewrite = w
				}
			}
		}
	}
	if w == nil {
		w = newRewrite(r.now)
	}
	w.txs, tx.rewrite = append(w.txs, tx), w
	for i := range tx.ops {
		if k := &r.keys[tx.ops[i].key]; k.rewrite == nil {
			k.rewrite, w.keys = w, append(w.keys, rewrittenKey{request: tx.ops[i].request, read: k.value})
			w.keys[len(w.keys)-1].set(&k.state)
		}
	}
}

// runOn runs tx unless one of its keys cannot be used, and then sets tx.err.
func (tx *Transaction) runOn(now int64, stateOf func(*operation) (*count.State, *error)) {
	states := make([]*count.State, 0, 4)
	tx.err = nil
	for i := range tx.ops {
		s, unusable := stateOf(&tx.ops[i])
		if tx.kind == resetting && errors.Is(*unusable, count.ErrCorrupt) {
			*unusable = nil
		}
		if *unusable != nil {
			tx.err = *unusable
			return
		}
		states, tx.ops[i].inRedis = append(states, s), true
	}
	tx.run(now, states)
}
