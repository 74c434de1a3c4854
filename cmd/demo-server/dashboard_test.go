package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/cmd/demo-server/internal/demov1"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/journal"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
	"github.com/protoguard/protoguard/internal/testing/proctest"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	usageledger "github.com/protoguard/protoguard/ledger"
)

const alertsFile, dashboardFile = "../../deploy/prometheus-alerts.yaml", "../../deploy/grafana-dashboard.json"

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	expect.NoError(t, err)
	return string(text)
}

func groups(pattern, text string) [][]string {
	return regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1)
}

// A query is PromQL, and the text that is filled in with the labels of its result.
type query struct{ Expr, LegendFormat string }

func panelQueries(t *testing.T) (queries []query) {
	t.Helper()
	var dashboard struct{ Panels []struct{ Targets []query } }
	expect.NoError(t, json.Unmarshal([]byte(read(t, dashboardFile)), &dashboard))
	for _, panel := range dashboard.Panels {
		queries = append(queries, panel.Targets...)
	}
	return queries
}

func allQueries(t *testing.T) []query {
	t.Helper()
	queries, alerts := panelQueries(t), read(t, alertsFile)
	found := groups(`(?s)expr: (.*?)labels:.*?summary: ([^\n]*)`, alerts)
	expect.Equal(t, "alerts found", len(found), strings.Count(alerts, "- alert:"))
	for _, alert := range found {
		queries = append(queries, query{alert[1], alert[2]})
	}
	for _, variable := range groups(`label_values\((.*), (\w+)\)`, strings.ReplaceAll(read(t, dashboardFile), `\"`, `"`)) {
		queries = append(queries, query{Expr: fmt.Sprintf("sum by (%s) (%s)", variable[2], variable[1])})
	}
	return queries
}

// exportedInTrouble takes the demo through a trial, a shadow, a wait, overload and an outage, and returns its metrics.
func exportedInTrouble(t *testing.T) string {
	t.Helper()
	redis := redistest.Start(t)
	ops, err := admin.New(redis.Client(t), admin.Options{Namespace: "demo", Timeout: expect.Timeout})
	expect.NoError(t, err)
	defer ops.Close()
	for rule, change := range map[string]admin.Change{"per-phone": {Trial: true, Counts: []admin.Count{{}}}, "per-ip": {Shadow: true}} {
		_, _, err := ops.SetOverride(t.Context(), admin.Target{Rule: rule}, change)
		expect.NoError(t, err)
	}
	proxy := redistest.NewProxy(t, redis.Addr)
	p, conn := startServer(t, "-metrics", "127.0.0.1:0", "-redis", "redis://"+proxy.Addr, "-store-timeout", "1m")
	client, url := demov1.NewAccountServiceClient(conn), p.await(t, `"serving metrics" url=(\S+)\n`)
	var exported string
	callUntil := func(deadline time.Duration, patterns ...string) {
		t.Helper()
		expect.Await(t, fmt.Sprint(patterns), func() bool {
			ctx, cancel := context.WithTimeout(as(t, "alice"), deadline)
			defer cancel()
			_, _ = client.SendCode(ctx, &demov1.SendCodeRequest{Phone: "+15550100"})
			_, _ = client.Transfer(ctx, &demov1.TransferRequest{RequestId: "1", From: "alice", To: "bob"})
			resp, err := http.Get(url)
			expect.NoError(t, err)
			defer resp.Body.Close()
			body, err := io.ReadAll(resp.Body)
			expect.NoError(t, err)
			exported = string(body)
			return !slices.ContainsFunc(patterns, func(pattern string) bool { return groups(pattern, exported) == nil })
		})
	}
	callUntil(expect.Timeout, `trial_decisions_total.*"refused"`, `shadow="true"`, "wait_duration", `"RATE_LIMITED"`)
	proxy.HoldReplies()
	callUntil(200*time.Millisecond, "store_shed")
	proxy.Refuse()
	proxy.Cut()
	callUntil(expect.Timeout, "store_errors", `degraded="true"`, `"STORE_UNAVAILABLE"`, "incidents")
	return exported
}

// exportedWithALedger returns the metrics of a Guard whose ledger has made a commit. The demo has no ledger.
func exportedWithALedger(t *testing.T) string {
	t.Helper()
	registry := prometheus.NewRegistry()
	exporter, err := otelprometheus.New(otelprometheus.WithRegisterer(registry))
	expect.NoError(t, err)
	book, err := usageledger.NewPostgres(pgtest.Open(t, pgtest.Start(t).NewDatabase(t)), usageledger.Options{Timeout: expect.Timeout})
	expect.NoError(t, err)
	expect.NoError(t, book.Migrate(t.Context()))
	guard, err := interceptor.New(interceptor.WithFiles(prototest.File(t, `message M {} service S {
		rpc A(M) returns (M) { option (protoguard.v1.method).rate_limit = {name: "r" limit: {count: 1 calendar: CALENDAR_DAY}}; } }`)),
		interceptor.WithLedger(book), interceptor.WithMeterProvider(metric.NewMeterProvider(metric.WithReader(exporter))))
	expect.NoError(t, err)
	defer guard.Close()
	expect.NoError(t, (*journal.Ledger)(book).Write([]journal.Row{{CallID: "1", Units: 1, Time: time.Now()}}, nil).Wait())
	var exported string
	expect.Await(t, "the commit's metrics", func() bool {
		page := httptest.NewRecorder()
		promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(page, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil))
		exported = page.Body.String()
		return strings.Contains(exported, "ledger_rows") && strings.Contains(exported, "ledger_commit")
	})
	return exported
}

func TestTheDashboardAndTheAlertsUseWhatIsExported(t *testing.T) {
	t.Parallel()
	exported := exportedInTrouble(t) + exportedWithALedger(t)
	for _, name := range groups(`(?m)^# TYPE (protoguard_ledger\w+)`, exported) {
		if !strings.Contains(read(t, dashboardFile), name[1]) {
			t.Errorf("no panel shows %s", name[1])
		}
	}
	documented := read(t, "../../docs/operations.md") + read(t, "../../docs/refusals.md")
	for _, q := range allQueries(t) {
		var grouped []string
		for _, by := range groups(`by \((.*?)\)`, q.Expr) {
			grouped = append(grouped, strings.Split(by[1], ", ")...)
		}
		for _, shown := range groups(`\{\{(?: \$labels\.)?(\w+) ?\}\}`, q.LegendFormat) {
			if !slices.Contains(grouped, shown[1]) {
				t.Errorf("%q shows %s, which %s drops", q.LegendFormat, shown[1], q.Expr)
			}
		}
		selectors := groups(`(protoguard\w*)(\{.*?\})?`, q.Expr)
		if len(selectors) == 0 {
			t.Errorf("no metric in %s", q.Expr)
		}
		for _, selector := range selectors {
			series := fmt.Sprint(groups(`(?m)^`+selector[1]+`[{ ].*$`, exported))
			if series == "[]" {
				t.Errorf("the demo exports no %s", selector[1])
			}
			labels := slices.Clone(grouped)
			for _, matcher := range groups(`(\w+)(?:=~|!~|!=|=)"(.*?)"`, selector[2]) {
				labels = append(labels, matcher[1])
				for value := range strings.SplitSeq(matcher[2], "|") { // the demo cannot be made to give every reason
					if value[0] != '$' && !strings.Contains(series, matcher[1]+`="`+value+`"`) && !strings.Contains(documented, "`"+value+"`") {
						t.Errorf("%s never has %s=%q", selector[1], matcher[1], value)
					}
				}
			}
			for _, label := range labels {
				if label != "job" && groups(`[{,]`+label+`="`, series) == nil { // Prometheus adds the job
					t.Errorf("%s has no label %s", selector[1], label)
				}
			}
		}
	}
}

func TestPromtool(t *testing.T) {
	t.Parallel()
	promtool, err := exec.LookPath("promtool")
	proctest.Require(t, err)
	panels, asRules := filepath.Join(t.TempDir(), "panels.yaml"), "groups:\n- name: panels\n  rules:\n"
	for i, q := range panelQueries(t) {
		asRules += fmt.Sprintf("  - {record: panel%d, expr: %q}\n", i, strings.ReplaceAll(q.Expr, "$__rate_interval", "1m"))
	}
	expect.NoError(t, os.WriteFile(panels, []byte(asRules), 0o600))
	for _, args := range [][]string{{"check", "rules", alertsFile, panels}, {"test", "rules", "../../deploy/testdata/alerts_test.yaml"}} {
		if out, err := exec.CommandContext(t.Context(), promtool, args...).CombinedOutput(); err != nil {
			t.Errorf("promtool %s: %v\n%s", args, err, out)
		}
	}
}

func TestEachAlertLinksToItsAnswer(t *testing.T) {
	t.Parallel()
	page, alerts := strings.ToLower(read(t, "../../docs/operations.md")), read(t, alertsFile)
	links := groups(`(?s)- alert: (\w+).*?runbook_url: \S+/docs/operations.md#(\S+)`, alerts)
	expect.Equal(t, "alerts with a link", len(links), strings.Count(alerts, "- alert:"))
	for _, link := range links {
		if groups("(?m)^## "+strings.ReplaceAll(link[2], "-", " ")+`\?$`, page) == nil || !strings.Contains(page, strings.ToLower(link[1])) {
			t.Errorf("the page lacks %s, or its answer %s", link[1], link[2])
		}
	}
}
