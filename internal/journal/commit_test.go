package journal

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func testRunningTotals(t *testing.T, f *fixture) {
	for _, step := range []struct{ units, overage, want int64 }{{10, 0, 10}, {10, 0, 10}, {30, 5, 30}, {20, 0, 30}} {
		r := row(ada, "stream", may, step.units)
		r.Overage, r.Labels = step.overage, map[string]string{"at": fmt.Sprint(step.units)}
		totals := make([]int64, 3)
		rows := []Row{r, row(bob, "stream", may, 7), {Counter: ada, CallID: "no period", Units: 1}}
		expect.NoError(t, f.Write(rows, func(i int, _, total int64) { totals[i] = total }).Wait())
		expect.Equal(t, "the totals", totals, []int64{step.want, 7, 0})
	}
	f.want(t, `SELECT (rule, units, overage, labels ->> 'at', method, period_start, period_end = '2020-06-01Z', used_at = '2020-05-31Z')
		FROM protoguard_usage WHERE key[2] = 'ada' AND call_id = 'stream'`, "(tokens,30,5,30,/m,,t,t)")
	f.want(t, `SELECT sum(units) FROM protoguard_usage`, "38")

	f.write(t, row(ada, "twice", may, 2), row(ada, "twice", may, 1), row(ada, "twice", month(2020, time.June), 4))
	f.wantUse(t, ada, may, 32)
	f.wantUse(t, ada, month(2020, time.June), 4)
	elsewhere := ada
	elsewhere.Namespace = "other"
	expect.Equal(t, "another namespace", f.balance(t, elsewhere), count.Balance{})
}

type failureCount struct{ atomic.Int32 }

func (c *failureCount) Committed(_ int, _ time.Duration, err error) {
	if err != nil {
		c.Add(1)
	}
}

func testReplicas(t *testing.T, f *fixture) {
	const keys, calls, steps = 20, 3, 15
	for round, isolation := range []string{"read committed", "serializable"} {
		f.exec(t, `DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET default_transaction_isolation = "`+isolation+`"', current_database()); END $$`)
		var wg sync.WaitGroup
		var failures failureCount
		for range 4 {
			replica := f.replica(t, Options{Timeout: expect.Timeout})
			replica.Observe(&failures)
			wg.Go(func() {
				for step := range int64(steps) {
					var rows []Row
					for _, i := range rand.Perm(keys * calls) {
						// Even steps share rows between the replicas, and odd ones only balances.
						r := row(counter(fmt.Sprint(i%keys)), fmt.Sprint(round, i), may, step+1)
						if step%2 == 1 {
							r.CallID, r.Units = fmt.Sprint(rand.Int64()), 0
						}
						r.Checkpoint = count.Checkpoint{At: step + 1, Value: "v"}
						rows = append(rows, r)
					}
					if err := replica.Write(rows, nil).Wait(); err != nil {
						t.Error(err)
					}
				}
			})
		}
		wg.Wait()
		expect.Equal(t, "failed commits", failures.Load(), 0)
		f.want(t, `SELECT (min(units), max(units)) FROM protoguard_balances`, fmt.Sprintf("(%d,%[1]d)", (round+1)*calls*steps))
		f.want(t, `SELECT sum(units) FROM protoguard_usage`, fmt.Sprint((round+1)*keys*calls*steps))
	}
	f.exec(t, `SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()`)
	f.want(t, `SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()`, "0")
}

var awkward = []string{
	"", "NULL", `a"b\c`, "{x,y}", "'; --", " é\n😀", "\uFFFD", "a\x00b", "a\uFFFD00b", "\xff\xfe", `\u0000`, strings.Repeat("long ", 5000),
}

func testText(t *testing.T, f *fixture) {
	var rows []Row
	for _, text := range awkward {
		r := row(counter(text, "second"), "call"+text, may, 1)
		r.Labels, r.Method = map[string]string{"model": text, text: "name"}, text
		rows = append(rows, r)
	}
	f.write(t, rows...)
	f.want(t, `SELECT count(DISTINCT key) FROM protoguard_usage WHERE key[2] = 'second' AND labels ->> 'model' = key[1] AND method = key[1]`, fmt.Sprint(len(awkward)))
	f.want(t, `SELECT count(*) FROM protoguard_usage WHERE key[1] IN ('', 'NULL', 'a"b\c', '{x,y}', E' é\n😀', U&'\FFFD')`, "6")
	for _, r := range rows {
		_, _, err := f.Adjust(t.Context(), Entry{Counter: r.Counter, ID: r.CallID, Period: may, Adjustment: count.Adjustment{Change: count.Charging, Units: 2}})
		expect.NoError(t, err)
		f.wantUse(t, r.Counter, may, 3)
	}
	expect.NoError(t, f.Counters(t.Context(), "shop", time.Time{}, func(page []Counter) error {
		for _, c := range page {
			expect.Equal(t, "the counter", c, counter(c.Key...))
		}
		return nil
	}))
}

func FuzzEscape(f *testing.F) {
	for _, text := range awkward {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		safe := escape(text)
		if !utf8.ValidString(safe) || strings.Contains(safe, "\x00") || unescape(safe) != text {
			t.Errorf("%q is stored as %q, and read as %q", text, safe, unescape(safe))
		}
	})
}

func testExtremes(t *testing.T, f *fixture) {
	far := count.Period{Start: 1, End: time.Date(20000, 1, 1, 0, 0, 0, 1000, time.UTC).UnixMicro()}
	for _, id := range []string{"a", "b"} {
		f.write(t, row(ada, id, far, math.MaxInt64), row(ada, id+id, far, math.MaxInt64))
	}
	f.wantUse(t, ada, far, maxBalance)
}

func testRejectedRow(t *testing.T, f *fixture) {
	f.exec(t, `ALTER TABLE protoguard_usage ADD CONSTRAINT mine CHECK (units <> 13)`)
	l := f.replica(t, Options{Timeout: expect.Timeout, MaxWait: time.Nanosecond})
	var tickets []Ticket
	for i := range int64(40) {
		tickets = append(tickets, l.Write([]Row{row(ada, fmt.Sprint(i), may, i)}, nil))
	}
	for i, ticket := range tickets {
		expect.Equal(t, fmt.Sprint("failure of row ", i), ticket.Wait() != nil, i == 13)
	}
	f.wantUse(t, ada, may, 780-13)
	expect.Await(t, "calls to be served despite the row", func() bool { return l.Ready() == nil })
	f.exec(t, `ALTER TABLE protoguard_usage DROP CONSTRAINT mine`)
	flush(t, l)
	f.wantUse(t, ada, may, 780)
}

func testLatestPeriods(t *testing.T, f *fixture) {
	for i, yearly := range []count.Period{month(2021, time.March), month(2021, time.April)} {
		r := row(ada, "yearly", yearly, 100)
		r.Time = time.Date(2018, 1, 1+i, 0, 0, 0, 0, time.UTC)
		f.write(t, r)
	}
	for m := range time.Month(17) {
		f.write(t, row(ada, "monthly", month(2019, m+1), int64(m+1)))
	}
	f.write(t, row(ada, "late", month(2019, time.June), 1))
	expect.Equal(t, "periods", len(f.balance(t, ada).Use), 2)
	f.wantUse(t, ada, may, 17)
	f.wantUse(t, ada, month(2020, time.April), 16)
}

func testCheckpoints(t *testing.T, f *fixture) {
	latest := count.Checkpoint{Seq: 2, At: 5, Value: "\x00\xff"}
	f.write(t, Row{Counter: ada, Checkpoint: count.Checkpoint{Seq: 1, At: 9, Value: "a"}})
	withRow := row(ada, "call", may, 1)
	withRow.Checkpoint = latest
	f.write(t, withRow, Row{Counter: ada, Checkpoint: count.Checkpoint{Seq: 2, At: 4, Value: "b"}})
	f.write(t, Row{Counter: ada, Checkpoint: count.Checkpoint{Seq: 1, At: 99, Value: "c"}})
	expect.Equal(t, "the checkpoint", f.balance(t, ada).Checkpoint, latest)
	f.want(t, `SELECT count(*) FROM protoguard_usage`, "1")
}
