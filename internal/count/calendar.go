package count

import (
	"cmp"
	"time"
)

// A Calendar is a unit of the calendar, in which a limit counts in place of a Per.
// The zero value is none.
type Calendar uint8

// The numbers are part of the stored format.
const (
	// CalendarHour begins at each full hour, so an hour that the clocks repeat is two periods.
	CalendarHour Calendar = iota + 1
	// CalendarDay begins at midnight or, where the clocks skip that, when the date changes.
	CalendarDay
	// CalendarWeek begins on Monday.
	CalendarWeek
	// CalendarMonth begins on the first.
	CalendarMonth
	// CalendarYear begins on 1 January.
	CalendarYear

	// billingPeriod stands for a limit with ResetsAt.
	billingPeriod
)

// Lengths of time, in microseconds.
const (
	OneSecond       = 1000 * Millisecond
	OneHour         = 3600 * OneSecond
	OneDay    int64 = 24 * OneHour
)

// periodLengths has the usual length of each kind of period, by which limits are compared.
var periodLengths = [...]int64{
	CalendarHour: OneHour, CalendarDay: OneDay, CalendarWeek: 7 * OneDay, CalendarMonth: 31 * OneDay, CalendarYear: 366 * OneDay,
	billingPeriod: 31 * OneDay,
}

// next returns the first start of a period after wall. Both are readings of a clock
// that is never set, written as if it showed UTC.
func (c Calendar) next(wall int64) int64 {
	t := time.UnixMicro(wall).UTC()
	year, month, date := t.Date()
	switch c {
	case CalendarHour:
		return t.Truncate(time.Hour).UnixMicro() + OneHour
	case CalendarDay:
		date++
	case CalendarWeek:
		date += 7 - int(t.Weekday()+6)%7
	case CalendarMonth:
		month, date = month+1, 1
	default:
		year, month, date = year+1, time.January, 1
	}
	return time.Date(year, month, date, 0, 0, 0, 0, time.UTC).UnixMicro()
}

// zoneAt returns the offset from UTC at a time, and a span around it in which that holds.
func (l *Limit) zoneAt(at int64) (offset, from, until int64) {
	t := time.UnixMicro(at).In(cmp.Or(l.Location, time.UTC))
	_, seconds := t.Zone()
	start, end := t.ZoneBounds()
	switch until = end.UnixMicro(); {
	case end.IsZero():
		until = MaxExact
	case until <= at: // past a zone's table, ZoneBounds ends a leap year a day early
		until = at - at%OneDay + OneDay
	}
	return int64(seconds) * OneSecond, start.UnixMicro(), until
}

// periodEnd returns the first time after at when the zone's clocks reach or skip the
// start of a period. It does not use time.Date, which guesses at such times.
func (l *Limit) periodEnd(at int64) int64 {
	offset, from, until := l.zoneAt(at)
	wall := at + offset
	if l.Calendar != CalendarHour && at-from < OneDay { // clocks that went back over midnight do not reopen the day
		before, _, _ := l.zoneAt(from - 1)
		wall = max(wall, from-1+before)
	}
	target := l.Calendar.next(wall)
	for target-offset >= until {
		at = until
		if offset, _, until = l.zoneAt(at); l.Calendar == CalendarHour {
			target = min(target, l.Calendar.next(at+offset-1))
		}
	}
	return max(target-offset, at)
}

// periodStart returns when the period that holds at began.
func (l *Limit) periodStart(at int64) int64 {
	start := at - 3*periodLengths[l.Calendar] // no period is as long
	for end := l.periodEnd(start); end <= at; end = l.periodEnd(start) {
		start = end
	}
	return start
}
