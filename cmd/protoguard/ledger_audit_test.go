package main_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

const wallet = `cost: "request.n" limit: {count: 0 resets_at: "request.list[0]"}`

func (s *recordedShop) spend(phone string, units int64, end string) error {
	_, err := s.call("SendCode", &request{Phone: phone, N: units, List: []string{end}})
	return err
}

// A logBuffer may be read while a guard writes to it.
type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBuffer) has(text string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Contains(l.text.String(), text)
}

func TestAnotherLedgerIsRefused(t *testing.T) {
	s := openRecordedShop(t, plan)
	s.buy(1, "ada", "small", farEnd)
	staging, db, url := newLedger(t, s.postgres)
	ours := s.text(`SELECT id FROM protoguard_identity`)
	for _, command := range []string{"grant --id=1 --units=1", "charge --id=1 --units=1", "revoke --id=1", "reset", "usage", "ledger check"} {
		s.do(command+" per-phone ada --ledger="+url).exits(2, "not the servers' ledger", "theirs is "+ours)
	}
	s.do("usage per-phone ada").exits(0, "1 of 2 used, 1 left")
	s.do("reset per-ip 127.0.0.1 --ledger="+url).exits(0, "cleared 1")

	_, err := db.ExecContext(t.Context(), `UPDATE protoguard_identity SET id = $1`, ours)
	expect.NoError(t, err)
	s.do("ledger check --ledger="+url).exits(0, "Keys compared: 0.") // as a restored copy
	_, err = db.ExecContext(t.Context(), `UPDATE protoguard_identity SET id = DEFAULT`)
	expect.NoError(t, err)

	var log logBuffer
	other, err := interceptor.New(interceptor.WithFiles(prototest.Files(t, s.sources)), interceptor.WithNamespace(s.namespace),
		interceptor.WithRedis(redistest.Shared(t, "redis").Client(t)), interceptor.WithLedger(staging), interceptor.WithTrustedProxies(),
		interceptor.WithUser(func(context.Context) string { return "alice" }), interceptor.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	expect.NoError(t, err)
	defer other.Close()
	expect.Await(t, "the warning", func() bool { return log.has("write to different ledgers") })
	s.do("grant per-phone ada --id=1 --units=1").exits(1, "different ledgers", ours)
	s.do("usage per-phone ada").exits(0, "1 of 2 used").warns("Redis's alone")
	_, err = other.Admin().Grant(t.Context(), admin.Target{Rule: "per-phone", Key: []string{"ada"}}, admin.Adjustment{ID: "1", Units: 1})
	expect.Equal(t, fmt.Sprintf("a server's grant fails, with %v", err), errors.Is(err, admin.ErrConflict), true)
}

func TestUsageWarnsWithoutTheLedger(t *testing.T) {
	s := openRecordedShop(t, plan)
	s.buy(2, "ada", "small", farEnd)
	s.forget()
	s.do("usage per-phone ada --ledger=").exits(0, "nothing used").warns("give it with --ledger")
	s.do("usage --all-rules ada --ledger= --json").exits(0, `"unrestored": true`).warns("give it with --ledger")
	s.do("usage per-phone ada --ledger="+s.postgres.NewDatabase(t)).exits(0, "nothing used").warns("could not be used")
	for _, r := range []result{s.do("usage per-ip 127.0.0.1 --ledger=").exits(0), s.do("usage per-phone ada").exits(0, "2 of 2 used")} {
		if strings.Contains(r.stderr, "ledger") {
			t.Errorf("%q warns: %s", r.args, r.stderr)
		}
	}
}

func TestGrantsLessRevocationsAddUp(t *testing.T) {
	s := openRecordedShop(t, wallet)
	const net = `SELECT sum(CASE kind WHEN 'revocation' THEN -units ELSE units END) FROM protoguard_adjustments WHERE id = 'pay'`
	s.do("revoke per-phone ada --id=pay").exits(0, "revoked 0")
	s.do("grant per-phone ada --id=pay --units=30000 --until-used").exits(0)
	s.do("grant per-phone ada --id=later --units=7 --until-used").exits(0)
	expect.NoError(t, s.spend("ada", 1500, farEnd))
	s.forget()
	var wg sync.WaitGroup
	revoked := make([]admin.Adjusted, 4)
	for i := range revoked {
		wg.Go(func() {
			var err error
			if revoked[i], err = s.guard.Admin().Revoke(t.Context(), admin.Target{Rule: "per-phone", Key: []string{"ada"}}, "pay"); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	expect.Equal(t, "revoked", revoked[0].Units+revoked[1].Units+revoked[2].Units+revoked[3].Units, 28500)
	expect.Equal(t, "granted less revoked", s.text(net), "1500")
	s.do("usage per-phone ada").exits(0, "7 left")
}

func TestCheckComparesOverage(t *testing.T) {
	s := openRecordedShop(t, plan)
	s.buy(4, "ada", "small", farEnd)
	s.buy(4, "bob", "small", farEnd)
	s.do("reset per-phone bob").exits(0)
	s.buy(3, "bob", "small", farEnd)
	s.do("ledger check").exits(0, "Keys compared: 2. Different: 0.")
	s.text(`UPDATE protoguard_usage SET overage = CASE key[1] WHEN 'ada' THEN 0 ELSE units END RETURNING ''`)
	expect.Equal(t, "the output", s.do("ledger check").exits(1, "differ").stdout, `per-phone "ada" on /test.v1.Shop/SendCode, until `+farEnd+`
  overage: 2 in Redis, 0 in the ledger
per-phone "bob" on /test.v1.Shop/SendCode, until `+farEnd+`
  overage: 1 in Redis, 3 in the ledger
Keys compared: 2. Different: 2. Skipped: 0.
`)
}

func TestAGrantSaysWhenItEnds(t *testing.T) {
	s := openRecordedShop(t, wallet)
	s.do("grant per-phone ada --id=1 --units=5").exits(0, "granted 5 until the end of the period that the next call opens\n")
	expect.NoError(t, s.spend("ada", 1, farEnd))
	s.do("grant per-phone ada --id=2 --units=5").exits(0, "granted 5 until "+farEnd+"\n")
	s.do("grant per-phone ada --id=3 --units=5 --until-used").exits(0, "granted 5 until it is used\n")

	var done admin.Adjusted
	from := time.Now().Add(30 * 24 * time.Hour)
	s.do("grant per-phone ada --id=4 --units=5 --expires 30d --json").decode(&done)
	if done.Expires.Before(from) || done.Expires.After(time.Now().Add(30*24*time.Hour+time.Second)) {
		t.Errorf("30d ends at %v", done.Expires)
	}
	s.do("grant per-phone ada --id=4 --units=5 --expires 31d").exits(2, "the first grant stands")
}

func TestAGrantPaysADebt(t *testing.T) {
	s := openRecordedShop(t, wallet)
	ended := time.Now().UTC().AddDate(0, 0, -1).Format(time.RFC3339)
	for _, c := range []struct {
		key            string
		forget, renews bool
	}{{"kept", false, false}, {"lost", true, false}, {"renewed", false, true}, {"both", true, true}} {
		do := func(args string) result { return s.do(args + " per-phone " + c.key) }
		end := map[bool]string{false: farEnd, true: ended}[c.renews]
		do("grant --id=1 --units=100 --until-used").exits(0)
		expect.NoError(t, s.spend(c.key, 90, end))
		do("charge --id=2 --units=60").exits(0, "150 of 0 used, 0 left")
		if err := s.spend(c.key, 1, farEnd); err == nil {
			t.Errorf("%s: served in debt", c.key)
		}
		do("ledger check").exits(0, "Keys compared: 1. Different: 0.")
		if c.forget {
			s.forget()
		}
		do("grant --id=3 --units=20 --until-used").exits(0, "granted 20 until it is used, of which 20 paid a debt", " 0 left")
		do("ledger check").exits(0, "Keys compared: 1. Different: 0.")
		do("grant --id=4 --units=100 --until-used").exits(0, "granted 100 until it is used, of which 30 paid a debt", " 70 left")
		do("ledger check").exits(0, "Keys compared: 1. Different: 0.")
		s.forget()
		expect.NoError(t, s.spend(c.key, 5, farEnd))
		do("usage").exits(0, " 65 left")
		do("ledger check").exits(0, "Keys compared: 1. Different: 0.")
	}
	s.do("charge per-phone new --id=1 --units=60").exits(0)
	s.forget()
	s.do("grant per-phone new --id=2 --units=100 --until-used").exits(0, "of which 60 paid a debt", " 40 left")
	expect.NoError(t, s.spend("new", 40, farEnd))
	s.do("ledger check per-phone new").exits(0, "Keys compared: 1. Different: 0.")
}
