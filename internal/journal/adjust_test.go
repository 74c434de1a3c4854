package journal

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func entry(id string, change count.Change, units int64) Entry {
	return Entry{Counter: ada, ID: id, Period: may, Limit: count.MaxUnits, Adjustment: count.Adjustment{Change: change, Units: units}}
}

func (f *fixture) adjust(t *testing.T, e Entry) count.Adjustment {
	t.Helper()
	applied, duplicate, err := f.Adjust(t.Context(), e)
	expect.NoError(t, err)
	expect.Equal(t, "duplicate", duplicate, false)
	return applied
}

func testAdjustments(t *testing.T, f *fixture) {
	f.write(t, row(ada, "call", may, 100))
	grant, limited := entry("grant", count.Granting, 500), entry("limited", count.Refunding, 50)
	grant.Grant, grant.Expires, limited.Limit, limited.Overage = 7, may.End+1, 20, 50
	revocation := entry("grant", count.Revoking, 0)
	revocation.Grant, revocation.Limit = 7, 400
	var applied []count.Adjustment
	for _, step := range []struct {
		Entry
		units, balance, invoice int64
	}{
		{grant, 500, 100, 100},
		{entry("charge", count.Charging, 30), 30, 130, 130},
		{limited, 20, 110, 110},
		{entry("", count.Resetting, 0), 0, 0, 110},
		{entry("nothing left", count.Refunding, 5), 0, 0, 110},
		{entry("call", count.Charging, 8), 8, 8, 118},
		{entry("too much", count.Refunding, 50), 8, 0, 110},
		{revocation, 400, 0, 110},
		{revocation, 0, 0, 110},
	} {
		a := f.adjust(t, step.Entry)
		expect.Equal(t, step.ID, a.Units, step.units)
		f.wantUse(t, ada, may, step.balance)
		f.want(t, `SELECT sum(units) FROM protoguard_usage`, fmt.Sprint(step.invoice))
		applied = append(applied, a)
	}
	f.want(t, `SELECT sum(overage) FROM protoguard_usage`, "-20")
	b := f.balance(t, ada)
	expect.Equal(t, "pending", b.Pending, applied)
	expect.Equal(t, "seq", b.Seq, applied[8].Seq)

	f.write(t, row(ada, "call", may, 103), Row{Counter: ada, Checkpoint: count.Checkpoint{Seq: applied[5].Seq, At: 1}})
	f.wantUse(t, ada, may, 3)
	expect.Equal(t, "pending after the checkpoint", f.balance(t, ada).Pending, applied[6:])
}

func testAdjustmentIDs(t *testing.T, f *fixture) {
	var wg sync.WaitGroup
	var firsts atomic.Int32
	for range 8 {
		wg.Go(func() {
			a, duplicate, err := f.Adjust(t.Context(), entry("top-up", count.Charging, 5))
			if err != nil || a.Units != 5 {
				t.Errorf("got %+v, %v", a, err)
			}
			if !duplicate {
				firsts.Add(1)
			}
		})
	}
	wg.Wait()
	expect.Equal(t, "first deliveries", firsts.Load(), 1)
	for _, other := range []Entry{entry("top-up", count.Charging, 6), entry("top-up", count.Granting, 5)} {
		if _, _, err := f.Adjust(t.Context(), other); !errors.Is(err, ErrIDReused) {
			t.Errorf("%+v: got %v", other, err)
		}
	}
	f.wantUse(t, ada, may, 5)
	b := f.balance(t, ada)
	expect.Equal(t, "seq", b.Seq, b.Pending[0].Seq)

	cut := f.adjust(t, entry("refund", count.Refunding, 9))
	again, duplicate, err := f.Adjust(t.Context(), entry("refund", count.Refunding, 9))
	if err != nil || !duplicate || again != cut {
		t.Errorf("a refund that was cut, again: %+v, %t, %v", again, duplicate, err)
	}
}

// A total must include exactly the adjustments up to its seq, or Redis would be corrected wrongly.
func testTotalsMatchSeq(t *testing.T, f *fixture) {
	const charge = 1_000_000
	var seqs []int64
	var done atomic.Bool
	var wg sync.WaitGroup
	operator := f.replica(t, Options{Timeout: expect.Timeout})
	wg.Go(func() {
		defer done.Store(true)
		for range 60 {
			a, _, err := operator.Adjust(t.Context(), entry("", count.Charging, charge))
			if seqs = append(seqs, a.Seq); err != nil {
				t.Error(err)
			}
		}
	})
	charges := map[int64][]int64{}
	for i := 0; !done.Load(); i++ {
		expect.NoError(t, f.Write([]Row{row(ada, fmt.Sprint(i), may, 1)}, func(_ int, seq, total int64) {
			charges[seq] = append(charges[seq], total/charge)
		}).Wait())
	}
	wg.Wait()
	for before, seq := range append([]int64{0}, seqs...) {
		for _, got := range charges[seq] {
			expect.Equal(t, "charges in the total", got, int64(before))
		}
	}
	grant := f.adjust(t, entry("", count.Granting, 1))
	expect.NoError(t, f.Write([]Row{row(ada, "last", may, 1)}, func(_ int, seq, _ int64) { expect.Equal(t, "seq", seq, grant.Seq) }).Wait())
}

func testResetAfterWaitingRows(t *testing.T, f *fixture) {
	var rows []Row
	for i := range 3 * maxBatch {
		rows = append(rows, row(ada, fmt.Sprint(i), may, 1))
	}
	f.Write(rows, nil)
	f.adjust(t, entry("", count.Resetting, 0))
	flush(t, f.Ledger)
	f.wantUse(t, ada, may, 0)
}

func testOnce(t *testing.T, f *fixture) {
	var wg sync.WaitGroup
	var firsts atomic.Int32
	for i := range 12 {
		wg.Go(func() {
			first, err := f.Once(t.Context(), []Counter{ada, bob}[i%2], fmt.Sprint(i%3))
			if err != nil {
				t.Error(err)
			}
			if first {
				firsts.Add(1)
			}
		})
	}
	wg.Wait()
	expect.Equal(t, "firsts", firsts.Load(), 6)
}
