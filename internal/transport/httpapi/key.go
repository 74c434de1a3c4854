// Package httpapi holds the conventions that every HTTP transport follows: the
// IETF drafts on Idempotency-Key and RateLimit, status codes, and how gRPC's
// metadata reads as HTTP fields. A gateway links it, so it imports no engine.
package httpapi

import (
	"errors"
	"strings"
)

// KeyHeader carries the idempotency key. It is in lower case, as in rules and in gRPC.
const KeyHeader = "idempotency-key"

var (
	errKeyRepeated = errors.New("the Idempotency-Key header is repeated, or is a list: send one key, in double quotes if it has a comma")
	errKeyNotASCII = errors.New("the Idempotency-Key header may hold only printable ASCII")
	errKeyQuotes   = errors.New(`the Idempotency-Key header is malformed: send the key bare, or in double quotes with \" and \\ as the only escapes`)
)

// ParseKey returns the key in the lines of an Idempotency-Key header, or "" if there
// are none. The draft asks for a structured field's String, and most clients send the bare text.
func ParseKey(lines []string) (string, error) {
	if len(lines) == 0 {
		return "", nil
	}
	text := strings.Trim(lines[0], " \t")
	switch {
	case len(lines) > 1:
		return "", errKeyRepeated
	case strings.ContainsFunc(text, Unprintable):
		return "", errKeyNotASCII
	case strings.HasPrefix(text, `"`):
		return unquote(text)
	case strings.Contains(text, ","): // a proxy may have joined two lines
		return "", errKeyRepeated
	case strings.Contains(text, `"`):
		return "", errKeyQuotes
	}
	return text, nil
}

// unquote reads a String (RFC 9651, section 4.2.5), and ignores its parameters.
func unquote(text string) (string, error) {
	var key strings.Builder
	for i := 1; i < len(text); i++ {
		switch text[i] {
		case '"':
			if rest := text[i+1:]; strings.Contains(rest, ",") {
				return "", errKeyRepeated
			} else if rest != "" && rest[0] != ';' {
				return "", errKeyQuotes
			}
			return key.String(), nil
		case '\\':
			if i++; i == len(text) || text[i] != '"' && text[i] != '\\' {
				return "", errKeyQuotes
			}
		}
		key.WriteByte(text[i])
	}
	return "", errKeyQuotes
}

// Unprintable reports whether c is barred from a structured field's String, and from gRPC's text metadata.
func Unprintable(c rune) bool { return c < ' ' || c > '~' }
