package engine

import (
	"context"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/ratelimit"
)

// refreshGap keeps a handler that goes on after refused Spends from calling the variables' functions for each.
const refreshGap = 100 * time.Millisecond

// A follower keeps a meter's rule up to date with overrides, and with the customer's plan. The
// meter calls it for one Spend at a time.
type follower struct {
	meter   *meter
	key     string
	opening message         // the call as it began
	input   expr.Call       // opening, or that with fresher variables
	rule    *ratelimit.Rule // the latest that could be evaluated

	refreshed, refreshedAt time.Time // by the system's clock, and by the Guard's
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
func (f *follower) current(life context.Context, refresh bool) *ratelimit.Rule {
	c, l := f.opening.call, f.meter.limit
	o := c.method.engine.Watcher.Table(c.Context).For(c.method.FullMethod, l.Name).For(l.Name, f.key)
	// This can fail if count_from is failing, and an override that replaced it has just ended.
	err := f.evaluate(f.input, o)
	if (err != nil || refresh && l.Varies && l.Reads.Vars) && (time.Since(f.refreshed) >= refreshGap || c.method.engine.Now().Sub(f.refreshedAt) >= refreshGap) {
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
	f.refreshed, f.refreshedAt = time.Now(), c.method.engine.Now()
}
