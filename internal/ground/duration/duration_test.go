package duration_test

import (
	"strings"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/ground/duration"
)

func TestParse(t *testing.T) {
	const day = 24 * time.Hour
	for text, want := range map[string]time.Duration{
		"0s": 0, "250ms": 250 * time.Millisecond, "250MS": 250 * time.Millisecond, "5µs": 5 * time.Microsecond,
		"90 sec": 90 * time.Second, ".5s": time.Second / 2, "15m": 15 * time.Minute, "15 MIN": 15 * time.Minute,
		" 1 h ": time.Hour, "1.5h": 90 * time.Minute, "1h30m": 90 * time.Minute, "1 Hour 30 minutes": 90 * time.Minute,
		"1D": day, "0.1d": 144 * time.Minute, "2w": 14 * day, "3660 days": 3660 * day,
	} {
		if got, err := duration.Parse(text); got != want || err != nil {
			t.Errorf("%q: got %v, %v; want %v", text, got, err, want)
		}
		if got, err := duration.Parse(duration.Format(want)); got != want || err != nil {
			t.Errorf("%v is written as %q", want, duration.Format(want))
		}
	}
}

func TestFormatWritesWhatPeopleDo(t *testing.T) {
	for _, text := range []string{"250ms", "1m30s", "1h", "1d", "1d12h", "7d", "30d", "365d"} {
		if d, err := duration.Parse(text); err != nil || duration.Format(d) != text {
			t.Errorf("%q is written as %q: %v", text, duration.Format(d), err)
		}
	}
}

func TestRefusals(t *testing.T) {
	for text, want := range map[string]string{
		"": "not a duration", " ": "not a duration", "h": "not a duration", "PT1H": "not a duration",
		"1,5h": "not a duration", "1 000ms": "not a duration", "1:30": "not a duration", "1h-5m": "not a duration",
		"0": "lacks a unit", "60": `write "60s"`, "1h30": "lacks a unit",
		"15M": "minutes or months", "1mo": "no fixed length", "1 year": "no fixed length",
		"-1s": "negative", "3 fortnights": `unknown unit "fortnights"`, "99999999w": "too long",
		strings.Repeat("1s", 51): "at most 100 characters",
	} {
		if _, err := duration.Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}
