package main_test

import (
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

// openPaidShop sells codes by the calendar year, and payments by the billing period that ends at the request's id.
func openPaidShop(t *testing.T, deployment string) *shop {
	t.Helper()
	paid := maps.Clone(sources)
	paid["shop.proto"] = strings.NewReplacer(
		`ban: "1d" limit: {count: 2, per: "1h"}`, `limit: {count: 2 calendar: CALENDAR_YEAR time_zone: "Asia/Kathmandu"}`,
		`"request.n + 9", per: "1d"`, `"request.n + 9" resets_at: "request.id"`,
		`lock: {name: "account"`, `lock: {name: "account" permits_from: "request.n + 1"`,
	).Replace(paid["shop.proto"])
	return openShopWith(t, deployment, paid)
}

func TestGrantChargeAndRefund(t *testing.T) {
	for _, deployment := range []string{"redis", "cluster"} {
		s := openPaidShop(t, deployment)
		expect.NoError(t, s.sendCode("1"))
		run := func(args string) result {
			t.Helper()
			return s.run(strings.Fields(args)...)
		}
		r := run("grant per-phone 1 --units 1,000 --id pay_1 --until-used").exits(0, `per-phone "1" on /test.v1.Shop/SendCode: granted 1000`,
			"per year: 1 of 2 used, 1001 left (1000 from grants), ends …-01-01T00:00:00+05:45")
		expect.Equal(t, "doubts about the key", strings.Contains(r.stderr, "spelling"), false)
		run("grant per-phone 1 --units 1000 --id pay_1 --until-used").exits(0, `"pay_1" is a duplicate, so nothing changed`, "1001 left")
		run("grant per-phone 1 --units 1000 --id pay_1").exits(2, `"pay_1" was used for a different one`)
		run("charge per-phone 1 --units 0101 --id case_1").exits(0, "charged 101", "102 of 2 used, 900 left")
		run("refund per-phone 1 --units 500 --id case_2").exits(0, "refunded only 102 of 500", "0 of 2 used, 1002 left")
		var done admin.Adjusted
		run("refund per-phone 1 --units 500 --id case_2 --json").exits(0, `"per_ns": 0`, `"period": "year"`, `"period_end": "`).decode(&done)
		if !done.Duplicate || done.Units != 0 || done.Usage.Limits[0].Granted != 1000 {
			t.Errorf("a repeated refund: %+v", done)
		}
		for range 3 {
			expect.NoError(t, s.sendCode("1"))
		}
		run("reset per-phone 1").exits(0, "cleared 3 used per year", "kept 999 granted")
		run("override set per-phone 1 --count 0").exits(0, "0 per year")
		run("usage per-phone 1").exits(0, "LIMITED\n", "0 of 0 used, 0 left, ends")
		if r := run("grant per-phone 2 --units 1 --id pay_2").exits(0, "granted 1"); !strings.Contains(r.stderr, "check its spelling") {
			t.Errorf("no word that the key is new: %q", r.stderr)
		}
	}
}

func TestWhatOnlyACallKnows(t *testing.T) {
	s := openPaidShop(t, "redis")
	pay := func(end time.Time) string {
		t.Helper()
		_, err := s.call("Pay", &request{Id: end.UTC().Format(time.RFC3339)})
		expect.NoError(t, err)
		return end.UTC().Format(time.RFC3339)
	}
	expect.NoError(t, s.sendCode("1"))
	s.run("grant", "budget", "alice", "0", "--units=5", "--id=pay_1").
		exits(0, "per billing period: 0 used of (request.n + 9), 5 left of grants, no call has brought its end")
	ended := pay(time.Now().Add(-time.Hour))
	s.run("usage", "budget", "alice", "0").exits(0, "1 of 9 used, …, ended "+ended+" and awaits renewal")
	end := pay(time.Now().Add(time.Hour))
	s.run("override", "set", "budget", "alice", "0", "--count", "50 per Billing Period").exits(0, "50 per billing period")
	s.run("usage", "budget", "alice", "0").exits(0, "per billing period: 1 of 50 used, …, ends "+end)
	s.run("override", "set", "per-phone", "1", "--count", "7/year").exits(0, "7 per year")
	s.run("lock", "account", "bob").exits(0, "0 of (request.n + 1) held")
	s.run("lock", "account", "bob", "--json").exits(0, `"permits": null`, `"permits_from": "request.n + 1"`)
}

func TestMistakenAdjustments(t *testing.T) {
	s := openPaidShop(t, "redis")
	expect.NoError(t, s.sendCode("1"))
	for args, text := range map[string]string{
		"grant per-phone 1 --units 5":                           "--id",
		"grant per-phone 1 --units 5 --id=":                     "needs an ID",
		"grant per-phone 1 --id 1":                              "--units",
		"grant per-phone 1 --id 1 --units 0":                    "between 1 and 10^15",
		"charge per-phone 1 --id 1 --units=-5":                  "not a number above zero",
		"grant per-phone 1 --id 1 --units 1e6":                  "plain digits",
		"grant per-phone 1 --id 1 --units 1.000":                "plain digits",
		"grant per-phone 1 --id 1 --units 1,5":                  "plain digits",
		"grant per-phone 1 --id 1 --units 1000000000000001":     "between 1 and 10^15",
		"grant per-phone 1 --id 1 --units 99999999999999999999": "above 10^15",
		"refund per-phone 1 --id 1 --units 5 --until-used":      "unknown flag",
		"grant per-phone --id 1 --units 5":                      "need 1",
		"grant local --id 1 --units 5":                          "only the server can reach",
	} {
		s.run(strings.Fields(args)...).exits(2, text)
	}
	s.run("grant", "per-phone", "1", "--id=1", "--units=5", "--namespace="+s.namespace+"x").exits(4, "no sign of a server")
	s.run("usage", "per-phone", "1").exits(0, "1 of 2 used, 1 left, ends")
}
