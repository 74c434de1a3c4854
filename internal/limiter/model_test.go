package limiter

import (
	"math/big"
	"slices"
	"sort"

	"github.com/protoguard/protoguard/internal/count"
)

// The model is the documented behaviour, written for plainness: it keeps every
// call, counts in fractions, and finds a wait by searching for it.
type model struct {
	rule        *Rule
	limits      []*modelLimit
	at          int64 // the start of the last call, or of the last look
	bannedUntil int64
}

type modelLimit struct {
	count.Limit
	algorithm count.Algorithm
	calls     []*modelCall
	debt      *big.Rat // of a bucket, as of the model's at
}

type modelCall struct {
	units  int64 // in a bucket: those that can still be given back
	window *modelWindow
	repaid bool // the refill has begun on it
}

// A modelWindow is a fixed window, or a slice of a sliding one.
type modelWindow struct{ opened, end int64 }

func newModel(rule *Rule) *model {
	m := &model{rule: rule}
	for _, l := range rule.Limits {
		m.limits = append(m.limits, &modelLimit{Limit: l, algorithm: rule.Algorithm, debt: new(big.Rat)})
	}
	return m
}

func ceil(x *big.Rat) int64 {
	floorOfNegative := new(big.Int).Div(new(big.Int).Neg(x.Num()), x.Denom())
	return -floorOfNegative.Int64()
}

// used returns the use at a time, elapsed after the model's own.
func (l *modelLimit) used(at, elapsed int64) *big.Rat {
	used := new(big.Rat)
	if l.algorithm >= count.TokenBucket {
		used.Sub(l.debt, used.Mul(big.NewRat(elapsed, 1), big.NewRat(l.Count, l.Per.Microseconds())))
		if used.Sign() < 0 {
			used.SetInt64(0)
		}
		return used
	}
	var sum int64
	for _, c := range l.calls {
		if c.window.end > at {
			sum += c.units
		}
	}
	return used.SetInt64(sum)
}

func (l *modelLimit) fits(at, elapsed, cost int64) bool {
	if l.algorithm == count.LeakyBucket { // it drains within this microsecond
		return l.used(at, elapsed).Cmp(big.NewRat(l.Count, l.Per.Microseconds())) < 0
	}
	return l.used(at, elapsed).Cmp(big.NewRat(capacityOf(l.Limit)-cost, 1)) <= 0
}

func (l *modelLimit) charge(at, units int64) *modelCall {
	call, per := &modelCall{units: units}, l.Per.Microseconds()
	for _, c := range l.calls {
		if w := c.window; w != nil && c.units > 0 && w.end > at && (l.algorithm == count.FixedWindow || at-w.opened < per/30) {
			call.window = w
		}
	}
	switch {
	case l.algorithm >= count.TokenBucket:
		l.debt.Add(l.debt, big.NewRat(units, 1))
	case call.window == nil && l.algorithm == count.FixedWindow:
		call.window = &modelWindow{opened: at, end: at - at%1000 + per}
	case call.window == nil:
		call.window = &modelWindow{opened: at, end: at + per}
	case l.algorithm == count.SlidingWindow && units > 0:
		call.window.end = at + per
	}
	l.calls = append(l.calls, call)
	return call
}

func (m *model) advance(to int64) {
	if to <= m.at {
		return
	}
	for _, l := range m.limits {
		if l.algorithm < count.TokenBucket {
			continue
		}
		// What is left of the debt belongs to the newest calls.
		l.debt = l.used(to, to-m.at)
		left := ceil(l.debt)
		for _, c := range slices.Backward(l.calls) {
			c.units = min(c.units, left)
			left -= c.units
			c.repaid = c.repaid || left == 0
		}
	}
	m.at = to
}

// take returns the call's record in each limit, nil if refused, and its wait.
func (m *model) take(now, cost int64) ([]*modelCall, int64) {
	m.advance(now)
	start := m.at
	for _, l := range m.limits {
		start = max(start, m.at+int64(sort.Search(count.MaxQuotient, func(d int) bool { return l.fits(m.at+int64(d), int64(d), cost) })))
	}
	tooLate := start-now > m.rule.Wait.Microseconds()
	if tooLate && m.bannedUntil <= now {
		m.bannedUntil = now + m.rule.Ban.Microseconds()
	}
	if tooLate || m.bannedUntil > now {
		return nil, max(start, m.bannedUntil) - now
	}
	m.advance(start)
	var calls []*modelCall
	for _, l := range m.limits {
		calls = append(calls, l.charge(start, cost))
	}
	return calls, start - now
}

func (m *model) settle(now int64, calls []*modelCall, taken, final int64) {
	m.advance(now)
	for i, l := range m.limits {
		c := calls[i]
		back := min(max(taken-final, 0), c.units)
		c.units -= back
		if l.algorithm >= count.TokenBucket {
			l.debt.Sub(l.debt, big.NewRat(back, 1))
			if l.debt.Sign() < 0 || back > 0 && c.units == 0 && c.repaid {
				l.debt.SetInt64(max(ceil(l.debt), 0))
			}
			c.units = 0
		}
		if final > taken {
			if extra := l.charge(now, final-taken); l.algorithm >= count.TokenBucket {
				extra.units = 0
			}
		}
	}
}

func (m *model) remaining(limit int) int64 {
	l := m.limits[limit]
	return max(capacityOf(l.Limit)-ceil(l.used(m.at, 0)), 0)
}

func capacityOf(l count.Limit) int64 {
	if l.Burst > 0 && l.Count > 0 {
		return l.Burst
	}
	return l.Count
}
