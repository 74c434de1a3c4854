package limiter

import (
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

// A FinalCharge is units that a rule has counted for good.
type FinalCharge struct {
	// Check is the index of the check that it comes from.
	Check int
	// Overage is the part of Units that neither the count nor a grant paid for.
	Units, Overage int64
	// PeriodEnd is that of the rule's longest limit, or zero if the call was exempt from that.
	PeriodEnd time.Time
	// Time is when the store counted the units, by its clock.
	Time time.Time
}

// An Item is a FinalCharge with what the engine needs to bill it.
type Item struct {
	FinalCharge
	// Statement is the latest that the key's store gave. Its Period is the charge's.
	Statement count.Statement
	// Current says that the Statement's figures are of that Period, from the rule's own store.
	Current bool

	key *request
}

// Counter returns the ID of the item's key.
func (it *Item) Counter() keyhash.ID { return it.key.id }

// Charges returns what stands of an admitted call: its plain checks, and its
// reservations once they are settled. It leaves out shadow rules, meters and charges of
// zero. A settlement above the reservation has a second if that fell in a later period.
// Do not call it while Settle or Cancel runs.
func (d *Decision) Charges() []FinalCharge { return finalCharges(Items(d)) }

func finalCharges(items []Item) (charges []FinalCharge) {
	for i := range items {
		charges = append(charges, items[i].FinalCharge)
	}
	return charges
}

// Items is [Decision.Charges] for the engine.
func Items(d *Decision) (items []Item) {
	for _, op := range d.charges {
		if op.rule.Shadow && !op.Forced {
			continue
		}
		it := op.item(op.Cost, time.UnixMicro(op.StartAt).UTC(), op.Statement)
		if longest := op.rule.terms().Longest(); len(op.Usage) > 0 && !op.rule.Limits[longest].Exempt {
			it.PeriodEnd = op.Usage[longest].PeriodEnd
		}
		if d.reserved&(1<<op.index) != 0 {
			it.Units = op.Final
		}
		var extra Item
		if at, end := op.Counted.Times(); op.Counted.At > 0 && !end.Equal(it.PeriodEnd) {
			extra, it.Units, it.Current = op.item(op.Final-op.Cost, at, op.settled), op.Cost, false
			extra.PeriodEnd = end
		} else if op.settled != nil && op.settled.Period == it.Statement.Period {
			it.Statement, it.Overage = *op.settled, min(op.settled.Overage, it.Units)
		} else if op.Reserve {
			it.Current = false
		}
		if it.Units > 0 {
			items = append(items, it)
		}
		if extra.Units > 0 {
			items = append(items, extra)
		}
	}
	return items
}

func (op *operation) item(units int64, at time.Time, st *count.Statement) Item {
	it := Item{FinalCharge: FinalCharge{Check: int(op.index), Units: units, Time: at}, key: &op.request}
	if st != nil {
		it.Statement, it.Overage, it.Current = *st, min(st.Overage, units), !op.degraded
		_, it.PeriodEnd = count.Counting{PeriodEnd: st.Period.End}.Times()
	}
	return it
}
