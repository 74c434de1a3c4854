package main

import (
	"encoding/csv"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/protoguard/protoguard/internal/ground/zone"
	"github.com/protoguard/protoguard/internal/journal"
	"github.com/protoguard/protoguard/ledger"
)

type ledgerReportCommand struct {
	Rule     string   `arg:"" optional:"" help:"Only this rule."`
	Values   []string `arg:"" optional:"" name:"value" help:"Only the keys that begin with these values."`
	Period   date     `help:"Only the periods whose last moment lies in this year, month or day, or that end at this time." placeholder:"DATE"`
	Since    date     `help:"Only calls from the start of this date on." placeholder:"DATE"`
	Before   date     `help:"Only calls before the start of this date." placeholder:"DATE"`
	TimeZone string   `help:"The zone of those dates, and of the periods shown." default:"UTC" placeholder:"ZONE"`
	Label    []string `help:"Divide each key's sum only by these labels. Default: by all." placeholder:"NAME" xor:"labels"`
	NoLabels bool     `help:"Give one sum for each key and period." xor:"labels"`
	Format   string   `help:"csv, or json, which is the same as --json." default:"csv" placeholder:"FORMAT"`
}

// A reportLine is a ledger.Line as JSON.
type reportLine struct {
	Rule        string            `json:"rule"`
	Method      string            `json:"method,omitempty"`
	Key         []string          `json:"key"`
	PeriodStart time.Time         `json:"period_start,omitzero"`
	PeriodEnd   time.Time         `json:"period_end,omitzero"`
	Labels      map[string]string `json:"labels"`
	Calls       int64             `json:"calls"`
	Units       int64             `json:"units"`
	Overage     int64             `json:"overage"`
}

func (c *ledgerReportCommand) Run(s *session) error {
	format := strings.ToLower(strings.TrimSpace(c.Format))
	if format != "csv" && format != "json" {
		return fmt.Errorf("--format is csv or json, not %q", c.Format)
	}
	location, err := zone.Load(c.TimeZone)
	if err != nil {
		return fmt.Errorf("--time-zone: %w", err)
	}
	q, err := c.query(strings.TrimSpace(s.Namespace), location)
	if err != nil {
		return err
	}
	sums, err := s.ledger.Report(s.ctx, q)
	if err != nil {
		return err
	}
	lines, labels := make([]reportLine, len(sums)), map[string]bool{}
	for i, l := range sums {
		lines[i] = reportLine{l.Rule, l.Scope, l.Key, l.PeriodStart.In(location), l.PeriodEnd.In(location), l.Labels, l.Calls, l.Units, l.Overage}
		for name := range l.Labels {
			labels[name] = true
		}
	}
	names := q.Labels // fixed columns, for a script
	if names == nil {
		names = slices.Sorted(maps.Keys(labels))
	}
	if len(lines) == 0 {
		warn(fmt.Sprintf("no rows in the namespace %q match: check --namespace, the rule, the key and the dates", q.Namespace) + c.nearbyPeriods(s, q, location))
	} else if i := slices.IndexFunc(names, func(name string) bool { return !labels[name] }); i >= 0 {
		warn(fmt.Sprintf("none of these rows has the label %q", names[i]))
	}
	if s.JSON = s.JSON || format == "json"; s.JSON {
		return s.report(lines, nil)
	}
	return csv.NewWriter(os.Stdout).WriteAll(table(lines, names))
}

// nearbyPeriods is a hint for a --period that finds nothing, as the day on which a period ends at midnight does.
func (c *ledgerReportCommand) nearbyPeriods(s *session, q ledger.Query, location *time.Location) string {
	if !c.Period.given() {
		return ""
	}
	ends, _ := (*journal.Ledger)(s.ledger).PeriodEndsNear(s.ctx, journal.Query(q)) // the report stands without a hint
	if len(ends) == 0 {
		return ""
	}
	lines := []string{"\na period that ends at midnight belongs to the day before. These are the nearest, by their ends:"}
	for _, end := range ends {
		lines = append(lines, "--period "+end.In(location).Format(time.RFC3339))
	}
	return strings.Join(lines, "\n")
}

func (c *ledgerReportCommand) query(namespace string, location *time.Location) (ledger.Query, error) {
	q := ledger.Query{
		Namespace: namespace, Rule: strings.TrimSpace(c.Rule), Key: c.Values, Since: c.Since.start(location), Until: c.Before.start(location),
	}
	q.PeriodFrom, q.PeriodUntil = c.Period.periods(location)
	if c.NoLabels {
		q.Labels = []string{}
	}
	for _, name := range c.Label {
		if name = strings.TrimSpace(name); name != "" && !slices.Contains(q.Labels, name) {
			q.Labels = append(q.Labels, name)
		}
	}
	if c.Before.given() && !q.Since.Before(q.Until) {
		return q, errors.New("--before must be later than --since: it names the first moment that is left out")
	}
	return q, nil
}

// table has a column for each part of the longest key, and for each label.
func table(lines []reportLine, labels []string) [][]string {
	parts := 1
	for _, l := range lines {
		parts = max(parts, len(l.Key))
	}
	header := []string{"rule", "method"}
	for i := range parts {
		header = append(header, fmt.Sprint("key_", i+1))
	}
	header = append(header, "period_start", "period_end")
	for _, name := range labels {
		header = append(header, cell("label_"+name))
	}
	rows := [][]string{append(header, "calls", "units", "overage")}
	for _, l := range lines {
		row := append([]string{cell(l.Rule), cell(l.Method)}, make([]string, parts)...)
		for i, value := range l.Key {
			row[2+i] = cell(value)
		}
		row = append(row, timeCell(l.PeriodStart), timeCell(l.PeriodEnd))
		for _, name := range labels {
			row = append(row, cell(l.Labels[name]))
		}
		for _, n := range []int64{l.Calls, l.Units, l.Overage} {
			row = append(row, strconv.FormatInt(n, 10))
		}
		rows = append(rows, row)
	}
	return rows
}

// cell keeps a caller's text from steering a terminal, or from running as a spreadsheet's formula.
// Where the semicolon divides cells, a formula could also begin after one.
func cell(text string) string {
	pieces := strings.Split(escape(text), ";")
	for i, piece := range pieces {
		if strings.IndexAny(strings.TrimSpace(strings.ReplaceAll(piece, `"`, "")), "=+-@＝＋－＠") == 0 {
			pieces[i] = "'" + piece
		}
	}
	return strings.Join(pieces, ";")
}

func timeCell(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.Format(time.RFC3339Nano)
}
