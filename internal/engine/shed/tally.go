package shed

import "time"

// An Outcome is what the end of a call says about the back end.
type Outcome uint8

const (
	// Unknown says nothing: the call was refused, was cancelled or never ran.
	Unknown Outcome = iota
	// Done is a call that has succeeded.
	Done
	// Failed is a call that ended with an error. It counts as Done, unless it was so quick
	// that it cannot have done the work.
	Failed
	// Late is a call that ran until its deadline.
	Late
)

// A tally sums up the times of some calls, in seconds.
type tally struct {
	calls, late, brief    int
	sum, squares, fastest float64
}

func (t *tally) add(took time.Duration, outcome Outcome) {
	if outcome == Unknown {
		return
	}
	s := max(took, time.Microsecond).Seconds()
	if t.calls == 0 || s < t.fastest {
		t.fastest = s
	}
	t.calls, t.sum, t.squares = t.calls+1, t.sum+s, t.squares+s*s
	if outcome == Late {
		t.late++
	} else if s < harmlessTime {
		t.brief++
	}
}

func (t *tally) mean() float64 { return t.sum / float64(t.calls) }

// spread is the variance, relative to the square of the mean.
func (t *tally) spread() float64 { return max(float64(t.calls)*t.squares/(t.sum*t.sum)-1, 0) }

func (t *tally) lateShare() float64 { return float64(t.late) / float64(t.calls) }

// hopelessShare is the share of late calls from which their times say only what the deadlines were.
const hopelessShare = 0.9

// hopeless reports whether nearly all calls are late, but for brief ones that may have needed no back end.
func (t *tally) hopeless() bool {
	return float64(t.late) >= hopelessShare*float64(t.calls-t.brief) && t.late > t.calls/8
}

// cost is the time spent for each success. Unlike the mean, it goes on rising once calls reach their deadlines.
func (t *tally) cost() float64 { return t.mean() / (1 - min(t.lateShare(), hopelessShare)) }

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }
