package limiter

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/count"
)

// randomQuota is a rule with up to three limits of any kind.
func randomQuota(r *rand.Rand, name string, wait time.Duration, now int64) *Rule {
	limits := []count.Limit{
		{Per: time.Minute}, {Per: time.Hour}, {Per: day}, {ResetsAt: randomEnd(r, now)},
		{Calendar: count.CalendarHour, Location: pick(r, nil, zone("Asia/Kathmandu"))},
		{Calendar: count.CalendarDay, Location: pick(r, nil, zone("America/Havana"))},
		{Calendar: pick(r, count.CalendarWeek, count.CalendarMonth, count.CalendarYear)},
	}
	rule := &Rule{
		Name: name, Algorithm: pick(r, count.FixedWindow, count.Algorithm(r.IntN(4))),
		Wait: wait, Ban: pick(r, 0, 0, 0, time.Hour), Shadow: r.IntN(10) == 0,
	}
	for _, i := range r.Perm(len(limits))[:pick(r, 1, 1, 2, 3)] {
		limits[i].Count = pick[int64](r, 5, 10, 40)
		rule.Limits = append(rule.Limits, limits[i])
	}
	if i := rule.terms().Longest(); rule.terms().TakesGrants(i) && r.IntN(5) == 0 {
		rule.Limits[i].Count = 0
	}
	return rule
}

func randomEnd(r *rand.Rand, now int64) time.Time {
	return pick(r, time.Unix(0, 0), time.UnixMicro(now-count.OneHour), time.UnixMicro(now+count.OneHour), time.UnixMicro(now+count.OneDay), time.Unix(1e12, 0))
}

// As TestMemoryTextAndLuaAgree, with periods and adjustments. It also compares what is stored.
func TestMemoryTextAndLuaAgreeOnQuotas(t *testing.T) {
	eachLua(t, 60, func(t *testing.T, client *luaServer, seed uint64) {
		r, now := rand.New(rand.NewPCG(seed, 12)), int64(startOfTests)
		lua, prefix := luaWorld(t, client)
		apply := agreeing(t, seed, memoryWorld(t), textWorld(t), lua)
		wait := pick(r, 0, 3*time.Hour)
		rules := []*Rule{randomQuota(r, "a", wait, now), randomQuota(r, "b", wait, now)}
		former := slices.Clone(rules)
		var open []operation
		plans := rand.New(rand.NewPCG(seed, 13)) // for the odd seeds
		for range 60 {
			now += pick(r, 0, 0, 1, r.Int64N(count.OneHour/30), r.Int64N(count.OneHour), count.OneHour-now%count.OneHour, r.Int64N(count.OneDay))
			i := r.IntN(2)
			switch r.IntN(20) {
			case 0:
				former[i], rules[i] = rules[i], randomQuota(r, rules[i].Name, wait, now)
			case 1, 2:
				former[i], rules[i] = rules[i], former[i]
			}
			rule := *rules[i]
			rule.Limits = slices.Clone(rule.Limits)
			l := &rule.Limits[rule.terms().Longest()]
			if !l.ResetsAt.IsZero() {
				l.ResetsAt = pick(r, time.UnixMicro(now-now%count.OneDay+count.OneDay), time.UnixMicro(now-now%count.OneDay), l.ResetsAt)
			}
			l.Exempt = len(rule.Limits) > 1 && r.IntN(20) == 0
			l.Count = pick(r, l.Count, l.Count, l.Count, l.Count, 7, count.MaxUnits)
			if seed%2 == 1 && l.Per == 0 {
				if l.Overage = pick[int64](plans, 6, 6, 6, 0); !l.ResetsAt.IsZero() {
					l.StartsAt = time.UnixMicro(now - now%pick(plans, count.OneDay, count.OneDay, count.OneHour))
				}
			}

			var batch []*Transaction
			for range pick(r, 1, 1, 4) {
				tx := &Transaction{kind: taking, ops: []operation{newTestOp(&rule, "key", pick[int64](r, 0, 1, 1, 3, 5))}}
				op := &tx.ops[0]
				op.Reserve, op.WaitBudget = r.IntN(2) == 0, rule.Wait.Microseconds()
				switch n := r.IntN(30); {
				case n < 7:
					kind := pick(r, count.Granting, count.GrantingUntilUsed, count.Charging, count.Refunding)
					if !rule.terms().TakesGrants(rule.terms().Longest()) {
						kind = max(kind, count.Charging)
					}
					tx = adjustTx(&rule, "key", strconv.Itoa(r.IntN(100)), kind, 1+r.Int64N(12))
					if tx.change.Grant = 1 + plans.Int64N(3); seed%2 == 1 && kind == count.GrantingUntilUsed {
						tx.change.Change, tx.change.Expires = pick(plans, kind, kind, count.Revoking), now+plans.Int64N(count.OneDay)
					}
				case n < 14 && len(open) > 0:
					j := len(open) - 1 - r.IntN(min(len(open), 3))
					tx = &Transaction{kind: settling, ops: []operation{open[j].settlement(pick(r, 0, 0, 1, open[j].Cost+2))}}
					open = slices.Delete(open, j, j+1)
				case n == 29: // as a fallback repays
					op.StartAt, op.Cost, op.Final, op.Reserve = pick[int64](r, 0, count.SpendGrants), 0, 3, false
					tx.kind, op.PeriodEnd = settling, now-now%count.OneHour+pick[int64](r, 0, count.OneHour)
				case n == 14:
					tx.kind = pick(r, resetting, inspecting)
				case n < 19:
					tx.ops = append(tx.ops, newTestOp(rules[1-i], "key", 1))
				case n < 22 && len(rule.Limits) == 1 && rule.terms().TakesGrants(0):
					op.Cost = 12
				}
				batch = append(batch, tx)
			}
			key := prefix + batch[0].ops[0].id.String()
			before, sent := client.Get(t.Context(), key).Val(), cloneBatch(batch)
			applyAsSent(apply, now, batch)
			if tx := sent[0]; len(sent) == 1 && len(tx.ops) == 1 {
				wantStored(t, client, prefix, now, before, tx)
			}
			for _, tx := range batch {
				if tx.kind == taking && tx.ops[0].Charged {
					open = append(open, tx.ops[0])
				}
			}
		}
	})
}

// A ledger is the documented behaviour of one quota. It keeps, for each period, which
// source paid for each unit.
type ledger struct {
	count  int64
	left   [2]int64 // of the grants that end, and of those that last
	end    int64
	paidBy map[int64][]int
}

const (
	byEnding = iota
	byLasting
	byPlan
)

func (l *ledger) planLeft() int64 {
	left := l.count
	for _, source := range l.paidBy[l.end] {
		left -= bit(source == byPlan)
	}
	return left
}

func (l *ledger) drawn(end int64) int {
	return len(slices.DeleteFunc(slices.Clone(l.paidBy[end]), func(source int) bool { return source == byPlan }))
}

func (l *ledger) remaining() int64 { return l.planLeft() + l.left[byEnding] + l.left[byLasting] }

func (l *ledger) charge(units int64) {
	for range units {
		source := byPlan
		if l.planLeft() == 0 {
			source = int(bit(l.left[byEnding] == 0))
			l.left[source]--
		}
		l.paidBy[l.end] = append(l.paidBy[l.end], source)
	}
}

// refund returns units to the grants first, but leaves them the final ones that they paid for.
func (l *ledger) refund(end, units int64, final int) {
	for range units {
		paid := l.paidBy[end]
		i := slices.Index(paid, byPlan)
		if l.drawn(end) > final {
			if i = slices.Index(paid, byLasting); i < 0 {
				i = slices.Index(paid, byEnding)
			}
		}
		if paid[i] == byLasting || paid[i] == byEnding && end == l.end {
			l.left[paid[i]]++
		}
		l.paidBy[end] = slices.Delete(paid, i, i+1)
	}
}

func TestQuotasFollowTheLedger(t *testing.T) {
	run := func(t *testing.T, d *deploy, seed uint64) {
		r := rand.New(rand.NewPCG(seed, 13))
		l := &ledger{count: pick[int64](r, 0, 5, 20), paidBy: map[int64][]int{}}
		var open []operation
		final := map[int64]int{} // what grants had paid for in each period when the count last rose
		for step := range 80 {
			d.now += pick(r, 0, 0, 1, r.Int64N(count.OneHour/3))
			end := d.now - d.now%count.OneHour + count.OneHour
			if len(open) == 0 && r.IntN(4) == 0 {
				l.count, final[end] = l.count+r.Int64N(9), l.drawn(end)
			}
			rule := version(count.FixedWindow, count.Limit{Count: l.count, Calendar: count.CalendarHour})
			if seed%2 == 0 {
				rule.Limits[0] = count.Limit{Count: l.count, ResetsAt: time.UnixMicro(end)}
			}
			if end != l.end {
				l.end, l.left[byEnding] = end, 0
				d.take(rule, 0) // it brings the new end
				open = slices.DeleteFunc(open, func(op operation) bool { return op.StartAt < end-2*count.OneHour })
			}
			switch units, n := 1+r.Int64N(9), r.IntN(8); {
			case n < 2:
				l.left[n] += units
				d.adjust(rule, []count.Change{count.Granting, count.GrantingUntilUsed}[n], units)
			case n == 2 && units <= l.remaining():
				l.charge(units)
				d.adjust(rule, count.Charging, units)
			case n == 3 && len(open) == 0:
				want := min(units, int64(len(l.paidBy[end])))
				l.refund(end, want, 0)
				final[end] = min(final[end], l.drawn(end))
				if got := d.adjust(rule, count.Refunding, units); got != want {
					t.Fatalf("seed %d, step %d: refunded %d, want %d", seed, step, got, want)
				}
			case n < 6 && len(open) > 0:
				i := r.IntN(len(open))
				op, spent, its := open[i], r.Int64N(open[i].Cost+1), open[i].Usage[0].PeriodEnd.UnixMicro()
				l.refund(its, op.Cost-spent, final[its])
				d.settle(op, spent)
				open = slices.Delete(open, i, i+1)
			default:
				op := d.reserve(rule, units)
				if op.Charged != (units <= l.remaining()) {
					t.Fatalf("seed %d, step %d: charged is %v for %d of %d", seed, step, op.Charged, units, l.remaining())
				} else if op.Charged {
					l.charge(units)
					open = append(open, op)
				}
			}
			if u := d.usage(rule); u.Used != int64(len(l.paidBy[end])) || u.Remaining != l.remaining() || u.Granted != l.left[0]+l.left[1] {
				t.Fatalf("seed %d, step %d: %+v, but the ledger has %+v", seed, step, u, *l)
			}
		}
	}
	eachLua(t, 2, func(t *testing.T, client *luaServer, seed uint64) { run(t, newDeploy(t, client, seed), seed) })
	for seed := range uint64(120) {
		run(t, &deploy{apply: memoryWorld(t), now: startOfTests}, seed)
	}
}
