package count

import "time"

// Status is what one rule says of a call, from best to worst.
type Status uint8

// The statuses.
const (
	Fits Status = iota
	Queued
	Held // only reservations of running calls are in the way
	Limited
	Banned
	TooCostly // the cost needs a grant, and has none
	// NeedsBalance says that nothing was decided, since the key must first be read from its ledger.
	NeedsBalance
)

// An Op is one rule's part in a call, as a state sees it. It points into the caller's own record.
type Op struct {
	Rule *Rule
	*Request
	*Outcome
	Hold *Holding // set if it is a meter's
}

// under returns the operation with another version of its rule.
func (op *Op) under(rule *Rule) *Op { return &Op{rule, op.Request, op.Outcome, op.Hold} }

// A Request is what an operation asks.
type Request struct {
	Cost       int64
	Most       int64 // what a meter would like to hold, if there is room for more than cost
	Final      int64 // when settling
	WaitBudget int64 // the longest that it may queue
	// CancelledOverage is set in the settlement that cancels a charge: the overage of that charge.
	CancelledOverage int64
	// Balance is set for a key that is in a ledger. A settlement needs only an empty one.
	Balance       *Balance
	Fresh         bool // the Balance was read for this operation
	Reserve       bool
	Forced        bool // it is charged even without room
	Itemized      bool // it wants a Statement
	RecallsCounts bool // an inspection puts the counts last seen in the place of MaxUnits
	Running       bool // a Spend, for which other meters give back what they hold
}

// Unreserve is the final cost that ends a reservation and changes nothing else.
const Unreserve = -1

// An Outcome is what a state has made of an operation. A settlement has its charge's.
type Outcome struct {
	Status    Status
	Charged   bool
	Lagging   bool  // after a restore, the key has the ledger's figure only if its holds are counted
	freePlace int16 // the index of the place that it would take, or -1
	StartAt   int64 // when its cost is, or could be, taken
	PeriodEnd int64 // of the longest limit when it was charged, if a settlement needs to know
	Taken     int64 // what it added to its hold, or the overage that it refunded
	Moved     int64 // the units that it drew from grants, or that it adjusted
	Delay     time.Duration
	BanLeft   time.Duration
	Counted   Counting // of an adjustment, or of what a settlement adds
	Usage     []Usage
	Statement *Statement
	overage   int64 // of its units, for the Statement
}

// A Holding is what a meter's operation tells of its hold, and what it learns.
type Holding struct {
	Report
	View holdView
}

// A Counting is when a store added units to a rule's longest limit, or took them
// off, and the end of the period that they were in.
type Counting struct{ At, PeriodEnd int64 }

func (s *State) counting(rule *Rule) Counting {
	c, longest := Counting{At: s.at}, rule.Longest()
	if end := s.counters[longest].periodEnd(); end > 0 && !rule.Limits[longest].Exempt {
		c.PeriodEnd = end
	}
	return c
}

// Times returns both in UTC. The end is zero where there is none.
func (c Counting) Times() (at, periodEnd time.Time) {
	if c.PeriodEnd > 0 {
		periodEnd = time.UnixMicro(c.PeriodEnd).UTC()
	}
	return time.UnixMicro(c.At).UTC(), periodEnd
}

func duration(micros int64) time.Duration { return time.Duration(micros) * time.Microsecond }

// Decide brings the state up to the store's clock, and works out the operation's status. It
// charges nothing, since the call's other rules may refuse it.
func (s *State) Decide(op *Op, clock int64) {
	now := clock + s.Skew
	if op.overage = 0; op.Balance != nil && !s.restore(op, now) {
		op.Status, op.Charged = NeedsBalance, false
		return
	}
	if s.refresh(op.Rule, now, true); op.Balance != nil {
		s.record(op.Rule, op.Balance.Seq) // again, since an unused key whose period is overdue has just expired
	}
	if op = op.under(s.upToDate(op.Rule)); op.Hold != nil {
		s.report(op)
	}
	s.noteCounts(op.Rule, true)
	if s.evaluate(op); op.Running && op.Status == Held {
		s.want()
	}
	s.setDelay(op, now)
	op.Charged = false
}

// noteCounts remembers the counts that a call has brought, for an operator who has no call. A
// settlement's may be out of date, so it replaces none.
func (s *State) noteCounts(rule *Rule, replace bool) {
	for i := range rule.Limits {
		l, c := &rule.Limits[i], &s.counters[i]
		if l.Exempt || l.capacity() >= MaxUnits || !replace && c.seenPlusOne > 0 {
			continue
		}
		if c.seenPlusOne != l.capacity()+1 {
			c.seenPlusOne, s.Changed = l.capacity()+1, true
		}
		if b := s.billing; b != nil && rule.TakesGrants(i) && b.allowance != l.Overage {
			b.allowance, s.Changed = l.Overage, true
		}
	}
}

// Restore brings the key up to the operation's Balance, which is fresh, and describes it as Inspect does.
func (s *State) Restore(op *Op, clock int64) {
	if b := op.Balance; b.Seq > 0 || len(b.Use) > 0 || b.Checkpoint.Value != "" { // or else looking at a key would store it
		op.Lagging = s.restore(op, clock+s.Skew) && s.lags(op.Rule, b)
	}
	s.Inspect(op, clock)
}

// Age brings the state up to the store's clock, and in line with the rule.
func (s *State) Age(rule *Rule, clock int64) { s.refresh(rule, clock+s.Skew, false) }

// ApplySettlement replaces a charge's cost with its final one, or takes a meter's report.
func (s *State) ApplySettlement(op *Op, clock int64) {
	if op.Balance != nil && !s.recorded(clock+s.Skew) { // the key is lost, and the ledger will bring the final cost
		s = &State{}
		s.Age(op.Rule, clock)
		s.noteSettlement(op)
		return
	}
	s.Age(op.Rule, clock)
	op = op.under(s.upToDate(op.Rule))
	s.noteCounts(op.Rule, false)
	s.settle(op)
	s.noteSettlement(op)
}

// noteSettlement fills in the outcome of a settlement that has been applied.
func (s *State) noteSettlement(op *Op) {
	if op.Hold != nil {
		op.Hold.View = s.viewOf(op.Rule, op.Hold.Owner)
	} else if op.Final > op.Cost {
		op.Counted = s.counting(op.Rule)
	}
	s.itemize(op)
}
