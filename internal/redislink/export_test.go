package redislink

const SenderGap = lateSenderGap

// KnowsLayout reports whether each master of a Cluster has its own lane yet.
func (l *Link) KnowsLayout() bool {
	for slot := range l.slotNodes {
		if l.slotNodes[slot].Load() == 0 {
			return false
		}
	}
	return true
}

// PrepareInline has the next lone call leave a connection for its followers to
// use themselves, however loaded the machine is. It reports whether one is there.
func (l *Link) PrepareInline() bool {
	return l.idleWith(func(p *pin) bool { return p != nil && !p.expired })
}

// PreparePin reports whether the next lone call is the one that pins a connection.
func (l *Link) PreparePin() bool { return l.idleWith(func(p *pin) bool { return p == nil }) }

// idleWith has the first lane take Redis for prompt, and reports whether it is idle with such a pin.
func (l *Link) idleWith(wanted func(*pin) bool) bool {
	lane := &l.lanes[0]
	lane.mu.Lock()
	defer lane.mu.Unlock()
	lane.window.latency = 0
	return wanted(lane.pin) && len(lane.flights) == 0
}

// FillQueue queues calls of p that nobody waits for until the first lane refuses
// one, and returns their number.
func (l *Link) FillQueue(p *Procedure) (n int) {
	key := "{" + l.Namespace() + "}"
	for ; n < 2*maxQueued; n++ {
		j := &job{
			Route: Route{Weight: 1}, program: p.batcher.program, op: &invocation{Call: Call{Keys: []string{key}}},
			expires: 1 << 62, done: make(chan error, 1),
		}
		if l.lanes[0].enqueue(j) != nil {
			break
		}
	}
	return n
}
