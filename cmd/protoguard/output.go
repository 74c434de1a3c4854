package main

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf16"

	"github.com/protoguard/protoguard/internal/ground/duration"
)

// report prints the result as JSON, or else has text print it.
func (s *session) report(result any, text func()) error {
	if !s.JSON {
		text()
		return nil
	}
	var encoded strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(result); err != nil {
		return err
	}
	// JSON leaves some of the characters that steer a terminal as they are.
	var safe strings.Builder
	for _, r := range encoded.String() {
		if r == '\n' || unicode.IsGraphic(r) {
			safe.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&safe, `\u%04x`, unit)
		}
	}
	_, err := fmt.Print(safe.String())
	return err
}

// say prints one line, whatever its arguments hold.
func say(format string, args ...any) { fmt.Println(escape(fmt.Sprintf(format, args...))) }

// escape spells out every character that could steer a terminal.
func escape(text string) string {
	var safe strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRuneToGraphic(r), "'"))
		}
	}
	return safe.String()
}

// withoutPasswords hides the URLs that an error may quote because they lack their flag.
func withoutPasswords(text string, args []string) string {
	for _, arg := range args {
		if _, rest, _ := strings.Cut(arg, "://"); strings.Contains(rest, "@") || strings.Contains(rest, "password=") {
			inQuotes := strconv.Quote(rest)
			text = strings.NewReplacer("://"+rest, "://***", "://"+inQuotes[1:len(inQuotes)-1], "://***").Replace(text)
		}
	}
	return text
}

// span rounds up, so that whoever waits that long has waited long enough.
func span(d time.Duration) string {
	unit := time.Second
	if d < time.Second {
		unit = time.Millisecond
	}
	return duration.Format((d + unit - 1).Truncate(unit))
}
