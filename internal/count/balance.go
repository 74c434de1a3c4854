package count

// A Balance is what a ledger knows of one key. Its size does not grow with the key's history.
type Balance struct {
	// Seq numbers the key's latest adjustment, or is zero.
	Seq int64
	// Use has the key's two latest periods, in any order. It includes every adjustment up to Seq.
	Use []PeriodUse
	// Checkpoint is the latest that the ledger was given.
	Checkpoint Checkpoint
	// Pending has the adjustments after the Checkpoint's, in order.
	Pending []Adjustment
}

// A Period names a calendar or billing period. Start is zero unless the calls bring one.
type Period struct{ Start, End int64 }

// PeriodUse is the units that a ledger counts against a period: its rows, less what resets forgave.
type PeriodUse struct {
	Period
	Units int64
}

// A Checkpoint is a key's stored value at one moment. Of two, the later has the higher Seq or, with
// the same Seq, the higher At. The zero value is none.
type Checkpoint struct {
	Seq, At int64
	Value   string
}

// An Adjustment is a change that an operator makes to a key.
type Adjustment struct {
	Seq, At int64 // given by a ledger
	Change  Change
	Units   int64
	// Grant identifies the grant that is made or revoked, and Expires is when that ends, or zero.
	Grant, Expires int64
}

// LeftOf returns what was left of a grant at the checkpoint, and so what a revocation would have taken.
func (c *Checkpoint) LeftOf(grant int64) int64 {
	var s State
	if s.Decode(c.Value, c.At) != nil || s.grants == nil {
		return 0
	}
	return s.grants.revoke(grant, max(s.at, c.At))
}
