package limiter

// A share is the part of a pool that one meter may spend. Without a pool it is uncounted.
type share struct {
	pool       *pool
	generation uint64
	left       int64
	tabs       *tabs      // nil if nobody is billed
	uncounted  *operation // in place of a pool, if it is billed
	shadow     bool       // it may overdraw, and so keeps the pool open
}

// draw spends units if the share covers them, or else nothing. With overdraw it always does.
func (s *share) draw(units, now int64, overdraw bool) bool {
	p := s.pool
	if p == nil {
		if units > s.left && !overdraw {
			return false
		}
		s.left -= min(units, s.left)
		s.bill(units)
		return true
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !s.covers(units, now) && !overdraw {
		return false
	}
	p.spend(s, units)
	return true
}

// covers needs the pool's lock.
func (s *share) covers(units, now int64) bool {
	s.pool.refresh(s)
	return units <= s.left && now < s.pool.usableUntil
}

// pin sets units of the share aside, if it covers them. Nothing takes those back until unpin.
func (s *share) pin(units, now int64) bool {
	p := s.pool
	if p == nil {
		return units <= s.left
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !s.covers(units, now) {
		return false
	}
	p.pinned += units
	return true
}

// unpin spends the pinned units, or leaves them in the share.
func (s *share) unpin(units int64, spend bool) {
	p := s.pool
	if p == nil {
		s.draw(units*bit(spend), 0, false)
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.pinned -= units; s.generation != p.generation { // the rest was taken back meanwhile
		s.generation, s.left = p.generation, units
	}
	p.spend(s, units*bit(spend))
}

// release gives up what is left of the share. The store learns of it with the next report.
func (s *share) release() {
	if p := s.pool; p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.refresh(s)
		p.Released, p.users = p.Released+s.left, p.users-int(bit(s.shadow))
	}
	s.left, s.shadow = 0, false
}
