package count

// billing is what a key remembers of the period of its rule's longest limit, beyond the counter.
// It is there only if that limit has a StartsAt or an Overage, or the key is in a ledger.
type billing struct {
	Period
	allowance int64 // the limit's Overage, as a call last brought it
	overage   int64 // the final charges that neither the count nor a grant paid for
	// opening is the use that the ledger does not have under this Period: from before the key
	// was recorded, or before the period's bounds changed.
	opening int64
	// seqPlusOne is one more than the ledger's latest adjustment that the key has had. It is
	// zero until the key has been compared with a ledger.
	seqPlusOne int64
}

// fields lists them in the stored order, with when the key expires.
func (b *billing) fields(expires *int64) [7]*int64 {
	return [...]*int64{&b.Start, &b.End, &b.allowance, &b.overage, &b.opening, &b.seqPlusOne, expires}
}

func (b *billing) clone() *billing {
	if b == nil {
		return nil
	}
	return new(*b)
}

// expiry outlasts the period if there is a start, which keeps a stale replica from going back.
func (b *billing) expiry() int64 { return b.End + billingLife*bit(b.Start > 0) }

// committed is the use that no running call can give back.
func (c *counter) committed() int64 { return c.used - c.reserved() }

// updateBilling follows the period that the counter is in.
func (s *State) updateBilling(rule *Rule) {
	b, c := s.billing, &s.counters[rule.Longest()]
	if end := c.ends * bit(c.period != 0); b.End != end {
		b.End, b.opening, s.Changed = end, c.committed(), true
		b.overage = min(b.overage, c.committed())
	}
}

// paidCount is what limit i admits without grants: its count, and what has been billed as overage.
func (s *State) paidCount(rule *Rule, i int) int64 {
	if s.billing == nil || !rule.TakesGrants(i) {
		return rule.Limits[i].capacity()
	}
	return rule.Limits[i].Count + s.billing.overage
}

// overageLeft is how much more limit i may admit as overage.
func (s *State) overageLeft(rule *Rule, i int) int64 {
	if s.billing == nil || rule.Limits[i].Overage == 0 {
		return 0
	}
	return max(rule.Limits[i].Overage-s.billing.overage, 0)
}

// markOverage returns how much of the final use since before is overage, and remembers it. It goes
// by the order in which charges become final, so one call's reservation makes no overage of another's.
func (s *State) markOverage(rule *Rule, before int64) int64 {
	i, b, g := rule.Longest(), s.billing, s.grants
	if l := &rule.Limits[i]; b == nil || l.Overage == 0 || l.Exempt || g.left() > 0 {
		return 0
	}
	committed := s.counters[i].committed()
	units := max(min(committed-before, committed-s.included(rule, i)), 0)
	if g != nil {
		units = min(units, g.overdrawn) // under a lowered count, the grants have paid for more than it seems
	}
	if b.overage += units; g != nil {
		g.overdrawn -= units
		s.updateGrants(rule)
	}
	return units
}

// unmarkOverage takes up to units out of the overage, as they are refunded. It returns how many.
func (s *State) unmarkOverage(units int64) int64 {
	if s.billing == nil {
		return 0
	}
	var refunded int64
	return move(&s.billing.overage, &refunded, units)
}

// A Statement is what an operation means for an invoice.
type Statement struct {
	// Period is that of the rule's longest limit. It is zero unless that is a calendar or billing period.
	Period Period
	// Overage is the part of the operation's units that is overage.
	Overage int64
	// Used is the key's final use in the period, and Included what its count and its grants come to.
	Used, Included int64
	// Room is how much more could become final without overage, under Count.
	Room, Count int64
	// Unrecorded is the part of Used that the ledger does not have under this Period.
	Unrecorded int64
	// Checkpoint is set for a key that is in a ledger. Its store fills in the value.
	Checkpoint Checkpoint
}

// OverageOf works out how many of some units are overage, where the store cannot be asked. They
// are the last of total, which came after the statement. What other replicas have used since is
// unknown, so the result may be too low.
func (st *Statement) OverageOf(rule *Rule, period Period, units, total int64) int64 {
	l := &rule.Limits[rule.Longest()]
	if l.Overage == 0 || l.Exempt || period != st.Period || period.End == 0 {
		return 0
	}
	return min(max(total-max(st.Room+max(l.Count-st.Count, 0), 0), 0), units)
}

// wantsStatement reports whether anyone reads the operation's statement.
func (op *Op) wantsStatement() bool {
	return op.Itemized || op.Balance != nil || op.Rule.Limits[op.Rule.Longest()].Overage > 0
}

// itemize gives the operation its statement, if it wants one.
func (s *State) itemize(op *Op) {
	if !op.wantsStatement() {
		return
	}
	i := op.Rule.Longest()
	c := &s.counters[i]
	op.Statement = &Statement{Overage: op.overage, Used: c.committed(), Included: op.Rule.Limits[i].Count}
	st := op.Statement
	st.Room, st.Count = s.included(op.Rule, i)-st.Used, op.Rule.Limits[i].Count
	if c.period != 0 && !op.Rule.Limits[i].Exempt {
		st.Period.End = c.ends
	}
	if g := s.grants; g != nil {
		st.Included += g.left() + g.drawnEnding + g.drawnLasting
	}
	if b := s.billing; b != nil {
		st.Period.Start, st.Unrecorded = b.Start*bit(st.Period.End > 0), b.opening
		if b.seqPlusOne > 0 {
			st.Checkpoint = Checkpoint{Seq: b.seqPlusOne - 1, At: s.Now}
		}
	}
}

// PeriodAt guesses the period of the rule's longest limit, for a call that no store has counted.
func (r *Rule) PeriodAt(now int64) Period {
	switch l := &r.Limits[r.Longest()]; {
	case l.Exempt || l.Per != 0:
		return Period{}
	case l.Calendar != 0:
		return Period{End: l.periodEnd(now)}
	default:
		return Period{Start: l.startsAt(), End: l.resetsAt()}
	}
}
