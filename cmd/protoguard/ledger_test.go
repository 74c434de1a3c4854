package main_test

import (
	"context"
	"database/sql"
	"encoding/csv"
	"fmt"
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/ledger"
)

// A plan's period ends at the first element of the request's list, and the request's id is a label.
const plan = `labels: {key: "model" value: "request.id"}
	limit: {count_from: "2" resets_at: "request.list[0]" starts_at: "'2020-01-01T00:00:00Z'" overage_from: "3" notify_at: [100, 80]}`

// A recordedShop sells codes on a plan, and has a ledger and a usage hook.
type recordedShop struct {
	*shop
	db       *sql.DB
	url      string
	postgres *pgtest.Server
	sources  map[string]string
}

func newLedger(t *testing.T, server *pgtest.Server) (book *ledger.Postgres, db *sql.DB, url string) {
	t.Helper()
	url = server.NewDatabase(t)
	db = pgtest.Open(t, url)
	book, err := ledger.NewPostgres(db, ledger.Options{Timeout: expect.Timeout})
	expect.NoError(t, err)
	expect.NoError(t, book.Migrate(t.Context()))
	return book, db, url
}

func openRecordedShop(t *testing.T, limit string) *recordedShop {
	t.Helper()
	server := pgtest.Start(t)
	book, db, url := newLedger(t, server)
	paid := maps.Clone(sources)
	paid["shop.proto"] = strings.Replace(paid["shop.proto"], `ban: "1d" limit: {count: 2, per: "1h"}`, limit, 1)
	s := openGuardedShop(t, "redis", paid, []interceptor.Option{
		interceptor.WithLedger(book), interceptor.WithUsageHook(func(context.Context, interceptor.UsageEvent) {}),
	})
	s.env = append(s.env, "PROTOGUARD_LEDGER="+url)
	return &recordedShop{s, db, url, server, paid}
}

var (
	farYear = fmt.Sprint(time.Now().Year() + 2)
	farEnd  = farYear + "-02-01T00:00:00Z"
)

func (s *recordedShop) buy(calls int, phone, model, end string) {
	s.t.Helper()
	for range calls {
		_, err := s.call("SendCode", &request{Phone: phone, Id: model, List: []string{end}})
		expect.NoError(s.t, err)
	}
}

func (s *shop) do(args string) result {
	s.t.Helper()
	return s.run(strings.Fields(args)...)
}

func (s *recordedShop) text(query string) (text string) {
	s.t.Helper()
	expect.NoError(s.t, s.db.QueryRowContext(s.t.Context(), query).Scan(&text))
	return text
}

// forget deletes all that Redis has of the namespace, but for the servers' settings.
func (s *recordedShop) forget() {
	client := redistest.Shared(s.t, "redis").Client(s.t)
	keys := client.Keys(s.t.Context(), s.namespace+":r[0-9]:*").Val()
	expect.NoError(s.t, client.Del(s.t.Context(), keys...).Err())
}

func (r result) warns(text string) result {
	r.t.Helper()
	if !strings.Contains(r.stderr, text) {
		r.t.Errorf("%q: no warning %q in %q", r.args, text, r.stderr)
	}
	return r
}

func TestTheCommandsChangesAreInTheLedger(t *testing.T) {
	s := openRecordedShop(t, plan)
	s.buy(3, "ada", "small", farEnd)
	s.do("usage per-phone ada").exits(0, "has room as overage", "3 of 2 used, 0 left, 1 as overage with room for 2 more, ends …; the count is the last")
	s.do("usage --all-rules ada").exits(0, `per-phone "ada" on`)
	s.do("explain SendCode").exits(0, "which starts at '2020-…' and ends at request.list[0], and then (3) as overage", "Label model: request.id", "Notifies at 80%, 100%")

	for _, change := range []string{"grant --id=1 --units=1", "charge --id=1 --units=1 --skip-hook", "refund --id=1 --units=1", "revoke --id=1", "reset"} {
		s.do(change+" per-phone ada --ledger=").exits(2, "the servers keep a ledger", "--ledger")
	}
	s.do("reset per-ip 127.0.0.1 --ledger=").exits(0, "cleared 3")
	s.do("charge per-ip 127.0.0.1 --id=1 --units=1").exits(1, "usage hook", "--skip-hook")
	s.do("charge per-ip 127.0.0.1 --id=1 --units=1 --skip-hook").exits(0, "charged 1").warns("hook has not heard")

	s.do("grant per-phone ada --id=promo --units=50 --expires=2089-06-01").exits(0, "granted 50 until 2089-06-01T00:00:00Z")
	s.do("grant per-phone ada --id=paid --units=100 --until-used").exits(0, "150 left")
	s.do("charge per-phone ada --id=case-1 --units=10").exits(0, "charged 10").warns("hook has not heard")
	s.do("refund per-phone ada --id=case-2 --units=4").exits(0, "refunded 4", "9 of 2 used")
	s.do("revoke per-phone ada --id=paid").exits(0, "revoked 100")
	s.do("revoke per-phone ada --id=paid").exits(0, "revoked 0").warns("nothing left of a grant")
	s.do("ledger check").exits(0, "Keys compared: 1. Different: 0.")
	s.do("reset per-phone ada").exits(0, "cleared 9")
	s.do("ledger check per-phone ada").exits(0, "Keys compared: 1. Different: 0.")
	expect.Equal(t, "the adjustments", s.text(`SELECT string_agg(kind, ', ' ORDER BY seq) FROM protoguard_adjustments`),
		"lasting grant, lasting grant, charge, refund, revocation, revocation, reset")
	expect.Equal(t, "the revocations", s.text(`SELECT string_agg(id || ' ' || units, ', ' ORDER BY seq) FROM protoguard_adjustments WHERE kind = 'revocation'`),
		"paid 100, paid 0")
	expect.Equal(t, "the invoice", s.text(`SELECT sum(units) FROM protoguard_usage`), "9")

	for args, text := range map[string]string{
		"grant per-phone ada --id=2 --units=1 --expires=2020-01-01":              "has passed",
		"grant per-phone ada --id=2 --units=1 --expires=01/02/2089":              "year first",
		"grant per-phone ada --id=2 --units=1 --expires=2089-01-01 --until-used": "can't be used together",
		"grant per-phone ada --id=2 --units -5":                                  `"-5" is not a number above zero`,
		"grant per-phone ada --id=2 --units=1 --expires -1d":                     "nor a duration above zero",
		"grant per-phone ada --id=2 --units=1 --expires 0d":                      "nor a duration above zero",
		"revoke per-phone ada":                                                   "--id",
		"ledger check per-fone":                                                  `did you mean "per-phone"`,
		"ledger check --ledger=":                                                 "--ledger or PROTOGUARD_LEDGER",
		"ledger check --ledger=mysql://a:b@c":                                    "--ledger takes postgres://",
	} {
		s.do(args).exits(2, text)
	}
}

func TestCheckFindsWhatRedisLacksAndWhatItAloneHas(t *testing.T) {
	s := openRecordedShop(t, plan)
	s.buy(2, "ada", "small", farEnd)
	s.buy(1, "bob", "small", farEnd)
	s.do("grant per-phone cy --id=paid --units=100 --until-used").exits(0)
	s.do("ledger check").exits(0, "Keys compared: 3. Different: 0. Skipped: 0.")
	s.forget()
	s.do("usage per-phone bob").exits(0, "1 of 2 used")
	s.text(`UPDATE protoguard_balances SET units = 0 WHERE key[1] = 'bob' RETURNING ''`)
	expect.Equal(t, "the output", s.do("ledger check").exits(1, "differ").stdout, `per-phone "ada" on /test.v1.Shop/SendCode, until `+farEnd+`
  used: 0 in Redis, 2 in the ledger
per-phone "bob" on /test.v1.Shop/SendCode, until `+farEnd+`
  used: 1 in Redis, 0 in the ledger
per-phone "cy" on /test.v1.Shop/SendCode
  granted: 0 in Redis, 100 in the ledger
Keys compared: 3. Different: 3. Skipped: 0.
`)
	s.buy(1, "ada", "small", farEnd)
	s.text(`UPDATE protoguard_balances SET rule = 'gone' WHERE key[1] = 'bob' RETURNING ''`)
	s.do("grant per-phone cy --id=paid --units=100 --until-used").exits(0, "duplicate")
	var check admin.LedgerCheck
	s.do("ledger check --json").warns("1 keys were skipped").decode(&check)
	expect.Equal(t, "after their next use", check, admin.LedgerCheck{Compared: 2, Skipped: 1, Differences: []admin.Difference{}})
}

func TestReport(t *testing.T) {
	s := openRecordedShop(t, plan)
	s.buy(2, "ada", "small", farEnd)
	s.buy(1, "ada", "large", farEnd)
	s.buy(1, "=1+1", "a,\"b\";@c\x1b", farYear+"-03-01T00:00:00Z")
	s.env = []string{"PROTOGUARD_LEDGER=" + s.url, "PROTOGUARD_NAMESPACE=" + s.namespace} // it needs no more
	sums := func(args string) (lines []string) {
		t.Helper()
		rows, err := csv.NewReader(strings.NewReader(s.do("ledger report " + strings.ReplaceAll(args, "YEAR", farYear)).exits(0).stdout)).ReadAll()
		expect.NoError(t, err)
		for _, row := range rows[1:] {
			lines = append(lines, strings.Join(append(row[2:3], row[5:]...), " "))
		}
		return lines
	}
	s.do("ledger report").exits(0, "rule,method,key_1,period_start,period_end,label_model,calls,units,overage\n",
		"per-phone,/test.v1.Shop/SendCode,ada,2020-01-01T00:00:00Z,"+farEnd+",large,1,1,1\n")
	expect.Equal(t, "January", sums("--period=YEAR-01"), []string{"ada large 1 1 1", "ada small 2 2 0"})
	expect.Equal(t, "February, safe for a spreadsheet", sums("--period=YEAR/2"), []string{`'=1+1 a,"b";'@c\x1b 1 1 0`})
	expect.Equal(t, "by its end", sums("--no-labels --period="+farEnd), []string{"ada 3 3 1"})
	expect.Equal(t, "in a zone", sums("--no-labels --period=YEAR-02 --time-zone=Europe/Berlin"), []string{"ada 3 3 1"})
	expect.Equal(t, "one key", sums("Per-Phone ada --no-labels --since=2020"), []string{"ada 3 3 1"})
	s.do("ledger report --before=2020").exits(0).warns("no rows")
	s.do("ledger report --period=" + farYear + "-01-15").exits(0).warns("--period " + farEnd + "\n  --period " + farYear + "-03-01T00:00:00Z\n")
	if r := s.do("ledger report per-phone ada --period=" + farYear + "-02-01").warns("--period " + farEnd); strings.Contains(r.stderr, "-03-01") {
		t.Errorf("another key's period: %s", r.stderr)
	}
	s.do("ledger report --label=models").exits(0).warns(`the label "models"`)
	var lines []struct {
		Key   []string
		Units int
	}
	s.do("ledger report --format=JSON --no-labels --period=" + farYear + "-02").decode(&lines)
	expect.Equal(t, "JSON", fmt.Sprint(lines), "[{[=1+1] 1}]")
	for args, text := range map[string]string{
		"--format=xml": "csv or json", "--period=2030-13": "year first", "--time-zone=Mars": "--time-zone", "--since=2030 --before=2029": "later than",
	} {
		s.do("ledger report "+args).exits(2, text)
	}
	_, err := s.db.ExecContext(t.Context(), `DROP TABLE protoguard_usage`)
	expect.NoError(t, err)
	s.do("ledger report").exits(3, "tables are missing")
}

func TestRedisIsRestoredAfterPruning(t *testing.T) {
	s := openRecordedShop(t, `limit: {count: 2 resets_at: "request.list[0]"}`)
	s.do("grant per-phone ada --id=paid --units=100 --until-used").exits(0)
	for year := range 4 {
		s.buy(3, "ada", "", fmt.Sprint(2020+year, "-01-01T00:00:00Z"))
	}
	s.buy(3, "ada", "", farEnd)
	s.do("usage per-phone ada").exits(0, "3 of 2 used, 95 left")

	now := "--before=" + time.Now().UTC().Format(time.RFC3339Nano)
	s.do("ledger prune "+now).exits(2, "--force")
	s.do("ledger prune --force --before=2089").exits(2, "in the future")
	s.do("ledger prune --force "+now).exits(0, "Rows deleted: 12.")
	expect.Equal(t, "rows and balances", s.text(`SELECT count(*) || ' ' || (SELECT count(*) FROM protoguard_balances) FROM protoguard_usage`), "3 2")
	s.forget()
	s.do("usage per-phone ada").exits(0, "3 of 2 used, 95 left")
	s.do("grant per-phone ada --id=paid --units=100 --until-used").exits(0, "duplicate")
	s.do("ledger check").exits(0, "Keys compared: 1. Different: 0.")
}

func TestAKeyWithOnlyACountIsRestoredFromOneCopyInEachPeriod(t *testing.T) {
	s := openRecordedShop(t, `limit: {count: 9 resets_at: "request.list[0]"}`)
	for _, end := range []string{time.Now().UTC().AddDate(0, 0, -1).Format(time.RFC3339), farEnd} {
		s.buy(1, "ada", "", end)
		time.Sleep(1100 * time.Millisecond) // the server then reads the ledger again
		copied := s.text(`SELECT taken_at FROM protoguard_checkpoints`)
		s.buy(2, "ada", "", end)
		s.do("ledger check").exits(0, "Keys compared: 1. Different: 0.")
		expect.Equal(t, "the copy's time", s.text(`SELECT taken_at FROM protoguard_checkpoints`), copied)
		s.forget()
		s.do("usage per-phone ada").exits(0, "3 of 9 used", end)
	}
}

func TestTheExampleOfTheBillingPage(t *testing.T) {
	s := openRecordedShop(t, `cost: "request.n" limit: {count: 1000 overage_from: "500" resets_at: "'`+farEnd+`'"}`)
	use := func(units int64) {
		_, err := s.call("SendCode", &request{Phone: "acme", N: units})
		expect.NoError(t, err)
	}
	use(900)
	s.do("grant per-phone acme --id=1 --units=200").exits(0, "900 of 1000 used, 300 left (200 from grants)")
	use(450)
	s.do("usage per-phone acme").exits(0, "1350 of 1000 used, 0 left, 150 as overage")
	s.do("refund per-phone acme --id=2 --units=50").exits(0, "1300 of 1000 used, 0 left, 100 as overage")
	s.do("reset per-phone acme").exits(0)
	s.do("usage per-phone acme").exits(0, "0 of 1000 used, 1000 left, ")
	expect.Equal(t, "the rows", s.text(`SELECT string_agg(units || '/' || overage, ' ' ORDER BY used_at) FROM protoguard_usage`), "900/0 450/150 -50/-50")
	s.do("ledger report").exits(0, ",2,1300,100\n")
}
