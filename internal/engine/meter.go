package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/engine/watch"
	"github.com/protoguard/protoguard/internal/ground/drain"
	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/ratelimit"
)

// meterGrace is how long Close waits for the store and the usage hook, once it has
// given up waiting for the calls.
const meterGrace = 5 * time.Second

var errReturned = errors.New("the handler has returned")

// metering is a call's meters. Any goroutine of the handler's may use it, at any time.
type metering struct {
	mu      sync.Mutex
	meters  []*meter
	ended   error // why nothing more can be spent
	refused bool  // some Spend was
}

// A meter is a metered rule that applies to a call.
type meter struct {
	*ratelimit.Meter
	limit *rate.Limit
	key   []string     // for usage events
	watch *watch.Watch // may be nil
	terms atomic.Pointer[terms]
	tally rate.Tally
}

// terms are the rule under which a meter made its latest reservation, and where its spending is
// counted.
type terms struct {
	rule     *ratelimit.Rule // as resolved for the call
	spending telemetry.Spending
}

func (c *call) termsOf(rule *ratelimit.Rule) *terms {
	return &terms{rule, c.method.engine.telemetry.Spending(c.method.FullMethod, rule.Name, rule.Shadow)}
}

// Spend charges units to a metered rule of the call whose handler has ctx, or of the
// nearest call around it that has one of that name.
func Spend(ctx context.Context, rule string, units int64) error {
	innermost, _ := callIn(ctx)
	if innermost == nil {
		return misuse(rule, errors.New("the context is not that of a call whose method has rules"))
	}
	for c := innermost; c != nil; c, _ = callIn(c.Context) {
		if slices.ContainsFunc(c.method.RateLimits, func(l *policy.RateLimit) bool { return l.Metered && l.Name == rule }) {
			return c.spend(ctx, rule, units)
		}
	}
	return innermost.spend(ctx, rule, units) // which says what is wrong
}

func misuse(rule string, cause error) error {
	return fmt.Errorf("protoguard: spending on rule %q: %w", rule, cause)
}

func (c *call) spend(ctx context.Context, name string, units int64) error {
	limits := c.method.RateLimits
	i := slices.IndexFunc(limits, func(l *policy.RateLimit) bool { return l.Name == name })
	switch {
	case i < 0:
		return misuse(name, fmt.Errorf("%s has no rate limit of that name", c.method.FullMethod))
	case !limits[i].Metered:
		return misuse(name, errors.New("it lacks metered: true"))
	case units < 0:
		return misuse(name, fmt.Errorf("the units are negative: %d", units))
	}
	m, err := c.metering.find(name)
	if err == nil && m != nil {
		if err = c.draw(ctx, m, units); errors.Is(err, ratelimit.ErrMeterClosed) {
			_, err = c.metering.find(name)
		}
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, errReturned):
		return misuse(name, err)
	case errors.Is(err, errClosed):
		if m == nil || m.terms.Load().rule.Shadow {
			return nil
		}
		err = c.storeFailed(&limits[i].Rule, err)
	}
	if refusal, ok := err.(*Refusal); ok { //nolint:errorlint // it is bare
		refusal.HandlerRan = true
		c.spendRefused(refusal)
	}
	return c.failed(err).Err
}

// find returns nil if the rule does not apply to the call.
func (all *metering) find(name string) (_ *meter, ended error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, m := range all.meters {
		if m.limit.Name == name {
			return m, all.ended
		}
	}
	return nil, all.ended
}

// draw spends on the meter, and reports what came of it.
func (c *call) draw(ctx context.Context, m *meter, units int64) error {
	d, err := m.Spend(ctx, units)
	switch {
	case errors.Is(err, ratelimit.ErrMeterClosed):
		return err
	case err != nil && ctx.Err() != nil:
		return c.contextError(ctx.Err())
	case err != nil:
		return c.storeFailed(&m.limit.Rule, err)
	case d != nil:
		m.tally.Reserved(d.Results[0])
		ch := &charge{limits: []*rate.Limit{m.limit}, checks: []limiter.Check{{Rule: m.terms.Load().rule}}}
		if !d.Allowed || d.Results[0].Degraded { // the call as such was reported at its admission
			c.reportLimits(ch, d)
		}
		if !d.Allowed {
			m.watch.SpendRefused(units)
			return c.limitRefusal(ch, d)
		}
		c.billMeter(m)
	}
	m.tally.Spend(units)
	m.watch.Spend(units)
	m.terms.Load().spending.Add(ctx, units)
	return nil
}

func (c *call) spendRefused(r *Refusal) {
	c.method.engine.telemetry.SpendRefused(c.Context, r.Method, r.Rule, r.Reason)
	c.metering.mu.Lock()
	defer c.metering.mu.Unlock()
	c.metering.refused = true
}

// returnedRefusal finds in the handler's error a refusal that Spend gave it.
func (c *call) returnedRefusal(err error) *Refusal {
	if c.metering == nil || err == nil {
		return nil
	}
	c.metering.mu.Lock()
	refused := c.metering.refused
	c.metering.mu.Unlock()
	r := c.method.engine.config.RefusalIn(err)
	if !refused || r == nil || r.Method != c.method.FullMethod {
		return nil
	}
	m, _ := c.metering.find(r.Rule)
	if m == nil {
		return nil
	}
	r.onReject = m.limit.OnReject
	return r
}

// openMeters takes over the meters of an admitted charge.
func (c *call) openMeters(ch *charge) {
	for i, result := range ch.decision.Results {
		if result.Meter == nil {
			continue
		}
		m := &meter{Meter: result.Meter, limit: ch.limits[i], watch: ch.watches.Of(i)}
		if ch.bill != nil {
			m.key = ch.bill.keys[i]
		}
		m.terms.Store(c.termsOf(ch.checks[i].Rule))
		m.tally.Reserved(result)
		if !m.limit.Shadow { // which never reserves again
			limiter.Follow(m.Meter, c.newFollower(m, ch.checks[i]).current)
		}
		c.metering.mu.Lock()
		c.metering.meters = append(c.metering.meters, m)
		ended := c.metering.ended
		c.metering.mu.Unlock()
		if ended != nil {
			c.closeMeters(ended)
		}
	}
}

// end turns later Spends away, and returns the meters.
func (all *metering) end(why error) []*meter {
	if all == nil {
		return nil
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.ended == nil {
		all.ended = why
	}
	return all.meters
}

// closeMeters charges the call what it has spent, and gives back the rest.
func (c *call) closeMeters(why error) {
	for _, m := range c.metering.end(why) {
		if err := m.Close(c.Context); err != nil {
			c.incident(telemetry.SettleFailed, m.limit.Name, err)
		}
		m.watch.EndMeter()
	}
}

// closeRunningMeters settles for the calls that outlast Close, while the stores are open.
func (e *Engine) closeRunningMeters() {
	var all drain.Group
	for key := range e.metered.Range {
		c := key.(*call)
		all.Go(func() {
			c.closeMeters(errClosed)
			c.billMeters()
		})
	}
	ctx, cancel := context.WithTimeout(context.Background(), meterGrace)
	defer cancel()
	all.Wait(ctx)
}
