//go:build unix

package soak_test

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// crashLoss is how much of a running stream docs/billing.md lets a crash lose. slack is for a busy machine.
const crashLoss, slack = time.Second, 1500 * time.Millisecond

// A life is one server process.
type life struct {
	client  *rig.Client
	streams atomic.Int64
	// killed is zero while it runs. outage is since when PostgreSQL was then down, or zero.
	killed, outage time.Time
}

// A sale is a stream as its client saw it.
type sale struct {
	name, customer string
	life           *life
	began, ended   time.Time
	received       []receipt
	outcome        string
	cut            bool // it ended without the server's answer
}

type receipt struct {
	at    time.Time
	units int64
}

// before returns the units that had arrived before t.
func (s *sale) before(t time.Time) (units int64) {
	for _, r := range s.received {
		if r.at.Before(t) {
			units += r.units
		}
	}
	return units
}

func (s *sale) total() int64 { return s.before(s.ended.Add(time.Nanosecond)) }

// least is what the ledger must have of the stream.
func (s *sale) least() int64 {
	switch l := s.life; {
	case !l.outage.IsZero() && (s.cut || s.ended.After(l.outage)):
		return s.before(l.outage.Add(-crashLoss - slack))
	case !l.killed.IsZero() && s.cut:
		return s.before(l.killed.Add(-crashLoss - slack))
	}
	return s.total()
}

// misbilled counts streams that are billed for more than they got, or for less than the bound allows, and
// wallets that paid for more than their top-up and what a loss may have made Redis forget.
type misbilled struct{ TooMuch, TooLittle, Overdrawn int }

type salesAudit struct {
	misbilled
	Streams, Exact, Killed, RanOut int
	Received, Billed               int64
	// LongestLoss is the longest stretch of a stream that a crash lost while PostgreSQL was up.
	LongestLoss time.Duration
}

// auditSales takes the units that one rule has billed, by stream.
func auditSales(sales []*sale, billed map[string]int64, losses []time.Time) (a salesAudit) {
	paid, forgettable := map[string]int64{}, map[string]int64{}
	for _, s := range sales {
		got, units := s.total(), billed[s.name]
		a.Streams, a.Received, a.Billed = a.Streams+1, a.Received+got, a.Billed+units
		a.TooMuch += one(units > got)
		a.TooLittle += one(units < s.least())
		a.Exact += one(got > 0 && units == got)
		a.Killed += one(s.cut && s.least() > 0)
		a.RanOut += one(s.outcome == rig.Limited)
		lost := slices.IndexFunc(s.received, func(r receipt) bool { return s.before(r.at) >= units })
		if lost >= 0 && s.cut && s.life.outage.IsZero() {
			a.LongestLoss = max(a.LongestLoss, s.life.killed.Sub(s.received[lost].at).Round(time.Millisecond))
		}
		paid[s.customer] += units
		for _, loss := range losses {
			if s.began.Before(loss) && s.ended.After(loss) { // its last second, and what it holds
				forgettable[s.customer] += s.before(loss) - s.before(loss.Add(-crashLoss-slack)) + reservation
			}
		}
	}
	for customer, units := range paid {
		a.Overdrawn += one(units > topUp+forgettable[customer])
	}
	return a
}

// sums returns a rule's units in the ledger, by the value of an expression.
func (m *market) sums(ctx context.Context, rule, by string) (map[string]int64, error) {
	rows, err := m.db.QueryContext(ctx, `SELECT `+by+`, sum(units)::bigint FROM protoguard_usage WHERE rule = $1 GROUP BY 1`, rule)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	sums := map[string]int64{}
	for rows.Next() {
		var name string
		var units int64
		if err := rows.Scan(&name, &units); err != nil {
			return nil, err
		}
		sums[name] = units
	}
	return sums, rows.Err()
}

// audit waits for nothing: every stream has ended, with PostgreSQL up.
func (m *market) audit() (a salesAudit) {
	for _, rule := range soldRules {
		billed, err := m.sums(m.t.Context(), rule, `labels ->> 'stream'`)
		expect.NoError(m.t, err)
		a = auditSales(m.sales, billed, m.losses)
		expect.Equal(m.t, rule, a.misbilled, misbilled{})
	}
	return a
}

// awaitCounters compares Redis with the ledger. Redis may have more only of a killed process's streams:
// what they spent but did not commit and, until it has been emptied, their reservations.
func (m *market) awaitCounters(emptied bool) {
	struck, spent := map[string]bool{}, map[string]int64{}
	for _, s := range m.sales {
		struck[s.customer] = struck[s.customer] || s.cut || !s.life.outage.IsZero() && s.ended.After(s.life.outage)
		spent[s.customer] += s.total() + int64(one(s.cut))*largestMessage
	}
	for _, rule := range soldRules {
		billed, err := m.sums(m.t.Context(), rule, `key[1]`)
		expect.NoError(m.t, err)
		expect.NoError(m.t, expect.Retry("Redis to equal the ledger", func(ctx context.Context) error {
			for _, customer := range m.customers {
				usage, err := m.ops.Usage(ctx, admin.Target{Rule: rule, Key: []string{customer}})
				if err != nil {
					return err
				}
				l, units := usage[0].Limits[0], billed[customer]
				exact := l.Used == units && (rule != "wallet" || l.Granted == max(topUp-units, 0))
				if l.Used < units || !struck[customer] && !exact || emptied && l.Used > spent[customer] {
					return fmt.Errorf("%s of %s (struck: %t, emptied: %t): %d were spent, the ledger has %d, and Redis %+v",
						rule, customer, struck[customer], emptied, spent[customer], units, l)
				}
			}
			return nil
		}))
	}
}

func TestAuditFindsEachWrongRow(t *testing.T) {
	at := func(second int) time.Time { return time.Unix(int64(second), 0) }
	stream := func(l *life, cut bool, units int64) []*sale {
		return []*sale{{name: "s", life: l, cut: cut, began: at(0), ended: at(20), received: []receipt{{at(1), units}, {at(10), 1}, {at(19), 1}}}}
	}
	for name, tc := range map[string]struct {
		sales  []*sale
		billed int64
		losses []time.Time
		want   misbilled
	}{
		"exact":                     {stream(&life{}, false, 1), 3, nil, misbilled{}},
		"more":                      {stream(&life{killed: at(20)}, true, 1), 4, nil, misbilled{TooMuch: 1}},
		"less, before a kill":       {stream(&life{killed: at(21)}, false, 1), 2, nil, misbilled{TooLittle: 1}},
		"the last second":           {stream(&life{killed: at(20)}, true, 1), 2, nil, misbilled{}},
		"more than the last second": {stream(&life{killed: at(20)}, true, 1), 1, nil, misbilled{TooLittle: 1}},
		"an outage":                 {stream(&life{killed: at(21), outage: at(9)}, false, 1), 1, nil, misbilled{}},
		"more than the outage":      {stream(&life{killed: at(21), outage: at(9)}, false, 1), 0, nil, misbilled{TooLittle: 1}},
		"overdrawn":                 {stream(&life{}, false, topUp), topUp + 2, nil, misbilled{Overdrawn: 1}},
		"overdrawn at a loss":       {stream(&life{}, false, topUp), topUp + 2, []time.Time{at(11)}, misbilled{}},
	} {
		expect.Equal(t, name, auditSales(tc.sales, map[string]int64{"s": tc.billed}, tc.losses).misbilled, tc.want)
	}
}
