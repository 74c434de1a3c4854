package journal

import (
	"database/sql"
	"encoding/hex"
	"encoding/json"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

const escapeMark = "\uFFFD"

// escape returns s as text that PostgreSQL can hold. A NUL or a byte that is not UTF-8 becomes U+FFFD
// and two hexadecimal digits. So does text that already looks like that, so that no two values merge.
func escape(s string) string {
	if !strings.ContainsRune(s, utf8.RuneError) && strings.IndexByte(s, 0) < 0 {
		return s
	}
	var out []byte
	for s != "" {
		r, size := utf8.DecodeRuneInString(s)
		if _, mimics := escaped(s); r == 0 || r == utf8.RuneError && size == 1 || mimics {
			for i := range size {
				out = hex.AppendEncode(append(out, escapeMark...), []byte{s[i]})
			}
		} else {
			out = append(out, s[:size]...)
		}
		s = s[size:]
	}
	return string(out)
}

// escaped returns the byte whose escape s begins with.
func escaped(s string) (b byte, ok bool) {
	rest, marked := strings.CutPrefix(s, escapeMark)
	if !marked || len(rest) < 2 {
		return 0, false
	}
	n, err := strconv.ParseUint(rest[:2], 16, 8)
	return byte(n), err == nil
}

func unescape(s string) string {
	if !strings.Contains(s, escapeMark) {
		return s
	}
	var out []byte
	for s != "" {
		if b, ok := escaped(s); ok {
			out, s = append(out, b), s[len(escapeMark)+2:]
		} else {
			out, s = append(out, s[0]), s[1:]
		}
	}
	return string(out)
}

// An array builds PostgreSQL's text form of an array, since database/sql has no other that every driver takes.
type array struct{ buf []byte }

func (a *array) String() string { return "{" + string(a.buf) + "}" }

func (a *array) next() []byte {
	if len(a.buf) == 0 {
		return a.buf
	}
	return append(a.buf, ',')
}

// literal adds text that needs no escape.
func (a *array) literal(s string) {
	buf := append(a.next(), '"')
	for i := range len(s) {
		if s[i] == '"' || s[i] == '\\' {
			buf = append(buf, '\\')
		}
		buf = append(buf, s[i])
	}
	buf = append(buf, '"')
	a.buf = buf
}

func (a *array) text(s string)  { a.literal(escape(s)) }
func (a *array) number(n int64) { a.buf = strconv.AppendInt(a.next(), n, 10) }
func (a *array) bytes(b []byte) { a.buf = hex.AppendEncode(append(a.next(), `\\x`...), b) }

// time adds NULL for zero.
func (a *array) time(micros int64) {
	if micros <= 0 {
		a.buf = append(a.next(), "NULL"...)
		return
	}
	a.buf = time.UnixMicro(micros).UTC().AppendFormat(a.next(), "2006-01-02T15:04:05.999999Z")
}

func textArray(values []string) string {
	var a array
	for _, value := range values {
		a.text(value)
	}
	return a.String()
}

func labelsJSON(labels map[string]string) string {
	if len(labels) == 0 {
		return "{}"
	}
	safe := make(map[string]string, len(labels))
	for name, value := range labels {
		safe[escape(name)] = escape(value)
	}
	text, _ := json.Marshal(safe) // strings always can be
	return string(text)
}

// timestamp is NULL for zero.
func timestamp(micros int64) sql.NullTime {
	return sql.NullTime{Time: time.UnixMicro(micros).UTC(), Valid: micros > 0}
}

func micros(t sql.NullTime) int64 {
	if !t.Valid {
		return 0
	}
	return t.Time.UnixMicro()
}
