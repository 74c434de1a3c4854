package idempotency

import "github.com/protoguard/protoguard/internal/claims"

// Waiters returns how many duplicates are waiting.
func (r *Runner) Waiters() int { return r.runner.Load().Waiters }

// Tracked returns how many things the Runner remembers for single keys.
func (r *Runner) Tracked() int {
	load := r.runner.Load()
	return load.Claims + load.Queues + load.UnstoredKeys + load.UnstoredBytes
}

// Tracked returns how many things the store remembers for single keys.
func (s *MemoryStore) Tracked() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.entries) + len(s.watchers)
}

const (
	MaxBacklog      = claims.MaxBacklog
	MaxBacklogBytes = claims.MaxBacklogBytes
)
