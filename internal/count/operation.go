package count

import "time"

// Status is what one rule says of a call, from best to worst.
type Status uint8

const (
	Fits Status = iota
	Queued
	Held // only reservations of running calls are in the way
	Limited
	Banned
	TooCostly // the cost needs a grant, and has none
)

// An Op is one rule's part in a call, as a state sees it. It points into the caller's own record.
type Op struct {
	Rule *Rule
	*Request
	*Outcome
	Hold *Holding // set if it is a meter's
}

// A Request is what an operation asks.
type Request struct {
	Cost       int64
	Most       int64 // what a meter would like to hold, if there is room for more than cost
	Final      int64 // when settling
	WaitBudget int64 // the longest that it may queue
	Reserve    bool
	Running    bool // a Spend, for which other meters give back what they hold
}

// Unreserve, as a final cost, ends a reservation and changes nothing else.
const Unreserve = -1

// An Outcome is what a state has made of an operation. A settlement has its charge's.
type Outcome struct {
	Status    Status
	Charged   bool
	freePlace int16 // the index of the place that it would take, or -1
	StartAt   int64 // when its cost is, or could be, taken
	PeriodEnd int64 // of the longest limit when it was charged, if a settlement needs to know
	Taken     int64 // what it added to its hold
	Moved     int64 // the units that it drew from grants, or that it adjusted
	Delay     time.Duration
	BanLeft   time.Duration
	Counted   Counting // of an adjustment, or of what a settlement adds
	Usage     []Usage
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
	if s.refresh(op.Rule, now, true); op.Hold != nil {
		s.applyReport(op.Rule, &op.Hold.Report)
	}
	if s.evaluate(op); op.Running && op.Status == Held {
		s.want()
	}
	s.setDelay(op, now)
	op.Charged = false
}

// Age brings the state up to the store's clock, and in line with the rule.
func (s *State) Age(rule *Rule, clock int64) { s.refresh(rule, clock+s.Skew, false) }

// ApplySettlement replaces a charge's cost with its final one, or takes a meter's report.
func (s *State) ApplySettlement(op *Op, clock int64) {
	s.Age(op.Rule, clock)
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
}
