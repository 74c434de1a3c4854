package watch

import (
	"sync/atomic"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/engine/top"
	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/ratelimit"
)

// A Watch follows one check of a call: for track_top, for a trial, or for both. Other
// checks have a nil Watch, whose methods do nothing.
type Watch struct {
	subject
	tracker *Tracker
	index   int    // of the check, among those that are decided together
	next    *Watch // in the same List

	uncharged     bool         // the call was refused, or would have been if the rule were no shadow
	spent, denied atomic.Int64 // on a meter: the total, and the latest Spend that was refused
	ended         atomic.Bool
}

// A subject is what a Watch knows of its check before the limiter has decided.
type subject struct {
	method string
	limit  *rate.Limit
	key    string
	cost   int64
	// reserved says that cost is an estimate, which a settlement or a meter will replace.
	reserved bool

	trial     *override.Override // nil if none governs the call
	candidate *ratelimit.Rule    // the call's rule under the trial
}

// Watch returns a Watch on a check of l, or nil if operators have no use for one.
func (t *Tracker) Watch(method string, l *rate.Limit, check limiter.Check, overrides override.Set, input expr.Call) *Watch {
	var trial *override.Override
	if overrides.HasTrials() {
		trial = overrides.TrialFor(override.HashKey(l.Name, check.Key))
	}
	if trial == nil && !l.TrackTop {
		return nil
	}
	w := &Watch{tracker: t, subject: subject{
		method: method, limit: l, key: check.Key, cost: check.Cost, reserved: check.Reserve || check.Metered, trial: trial,
	}}
	if l.Metered {
		w.cost = 1 // all that it needs to be admitted
	}
	if trial != nil {
		w.candidate = t.trials.ruleFor(l, trial, input)
	}
	return w
}

// A List holds the watches of checks that are decided together. The zero List is empty.
type List struct{ first *Watch }

// Add takes the Watch of the check at index. It ignores nil.
func (l *List) Add(index int, w *Watch) {
	if w != nil {
		w.index, w.next, l.first = index, l.first, w
	}
}

// Of returns the Watch of the check at index, or nil.
func (l *List) Of(index int) *Watch {
	w := l.first
	for w != nil && w.index != index {
		w = w.next
	}
	return w
}

// Decided takes the limiter's decision on checks, which is nil if the limiter has failed.
// The watches of a refused call end here.
func (l *List) Decided(checks []limiter.Check, d *ratelimit.Decision) {
	for w := l.first; w != nil; w = w.next {
		if d == nil {
			if w.trial != nil {
				w.tracker.trials.count(w, telemetry.Skipped, "")
			}
			continue
		}
		refuses := d.Results[w.index].Verdict != ratelimit.Allowed
		if refuses {
			w.count(top.Refused, 1)
		}
		w.uncharged = refuses || !d.Allowed
		if !d.Allowed && !refusedByAnother(checks, d, w.index) { // the candidate might have admitted it
			w.end(w.cost)
		}
	}
}

func refusedByAnother(checks []limiter.Check, d *ratelimit.Decision, index int) bool {
	for i, result := range d.Results {
		if i != index && result.Verdict != ratelimit.Allowed && !checks[i].Rule.Shadow {
			return true
		}
	}
	return false
}

// EndPlain ends the watches of the checks that reserve nothing. Call it once they can no longer be refunded.
func (l *List) EndPlain() {
	for w := l.first; w != nil; w = w.next {
		if !w.reserved {
			w.end(w.cost)
		}
	}
}

// EndReserved ends the watches of the reservations among checks. costs has the final cost of each.
func (l *List) EndReserved(checks []limiter.Check, costs []int64) {
	for i, check := range checks {
		if check.Reserve {
			l.Of(i).end(costs[0])
			costs = costs[1:]
		}
	}
}

// end takes what the call has cost in the end. Only the first call of end counts.
func (w *Watch) end(units int64) {
	if w == nil || w.ended.Swap(true) {
		return
	}
	if !w.uncharged && !w.limit.Metered {
		w.count(top.Charged, units)
	}
	if w.trial != nil {
		w.tracker.trials.judge(w, units)
	}
}

// Spend counts units at once, since a stream may run for longer than top looks back.
func (w *Watch) Spend(units int64) {
	if w == nil {
		return
	}
	units = min(units, override.MaxCount)
	if w.spent.Load() < override.MaxCount {
		w.spent.Add(units)
	}
	if !w.uncharged {
		w.count(top.Charged, units)
	}
}

// SpendRefused counts a Spend for which the rule had no room.
func (w *Watch) SpendRefused(units int64) {
	if w != nil {
		w.denied.Store(min(units, override.MaxCount))
		w.count(top.Refused, 1)
	}
}

// EndMeter has a trial judge what the call wanted, since a higher limit may have had room for it.
func (w *Watch) EndMeter() {
	if w != nil {
		w.end(w.spent.Load() + w.denied.Load())
	}
}

func (w *Watch) count(list string, n int64) {
	if w.limit.TrackTop && n > 0 {
		w.tracker.config.Top.Add(top.List{Rule: w.limit.Name, Name: list}, top.Item{Method: w.limit.Bound.Scope, Key: w.key}, n)
	}
}
