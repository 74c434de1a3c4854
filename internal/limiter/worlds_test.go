package limiter

import (
	_ "embed"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

//go:embed testdata/clock.lua
var clockLua string

// Not a round number, so that a lost digit shows.
const startOfTests = 1_798_217_123_456_789

// A world applies a batch of transactions at a given time. It leaves them in the order in
// which they took effect.
type world func(now int64, batch []*Transaction)

func memoryWorld(t *testing.T) world {
	t.Helper()
	var clock int64
	store := NewMemoryStore(MemoryOptions{Now: func() time.Time { return time.UnixMicro(clock) }})
	return func(now int64, batch []*Transaction) {
		clock = now
		for _, tx := range batch {
			if err := store.Apply(t.Context(), tx); err != nil {
				t.Fatal(err)
			}
		}
	}
}

// textWorld is a user's own store: every state passes through its encoding.
func textWorld(t *testing.T) world {
	t.Helper()
	values, expiries := map[string]string{}, map[string]int64{}
	return func(now int64, batch []*Transaction) {
		for _, tx := range batch {
			var read []string
			for _, key := range tx.Keys() {
				if expiries[key] <= now {
					delete(values, key)
				}
				read = append(read, values[key])
			}
			writes, err := tx.Run(time.UnixMicro(now), read)
			if err != nil {
				t.Fatalf("%v in %q", err, read)
			}
			for _, w := range writes {
				values[w.Key], expiries[w.Key] = w.Value, now+w.TTL.Microseconds()
			}
		}
	}
}

func scriptThatLeavesAll() string {
	return strings.Replace(batchScript(), "pcall(change,", "pcall(function() end,", 1)
}

// A luaServer is a Redis, and the script that it is to run.
type luaServer struct {
	redis.UniversalClient
	applies  bool // or else it leaves every operation to Go
	script   *redis.Script
	rewrites int // so far
}

func newLuaServer(t testing.TB, name string, applies bool) *luaServer {
	t.Helper()
	script := map[bool]string{true: batchScript(), false: scriptThatLeavesAll()}[applies]
	return &luaServer{
		UniversalClient: redistest.Shared(t, name).Client(t), applies: applies,
		script: redis.NewScript(clockLua + script + "return run(tonumber(ARGV[1]), redis.call('MGET', unpack(KEYS)))"),
	}
}

// runScript sends a batch to Redis at a given time, and returns the rewrites that it needs.
func runScript(t *testing.T, client *luaServer, prefix string, now int64, batch []*Transaction) (rewrites []*rewrite, left []*Transaction, _ error) {
	t.Helper()
	name := func(out []byte, r *request) []byte { return r.id.Append(append(out, prefix...)) }
	keys, args := encodeBatch(batch, now, name, []string{prefix}, []any{strconv.FormatInt(now, 10)})
	text, err := client.script.Run(t.Context(), client, keys, args...).Text()
	if err != nil {
		return nil, nil, err
	}
	var r reply
	r.load(batch, text)
	for _, tx := range batch {
		if _, applied := r.applied(tx, 0); !applied || slices.ContainsFunc(r.exceptions[tx.slot.first:][:len(tx.ops)], func(e exception) bool { return e.found && !e.applied }) {
			left = append(left, tx)
		}
	}
	_, rewrites, err = decodeBatch(batch, text)
	return rewrites, left, err
}

// runLua decides a batch as a RedisStore does. Its error fails the whole batch.
func runLua(t *testing.T, client *luaServer, prefix string, now int64, batch []*Transaction) error {
	t.Helper()
	rewrites, left, err := runScript(t, client, prefix, now, batch)
	for _, w := range rewrites {
		client.rewrites++
		if _, _, err := runScript(t, client, prefix, now, []*Transaction{w.attempt()}); err != nil || !w.written {
			return fmt.Errorf("the rewrite failed: %w", err)
		}
	}
	for _, tx := range batch {
		for i := range tx.ops {
			if op := &tx.ops[i]; op.again {
				op.again = false
				alone := &Transaction{kind: taking, ops: []operation{*op}}
				err = errors.Join(err, runLua(t, client, prefix, now, []*Transaction{alone}))
				*op = alone.ops[0]
			}
		}
	}
	copy(batch, append(slices.DeleteFunc(slices.Clone(batch), func(tx *Transaction) bool { return slices.Contains(left, tx) }), left...))
	return err
}

// luaWorld returns the world, and the prefix that a key's id follows in Redis.
func luaWorld(t *testing.T, client *luaServer) (world, string) {
	t.Helper()
	prefix := "{" + redistest.Namespace(t) + "}"
	return func(now int64, batch []*Transaction) {
		if err := runLua(t, client, prefix, now, batch); err != nil {
			t.Fatal(err)
		}
		for _, tx := range batch {
			if tx.err != nil {
				t.Fatalf("%v, under %+v", tx.err, *tx.ops[0].rule)
			}
		}
	}, prefix
}

// eachLua runs f on miniredis, whose Lua is slow, and at full length on Redis.
// On each it runs with the script applying what it can, and with rewrites alone.
func eachLua(t *testing.T, seeds uint64, f func(t *testing.T, client *luaServer, seed uint64)) {
	t.Helper()
	onMiniredis := min(4, seeds)
	if seeds > 4 { // a smaller number counts a test's cases
		onMiniredis, seeds = expect.Rounds(2, onMiniredis), expect.Rounds(seeds/3, seeds)
	}
	for name, seeds := range map[string]uint64{"miniredis": onMiniredis, "redis": seeds} {
		for path, applies := range map[string]bool{"script": true, "rewrites": false} {
			t.Run(name+"/"+path, func(t *testing.T) {
				client := newLuaServer(t, name, applies)
				for seed := range seeds {
					f(t, client, seed)
				}
			})
		}
	}
}

func newTestOp(rule *Rule, key string, cost int64) operation {
	return operation{
		request: request{rule: rule, id: keyhash.Sum(rule.Scope, rule.Name, key), Request: count.Request{Cost: cost}},
		outcome: outcome{Outcome: count.Outcome{Usage: make([]count.Usage, len(rule.Limits))}},
	}
}

func cloneBatch(batch []*Transaction) []*Transaction {
	clones := make([]*Transaction, len(batch))
	for i, tx := range batch {
		clones[i] = &Transaction{kind: tx.kind, change: tx.change, ops: slices.Clone(tx.ops)}
		for j := range tx.ops {
			clones[i].ops[j].Usage = make([]count.Usage, len(tx.ops[j].Usage))
			if h := tx.ops[j].hold; h != nil {
				clones[i].ops[j].hold = new(*h)
			}
		}
	}
	return clones
}

// agreeing applies a batch to every world, and fails if their outcomes differ. The last
// world chooses the order.
func agreeing(t *testing.T, seed uint64, worlds ...world) world {
	t.Helper()
	outcome := func(op *operation) string {
		text := fmt.Sprintf("status %d charged %v start %d delay %v usage %v", op.Status, op.Charged, op.StartAt, op.Delay, op.Usage)
		if len(op.Usage) == 0 {
			text = ""
		}
		if op.hold != nil {
			text += fmt.Sprintf(" taken %d view %+v", op.Taken*bit(op.Charged), op.hold.View)
		}
		if st := op.Statement; st != nil && op.Charged {
			text += fmt.Sprint(" overage ", st.Overage, " in ", st.Period)
		}
		return text + fmt.Sprint(" moved ", op.Moved)
	}
	last := len(worlds) - 1
	return func(now int64, batch []*Transaction) {
		t.Helper()
		sent, ordered := cloneBatch(batch), slices.Clone(batch)
		worlds[last](now, ordered)
		for w, other := range worlds[:last] {
			copied := cloneBatch(sent)
			for _, tx := range ordered {
				other(now, copied[slices.Index(batch, tx):][:1])
			}
			for i, tx := range batch {
				for j := range tx.ops {
					if got, want := outcome(&tx.ops[j]), outcome(&copied[i].ops[j]); got != want {
						op := &tx.ops[j]
						t.Fatalf("seed %d, at %d, kind %d, call %d of %d, rule %+v, cost %d:\n got %s\nbut world %d has %s", seed, now, tx.kind, i+1, len(batch), *op.rule, op.Cost, got, w, want)
					}
				}
			}
		}
	}
}

// applyAsSent applies a batch in parts that the link could have made of it. Settlements
// come first, and a call with a shadow rule beside others travels alone, since the two may
// be decided at different moments.
func applyAsSent(apply world, now int64, batch []*Transaction) {
	var shared, alone []*Transaction
	for _, tx := range batch {
		switch {
		case tx.kind == settling:
			shared = slices.Insert(shared, 0, tx)
		case len(tx.ops) > 1 && slices.ContainsFunc(tx.ops, func(op operation) bool { return op.rule.Shadow }),
			// It is described as its batch has left the key, less the later calls' units.
			slices.ContainsFunc(tx.ops, func(op operation) bool { return op.Cost == 0 || op.hold != nil || op.rule.terms().Exempt() > 0 }):
			alone = append(alone, tx)
		default:
			shared = append(shared, tx)
		}
	}
	if len(shared) > 0 {
		apply(now, shared)
	}
	for _, tx := range alone {
		apply(now, []*Transaction{tx})
	}
}
