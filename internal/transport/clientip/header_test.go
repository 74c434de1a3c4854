package clientip_test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/protoguard/protoguard/internal/transport/clientip"
)

func TestForwarded(t *testing.T) {
	const peer, client = "10.0.0.1", "198.51.100.1"
	for lines, want := range map[string]string{
		"for=198.51.100.1": client,
		`by=203.0.113.9; FOR="198.51.100.1:80";proto=https`:  client,
		`for="[2001:DB8::1]:4711"`:                           "2001:db8::1",
		"for=203.0.113.9, for=198.51.100.1\nfor=10.0.0.2,":   client,
		`for="203.0.113.9, for=198.51.100.1`:                 client,
		`for=198.51.100.1;host="a,for=203.0.113.9;b"`:        client,
		`for=198.51.100.1;host="a\";for=203.0.113.9;b=\"\\"`: client,
		"for=203.0.113.9, for=_hidden":                       peer,
		"for=203.0.113.9, proto=https":                       peer,
		"203.0.113.9":                                        peer,
	} {
		if got := proxies(t).Client(netip.MustParseAddr(peer), clientip.Forwarded, strings.Split(lines, "\n")); got.String() != want {
			t.Errorf("%s: got %v, want %s", lines, got, want)
		}
	}
}

func FuzzForwarded(f *testing.F) {
	for _, seed := range []string{"", `"`, `for="\`, `for=10.0.0.2;a="`} {
		f.Add(seed)
	}
	p, caller := proxies(f), netip.MustParseAddr("2001:db8::1")
	f.Fuzz(func(t *testing.T, invented string) {
		line := invented + ", " + clientip.Line(clientip.Forwarded, caller)
		if got := p.Client(netip.MustParseAddr("10.0.0.1"), clientip.Forwarded, []string{line}); got != caller {
			t.Errorf("text left of the proxy's own hop made the caller %v", got)
		}
	})
}
