package engine

import (
	"crypto/rand"

	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/ratelimit"
)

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
	if t := c.method.engine.telemetry; t.WantsUsage() {
		t.Usage(c.Context, telemetry.UsageEvent{
			ID: rand.Text(), Method: c.method.FullMethod, Rule: rule, Key: key, Units: final.Units, PeriodEnd: final.PeriodEnd, Time: final.Time,
		})
	}
}
