package redislink

import (
	"time"

	"github.com/protoguard/protoguard/internal/ground/retry"
)

const (
	monitorInterval = 2 * time.Second
	// A larger cluster shares lanes and breakers between nodes.
	maxNodes = 128
)

// monitor learns about the deployment in the background, so that Open succeeds
// while Redis is down. Its questions have no deadline, which would cut a slow
// handshake short.
func (l *Link) monitor() {
	l.goroutines.Go(l.warnOfEviction)
	_ = l.Await(l.life) // after a failure, a later round finds the topology known
	nodes := map[string]uint32{}
	refresh := func() (again bool) {
		// A plain client has one connection pool, whatever stands behind it.
		return !l.ready.Load() || l.redis.Single == nil && l.Clustered() && l.mapSlots(nodes)
	}
	again := refresh()
	l.warming.Add(-1)
	for again && retry.Sleep(l.life, monitorInterval) {
		again = refresh()
	}
}

// mapSlots gives each master a lane and a breaker of its own, so that one that
// fails does not hold up the rest. go-redis still routes every command, so a
// stale map costs only that isolation. It reports false if there is no Cluster.
func (l *Link) mapSlots(nodes map[string]uint32) bool {
	masters, err := l.redis.SlotsByMaster(l.life)
	for addr, ranges := range masters {
		if nodes[addr] == 0 {
			nodes[addr] = uint32(len(nodes)%(maxNodes-1) + 1)
			l.connect(ranges[0].Start)
		}
		for _, r := range ranges {
			for slot := r.Start; slot <= r.End; slot++ {
				l.slotNodes[slot].Store(nodes[addr])
			}
		}
	}
	return err != nil || masters != nil
}
