// Package override keeps operators' changes to rate limits and locks in Redis, and brings
// them to every replica. docs/formats.md describes the stored format.
package override

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/protoguard/protoguard/internal/ground/duration"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

// MaxCount is the largest count that the limiter takes.
const MaxCount = 1_000_000_000_000_000

// MaxPermits is the most that a lock can have.
const MaxPermits = 1<<31 - 1

// A Target says which calls an override is for. There is at most one for each.
type Target struct {
	Rule string `json:"rule"`
	// Method is empty for every method that has the rule.
	Method string `json:"method,omitempty"`
	// Key is from [HashKey], or empty for everyone.
	Key string `json:"key,omitempty"`
	// Trial marks a candidate, which runs beside the live override of the same calls.
	Trial bool `json:"trial,omitempty"`
}

// HashKey hides a key of a rule, as the rule encodes it.
func HashKey(rule, key string) string { return keyhash.Sum(rule, key).String() }

// ID names the target's override, in a form that is easy to type.
func (t Target) ID() string {
	sum := keyhash.Sum(t.Rule, t.Method, t.Key)
	if t.Trial {
		sum = keyhash.Sum(t.Rule, t.Method, t.Key, "trial")
	}
	return hex.EncodeToString(sum[:8])
}

// An Override is one stored change.
type Override struct {
	Target
	Counts []Count `json:"counts,omitempty"`
	Shadow bool    `json:"shadow,omitempty"`
	Off    bool    `json:"off,omitempty"`
	Note   string  `json:"note,omitempty"`
	// Permits is for a lock, and comes without Counts, Shadow and Off.
	Permits *int `json:"permits,omitempty"`

	// ID is the field that holds it. The times are Redis's, and Ends may be zero.
	ID        string    `json:"-"`
	Set, Ends time.Time `json:"-"`
	// Tally is a trial's, as of the listing.
	Tally Tally `json:"-"`
	// Unreadable marks a damaged value, of which only the ID is known.
	Unreadable bool `json:"-"`
}

// A Count replaces that of the limit with the same period.
type Count struct {
	PerMillis int64 `json:"per_ms,omitempty"`
	Count     int64 `json:"count"`
	// Period is that of a policy.Limit with calendar or resets_at. PerMillis is then ignored.
	Period string `json:"period,omitempty"`
}

// NewCount returns a count for the limit with this Per and Period, of which one is set.
func NewCount(per time.Duration, period string, count int64) Count {
	return Count{PerMillis: per.Milliseconds(), Count: count, Period: period}
}

// Per returns the limit's per, or zero where it has a Period.
func (c Count) Per() time.Duration {
	if c.Period != "" {
		return 0
	}
	return time.Duration(c.PerMillis) * time.Millisecond
}

// CountFor returns the count that o, which may be nil, gives a limit.
func (o *Override) CountFor(per time.Duration, period string) (count int64, ok bool) {
	if o == nil {
		return 0, false
	}
	for _, c := range o.Counts {
		if c.Per() == per && c.Period == period {
			return c.Count, true
		}
	}
	return 0, false
}

// Effect describes the change, such as "50 per 1m, shadow".
func (o *Override) Effect() string {
	var parts []string
	for _, c := range o.Counts {
		parts = append(parts, fmt.Sprintf("%d per %s", c.Count, duration.FormatPeriod(c.Per(), c.Period)))
	}
	switch {
	case o.Unreadable:
		return "unreadable"
	case o.Permits != nil:
		return fmt.Sprintf("%d at a time", *o.Permits)
	case o.Off:
		return "off"
	case o.Shadow:
		parts = append(parts, "shadow")
	case o.Trial && len(parts) > 0:
		parts = append(parts, "trial")
	}
	return strings.Join(parts, ", ")
}

func (o *Override) endedBy(now time.Time) bool { return !o.Ends.IsZero() && !o.Ends.After(now) }

// decode reads "<set> <ends> <JSON>", and a trial's tally on a second line.
func decode(id, value string) *Override {
	value, tally, _ := strings.Cut(value, "\n")
	o := &Override{ID: id, Tally: decodeTally(tally)}
	set, rest, _ := strings.Cut(value, " ")
	ends, body, _ := strings.Cut(rest, " ")
	var setOK, endsOK bool
	o.Set, setOK = decodeTime(set)
	o.Ends, endsOK = decodeTime(ends)
	outOfBounds := func(c Count) bool { return c.Count < 0 || c.Count > MaxCount || c.Period == "" && c.PerMillis <= 0 }
	if !setOK || !endsOK || json.Unmarshal([]byte(body), o) != nil || o.Target.ID() != id ||
		o.Effect() == "" || slices.ContainsFunc(o.Counts, outOfBounds) || o.Permits != nil && (*o.Permits < 0 || *o.Permits > MaxPermits) {
		return &Override{ID: id, Unreadable: true}
	}
	return o
}

func decodeTime(text string) (time.Time, bool) {
	micros, err := strconv.ParseInt(text, 10, 64)
	if err != nil || micros == 0 {
		return time.Time{}, err == nil
	}
	return time.UnixMicro(micros).UTC(), true
}
