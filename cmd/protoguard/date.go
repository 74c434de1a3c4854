package main

import (
	"fmt"
	"regexp"
	"strings"
	"time"
)

// A date is a year, a month, a day or a moment, as it was typed. Unless it has
// an offset, it means a time only together with a zone.
type date struct{ text, layout string }

// dateLayouts has no order of day and month that could be read in two ways.
var dateLayouts = func() []string {
	layouts := []string{"2006", "2006-1", "January 2006", "Jan 2006", "2006-1-2", "2 January 2006", "2 Jan 2006", "January 2, 2006", "Jan 2, 2006"}
	for _, clock := range []string{"15:04", "15:04:05"} {
		for _, offset := range []string{"", "Z07:00", "Z0700", "Z07", " Z07:00", " Z0700", " Z07"} {
			layouts = append(layouts, "2006-1-2 "+clock+offset)
		}
	}
	return layouts
}()

var (
	yearFirst  = regexp.MustCompile(`^(\d{4})[/.](\d\d?)(?:[/.](\d\d?))?`)
	beforeHour = regexp.MustCompile(`(\d)T(\d)`)
)

func (d *date) UnmarshalText(typed []byte) error {
	text := strings.ToUpper(strings.Join(strings.Fields(string(typed)), " "))
	text = yearFirst.ReplaceAllStringFunc(text, strings.NewReplacer("/", "-", ".", "-").Replace)
	text = beforeHour.ReplaceAllString(strings.Replace(text, "UTC", "Z", 1), "$1 $2")
	for _, layout := range dateLayouts {
		if t, err := time.Parse(layout, text); err == nil && t.Year() >= 1970 {
			*d = date{text, layout}
			return nil
		}
	}
	return fmt.Errorf("%q is not a date with the year first, such as 2027-03, 2027-03-15 or 2027-03-15T09:30:00+01:00", typed)
}

func (d date) given() bool   { return d.layout != "" }
func (d date) hasTime() bool { return strings.Contains(d.layout, "15") }
func (d date) hasDay() bool  { return strings.Contains(strings.Replace(d.layout, "2006", "", 1), "2") }

// start is zero for a date that was not given.
func (d date) start(zone *time.Location) time.Time {
	if !d.given() {
		return time.Time{}
	}
	t, _ := time.ParseInLocation(d.layout, d.text, zone) // it has been parsed before
	return t
}

// periods returns the bounds of a ledger.Query for the periods whose last moment lies in a
// year, a month or a day. A moment stands for the periods that end in that second.
func (d date) periods(zone *time.Location) (from, until time.Time) {
	switch from = d.start(zone); {
	case !d.given():
		return from, from
	case d.hasTime():
		from = from.Truncate(time.Second).Add(-time.Microsecond)
		return from, from.Add(time.Second)
	case d.hasDay():
		return from, from.AddDate(0, 0, 1)
	case d.layout == "2006":
		return from, from.AddDate(1, 0, 0)
	}
	return from, from.AddDate(0, 1, 0)
}
