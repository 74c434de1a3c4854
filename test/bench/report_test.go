package bench

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proctest"
)

var write = flag.Bool("write", false, "put the results and the machine's description into the documentation")

// Paths from the repository's root.
const (
	readme = "README.md"
	page   = "docs/performance.md"
	chart  = "docs/images/throughput.svg"
)

// headlines are the rows of the README's table: its label for each, the table that the
// figures come from, and their place in it.
var headlines = []struct {
	label, table, row string
	column            int // in the table of rules
}{
	{"A limit, 256 callers", "rules", "fixed", 0},
	{"A monthly quota, 256 callers", "rules", "month", 0},
	{"An outcome limit, 256 callers", "rules", "outcome", 0},
	{"A limit, a lone caller", "rules", "fixed", 2},
	{"A limit on Cluster, 256 callers", "cluster", "limit", 0},
	{"The same with partitions", "partitions", "limit", 0},
}

// A table becomes the part of the page between two comments that bear its name.
// Its targets are only printed.
type table struct {
	name  string
	lines []line
	races []titledRace
	grid  *grid // in place of the lines
}

type line struct {
	work, ours, peer string
	ratio            float64
	target           string
	met              bool
}

type titledRace struct {
	title string
	race
}

var tables []*table

func newTable(name string) *table {
	tables = append(tables, &table{name: name})
	return tables[len(tables)-1]
}

func (t *table) add(l line) { t.lines = append(t.lines, l) }

func (t *table) fact(work, ours, target string, met bool) {
	t.add(line{work: work, ours: ours, target: target, met: met})
}

// speed compares calls per second with the fastest peer of the classes. A line
// without a title goes on from the one above.
func (t *table) speed(title string, r race, target float64, classes ...string) {
	peer := r.best(perSecond, 1, classes...)
	l := line{work: title, peer: r.contenders[peer].name + ": " + count(r.median(peer, perSecond)) + "/s", ratio: r.ratio(peer, perSecond)}
	if title != "" {
		l.ours = fmt.Sprintf("%s/s (%s, %s)", count(r.median(0, perSecond)), span(r.median(0, p50)), span(r.median(0, p99)))
		t.races = append(t.races, titledRace{title, r})
	}
	if target > 0 {
		l.target, l.met = fmt.Sprint(target), l.ratio >= target
	}
	t.add(l)
}

// cost compares a duration with the peer that has the shortest.
func (t *table) cost(title string, r race, f figure, target float64) {
	peer := r.best(f, -1, anyPeer...)
	l := line{work: title, ours: span(r.median(0, f)), peer: r.contenders[peer].name + ": " + span(r.median(peer, f)), ratio: r.ratio(peer, f)}
	if target > 0 {
		l.target, l.met = fmt.Sprint("at most ", target), l.ratio <= target
	}
	t.add(l)
}

func count(n float64) string {
	if n >= 1e6 {
		return fmt.Sprintf("%.1fM", n/1e6)
	}
	if n >= 10_000 {
		return fmt.Sprintf("%.0fk", n/1000)
	}
	return fmt.Sprintf("%.0f", n)
}

func span(nanos float64) string {
	for _, unit := range []string{"ns", "µs", "ms"} {
		if nanos < 999.5 {
			return fmt.Sprintf("%.3g %s", nanos, unit)
		}
		nanos /= 1000
	}
	return fmt.Sprintf("%.3g s", nanos)
}

// markdown has a row for each piece of work, with all its peers in one cell.
func (t *table) markdown(withTargets bool) string {
	if t.grid != nil {
		return t.grid.markdown(withTargets)
	}
	out := "| Work | protoguard (p50, p99) | Peers (ratio) |\n| --- | --- | ---"
	for _, l := range t.lines {
		if l.work != "" {
			out += " |\n| " + l.work + " | " + l.ours + " | "
		} else {
			out += "; "
		}
		out += l.peer
		if l.ratio > 0 {
			out += fmt.Sprintf(" (%.2f)", l.ratio)
		}
		if withTargets && l.target != "" {
			out += verdict(l.target, l.met)
		}
	}
	return out + " |\n"
}

func verdict(target string, met bool) string {
	return fmt.Sprintf(" [target %s: %s]", target, map[bool]string{true: "met", false: "MISSED"}[met])
}

func (t *table) ran() bool {
	return len(t.lines) > 0 || t.grid != nil && slices.ContainsFunc(t.grid.races[:], func(r race) bool { return r.samples != nil })
}

// headline returns the README's cells for a row, or "" if that did not run.
func (t *table) headline(name string, column int) string {
	r, us := race{}, -1
	if t.grid != nil {
		r = t.grid.races[column]
		us = r.index(name)
	}
	for _, titled := range t.races {
		if slices.ContainsFunc(limitRows, func(row limitRow) bool { return row.name == name && row.title == titled.title }) {
			r, us = titled.race, 0
		}
	}
	if us < 0 {
		return ""
	}
	peer := r.fastest()
	return fmt.Sprintf(" %s | %s (%s) | %.1f |", count(r.median(us, perSecond)), count(r.median(peer, perSecond)), r.contenders[peer].name, r.ratioOf(us, peer, perSecond))
}

// draw charts the limiters' rows, each on a scale of its own.
func (t *table) draw() string {
	var bars strings.Builder
	y := 0
	for _, r := range t.races[:min(len(t.races), len(limitRows))] {
		y += 30
		fmt.Fprintf(&bars, `<text x="12" y="%d" font-weight="bold">%s</text>`+"\n", y, r.title)
		shown := []int{0, r.best(perSecond, 1, script), r.best(perSecond, 1, pipelined), r.best(perSecond, 1, stock)}
		most := 0.0
		for _, i := range shown {
			most = max(most, r.median(i, perSecond))
		}
		for _, i := range shown {
			y += 18
			rate, colour := r.median(i, perSecond), map[bool]string{true: "#1a7f37", false: "#aaa"}[i == 0]
			fmt.Fprintf(&bars, `<text x="24" y="%d">%s</text><rect x="130" y="%d" width="%.0f" height="13" fill="%s"/><text x="%.0f" y="%[1]d">%[7]s/s</text>`+"\n",
				y, r.contenders[i].name, y-11, 500*rate/most, colour, 136+500*rate/most, count(rate))
		}
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="720" height="%d" font-family="sans-serif" font-size="13">
<rect width="720" height="%[1]d" fill="#fff"/>
%s</svg>
`, y+16, &bars)
}

// publish writes the table into the documentation under root.
func (t *table) publish(root string) error {
	if err := fill(root, t.name, t.markdown(false)); err != nil {
		return err
	}
	for _, h := range headlines {
		if cells := t.headline(h.row, h.column); h.table == t.name && cells != "" {
			if err := replaceBetween(filepath.Join(root, readme), "| "+h.label+" |", "\n", cells); err != nil {
				return err
			}
		}
	}
	if t.name != "loopback" {
		return nil
	}
	return cmp.Or(fill(root, "machine", machine()), os.WriteFile(filepath.Join(root, chart), []byte(t.draw()), 0o644))
}

// fill replaces the part of the page between the two comments that bear name.
func fill(root, name, text string) error {
	return replaceBetween(filepath.Join(root, page), "<!-- "+name+" -->\n", "<!-- /"+name+" -->", text)
}

func replaceBetween(path, opening, closing, text string) error {
	old, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	before, rest, _ := strings.Cut(string(old), opening)
	_, after, found := strings.Cut(rest, closing)
	if !found {
		return fmt.Errorf("%s has no %q followed by %q", path, opening, closing)
	}
	return os.WriteFile(path, []byte(before+opening+text+closing+after), 0o644)
}

// machine says what the benchmark ran on.
func machine() string {
	processor := runtime.GOOS + "/" + runtime.GOARCH
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo") // only Linux has it
	if m := regexp.MustCompile(`model name\s*: (.+)`).FindSubmatch(cpuinfo); m != nil {
		processor = string(m[1])
	}
	return fmt.Sprintf("Measured on %d cores of %s, with Go %s and %s. Figures are medians of %d rounds.\n",
		runtime.NumCPU(), processor, strings.TrimPrefix(runtime.Version(), "go"), serverVersion(), *rounds)
}

func serverVersion() string {
	version, _ := exec.Command(cmp.Or(os.Getenv("PROTOGUARD_REDIS_SERVER"), "redis-server"), "--version").Output() //nolint:noctx // TestMain has no context
	if m := regexp.MustCompile(`(\w+) server v=(\S+)`).FindSubmatch(version); m != nil {
		return fmt.Sprintf("%s %s", m[1], m[2])
	}
	return "an unknown server"
}

// publishAll leaves alone the tables and the README's rows that did not run.
func publishAll(root string, tables []*table) error {
	for _, t := range tables {
		if !t.ran() {
			continue
		}
		if err := t.publish(root); err != nil {
			return err
		}
	}
	return nil
}

func TestMain(m *testing.M) {
	proctest.RunChild(servePlainProxy)
	code := m.Run()
	for _, t := range tables {
		if t.ran() {
			fmt.Printf("\n%s\n\n%s", t.name, t.markdown(true))
		}
	}
	if *write && code == 0 {
		if err := publishAll("../..", tables); err != nil {
			fmt.Fprintln(os.Stderr, err)
			code = 1
		}
	}
	os.Exit(code)
}

// Made-up results go into a copy of the real pages, which shows that each has its place.
func TestPublish(t *testing.T) {
	root := t.TempDir()
	read := func(root, path string) string {
		text, err := os.ReadFile(filepath.Join(root, path))
		expect.NoError(t, err)
		return string(text)
	}
	expect.NoError(t, os.CopyFS(filepath.Join(root, "docs"), os.DirFS("../../docs")))
	expect.NoError(t, os.WriteFile(filepath.Join(root, readme), []byte(read("../..", readme)), 0o644))

	var made []*table
	for i, name := range []string{"loopback", "cluster", "partitions", "delayed", "distant", "variations", "commands", "features"} {
		made = append(made, &table{name: name})
		for j, row := range limitRows {
			r := race{contenders: []contender{ours(nil), {name: "slow", class: stock}, {name: "fast", class: stock}, {name: "piped+ap", class: pipelined}}}
			for _, rate := range []float64{float64(1000*(i+1) + j), 100, 200, 500} {
				r.samples = append(r.samples, slices.Repeat([]sample{{perSecond: rate, p50: 1e6, p99: 2e6}}, *rounds))
			}
			made[i].speed(row.title, r, 4, stock)
			made[i].speed("", r, 4, pipelined)
		}
	}
	rules := race{contenders: []contender{{name: "fixed"}, {name: "month"}, {name: "outcome"}, {name: "by hand", class: script}}}
	for _, rate := range []float64{900, 600, 150, 300} {
		rules.samples = append(rules.samples, slices.Repeat([]sample{{perSecond: rate, redisCPU: 2000}}, *rounds))
	}
	made = append(made, &table{name: "rules", grid: &grid{[3]race{rules, {}, rules}}})
	expect.NoError(t, publishAll(root, made))

	for _, want := range []struct{ path, text string }{
		{readme, "\n| A limit, 256 callers | 900 | 300 (by hand) | 3.0 |\n" +
			"| A monthly quota, 256 callers | 600 | 300 (by hand) | 2.0 |\n" +
			"| An outcome limit, 256 callers | 150 | 300 (by hand) | 0.5 |\n" +
			"| A limit, a lone caller | 900 | 300 (by hand) | 3.0 |\n" +
			"| A limit on Cluster, 256 callers | 2000 | 500 (piped+ap) | 4.0 |\n" +
			"| The same with partitions | 3000 | 500 (piped+ap) | 6.0 |\n\n"},
		{page, "\n| Calendar month | 2 µs | 600/s (2.00) |  | 600/s (2.00) |\n"},
		{page, "\n| " + limitRows[0].title + " | 1000/s (1 ms, 2 ms) | fast: 200/s (5.00); piped+ap: 500/s (2.00) |\n"},
		{page, "<!-- machine -->\n" + machine() + "<!-- /machine -->"},
		{chart, ">1000/s<"},
	} {
		if got := read(root, want.path); !strings.Contains(got, want.text) {
			t.Errorf("%s lacks %q:\n%s", want.path, want.text, got)
		}
	}
	if (&table{name: "unheard-of"}).publish(root) == nil {
		t.Error("a table without a place on the page was published")
	}
	t.Log(machine())
}
