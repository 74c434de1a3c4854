package count

import (
	"slices"
	"time"
)

// The script learns of an operation from these records, in the encoding of format.go:
//
//	LIMIT       for each limit of its rule: the kind, role, length and capacity; then a bucket's
//	            rate, or the times between which a period may begin, and end at the latter; then
//	            a billing period's start, and the overage
//	BALANCE     for a key in a ledger: its latest adjustment; its latest period's start, end and use
//	SETTLEMENT  when settling: the charge's time; its units, and those that go back; the
//	            reserved units; the units to add; the end of the charge's period
//	REPORT      for a meter: the owner; its four totals; the most to take; the basis's end

// What the script can do to a key.
const (
	ActionTake = iota + 1
	ActionReserve
	ActionSettle
	ActionTopUp
	ActionReport
	ActionClose
)

// What a limit does with a call.
const roleExempt, roleCounts, roleTakesGrants = 0, 1, 2

// AppendOp appends the records that the action needs, if any.
func AppendOp(out []byte, op *Op, action byte) []byte {
	if b := op.Balance; b != nil {
		var latest PeriodUse
		for _, use := range b.Use {
			if use.Start > latest.Start || use.Start == latest.Start && use.End > latest.End {
				latest = use
			}
		}
		out = AppendNumbers(out, b.Seq, latest.Start, latest.End, max(latest.Units, 0))
	}
	if h := op.Hold; h != nil {
		return AppendNumbers(out, h.Owner, h.Taken, h.Released, h.Spent, h.Overage, op.Most, h.Basis.firstEnd)
	}
	if action != ActionSettle {
		return out
	}
	taken, final, validUntil := op.Cost, op.Final, op.PeriodEnd
	if final == Unreserve {
		taken, final = 0, 0
	}
	if validUntil == 0 {
		validUntil = never
	}
	return AppendNumbers(out, op.StartAt, taken, max(taken-final, 0), op.Cost*bit(op.Reserve), max(final-taken, 0), validUntil)
}

// An Encoder writes rules for the script. The zero value is ready to use.
type Encoder struct{ periods []periodSpan }

// A periodSpan remembers a calendar's period, which takes long to work out.
type periodSpan struct {
	calendar   Calendar
	location   *time.Location
	start, end int64
}

// AppendRule appends the rule's limits. now is an estimate of Redis's clock: if that turns out
// to be in another period, the script leaves the operation to Go.
func (e *Encoder) AppendRule(out []byte, rule *Rule, now int64) []byte {
	for i := range rule.Limits {
		out = e.appendLimit(out, rule, i, now)
	}
	return out
}

func (e *Encoder) appendLimit(out []byte, rule *Rule, i int, now int64) []byte {
	l, role := &rule.Limits[i], byte(roleCounts)
	if l.Exempt {
		role = roleExempt
	} else if rule.TakesGrants(i) {
		role = roleTakesGrants
	}
	algorithm := rule.AlgorithmOf(l)
	var from, to int64
	switch {
	case algorithm.isBucket():
		from = l.refill()
	case l.Calendar != 0:
		from, to = e.periodAt(l, now)
	case l.Per == 0:
		to = l.resetsAt()
		from = max(to-MaxSpan.Microseconds()+Millisecond, 0)
	}
	return AppendNumbers(append(out, counterKind(algorithm, l.period()), role), l.length(), l.capacity(), from, to, l.startsAt(), l.Overage)
}

func (e *Encoder) periodAt(l *Limit, now int64) (start, end int64) {
	const remembered = 64
	for _, p := range e.periods {
		if p.calendar == l.Calendar && p.location == l.Location && p.start <= now && now < p.end {
			return p.start, p.end
		}
	}
	p := periodSpan{l.Calendar, l.Location, l.periodStart(now), l.periodEnd(now)}
	e.periods = slices.Insert(e.periods[:min(len(e.periods), remembered-1)], 0, p)
	return p.start, p.end
}
