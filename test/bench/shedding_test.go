package bench

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/adaptivelimiter"
	"github.com/failsafe-go/failsafe-go/priority"
	"github.com/platinummonkey/go-concurrency-limits/core"
	"github.com/platinummonkey/go-concurrency-limits/limit"
	"github.com/platinummonkey/go-concurrency-limits/limiter"
	"github.com/platinummonkey/go-concurrency-limits/strategy"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/interceptor"
)

var steadyFor = flag.Duration("steady", 2*time.Minute, "length of the steady overload in BenchmarkShedding")

const (
	sheddingPage  = "../../docs/shedding.md"
	sheddingChart = "../../docs/images/shedding.svg"
	// settling is left out of each measurement.
	settling = 5 * time.Second
	fullRule = `shed: {name: "gpu" priority: "vars.plan == 'pro' ? 1 : 0" key: "vars.tenant"}`
)

var shedders = []struct {
	name, colour string
	open         func(*testing.B) shedder
}{
	{"protoguard", "#1a7f37", func(b *testing.B) shedder { return ourShedder(b, fullRule) }},
	{"failsafe-go", "#0969da", failsafeShedder},
	{"go-concurrency-limits", "#bc4c00", vegasShedder},
	{"Unguarded", "#888", func(*testing.B) shedder { return unguarded }},
}

func ourShedder(b *testing.B, rule string) shedder {
	of := func(ctx context.Context) *crowd { return ctx.Value(crowdKey{}).(*crowd) }
	intercept := guard(b, rule,
		interceptor.WithVar("tenant", func(ctx context.Context, _ proto.Message) (string, error) { return of(ctx).tenant, nil }),
		interceptor.WithVar("plan", func(ctx context.Context, _ proto.Message) (string, error) {
			if of(ctx).pro {
				return "pro", nil
			}
			return "free", nil
		}))
	return func(ctx context.Context, _ *crowd, handler func(context.Context) error) error {
		_, err := intercept(ctx, response, callInfo, func(ctx context.Context, _ any) (any, error) { return response, handler(ctx) })
		return err
	}
}

// failsafeShedder has the default limits, and the queueing, priorities and usage tracking of its documentation.
func failsafeShedder(b *testing.B) shedder {
	prioritizer := adaptivelimiter.NewPrioritizerBuilder().WithUsageTracker(priority.NewUsageTracker(5*time.Second, 100)).Build()
	b.Cleanup(prioritizer.ScheduleCalibrations(b.Context(), time.Second))
	executor := failsafe.With[any](adaptivelimiter.NewBuilder[any]().WithQueueing(2, 3).WithMaxWaitTime(callDeadline).BuildPrioritized(prioritizer))
	return func(ctx context.Context, c *crowd, handler func(context.Context) error) error {
		rank := priority.Low
		if c.pro {
			rank = priority.High
		}
		ctx = priority.ContextWithUser(priority.ContextWithPriority(ctx, rank), c.tenant)
		return executor.WithContext(ctx).Run(func() error { return handler(ctx) })
	}
}

var errLimitExceeded = errors.New("limit exceeded")

// vegasShedder is the port of Netflix's limiter on its defaults, which know no priority.
func vegasShedder(b *testing.B) shedder {
	l, err := limiter.NewDefaultLimiterWithDefaults("gpu", strategy.NewSimpleStrategy(20), limit.NoopLimitLogger{}, core.EmptyMetricRegistryInstance)
	must(b, err)
	return func(ctx context.Context, _ *crowd, handler func(context.Context) error) error {
		token, ok := l.Acquire(ctx)
		if !ok {
			return errLimitExceeded
		}
		err := handler(ctx)
		if err != nil {
			token.OnDropped()
		} else {
			token.OnSuccess()
		}
		return err
	}
}

// playAll runs the story for each shedder from a cold start. They run side by side, so that the
// machine's noise falls on all alike.
func playAll(b *testing.B, s story) []outcomes {
	results := make([]outcomes, len(shedders))
	var all sync.WaitGroup
	for i, contender := range shedders {
		shed := contender.open(b)
		all.Go(func() { results[i] = s.play(b.Context(), shed) })
	}
	all.Wait()
	return results
}

func percent(share float64) string { return fmt.Sprintf("%.1f%%", min(100*share, 100)) }

// BenchmarkShedding takes about six minutes. With -write it fills the table and draws the picture of docs/shedding.md.
func BenchmarkShedding(b *testing.B) {
	var table strings.Builder
	row := func(title string, cell func(i int) string) {
		table.WriteString("| " + title + " |")
		for i := range shedders {
			table.WriteString(" " + cell(i) + " |")
		}
		table.WriteString("\n")
	}
	row("", func(i int) string { return shedders[i].name })
	table.WriteString("|---|" + strings.Repeat("--:|", len(shedders)) + "\n")

	const length = 20 * time.Second
	loads, curves := []float64{0.5, 1, 1.5, 3, 5, 8}, make([][]float64, len(shedders))
	for _, load := range loads {
		for i, r := range playAll(b, overload(length, crowd{load: load})) {
			curves[i] = append(curves[i], r.completed(settling, length))
		}
		if load == 3 || load == 8 {
			row(fmt.Sprintf("Capacity that completes in time, at %v times the load", load), func(i int) string { return percent(curves[i][len(curves[i])-1]) })
		}
	}

	unloaded := make(chan time.Duration)
	go func() { unloaded <- overload(length, crowd{load: 0.4}).play(b.Context(), unguarded).p99() }()
	r := playAll(b, overload(length, crowd{load: 0.4, pro: true}, crowd{load: 3}))
	base := <-unloaded
	row("Higher priority served, at 0.4 beside 3 of the lower", func(i int) string { return percent(r[i].of(0, settling).share()) })
	row("Its p99, over the unloaded p99", func(i int) string { return fmt.Sprintf("%.1f", float64(r[i].of(0, settling).p99())/float64(base)) })

	r = playAll(b, overload(length, crowd{load: 0.2, tenant: "quiet"}, crowd{load: 4, tenant: "loud"}))
	row("A quiet tenant served, beside one 20 times louder", func(i int) string { return percent(r[i].of(0, settling).share()) })

	const slows, recovers, ends = 10 * time.Second, 25 * time.Second, 40 * time.Second
	changing := overload(ends, crowd{load: 1.5})
	changing.work = func(at time.Duration) time.Duration {
		if at >= slows && at < recovers {
			return backEndTime * 5 / 2
		}
		return backEndTime
	}
	r = playAll(b, changing)
	row("Capacity that completes, from 5 s after a slowdown by 2.5", func(i int) string { return percent(r[i].completed(slows+settling, recovers)) })
	row("The same, from 5 s after the recovery", func(i int) string { return percent(r[i].completed(recovers+settling, ends)) })

	r = playAll(b, story{crowds: []crowd{{load: 2}}, length: length / 2, workers: 1 << 20, work: func(time.Duration) time.Duration {
		return []time.Duration{2 * time.Millisecond, 400 * time.Millisecond}[rand.IntN(2)]
	}})
	row("Refused by a healthy server with calls of 2 and 400 ms, from a cold start", func(i int) string { return percent(1 - r[i].share()) })

	r = playAll(b, overload(*steadyFor, crowd{load: 1.2}))
	row(fmt.Sprintf("Calls in the back end, early and late in %.0f min of mild overload", steadyFor.Minutes()), func(i int) string {
		return fmt.Sprintf("%.0f, %.0f", r[i].concurrency(settling, settling+length), r[i].concurrency(*steadyFor-length, *steadyFor))
	})

	costs := costsOf(b, shedders[0].open(b), failsafeShedder(b), vegasShedder(b), unguarded, ourShedder(b, `shed: {name: "gpu"}`))
	row("Cost of a call that does not queue", func(i int) string {
		if i == 0 {
			return fmt.Sprintf("%s, or %s with the expressions above", span(costs[len(shedders)]), span(costs[0]))
		}
		return span(costs[i])
	})

	text := fmt.Sprintf("%s\nMeasured on %d cores, with Go %s.\n", &table, runtime.NumCPU(), strings.TrimPrefix(runtime.Version(), "go"))
	if fmt.Print("\n", text, curves, "\n"); *write {
		must(b, replaceBetween(sheddingPage, "<!-- shedding -->\n", "<!-- /shedding -->", text))
		must(b, os.WriteFile(sheddingChart, []byte(drawCurves(loads, curves)), 0o644))
	}
}

// costsOf returns the nanoseconds of one call, as the median of many short turns.
func costsOf(b *testing.B, contenders ...shedder) []float64 {
	const turns, calls = 101, 1000
	c := &crowd{tenant: "acme"}
	ctx, cancel := context.WithTimeout(context.WithValue(b.Context(), crowdKey{}, c), time.Hour)
	defer cancel()
	samples := make([][turns]float64, len(contenders))
	for turn := range turns {
		for i, shed := range contenders {
			start := time.Now()
			for range calls {
				if err := shed(ctx, c, func(context.Context) error { return nil }); err != nil {
					b.Fatal(err)
				}
			}
			samples[i][turn] = float64(time.Since(start)) / calls
		}
	}
	costs := make([]float64, len(contenders))
	for i := range costs {
		costs[i] = median(turns, func(turn int) float64 { return samples[i][turn] })
	}
	return costs
}

// drawCurves charts the completed calls against the offered load.
func drawCurves(loads []float64, curves [][]float64) string {
	x := func(load float64) float64 { return 70 + 440*load/loads[len(loads)-1] }
	y := func(share float64) float64 { return 270 - 230*min(share, 1) }
	var svg strings.Builder
	svg.WriteString(`<svg xmlns="http://www.w3.org/2000/svg" width="720" height="320" font-family="sans-serif" font-size="13">
<rect width="720" height="320" fill="#fff"/>
<text x="12" y="22" font-weight="bold">Calls completed in time, as a share of the back end's capacity</text>
<text x="290" y="310" text-anchor="middle">Offered load, in capacities</text>
`)
	for quarter := range 5 {
		fmt.Fprintf(&svg, `<path d="M70 %.0fH510" stroke="#ddd"/><text x="62" y="%.0f" text-anchor="end">%d%%</text>`+"\n", y(float64(quarter)/4), y(float64(quarter)/4)+4, 25*quarter)
	}
	for load := range int(loads[len(loads)-1]) + 1 {
		fmt.Fprintf(&svg, `<text x="%.0f" y="289" text-anchor="middle">%d</text>`+"\n", x(float64(load)), load)
	}
	for i, curve := range slices.Backward(curves) { // ours on top
		points := fmt.Sprintf("%.0f,%.0f", x(0), y(0))
		for j, share := range curve {
			points += fmt.Sprintf(" %.0f,%.0f", x(loads[j]), y(share))
		}
		fmt.Fprintf(&svg, `<polyline points="%s" fill="none" stroke="%s" stroke-width="2"/><text x="530" y="%d" fill="%[2]s">%[4]s</text>`+"\n",
			points, shedders[i].colour, 48+20*i, shedders[i].name)
	}
	return svg.String() + "</svg>\n"
}
