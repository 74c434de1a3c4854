package count

import (
	"cmp"
	_ "embed"
	"maps"
	"regexp"
	"strconv"
	"strings"
)

var (
	//go:embed lua/struct.lua
	structLua string
	//go:embed lua/counters.lua
	countersLua string
	//go:embed lua/change.lua
	changeLua string
)

// luaNumbers are the constants that the script shares with Go.
var luaNumbers = map[string]int64{
	"FIXED_WINDOW": int64(FixedWindow), "SLIDING_WINDOW": int64(SlidingWindow), "LEAKY_BUCKET": int64(LeakyBucket),
	"BILLING_PERIOD": int64(counterKind(FixedWindow, billingPeriod)), "FOLLOWS": followsMark,
	"VERSION": formatVersion, "HAS_HOLDS": hasHolds, "HAS_GRANTS": hasGrants, "HAS_BILLING": hasBilling, "HAS_QUEUE": hasQueue,

	"RESERVE": ActionReserve, "SETTLE": ActionSettle, "TOP_UP": ActionTopUp, "CLOSE": ActionClose,
	"EXEMPT": roleExempt, "COUNTS": roleCounts, "TAKES_GRANTS": roleTakesGrants,
	"KIND": 1, "ROLE": 2, "PER": 3, "CAPACITY": 4, "OPENS_AT": 5, "RATE": 5, "ENDS_AT": 6, "STARTS_AT": 7, "OVERAGE": 8, // the fields of a LIMIT
	"BILLING_KEPT": 7,

	"MILLISECOND": Millisecond, "SLICES_PER_WINDOW": slicesPerWindow, "BUCKET_ENTRIES": bucketEntries, "BILLING_LIFE": billingLife,
	"HOLD_LEASE": HoldLease, "LAPSED_HOLD_LIFE": lapsedHoldLife, "WANTED_FOR": wantedFor, "EXPIRY_SLACK": 32,
	"MAX_EXACT": MaxExact, "MAX_UNITS": MaxUnits, "MAX_USED": MaxUsed, "MAX_QUOTIENT": MaxQuotient,
}

const (
	windowRecord, seriesRecord, entryRecord = "Bddddddd", "BddBBddddd", "dddd"
	headRecord                              = "BBBd"
	grantsRecord                            = "dddddddddddddc40B"
	// anyText in a format lets struct.pack join a string to a record, which saves making another.
	anyText = "c0"
)

// luaRecords are the records of format.go and arguments.go, as Lua's struct library writes
// them. Each also gets a constant for its length, such as ENTRY_SIZE.
var luaRecords = map[string]string{
	"HEAD": headRecord, "HOLDS": "dH", "HOLD": "dddddd", "GRANTS": grantsRecord, "LOT": "dddd", "BILLING": "ddddddd",
	"FOLLOWER": "Bd", "COUNTER": "Bd", "WINDOW": windowRecord, "HELD": "d", "SERIES": seriesRecord, "ENTRY": entryRecord,

	"LONE_WINDOW": headRecord + windowRecord,
	"GRANTS_THEN": grantsRecord + anyText,
	"THEN_WINDOW": anyText + windowRecord, "ENTRY_THEN": entryRecord + anyText,
	"THEN_SERIES": anyText + seriesRecord + anyText, "THEN_SERIES_AND_ENTRY": anyText + seriesRecord + anyText + entryRecord,

	"SETTLEMENT": "dddddd", "REPORT": "ddddddd", "LIMIT": "BBdddddd", "BALANCE": "dddd",
}

// Script returns Lua that defines change, followed by lua, which has constants and records of
// its own. Each name is replaced with its value: Redis runs a script's top level on every call,
// so declaring them would cost time.
func Script(lua string, numbers map[string]int64, records map[string]string) string {
	maps.Copy(numbers, luaNumbers)
	maps.Copy(records, luaRecords)
	values := map[string]string{}
	for name, n := range numbers {
		values[name] = strconv.FormatInt(n, 10)
	}
	for name, fields := range records {
		size := 0
		for field, bytes := range map[string]int{"B": 1, "H": 2, "I": 4, "d": 8, "c40": 40} {
			size += bytes * strings.Count(fields, field)
		}
		values[name], values[name+"_SIZE"] = "'<"+fields+"'", strconv.Itoa(size)
	}
	return regexp.MustCompile(`\b[A-Z][A-Z_]+\b`).ReplaceAllStringFunc(structLua+countersLua+changeLua+lua, func(name string) string {
		return cmp.Or(values[name], name)
	})
}
