package override

import (
	"context"
	"fmt"
	"strconv"
	"time"
)

// A Run is one trial from the moment that it was set. Setting it again begins another.
type Run struct {
	ID        string
	SetMicros int64
}

// Run returns that of a trial.
func (o *Override) Run() Run { return Run{o.ID, o.Set.UnixMicro()} }

func (r Run) String() string { return r.ID + "@" + strconv.FormatInt(r.SetMicros, 10) }

// A Tally counts the calls that a trial has met.
type Tally struct{ Allowed, Refused, Skipped int64 }

// Plus returns the sum.
func (t Tally) Plus(o Tally) Tally {
	return Tally{t.Allowed + o.Allowed, t.Refused + o.Refused, t.Skipped + o.Skipped}
}

// decodeTally takes what is missing or damaged as zero.
func decodeTally(text string) (t Tally) {
	_, _ = fmt.Sscan(text, &t.Allowed, &t.Refused, &t.Skipped)
	return t
}

// AddTallies adds to the trials that still run, and drops the rest.
func (s *Store) AddTallies(ctx context.Context, tallies map[Run]Tally) error {
	if len(tallies) == 0 {
		return nil
	}
	var lines []byte
	for run, tally := range tallies {
		lines = fmt.Appendf(lines, "%s %d %d %d %d\n", run.ID, run.SetMicros, tally.Allowed, tally.Refused, tally.Skipped)
	}
	_, err := s.run(ctx, false, "tally", string(lines))
	return err
}

// Promote replaces a trial with the override that it tries, in one step. The result
// is that of [Store.Set], or empty if the trial has ended or was set again.
func (s *Store) Promote(ctx context.Context, trial *Override, lasts time.Duration) (Listing, error) {
	live := *trial
	live.Trial = false
	return s.set(ctx, "promote", live, lasts, trial.ID, strconv.FormatInt(trial.Set.UnixMicro(), 10))
}
