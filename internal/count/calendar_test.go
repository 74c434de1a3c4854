package count

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

func zone(name string) *time.Location {
	location, err := time.LoadLocation(name)
	if err != nil {
		panic(err)
	}
	return location
}

func instant(text string) int64 {
	t, err := time.Parse(time.RFC3339, text)
	if err != nil {
		panic(err)
	}
	return t.UnixMicro()
}

func TestPeriodsOnUnusualDays(t *testing.T) {
	for _, c := range []struct {
		zone       string
		calendar   Calendar
		start, end string
	}{
		{"Europe/Berlin", CalendarDay, "2026-03-29T00:00:00+01:00", "2026-03-30T00:00:00+02:00"},
		{"Europe/Berlin", CalendarDay, "2026-10-25T00:00:00+02:00", "2026-10-26T00:00:00+01:00"},
		{"Europe/Berlin", CalendarHour, "2026-10-25T02:00:00+02:00", "2026-10-25T02:00:00+01:00"},
		{"Europe/Berlin", CalendarHour, "2026-10-25T02:00:00+01:00", "2026-10-25T03:00:00+01:00"},
		{"Europe/Berlin", CalendarWeek, "2026-12-28T00:00:00+01:00", "2027-01-04T00:00:00+01:00"},
		{"America/Sao_Paulo", CalendarDay, "2018-11-03T00:00:00-03:00", "2018-11-04T01:00:00-02:00"},
		{"America/Sao_Paulo", CalendarDay, "2018-02-17T00:00:00-02:00", "2018-02-18T00:00:00-03:00"},
		{"America/Havana", CalendarDay, "2024-03-10T01:00:00-04:00", "2024-03-11T00:00:00-04:00"},
		{"America/Havana", CalendarMonth, "2020-11-01T00:00:00-04:00", "2020-12-01T00:00:00-05:00"},
		{"America/St_Johns", CalendarDay, "2010-11-07T00:00:00-02:30", "2010-11-08T00:00:00-03:30"},
		{"Australia/Lord_Howe", CalendarHour, "2024-04-07T01:00:00+11:00", "2024-04-07T02:00:00+10:30"},
		{"Australia/Lord_Howe", CalendarHour, "2024-10-06T02:30:00+11:00", "2024-10-06T03:00:00+11:00"},
		{"Pacific/Apia", CalendarDay, "2011-12-29T00:00:00-10:00", "2011-12-31T00:00:00+14:00"},
		{"Asia/Kathmandu", CalendarHour, "2026-06-01T09:00:00+05:45", "2026-06-01T10:00:00+05:45"},
		{"UTC", CalendarMonth, "2028-02-01T00:00:00Z", "2028-03-01T00:00:00Z"},
		{"America/New_York", CalendarYear, "2040-01-01T00:00:00-05:00", "2041-01-01T00:00:00-05:00"},
	} {
		l, start, end := Limit{Calendar: c.calendar, Location: zone(c.zone)}, instant(c.start), instant(c.end)
		for _, at := range []int64{start, start + 20*60*OneSecond, (start + end) / 2, end - 1} {
			expect.Equal(t, fmt.Sprint(c, " at ", at), [2]int64{l.periodStart(at), l.periodEnd(at)}, [2]int64{start, end})
		}
	}
}

// periodName is greater for a later period, by the wall clock.
func periodName(c Calendar, t time.Time) int {
	year, month, date := t.Date()
	isoYear, week := t.ISOWeek()
	return [...]int{
		CalendarHour: ((year*100+int(month))*100+date)*100 + t.Hour(), CalendarDay: (year*100+int(month))*100 + date,
		CalendarWeek: isoYear*100 + week, CalendarMonth: year*100 + int(month), CalendarYear: year,
	}[c]
}

// The model watches the wall clock, a minute at a time, around the zones' changes.
func TestPeriodsFollowTheWallClock(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 11))
	for _, name := range []string{
		"Europe/Berlin", "Europe/Dublin", "America/Sao_Paulo", "America/Havana", "America/St_Johns", "America/Santiago",
		"America/Asuncion", "America/Nuuk", "America/Caracas", "Australia/Lord_Howe", "Pacific/Apia", "Pacific/Chatham",
		"Asia/Kathmandu", "Asia/Tehran", "Asia/Beirut", "Asia/Pyongyang", "Africa/Casablanca", "Africa/Cairo", "Antarctica/Troll",
	} {
		location := zone(name)
		centres := []time.Time{time.Date(2040, 12, 31, 12, 0, 0, 0, location), time.Date(2011, 12, 30, 10, 0, 0, 0, time.UTC)}
		for range 5 {
			if change, _ := time.Date(2005+r.IntN(45), time.Month(r.IntN(12)), 1, 0, 0, 0, 0, location).ZoneBounds(); !change.IsZero() {
				centres = append(centres, change.Truncate(time.Minute))
			}
		}
		for _, centre := range centres {
			for c := CalendarHour; c <= CalendarYear; c++ {
				l, now := Limit{Calendar: c, Location: location}, centre.Add(-26*time.Hour).In(location)
				latest, end := periodName(c, now), l.periodEnd(now.UnixMicro())
				for minute := range 52 * 60 {
					now = now.Add(time.Minute)
					name, at := periodName(c, now), now.UnixMicro()
					begins := name > latest || c == CalendarHour && now.Minute() == 0
					if begins != (at == end) || !begins && minute%17 == 0 && l.periodEnd(at) != end {
						t.Fatalf("calendar %d at %v in %v: begins is %v, but the period ends at %v", c, now, location, begins, time.UnixMicro(end).In(location))
					}
					if latest = max(latest, name); begins {
						end = l.periodEnd(at)
					}
				}
			}
		}
	}
}
