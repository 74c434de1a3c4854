package clientip

import (
	"net/netip"
	"strings"
)

// The headers that have a standard, in lower case. Any other is read like [ForwardedFor].
const (
	ForwardedFor = "x-forwarded-for"
	Forwarded    = "forwarded" // RFC 7239
)

// LastHop cuts the right-most hop off a line of the header. The hop has no
// address if it is unreadable, and found is false if it is blank.
func LastHop(header, line string) (rest string, addr netip.Addr, found bool) {
	rest, hop := cutLast(line, ',')
	if hop == "" {
		return rest, addr, false
	}
	if header == Forwarded {
		hop = forParameter(hop)
	}
	if hop == localHop {
		return rest, Local, true
	}
	return rest, Parse(hop), true
}

// Line returns a line of the header that has addr as its only hop.
func Line(header string, addr netip.Addr) string {
	switch {
	case header != Forwarded:
		return Hop(addr)
	case addr.Is6() && addr != Local:
		return `for="[` + addr.String() + `]"`
	}
	return `for="` + Hop(addr) + `"`
}

// forParameter returns the value of "for" in an element of Forwarded.
func forParameter(element string) string {
	for element != "" {
		var pair string
		element, pair = cutLast(element, ';')
		if name, value, _ := strings.Cut(pair, "="); strings.EqualFold(strings.TrimSpace(name), "for") {
			return strings.Trim(value, `" `)
		}
	}
	return ""
}

// cutLast cuts text at the last separator outside double quotes. It reads from the
// right, so a quote that a caller has left open cannot hide what a proxy appended.
func cutLast(text string, separator byte) (rest, last string) {
	quoted := false
	for i := len(text) - 1; i >= 0; i-- {
		switch {
		case text[i] == separator && !quoted:
			return text[:i], strings.TrimSpace(text[i+1:])
		case text[i] == '"' && (!quoted || i == 0 || text[i-1] != '\\'):
			quoted = !quoted
		}
	}
	return "", strings.TrimSpace(text)
}
