package redislink

import (
	"math/rand/v2"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink/deployment"
	"github.com/protoguard/protoguard/internal/redislink/failure"
)

// The probe writes a receipt, so it fails on a read-only or full server too.
var probeScript = newScript("local function run() return '' end", receiptLife)

// A probe is a flight without calls, which asks whether the node is well. Nothing
// cancels it, so it also makes the connection that the next call needs.
type probe struct {
	flight
	err error
}

// sendProbe starts a probe, and wakes the watchdog when it returns. The caller holds l.mu.
func (l *lane) sendProbe() {
	p := &probe{flight: flight{started: l.clock}}
	p.stage.Store(connecting)
	l.probes = append(l.probes, p)
	l.link.goroutines.Go(func() {
		var err error
		if l.link.ready.Load() {
			err = l.link.writeReceipt(&p.flight, l.anySlot())
		} else {
			err = l.link.redis.TryRouting(l.link.life, l.link.redis.TrialKeys(), &serial{text: l.link.newReceipts().next(), flight: &p.flight})
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		if err == nil {
			l.answered(&p.flight, sinceEpoch(), true)
		}
		p.err, p.state = err, finished
		l.checkNow()
	})
}

func (l *Link) writeReceipt(f *flight, slot int) error {
	r := l.newReceipts()
	cmd := redis.NewStringCmd(l.life, "eval", probeScript.source, 1, r.key(slot), &serial{text: r.next(), flight: f})
	cmd.SetFirstKeyPos(argKeys)
	node, err := l.redis.Node(l.life, slot)
	switch {
	case err != nil:
	case node == nil || l.redis.Wrapped:
		if err = l.redis.Client.Process(l.life, cmd); err == nil {
			err = cmd.Err()
		}
	default: // each dead connection in the pool would take the client's read timeout to find
		err = node.WithTimeout(2*l.opts.Timeout).Process(l.life, once{cmd})
	}
	if err != nil {
		l.redis.ReloadLayout(l.life)
	}
	if failure.IsMigration(err) { // the node has answered, and only this slot is elsewhere
		return nil
	}
	return err
}

// anySlot picks one of the lane's slots at random, so that one slot's trouble does
// not pass for the node's.
func (l *lane) anySlot() int {
	if !l.link.Clustered() {
		return 0
	}
	first := rand.N(deployment.SlotCount)
	for i := range deployment.SlotCount {
		if slot := (first + i) % deployment.SlotCount; l.link.slotNodes[slot].Load() == l.index {
			return slot
		}
	}
	return first
}
