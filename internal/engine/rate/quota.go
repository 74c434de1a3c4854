package rate

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/protoguard/protoguard/ratelimit"
)

// A Quota is the state of one limit. interceptor.Quota documents its fields.
type Quota struct {
	Rule                 string
	Count                int64
	Per                  time.Duration
	Remaining            int64
	Reset                time.Duration
	Used, Granted        int64
	Period               string
	PeriodEnd            time.Time
	Overage, OverageLeft int64
}

// ID names the limit to callers, as in "per-ip/1m" or "tokens/month".
func (q Quota) ID() string { return q.Rule + "/" + cmp.Or(q.Period, idDuration(q.Per)) }

// idDuration writes 1h as "1h", not "1h0m0s". A day stays "24h", since programs compare IDs.
func idDuration(d time.Duration) string {
	text := d.String()
	for _, tail := range []string{"m0s", "h0m"} {
		if strings.HasSuffix(text, tail) {
			text = text[:len(text)-2]
		}
	}
	return text
}

// TightestFirst sorts quotas by what remains of them, and returns them.
func TightestFirst(quotas []Quota) []Quota {
	slices.SortStableFunc(quotas, func(a, b Quota) int {
		return cmp.Or(cmp.Compare(a.Remaining, b.Remaining), cmp.Compare(b.Reset, a.Reset))
	})
	return quotas
}

// Standing is [Limit.Balance] as a call is told it. Used and PeriodEnd are set only
// for a limit with a period, as interceptor.Quota documents.
func (l *Limit) Standing(i int, result ratelimit.Result) Quota {
	q := l.Balance(i, result)
	if q.Period == "" {
		q.Used, q.PeriodEnd = 0, time.Time{}
	}
	return q
}

// Balance returns where limit i stands in a result of the rule.
func (l *Limit) Balance(i int, result ratelimit.Result) Quota {
	limit, u := l.Limits[i], &result.Limits[i]
	q := Quota{
		Rule: l.Name, Count: u.Count, Per: limit.Per, Remaining: u.Remaining, Reset: u.Reset,
		Used: u.Used, Granted: u.Granted, Period: limit.Period, PeriodEnd: u.PeriodEnd, Overage: u.Overage, OverageLeft: u.OverageLeft,
	}
	if result.Verdict == ratelimit.Banned {
		q.Remaining, q.Reset = 0, max(q.Reset, result.RetryAfter)
	}
	return q
}

// Reasons has the name that callers and metrics see for each of the limiter's refusals.
var Reasons = map[ratelimit.Verdict]string{
	ratelimit.Limited:   "RATE_LIMITED",
	ratelimit.Banned:    "BANNED",
	ratelimit.TooCostly: "COST_EXCEEDS_LIMIT",
}
