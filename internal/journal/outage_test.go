package journal

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
)

func wantError(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("got the error %v, want %v", got, want)
	}
}

func TestRowsWaitOutARestart(t *testing.T) {
	server := pgtest.Start(t)
	f := newFixture(t, server)
	l := f.replica(t, Options{Timeout: expect.Timeout, MaxWaitingRows: 5, MaxWait: time.Hour})
	expect.NoError(t, l.Write([]Row{row(ada, "before", may, 1)}, nil).Wait())
	server.Stop()

	for i := range int64(20) { // a stream is one row
		wantError(t, l.Write([]Row{row(ada, "stream", may, i+1)}, nil).Wait(), ErrUnavailable)
	}
	var lastTotal int64
	for i := range 4 {
		expect.NoError(t, l.Ready())
		l.Write([]Row{row(ada, fmt.Sprint(i), may, 100)}, func(_ int, _, total int64) { lastTotal = total })
	}
	wantError(t, l.Ready(), errTooMany)
	_, err := l.Balance(t.Context(), "shop", ada.ID)
	wantError(t, err, ErrUnavailable)
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if err := l.Flush(ctx); err == nil || !strings.Contains(err.Error(), "5 rows with 420 units") {
		t.Errorf("Flush: %v", err)
	}

	server.Restart(t)
	flush(t, l)
	expect.NoError(t, l.Ready())
	expect.Equal(t, "the last total", lastTotal, 421)
	f.wantUse(t, ada, may, 421) // on a pool whose connections have died
}

func testHang(t *testing.T, f *fixture) {
	l := f.replica(t, Options{Timeout: 300 * time.Millisecond, MaxWait: 500 * time.Millisecond})
	unlock := f.lock(t, "protoguard_usage")
	wantError(t, l.Write([]Row{row(ada, "first", may, 1)}, nil).Wait(), ErrUnavailable)
	expect.Await(t, "refusals", func() bool { return errors.Is(l.Ready(), errTooOld) })
	second := l.Write([]Row{row(ada, "second", may, 2)}, nil)
	select {
	case <-second.outage.begun:
	default:
		t.Error("a later call would wait as well")
	}
	unlock()
	flush(t, l)
	expect.NoError(t, l.Ready())
	f.wantUse(t, ada, may, 3)
}

func testHangingRead(t *testing.T, f *fixture) {
	l := f.replica(t, Options{Timeout: 300 * time.Millisecond})
	unlock := f.lock(t, "protoguard_balances")
	_, err := l.Balance(t.Context(), "shop", ada.ID)
	wantError(t, err, ErrUnavailable)
	wantError(t, l.down(), ErrUnavailable)
	unlock()
	expect.NoError(t, expect.Retry("the outage to end", func(ctx context.Context) error {
		_, err := l.Balance(ctx, "shop", ada.ID)
		return err
	}))
}

func TestADriverThatIgnoresItsContext(t *testing.T) {
	l, release := &Ledger{opts: Options{Timeout: time.Millisecond}}, make(chan struct{})
	for range 2 * maxHanging {
		_, err := bounded(t.Context(), l, func(context.Context) (struct{}, error) { return <-release, nil })
		wantError(t, err, ErrUnavailable)
	}
	expect.Equal(t, "statements that hang", l.hanging.Load(), maxHanging)
	close(release)
	expect.Eventually(t, func() bool { return l.hanging.Load() == 0 })
}
