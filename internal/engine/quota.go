package engine

import (
	"context"

	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/ratelimit"
)

// Quotas returns the limits that admitted the call whose handler has ctx, and the calls
// around it, tightest first. It puts them in buffer, which is empty, if they fit.
func Quotas(ctx context.Context, buffer []rate.Quota) []rate.Quota {
	for c, s := callIn(ctx); c != nil; c, s = callIn(c.Context) {
		if rest := buffer[len(buffer):]; s != nil {
			buffer = append(buffer, s.quotas(rest)...)
		} else {
			buffer = append(buffer, c.quotas(rest)...)
		}
	}
	return rate.TightestFirst(buffer)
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

func (c *call) quotas(buffer []rate.Quota) []rate.Quota {
	return rate.TightestFirst(c.reserved.appendQuotas(c.afterRead.appendQuotas(c.admitted.appendQuotas(buffer))))
}

func (ch *charge) appendQuotas(quotas []rate.Quota) []rate.Quota {
	if !ch.granted() {
		return quotas
	}
	for i, result := range ch.decision.Results {
		quotas = ch.appendResult(quotas, i, result)
	}
	return quotas
}

// appendResult appends the limits of check i, as they stand in result.
func (ch *charge) appendResult(quotas []rate.Quota, i int, result ratelimit.Result) []rate.Quota {
	rule := ch.checks[i].Rule
	for j := range result.Limits {
		if !rule.Shadow && !rule.Limits[j].Exempt {
			quotas = append(quotas, ch.limits[i].Standing(j, result))
		}
	}
	return quotas
}

// settledQuotas returns the quotas to report. The limiter's decision counts a reservation
// in full, so this puts the true cost in its place, as far as that is known. It does not
// see what other calls have taken since the decision.
func (c *call) settledQuotas(buffer []rate.Quota) []rate.Quota {
	for _, ch := range [...]*charge{&c.admitted, c.afterRead, c.reserved} {
		buffer = c.appendSettled(buffer, ch)
	}
	return rate.TightestFirst(buffer)
}

func (c *call) appendSettled(quotas []rate.Quota, ch *charge) []rate.Quota {
	if !ch.granted() {
		return quotas
	}
	costs := ch.costs
	for i, check := range ch.checks {
		result := ch.decision.Results[i]
		switch {
		case check.Reserve && len(costs) > 0:
			result, costs = rate.WithExtra(check.Rule, result, costs[0]-check.Cost, c.method.engine.Now), costs[1:]
		case check.Metered && !check.Rule.Shadow:
			if m, ended := c.metering.find(ch.limits[i].Name); ended != nil || m.tally.HasSpent() {
				result = m.tally.Result(m.terms.Load().rule, c.method.engine.Now)
			}
		}
		quotas = ch.appendResult(quotas, i, result)
	}
	return quotas
}

// ReportedQuotas returns the quotas to report for the call whose handler has ctx, if
// any. It is for headers that leave before the handler returns. A meter that has
// been spent from counts for that much, and any other reservation in full.
func (m *Method) ReportedQuotas(ctx context.Context) []rate.Quota {
	if !m.engine.config.ReportQuotas {
		return nil
	}
	switch c, s := callIn(ctx); {
	case s != nil:
		return s.quotas(nil)
	case c != nil:
		return c.settledQuotas(nil)
	}
	return nil
}
