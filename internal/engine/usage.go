package engine

import (
	"time"

	"github.com/protoguard/protoguard/internal/engine/billing"
	"github.com/protoguard/protoguard/internal/limiter"
)

// postInterval is how often the spending of running calls is billed. A call that is younger is passed
// over, so that a short one has one row and one event. A crash then still loses at most a second.
const postInterval = 450 * time.Millisecond

// accounts is what a charge needs for its bill. It is nil if nothing follows from the charge.
type accounts struct {
	of     []*billing.Account // for each check; nil if nothing follows from that one
	posted uint32             // a bit for each check that is on the bill
}

// post puts on the call's bill the checks whose charges have become final.
func (c *call) post(ch *charge, ownRows bool) {
	if !ch.granted() || ch.accounts == nil {
		return
	}
	var lines []billing.Line
	posted := ch.accounts.posted
	for _, item := range limiter.Items(ch.decision) {
		if bit, account := uint32(1)<<item.Check, ch.accounts.of[item.Check]; posted&bit == 0 && account != nil {
			ch.accounts.posted |= bit
			lines = append(lines, billing.Line{Account: account, Item: item})
		}
	}
	c.bill.Post(lines, ownRows)
}

// postMeters puts on the call's bill what its meters have spent since the last time.
func (c *call) postMeters() {
	if c.metering == nil {
		return
	}
	c.metering.posting.Lock() // or the call could end between another's taking and posting
	defer c.metering.posting.Unlock()
	var lines []billing.Line
	for _, m := range c.metering.end(nil) {
		for _, item := range limiter.Spent(m.Meter) { // also without an account, to free them
			if m.account != nil {
				lines = append(lines, billing.Line{Account: m.account, Item: item})
			}
		}
	}
	if len(lines) > 0 {
		c.bill.Post(lines, false)
	}
}

// closeBill returns once the ledger and the hooks have all that the call is charged.
func (c *call) closeBill() {
	if c.bill == nil {
		return
	}
	c.post(&c.admitted, false)
	c.post(c.afterRead, false)
	c.post(c.reserved, false)
	c.postMeters()
	c.bill.Commit()
	c.bill.Send(c.Context)
}

// billRunningCalls bills meters as they go, until the Engine has closed.
func (e *Engine) billRunningCalls() (stop func() error) {
	ticker, stopped := time.NewTicker(postInterval), make(chan struct{})
	go func() {
		for {
			select {
			case <-ticker.C:
			case <-stopped:
				return
			}
			now := e.Now()
			for key := range e.metered.Range {
				c := key.(*call)
				if now.Sub(c.metering.began).Abs() < postInterval {
					continue
				}
				c.metering.posts++
				if c.postMeters(); c.bill != nil && c.metering.posts%2 == 1 {
					c.bill.SendSoon(c.Context)
				}
			}
		}
	}()
	return func() error {
		ticker.Stop()
		close(stopped)
		return nil
	}
}
