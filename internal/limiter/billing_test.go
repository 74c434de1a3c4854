package limiter

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

// change applies an adjustment with a new ID, and returns how many units took effect.
func (d *deploy) change(rule *Rule, a count.Adjustment) int64 {
	tx := newAdjustment(&a, newTestOp(rule, "key", 1), "key", strconv.FormatUint(rand.Uint64(), 10))
	d.apply(d.now, []*Transaction{tx})
	return tx.ops[0].Moved
}

func withOverage(rule *Rule, units int64) *Rule {
	rule.Limits[0].Overage = units
	return rule
}

func cycle(n int64, start, end time.Duration) *Rule {
	rule := billed(n, end)
	rule.Limits[0].StartsAt = billed(n, start).Limits[0].ResetsAt
	return rule
}

func TestOverageFollowsTheCountAndTheGrants(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule := withOverage(billed(100, day), 50)
		overage := func(cost int64) int64 { return d.admit(rule, cost, false).Statement.Overage }
		d.adjust(rule, count.Granting, 20)
		expect.Equal(t, "within the count and the grant", overage(115), 0)
		expect.Equal(t, "across their end", overage(15), 10)
		d.adjust(rule, count.GrantingUntilUsed, 10)
		expect.Equal(t, "after a top-up", overage(12), 2)
		u := d.usage(rule)
		expect.Equal(t, "overage, what is left of it, and remaining", []int64{u.Overage, u.OverageLeft, u.Remaining}, []int64{12, 38, 0})
		expect.Equal(t, "past the overage", d.take(rule, 39).Charged, false)

		cancelled := d.admit(rule, 38, false)
		d.settle(cancelled, 0)
		expect.Equal(t, "after a cancelled call", d.usage(rule).Overage, 12)
		d.adjust(rule, count.Refunding, 15)
		u = d.usage(rule)
		expect.Equal(t, "a refund takes overage first, and then restores a grant", []int64{u.Overage, u.Granted}, []int64{0, 3})

		expect.Equal(t, "once more", overage(13), 10)
		rule = withOverage(billed(200, day), 50)
		expect.Equal(t, "an upgrade gives all of its count", d.usage(rule).Remaining, 100)
		d.sleep(day)
		rule = withOverage(billed(200, 2*day), 50)
		expect.Equal(t, "in the next period", []int64{overage(1), d.usage(rule).Overage}, []int64{0, 0})
	})
}

func TestAReservationMakesNoOverageOfAnothersUnits(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule := withOverage(billed(100, day), 1000)
		large := d.reserve(rule, 100)
		expect.Equal(t, "beside the reservation", d.admit(rule, 60, false).Statement.Overage, 0)
		expect.Equal(t, "its own", d.run(settling, large.settlement(70)).Statement.Overage, 30)
	})
}

func TestAnEarlierEndTakesHold(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		yearly, monthly := billed(1200, 365*day), billed(100, 30*day)
		d.take(yearly, 500)
		d.adjust(yearly, count.Granting, 5)
		expect.Equal(t, "the wait", d.take(monthly, 10).Delay.Round(time.Hour), 30*day)
		d.take(yearly, 1) // from a replica that has yet to hear of it
		d.sleep(30 * day)
		expect.Equal(t, "remaining in the next month", d.usage(billed(100, 60*day)).Remaining, 100)
	})
}

func TestALaterStartOpensAPeriodOnce(t *testing.T) {
	for name, end := range map[string]time.Duration{"a later end": 30 * day, "the same end": 14 * day, "an earlier end": 7 * day} {
		t.Run(name, func(t *testing.T) {
			eachStore(t, func(t *testing.T, d *deploy) {
				trial, paid := cycle(1000, -day, 14*day), cycle(5000, 0, end)
				d.adjust(trial, count.Granting, 7)
				d.adjust(trial, count.GrantingUntilUsed, 3)
				running := d.reserve(trial, 800)
				d.sleep(time.Second)
				d.admit(paid, 4000, false)
				d.settle(running, 10)
				expect.Equal(t, "a stale replica's call", d.take(trial, 100).Charged, true)
				expect.Equal(t, "remaining", d.usage(paid).Remaining, 903)
				if end != 14*day {
					d.sleep(14*day - time.Minute)
					d.take(trial, 1)
					expect.Equal(t, "the end", d.usage(trial).PeriodEnd, paid.Limits[0].ResetsAt)
				}
			})
		})
	}
}

func TestAStaleReplicaGoesByTheNewCyclesCount(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		former, upgraded := withOverage(cycle(1000, -day, 14*day), 600), withOverage(cycle(10000, 0, 30*day), 600)
		d.adjust(former, count.GrantingUntilUsed, 5)
		d.sleep(time.Second)
		d.admit(upgraded, 1200, false)
		op := d.admit(former, 500, false)
		expect.Equal(t, "overage, included and granted", []int64{op.Statement.Overage, op.Statement.Included, op.Usage[0].Granted}, []int64{0, 10005, 5})
		op = d.reserve(former, 10)
		expect.Equal(t, "a settlement's overage", d.run(settling, op.settlement(300)).Statement.Overage, 0)
		expect.Equal(t, "remaining", d.usage(upgraded).Remaining, 8005)
		d.sleep(time.Hour)
		expect.Equal(t, "once the former plan seems to be back for good", d.usage(former).Count, 1000)
	})
}

func TestATopUpPaysAWalletsOverdraftFirst(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		overdraw := func(rule *Rule, units int64) { d.settle(d.reserve(rule, 1), units) }
		wallet := billed(0, day)
		d.adjust(wallet, count.GrantingUntilUsed, 1000)
		overdraw(wallet, 2490)
		d.adjust(wallet, count.GrantingUntilUsed, 1000)
		expect.Equal(t, "after too small a top-up", d.usage(wallet).Remaining, 0)
		d.adjust(wallet, count.GrantingUntilUsed, 2000)
		expect.Equal(t, "after a larger one", d.usage(wallet).Remaining, 1510)

		overdraw(wallet, 1610)
		d.sleep(day)
		wallet = billed(0, 2*day)
		expect.Equal(t, "in the next period", d.take(wallet, 1).Charged, false)
		d.adjust(wallet, count.GrantingUntilUsed, 300)
		expect.Equal(t, "the debt outlasts its period", d.usage(wallet).Remaining, 200)

		running := d.reserve(wallet, 1)
		d.settle(d.reserve(wallet, 199), 199)
		d.sleep(day)
		wallet = billed(0, 3*day)
		d.settle(running, 1)
		d.take(wallet, 1)
		late := newTestOp(wallet, "key", 0) // as RecordUsage does
		late.StartAt = 1
		d.settle(late, 40)
		d.adjust(wallet, count.GrantingUntilUsed, 240)
		expect.Equal(t, "overdrawn with no grant in its period", d.usage(wallet).Remaining, 200)

		plan := billed(100, 3*day)
		overdraw(plan, 500)
		d.adjust(plan, count.GrantingUntilUsed, 50)
		expect.Equal(t, "on a plan, a top-up is all for new use", d.usage(plan).Remaining, 50)
	})
}

func TestAddingAStartResetsNothing(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		d.take(billed(10, day), 4)
		expect.Equal(t, "used", d.take(cycle(10, -day, day), 1).Usage[0].Used, 5)
	})
}

// The model takes each unit from the grant that ends soonest.
func TestGrantsAreUsedInTheOrderOfTheirEnd(t *testing.T) {
	type grant struct{ id, ends, left int64 }
	eachLua(t, 30, func(t *testing.T, client *luaServer, seed uint64) {
		r, d := rand.New(rand.NewPCG(seed, 22)), newDeploy(t, client, seed)
		rule := version(count.FixedWindow, count.Limit{Calendar: count.CalendarDay})
		var grants []grant
		for step := range int64(80) {
			d.now += pick(r, 1, r.Int64N(count.OneHour), r.Int64N(8*count.OneHour))
			grants = slices.DeleteFunc(grants, func(g grant) bool { return g.ends <= d.now })
			slices.SortStableFunc(grants, func(a, b grant) int { return cmp.Compare(a.ends, b.ends) })
			var left int64
			for _, g := range grants {
				left += g.left
			}
			if got := d.usage(rule).Granted; got != left {
				t.Fatalf("seed %d, step %d: %d granted, want %+v", seed, step, got, grants)
			}
			switch units := 1 + r.Int64N(20); r.IntN(8) {
			case 0:
				d.change(rule, count.Adjustment{Change: count.Granting, Units: units, Grant: step + 1})
				grants = append(grants, grant{step + 1, d.now - d.now%count.OneDay + count.OneDay, units})
			case 1, 2:
				expires := pick(r, 0, d.now+1+r.Int64N(count.OneHour*12), d.now+1+r.Int64N(count.OneDay*3))
				d.change(rule, count.Adjustment{Change: count.GrantingUntilUsed, Units: units, Grant: step + 1, Expires: expires})
				grants = append(grants, grant{step + 1, cmp.Or(expires, count.MaxExact), units})
			case 3:
				if len(grants) > 0 {
					g := &grants[r.IntN(len(grants))]
					expect.Equal(t, "revoked", d.change(rule, count.Adjustment{Change: count.Revoking, Grant: g.id}), g.left)
					g.left = 0
				}
			default:
				units = 1 + units/3
				expect.Equal(t, "admitted", d.take(rule, units).Charged, units <= left)
				for i, due := 0, units*bit(units <= left); due > 0; i++ {
					n := min(due, grants[i].left)
					grants[i].left, due = grants[i].left-n, due-n
				}
			}
		}
	})
}

func TestWhatWasReservedOfAGrantEndsWithIt(t *testing.T) {
	for name, end := range map[string]func(*deploy, *Rule){
		"expired": func(d *deploy, _ *Rule) { d.sleep(time.Minute) },
		"revoked": func(d *deploy, rule *Rule) { d.change(rule, count.Adjustment{Change: count.Revoking, Grant: 1}) },
	} {
		t.Run(name, func(t *testing.T) {
			eachStore(t, func(t *testing.T, d *deploy) {
				for _, a := range []count.Adjustment{{Change: count.GrantingUntilUsed, Expires: d.now + time.Minute.Microseconds()}, {Change: count.Granting}} {
					if a.Change == count.Granting && name == "expired" {
						continue
					}
					rule := billed(0, day)
					a.Units, a.Grant = 100, 1
					d.change(rule, a)
					running := d.reserve(rule, 80)
					end(d, rule)
					d.settle(running, 10)
					expect.Equal(t, "granted", d.usage(rule).Granted, 0)
					d.run(resetting, newTestOp(rule, "key", 1))
				}
			})
		})
	}
}

func TestManyGrantsLoseNoUnit(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule := billed(0, day)
		for i := range int64(100) {
			d.change(rule, count.Adjustment{Change: count.GrantingUntilUsed, Units: 10, Grant: i + 1, Expires: d.now + (i+1)*count.OneDay})
		}
		expect.Equal(t, "granted", d.usage(rule).Granted, 1000)
		expect.Equal(t, "the latest, revoked", d.change(rule, count.Adjustment{Change: count.Revoking, Grant: 100}), 10)
	})
}

// recorded takes units with a balance, as if that had just been read.
func (d *deploy) recorded(rule *Rule, cost int64, b *count.Balance) operation {
	op := newTestOp(rule, "key", cost)
	op.Balance, op.Fresh = b, true
	return d.run(taking, op)
}

func balanceAfter(op operation, units int64) *count.Balance {
	st := op.Statement
	return &count.Balance{Seq: st.Checkpoint.Seq, Checkpoint: st.Checkpoint, Use: []count.PeriodUse{{Period: st.Period, Units: units}}}
}

func TestALostKeyComesBackFromItsBalanceOnce(t *testing.T) {
	eachLua(t, 1, func(t *testing.T, client *luaServer, seed uint64) {
		d, rule := newDeploy(t, client, seed), billed(100, day)
		topUp := count.Adjustment{Seq: 5, At: d.now, Change: count.GrantingUntilUsed, Units: 50, Grant: 1}
		first := d.recorded(rule, 30, &count.Balance{Seq: 5, Pending: []count.Adjustment{topUp}})
		running := newTestOp(rule, "key", 100)
		running.Reserve, running.Balance = true, balanceAfter(first, 30)
		running = d.run(taking, running)
		// The checkpoint has a reservation in it, and the ledger has later rows than it shows.
		balance := balanceAfter(running, 120)

		lost := newDeploy(t, client, seed)
		lost.run(settling, running.settlement(200))
		stale := newTestOp(rule, "key", 1)
		stale.Balance = balance
		expect.Equal(t, "on a remembered balance", lost.run(taking, stale).Status, count.NeedsBalance)
		for _, used := range []int64{121, 122} {
			u := lost.recorded(rule, 1, balance).Usage[0]
			expect.Equal(t, "used and granted", []int64{u.Used, u.Granted}, []int64{used, 150 - used})
		}

		nextPeriod := newDeploy(t, client, seed)
		nextPeriod.sleep(day)
		u := nextPeriod.recorded(billed(100, 2*day), 1, balance).Usage[0]
		expect.Equal(t, "in the next period", []int64{u.Used, u.Granted}, []int64{1, 30})
	})
}

func TestAKeyThatLacksItsLastWritesIsRaised(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule := billed(100, day)
		d.take(rule, 20) // before there was a ledger
		first := d.recorded(rule, 10, &count.Balance{})
		expect.Equal(t, "raised", d.recorded(rule, 1, balanceAfter(first, 60)).Usage[0].Used, 81)

		refunded := balanceAfter(first, 21)
		refunded.Seq, refunded.Pending = 7, []count.Adjustment{{Seq: 7, At: d.now, Change: count.Refunding, Units: 40}}
		expect.Equal(t, "refunded", d.recorded(rule, 1, refunded).Usage[0].Used, 42)
		expect.Equal(t, "refunded once", d.recorded(rule, 1, refunded).Usage[0].Used, 43)
		expect.Equal(t, "under a balance from before the refund", d.recorded(rule, 1, balanceAfter(first, 60)).Usage[0].Used, 44)
	})
}

func TestRecordedCallsNeedNoRewrite(t *testing.T) {
	client := newLuaServer(t, "redis", true)
	d, rule, meter := newDeploy(t, client, 0), withOverage(cycle(1000, -day, day), 10), &testMeter{owner: 1}
	op := d.recorded(rule, 1, &count.Balance{})
	client.rewrites = 0
	for used := range int64(5) {
		d.sleep(time.Second)
		op = d.recorded(rule, 1, balanceAfter(op, 1+used))
		meter.topUp(d, rule, 1, 5)
		meter.report(d, rule, true)
	}
	expect.Equal(t, "rewrites", client.rewrites, 0)
}
