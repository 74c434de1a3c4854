package engine

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/ratelimit"
)

// A UsageEvent is a final charge. interceptor.UsageEvent documents its fields.
type UsageEvent struct {
	ID, Method, Rule string
	Key              []string
	Units            int64
	PeriodEnd, Time  time.Time
}

// A bill is what a charge needs for its usage events. Without a hook there is none.
type bill struct {
	keys [][]string // of each check, read before the handler can change the request
	sent uint32     // a bit for each check whose events have gone out
}

// bill sends the events of the checks whose charges have become final.
func (c *call) bill(ch *charge) {
	if !ch.granted() || ch.bill == nil {
		return
	}
	sent := ch.bill.sent
	for _, final := range ch.decision.Charges() {
		if bit := uint32(1) << final.Check; sent&bit == 0 {
			ch.bill.sent |= bit
			c.sendUsage(ch.limits[final.Check].Name, ch.bill.keys[final.Check], final)
		}
	}
}

func (c *call) billMeter(m *meter) {
	for _, final := range m.Charges() {
		c.sendUsage(m.limit.Name, m.key, final)
	}
}

// billMeters follows closeMeters.
func (c *call) billMeters() {
	for _, m := range c.metering.end(nil) {
		c.billMeter(m)
	}
}

func (c *call) sendUsage(rule string, key []string, final ratelimit.FinalCharge) {
	if t := c.method.engine.telemetry; len(t.config.UsageHooks) > 0 {
		t.usage(c.Context, UsageEvent{
			ID: rand.Text(), Method: c.method.FullMethod, Rule: rule, Key: key, Units: final.Units, PeriodEnd: final.PeriodEnd, Time: final.Time,
		})
	}
}

// ReportAdjustment sends the usage event of a charge or a refund that Limiter.Adjust has
// made to l, for the key with these values. It does nothing for a grant, a duplicate
// or a shadow rule.
func (s server) ReportAdjustment(ctx context.Context, method string, l *RateLimit, values []string, a ratelimit.Adjustment, done ratelimit.Adjusted) {
	t := s.telemetry
	if len(t.config.UsageHooks) == 0 || a.Kind == ratelimit.Grant || done.Duplicate || done.Units == 0 || l.Shadow {
		return
	}
	key, err := l.KeyValuesFromText(values...)
	if err != nil {
		t.incident(ctx, usageHookFailed, method, l.Name, err)
		return
	}
	e := UsageEvent{Method: method, Rule: l.Name, Key: key, Units: max(done.Units, -done.Units), PeriodEnd: done.PeriodEnd, Time: done.Time}
	if a.Kind == ratelimit.Refund {
		e.Units = -e.Units
	}
	// An adjustment's id is unique only to its counter, and only while the store remembers it.
	counter := keyhash.Sum(append([]string{l.Bound.Scope, l.Name, strconv.FormatInt(e.Time.UnixMicro(), 10)}, key...)...)
	e.ID = a.ID + "/" + counter.String()
	t.usage(ctx, e)
}

func (t *telemetry) usage(ctx context.Context, e UsageEvent) {
	ctx, key := context.WithoutCancel(ctx), e.Key
	for _, hook := range t.config.UsageHooks {
		func() {
			defer func() { // or the call's other events would be lost too
				if failure := recover(); failure != nil {
					t.incident(ctx, usageHookFailed, e.Method, e.Rule, fmt.Errorf("panic: %v", failure))
				}
			}()
			e.Key = slices.Clone(key)
			hook(ctx, e)
		}()
	}
}
