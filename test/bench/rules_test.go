package bench

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
)

// A ruleRow is one kind of rule on 10,000 keys. Its targets are multiples of the fastest
// peer, for each of ruleCallers.
type ruleRow struct {
	name, title, rule string
	targets           [3]float64
}

var ruleCallers = [...]int{callers, 16, 1}

var (
	monthly = fmt.Sprintf("limit: {count: %d, calendar: CALENDAR_MONTH}", highLimit)
	hourly  = fmt.Sprintf(`limit: {count: %d, per: "1h"}`, highLimit)

	ruleRows = []ruleRow{
		{"fixed", "Fixed window", hourly, [3]float64{2, 0.9, 0.5}},
		{"token", "Token bucket, in use", fmt.Sprintf(`algorithm: ALGORITHM_TOKEN_BUCKET limit: {count: 3600, burst: %d, per: "1h"}`, highLimit), [3]float64{2, 0.9, 0.5}},
		{"sliding", "Sliding window", "algorithm: ALGORITHM_SLIDING_WINDOW " + hourly, [3]float64{1.5, 0.7, 0.4}},
		{"month", "Calendar month", monthly, [3]float64{2, 0.9, 0.5}},
		{"resets", "`resets_at`", fmt.Sprintf(`limit: {count: %d, resets_at: "vars.end"}`, highLimit), [3]float64{2, 0.9, 0.5}},
		{"tiers", "`count_from`, by the month", `limit: {count_from: "int(vars.count)", calendar: CALENDAR_MONTH}`, [3]float64{2, 0.9, 0.5}},
		{"grants", "A month, paid from grants", "limit: {count: 0, calendar: CALENDAR_MONTH}", [3]float64{2, 0.9, 0.5}},
		{"outcome", "`count_if` (two operations)", `count_if: "status.code == UNAUTHENTICATED" ` + hourly, [3]float64{0.9, 0.4, 0.25}},
	}
)

func constantVar(name, value string) interceptor.Option {
	return interceptor.WithVar(name, func(context.Context, proto.Message) (string, error) { return value, nil })
}

// BenchmarkRules races every kind of rule against the same peers, in the same rounds.
func BenchmarkRules(b *testing.B) {
	s, g := single(b), newGrid()
	var us []contender
	for _, row := range ruleRows {
		guard := newGuard(b, fmt.Sprintf(`rate_limit: {name: "r" key: %q %s}`, key, row.rule), interceptor.WithRedis(s.connect(b)),
			constantVar("end", time.Now().Add(720*time.Hour).Format(time.RFC3339)), constantVar("count", fmt.Sprint(highLimit)))
		us = append(us, contender{name: row.name, work: through(guard.UnaryServerInterceptor(), manyKeys, answer)})
		if row.name == "grants" {
			s.prepare = map[string]func(){row.name: func() { grantToAll(b, guard) }}
		}
	}
	for column, n := range ruleCallers {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			g.races[column] = s.race(b, n, *turn, append(us[:len(us):len(us)], s.limiters(b, manyKeys, onePeriod...)...)...)
		})
	}
}

func grantToAll(b *testing.B, guard *interceptor.Guard) {
	b.Helper()
	var all sync.WaitGroup
	for caller := range callers {
		all.Go(func() {
			for n := caller; n < len(manyKeys); n += callers {
				target := admin.Target{Rule: "r", Key: []string{manyKeys[n].GetService()}}
				if _, err := guard.Admin().Grant(context.Background(), target, admin.Adjustment{ID: "id", Units: highLimit, UntilUsed: true}); err != nil {
					b.Error(err)
					return
				}
			}
		})
	}
	all.Wait()
}

// A grid is the table of BenchmarkRules, with a race for each of ruleCallers.
type grid struct{ races [len(ruleCallers)]race }

func newGrid() *grid {
	t := newTable("rules")
	t.grid = new(grid)
	return t.grid
}

func (g *grid) markdown(withTargets bool) string {
	out := "| Rule | Redis CPU for a call | 256 callers | 16 callers | A lone caller |\n| --- | --: | --: | --: | --: |\n"
	line := func(title string, index func(race) int, cell func(r race, i, column int) string) {
		cells := make([]string, 1+len(g.races))
		for column, r := range g.races {
			if i := index(r); i >= 0 {
				if cells[1+column] = cell(r, i, column); column == 0 {
					cells[0] = span(r.median(i, redisCPU))
				}
			}
		}
		out += fmt.Sprintf("| %s | %s | %s | %s | %s |\n", title, cells[0], cells[1], cells[2], cells[3])
	}
	for _, row := range ruleRows {
		line(row.title, func(r race) int { return r.index(row.name) }, func(r race, i, column int) string {
			ratio := r.ratioOf(i, r.fastest(), perSecond)
			cell := fmt.Sprintf("%s/s (%.2f)", count(r.median(i, perSecond)), ratio)
			if target := row.targets[column]; withTargets {
				cell += verdict(fmt.Sprint(target), ratio >= target)
			}
			return cell
		})
	}
	line("The fastest peer", func(r race) int { return min(r.fastest(), len(r.contenders)-1) }, func(r race, i, _ int) string {
		return fmt.Sprintf("%s: %s/s", r.contenders[i].name, count(r.median(i, perSecond)))
	})
	return out
}
