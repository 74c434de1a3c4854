package limiter

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"golang.org/x/time/rate"

	"github.com/protoguard/protoguard/internal/count"
)

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func randomRule(r *rand.Rand, name string, algorithm count.Algorithm) *Rule {
	rule := &Rule{Name: name, Algorithm: algorithm}
	periods := []time.Duration{time.Millisecond, 250 * time.Millisecond, time.Second, 1001 * time.Millisecond, time.Minute, 720 * time.Hour}
	for _, i := range r.Perm(len(periods))[:pick(r, 1, 1, 2, 3)] {
		l := count.Limit{Per: periods[i], Count: pick[int64](r, 1, 2, 3, 7, 10, 50, 1000, 1e9, count.MaxUnits-1)}
		if algorithm == count.TokenBucket {
			l.Burst = pick(r, 0, 0, 1, 5, min(2*l.Count, count.MaxUnits))
		}
		rule.Limits = append(rule.Limits, l)
	}
	return rule
}

// recounted returns the rule with other counts, as another tier has it.
func recounted(r *rand.Rand, rule *Rule) *Rule {
	next := *rule
	next.Limits = slices.Clone(rule.Limits)
	for i, l := range next.Limits {
		next.Limits[i].Count = pick(r, l.Count/10+1, l.Count, min(3*l.Count, count.MaxUnits))
	}
	return &next
}

// randomCost fits the rule, and often fills a good part of it.
func randomCost(r *rand.Rand, rule *Rule) int64 {
	most := int64(count.MaxUnits)
	for _, l := range rule.Limits {
		most = min(most, capacityOf(l))
	}
	return pick(r, 1, 1, 1, 0, most, 1+r.Int64N(most), 1+r.Int64N(most/4+1))
}

// randomPause is on the scale of one of the rule's periods, or lands on or just
// before the last hint.
func randomPause(r *rand.Rand, rule *Rule, hint time.Duration) int64 {
	per, wait := pick(r, rule.Limits...).Per.Microseconds(), min(hint, 1000*time.Hour).Microseconds()
	return max(0, pick(r, 0, 0, 1, r.Int64N(per/20), r.Int64N(per/20), r.Int64N(per/3), per, wait, wait-1))
}

// Everything at once: batches, several rules in a call, queues, cancellations,
// bans, shadows, exemptions, resets, and rules that change under way.
func TestMemoryTextAndLuaAgree(t *testing.T) {
	eachLua(t, 60, func(t *testing.T, client *luaServer, seed uint64) {
		r := rand.New(rand.NewPCG(seed, 1))
		lua, _ := luaWorld(t, client)
		apply := agreeing(t, seed, memoryWorld(t), textWorld(t), lua)
		plain := seed%3 == 0 // mostly plain calls on fixed windows
		newRule := func(name string) *Rule {
			if plain && r.IntN(8) > 0 {
				return randomRule(r, name, count.FixedWindow)
			}
			rule := randomRule(r, name, count.Algorithm(r.IntN(4)))
			per := rule.Limits[0].Per
			rule.Wait, rule.Ban, rule.Shadow = pick(r, 0, min(3*per, maxWait)), pick(r, 0, 0, 2*per), r.IntN(8) == 0
			return rule
		}
		rules := []*Rule{newRule("a"), newRule("b"), newRule("c")}
		former := slices.Clone(rules)
		var open []operation
		var hint time.Duration
		now := int64(startOfTests)
		for range 100 {
			now += randomPause(r, pick(r, rules...), hint)
			if i := r.IntN(40); i < len(rules) {
				former[i], rules[i] = rules[i], pick(r, newRule(rules[i].Name), recounted(r, rules[i]))
			} else if i := r.IntN(6); i < len(rules) && !plain {
				former[i], rules[i] = rules[i], former[i] // both versions are running
			}
			var batch []*Transaction
			for range pick(r, 1, 1, 3, 8) {
				if len(open) > 0 && r.IntN(3) == 0 && (!plain || r.IntN(10) == 0) {
					i := len(open) - 1 - r.IntN(min(len(open), 6))
					op := open[i]
					batch = append(batch, &Transaction{kind: settling, ops: []operation{op.settlement(pick(r, 0, 0, op.Cost, op.Cost/2, min(3*op.Cost, count.MaxUnits)))}})
					open = slices.Delete(open, i, i+1)
				} else {
					batch = append(batch, randomTransaction(r, rules, plain))
				}
			}
			applyAsSent(apply, now, batch)
			for _, tx := range batch {
				for _, op := range tx.ops {
					if hint = op.Delay; tx.kind == taking && op.Charged {
						open = append(open, op)
					}
				}
			}
		}
	})
}

func randomTransaction(r *rand.Rand, rules []*Rule, plain bool) *Transaction {
	tx, width := &Transaction{kind: taking}, pick(r, 1, 1, 2, 3)
	if n := r.IntN(40); n < 3 {
		tx.kind, width = []kind{resetting, inspecting, inspecting}[n], 1
	}
	for _, i := range r.Perm(len(rules))[:width] {
		rule := rules[i]
		op := newTestOp(rule, pick(r, "x", "x", "y"), randomCost(r, rule))
		if len(rule.Limits) > 1 && r.IntN(20) == 0 {
			exempt := *rule
			exempt.Limits = slices.Clone(rule.Limits)
			exempt.Limits[0].Exempt, op.rule = true, &exempt
		}
		op.Reserve, op.WaitBudget = !plain && r.IntN(3) == 0, rule.Wait.Microseconds()/pick[int64](r, 1, 1, 4)
		tx.ops = append(tx.ops, op)
	}
	return tx
}

func TestStoresFollowTheModel(t *testing.T) {
	eachLua(t, 80, func(t *testing.T, client *luaServer, seed uint64) {
		r := rand.New(rand.NewPCG(seed, 2))
		lua, _ := luaWorld(t, client)
		apply := agreeing(t, seed, memoryWorld(t), lua)
		rule, reserving := randomRule(r, "rule", count.Algorithm(seed%4)), r.IntN(2) == 0
		if per := rule.Limits[0].Per; !reserving {
			rule.Wait, rule.Ban = pick(r, 0, min(2*per, maxWait)), pick(r, 0, 0, per)
		}
		model := newModel(rule)
		type running struct {
			operation
			calls []*modelCall
		}
		var open []running
		var hint time.Duration
		now := int64(startOfTests)
		for i := range 80 {
			now += 1 + randomPause(r, rule, hint-time.Microsecond)
			if len(open) == bucketEntries || len(open) > 0 && r.IntN(2) == 0 {
				n := r.IntN(len(open))
				final := pick(r, 0, 0, open[n].Cost, open[n].Cost/2, open[n].Cost+3)
				apply(now, []*Transaction{{kind: settling, ops: []operation{open[n].settlement(final)}}})
				model.settle(now, open[n].calls, open[n].Cost, final)
				open = slices.Delete(open, n, n+1)
				continue
			}
			tx := &Transaction{kind: taking, ops: []operation{newTestOp(rule, "key", randomCost(r, rule))}}
			op := &tx.ops[0]
			op.Reserve, op.WaitBudget = reserving, rule.Wait.Microseconds()
			apply(now, []*Transaction{tx})
			calls, wait := model.take(now, op.Cost)
			if hint = op.Delay; op.Charged != (calls != nil) || op.Delay != duration(wait) {
				t.Fatalf("seed %d, call %d, rule %+v, cost %d: charged %v after %v, the model says %v after %v",
					seed, i, *rule, op.Cost, op.Charged, op.Delay, calls != nil, duration(wait))
			}
			for j, u := range op.Usage {
				if want := model.remaining(j); rule.Wait == 0 && rule.Algorithm != count.LeakyBucket && u.Remaining != want {
					t.Fatalf("seed %d, call %d, rule %+v: limit %d has %d left, the model says %d", seed, i, *rule, j, u.Remaining, want)
				}
			}
			if reserving && op.Charged {
				open = append(open, running{*op, calls})
			}
		}
	})
}

// Whatever was queued, cancelled and refunded, the calls that count in the end
// must keep the limit as the documentation states it.
func TestCountedCallsKeepTheLimit(t *testing.T) {
	for seed := range uint64(600) {
		r := rand.New(rand.NewPCG(seed, 3))
		l := count.Limit{Count: pick[int64](r, 1, 2, 3, 7, 20), Per: time.Second}
		rule := &Rule{Name: "rule", Algorithm: count.SlidingWindow + count.Algorithm(seed%3), Limits: []count.Limit{l}, Wait: pick(r, 0, 3*time.Second)}
		apply, reserving := memoryWorld(t), r.IntN(2) == 0
		var counted []operation
		var hint time.Duration
		now := int64(startOfTests)
		for range 150 {
			now += randomPause(r, rule, hint)
			if n := len(counted) - 1 - r.IntN(8); n >= 0 && r.IntN(3) == 0 && counted[n].Final == 0 {
				final := pick(r, 0, 0, counted[n].Cost)
				apply(now, []*Transaction{{kind: settling, ops: []operation{counted[n].settlement(final)}}})
				counted[n].Cost, counted[n].Final = final, 1
				continue
			}
			tx := &Transaction{kind: taking, ops: []operation{newTestOp(rule, "key", randomCost(r, rule))}}
			tx.ops[0].Reserve, tx.ops[0].WaitBudget = reserving, rule.Wait.Microseconds()
			apply(now, []*Transaction{tx})
			if hint = tx.ops[0].Delay; tx.ops[0].Charged {
				counted = append(counted, tx.ops[0])
			}
		}
		counted = slices.DeleteFunc(counted, func(op operation) bool { return op.Cost == 0 })
		slices.SortStableFunc(counted, func(a, b operation) int { return cmp.Compare(a.StartAt, b.StartAt) })
		per := l.Per.Microseconds()
		for i, first := range counted {
			var sum int64
			for _, last := range counted[i:] {
				sum += last.Cost
				span := last.StartAt - first.StartAt
				if over := map[count.Algorithm]bool{
					count.SlidingWindow: span < per && sum > l.Count,
					count.TokenBucket:   (sum-l.Count)*per > (span+1)*l.Count,
					count.LeakyBucket:   (sum-last.Cost)*per > (span+2)*l.Count,
				}; over[rule.Algorithm] {
					t.Fatalf("seed %d, rule %+v: %d units within %v", seed, *rule, sum, duration(span))
				}
			}
		}
	}
}

func TestTokenBucketMatchesXTimeRate(t *testing.T) {
	eachLua(t, 20, func(t *testing.T, client *luaServer, seed uint64) {
		r := rand.New(rand.NewPCG(seed, 4))
		lua, _ := luaWorld(t, client)
		apply := agreeing(t, seed, memoryWorld(t), lua)
		l := count.Limit{Count: 1 + r.Int64N(200), Per: pick(r, time.Second, time.Minute), Burst: 1 + r.Int64N(30)}
		rule := &Rule{Name: "rule", Algorithm: count.TokenBucket, Limits: []count.Limit{l}}
		peer := rate.NewLimiter(rate.Limit(float64(l.Count)/l.Per.Seconds()), int(l.Burst))
		now, refused := int64(startOfTests), 0
		for i := range 100 {
			now += r.Int64N(l.Per.Microseconds() / l.Count * l.Burst / 2)
			tx := &Transaction{kind: taking, ops: []operation{newTestOp(rule, "key", 1+r.Int64N(l.Burst))}}
			apply(now, []*Transaction{tx})
			op, at := &tx.ops[0], time.UnixMicro(now)
			wait := time.Duration(max(float64(op.Cost)-peer.TokensAt(at), 0) / float64(peer.Limit()) * 1e9)
			if want := peer.AllowN(at, int(op.Cost)); op.Charged != want || (op.Delay-wait).Abs() > 2*time.Microsecond {
				t.Fatalf("seed %d, call %d: charged %v, wait %v; x/time/rate says %v, %v", seed, i, op.Charged, op.Delay, want, wait)
			}
			refused += int(bit(!op.Charged))
		}
		if refused == 0 || refused == 100 {
			t.Fatalf("seed %d refused %d of 100 calls, which compares nothing", seed, refused)
		}
	})
}
