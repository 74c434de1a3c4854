package limiter

import (
	"regexp"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

// These tests go to the bounds that random traffic does not reach.

func takeTx(rule *Rule, cost int64) *Transaction {
	return &Transaction{kind: taking, ops: []operation{newTestOp(rule, "key", cost)}}
}

func TestAKeyKeeps256FreePlaces(t *testing.T) {
	eachLua(t, 1, func(t *testing.T, client *luaServer, _ uint64) {
		lua, prefix := luaWorld(t, client)
		apply := agreeing(t, 0, memoryWorld(t), lua)
		rule := version(count.LeakyBucket, count.Limit{Count: 1, Per: time.Second})
		rule.Wait = time.Hour
		var calls, refunds []*Transaction
		for i := range 260 {
			calls = append(calls, takeTx(rule, 1))
			calls[i].ops[0].WaitBudget = rule.Wait.Microseconds()
		}
		apply(startOfTests, calls)
		for _, tx := range calls[1:] {
			refunds = append(refunds, &Transaction{kind: settling, ops: []operation{tx.ops[0].settlement(0)}})
		}
		apply(startOfTests, refunds)
		expect.Equal(t, "256 free places", endsWithFreePlaces(client.Get(t.Context(), prefix+calls[0].ops[0].id.String()).Val(), 256), true)
		apply(startOfTests, []*Transaction{takeTx(rule, 1)}) // Lua reads them back
	})
}

func TestUseAndWaitsSaturate(t *testing.T) {
	eachLua(t, 3, func(t *testing.T, client *luaServer, algorithm uint64) {
		d := newDeploy(t, client, 0)
		rule := version(count.Algorithm(algorithm), count.Limit{Count: 4, Per: time.Hour})
		for _, op := range []operation{d.reserve(rule, 1), d.reserve(rule, 1), d.reserve(rule, 1)} {
			d.settle(op, count.MaxUnits)
		}
		op := d.take(rule, 1)
		expect.Equal(t, "used", op.Usage[0].Used, 2e15)
		if rule.Algorithm == count.TokenBucket {
			expect.Equal(t, "the wait", op.Delay, 3e15*time.Microsecond)
		}
	})
}

func TestCallsWaitForAReservationForAMinute(t *testing.T) {
	eachLua(t, 1, func(t *testing.T, client *luaServer, _ uint64) {
		d := newDeploy(t, client, 0)
		rule := version(count.FixedWindow, count.Limit{Count: 1, Per: time.Hour})
		rule.Ban = day
		d.reserve(rule, 1)
		d.sleep(time.Minute - time.Microsecond)
		expect.Equal(t, "just before", d.take(rule, 1).Status, count.Held)
		d.now++
		expect.Equal(t, "after a minute", d.take(rule, 1).Status, count.Banned)
		d.now++
		expect.Equal(t, "the ban that is stored", d.take(rule, 1).BanLeft, day-time.Microsecond)
	})
}

// Lua would take an unknown name for a global, and fail only when that line runs.
func TestEveryLuaConstantIsDefined(t *testing.T) {
	code := regexp.MustCompile(`--.*|'[^']*'|\b(KEYS|ARGV)\b`).ReplaceAllString(batchScript(), "")
	expect.Equal(t, "undefined", regexp.MustCompile(`\b[A-Z]\w+`).FindAllString(code, -1), nil)
}
