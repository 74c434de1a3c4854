package ratelimit

import (
	"cmp"
	"math/big"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"golang.org/x/time/rate"
)

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func randomRule(r *rand.Rand, name string, algorithm Algorithm) *Rule {
	rule := &Rule{Name: name, Algorithm: algorithm}
	periods := []time.Duration{time.Millisecond, 250 * time.Millisecond, time.Second, 1001 * time.Millisecond, time.Minute, 720 * time.Hour}
	for _, i := range r.Perm(len(periods))[:pick(r, 1, 1, 2, 3)] {
		l := Limit{Per: periods[i], Count: pick[int64](r, 1, 2, 3, 7, 10, 50, 1000, 1e9, maxUnits-1)}
		if algorithm == TokenBucket {
			l.Burst = pick(r, 0, 0, 1, 5, min(2*l.Count, maxUnits))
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
		next.Limits[i].Count = pick(r, l.Count/10+1, l.Count, min(3*l.Count, maxUnits))
	}
	return &next
}

// randomCost fits the rule, and often fills a good part of it.
func randomCost(r *rand.Rand, rule *Rule) int64 {
	most := int64(maxUnits)
	for _, l := range rule.Limits {
		most = min(most, l.capacity())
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
				return randomRule(r, name, FixedWindow)
			}
			rule := randomRule(r, name, Algorithm(r.IntN(4)))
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
					batch = append(batch, &Transaction{kind: settling, ops: []operation{op.settlement(pick(r, 0, 0, op.cost, op.cost/2, min(3*op.cost, maxUnits)))}})
					open = slices.Delete(open, i, i+1)
				} else {
					batch = append(batch, randomTransaction(r, rules, plain))
				}
			}
			applyAsSent(apply, now, batch)
			for _, tx := range batch {
				for _, op := range tx.ops {
					if hint = op.delay; tx.kind == taking && op.charged {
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
		op.reserve, op.waitBudget = !plain && r.IntN(3) == 0, rule.Wait.Microseconds()/pick[int64](r, 1, 1, 4)
		tx.ops = append(tx.ops, op)
	}
	return tx
}

func TestStoresFollowTheModel(t *testing.T) {
	eachLua(t, 80, func(t *testing.T, client *luaServer, seed uint64) {
		r := rand.New(rand.NewPCG(seed, 2))
		lua, _ := luaWorld(t, client)
		apply := agreeing(t, seed, memoryWorld(t), lua)
		rule, reserving := randomRule(r, "rule", Algorithm(seed%4)), r.IntN(2) == 0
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
				final := pick(r, 0, 0, open[n].cost, open[n].cost/2, open[n].cost+3)
				apply(now, []*Transaction{{kind: settling, ops: []operation{open[n].settlement(final)}}})
				model.settle(now, open[n].calls, open[n].cost, final)
				open = slices.Delete(open, n, n+1)
				continue
			}
			tx := &Transaction{kind: taking, ops: []operation{newTestOp(rule, "key", randomCost(r, rule))}}
			op := &tx.ops[0]
			op.reserve, op.waitBudget = reserving, rule.Wait.Microseconds()
			apply(now, []*Transaction{tx})
			calls, wait := model.take(now, op.cost)
			if hint = op.delay; op.charged != (calls != nil) || op.delay != duration(wait) {
				t.Fatalf("seed %d, call %d, rule %+v, cost %d: charged %v after %v, the model says %v after %v",
					seed, i, *rule, op.cost, op.charged, op.delay, calls != nil, duration(wait))
			}
			for j, u := range op.usage {
				if want := model.remaining(j); rule.Wait == 0 && rule.Algorithm != LeakyBucket && u.Remaining != want {
					t.Fatalf("seed %d, call %d, rule %+v: limit %d has %d left, the model says %d", seed, i, *rule, j, u.Remaining, want)
				}
			}
			if reserving && op.charged {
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
		l := Limit{Count: pick[int64](r, 1, 2, 3, 7, 20), Per: time.Second}
		rule := &Rule{Name: "rule", Algorithm: SlidingWindow + Algorithm(seed%3), Limits: []Limit{l}, Wait: pick(r, 0, 3*time.Second)}
		apply, reserving := memoryWorld(t), r.IntN(2) == 0
		var counted []operation
		var hint time.Duration
		now := int64(startOfTests)
		for range 150 {
			now += randomPause(r, rule, hint)
			if n := len(counted) - 1 - r.IntN(8); n >= 0 && r.IntN(3) == 0 && counted[n].final == 0 {
				final := pick(r, 0, 0, counted[n].cost)
				apply(now, []*Transaction{{kind: settling, ops: []operation{counted[n].settlement(final)}}})
				counted[n].cost, counted[n].final = final, 1
				continue
			}
			tx := &Transaction{kind: taking, ops: []operation{newTestOp(rule, "key", randomCost(r, rule))}}
			tx.ops[0].reserve, tx.ops[0].waitBudget = reserving, rule.Wait.Microseconds()
			apply(now, []*Transaction{tx})
			if hint = tx.ops[0].delay; tx.ops[0].charged {
				counted = append(counted, tx.ops[0])
			}
		}
		counted = slices.DeleteFunc(counted, func(op operation) bool { return op.cost == 0 })
		slices.SortStableFunc(counted, func(a, b operation) int { return cmp.Compare(a.startAt, b.startAt) })
		per := l.Per.Microseconds()
		for i, first := range counted {
			var sum int64
			for _, last := range counted[i:] {
				sum += last.cost
				span := last.startAt - first.startAt
				if over := map[Algorithm]bool{
					SlidingWindow: span < per && sum > l.Count,
					TokenBucket:   (sum-l.Count)*per > (span+1)*l.Count,
					LeakyBucket:   (sum-last.cost)*per > (span+2)*l.Count,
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
		l := Limit{Count: 1 + r.Int64N(200), Per: pick(r, time.Second, time.Minute), Burst: 1 + r.Int64N(30)}
		rule := &Rule{Name: "rule", Algorithm: TokenBucket, Limits: []Limit{l}}
		peer := rate.NewLimiter(rate.Limit(float64(l.Count)/l.Per.Seconds()), int(l.Burst))
		now, refused := int64(startOfTests), 0
		for i := range 100 {
			now += r.Int64N(l.Per.Microseconds() / l.Count * l.Burst / 2)
			tx := &Transaction{kind: taking, ops: []operation{newTestOp(rule, "key", 1+r.Int64N(l.Burst))}}
			apply(now, []*Transaction{tx})
			op, at := &tx.ops[0], time.UnixMicro(now)
			wait := time.Duration(max(float64(op.cost)-peer.TokensAt(at), 0) / float64(peer.Limit()) * 1e9)
			if want := peer.AllowN(at, int(op.cost)); op.charged != want || (op.delay-wait).Abs() > 2*time.Microsecond {
				t.Fatalf("seed %d, call %d: charged %v, wait %v; x/time/rate says %v, %v", seed, i, op.charged, op.delay, want, wait)
			}
			refused += int(bit(!op.charged))
		}
		if refused == 0 || refused == 100 {
			t.Fatalf("seed %d refused %d of 100 calls, which compares nothing", seed, refused)
		}
	})
}

func TestMulDiv(t *testing.T) {
	// Beyond 2^53: remainders that add up to exactly the divisor, and quotients around the bound.
	cases := [][4]int64{
		{1e15 + 1, 1001, 1, 1002}, {1e15 + 1, 17, 1, 6}, {1<<50 + 1, 17, 1<<10 - 17, 1 << 10},
		{maxUnits, 30, 0, 10}, {maxUnits, 30, 10, 10}, {maxUnits - 1, 30, 29, 10}, {maxUnits, 41, 0, 10}, {maxUnits, 4, 0, 1},
	}
	r := rand.New(rand.NewPCG(1, 5))
	for range 10_000 {
		cases = append(cases, [4]int64{r.Int64N(1 << r.IntN(52)), r.Int64N(1 << r.IntN(50)), r.Int64N(1 << 50), 1 + r.Int64N(1<<r.IntN(50))})
	}
	for _, numbers := range cases {
		a, b, add, c := numbers[0], numbers[1], numbers[2], numbers[3]
		n := new(big.Int).Mul(big.NewInt(a), big.NewInt(b))
		q, rem := n.DivMod(n.Add(n, big.NewInt(add)), big.NewInt(c), new(big.Int))
		gotQ, gotRem := mulDiv(a, b, add, c)
		if huge := q.Cmp(big.NewInt(maxQuotient)) > 0; huge && gotQ != maxQuotient || !huge && (gotQ != q.Int64() || gotRem != rem.Int64()) {
			t.Fatalf("mulDiv(%d, %d, %d, %d) = %d, %d; want %v, %v", a, b, add, c, gotQ, gotRem, q, rem)
		}
	}
}
