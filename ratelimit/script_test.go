package ratelimit

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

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
	var got, want, was state
	expect.NoError(t, errors.Join(got.decode(client.Get(t.Context(), key).Val(), now), want.decode(writes[0].Value, now), was.decode(before, now)))
	if string(got.encode(nil, 0)) != string(want.encode(nil, 0)) {
		got.refresh(rule, now, false) // the script may have kept what has ended
		want.refresh(rule, now, false)
	}
	if string(got.encode(nil, 0)) != string(want.encode(nil, 0)) {
		t.Fatalf("at %d, kind %d, %+v under %+v\nfrom %+v %+v\n got %+v %+v\nwant %+v %+v", now, tx.kind, tx.ops[0], *rule, was, was.grants, got, got.grants, want, want.grants)
	}
	if lasts := duration(expiry - now); lasts < writes[0].TTL && want.grants == nil {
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
				rule = &Rule{Name: "rule", Algorithm: Algorithm(seed % 4)}
				for _, per := range []time.Duration{1001 * time.Millisecond, 7001 * time.Millisecond}[:1+r.IntN(2)] {
					rule.Limits = append(rule.Limits, Limit{Per: per, Count: unit * pick[int64](r, 7, 30, 200)})
				}
			}
			now += pick(r, -5, 0, 1, r.Int64N(20_000), r.Int64N(100_000), r.Int64N(100_000), r.Int64N(900_000))
			tx := takeTx(rule, unit*pick[int64](r, 1, 1, 2, 7))
			if tx.ops[0].reserve = r.IntN(3) == 0; len(open) > 0 && r.IntN(3) == 0 {
				n := len(open) - 1 - r.IntN(min(len(open), 4))
				tx = &Transaction{kind: settling, ops: []operation{open[n].settlement(pick(r, 0, unit, 3*unit, unreserve))}}
				open = slices.Delete(open, n, n+1)
			}
			before, sent := client.Get(t.Context(), prefix+tx.ops[0].id.String()).Val(), cloneBatch([]*Transaction{tx})[0]
			if apply(now, []*Transaction{tx}); tx.ops[0].charged {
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
		rule := &Rule{Name: "rule", Algorithm: Algorithm(seed), Limits: []Limit{{Count: 5, Per: time.Minute}}}
		var charged int64
		for range 3 {
			var batch []*Transaction
			for range 3 {
				batch = append(batch, &Transaction{kind: taking, ops: []operation{newTestOp(rule, "key", 1)}})
			}
			apply(startOfTests, batch)
			for _, tx := range batch {
				charged += bit(tx.ops[0].charged)
			}
		}
		if want := []int64{5, 5, 5, 1}[seed]; charged != want {
			t.Errorf("algorithm %d admitted %d, want %d", seed, charged, want)
		}
	})
}

// What calls do all day takes one round trip: nothing of it is left to a rewrite.
func TestTheScriptServesEveryAlgorithmAndPeriod(t *testing.T) {
	month, minute := Limit{Count: 20, Calendar: CalendarMonth, Location: zone("Europe/Berlin")}, Limit{Count: 20, Per: time.Minute}
	rules := map[string]*Rule{
		"fixed": version(FixedWindow, minute), "sliding": version(SlidingWindow, minute), "token": version(TokenBucket, minute),
		"month": version(FixedWindow, month), "billing": billed(20, day), "mixed": version(SlidingWindow, month, Limit{Count: 50, Per: time.Second}),
		"grants": version(FixedWindow, month), "changed": version(FixedWindow, minute),
	}
	for _, name := range []string{"miniredis", "redis"} {
		for kind, rule := range rules {
			t.Run(name+"/"+kind, func(t *testing.T) {
				client := newLuaServer(t, name, true)
				d := newDeploy(t, client, 0)
				switch kind {
				case "grants":
					d.adjust(rule, grantingUntilUsed, 10)
				case "changed":
					d.take(version(TokenBucket, Limit{Count: 50, Per: time.Hour}), 1)
					d.take(rule, 1)
				}
				client.rewrites = 0
				refused, meter := 0, &testMeter{owner: 1}
				for i := range 24 {
					d.sleep(100 * time.Millisecond)
					reserved := d.reserve(rule, 2)
					if refused += int(bit(!d.take(rule, 1).charged)); reserved.charged {
						d.settle(reserved, int64(i%2))
					}
					if meter.topUp(d, rule, 1, 2).charged {
						meter.spend(1)
						meter.report(d, rule, true)
					}
				}
				raised := *rule
				raised.Limits = slices.Clone(rule.Limits)
				raised.Limits[0].Count = 100
				expect.Equal(t, "charged under a raised count", d.take(&raised, 1).charged, true)
				expect.Equal(t, "some were refused", refused > 0, true)
				expect.Equal(t, "rewrites", client.rewrites, 0)
			})
		}
	}
}

// Even where Go would have refused the call, or cannot read the key, it has been charged.
func TestTheScriptsVerdictStands(t *testing.T) {
	rule := version(FixedWindow, Limit{Count: 3, Per: time.Minute})
	var over state
	over.refresh(rule, startOfTests, true)
	over.counters[0].add(startOfTests, 9, false)
	head, value := string(appendCount(appendNumbers(nil, startOfTests), 0)), over.encode(nil, 0)
	unreadable := string(appendNumbers(value[:len(value)-8:len(value)-8], -1))
	for _, reply := range []string{head + string(value), head + unreadable} {
		tx := takeTx(rule, 1)
		_, rewrites, err := decodeBatch([]*Transaction{tx}, reply)
		if err != nil || tx.err != nil || !tx.ops[0].charged || len(rewrites) > 0 {
			t.Errorf("%q gave %+v, %v", reply, tx.ops[0], err)
		}
	}
	for _, reply := range []string{"", head, head + string(value[:30]), head + string(value) + "x"} {
		if _, _, err := decodeBatch([]*Transaction{takeTx(rule, 1)}, reply); !errors.Is(err, errMalformed) {
			t.Errorf("the malformed reply %q gave %v", reply, err)
		}
	}
}
