package count

import "slices"

// A ledger has what was billed, and a store may have lost some of that. The store is only ever
// raised to the ledger's figure, never added to, so any number of replicas may do it at once.

// recorded reports whether the key has been compared with a ledger since it was last empty.
func (s *State) recorded(now int64) bool {
	return s.billing != nil && s.billing.seqPlusOne > 0 && s.Expiry() > max(now, s.Now)
}

// restore brings the key up to the operation's Balance. It reports false, and changes nothing,
// if the key may have been lost after that Balance was read.
func (s *State) restore(op *Op, now int64) bool {
	b, rule, recorded := op.Balance, op.Rule, s.recorded(now)
	switch {
	case !recorded && !op.Fresh:
		return false
	case recorded && b.Seq < s.billing.seqPlusOne-1: // the key has had an adjustment since
		return true
	case b.Checkpoint.Value != "" && (!recorded || s.billing.seqPlusOne-1 < b.Checkpoint.Seq):
		recorded = s.load(rule, &b.Checkpoint) || recorded
	}
	seq, opening := int64(0), !recorded
	if recorded {
		seq = s.billing.seqPlusOne - 1
	}
	if recorded && seq >= b.Seq && s.matches(rule, false) {
		s.raise(rule, b) // in a period that may be over, where it matters to the grants
	}
	if opening { // before the adjustments, which the ledger has
		s.refresh(rule, now, false)
		s.record(rule, seq)
		s.billing.opening = s.counters[rule.Longest()].committed()
	}
	for i := range b.Pending {
		if a := &b.Pending[i]; a.Seq > seq {
			s.refresh(rule, min(a.At, now), false)
			op.Moved = s.adjust(rule, a)
		}
	}
	s.refresh(rule, now, false)
	s.record(rule, b.Seq)
	s.raise(rule, b)
	return true
}

// record notes that the key has had the ledger's adjustments up to seq.
func (s *State) record(rule *Rule, seq int64) {
	if s.billing == nil {
		s.billing = &billing{}
		s.updateBilling(rule)
	}
	if s.billing.seqPlusOne <= seq {
		s.billing.seqPlusOne, s.Changed = seq+1, true
	}
}

// load replaces the key with a checkpoint, if that can be read. It leaves out what running calls
// had reserved: the ledger gets their final cost.
func (s *State) load(rule *Rule, from *Checkpoint) bool {
	var loaded State
	if loaded.Decode(from.Value, from.At) != nil || loaded.billing == nil {
		return false
	}
	loaded.holds, loaded.Skew, loaded.Changed = nil, s.Skew, true
	*s = loaded
	if i := rule.Longest(); s.matches(rule, false) && s.counters[i].reserved() > 0 {
		c, before := &s.counters[i], s.counters[i].used
		e := &c.entries[0]
		c.used, e.used, e.held = c.used-e.held, e.used-e.held, 0
		s.account(rule, i, before, true)
	}
	return true
}

// lags reports whether the key lacks units of the ledger's, which raise has taken for held ones.
func (s *State) lags(rule *Rule, b *Balance) bool {
	return s.billing != nil && s.onHold() > 0 && slices.ContainsFunc(b.Use, func(use PeriodUse) bool {
		return use.Period == s.billing.Period && use.Units+s.billing.opening > s.counters[rule.Longest()].used
	})
}

// raise adds what the ledger counts in the key's period and the key lacks. Whatever running calls
// hold may be in the ledger already, so that is not lacking yet.
func (s *State) raise(rule *Rule, b *Balance) {
	rule = s.upToDate(rule)
	i := rule.Longest()
	c := &s.counters[i]
	for _, use := range b.Use {
		lacking := use.Units + s.billing.opening - c.used - s.onHold()
		if use.Period != s.billing.Period || use.End == 0 || lacking <= 0 {
			continue
		}
		// The ledger has what a silent owner spent, so its late report must not count again.
		s.holds = slices.DeleteFunc(s.holds, func(h hold) bool { return h.leaseEnd <= s.Now })
		before, committed := c.used, c.committed()
		c.settle(s.at, noStart, 0, lacking)
		s.account(rule, i, before, false)
		s.markOverage(rule, committed)
		s.Changed = true
	}
}
