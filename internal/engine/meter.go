package engine

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/engine/billing"
	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/engine/watch"
	"github.com/protoguard/protoguard/internal/ground/drain"
	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/ratelimit"
)

// meterGrace is how long Close waits for the store, once it has
// given up waiting for the calls.
const meterGrace = 5 * time.Second

var errReturned = errors.New("the handler has returned")

// metering is a call's meters. Any goroutine of the handler's may use it, at any time.
type metering struct {
	mu      sync.Mutex
	meters  []*meter
	ended   error // why nothing more can be spent
	refused bool  // some Spend was

	unblockedIn atomic.Pointer[override.Table] // the latest overrides that were found to let the call go on
	posting     sync.Mutex
	began       time.Time // by the Guard's clock, so that a test's events do not depend on its speed
	posts       int       // belongs to billRunningCalls
}

// A meter is a metered rule that applies to a call.
type meter struct {
	*ratelimit.Meter
	limit   *rate.Limit
	call    *call
	account *billing.Account // may be nil
	watch   *watch.Watch     // may be nil
	terms   atomic.Pointer[terms]
	tally   rate.Tally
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

// spent reports units that the meter has spent.
func (m *meter) spent(ctx context.Context, units int64) {
	m.tally.Spend(units)
	m.watch.Spend(units)
	m.terms.Load().spending.Add(ctx, units)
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
	i := slices.IndexFunc(c.method.RateLimits, func(l *policy.RateLimit) bool { return l.Name == r.Rule })
	if i < 0 {
		return nil
	}
	r.onReject = c.method.RateLimits[i].OnReject
	return r
}

// openMeters takes over the meters of an admitted charge.
func (c *call) openMeters(ch *charge) {
	for i, result := range ch.decision.Results {
		if result.Meter == nil {
			continue
		}
		m := &meter{Meter: result.Meter, call: c, limit: ch.limits[i], watch: ch.watches.Of(i)}
		if ch.accounts != nil {
			m.account = ch.accounts.of[i]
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
			if c.postMeters(); c.bill != nil {
				c.bill.SendSoon(c.Context)
			}
		})
	}
	ctx, cancel := context.WithTimeout(context.Background(), meterGrace)
	defer cancel()
	all.Wait(ctx)
}
