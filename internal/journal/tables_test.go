package journal

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func testMigrateBlocksNothing(t *testing.T, f *fixture) {
	defer f.lock(t, "protoguard_usage IN ROW EXCLUSIVE MODE")()
	ctx, cancel := context.WithTimeout(t.Context(), expect.Timeout)
	defer cancel()
	expect.NoError(t, f.Migrate(ctx))
}

func testMissingTables(t *testing.T, f *fixture) {
	f.exec(t, `DROP SCHEMA public CASCADE; CREATE SCHEMA public`)
	_, err := f.Balance(t.Context(), "shop", ada.ID)
	wantError(t, err, ErrNoTables)
	wantError(t, f.Ready(), ErrNoTables)
	wantError(t, f.Write([]Row{row(ada, "early", may, 3)}, nil).Wait(), ErrNoTables)

	var wg sync.WaitGroup
	for range 6 {
		replica := f.replica(t, Options{})
		wg.Go(func() {
			if err := replica.Migrate(t.Context()); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	expect.Await(t, "Ready", func() bool { return f.Ready() == nil })
	flush(t, f.Ledger)
	f.wantUse(t, ada, may, 3)
}

func testIdentity(t *testing.T, f *fixture) {
	identity := func() string {
		id, err := f.replica(t, Options{Timeout: expect.Timeout}).Identity(t.Context())
		expect.NoError(t, err)
		return id
	}
	f.want(t, `SELECT count(*) FROM protoguard_identity`, "1")
	first := identity()
	expect.NoError(t, f.Migrate(t.Context()))
	f.exec(t, Schema)
	expect.Equal(t, "after more migrations", identity(), first)

	f.exec(t, `DELETE FROM protoguard_identity`)
	second := identity()
	expect.Equal(t, "a new one where the row is missing", second != first && second == identity(), true)
}

func testOverages(t *testing.T, f *fixture) {
	use := func(callID string, overage int64, at time.Time) {
		f.write(t, Row{Counter: ada, CallID: callID, Period: may, Units: overage, Overage: overage, Time: at})
	}
	want := func(least, most int64) {
		t.Helper()
		got, err := f.Overages(t.Context(), "shop", time.UnixMicro(may.End-1))
		expect.NoError(t, err)
		expect.Equal(t, "the overage", got, map[KeyPeriod]Overage{{ada.ID, may}: {least, most}})
	}
	use("ended", 1, time.Now())
	use("running", 10, time.Now())
	want(11, 11)
	f.adjust(t, entry("", count.Resetting, 0))
	want(0, 0)
	use("running", 20, time.Now())
	use("later", 100, time.Now())
	want(100, 120)
}

func testPrune(t *testing.T, f *fixture) {
	running := month(time.Now().Year()+1, time.May)
	old := row(bob, "old, in a running period", running, 5)
	old.Time = time.Unix(1e9, 0)
	rows := []Row{old, row(ada, "a", month(2020, time.March), 1), row(ada, "b", month(2020, time.April), 2), {Counter: ada, CallID: "c", Units: 1}}
	for i := range pruneBatch {
		rows = append(rows, row(ada, fmt.Sprint(i), may, 1))
	}
	f.write(t, rows...)
	f.adjust(t, entry("grant", count.Granting, 5))
	before := f.balance(t, ada)

	deleted, err := f.Prune(t.Context(), time.Now().Add(-time.Hour))
	expect.NoError(t, err)
	expect.Equal(t, "rows deleted although they were written just now", deleted, 0)
	deleted, err = f.Prune(t.Context(), time.Now())
	expect.NoError(t, err)
	expect.Equal(t, "rows deleted", deleted, pruneBatch+3)
	expect.Equal(t, "the balance", f.balance(t, ada), before)
	f.want(t, `SELECT call_id FROM protoguard_usage`, old.CallID)
	f.want(t, `SELECT count(*) FROM protoguard_balances`, "3")
	if _, duplicate, _ := f.Adjust(t.Context(), entry("grant", count.Granting, 5)); !duplicate {
		t.Error("the grant's ID was forgotten")
	}
	if _, err := f.Prune(t.Context(), time.Now().Add(time.Hour)); err == nil {
		t.Error("pruned up to a time in the future")
	}
}

func testReport(t *testing.T, f *fixture) {
	labelled := func(r Row, model, region string) Row {
		r.Labels, r.Overage = map[string]string{"model": model, "region": region}, 1
		return r
	}
	june := month(2020, time.June)
	f.write(t, labelled(row(ada, "1", may, 10), "big", "eu"), labelled(row(ada, "2", may, 20), "big", "us"),
		labelled(row(ada, "3", june, 40), "small", "eu"), row(bob, "4", may, 80))
	f.adjust(t, entry("refund", count.Refunding, 5))
	mayEnd := time.UnixMicro(may.End)
	for _, c := range []struct {
		Query
		want string
	}{
		{Query{Labels: []string{}}, "ada 6 map[] 2 25 2;ada 7 map[] 1 40 1;bob 6 map[] 1 80 0;"},
		{Query{Key: ada.Key, Labels: []string{"model"}, PeriodUntil: mayEnd}, "ada 6 map[model:big] 2 30 2;ada 6 map[] 0 -5 0;"},
		{Query{Key: []string{"acme"}, PeriodFrom: mayEnd, Rule: "Tokens"}, "ada 7 map[model:small region:eu] 1 40 1;"},
		{Query{Since: mayEnd, Until: time.UnixMicro(june.End), Labels: []string{"none"}}, "ada 7 map[] 1 40 1;"},
		{Query{Rule: "other"}, ""},
		{Query{Namespace: "other"}, ""},
	} {
		lines, err := f.Report(t.Context(), c.Query)
		expect.NoError(t, err)
		got := ""
		for _, l := range lines {
			got += fmt.Sprintf("%s %d %v %d %d %d;", l.Key[1], l.PeriodEnd.Month(), l.Labels, l.Calls, l.Units, l.Overage)
		}
		expect.Equal(t, fmt.Sprintf("%+v", c.Query), got, c.want)
	}
}

func testCounters(t *testing.T, f *fixture) {
	rows := []Row{row(bob, "ended", month(2019, time.May), 1)}
	for i := range maxBatch + 50 {
		rows = append(rows, row(counter(fmt.Sprint(i)), "a", may, 1), row(counter(fmt.Sprint(i)), "b", month(2020, time.June), 1))
	}
	f.write(t, rows...)
	f.adjust(t, entry("grant", count.Granting, 5))
	visits := 0
	expect.NoError(t, f.Counters(t.Context(), "shop", time.UnixMicro(may.End-1), func(page []Counter) error {
		visits += len(page)
		return nil
	}))
	expect.Equal(t, "counters", visits, maxBatch+51)
}
