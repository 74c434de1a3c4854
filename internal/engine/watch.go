package engine

import (
	"iter"
	"sync/atomic"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/engine/top"
	"github.com/protoguard/protoguard/ratelimit"
	"github.com/protoguard/protoguard/rules"
)

// A watch follows one check of a call for operators: for track_top, a trial, or both.
// Other checks have none.
type watch struct {
	engine *Engine
	limit  *RateLimit
	method string
	index  int // in its charge
	key    string
	cost   int64
	next   *watch // of the same charge
	// reserved says that cost is an estimate, for a settlement or a meter to replace.
	reserved bool

	trial     *override.Override // nil if none governs the call
	candidate *ratelimit.Rule

	uncharged     bool         // the call was refused or, by a shadow rule, would have been
	spent, denied atomic.Int64 // on a meter: in all, and the latest Spend that was refused
	ended         atomic.Bool
}

// watch follows the check that is about to join the charge, if there is a reason to.
func (c *call) watch(ch *charge, l *RateLimit, check ratelimit.Check, overrides override.Set, input rules.Call) {
	var trial *override.Override
	if overrides.HasTrials() {
		trial = overrides.TrialFor(override.HashKey(l.Name, check.Key))
	}
	if trial == nil && !l.TrackTop {
		return
	}
	w := &watch{
		engine: c.method.engine, limit: l, method: c.method.FullMethod,
		index: len(ch.checks), key: check.Key, cost: check.Cost, next: ch.watches, trial: trial, reserved: !isPlain(check),
	}
	if l.Metered {
		w.cost = 1 // all that it needs to be admitted
	}
	if trial != nil {
		w.candidate = w.engine.trials.ruleFor(l, trial, input)
	}
	ch.watches = w
}

func (ch *charge) allWatches() iter.Seq[*watch] {
	return func(yield func(*watch) bool) {
		for w := ch.watches; w != nil && yield(w); {
			w = w.next
		}
	}
}

// watchDecision ends the watches of a call that is refused, and of the charges that are
// final. d is nil if the limiter has failed.
func (c *call) watchDecision(ch *charge, d *ratelimit.Decision) {
	for w := range ch.allWatches() {
		if d == nil {
			if w.trial != nil {
				w.engine.trials.count(w, resultSkipped, "")
			}
			continue
		}
		refuses := d.Results[w.index].Verdict != ratelimit.Allowed
		if refuses {
			w.count(top.Refused, 1)
		}
		w.uncharged = refuses || !d.Allowed
		if !d.Allowed && !ch.refusedByAnother(d, w.index) { // the candidate might have admitted it
			w.end(w.cost)
		}
	}
	if d != nil && d.Allowed && !c.mayRefund(ch) {
		ch.endPlainWatches()
	}
}

func (ch *charge) refusedByAnother(d *ratelimit.Decision, index int) bool {
	for i, result := range d.Results {
		if i != index && result.Verdict != ratelimit.Allowed && !ch.checks[i].Rule.Shadow {
			return true
		}
	}
	return false
}

func (ch *charge) endPlainWatches() {
	for w := range ch.allWatches() {
		if !w.reserved {
			w.end(w.cost)
		}
	}
}

// endReservedWatches takes the final cost of each reservation.
func (ch *charge) endReservedWatches(costs []int64) {
	for i, check := range ch.checks {
		if check.Reserve {
			ch.watchOf(i).end(costs[0])
			costs = costs[1:]
		}
	}
}

// watchOf returns nil for a check that has none.
func (ch *charge) watchOf(index int) *watch {
	for w := range ch.allWatches() {
		if w.index == index {
			return w
		}
	}
	return nil
}

// end takes what the call has cost in the end. Only the first counts.
func (w *watch) end(units int64) {
	if w == nil || w.ended.Swap(true) {
		return
	}
	if !w.uncharged && !w.limit.Metered {
		w.count(top.Charged, units)
	}
	if w.trial != nil {
		w.engine.trials.judge(w, units)
	}
}

// spend counts at once, since a stream may run for longer than top looks back.
func (w *watch) spend(units int64) {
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

func (w *watch) spendRefused(units int64) {
	if w != nil {
		w.denied.Store(min(units, override.MaxCount))
		w.count(top.Refused, 1)
	}
}

// endMeter has a trial judge what the call wanted, since a higher limit may have had room for it.
func (w *watch) endMeter() {
	if w != nil {
		w.end(w.spent.Load() + w.denied.Load())
	}
}

func (w *watch) count(list string, n int64) {
	if w.limit.TrackTop && n > 0 {
		w.engine.Top.Add(top.List{Rule: w.limit.Name, Name: list}, top.Item{Method: w.limit.Bound.Scope, Key: w.key}, n)
	}
}
