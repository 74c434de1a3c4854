package limiter

import (
	"crypto/rand"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func adjustTx(rule *Rule, key, id string, kind count.Change, units int64) *Transaction {
	op := newTestOp(rule, key, 1)
	return newAdjustment(&count.Adjustment{Change: kind, Units: units}, op, key, id)
}

// adjust returns how many units took effect.
func (d *deploy) adjust(rule *Rule, kind count.Change, units int64) int64 {
	tx := adjustTx(rule, "key", rand.Text(), kind, units)
	d.apply(d.now, []*Transaction{tx})
	return tx.ops[0].Moved
}

// unknowing returns the rule as an operator has it, without the count and the end.
func unknowing() *Rule {
	return version(count.FixedWindow, count.Limit{Count: count.MaxUnits, ResetsAt: time.Unix(0, 0)})
}

func TestAGrantOutlastsAPlanChange(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		d.take(billed(1000, day), 900)
		d.adjust(unknowing(), count.GrantingUntilUsed, 50)
		expect.Equal(t, "after a downgrade", d.take(billed(100, day), 20).Usage[0].Remaining, 30)
		expect.Equal(t, "after an upgrade", d.usage(billed(1000, day)).Remaining, 130)
	})
}

func TestAChargeWithoutTheCountFallsOnGrantsAtTheNextCall(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		d.adjust(unknowing(), count.Granting, 50)
		d.adjust(unknowing(), count.Charging, 130)
		u := d.take(billed(100, day), 1).Usage[0]
		expect.Equal(t, "used and granted", [2]int64{u.Used, u.Granted}, [2]int64{131, 19})
		d.sleep(day)
		expect.Equal(t, "granted in the next period", d.usage(billed(100, 2*day)).Granted, 0)
	})
}

func TestAGrantAfterThePeriodsEndIsForTheNextOne(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		d.take(billed(5, day), 5)
		d.adjust(unknowing(), count.Granting, 100)
		d.sleep(2 * day)
		d.adjust(unknowing(), count.Granting, 7)
		expect.Equal(t, "while overdue", d.usage(billed(5, day)).Granted, 107)
		expect.Equal(t, "after the renewal", d.take(billed(5, 3*day), 1).Usage[0].Granted, 7)
		d.sleep(2 * day)
		expect.Equal(t, "after the next", d.usage(billed(5, 5*day)).Granted, 0)
	})
}

func TestAGrantEndsWithTheWindowThatOpensAfterIt(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule := version(count.FixedWindow, count.Limit{Count: 5, Per: time.Hour})
		d.adjust(rule, count.Granting, 7)
		d.sleep(50 * time.Minute)
		d.take(rule, 6)
		d.sleep(50 * time.Minute)
		expect.Equal(t, "in the window", d.usage(rule).Granted, 6)
		d.sleep(10 * time.Minute)
		expect.Equal(t, "after it", d.usage(rule).Granted, 0)
	})
}

func TestAVersionWithAShorterLimitEndsNoGrant(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		minute := count.Limit{Count: 5, Per: time.Minute}
		rule := version(count.FixedWindow, minute, count.Limit{Count: 50, Calendar: count.CalendarMonth})
		d.adjust(rule, count.Granting, 7)
		for range 3 {
			d.take(version(count.FixedWindow, minute), 1)
			d.sleep(time.Hour)
		}
		expect.Equal(t, "granted", d.usage(rule).Granted, 7)
	})
}

func TestACallDoesNotQueueBeyondItsGrant(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule := version(count.FixedWindow, count.Limit{Count: 10, Per: 30 * time.Minute}, count.Limit{Count: 1, Calendar: count.CalendarHour})
		rule.Wait = time.Hour
		d.adjust(rule, count.Granting, 100)
		d.take(rule, 10)
		op := newTestOp(rule, "key", 10)
		op.WaitBudget = count.OneHour
		expect.Equal(t, "status", d.run(taking, op).Status, count.Limited)
	})
}

func TestACallWaitsForAReservedGrant(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule := billed(0, day)
		d.adjust(rule, count.GrantingUntilUsed, 10)
		running := d.reserve(rule, 10)
		expect.Equal(t, "while it is reserved", d.take(rule, 4).Status, count.Held)
		expect.Equal(t, "refunded of a reservation", d.adjust(rule, count.Refunding, 10), 0)
		d.settle(running, 7)
		expect.Equal(t, "once it is spent", d.take(rule, 4).Status, count.TooCostly)
	})
}

func TestAdjustmentsReachTheLongestLimitOfBothVersions(t *testing.T) {
	eachPair(t, 3, func(t *testing.T, d *deploy, from, to count.Algorithm) {
		a := version(from, count.Limit{Count: 50, Per: time.Minute}, count.Limit{Count: 50, Per: day})
		b := version(to, count.Limit{Count: 50, Per: 2 * time.Minute}, count.Limit{Count: 50, Per: 2 * day})
		d.take(a, 5)
		d.adjust(b, count.Charging, 20)
		d.adjust(b, count.Refunding, 3)
		for _, rule := range []*Rule{a, b} {
			usage := d.take(rule, 0).Usage
			expect.Equal(t, "used", [2]int64{usage[0].Used, usage[1].Used}, [2]int64{5, 22})
		}
	})
}

func TestAnIDIsRememberedFor90Days(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule := version(count.FixedWindow, count.Limit{Count: 5, Calendar: count.CalendarDay})
		for i, pause := range []time.Duration{0, 90*day - time.Second, time.Second} {
			d.sleep(pause)
			d.apply(d.now, []*Transaction{adjustTx(rule, "key", "id", count.GrantingUntilUsed, 7)})
			expect.Equal(t, "granted", d.usage(rule).Granted, []int64{7, 7, 14}[i])
		}
	})
}

func TestGrantsStopAtTheirMaximum(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule := billed(count.MaxUnits-1, day)
		d.adjust(rule, count.Granting, count.MaxUnits-3)
		expect.Equal(t, "granted", d.adjust(rule, count.GrantingUntilUsed, 10), 3)
		expect.Equal(t, "remaining", d.take(rule, 2*count.MaxUnits-2).Usage[0].Remaining, 1)
	})
}

func TestARaisedCountRestoresNoGrant(t *testing.T) {
	for name, n := range map[string]int64{"far above": 1e6, "filled exactly": 1100, "straddled": 1050} {
		t.Run(name, func(t *testing.T) {
			eachStore(t, func(t *testing.T, d *deploy) {
				d.adjust(unknowing(), count.GrantingUntilUsed, 600)
				d.take(billed(1000, day), 1500)
				raised := billed(n, day)
				for range 6 {
					d.settle(d.reserve(raised, 100), 1)
				}
				d.settle(d.take(raised, 10), 0)
				expect.Equal(t, "granted", d.usage(raised).Granted, 100)
				crossing := d.reserve(raised, 40)
				d.sleep(day)
				d.take(billed(n, 2*day), 1)
				d.settle(crossing, 0)
				expect.Equal(t, "granted in the next period", d.usage(raised).Granted, 100)
			})
		})
	}
}

func TestAReservedGrantComesBackAcrossAPlanChange(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		small, large := billed(1000, day), billed(5000, day)
		d.adjust(unknowing(), count.GrantingUntilUsed, 500)
		d.take(small, 1000)
		stream := d.reserve(small, 400)
		d.settle(d.reserve(large, 100), 0)
		expect.Equal(t, "granted while it runs", d.usage(large).Granted, 100)
		d.settle(stream, 390)
		expect.Equal(t, "granted after an upgrade", d.usage(large).Granted, 110)
	})
	eachStore(t, func(t *testing.T, d *deploy) {
		small, large := billed(1000, day), billed(5000, day)
		d.adjust(unknowing(), count.GrantingUntilUsed, 500)
		d.take(large, 950)
		before, after := d.reserve(large, 100), d.reserve(small, 100)
		d.settle(before, 0)
		d.settle(after, 60)
		expect.Equal(t, "granted after a downgrade", d.usage(small).Granted, 440)
	})
}

func TestARefundLeavesAnOldReservation(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule := billed(1000, day)
		d.take(rule, 50)
		stream := d.reserve(rule, 900)
		d.sleep(time.Hour)
		expect.Equal(t, "refunded", d.adjust(rule, count.Refunding, 1000), 50)
		d.settle(stream, 40)
		expect.Equal(t, "used", d.usage(rule).Used, 40)
	})
}

func TestAChargeFallsOnGrantsThoughNoCallFollowsInItsPeriod(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		d.take(billed(1000, day), 900)
		d.adjust(unknowing(), count.GrantingUntilUsed, 500)
		d.adjust(unknowing(), count.Granting, 50)
		d.adjust(unknowing(), count.Charging, 400)
		d.sleep(day)
		expect.Equal(t, "by the next period's count", d.take(billed(1000, 2*day), 1000).Usage[0].Granted, 250)
		d.adjust(unknowing(), count.Charging, 200)
		d.sleep(day)
		expect.Equal(t, "by the last known count", d.take(billed(5000, 3*day), 1).Usage[0].Granted, 50)
	})
}

func TestAResetReturnsAReservedGrant(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule := billed(1000, day)
		d.adjust(rule, count.GrantingUntilUsed, 500)
		d.take(rule, 1100)
		stream := d.reserve(rule, 400)
		d.sleep(time.Hour)
		d.run(resetting, newTestOp(rule, "key", 1))
		d.settle(stream, 10)
		expect.Equal(t, "granted", d.usage(rule).Granted, 400)
	})
}

func TestARenewalThatIsOverdueItselfRestoresNoGrant(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		d.adjust(unknowing(), count.GrantingUntilUsed, 10)
		d.take(billed(5, day), 12)
		d.sleep(3 * day)
		expect.Equal(t, "remaining", d.take(billed(5, 2*day), 1).Usage[0].Remaining, 7)
	})
}

func TestAKeyLastsAsLongAsItsGrants(t *testing.T) {
	daily, now := version(count.FixedWindow, count.Limit{Count: 5, Calendar: count.CalendarDay}), time.UnixMicro(startOfTests)
	eachLua(t, 1, func(t *testing.T, client *luaServer, _ uint64) {
		for _, c := range []struct {
			rule *Rule
			kind count.Change
			want time.Duration
		}{
			{daily, count.Granting, now.Truncate(day).Add(day).Sub(now)},
			{billed(5, day), count.Granting, billed(5, 401*day).Limits[0].ResetsAt.Sub(now)},
			{unknowing(), count.Granting, 400 * day},
			{daily, count.GrantingUntilUsed, count.MaxSpan},
		} {
			writes, err := adjustTx(c.rule, "key", "id", c.kind, 7).Run(now, []string{"", ""})
			expect.NoError(t, err)
			expect.Equal(t, "the life in Go", writes[0].TTL, c.want)

			lua, prefix := luaWorld(t, client)
			tx := adjustTx(c.rule, "key", "id", c.kind, 7)
			lua(startOfTests, []*Transaction{tx})
			end, err := client.HGet(t.Context(), prefix, prefix+tx.ops[0].id.String()).Float64()
			expect.NoError(t, err)
			expect.Equal(t, "the life in Lua", (duration(int64(end)-startOfTests)-c.want).Abs() < time.Second, true)
		}
	})
}
