package limiter

import "time"

// A FinalCharge is units that a rule has counted for good.
type FinalCharge struct {
	// Check is the index of the check that it comes from.
	Check int
	Units int64
	// PeriodEnd is [Usage.PeriodEnd] of the rule's longest limit, or zero if the call
	// was exempt from that.
	PeriodEnd time.Time
	// Time is when the store counted the units, by its clock.
	Time time.Time
}

// Charges returns what stands of an admitted call: its plain checks, and its
// reservations once they are settled. It leaves out shadow rules, meters and charges of
// zero. A settlement above the reservation has a second if that fell in a later period.
// Do not call it while Settle or Cancel runs.
func (d *Decision) Charges() (charges []FinalCharge) {
	for _, op := range d.charges {
		charge := op.finalCharge(op.Cost)
		if d.reserved&(1<<op.index) != 0 {
			charge.Units = op.Final
		}
		var extra FinalCharge
		if at, end := op.Counted.Times(); op.Counted.At > 0 && !end.Equal(charge.PeriodEnd) {
			extra, charge.Units = FinalCharge{Check: int(op.index), Units: op.Final - op.Cost, PeriodEnd: end, Time: at}, op.Cost
		}
		for _, c := range [...]FinalCharge{charge, extra} {
			if c.Units > 0 && !op.rule.Shadow {
				charges = append(charges, c)
			}
		}
	}
	return charges
}

// finalCharge returns units as counted at the time of the operation's charge.
func (op *operation) finalCharge(units int64) FinalCharge {
	c := FinalCharge{Check: int(op.index), Units: units, Time: time.UnixMicro(op.StartAt).UTC()}
	if longest := op.rule.terms().Longest(); !op.rule.Limits[longest].Exempt {
		c.PeriodEnd = op.Usage[longest].PeriodEnd
	}
	return c
}
