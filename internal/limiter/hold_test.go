package limiter

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

// A testMeter is the owner of a hold, without a pool's locks and clocks.
type testMeter struct {
	owner int64
	count.Totals
	basis count.Basis
}

func (m *testMeter) operation(rule *Rule, cost int64) operation {
	op := newTestOp(rule, "key", cost)
	op.hold = &holding{Holding: count.Holding{Report: count.Report{Owner: m.owner, Totals: m.Totals, Basis: m.basis}}}
	return op
}

func (m *testMeter) topUp(d *deploy, rule *Rule, least, most int64) operation {
	op := m.operation(rule, least)
	op.Most = most
	if op = d.run(taking, op); op.Charged {
		m.Taken += op.Taken
	}
	m.basis = op.hold.View.Basis
	return op
}

func (m *testMeter) spend(units int64) { m.Released, m.Spent = m.Released+units, m.Spent+units }

// report returns the operation, which may be sent again.
func (m *testMeter) report(d *deploy, rule *Rule, closes bool) operation {
	op := m.operation(rule, 0)
	op.Usage, op.hold.Closes = nil, closes
	sent := op
	sent.hold = new(*op.hold)
	if m.basis = d.run(settling, op).hold.View.Basis; closes {
		*m = testMeter{owner: m.owner + 100}
	}
	return sent
}

func TestAReportIsHarmlessToRepeatOrToOvertake(t *testing.T) {
	eachPair(t, 3, func(t *testing.T, d *deploy, algorithm, repeats count.Algorithm) {
		rule, m := version(algorithm, count.Limit{Count: 100, Per: 1000 * time.Hour}), &testMeter{owner: 1}
		expect.Equal(t, "taken", m.topUp(d, rule, 1, 4000).Taken, 100)
		m.spend(10)
		first := m.report(d, rule, false)
		m.spend(5)
		m.Released += 35
		second := m.report(d, rule, false)
		for range repeats {
			d.run(settling, first)
			d.run(settling, second)
		}
		expect.Equal(t, "spent and held", d.usage(rule).Used, 65)
		m.spend(1)
		last := m.report(d, rule, true)
		for range repeats {
			d.run(settling, second)
			d.run(settling, last)
		}
		expect.Equal(t, "spent", d.usage(rule).Used, 16)
	})
}

func TestTheUnspentUnitsOfADeadOwnerComeBackWithinAMinute(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule, m := billed(100, day), &testMeter{owner: 1}
		m.topUp(d, rule, 1, 90)
		m.spend(10)
		m.report(d, rule, false)
		d.reserve(rule, 5)
		d.sleep(40 * time.Second)
		expect.Equal(t, "during the lease", d.take(rule, 20).Status, count.Held)
		d.sleep(20 * time.Second)
		expect.Equal(t, "spent, and the outcome limit's reservation", d.usage(rule).Used, 15)

		// The owner was only cut off.
		d.sleep(time.Hour)
		m.spend(7)
		m.report(d, rule, true)
		expect.Equal(t, "with its last report", d.usage(rule).Used, 22)
	})
}

func TestHeldUnitsCountForAsLongAsTheyAreHeld(t *testing.T) {
	eachPair(t, 3, func(t *testing.T, d *deploy, algorithm, windows count.Algorithm) {
		rule, m := version(algorithm, count.Limit{Count: 100, Per: time.Second}), &testMeter{owner: 1}
		m.topUp(d, rule, 1, 100)
		d.sleep(time.Duration(windows+1) * 2 * time.Second)
		expect.Equal(t, "another owner", (&testMeter{owner: 2}).topUp(d, rule, 1, 100).Status, count.Held)
	})
}

func TestUnitsThatAreReportedLateBelongToTheirPeriod(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule, m := version(count.FixedWindow, count.Limit{Count: 100, Calendar: count.CalendarHour}), &testMeter{owner: 1}
		d.adjust(rule, count.Granting, 20)
		d.adjust(rule, count.GrantingUntilUsed, 500)
		d.take(rule, 70)
		d.sleepUntil(d.time().Truncate(time.Hour).Add(time.Hour - time.Second))
		m.topUp(d, rule, 1, 200)
		m.spend(80) // 30 of the count, 20 that end, and 30 that last
		d.sleep(2 * time.Second)
		d.take(rule, 3)
		m.report(d, rule, true)
		u := d.usage(rule)
		expect.Equal(t, "used and granted", [2]int64{u.Used, u.Granted}, [2]int64{3, 470})
	})
}

// Several owners, among plain calls, on any rule. With one period the sum is known too.
func TestStoresAgreeOnHolds(t *testing.T) {
	eachLua(t, 40, func(t *testing.T, client *luaServer, seed uint64) {
		r := rand.New(rand.NewPCG(seed, 14))
		lua, prefix := luaWorld(t, client)
		all := agreeing(t, seed, memoryWorld(t), textWorld(t), lua)
		d := &deploy{now: startOfTests, apply: func(now int64, batch []*Transaction) {
			before, sent := client.Get(t.Context(), prefix+batch[0].ops[0].id.String()).Val(), cloneBatch(batch)[0]
			if all(now, batch); len(sent.ops) == 1 {
				wantStored(t, client, prefix, now, before, sent)
			}
		}}
		rule, exact := randomQuota(r, "rule", 0, d.now), seed%2 == 0
		if rule.Algorithm, rule.Ban, rule.Shadow = min(rule.Algorithm, count.TokenBucket), 0, false; exact {
			rule = billed(pick[int64](r, 0, 40, 300), 100*day)
		}
		meters := []*testMeter{{owner: 1}, {owner: 2}, {owner: 3}}
		var sent []operation
		var spent, granted int64
		for step := range 70 {
			d.now += pick(r, 0, 1, r.Int64N(count.OneSecond), r.Int64N(20*count.OneSecond), r.Int64N(count.OneHour)*bit(r.IntN(6) == 0))
			switch m, n := pick(r, meters...), r.IntN(12); {
			case n < 4:
				m.topUp(d, rule, pick[int64](r, 1, 1, 3), pick[int64](r, 3, 8, 100))
			case n < 8:
				units := r.Int64N(m.Taken - m.Released + 1)
				m.spend(units)
				spent, m.Released = spent+units, m.Released+r.Int64N(m.Taken-m.Released+1)
				sent = append(sent, m.report(d, rule, n == 7))
			case n == 8 && len(sent) > 0:
				d.run(settling, cloneBatch([]*Transaction{{ops: []operation{pick(r, sent...)}}})[0].ops[0])
			case n == 9 && rule.terms().TakesGrants(rule.terms().Longest()):
				d.apply(d.now, []*Transaction{adjustTx(rule, "key", strconv.Itoa(step), pick(r, count.Granting, count.GrantingUntilUsed), 15)})
				granted += 15
			default:
				spent += 2 * bit(d.take(rule, 2).Charged)
			}
		}
		for _, m := range slices.Backward(meters) {
			m.report(d, rule, true)
		}
		if u := d.usage(rule); exact && u.Used != spent {
			t.Fatalf("seed %d: %+v after %d were spent and %d granted", seed, u, spent, granted)
		}
	})
}
