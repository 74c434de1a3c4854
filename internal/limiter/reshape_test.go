package limiter

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/count"
)

const day = 24 * time.Hour

// A deploy is one key, on which several versions of a rule are called.
type deploy struct {
	apply world
	now   int64
}

func newDeploy(t *testing.T, client *luaServer, seed uint64) *deploy {
	t.Helper()
	lua, _ := luaWorld(t, client)
	return &deploy{apply: agreeing(t, seed, memoryWorld(t), textWorld(t), lua), now: startOfTests}
}

func (d *deploy) run(kind kind, op operation) operation {
	tx := &Transaction{kind: kind, ops: []operation{op}}
	d.apply(d.now, []*Transaction{tx})
	return tx.ops[0]
}

func (d *deploy) take(rule *Rule, cost int64) operation {
	return d.run(taking, newTestOp(rule, "key", cost))
}

func (d *deploy) reserve(rule *Rule, cost int64) operation {
	op := newTestOp(rule, "key", cost)
	op.Reserve = true
	return d.run(taking, op)
}

// refuse makes a call that the rule evaluates, and that another rule refuses.
func (d *deploy) refuse(rule *Rule) {
	other := &Rule{Name: "other", Limits: []count.Limit{{Count: 1, Per: time.Second}}}
	d.apply(d.now, []*Transaction{{kind: taking, ops: []operation{newTestOp(rule, "key", 1), newTestOp(other, "key", 2)}}})
}

func (d *deploy) settle(op operation, final int64) { d.run(settling, op.settlement(final)) }

func (d *deploy) sleep(span time.Duration) { d.now += span.Microseconds() }

func version(algorithm count.Algorithm, limits ...count.Limit) *Rule {
	return &Rule{Name: "rule", Algorithm: algorithm, Limits: limits}
}

// eachPair runs f for every change of algorithm, and for none.
func eachPair(t *testing.T, algorithms count.Algorithm, f func(t *testing.T, d *deploy, from, to count.Algorithm)) {
	t.Helper()
	eachLua(t, 1, func(t *testing.T, client *luaServer, _ uint64) {
		for pair := range algorithms * algorithms {
			from, to := pair/algorithms, pair%algorithms
			t.Run(fmt.Sprintf("%d to %d", from, to), func(t *testing.T) { f(t, newDeploy(t, client, 0), from, to) })
		}
	})
}

func TestASpentQuotaSurvivesAChangeOfEveryPeriod(t *testing.T) {
	eachPair(t, 4, func(t *testing.T, d *deploy, from, to count.Algorithm) {
		d.take(version(from, count.Limit{Count: 5, Per: 100 * time.Millisecond}, count.Limit{Count: 5, Per: day}), 5)
		for range 2 {
			d.sleep(time.Second)
			op := d.take(version(to, count.Limit{Count: 5, Per: 200 * time.Millisecond}, count.Limit{Count: 5, Per: 2 * day}), 1)
			if op.Charged || op.Usage[0].Used != 0 || op.Usage[1].Used != 5 {
				t.Fatalf("charged %v, with %+v", op.Charged, op.Usage)
			}
		}
	})
}

func TestAShorterPeriodDoesNotWipeTheLongerOne(t *testing.T) {
	eachPair(t, 4, func(t *testing.T, d *deploy, from, to count.Algorithm) {
		daily, brief := version(from, count.Limit{Count: 5, Per: day}), version(to, count.Limit{Count: 5, Per: time.Second})
		d.take(daily, 5)
		for range 3 {
			d.sleep(time.Minute)
			if a, b := d.take(brief, 1), d.take(daily, 1); !a.Charged || b.Charged {
				t.Fatalf("charged %v per second and %v per day, want only the first", a.Charged, b.Charged)
			}
		}
	})
}

func TestALoweredCountWaitsOnlyForItsOwnDebt(t *testing.T) {
	eachPair(t, 4, func(t *testing.T, d *deploy, from, to count.Algorithm) {
		high, low := version(from, count.Limit{Count: 1000, Per: time.Hour}), version(to, count.Limit{Count: 10, Per: time.Hour})
		d.settle(d.reserve(high, 1000), 1000)
		most := time.Hour
		if to == count.TokenBucket {
			most /= 10
		}
		if op := d.take(low, 1); op.Charged || op.Delay > most {
			t.Fatalf("charged %v, after %v; want a refusal for at most %v", op.Charged, op.Delay, most)
		}
		if op := d.take(high, 1); op.Charged || op.Usage[0].Used != 1000 {
			t.Fatalf("the higher count then charged %v, with %+v", op.Charged, op.Usage)
		}
	})
}

func TestAnOverdraftSurvivesAChangeOfCount(t *testing.T) {
	eachLua(t, 1, func(t *testing.T, client *luaServer, _ uint64) {
		d := newDeploy(t, client, 0)
		high, low := version(count.TokenBucket, count.Limit{Count: 100, Per: time.Hour}), version(count.TokenBucket, count.Limit{Count: 10, Per: time.Hour})
		d.settle(d.reserve(high, 1), 300)
		for left := 2 * time.Hour; left > 0; left -= 25 * time.Minute {
			if a, b := d.take(low, 0).Delay, d.take(high, 0).Delay; a != left || b != left {
				t.Fatalf("the debt is paid in %v and %v, want %v", a, b, left)
			}
			d.sleep(25 * time.Minute)
		}
	})
}

func TestAnOverdraftOfABurstSurvivesALoweredCount(t *testing.T) {
	eachLua(t, 1, func(t *testing.T, client *luaServer, _ uint64) {
		d := newDeploy(t, client, 0)
		d.settle(d.reserve(version(count.TokenBucket, count.Limit{Count: 100, Per: time.Hour, Burst: 5}), 1), 55)
		if delay := d.take(version(count.TokenBucket, count.Limit{Count: 10, Per: time.Hour, Burst: 5}), 0).Delay; delay != 30*time.Minute {
			t.Fatalf("the debt is paid in %v, want the 30m that it took before", delay)
		}
	})
}

func TestAnUnknownCountReadsTheLatestBucket(t *testing.T) {
	eachLua(t, 1, func(t *testing.T, client *luaServer, _ uint64) {
		d := newDeploy(t, client, 0)
		for _, n := range []int64{10, 1000, 100, 10, 100} {
			d.take(version(count.TokenBucket, count.Limit{Count: n, Per: time.Hour}), 1)
		}
		d.sleep(80 * time.Second)
		for _, l := range []count.Limit{{Count: count.MaxUnits, Per: time.Hour}, {Per: time.Hour}} {
			if used := d.run(inspecting, newTestOp(version(count.TokenBucket, l), "key", 1)).Usage[0].Used; used != 3 {
				t.Errorf("a count of %d reads %d used, want 3", l.Count, used)
			}
		}
	})
}

func TestARefundReachesBothVersions(t *testing.T) {
	eachPair(t, 3, func(t *testing.T, d *deploy, from, to count.Algorithm) {
		a, b := version(from, count.Limit{Count: 5, Per: time.Hour}), version(to, count.Limit{Count: 5, Per: day})
		d.take(a, 1)
		first := d.reserve(a, 2)
		d.sleep(time.Second)
		second := d.reserve(b, 2)
		d.settle(first, 0)
		d.settle(second, 0)
		if x, y := d.take(a, 0).Usage[0].Used, d.take(b, 0).Usage[0].Used; x != 1 || y != 1 {
			t.Fatalf("%d and %d are used, want 1", x, y)
		}
	})
}

func TestAShortLimitDoesNotInheritALongOnesUse(t *testing.T) {
	eachPair(t, 3, func(t *testing.T, d *deploy, from, to count.Algorithm) {
		old := version(from, count.Limit{Count: 5, Per: time.Minute}, count.Limit{Count: 100, Per: 30 * day})
		for _, cost := range []int64{5, 5, 1} {
			d.sleep(10 * time.Minute)
			d.settle(d.reserve(old, cost), cost)
		}
		op := d.take(version(to, count.Limit{Count: 5, Per: 2 * time.Minute}, count.Limit{Count: 100, Per: 60 * day}), 0)
		if op.Usage[0].Used != 1 || op.Usage[1].Used != 11 {
			t.Fatalf("usage is %+v, want 1 and 11 used", op.Usage)
		}
	})
}

func TestAFormerVersionIsForgotten(t *testing.T) {
	eachLua(t, 4, func(t *testing.T, client *luaServer, seed uint64) {
		lua, prefix := luaWorld(t, client)
		d := &deploy{apply: agreeing(t, seed, memoryWorld(t), lua), now: startOfTests}
		d.take(version(count.Algorithm(seed), count.Limit{Count: 1, Per: 7777 * time.Millisecond}), 1)
		for second := range 12 {
			op := d.take(version(count.SlidingWindow, count.Limit{Count: 100, Per: time.Minute}), 1)
			if n := countersIn(client.Get(t.Context(), prefix+op.id.String()).Val()); (n > 1) != (second < 8) {
				t.Fatalf("algorithm %d, after %ds: %d counters", seed, second, n)
			}
			d.sleep(time.Second)
		}
	})
}

func TestManyVersionsKeepAKeySmall(t *testing.T) {
	eachLua(t, 1, func(t *testing.T, client *luaServer, _ uint64) {
		lua, prefix := luaWorld(t, client)
		d := &deploy{apply: agreeing(t, 0, memoryWorld(t), lua), now: startOfTests}
		op := d.take(version(count.TokenBucket, count.Limit{Count: 100, Per: day}), 100)
		for n := range int64(maxSpares + 5) {
			d.take(version(count.TokenBucket, count.Limit{Count: 99 - n, Per: day}), 1)
		}
		if n := countersIn(client.Get(t.Context(), prefix+op.id.String()).Val()); n != 1+maxSpares {
			t.Fatalf("%d counters", n)
		}
	})
}

// randomVersions returns two rules that differ in algorithm, counts or periods.
func randomVersions(r *rand.Rand) [2]*Rule {
	periods := []time.Duration{100 * time.Millisecond, 200 * time.Millisecond, 1001 * time.Millisecond, time.Minute, time.Hour, day, 2 * day}
	counts := []int64{1, 2, 5, 6, 40, 1000}
	a := version(count.Algorithm(r.IntN(4)))
	for _, i := range r.Perm(len(periods))[:pick(r, 1, 1, 2, 3)] {
		a.Limits = append(a.Limits, count.Limit{Count: pick(r, counts...), Per: periods[i]})
	}
	b := version(a.Algorithm, slices.Clone(a.Limits)...)
	changes := 1 + r.IntN(7)
	if changes&1 != 0 {
		b.Algorithm = (a.Algorithm + 1 + count.Algorithm(r.IntN(3))) % 4
	}
	for i, p := range r.Perm(len(periods))[:len(b.Limits)] {
		if changes&2 != 0 {
			b.Limits[i].Count = pick(r, counts...)
		}
		if changes&4 != 0 {
			b.Limits[i].Per = periods[p]
		}
	}
	return [2]*Rule{a, b}
}

// longestWait is the most that the rule, running alone, makes a call wait.
func longestWait(rule *Rule, cost int64) (longest time.Duration) {
	for _, l := range rule.Limits {
		wait := l.Per
		if rule.Algorithm == count.TokenBucket {
			wait = l.Per/time.Duration(l.Count)*time.Duration(cost) + 2*time.Microsecond
		}
		longest = max(longest, wait)
	}
	return longest
}

type admission struct {
	rule     *Rule
	at, cost int64
}

// mostAdmitted is what a limit lets through within a span of microseconds.
func mostAdmitted(algorithm count.Algorithm, l count.Limit, span int64) int64 {
	per := l.Per.Microseconds()
	switch algorithm {
	case count.FixedWindow:
		return l.Count * ((span+1000)/per + 2)
	case count.SlidingWindow:
		return l.Count * (span/per + 1)
	default:
		return l.Count + (span+2)*l.Count/per
	}
}

// checkOwnLimits fails if the calls that the rule admitted last exceed its limits.
func checkOwnLimits(t *testing.T, versions [2]*Rule, admitted []admission) {
	t.Helper()
	last := admitted[len(admitted)-1]
	for _, l := range last.rule.Limits {
		for _, other := range versions { // a raised count speeds up the bucket that it finds
			for _, o := range other.Limits {
				if other.Algorithm == last.rule.Algorithm && other.Algorithm >= count.TokenBucket && o.Per == l.Per {
					l.Count = max(l.Count, o.Count)
				}
			}
		}
		var sum int64
		for _, first := range slices.Backward(admitted) {
			if first.rule != last.rule {
				continue
			}
			if sum += first.cost; sum > mostAdmitted(last.rule.Algorithm, l, last.at-first.at) {
				t.Fatalf("%+v admitted %d within %v, beside %+v", *last.rule, sum, duration(last.at-first.at), []Rule{*versions[0], *versions[1]})
			}
		}
	}
}

func eachDeploy(t *testing.T, stream uint64, f func(t *testing.T, r *rand.Rand, d *deploy, versions [2]*Rule)) {
	t.Helper()
	run := func(t *testing.T, seed uint64, d *deploy) {
		r := rand.New(rand.NewPCG(seed, stream))
		defer func() {
			if t.Failed() {
				t.Logf("seed %d", seed)
			}
		}()
		f(t, r, d, randomVersions(r))
	}
	eachLua(t, 60, func(t *testing.T, client *luaServer, seed uint64) {
		run(t, seed, newDeploy(t, client, seed))
	})
	t.Run("memory", func(t *testing.T) {
		for seed := range uint64(2000) {
			run(t, seed, &deploy{apply: memoryWorld(t), now: startOfTests})
		}
	})
}

// admit makes a call that, in half of the deploys, is reserved and then settled.
func (d *deploy) admit(rule *Rule, cost int64, reserving bool) operation {
	if !reserving {
		return d.take(rule, cost)
	}
	op := d.reserve(rule, cost)
	if op.Charged {
		d.settle(op, cost)
	}
	return op
}

// Whichever versions the calls meet, each keeps its limits, and none hands out
// what the other has just counted.
func TestTwoVersionsGiveNoFreshQuota(t *testing.T) {
	eachDeploy(t, 8, func(t *testing.T, r *rand.Rand, d *deploy, versions [2]*Rule) {
		var admitted []admission
		var hint time.Duration
		reserving := r.IntN(2) == 0
		for i := range 50 {
			if i >= 10 { // the first calls come at one instant
				d.now += randomPause(r, pick(r, versions[:]...), hint)
			}
			rule := pick(r, versions[:]...)
			op := d.admit(rule, max(randomCost(r, rule), 1), reserving)
			if hint = op.Delay; !op.Charged {
				continue
			}
			admitted = append(admitted, admission{rule, d.now, op.Cost})
			checkOwnLimits(t, versions, admitted)
			if d.now > startOfTests {
				continue
			}
			var sum int64
			for _, a := range admitted {
				sum += a.cost
			}
			for j, l := range rule.Limits {
				if sum > l.Count || op.Usage[j].Used != sum {
					t.Fatalf("%d were admitted at once, but %+v has %+v; versions %+v", sum, *rule, op.Usage, []Rule{*versions[0], *versions[1]})
				}
			}
		}
	})
}

// A hint is never longer than the version alone could give, and it holds however
// often the two refuse the caller in the meantime.
func TestTwoVersionsAddNoWait(t *testing.T) {
	eachDeploy(t, 9, func(t *testing.T, r *rand.Rand, d *deploy, versions [2]*Rule) {
		reserving := r.IntN(2) == 0
		for range 25 {
			d.now += randomPause(r, pick(r, versions[:]...), 0)
			rule := pick(r, versions[:]...)
			cost := max(randomCost(r, rule), 1)
			op := d.admit(rule, cost, reserving)
			if op.Delay > longestWait(rule, cost) {
				t.Fatalf("%+v keeps a cost of %d waiting for %v; versions %+v", *rule, cost, op.Delay, []Rule{*versions[0], *versions[1]})
			}
			if op.Charged || r.IntN(2) == 0 {
				continue
			}
			due := d.now + op.Delay.Microseconds()
			for range 4 {
				d.now += r.Int64N(due - d.now + 1)
				d.refuse(pick(r, versions[:]...))
			}
			d.now = due
			if again := d.admit(rule, cost, reserving); !again.Charged {
				t.Fatalf("%+v wants %v more after its hint of %v; versions %+v", *rule, again.Delay, op.Delay, []Rule{*versions[0], *versions[1]})
			}
		}
	})
}
