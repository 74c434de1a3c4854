package limiter

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

// eachStore runs f on one key, in memory, through its text and in Lua at once.
func eachStore(t *testing.T, f func(t *testing.T, d *deploy)) {
	t.Helper()
	eachLua(t, 1, func(t *testing.T, client *luaServer, seed uint64) { f(t, newDeploy(t, client, seed)) })
}

func (d *deploy) time() time.Time { return time.UnixMicro(d.now).UTC() }

func (d *deploy) sleepUntil(t time.Time) { d.now = t.UnixMicro() }

func (d *deploy) usage(rule *Rule) count.Usage {
	return d.run(inspecting, newTestOp(rule, "key", 1)).Usage[rule.terms().Longest()]
}

// billed returns a rule whose period ends so long after the start of the tests.
func billed(n int64, after time.Duration) *Rule {
	return version(count.FixedWindow, count.Limit{Count: n, ResetsAt: time.UnixMicro(startOfTests).Truncate(time.Second).Add(after).UTC()})
}

func TestACalendarLimitStandsBesideAnyAlgorithm(t *testing.T) {
	eachPair(t, 2, func(t *testing.T, d *deploy, a, b count.Algorithm) {
		rule := version(2*a+b, count.Limit{Count: 100, Per: time.Second}, count.Limit{Count: 3, Calendar: count.CalendarMonth, Location: zone("Europe/Berlin")})
		end := time.Date(2026, 12, 31, 23, 0, 0, 0, time.UTC)
		for range 3 {
			expect.Equal(t, "the period's end", d.take(rule, 1).Usage[1].PeriodEnd, end)
			d.sleep(day)
		}
		expect.Equal(t, "the hint", d.take(rule, 1).Delay, end.Sub(d.time()))
		d.sleepUntil(end.Add(-time.Microsecond))
		expect.Equal(t, "charged just before the end", d.take(rule, 1).Charged, false)
		d.sleepUntil(end)
		expect.Equal(t, "at the end", d.take(rule, 1).Usage[1], count.Usage{Count: 3, Used: 1, Remaining: 2, Reset: 31 * day, PeriodEnd: end.Add(31 * day)})
	})
}

func TestAQueuedCallCountsInThePeriodOfItsStart(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule := version(count.FixedWindow, count.Limit{Count: 1, Calendar: count.CalendarHour})
		rule.Wait = day
		op := newTestOp(rule, "key", 1)
		op.WaitBudget = count.OneDay
		for i := range 25 {
			got := d.run(taking, op)
			expect.Equal(t, "charged", got.Charged, true)
			expect.Equal(t, "the period's end", got.Usage[0].PeriodEnd, d.time().Truncate(time.Hour).Add(time.Duration(i+1)*time.Hour))
		}
		expect.Equal(t, "charged beyond the wait", d.run(taking, op).Charged, false)
	})
}

func TestALateRenewalGivesNoFreeCalls(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		first, second := billed(5, day), billed(5, 31*day)
		first.Wait = day
		d.take(first, 5)
		expect.Equal(t, "the hint with an early renewal", d.take(second, 1).Delay, first.Limits[0].ResetsAt.Sub(d.time()))
		patient := newTestOp(first, "key", 1)
		patient.WaitBudget = count.OneDay
		expect.Equal(t, "queued for a renewal", d.run(taking, patient).Charged, false)
		d.sleep(20 * day)
		expect.Equal(t, "the overdue hint", d.take(first, 1).Delay, time.Minute)
		expect.Equal(t, "charged with a later end that has passed too", d.take(billed(5, 2*day), 5).Charged, true)
		for _, end := range []time.Duration{day, 2 * day, 2*day + time.Minute} {
			expect.Equal(t, "charged again with an end that has passed", d.take(billed(5, end), 1).Charged, false)
		}
		expect.Equal(t, "renewed", d.take(second, 2).Usage[0].PeriodEnd, second.Limits[0].ResetsAt)
		for i, rule := range []*Rule{first, second, billed(5, 32*day)} {
			expect.Equal(t, "used where replicas disagree", d.take(rule, 1).Usage[0].Used, int64(3+i))
		}
	})
}

func TestACallBetweenTwoReplicasEndsRenewsNothing(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		d.take(billed(5, day), 5)
		d.sleep(day + time.Second)
		expect.Equal(t, "charged with an end a minute later", d.take(billed(5, day+time.Minute), 1).Charged, false)
		expect.Equal(t, "charged with the next end", d.take(billed(5, 2*day), 5).Charged, true)
	})
}

func TestAPeriodThatIsNeverRenewedIsKeptFor400Days(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		rule := billed(5, -1000*day)
		d.take(rule, 5)
		d.sleep(400*day - time.Microsecond)
		expect.Equal(t, "charged", d.take(rule, 1).Charged, false)
		d.sleep(time.Microsecond)
		expect.Equal(t, "charged", d.take(rule, 1).Charged, true)
	})
}

func TestAnUnusedRenewalIsRemembered(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		d.settle(d.reserve(billed(5, day), 1), 0)
		d.take(billed(5, -day), 4)
		expect.Equal(t, "used", d.usage(billed(5, day)).Used, 4)
	})
}

func TestARefundStaysOutOfTheNextPeriod(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		held := d.reserve(billed(5, -day), 3)
		d.take(billed(5, day), 4) // in the same microsecond
		d.settle(held, 0)
		expect.Equal(t, "used after a renewal", d.usage(billed(5, day)).Used, 4)
	})
	eachStore(t, func(t *testing.T, d *deploy) {
		rule := version(count.FixedWindow, count.Limit{Count: 5, Calendar: count.CalendarDay})
		held := d.reserve(rule, 3)
		d.sleepUntil(held.Usage[0].PeriodEnd)
		d.take(rule, 4)
		d.settle(held, 0)
		expect.Equal(t, "used on the next day", d.usage(rule).Used, 4)
	})
}

func TestAChangeOfPeriodGivesNoFreshQuota(t *testing.T) {
	versions := []*Rule{
		version(count.FixedWindow, count.Limit{Count: 9, Per: 30 * day}), version(count.SlidingWindow, count.Limit{Count: 9, Per: 30 * day}),
		version(count.TokenBucket, count.Limit{Count: 9, Per: 300 * day}), billed(9, 20*day),
		version(count.FixedWindow, count.Limit{Count: 9, Calendar: count.CalendarDay}), version(count.FixedWindow, count.Limit{Count: 9, Calendar: count.CalendarMonth}),
		version(count.FixedWindow, count.Limit{Count: 9, Calendar: count.CalendarMonth, Location: zone("America/New_York")}),
	}
	client := newLuaServer(t, "redis", true)
	for i, a := range versions {
		for j, b := range versions {
			d := newDeploy(t, client, 0)
			for n, rule := range []*Rule{a, b, a, b, a} {
				d.sleep(time.Minute)
				op := d.take(rule, 2)
				expect.Equal(t, fmt.Sprintf("used from version %d to %d", i, j), op.Usage[0].Used, min(int64(2*n+2), 8))
			}
		}
	}
}

// Each zone's version gets its own months, and neither carries one into the next.
func TestTwoZonesAcrossTheEndOfAMonth(t *testing.T) {
	eachStore(t, func(t *testing.T, d *deploy) {
		utc := version(count.FixedWindow, count.Limit{Count: 9, Calendar: count.CalendarMonth})
		tokyo := version(count.FixedWindow, count.Limit{Count: 9, Calendar: count.CalendarMonth, Location: zone("Asia/Tokyo")})
		d.take(tokyo, 3)
		d.take(utc, 3)
		d.sleepUntil(time.Date(2026, 12, 31, 16, 0, 0, 0, time.UTC))
		expect.Equal(t, "December in UTC", d.take(utc, 1).Usage[0].Used, 7)
		expect.Equal(t, "January in Tokyo", d.take(tokyo, 1).Usage[0].Used, 2)
		expect.Equal(t, "December in UTC", d.usage(utc).Used, 8)
		d.sleep(8 * time.Hour)
		expect.Equal(t, "January in UTC", d.take(utc, 1).Usage[0].Used, 1)
		expect.Equal(t, "January in Tokyo", d.usage(tokyo).Used, 3)
	})
}

func TestRedisDecidesThePeriodWhateverOurClockSays(t *testing.T) {
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		link, err := redislink.Open(client, redislink.Options{Namespace: redistest.Namespace(t), Timeout: 20 * time.Second})
		store := NewRedisStore(link, false)
		expect.NoError(t, err)
		defer store.Close()
		// Half of its day is left.
		noon := time.FixedZone("", int(12*3600-time.Now().Unix()%(24*3600)))
		lim, rule := New(store, Options{}), version(count.FixedWindow, count.Limit{Count: 100, Calendar: count.CalendarDay, Location: noon})
		rule.OnStoreError = OnStoreErrorRefuse
		for i, wrong := range []time.Duration{3 * day, -3 * day, 11 * time.Minute, 3650 * day, -30000 * day} {
			store.skew.Store(wrong.Microseconds())
			d, err := lim.Reserve(t.Context(), rule, "key", 5)
			expect.NoError(t, err)
			if u := d.Results[0].Limits[0]; u.Used != int64(3*i+5) || (time.Until(u.PeriodEnd)-12*time.Hour).Abs() > expect.Timeout {
				t.Errorf("with a clock that is wrong by %v: %+v", wrong, u)
			}
			store.skew.Store(wrong.Microseconds())
			expect.NoError(t, d.Settle(t.Context(), 2))
			store.skew.Store(wrong.Microseconds())
			_, err = lim.Adjust(t.Context(), rule, "key", Adjustment{ID: wrong.String(), Kind: Charge, Units: 1})
			expect.NoError(t, err)
		}
		expect.Equal(t, "the estimate was corrected", duration(store.skew.Load()).Abs() < expect.Timeout, true)

		// A key that was written before Redis's clock was set back goes by the later time.
		var ahead count.State
		ahead.Reset(time.Now().Add(3*day).UnixMicro(), false)
		expect.NoError(t, client.Set(t.Context(), store.link.Key(keyKind, rule.Name, newTestOp(rule, "ahead", 1).id), ahead.Encode(nil, 0), time.Hour).Err())
		d, err := lim.Allow(t.Context(), rule, "ahead")
		expect.NoError(t, err)
		expect.Equal(t, "hours to the end", time.Until(d.Results[0].Limits[0].PeriodEnd).Round(time.Hour), 84*time.Hour)
	})
}

func TestBadPeriodsAreInvalid(t *testing.T) {
	now := time.Now()
	for _, limits := range [][]count.Limit{
		{{}}, {{Calendar: count.CalendarYear + 1}}, {{Per: day, Calendar: count.CalendarDay}}, {{Per: day, ResetsAt: now}},
		{{Calendar: count.CalendarDay, ResetsAt: now}}, {{Per: day, Location: time.UTC}}, {{Calendar: count.CalendarDay, Burst: 1}},
		{{Calendar: count.CalendarDay}, {Calendar: count.CalendarDay, Location: time.UTC}}, {{ResetsAt: now}, {ResetsAt: now.Add(day)}},
	} {
		if err := version(count.TokenBucket, limits...).Validate(); !errors.Is(err, ErrInvalid) {
			t.Errorf("%+v: %v", limits, err)
		}
	}
	expect.NoError(t, version(count.TokenBucket, count.Limit{Per: day}, count.Limit{Calendar: count.CalendarDay}, count.Limit{ResetsAt: now}).Validate())
}
