package engine

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/ratelimit"
)

// A spending is units for one meter, of the handler's call or of one around it.
type spending struct {
	*meter
	units int64
}

// Spend charges units to a metered rule of the call whose handler has ctx, or of the
// nearest call around it that has one of that name.
func Spend(ctx context.Context, rule string, units int64) error {
	var one [1]spending
	all, err := appendSpending(ctx, one[:0], rule, units)
	if err != nil {
		return err
	}
	return spend(ctx, all)
}

// SpendAll is Spend on several rules, all or none.
func SpendAll(ctx context.Context, units map[string]int64) error {
	all, err := spendings(ctx, units)
	if err != nil {
		return err
	}
	return spend(ctx, all)
}

// RecordUsage charges units that have been used, whether or not there is room.
func RecordUsage(ctx context.Context, units map[string]int64) error {
	all, err := spendings(ctx, units)
	if err != nil {
		return err
	}
	for _, s := range all {
		switch failure := limiter.Record(ctx, s.Meter, s.units); {
		case errors.Is(failure, ratelimit.ErrMeterClosed):
			err = errors.Join(err, s.ended())
			continue
		case failure != nil: // they are billed, and the store gets them later
			s.call.incident(telemetry.SettleFailed, s.limit.Name, failure)
		}
		s.spent(ctx, s.units)
	}
	return err
}

func spendings(ctx context.Context, units map[string]int64) (all []spending, err error) {
	for _, rule := range slices.Sorted(maps.Keys(units)) {
		if all, err = appendSpending(ctx, all, rule, units[rule]); err != nil {
			return nil, err
		}
	}
	return all, nil
}

func misuse(rule string, cause error) error {
	return fmt.Errorf("protoguard: spending on rule %q: %w", rule, cause)
}

// appendSpending appends nothing if the rule does not apply to its call.
func appendSpending(ctx context.Context, all []spending, rule string, units int64) ([]spending, error) {
	named := func(l *policy.RateLimit) bool { return l.Name == rule }
	innermost, _ := callIn(ctx)
	c := innermost
	for c != nil && !slices.ContainsFunc(c.method.RateLimits, func(l *policy.RateLimit) bool { return l.Metered && named(l) }) {
		c, _ = callIn(c.Context)
	}
	switch {
	case innermost == nil:
		return nil, misuse(rule, errors.New("the context is not that of a call whose method has rules"))
	case c == nil && slices.ContainsFunc(innermost.method.RateLimits, named):
		return nil, misuse(rule, errors.New("it lacks metered: true"))
	case c == nil:
		return nil, misuse(rule, fmt.Errorf("%s has no rate limit of that name", innermost.method.FullMethod))
	case units < 0:
		return nil, misuse(rule, fmt.Errorf("the units are negative: %d", units))
	case len(all) > 0 && all[0].call.method.engine != c.method.engine:
		return nil, misuse(rule, fmt.Errorf("it belongs to another Guard than %q does", all[0].limit.Name))
	}
	switch m, ended := c.metering.find(rule); {
	case errors.Is(ended, errReturned):
		return nil, misuse(rule, ended)
	case m == nil:
		return all, nil
	case ended != nil:
		return all, m.ended()
	default:
		return append(all, spending{m, units}), nil
	}
}

// ended is the error of a Spend on a meter that has closed.
func (m *meter) ended() error {
	_, why := m.call.metering.find(m.limit.Name)
	switch {
	case errors.Is(why, errReturned):
		return misuse(m.limit.Name, why)
	case m.limit.Shadow:
		return nil
	}
	return m.call.spendFailed(m.call.storeFailed(&m.limit.Rule, why)).Err
}

// spend spends from all the meters or from none.
func spend(ctx context.Context, all []spending) error {
	c, err := draw(ctx, all)
	if c != nil {
		return c.spendFailed(err).Err
	}
	return err
}

// draw returns a refusal as the steps do, with the call whose rule it is from.
func draw(ctx context.Context, all []spending) (*call, error) {
	var few [4]limiter.Spending
	asked := few[:0]
	for _, s := range all {
		if err := s.call.method.engine.Books.Ready(s.limit); err != nil {
			return s.call, s.call.storeFailed(&s.limit.Rule, err)
		}
		if err := s.call.checkBlocks(); err != nil {
			return s.call, err
		}
		asked = append(asked, limiter.Spending{Meter: s.Meter, Units: s.units})
	}
	d, err := limiter.SpendAll(ctx, asked)
	if err != nil {
		blamed := all[0]
		if failure, ok := errors.AsType[*ratelimit.StoreError](err); ok {
			blamed = all[max(slices.IndexFunc(all, func(s spending) bool { return s.limit.Name == failure.Rule.Name }), 0)]
		}
		switch c := blamed.call; {
		case errors.Is(err, ratelimit.ErrMeterClosed):
			return nil, blamed.ended()
		case ctx.Err() != nil:
			return c, c.contextError(ctx.Err())
		default:
			return c, c.storeFailed(&blamed.limit.Rule, err)
		}
	}
	if d != nil {
		if d.Waited > 0 {
			discardTimes(ctx)
		}
		if c, refusal := reserved(all, d); refusal != nil {
			return c, refusal
		}
	}
	for _, s := range all {
		s.spent(ctx, s.units)
	}
	return nil, nil
}

// reserved reports the answer to the meters' next reservations, and returns its refusal.
func reserved(all []spending, d *ratelimit.Decision) (*call, *Refusal) {
	ch, c := &charge{}, all[0].call
	for i, s := range slices.Backward(all) {
		if s.tally.Reserved(d.Results[i]); d.Results[i].Verdict != ratelimit.Allowed && !d.Allowed {
			s.watch.SpendRefused(s.units)
			c = s.call
		}
	}
	for _, s := range all {
		ch.limits, ch.checks = append(ch.limits, s.limit), append(ch.checks, limiter.Check{Rule: s.terms.Load().rule})
	}
	// The call as such was reported at its admission.
	if !d.Allowed || slices.ContainsFunc(d.Results, func(r ratelimit.Result) bool { return r.Degraded }) {
		c.reportLimits(ch, d)
	}
	if d.Allowed {
		return nil, nil
	}
	return c, c.limitRefusal(ch, d)
}

// spendFailed is call.failed for a Spend.
func (c *call) spendFailed(err error) Reply {
	if r, ok := err.(*Refusal); ok { //nolint:errorlint // it is bare
		r.HandlerRan = true
		c.method.engine.telemetry.SpendRefused(c.Context, r.Method, r.Rule, r.Reason)
		c.metering.mu.Lock()
		c.metering.refused = true
		c.metering.mu.Unlock()
	}
	return c.failed(err)
}

// checkBlocks refuses a running call once an operator has blocked its key on any of its rules.
func (c *call) checkBlocks() error {
	table := c.method.engine.Watcher.Table(c.Context)
	if table == c.metering.unblockedIn.Load() {
		return nil
	}
	for _, ch := range [...]*charge{&c.admitted, c.afterRead, c.reserved} {
		for i := 0; ch != nil && i < len(ch.checks); i++ {
			l, check := ch.limits[i], ch.checks[i]
			if rule, blocked := l.BlockedBy(table.For(c.method.FullMethod, l.Name).For(l.Name, check.Key), check.Rule); blocked {
				refused := &charge{limits: []*rate.Limit{l}, checks: []limiter.Check{{Rule: rule, Cost: 1, Blocked: true}}}
				return c.decide(c.Context, refused)
			}
		}
	}
	c.metering.unblockedIn.Store(table)
	return nil
}

// A sending is the input of expressions for one response message.
type sending struct {
	*call
	current proto.Message
}

func (s *sending) Response() proto.Message  { return s.current }
func (s *sending) Status() (uint32, string) { return 0, "" }

// spendFor spends what the rules with `spend` make of a response. Unless it returns nil, that must not be sent.
func (c *call) spendFor(response any) *Reply {
	var all []spending
	input := &sending{c, asMessage(response)}
	for _, m := range c.metering.end(nil) {
		if !m.limit.Spends() {
			continue
		}
		units, err := m.limit.Spend(input)
		switch shadow := m.terms.Load().rule.Shadow; {
		case input.current == nil && response != nil && !shadow:
			return &Reply{Err: c.notProtobuf()}
		case err != nil && shadow:
			c.incident(telemetry.ExpressionFailed, m.limit.Name, err)
		case err != nil:
			return new(c.spendFailed(c.evaluationFailed(&m.limit.Rule, err)))
		case units > 0:
			all = append(all, spending{m, units})
		}
	}
	if refuser, err := draw(c.handlerCtx, all); refuser != nil {
		return new(c.spendFailed(err))
	} else if err != nil {
		return &Reply{Err: err}
	}
	return nil
}
