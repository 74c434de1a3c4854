// Package duration reads and writes durations the way people type them.
package duration

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/xhit/go-str2duration/v2"
)

const maxLength = 100

// term matches a number and its unit, if it has one.
var term = regexp.MustCompile(`^(\d+(?:\.\d+)?|\.\d+)\s*(\pL*)\s*`)

// Parse reads numbers with units, such as "1h30m", "1.5 h", "90 sec" or "1D".
// It refuses whatever has two readings: a bare number, a month, a capital M.
func Parse(text string) (time.Duration, error) {
	if len(text) > maxLength {
		return 0, fmt.Errorf("a duration has at most %d characters", maxLength)
	}
	plain, err := normalize(strings.TrimSpace(text))
	if err != nil {
		return 0, fmt.Errorf("%q %w", text, err)
	}
	d, err := str2duration.ParseDuration(plain)
	if err != nil {
		return 0, fmt.Errorf("%q is too long", text)
	}
	return d, nil
}

// Format writes d so that Parse reads it back: "1m30s", "1d", "30d". Nobody writes the last in weeks.
func Format(d time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case d < day:
		return str2duration.String(d)
	case d%day == 0:
		return fmt.Sprintf("%dd", int64(d/day))
	}
	return Format(d-d%day) + Format(d%day)
}

func normalize(rest string) (string, error) {
	if strings.HasPrefix(rest, "-") {
		return "", errors.New("is negative")
	}
	plain := ""
	for plain == "" || rest != "" {
		match := term.FindStringSubmatch(rest)
		if match == nil {
			return "", errors.New(`is not a duration such as "250ms", "90s", "1h30m" or "2d"`)
		}
		number, unit := match[1], match[2]
		rest = rest[len(match[0]):]
		if unit == "" && rest != "" {
			return "", errors.New(`is not a duration such as "250ms", "1.5s", "1h30m" or "2d"`)
		}
		short, err := shortUnit(number, unit)
		if err != nil {
			return "", err
		}
		plain += number + short
	}
	return plain, nil
}

func shortUnit(number, unit string) (string, error) {
	if unit == "M" {
		return "", fmt.Errorf(`could mean minutes or months: write "%sm" for minutes, or a number of days`, number)
	}
	switch strings.ToLower(unit) {
	case "":
		return "", fmt.Errorf(`lacks a unit: write "%ss" for seconds, or use ms, m, h, d or w`, number)
	case "ns", "nanosecond", "nanoseconds":
		return "ns", nil
	case "us", "µs", "μs", "microsecond", "microseconds":
		return "us", nil
	case "ms", "msec", "msecs", "milli", "millis", "millisecond", "milliseconds":
		return "ms", nil
	case "s", "sec", "secs", "second", "seconds":
		return "s", nil
	case "m", "min", "mins", "minute", "minutes":
		return "m", nil
	case "h", "hr", "hrs", "hour", "hours":
		return "h", nil
	case "d", "day", "days":
		return "d", nil
	case "w", "wk", "wks", "week", "weeks":
		return "w", nil
	case "mo", "mos", "mon", "month", "months", "y", "yr", "yrs", "year", "years":
		return "", errors.New(`has no fixed length: write it in days, such as "30d" or "365d"`)
	}
	return "", fmt.Errorf("has the unknown unit %q: use ms, s, m, h, d or w", unit)
}
