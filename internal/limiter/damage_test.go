package limiter

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

// damageRules are the rules that meet a stored text. Their periods are those of
// the sample values, so that the script takes an interest.
var damageRules = func() (rules []*Rule) {
	minute, day := count.Limit{Count: 6, Per: time.Minute}, count.Limit{Count: 10, Per: 24 * time.Hour}
	for algorithm := range count.LeakyBucket + 1 {
		rules = append(rules,
			&Rule{Name: "rule", Algorithm: algorithm, Limits: []count.Limit{minute}},
			&Rule{Name: "rule", Algorithm: algorithm, Limits: []count.Limit{minute, day}},
			&Rule{Name: "rule", Algorithm: algorithm, Limits: []count.Limit{minute}, Wait: time.Minute, Ban: time.Hour})
	}
	return append(rules,
		&Rule{Name: "rule", Limits: []count.Limit{{Count: 6, Per: 60001 * time.Millisecond}}},
		&Rule{Name: "rule", Limits: []count.Limit{{Count: 6, Calendar: count.CalendarDay}}},
		billed(6, time.Hour))
}()

// sampleValues are sound at startOfTests, and between them use every field.
var sampleValues = []string{
	"3001821712300000003",
	"30018217123000000014024821712300000009",
	"[1798217123000000,0,0,0,0,60000,3,0,0,0,1,5000000,1000,3,1]",
	"[1798217123000000,0,0,0,1,60000,5,0,0,0,2,9000000,1000000,3,0,0,0,2,1]",
	"[1798217123000000,0,1798217124000000,0,1,60000,1,0,0,0,1,0,0,1,0,1,86400000,9,0,0,0,1,0,0,9,0]",
	"[1798217123000000,0,0,0,2,60000,4,6,30000000,1,1,5000000,0,4,0]",
	"[1798217123000000,0,0,0,2,60000,5,6,0,0,0,2,86400000,9,10,7,0,2,900,0,4,0,0,0,1,1]",
	"[1798217123000000,30000000,0,2,20000000,1,10000000,1,3,60000,1,6,0,0,1,0,0,1,0]",
	"[1798217100000000,0,0,0,3,60000,1,6,0,0,1,0,0,1,0]",
	"[1798217123000000,0,0,0,0,60000,1,0,0,0,1,0,0,1,0,2,1000,9,3,0,3596434250000,1,0,0,4,0]",
	// A calendar day and a billing period, each with grants.
	"[1798217123000000,0,0,0,0,26077001,7,14385945600002,0,0,1,0,0,7,1,1,316223999998,1,1,0,0,1,0,0,1,0," +
		"1,316223999995,1,1,0,0,1,0,0,1,0,1,316223999988,1,1798243200000,0,0,1,0,0,1,0]",
	"[1798217123000000,0,0,0,0,34560000001,6,14385736992006,0,0,1,0,0,6,0,1,316223999999,1,2,0,0,1,0,0,1,0," +
		"1,316223999993,1,1,0,0,1,0,0,1,0,1,316223999986,1,1798217124000,0,0,1,0,0,1,0]",
}

// sampleWriters has, for each of sampleValues, the index in damageRules of the rule that wrote it.
var sampleWriters = []int{0, 1, 0, 3, 4, 6, 7, 9, 9, 1, 13, 14}

var damagedValues = []string{
	"moved", "moved 0 s 3001821712300000003", "?", " ", "two words", "[]", "[,]", "[1,2]", `{"a":1}`, "\xff\x00", "[1,0,0,0,]", "[1,0,0,0] ", "[1,0,0,0]\n", "[1,0,0,99999999999]",
	"[1,0,0,0,0,316224000001,0,0,0,0,0]", // a period above the maximum
	"[9007199254740993,0,0,0]", "[1,9007199254740991,0,0]", "[1,0,99999999999999999999,0]",
	"[1798217123000000,0,0,0,0,60000,3,0,0,99999999999999999999,1,0,0,3,0]",
	"[1798217123000000,0,0,0,0,60000,3,0,0,0,1,0,0,3,99999999999999999999]",
	"[1798217123000000,0,0,0,1,60000,3,0,0,0,1,99999999999999999999,0,3,0]",
	"[1798217123000000,0,0,0,1,60000,6,0,0,0,2,0,0,3,0,70000000,0,3,0]", // entries out of order
	"[1798217123000000,30000000,0,2,0,1,40000000,9,3,60000,1,6,0,0,0]",  // free places out of order
	"[1798217123000000,0,0,0,2,60000,4,9007199254740991,30000000,0,0]",  // a rate above the maximum
	"3001 21712300000003", "300182171230000003 ", "30010x2EB5E5A2D3003", // Lua's tonumber takes these
	"3001-21712300000003", "30018217123000003.0", "30018.2171230000e14", "3001821712300000000",
	"3001821712300000001402482171230000009 ", "30018217123000000014024 21712300000009",
	"3001 82171230001e4 ", "300182171230001e+04", "30018217123000000014024 82171230001e4 ", // as numbers, open windows
	"[1,0,0,0,0,1,0,8,0,0,0]", "[1,0,0,0,0,1,0,7,0,0,0]", "[1,0,0,0,0,1,0,48000000000009,0,0,0]", // periods of no kind, or too late
	"[1,0,0,0,1,316224000000,0,1,0,0,0]", "[1,0,0,0,1,316223999985,0,1,0,0,0]", "[1,0,0,0,1,316223999986,0,6000000000001,0,0,0]", // and grants
	"4001xxxxxxxxxxxxxxx", "9999999999999999999", "3000821712300000003", "0000821712300000003",
}

// oddValues are readable, though no store writes them.
var oddValues = []string{
	"[01798217123000000,00,0,0,0,060000,3,0,0,0,1,0,0,03,0]",
	"[1798217123456789,0,0,0,1,60000,6,0,0,0,1,60000000,0,6,0]", // an entry that had already ended
	"30018217000000000064024821712400000001",                    // an ended window beside a future one
	"30018217064000000064024821712500000001",                    // one that ends before the other begins
	"2060821712300000003",
}

// meetText puts value under one key, and runs a batch of calls on it and on a
// sound key. It fails unless Lua and Go make the same of the value, and returns
// whether they can read it.
func meetText(t *testing.T, client *luaServer, value string, rule *Rule, calls uint8) (readable bool) {
	t.Helper()
	prefix := "{" + redistest.Namespace(t) + "}"
	sound := &Transaction{kind: taking, ops: []operation{newTestOp(rule, "sound", 1)}}
	batch := []*Transaction{sound}
	for range 1 + calls%4 {
		op := newTestOp(rule, "damaged", 1+int64(calls>>2&1))
		op.Reserve, op.WaitBudget = calls>>3&3 == 3, rule.Wait.Microseconds()
		batch = append(batch, &Transaction{kind: taking, ops: []operation{op}})
	}
	key := prefix + batch[1].ops[0].id.String()
	defer client.Del(t.Context(), prefix, key, prefix+sound.ops[0].id.String())
	if err := errors.Join(client.Set(t.Context(), key, value, 0).Err(), client.HSet(t.Context(), prefix, key, startOfTests+1).Err()); err != nil {
		t.Fatal(err)
	}
	if err := runLua(t, client, prefix, startOfTests, batch); err != nil || sound.err != nil || !sound.ops[0].Charged {
		t.Fatalf("%q under %+v failed the call on another key: %v", value, *rule, errors.Join(err, sound.err))
	}

	var want, got count.State
	readable = want.Decode(value, startOfTests) == nil
	stored := client.Get(t.Context(), key).Val()
	for _, tx := range cloneBatch(batch[1:]) {
		if readable {
			tx.run(startOfTests, []*count.State{&want})
		}
	}
	switch {
	case readable != (batch[1].err == nil):
		t.Fatalf("%q under %+v: readable in Go is %v, but on Redis the call got %v", value, *rule, readable, batch[1].err)
	case !readable && stored != value:
		t.Fatalf("%q under %+v was overwritten with %q", value, *rule, stored)
	case readable && clockOf(&want) < count.MaxTime-count.MaxSpan.Microseconds(): // or a ban could pass the end of time
		if err := got.Decode(stored, startOfTests); err != nil || !slices.Equal(usedOf(&got, rule), usedOf(&want, rule)) {
			t.Fatalf("%q under %+v became %q in Lua and %q in Go: %v", value, *rule, stored, want.Encode(nil, 0), err)
		}
	}
	return readable
}

func usedOf(s *count.State, rule *Rule) (used []int64) {
	op := newTestOp(rule, "", 1)
	s.Inspect(op.arithmetic(), startOfTests)
	for _, u := range op.Usage {
		used = append(used, u.Used, u.Granted)
	}
	return used
}

// clockOf returns the time up to which calls are queued.
func clockOf(s *count.State) int64 {
	head := count.Reader{Rest: string(s.Encode(nil, 0)[3:])}
	return head.Number(0, count.MaxExact)
}

func TestADamagedValueFailsOnlyItsOwnCalls(t *testing.T) {
	eachLua(t, 1, func(t *testing.T, client *luaServer, _ uint64) {
		for _, value := range slices.Concat(sampleValues, oddValues, damagedValues) {
			for i, rule := range damageRules {
				if readable := meetText(t, client, value, rule, uint8(i/3)); readable == slices.Contains(damagedValues, value) {
					t.Fatalf("%q: readable is %v", value, readable)
				}
			}
		}
	})
}

// damage changes a byte of value or, in an array, a whole number.
func damage(r *rand.Rand, value string) string {
	if value[0] != '[' || r.IntN(5) == 0 {
		i := r.IntN(len(value))
		return value[:i] + pick(r, "0", "1", "4", "9", strconv.Itoa(r.IntN(10)), " ", ",", "e", ".", "-", "", "00") + value[i+1:]
	}
	numbers := strings.Split(strings.Trim(value, "[]"), ",")
	i := r.IntN(len(numbers))
	bound := pick(r, 1, 3, 6, 60_000_000, startOfTests, count.MaxSpan.Milliseconds(), count.MaxUnits, count.MaxUsed, count.MaxTime, 18_000_000_000_001, 1<<53, r.Int64N(1<<r.IntN(62))+1)
	numbers[i] = pick(r, strconv.FormatInt(bound+r.Int64N(3)-1, 10), strconv.FormatInt(bound, 10), pick(r, numbers...), pick(r, "0", "0"+numbers[i], strings.Repeat("9", 400)))
	if r.IntN(20) == 0 {
		numbers = numbers[:i+1]
	}
	return "[" + strings.Join(numbers, ",") + "]"
}

func TestLuaAndGoAgreeOnDamagedValues(t *testing.T) {
	eachLua(t, 60, func(t *testing.T, client *luaServer, seed uint64) {
		r := rand.New(rand.NewPCG(seed, 7))
		const rounds = 100
		var readable int64
		for range rounds {
			sample := r.IntN(len(sampleValues))
			value, rule := sampleValues[sample], pick(r, damageRules...)
			if r.IntN(3) > 0 {
				rule = damageRules[sampleWriters[sample]]
			}
			for range pick(r, 1, 1, 2) {
				value = damage(r, value)
			}
			readable += bit(meetText(t, client, value, rule, uint8(r.IntN(256))))
		}
		if readable == 0 || readable == rounds {
			t.Fatalf("seed %d: %d of %d values were readable, which compares too little", seed, readable, rounds)
		}
	})
}

// A value in the present format that is cut short, or goes on, is damaged too.
func TestAValueOfTheWrongLengthFailsOnlyItsOwnCalls(t *testing.T) {
	eachLua(t, 1, func(t *testing.T, client *luaServer, _ uint64) {
		for i, sample := range sampleValues {
			var s count.State
			if err := s.Decode(sample, startOfTests); err != nil {
				t.Fatal(err)
			}
			value := string(s.Encode(nil, s.Expiry()))
			for _, text := range []string{value, value[:1], value[:18], value[:len(value)-1], value + "x", "\x03" + value[1:9], "\x00" + value} {
				for _, rule := range damageRules[i%3*5:][:5] {
					if readable := meetText(t, client, text, rule, uint8(i)); readable != (text == value) {
						t.Fatalf("%q: readable is %v", text, readable)
					}
				}
			}
		}
	})
}

func FuzzLuaAndGoAgree(f *testing.F) {
	for i, value := range slices.Concat(sampleValues, oddValues, damagedValues) {
		f.Add(value, uint8(i), uint8(i))
	}
	clients := []*luaServer{newLuaServer(f, "redis", true), newLuaServer(f, "redis", false)}
	f.Fuzz(func(t *testing.T, value string, rule, calls uint8) {
		for _, client := range clients {
			meetText(t, client, value, damageRules[int(rule)%len(damageRules)], calls)
		}
	})
}

// MGET reads a key of another type as missing, and SET replaces it.
func TestAKeyOfAnotherTypeCountsAsUnused(t *testing.T) {
	eachLua(t, 1, func(t *testing.T, client *luaServer, _ uint64) {
		for _, rule := range damageRules {
			lua, prefix := luaWorld(t, client)
			key := prefix + newTestOp(rule, "key", 1).id.String()
			if err := errors.Join(client.RPush(t.Context(), key, "a list").Err(), client.HSet(t.Context(), prefix, key, startOfTests+1).Err()); err != nil {
				t.Fatal(err)
			}
			apply := agreeing(t, 0, memoryWorld(t), lua)
			for range 2 {
				apply(startOfTests, []*Transaction{
					{kind: taking, ops: []operation{newTestOp(rule, "key", 1)}},
					{kind: taking, ops: []operation{newTestOp(rule, "other", 1)}},
				})
			}
		}
	})
}
