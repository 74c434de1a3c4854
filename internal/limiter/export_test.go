package limiter

// LeaveAllToGo has the store's script apply no operation, so that each is a rewrite.
func (s *RedisStore) LeaveAllToGo() { s.lua = scriptThatLeavesAll() }

// FallbackKeys returns how many keys are in the fallback.
func (l *Limiter) FallbackKeys() int {
	m := l.fallback.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.byID)
}

// SeenKeys returns how many keys the fallback could start from.
func (l *Limiter) SeenKeys() int {
	c := l.fallback.seen
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.index)
}

// Die has the Limiter forget its holds, as if its process had ended.
func (l *Limiter) Die() {
	for _, p := range l.pools.list() {
		l.pools.remove(p)
	}
}

// HotKeys returns how many keys the prefetcher remembers.
func (l *Limiter) HotKeys() (n int) {
	for range l.prefetcher.keys.Range {
		n++
	}
	return n
}
