package limiter

import (
	"bytes"
	_ "embed"
	"encoding/binary"
	"math/bits"
	"strings"
	"sync"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/redislink"
)

// The script gets a batch's distinct keys, an argument with its operations, and one with their
// rules. All records are encoded as stored values are. An operation begins with:
//
//	OPERATION   its length, action and flags; its key; how many equal calls it stands
//	            for; its rule's number of limits; 1 if it has a BALANCE; where its limits
//	            begin; the cost
//
// The records that follow it, and those of its rule, are package count's.
//
// A rewrite has the number of its keys in place of the key, and the index of an argument
// in place of the calls. From there on, each key has the value read and the value to write.
//
//	REWRITING      a token; for how long to latch the keys if they have changed
//	REWRITTEN_KEY  for each key: its index, and until when to keep it

const (
	// These actions follow those that the script applies to a counter.
	actionRead, actionRewrite = count.ActionClose + 1, count.ActionClose + 2

	// A call's operations stand or fall together, except those of shadow rules.
	lastFlag, shadowFlag = 1, 2

	// firstKey is the index in KEYS of a batch's first key, behind the receipt.
	firstKey = 2
	// firstValue is the index in ARGV of the first argument behind the rules.
	firstValue = 4
	// timesOffset is where an OPERATION has its number of calls.
	timesOffset = 6
)

//go:embed batch.lua
var batchLua string

var batchScript = sync.OnceValue(func() string {
	return count.Script(strings.ReplaceAll(batchLua, "MOVED", "'"+redislink.Moved+"'"),
		map[string]int64{"READ": actionRead, "REWRITE": actionRewrite, "LAST": lastFlag, "SHADOW": shadowFlag, "LATCHED": latchMark},
		map[string]string{"OPERATION": "HBBHHBBId", "REWRITING": "dd", "REWRITTEN_KEY": "Hd", "LATCH": "Bdd", "REPLY": "dH", "EXCEPTION": "HBd", "SIZED": "BIc0"})
})

// A slot is where a transaction stands in its batch.
type slot struct {
	first int32 // the index of its first operation
	rank  int32 // how many equal calls come before it in that operation
}

// A batch is scratch space for one encoding.
type batch struct {
	indexes   []int32 // a hash table of the keys, with one more than each one's index
	keys      []batchKey
	ops, text []byte
	rules     []byte
	recent    []batchRule
	ends      []int
	count.Encoder
}

type batchKey struct {
	request *request
	// The latest call on the key, if an equal one can join its operation, and where that begins.
	latest *Transaction
	offset int
}

// A batchRule is where a rule is in a batch's rules.
type batchRule struct {
	rule        *Rule
	start, stop int
}

var batches = sync.Pool{New: func() any { return new(batch) }}

// encodeBatch appends the script's keys and arguments. now is our estimate of Redis's clock.
func encodeBatch(txs []*Transaction, now int64, appendName func([]byte, *request) []byte, keys []string, args []any) ([]string, []any) {
	b := batches.Get().(*batch)
	defer batches.Put(b)
	operations := 0
	for _, tx := range txs {
		operations += len(tx.ops)
	}
	b.indexes = append(b.indexes[:0], make([]int32, 2<<bits.Len(uint(operations)))...)
	b.keys, b.ops, b.rules, b.recent = b.keys[:0], b.ops[:0], b.rules[:0], b.recent[:0]
	defer func() { clear(b.keys) }()

	args = append(args, nil, nil)
	first, next := len(args)-2, int32(0)
	for _, tx := range txs {
		for i := range tx.ops {
			tx.ops[i].key = b.indexOf(&tx.ops[i].request)
		}
		if b.join(tx) {
			continue
		}
		if tx.slot = (slot{first: next}); tx.kind == rewriting {
			args, next = b.appendRewrite(tx, args, first), next+1
			continue
		}
		for i := range tx.ops {
			b.appendOperation(tx, i, now)
		}
		next += int32(len(tx.ops))
	}

	// All the strings are parts of one, to save allocations.
	b.text, b.ends = append(append(b.text[:0], b.ops...), b.rules...), b.ends[:0]
	for _, k := range b.keys {
		b.text = appendName(b.text, k.request)
		b.ends = append(b.ends, len(b.text))
	}
	all, start := string(b.text), len(b.ops)+len(b.rules)
	texts := &[...]string{all[:len(b.ops)], all[len(b.ops):start]}
	args[first], args[first+1] = &texts[0], &texts[1] // go-redis writes a *string like a string
	for _, end := range b.ends {
		keys, start = append(keys, all[start:end]), end
	}
	return keys, args
}

// indexOf numbers the distinct keys. An ID is a hash already, and a map would take
// longer to clear than a small batch to encode.
func (b *batch) indexOf(r *request) int32 {
	for at := shortID(r.id); ; at++ {
		index := &b.indexes[at&uint64(len(b.indexes)-1)]
		if *index == 0 {
			b.keys = append(b.keys, batchKey{request: r})
			*index = int32(len(b.keys))
		}
		if b.keys[*index-1].request.id == r.id {
			return *index - 1
		}
	}
}

// join adds a call to the operation of an equal one before it, so that a hot key costs Redis one.
func (b *batch) join(tx *Transaction) bool {
	op := &tx.ops[0]
	k := &b.keys[op.key]
	joinable := tx.kind == taking && len(tx.ops) == 1 && op.hold == nil && op.Cost > 0 && op.Cost <= count.MaxUnits/batchCalls
	if joinable && k.latest != nil && k.latest.slot.rank+1 < batchCalls {
		if other := &k.latest.ops[0]; other.Cost == op.Cost && other.Reserve == op.Reserve && other.Balance == op.Balance && other.rule.decidesLike(op.rule) {
			tx.slot, k.latest = slot{k.latest.slot.first, k.latest.slot.rank + 1}, tx
			binary.LittleEndian.PutUint16(b.ops[k.offset+timesOffset:], uint16(tx.slot.rank+1))
			return true
		}
	}
	for i := range tx.ops {
		b.keys[tx.ops[i].key].latest = nil
	}
	if joinable {
		k.latest, k.offset = tx, len(b.ops)
	}
	return false
}

// batchCalls is the most calls that one operation stands for.
const batchCalls = 256

func (op *operation) action(kind kind) byte {
	switch {
	case kind == taking && op.hold != nil:
		return count.ActionTopUp
	case kind == taking && op.Reserve:
		return count.ActionReserve
	case kind == taking:
		return count.ActionTake
	case kind != settling:
		return actionRead
	case op.hold != nil && op.hold.Closes:
		return count.ActionClose
	case op.hold != nil:
		return count.ActionReport
	case op.StartAt <= 0, op.CancelledOverage > 0: // a fallback's debt, or overage to take back
		return actionRead
	default:
		return count.ActionSettle
	}
}

func (b *batch) appendOperation(tx *Transaction, i int, now int64) {
	op, start := &tx.ops[i], len(b.ops)
	action, flags := op.action(tx.kind), lastFlag*bit(i == len(tx.ops)-1)+shadowFlag*bit(op.rule.Shadow && tx.kind == taking)
	out := count.AppendCount(count.AppendCount(append(b.ops, 0, 0, action, byte(flags)), int(op.key)+firstKey), 1)
	out = binary.LittleEndian.AppendUint32(append(out, byte(len(op.rule.Limits)), byte(bit(op.Balance != nil))), uint32(b.placeOf(op.rule, now)+1))
	out = count.AppendNumbers(out, op.Cost*bit(tx.kind == taking))
	out = count.AppendOp(out, op.arithmetic(), action)
	binary.LittleEndian.PutUint16(out[start:], uint16(len(out)-start))
	b.ops = out
}

// placeOf returns where the rule begins in the batch's rules. Operations share a recent one
// that is alike, so that the script reads it once.
func (b *batch) placeOf(rule *Rule, now int64) int {
	const remembered = 8
	recent := b.recent[max(len(b.recent)-remembered, 0):]
	for _, r := range recent {
		if r.rule == rule {
			return r.start
		}
	}
	start := len(b.rules)
	b.rules = b.AppendRule(b.rules, rule.terms(), now)
	for _, r := range recent {
		if bytes.Equal(b.rules[r.start:r.stop], b.rules[start:]) {
			b.rules = b.rules[:start]
			return r.start
		}
	}
	b.recent = append(b.recent, batchRule{rule, start, len(b.rules)})
	return start
}

// appendRewrite returns args with the rewrite's values. args[first] is to hold the operations.
func (b *batch) appendRewrite(tx *Transaction, args []any, first int) []any {
	w, start := tx.rewrite, len(b.ops)
	out := count.AppendCount(count.AppendCount(append(b.ops, 0, 0, actionRewrite, lastFlag), len(tx.ops)), firstValue+len(args)-first-2)
	out = count.AppendNumbers(append(out, 0, 0, 0, 0, 0, 0), 0, w.token, w.latchFor)
	for i, k := range w.keys {
		out = count.AppendNumbers(count.AppendCount(out, int(tx.ops[i].key)+firstKey), k.expires)
		args = append(args, k.read, k.next)
	}
	binary.LittleEndian.PutUint16(out[start:], uint16(len(out)-start))
	b.ops = out
	return args
}
