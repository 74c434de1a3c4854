package engine

import (
	"context"
	"errors"
	"slices"

	"github.com/protoguard/protoguard/internal/engine/billing"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/engine/watch"
	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/ratelimit"
)

// A charge is one all-or-nothing decision on the rate limits that apply to a call. Its limits, its
// checks and the decision's results have the same indexes.
type charge struct {
	limits   []*rate.Limit
	checks   []limiter.Check
	decision *ratelimit.Decision // set once the call is admitted
	costs    []int64             // of the reservations, once the outcome is known
	accounts *accounts
	watches  watch.List
	// reservesQuotas says that a later step may keep the handler from running. Quotas are then
	// reserved, and not yet charged.
	reservesQuotas bool
	settled        bool

	// The slices start in these, so that a single limit allocates nothing.
	limitSpace [1]*rate.Limit
	checkSpace [1]limiter.Check
}

func (ch *charge) granted() bool { return ch != nil && ch.decision != nil }

// admit takes the admission limits, unless the engine is closed.
func (c *call) admit(limits []*rate.Limit) error {
	m := c.method
	closed := func() bool { return m.engine.calls.Closed() && m.enforced != nil }
	if !closed() {
		c.admitted.reservesQuotas = m.refusesAfterLimits() || m.upload != nil
		// Close may come while the call waits for Redis, and does not wait for it in turn.
		if err := c.take(c.Context, &c.admitted, limits, c); err != nil || !closed() {
			return err
		}
		c.refundAdmission()
	}
	return c.storeFailed(m.enforced, errClosed)
}

func (c *call) refundAdmission() {
	c.refund(&c.admitted)
	c.refund(c.afterRead)
}

// refund gives back all of a charge but its meters.
func (c *call) refund(ch *charge) {
	if !ch.granted() {
		return
	}
	if err := ch.decision.Cancel(c.Context); err != nil {
		c.incident(telemetry.SettleFailed, ch.limits[0].Name, err)
	}
	ch.decision = nil
}

// reserve takes the quotas and the outcome limits that had to wait for the idempotency key.
func (c *call) reserve() error {
	if len(c.method.outcome) == 0 {
		return nil
	}
	c.reserved = &charge{reservesQuotas: c.method.refusesAfterLimits()}
	err := c.takeOrRefund(c.reserved, c.method.outcome)
	c.confirmAdmission()
	return err
}

// takeOrRefund decides on limits that follow those which have admitted the call.
func (c *call) takeOrRefund(ch *charge, limits []*rate.Limit) error {
	err := c.take(c.Context, ch, limits, c)
	if r, ok := err.(*Refusal); ok && r.Reason != reasonRuleEvaluationFailed.name { //nolint:errorlint // take returns it bare
		c.refundAdmission() // a call that one rate limit refuses is charged by none
	}
	return err
}

// mayRefund reports whether limits that could refund ch are yet to be decided on.
func (c *call) mayRefund(ch *charge) bool {
	m := c.method
	return ch == &c.admitted && m.upload != nil && len(m.upload.afterRead) > 0 || (ch == &c.admitted || ch == c.afterRead) && len(m.outcome) > 0
}

// confirmAdmission makes the charges of step 1 final, once step 3 can no longer refund them.
func (c *call) confirmAdmission() {
	for _, ch := range [...]*charge{&c.admitted, c.afterRead} {
		if ch.granted() {
			limiter.Confirm(c.Context, ch.decision)
			ch.watches.EndPlain()
		}
	}
}

// take decides on limits together, with input for their expressions.
func (c *call) take(ctx context.Context, ch *charge, limits []*rate.Limit, input expr.Call) error {
	if len(limits) == 0 {
		return nil
	}
	if err := c.prepare(ch, limits, input); err != nil || len(ch.checks) == 0 {
		return err
	}
	return c.decide(ctx, ch)
}

// decide has the limiter decide on a charge's checks.
func (c *call) decide(ctx context.Context, ch *charge) error {
	d, err := c.method.engine.Limiter.Take(ctx, ch.checks...)
	ch.watches.Decided(ch.checks, d)
	if err != nil {
		return c.takeFailed(ctx, ch, err)
	}
	if d.Allowed {
		if !c.mayRefund(ch) {
			ch.watches.EndPlain()
		}
		if ch.decision = d; c.metering != nil {
			c.openMeters(ch)
		}
	}
	if c.method.engine.telemetry.Wanted(c.Context) {
		c.reportLimits(ch, d)
	}
	if !d.Allowed {
		return c.limitRefusal(ch, d)
	}
	return nil
}

// prepare builds the check of every limit that applies.
func (c *call) prepare(ch *charge, limits []*rate.Limit, input expr.Call) error {
	ch.limits, ch.checks = slices.Grow(ch.limitSpace[:0], len(limits)), slices.Grow(ch.checkSpace[:0], len(limits))
	overrides := c.method.engine.Watcher.Table(c.Context)
	books := c.method.engine.Books
	if c.bill != nil {
		ch.accounts = &accounts{}
	}
	for _, l := range limits {
		set := overrides.For(c.method.FullMethod, l.Name)
		check, applies, err := l.Check(input, set)
		var account *billing.Account
		if applies && c.bill != nil && books.Wants(l) {
			account, err = billing.NewAccount(l, input)
		}
		switch {
		case applies && err == nil:
			if err := c.checkQuota(l, check.Rule); err != nil {
				return err
			}
			check.Reserve, check.Metered = check.Reserve && !l.Metered, l.Metered
			if ch.reservesQuotas && l.Quota && !l.Outcome {
				check.Reserve, check.Rule = true, withoutPrefetch(check.Rule)
			}
			if c.bill != nil {
				if ch.accounts.of = append(ch.accounts.of, account); books.Itemizes(l) {
					check.Itemized, check.Rule = true, withoutPrefetch(check.Rule)
				}
			}
			if l.TrackTop || set.HasTrials() {
				ch.watches.Add(len(ch.checks), c.method.engine.tracker.Watch(c.method.FullMethod, l, check, set, input))
			}
			ch.limits, ch.checks = append(ch.limits, l), append(ch.checks, check)
		case err != nil && check.Rule.Shadow:
			c.decided(telemetry.Decision{Rule: l.Name, Result: telemetry.Refused, Reason: reasonRuleEvaluationFailed.name, Shadow: true, Err: err})
			c.incident(telemetry.ExpressionFailed, l.Name, err)
		case err != nil:
			return c.evaluationFailed(&l.Rule, err)
		}
	}
	return nil
}

// withoutPrefetch returns a rule whose units can be reserved or itemized.
func withoutPrefetch(rule *ratelimit.Rule) *ratelimit.Rule {
	if rule.Prefetch == 0 {
		return rule
	}
	direct := *rule
	direct.Prefetch = 0
	return &direct
}

func (c *call) takeFailed(ctx context.Context, ch *charge, err error) error {
	blamed := slices.IndexFunc(ch.checks, func(check limiter.Check) bool { return !check.Rule.Shadow })
	if blamed < 0 {
		return nil
	}
	if ctx.Err() != nil {
		return c.contextError(ctx.Err())
	}
	if failure, ok := errors.AsType[*ratelimit.StoreError](err); ok {
		blamed = max(blamed, slices.IndexFunc(ch.checks, func(check limiter.Check) bool { return check.Rule == failure.Rule }))
	}
	if errors.Is(err, ratelimit.ErrInvalid) {
		return c.evaluationFailed(&ch.limits[blamed].Rule, err)
	}
	return c.storeFailed(&ch.limits[blamed].Rule, err)
}

func (c *call) reportLimits(ch *charge, d *ratelimit.Decision) {
	for i, result := range d.Results {
		rule := ch.checks[i].Rule
		decision := telemetry.Decision{Rule: rule.Name, Result: telemetry.Allowed, Shadow: rule.Shadow, Degraded: result.Degraded}
		if result.Verdict != ratelimit.Allowed {
			decision.Result, decision.Reason = telemetry.Refused, verdictReasons[result.Verdict].name
		}
		if !rule.Shadow {
			decision.Waited = d.Waited
		}
		c.decided(decision)
	}
}

// evaluateCosts evaluates the final cost of each reservation.
func (c *call) evaluateCosts(ch *charge, r *Reply) {
	if !ch.granted() || ch.settled {
		return
	}
	unreadable := r.Err == nil && r.Response != nil && c.response == nil
	var costs []int64
	for i, check := range ch.checks {
		if !check.Reserve {
			continue
		}
		cost, err := ch.limits[i].FinalCost(c, check.Cost)
		if unreadable && ch.limits[i].Reads.Response {
			cost, err = check.Cost, c.notProtobuf() // read as empty, it would switch the limit off
		}
		if err != nil {
			c.incident(telemetry.ExpressionFailed, check.Rule.Name, err)
		}
		if r.interrupted {
			cost = max(cost, check.Cost) // the message with the total may never have been sent
		}
		costs = append(costs, cost)
	}
	ch.costs = costs
}

// chargeQuotas makes final the quotas that were reserved while a lock could refuse the call. If they
// stayed so while the handler ran, a crash would leave a reservation that no refund can reach.
func (c *call) chargeQuotas() {
	for _, ch := range [...]*charge{&c.admitted, c.afterRead, c.reserved} {
		if ch.granted() && ch.reservesQuotas && !slices.ContainsFunc(ch.limits, func(l *rate.Limit) bool { return l.Outcome && !l.Metered }) {
			c.settle(ch, true)
		}
	}
}

func isPlain(check limiter.Check) bool { return !check.Reserve && !check.Metered }

// settle ends the reservations. Those without a final cost count in full, unless
// the handler never started.
func (c *call) settle(ch *charge, started bool) {
	if !ch.granted() || ch.settled {
		return
	}
	if !started && ch == c.reserved && slices.ContainsFunc(ch.checks, isPlain) {
		c.refund(ch) // quotas, since no rule was left to refuse the call: its key was lost or timed out
		return
	}
	first := slices.IndexFunc(ch.checks, func(check limiter.Check) bool { return check.Reserve })
	if first < 0 {
		return
	}
	costs := ch.costs
	if costs == nil {
		for _, check := range ch.checks {
			if check.Reserve && started {
				costs = append(costs, check.Cost)
			} else if check.Reserve {
				costs = append(costs, 0)
			}
		}
	}
	ch.costs, ch.settled = costs, true
	ch.watches.EndReserved(ch.checks, costs)
	if err := ch.decision.Settle(c.Context, costs...); err != nil {
		c.incident(telemetry.SettleFailed, ch.limits[first].Name, err)
	}
}

// checkQuota asks the ledger and the limit's safeguard whether the rule, with its override, may be served.
// A rule that lets calls through when its store fails is refused only if they would go unrecorded.
func (c *call) checkQuota(l *rate.Limit, rule *ratelimit.Rule) error {
	if err := c.method.engine.Books.Ready(l); err != nil {
		return c.storeFailed(&l.Rule, err)
	}
	if l.Safeguard == nil || rule.Shadow || rule.OnStoreError == ratelimit.OnStoreErrorAllow {
		return nil
	}
	if err := l.Safeguard.Check(c.Context, rule.OnStoreError == ratelimit.OnStoreErrorLocal); err != nil {
		return c.storeFailed(&l.Rule, err)
	}
	return nil
}
