package limiter

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

// wantStored fails unless Redis has what Go makes of tx and the value before it. Equal
// decisions could hide a wrong entry until a refund meets it.
func wantStored(t *testing.T, client *luaServer, prefix string, now int64, before string, tx *Transaction) {
	t.Helper()
	key, rule := prefix+tx.ops[0].id.String(), tx.ops[0].rule
	expiry, _ := client.HGet(t.Context(), prefix, key).Int64()
	writes, err := cloneBatch([]*Transaction{tx})[0].Run(time.UnixMicro(now), []string{before})
	if expect.NoError(t, err); len(writes) == 0 || writes[0].Value == "" {
		return
	}
	var got, want, was count.State
	expect.NoError(t, errors.Join(got.Decode(client.Get(t.Context(), key).Val(), now), want.Decode(writes[0].Value, now), was.Decode(before, now)))
	if string(got.Encode(nil, 0)) != string(want.Encode(nil, 0)) {
		got.Age(rule.terms(), now) // the script may have kept what has ended
		want.Age(rule.terms(), now)
	}
	if string(got.Encode(nil, 0)) != string(want.Encode(nil, 0)) {
		t.Fatalf("at %d, kind %d, %+v under %+v\nfrom %+v\n got %+v\nwant %+v", now, tx.kind, tx.ops[0], *rule, was, got, want)
	}
	if lasts := duration(expiry - now); lasts < writes[0].TTL && !hasGrants(want.Encode(nil, 0)) {
		t.Fatalf("under %+v the key lasts %v, want %v", *rule, lasts, writes[0].TTL)
	}
}

func TestLuaStoresWhatGoWould(t *testing.T) {
	eachLua(t, 40, func(t *testing.T, client *luaServer, seed uint64) {
		r := rand.New(rand.NewPCG(seed, 6))
		apply, prefix := luaWorld(t, client)
		var rule *Rule
		var open []operation
		now, unit := int64(startOfTests), pick[int64](r, 1, 1, 1e12+1)
		for i := range 90 {
			if i%30 == 0 {
				rule = &Rule{Name: "rule", Algorithm: count.Algorithm(seed % 4)}
				for _, per := range []time.Duration{1001 * time.Millisecond, 7001 * time.Millisecond}[:1+r.IntN(2)] {
					rule.Limits = append(rule.Limits, count.Limit{Per: per, Count: unit * pick[int64](r, 7, 30, 200)})
				}
			}
			now += pick(r, -5, 0, 1, r.Int64N(20_000), r.Int64N(100_000), r.Int64N(100_000), r.Int64N(900_000))
			tx := takeTx(rule, unit*pick[int64](r, 1, 1, 2, 7))
			if tx.ops[0].Reserve = r.IntN(3) == 0; len(open) > 0 && r.IntN(3) == 0 {
				n := len(open) - 1 - r.IntN(min(len(open), 4))
				tx = &Transaction{kind: settling, ops: []operation{open[n].settlement(pick(r, 0, unit, 3*unit, count.Unreserve))}}
				open = slices.Delete(open, n, n+1)
			}
			before, sent := client.Get(t.Context(), prefix+tx.ops[0].id.String()).Val(), cloneBatch([]*Transaction{tx})[0]
			if apply(now, []*Transaction{tx}); tx.ops[0].Charged {
				open = append(open, tx.ops[0])
			}
			wantStored(t, client, prefix, now, before, sent)
		}
	})
}

func TestABatchOfSimpleCallsStopsAtTheLimit(t *testing.T) {
	eachLua(t, 4, func(t *testing.T, client *luaServer, seed uint64) {
		lua, _ := luaWorld(t, client)
		apply := agreeing(t, seed, memoryWorld(t), lua)
		rule := &Rule{Name: "rule", Algorithm: count.Algorithm(seed), Limits: []count.Limit{{Count: 5, Per: time.Minute}}}
		var charged int64
		for range 3 {
			var batch []*Transaction
			for range 3 {
				batch = append(batch, &Transaction{kind: taking, ops: []operation{newTestOp(rule, "key", 1)}})
			}
			apply(startOfTests, batch)
			for _, tx := range batch {
				charged += bit(tx.ops[0].Charged)
			}
		}
		if want := []int64{5, 5, 5, 1}[seed]; charged != want {
			t.Errorf("algorithm %d admitted %d, want %d", seed, charged, want)
		}
	})
}

// What calls do all day takes one round trip: nothing of it is left to a rewrite.
func TestTheScriptServesEveryAlgorithmAndPeriod(t *testing.T) {
	month, minute := count.Limit{Count: 20, Calendar: count.CalendarMonth, Location: zone("Europe/Berlin")}, count.Limit{Count: 20, Per: time.Minute}
	rules := map[string]*Rule{
		"fixed": version(count.FixedWindow, minute), "sliding": version(count.SlidingWindow, minute), "token": version(count.TokenBucket, minute),
		"month": version(count.FixedWindow, month), "billing": billed(20, day), "mixed": version(count.SlidingWindow, month, count.Limit{Count: 50, Per: time.Second}),
		"grants": version(count.FixedWindow, month), "changed": version(count.FixedWindow, minute),
	}
	for _, name := range []string{"miniredis", "redis"} {
		for kind, rule := range rules {
			t.Run(name+"/"+kind, func(t *testing.T) {
				client := newLuaServer(t, name, true)
				d := newDeploy(t, client, 0)
				switch kind {
				case "grants":
					d.adjust(rule, count.GrantingUntilUsed, 10)
				case "changed":
					d.take(version(count.TokenBucket, count.Limit{Count: 50, Per: time.Hour}), 1)
					d.take(rule, 1)
				}
				client.rewrites = 0
				refused, meter := 0, &testMeter{owner: 1}
				for i := range 24 {
					d.sleep(100 * time.Millisecond)
					reserved := d.reserve(rule, 2)
					if refused += int(bit(!d.take(rule, 1).Charged)); reserved.Charged {
						d.settle(reserved, int64(i%2))
					}
					if meter.topUp(d, rule, 1, 2).Charged {
						meter.spend(1)
						meter.report(d, rule, true)
					}
				}
				raised := *rule
				raised.Limits = slices.Clone(rule.Limits)
				raised.Limits[0].Count = 100
				expect.Equal(t, "charged under a raised count", d.take(&raised, 1).Charged, true)
				expect.Equal(t, "some were refused", refused > 0, true)
				expect.Equal(t, "rewrites", client.rewrites, 0)
			})
		}
	}
}

// Even where Go would have refused the call, or cannot read the key, it has been charged.
func TestTheScriptsVerdictStands(t *testing.T) {
	rule := version(count.FixedWindow, count.Limit{Count: 3, Per: time.Minute})
	var over count.State
	extra := newTestOp(rule, "key", 0)
	extra.Final = 9
	over.ApplySettlement(extra.arithmetic(), startOfTests)
	head, value := string(count.AppendCount(count.AppendNumbers(nil, startOfTests), 0)), over.Encode(nil, 0)
	unreadable := string(count.AppendNumbers(value[:len(value)-8:len(value)-8], -1))
	for _, reply := range []string{head + string(value), head + unreadable} {
		tx := takeTx(rule, 1)
		_, rewrites, err := decodeBatch([]*Transaction{tx}, reply)
		if err != nil || tx.err != nil || !tx.ops[0].Charged || len(rewrites) > 0 {
			t.Errorf("%q gave %+v, %v", reply, tx.ops[0], err)
		}
	}
	for _, reply := range []string{"", head, head + string(value[:30]), head + string(value) + "x"} {
		if _, _, err := decodeBatch([]*Transaction{takeTx(rule, 1)}, reply); !errors.Is(err, errMalformed) {
			t.Errorf("the malformed reply %q gave %v", reply, err)
		}
	}
}
