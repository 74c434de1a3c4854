package limiter

import (
	"encoding/json"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/testing/expect"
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
			tx.ops[0].WaitBudget = f.Rule.Wait.Microseconds()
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
		rule := &Rule{Name: "rule", Algorithm: count.Algorithm(algorithm % 4), Limits: []count.Limit{{Count: 5, Per: time.Minute}}}
		tx := &Transaction{kind: taking, ops: []operation{newTestOp(rule, "", 1)}}
		if _, err := tx.Run(time.UnixMicro(startOfTests), []string{value}); err != nil {
			return
		}
		var s, again count.State
		if err := s.Decode(value, startOfTests); err != nil {
			t.Fatal(err)
		}
		first := string(s.Encode(nil, 0))
		if err := again.Decode(first, startOfTests); err != nil || string(again.Encode(nil, 0)) != first {
			t.Fatalf("%q became %q, then %q: %v", value, first, again.Encode(nil, 0), err)
		}
	})
}

// A webhook that is delivered again after a deploy must find its ID, with the same hash.
func TestAnAdjustmentThatAReleaseRecordedIsADuplicate(t *testing.T) {
	rule := &Rule{Name: "tokens", Limits: []count.Limit{{Count: 5, Calendar: count.CalendarMonth}}}
	for kind, hash := range map[count.Change]string{count.Granting: "84249256089235", count.GrantingUntilUsed: "27156647340761", count.Charging: "732366523040255", count.Refunding: "90107633026226"} {
		tx := adjustTx(rule, "ann", "invoice-1", kind, 500)
		_, err := tx.Run(time.UnixMicro(startOfTests), []string{"", "[1798217123456789,0,0,0,0,7776000000," + hash + ",0,0,0,1,789,0," + hash + ",0]"})
		if record := tx.ops[1]; err != nil || tx.Keys()[1] != "r1:tokens:Yk7merKIw1eA8E_gYmgKfA" || record.Charged || record.Moved != record.Final {
			t.Errorf("kind %d, in %q: %+v, %v", kind, tx.Keys(), record, err)
		}
	}
}

// Bytes in format 2 that are written out here, so that no change of the encoder can move them.
func TestFormat2StillOpens(t *testing.T) {
	const now = startOfTests
	record := func(tags []byte, numbers ...int64) string { return string(count.AppendNumbers(tags, numbers...)) }
	head := func(counters, sections byte) string { return record([]byte{2, counters, sections}, now) }
	minute, monthEnd := time.Minute.Microseconds(), instant("2027-01-01T00:00:00Z")
	entry := record(nil, now-5, now-5, 3, 0)
	series := func(kind byte, rate, refundable int64) string {
		return record([]byte{kind}, minute, 11) + record([]byte{1, 0}, 3, rate, 0, refundable, now+minute) + entry
	}
	perMinute, monthly := count.Limit{Count: 10, Per: time.Minute}, count.Limit{Count: 10, Calendar: count.CalendarMonth}
	month := record([]byte{7}, 31*count.OneDay, 11, monthEnd) + entry
	for name, c := range map[string]struct {
		value     string
		rule      *Rule
		remaining int64 // after one more unit
	}{
		"fixed":   {head(1, 0) + record([]byte{0}, minute, 11, 0) + entry, version(count.FixedWindow, perMinute), 6},
		"sliding": {head(1, 0) + series(1, 0, 0), version(count.SlidingWindow, perMinute), 6},
		"bucket":  {head(1, 0) + series(2, 10, 3), version(count.TokenBucket, perMinute), 6},
		"hold":    {head(1, 1) + record(nil, 0) + record([]byte{1, 0}, 77, now+minute, 5, 3, 3, 0) + month, version(count.FixedWindow, monthly), 4},
		"grants": {
			head(1, 2) + record(nil, 20, 300, 0, 0, 0, 0, 3, 11, monthEnd, 0, 0, 9e15, monthEnd, 0, 0, 0, monthEnd, 0) + record([]byte{2}, 7, 0, 20, 20, 8, 9e15, 300, 300) + month,
			version(count.FixedWindow, monthly), 326,
		},
		"billing": {head(1, 4) + record(nil, 0, monthEnd, 0, 2, 0, 1, monthEnd) + month, version(count.FixedWindow, monthly), 8},
		"queue":   {head(1, 8) + month + record(nil, now, now+minute) + "\x00\x00", version(count.FixedWindow, monthly), 6},
	} {
		t.Run(name, func(t *testing.T) {
			eachLua(t, 1, func(t *testing.T, client *luaServer, _ uint64) {
				lua, prefix := luaWorld(t, client)
				tx := takeTx(c.rule, 1)
				key := prefix + tx.ops[0].id.String()
				client.Set(t.Context(), key, c.value, time.Minute)
				client.HSet(t.Context(), prefix, key, now+1)
				lua(now, []*Transaction{tx})
				expect.Equal(t, "remaining", tx.ops[0].Usage[0].Remaining, c.remaining)
			})
		})
	}
}
