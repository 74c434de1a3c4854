package ratelimit

import (
	"encoding/json"
	"os"
	"slices"
	"testing"
	"time"
)

// A fixture is a stored value, and what a later call must find in it.
type fixture struct {
	About, Key, Value string
	Rule              Rule
	Now               int64
	Want              Result
}

func readFixtures(t testing.TB) []fixture {
	t.Helper()
	data, err := os.ReadFile("testdata/format-r1.json")
	var fixtures []fixture
	if err == nil {
		err = json.Unmarshal(data, &fixtures)
	}
	if err != nil || len(fixtures) == 0 {
		t.Fatalf("%d fixtures: %v", len(fixtures), err)
	}
	return fixtures
}

func TestStoredFormatStillOpens(t *testing.T) {
	eachLua(t, 1, func(t *testing.T, client *luaServer, _ uint64) {
		for _, f := range readFixtures(t) {
			lua, prefix := luaWorld(t, client)
			tx := &Transaction{kind: taking, ops: []operation{newTestOp(&f.Rule, "+15550100", 1)}}
			if key := tx.Keys()[0]; key != f.Key {
				t.Errorf("%s: the key is now %s, not %s", f.About, key, f.Key)
			}
			tx.ops[0].waitBudget = f.Rule.Wait.Microseconds()
			key := prefix + tx.ops[0].id.String()
			client.Set(t.Context(), key, f.Value, time.Minute)
			client.HSet(t.Context(), prefix, key, f.Now+1)
			lua(f.Now, []*Transaction{tx})
			got := tx.ops[0].result()
			if got.Verdict != f.Want.Verdict || got.RetryAfter != f.Want.RetryAfter || !slices.Equal(got.Limits, f.Want.Limits) {
				t.Errorf("%s:\n got %+v\nwant %+v", f.About, got, f.Want)
			}
		}
	})
}

func FuzzDecode(f *testing.F) {
	for _, fixture := range readFixtures(f) {
		f.Add(fixture.Value, uint8(fixture.Rule.Algorithm))
	}
	f.Fuzz(func(t *testing.T, value string, algorithm uint8) {
		rule := &Rule{Name: "rule", Algorithm: Algorithm(algorithm % 4), Limits: []Limit{{Count: 5, Per: time.Minute}}}
		tx := &Transaction{kind: taking, ops: []operation{newTestOp(rule, "", 1)}}
		if _, err := tx.Run(time.UnixMicro(startOfTests), []string{value}); err != nil {
			return
		}
		var s, again state
		if err := s.decode(value, startOfTests); err != nil {
			t.Fatal(err)
		}
		first := string(s.encode(nil, 0))
		if err := again.decode(first, startOfTests); err != nil || string(again.encode(nil, 0)) != first {
			t.Fatalf("%q became %q, then %q: %v", value, first, again.encode(nil, 0), err)
		}
	})
}

// A webhook that is delivered again after a deploy must find its ID, with the same hash.
func TestAnAdjustmentThatAReleaseRecordedIsADuplicate(t *testing.T) {
	rule := &Rule{Name: "tokens", Limits: []Limit{{Count: 5, Calendar: CalendarMonth}}}
	for kind, hash := range map[kind]string{granting: "84249256089235", grantingUntilUsed: "27156647340761", charging: "732366523040255", refunding: "90107633026226"} {
		tx := adjustTx(rule, "ann", "invoice-1", kind, 500)
		_, err := tx.Run(time.UnixMicro(startOfTests), []string{"", "[1798217123456789,0,0,0,0,7776000000," + hash + ",0,0,0,1,789,0," + hash + ",0]"})
		if record := tx.ops[1]; err != nil || tx.Keys()[1] != "r1:tokens:Yk7merKIw1eA8E_gYmgKfA" || record.charged || record.moved != record.final {
			t.Errorf("kind %d, in %q: %+v, %v", kind, tx.Keys(), record, err)
		}
	}
}
