package limiter

// Only a key's store can tell which units are overage, since it alone sees every replica's. A pool
// passes its answers on to the tabs. While the store is down, the pool goes by the last answer.

// spentUnits are a tab's part of what a pool has spent, up to a total.
type spentUnits struct {
	tab         *tab
	units, upTo int64
	unsent      int64 // the pool's, when they were spent
}

// awaitOverage notes the units that a tab has just spent. The caller holds p.mu.
func (p *pool) awaitOverage(tab *tab, units int64) {
	if n := len(p.unreported); n > 0 {
		if last := &p.unreported[n-1]; last.tab == tab && last.upTo == p.Spent-units && last.unsent == p.unsent {
			last.units, last.upTo = last.units+units, p.Spent
			return
		}
	}
	p.unreported = append(p.unreported, spentUnits{tab, units, p.Spent, p.unsent})
}

// shareOverage tells the tabs that the store has all up to a total, and that the last of those units were overage.
// The caller holds p.mu.
func (p *pool) shareOverage(total, overage int64) {
	p.Overage += overage
	for len(p.unreported) > 0 && p.unreported[0].upTo-p.unreported[0].units < total {
		s := &p.unreported[0]
		later := max(s.upTo-total, 0)
		units := s.units - later
		s.tab.reported(units, min(max(s.upTo-later-(total-overage), 0), units))
		if s.units = later; later == 0 {
			p.unreported = p.unreported[1:]
		}
	}
}

// describe gives an item of this pool's the latest that the store has said.
func (p *pool) describe(it *Item) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if period := it.Statement.Period; p.statement.Period == period {
		it.Statement, it.Current = p.statement, !p.request.degraded
	}
}

// guessOverage judges the units of a Meter that closes before the store has.
func (p *pool) guessOverage(of *tabs) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.unreported {
		if s.tab.owner == of {
			total := s.upTo - p.stored.Spent + min(s.unsent, p.unsent)
			s.tab.reported(s.units, p.statement.OverageOf(p.request.rule.terms(), s.tab.Statement.Period, s.units, total))
		}
	}
}

// recorded takes in an operation of [Record], and judges its units if the store has not.
func (p *pool) recorded(op *operation) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch st := op.Statement; {
	case st == nil:
	case op.err != nil:
		p.unsent += op.Final
		st.Overage = p.statement.OverageOf(op.rule.terms(), st.Period, op.Final, p.Spent-p.stored.Spent+p.unsent)
	case st.Period == p.statement.Period && st.Used > p.statement.Used && p.stored.Spent == p.Spent:
		p.statement, p.unsent = *st, 0
	}
}
