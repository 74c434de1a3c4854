package limiter

import (
	"slices"
	"sync"

	"github.com/protoguard/protoguard/internal/count"
)

// tabs is what a Meter has spent and nobody has billed yet, with a tab for each period.
type tabs struct {
	index int // of the Meter's check

	mu     sync.Mutex
	open   []*tab
	latest *tab // which may get more
}

type tab struct {
	Item
	owner *tabs
	pool  *pool // whose statement is newer than the Item's, or nil
	// unsure is the part of Units that may yet turn out to be overage.
	unsure int64
}

// add notes units that were spent at a time, in a window or period that ends at end.
func (t *tabs) add(units int64, at count.Counting, period count.Period, key *request, p *pool) *tab {
	t.mu.Lock()
	defer t.mu.Unlock()
	when, end := at.Times()
	if last := t.latest; last == nil || !last.PeriodEnd.Equal(end) || last.Statement.Period != period {
		t.latest = &tab{owner: t, Item: Item{FinalCharge: FinalCharge{Check: t.index, PeriodEnd: end}, Statement: count.Statement{Period: period}}}
		t.open = append(t.open, t.latest)
	}
	tab := t.latest
	tab.Units, tab.Time, tab.key, tab.pool = min(tab.Units+units, count.MaxUsed), when, key, p
	if p != nil && key.hasOverage() {
		tab.unsure += units
	}
	return tab
}

// reported says how many of some units were overage.
func (t *tab) reported(units, overage int64) {
	t.owner.mu.Lock()
	defer t.owner.mu.Unlock()
	units = min(units, t.unsure) // after close, they are billed already
	t.unsure, t.Overage = t.unsure-units, t.Overage+min(overage, units)
}

func (t *tabs) addFinished(it Item) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.open = append(t.open, &tab{owner: t, Item: it})
}

// close makes every tab final. Units that nothing has judged by now are no overage.
func (t *tabs) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.latest = nil
	for _, tab := range t.open {
		tab.unsure = 0
	}
}

// take empties the tabs that are final and, with running, the others as far as it can. It then also
// returns items without units, since the key's use may have risen.
func (t *tabs) take(running bool) (items []Item) {
	var pools []*pool
	t.mu.Lock()
	t.open = slices.DeleteFunc(t.open, func(tab *tab) bool {
		final := tab != t.latest && tab.unsure == 0
		if it := tab.Item; running || final && it.Units > 0 {
			it.Units, tab.Units, tab.Overage = it.Units-tab.unsure, tab.unsure, 0
			items, pools = append(items, it), append(pools, tab.pool)
		}
		return final
	})
	t.mu.Unlock()
	for i, p := range pools {
		if p != nil {
			p.describe(&items[i])
		}
	}
	return items
}

func (r *request) hasOverage() bool { return r.rule.Limits[r.rule.terms().Longest()].Overage > 0 }

// guessStatement stands in for a store that has failed, so that the operation can be billed.
func (op *operation) guessStatement() {
	op.degraded, op.StartAt = true, op.limiter.fallback.memory.now()
	op.Statement = &count.Statement{Period: op.rule.terms().PeriodAt(op.StartAt)}
}

// bill notes units that no store counts.
func (s *share) bill(units int64) {
	if op := s.uncounted; s.tabs != nil && op != nil && units > 0 {
		now := op.limiter.fallback.memory.now()
		period := op.rule.terms().PeriodAt(now)
		s.tabs.add(units, count.Counting{At: now, PeriodEnd: period.End}, period, &op.request, nil)
	}
}
