package ratelimit

import (
	"cmp"
	_ "embed"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/protoguard/protoguard/internal/redislink"
)

var (
	//go:embed lua/struct.lua
	structLua string
	//go:embed lua/change.lua
	changeLua string
	//go:embed lua/batch.lua
	batchLua string
)

// luaNumbers are the constants that the script shares with Go.
var luaNumbers = map[string]int64{
	"FIXED_WINDOW": int64(FixedWindow), "SLIDING_WINDOW": int64(SlidingWindow), "LEAKY_BUCKET": int64(LeakyBucket),
	"BILLING_PERIOD": int64(counterKind(FixedWindow, billingPeriod)), "FOLLOWS": followsMark,
	"VERSION": formatVersion, "HAS_HOLDS": hasHolds, "HAS_GRANTS": hasGrants, "HAS_QUEUE": hasQueue, "LATCHED": latchMark,

	"RESERVE": actionReserve, "SETTLE": actionSettle, "TOP_UP": actionTopUp, "CLOSE": actionClose, "READ": actionRead, "REWRITE": actionRewrite,
	"LAST": lastFlag, "SHADOW": shadowFlag, "EXEMPT": roleExempt, "TAKES_GRANTS": roleTakesGrants,

	"MILLISECOND": millisecond, "SLICES_PER_WINDOW": slicesPerWindow, "BUCKET_ENTRIES": bucketEntries, "BILLING_LIFE": billingLife,
	"HOLD_LEASE": holdLease, "LAPSED_HOLD_LIFE": lapsedHoldLife, "WANTED_FOR": wantedFor, "EXPIRY_SLACK": 32,
	"MAX_EXACT": maxExact, "MAX_UNITS": maxUnits, "MAX_USED": maxUsed, "MAX_QUOTIENT": maxQuotient,
}

// luaRecords are the records of format.go and batch.go, as Lua's struct library writes
// them. Each also gets a constant for its length, such as ENTRY_SIZE.
var luaRecords = map[string]string{
	"HEAD": "BBBdd", "HOLDS": "dH", "HOLD": "ddddd", "GRANTS": "ddddddddddd", "FORMER_GRANTS": "dddd",
	"FOLLOWER": "Bd", "WINDOW": "Bdddddd", "SERIES": "BBBddddd", "ENTRY": "dddd", "LATCH": "Bdd",

	"OPERATION": "HBBHHBd", "SETTLEMENT": "dddddd", "REPORT": "dddddd", "LIMIT": "BBdddd", "REWRITING": "dd", "REWRITTEN_KEY": "Hd",
	"REPLY": "dH", "EXCEPTION": "HBd", "SIZED": "BI",
}

// batchScript has each constant's name replaced with its value. Redis runs a script's top
// level on every call, so declaring them would cost time.
var batchScript = sync.OnceValue(func() string {
	values := map[string]string{"MOVED": "'" + redislink.Moved + "'"}
	for name, n := range luaNumbers {
		values[name] = strconv.FormatInt(n, 10)
	}
	for name, fields := range luaRecords {
		size := len(fields) + strings.Count(fields, "H") + 3*strings.Count(fields, "I") + 7*strings.Count(fields, "d")
		values[name], values[name+"_SIZE"] = "'<"+fields+"'", strconv.Itoa(size)
	}
	return regexp.MustCompile(`\b[A-Z][A-Z_]+\b`).ReplaceAllStringFunc(structLua+changeLua+batchLua, func(name string) string {
		return cmp.Or(values[name], name)
	})
})
