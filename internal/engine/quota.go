package engine

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/protoguard/protoguard/internal/ground/duration"
	"github.com/protoguard/protoguard/ratelimit"
)

// A Quota is the state of one limit. interceptor.Quota documents its fields.
type Quota struct {
	Rule          string
	Count         int64
	Per           time.Duration
	Remaining     int64
	Reset         time.Duration
	Used, Granted int64
	Period        string
	PeriodEnd     time.Time
}

// ID names the limit to callers, as in "per-ip/1m" or "tokens/month".
func (q Quota) ID() string { return q.Rule + "/" + cmp.Or(q.Period, idDuration(q.Per)) }

// A Violation is a limit that had no room for a call.
type Violation struct {
	Quota
	Message string
}

// Quotas returns the limits that admitted the call whose handler has ctx, and the calls
// around it, tightest first. It puts them in buffer, which is empty, if they fit.
func Quotas(ctx context.Context, buffer []Quota) []Quota {
	for c, s := callIn(ctx); c != nil; c, s = callIn(c.Context) {
		if rest := buffer[len(buffer):]; s != nil {
			buffer = append(buffer, s.quotas(rest)...)
		} else {
			buffer = append(buffer, c.quotas(rest)...)
		}
	}
	return TightestFirst(buffer)
}

// callIn returns the innermost call whose handler has ctx, if any, and its stream, if any.
func callIn(ctx context.Context) (*call, *Stream) {
	switch source := ctx.Value(quotasKey{}).(type) {
	case *call:
		return source, nil
	case *Stream:
		return &source.call, source
	}
	return nil, nil
}

// quotasKey finds the call or the stream in a handler's context.
type quotasKey struct{}

func (c *call) quotas(buffer []Quota) []Quota {
	return TightestFirst(c.reserved.appendQuotas(c.afterRead.appendQuotas(c.admitted.appendQuotas(buffer))))
}

// TightestFirst sorts quotas by what remains of them, and returns them.
func TightestFirst(quotas []Quota) []Quota {
	slices.SortStableFunc(quotas, func(a, b Quota) int {
		return cmp.Or(cmp.Compare(a.Remaining, b.Remaining), cmp.Compare(b.Reset, a.Reset))
	})
	return quotas
}

func (ch *charge) appendQuotas(quotas []Quota) []Quota {
	if !ch.granted() {
		return quotas
	}
	for i, result := range ch.decision.Results {
		quotas = ch.appendResult(quotas, i, result)
	}
	return quotas
}

// appendResult appends the limits of check i, as they stand in result.
func (ch *charge) appendResult(quotas []Quota, i int, result ratelimit.Result) []Quota {
	rule := ch.checks[i].Rule
	for j := range result.Limits {
		if !rule.Shadow && !rule.Limits[j].Exempt {
			quotas = append(quotas, ch.limits[i].quota(j, result))
		}
	}
	return quotas
}

// quota is balance for a call. Programs compare whole Quotas, so that of a limit
// with a Per has no more fields than it always had.
func (l *RateLimit) quota(i int, result ratelimit.Result) Quota {
	q := l.balance(i, result)
	if q.Period == "" {
		q.Used, q.PeriodEnd = 0, time.Time{}
	}
	return q
}

// balance returns where limit i stands in a result of the rule.
func (l *RateLimit) balance(i int, result ratelimit.Result) Quota {
	limit, u := l.Limits[i], &result.Limits[i]
	q := Quota{
		Rule: l.Name, Count: u.Count, Per: limit.Per, Remaining: u.Remaining, Reset: u.Reset,
		Used: u.Used, Granted: u.Granted, Period: limit.Period, PeriodEnd: u.PeriodEnd,
	}
	if result.Verdict == ratelimit.Banned {
		q.Remaining, q.Reset = 0, max(q.Reset, result.RetryAfter)
	}
	return q
}

var verdictReasons = map[ratelimit.Verdict]reason{
	ratelimit.Limited:   reasonRateLimited,
	ratelimit.Banned:    reasonBanned,
	ratelimit.TooCostly: reasonCostExceedsLimit,
}

// limitRefusal names every full limit, and blames the rule that keeps the caller
// out for longest.
func (c *call) limitRefusal(ch *charge, d *ratelimit.Decision) *Refusal {
	var violations []Violation
	blamed, longest := 0, time.Duration(-1)
	for i, result := range d.Results {
		if result.Verdict == ratelimit.Allowed || ch.checks[i].Rule.Shadow {
			continue
		}
		violations = ch.appendViolations(violations, i, result)
		if wait := cmp.Or(result.RetryAfter, math.MaxInt64); wait > longest {
			blamed, longest = i, wait
		}
	}
	r := c.refusal(verdictReasons[d.Results[blamed].Verdict], &ch.limits[blamed].Rule, nil)
	r.RetryAfter, r.Violations = d.RetryAfter, violations

	var messages []string
	for _, v := range violations {
		if !slices.Contains(messages, v.Message) {
			messages = append(messages, v.Message)
		}
	}
	r.Message = cmp.Or(strings.Join(messages, "; "), r.Message)
	return r
}

// appendViolations adds the full limits of check i. A ban outlasts the limit that
// caused it, and is then put down to the rule's first.
func (ch *charge) appendViolations(violations []Violation, i int, result ratelimit.Result) []Violation {
	rule := ch.checks[i].Rule
	anyFull := slices.ContainsFunc(result.Limits, func(u ratelimit.Usage) bool { return u.Full })
	for j, usage := range result.Limits {
		if rule.Limits[j].Exempt || anyFull && !usage.Full {
			continue
		}
		v := Violation{Quota: ch.limits[i].quota(j, result), Message: ch.limits[i].Limits[j].Message}
		if v.Message == "" {
			text := verdictReasons[result.Verdict].message
			if rule.Limits[j].Count == 0 {
				text = "the rate limit allows no calls"
			}
			v.Message = fmt.Sprintf("%s (%s: %d per %s)", text, v.Rule, rule.Limits[j].Count, duration.FormatPeriod(v.Per, v.Period))
		}
		if violations = append(violations, v); !anyFull {
			break
		}
	}
	return violations
}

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
