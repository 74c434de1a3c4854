package engine

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/ratelimit"
)

// refreshInterval bounds how often a meter calls the variables' functions again.
const refreshInterval = time.Second

// A follower keeps a meter's rule up to date with overrides, and with a new billing period. The
// meter calls it for one Spend at a time.
type follower struct {
	meter   *meter
	key     string
	opening message         // the call as it began
	input   expr.Call       // opening, or that with fresher variables
	rule    *ratelimit.Rule // the latest that could be evaluated

	refreshed time.Time
}

// A refreshedCall is a call with the variables of another.
type refreshedCall struct {
	expr.Call
	vars *call
}

func (r refreshedCall) Var(name string) (string, error) { return r.vars.Var(name) }

func (c *call) newFollower(m *meter, check limiter.Check) *follower {
	f := &follower{meter: m, key: check.Key, opening: message{call: c}, rule: check.Rule}
	if l := m.limit; l.Varies && (l.Reads.Request || l.Reads.Vars) {
		f.opening.current = proto.Clone(c.request) // the handler may change its own
	}
	f.input = &f.opening
	return f
}

// current returns the rule for the next reservation.
func (f *follower) current(life context.Context) *ratelimit.Rule {
	c, l := f.opening.call, f.meter.limit
	o := c.method.engine.Watcher.Table(c.Context).For(c.method.FullMethod, l.Name).For(l.Name, f.key)
	if rate.IsOff(o) {
		return exemptFromAll(*f.rule)
	}
	// This can fail if count_from is failing, and an override that replaced it has just ended.
	err := f.evaluate(f.input, o)
	if now := c.method.engine.Now(); (err != nil || hasEnded(f.rule, now)) && now.Sub(f.refreshed).Abs() >= refreshInterval {
		f.refresh(life, o)
	}
	if f.rule != f.meter.terms.Load().rule {
		f.meter.terms.Store(c.termsOf(f.rule))
	}
	return f.rule
}

// evaluate changes nothing if it fails.
func (f *follower) evaluate(input expr.Call, o *override.Override) (err error) {
	l := f.meter.limit
	rule := l.Under(o)
	if l.Varies {
		if rule, _, err = l.ForCall(input, *rule, o); err != nil {
			return err
		}
	}
	f.input, f.rule = input, rule
	return nil
}

// refresh evaluates the limits with new values of the variables.
func (f *follower) refresh(life context.Context, o *override.Override) {
	c := f.opening.call
	ctx, cancel := context.WithCancel(c.Context)
	defer cancel()
	defer context.AfterFunc(life, cancel)()
	vars := &call{Context: ctx, transport: c.transport, method: c.method, request: f.opening.current}
	if err := f.evaluate(refreshedCall{&f.opening, vars}, o); err != nil && ctx.Err() == nil {
		c.incident(telemetry.ExpressionFailed, f.meter.limit.Name, err)
	}
	f.refreshed = c.method.engine.Now()
}

// hasEnded reports whether the rule's billing period is over, as far as the call knows.
func hasEnded(rule *ratelimit.Rule, now time.Time) bool {
	return slices.ContainsFunc(rule.Limits, func(l ratelimit.Limit) bool {
		return !l.Exempt && !l.ResetsAt.IsZero() && !now.Before(l.ResetsAt)
	})
}

func exemptFromAll(rule ratelimit.Rule) *ratelimit.Rule {
	rule.Limits = slices.Clone(rule.Limits)
	for i := range rule.Limits {
		rule.Limits[i].Exempt = true
	}
	return &rule
}
