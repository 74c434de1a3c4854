package policy

import (
	"regexp"
	"strings"
	"time"

	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/ground/duration"
	"github.com/protoguard/protoguard/internal/ground/zone"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

var calendarPeriods = map[protoguardv1.Calendar]string{
	protoguardv1.Calendar_CALENDAR_HOUR:  duration.Hour,
	protoguardv1.Calendar_CALENDAR_DAY:   duration.Day,
	protoguardv1.Calendar_CALENDAR_WEEK:  duration.Week,
	protoguardv1.Calendar_CALENDAR_MONTH: duration.Month,
	protoguardv1.Calendar_CALENDAR_YEAR:  duration.Year,
}

// periodFields returns the names of those that are set.
func periodFields(option *protoguardv1.Limit) (names []string) {
	if option.GetPer() != "" {
		names = append(names, "per")
	}
	if option.GetCalendar() != protoguardv1.Calendar_CALENDAR_UNSPECIFIED {
		names = append(names, "calendar")
	}
	if option.GetResetsAt() != "" {
		names = append(names, "resets_at")
	}
	return names
}

// period compiles into l what says when its room comes back.
func (c *ruleCompiler) period(field string, option *protoguardv1.Limit, l *Limit) {
	switch set := periodFields(option); {
	case len(set) == 0:
		c.mistake(field+".per", "is required, unless the limit has calendar or resets_at")
	case len(set) > 1:
		c.mistake(field+"."+set[1], "set only one of %s: a rule can have a limit for each", strings.Join(set, " and "))
	case set[0] == "calendar":
		var err error
		l.Period = calendarPeriods[option.GetCalendar()]
		if l.Location, err = zone.Load(option.GetTimeZone()); err != nil {
			c.mistake(field+".time_zone", "%v", err)
		}
	case option.GetTimeZone() != "":
		c.mistake(field+".time_zone", "has no effect with %s: it is for a limit with calendar", set[0])
	case set[0] == "resets_at":
		l.Period, l.ResetsAt, l.resetsAt = duration.Billing, option.GetResetsAt(), c.resetsAt(field+".resets_at", option.GetResetsAt())
	default:
		l.Per = c.per(field+".per", option.GetPer())
	}
}

// These find a month or a year in a text that is no duration: "1 month", "1M", "yearly".
var (
	monthUnit = regexp.MustCompile(`(^|[\d\s])(M\b|(?i:mo|mth|quarter))`)
	yearUnit  = regexp.MustCompile(`(?i)(^|[\d\s])(y|annual)`)
)

func (c *ruleCompiler) per(field, text string) time.Duration {
	const hint = "%v; or replace per with calendar: %v, or with resets_at for each customer's own billing period"
	switch _, err := duration.Parse(text); {
	case err != nil && monthUnit.MatchString(text):
		c.mistake(field, hint, err, protoguardv1.Calendar_CALENDAR_MONTH)
	case err != nil && yearUnit.MatchString(text):
		c.mistake(field, hint, err, protoguardv1.Calendar_CALENDAR_YEAR)
	default:
		return c.duration(field, text, 0, time.Millisecond, maxDuration)
	}
	return 0
}

func (c *ruleCompiler) resetsAt(field, text string) *expr.Expression {
	e := c.expression(field, text, expr.Time)
	if e != nil {
		if err := e.CheckTime(); err != nil {
			c.mistake(field, "%v", err)
		}
	}
	return e
}
