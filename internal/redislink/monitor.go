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
func (s *shared) monitor() {
	s.goroutines.Go(s.warnOfEviction)
	_ = s.Await(s.life) // after a failure, a later round finds the topology known
	nodes := map[string]uint32{}
	refresh := func() (again bool) {
		// A plain client has one connection pool, whatever stands behind it.
		return !s.ready.Load() || s.redis.Single == nil && s.Clustered() && s.mapSlots(nodes)
	}
	again := refresh()
	s.warming.Add(-1)
	for again && retry.Sleep(s.life, monitorInterval) {
		again = refresh()
	}
}

// mapSlots gives each master a lane and a breaker of its own, so that one that
// fails does not hold up the rest. go-redis still routes every command, so a
// stale map costs only that isolation. It reports false if there is no Cluster.
func (s *shared) mapSlots(nodes map[string]uint32) bool {
	masters, err := s.redis.SlotsByMaster(s.life)
	for addr, ranges := range masters {
		if nodes[addr] == 0 {
			nodes[addr] = uint32(len(nodes)%(maxNodes-1) + 1)
			s.connect(ranges[0].Start)
		}
		for _, r := range ranges {
			for slot := r.Start; slot <= r.End; slot++ {
				s.slotNodes[slot].Store(nodes[addr])
			}
		}
	}
	return err != nil || masters != nil
}
