package clientip_test

import (
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/protoguard/protoguard/internal/transport/clientip"
)

func proxies(t testing.TB) clientip.Proxies {
	t.Helper()
	p, err := clientip.NewProxies([]netip.Prefix{
		netip.MustParsePrefix("10.0.0.0/8"),
		netip.MustParsePrefix("::ffff:172.16.0.0/108"),
		netip.MustParsePrefix("fd00::/8"),
	})
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestClient(t *testing.T) {
	for _, tc := range []struct{ name, peer, lines, want string }{
		{"no header", "10.0.0.1", "", "10.0.0.1"},
		{"untrusted peer", "192.0.2.1", "198.51.100.1", "192.0.2.1"},
		{"one hop", "10.0.0.1", "198.51.100.1", "198.51.100.1"},
		{"invented hops", "10.0.0.1", "203.0.113.9, 198.51.100.1, 10.0.0.2", "198.51.100.1"},
		{"invented line", "10.0.0.1", "203.0.113.9\n198.51.100.1", "198.51.100.1"},
		{"across lines", "10.0.0.1", "198.51.100.1\n\n10.0.0.3,fd00::1", "198.51.100.1"},
		{"proxies alone", "10.0.0.1", "10.0.0.3, 10.0.0.2", "10.0.0.3"},
		{"mapped prefix", "172.16.0.1", "198.51.100.1", "198.51.100.1"},
		{"mapped hops", "10.0.0.1", "::ffff:198.51.100.1, ::FFFF:10.0.0.2", "198.51.100.1"},
		{"port", "10.0.0.1", "198.51.100.1:4711", "198.51.100.1"},
		{"IPv6 with port", "10.0.0.1", "[2001:DB8::1]:4711", "2001:db8::1"},
		{"brackets", "10.0.0.1", "[2001:db8::1]", "2001:db8::1"},
		{"zone", "10.0.0.1", "fe80::1%eth0", "fe80::1"},
		{"spaces and gaps", "10.0.0.1", " 198.51.100.1\t, ,,", "198.51.100.1"},
		{"unreadable hop", "10.0.0.1", "203.0.113.9, unknown, 10.0.0.2", "10.0.0.2"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			got := proxies(t).Client(netip.MustParseAddr(tc.peer), clientip.ForwardedFor, strings.Split(tc.lines, "\n"))
			if got.String() != tc.want {
				t.Errorf("got %v, want %s", got, tc.want)
			}
		})
	}
}

func TestOf(t *testing.T) {
	for addr, want := range map[net.Addr]string{
		&net.TCPAddr{IP: net.ParseIP("192.0.2.1"), Port: 1}:             "192.0.2.1",
		&net.TCPAddr{IP: net.ParseIP("fe80::1"), Zone: "eth0", Port: 1}: "fe80::1",
		&net.UDPAddr{IP: net.ParseIP("2001:db8::1"), Port: 1}:           "2001:db8::1",
		&net.UnixAddr{Name: "192.0.2.1"}:                                clientip.Local.String(),
		nil:                                                             "invalid IP",
	} {
		if got := clientip.Of(addr).String(); got != want {
			t.Errorf("Of(%v) = %s, want %s", addr, got, want)
		}
	}
}

func TestInvalidPrefix(t *testing.T) {
	if _, err := clientip.NewProxies([]netip.Prefix{{}}); err == nil {
		t.Error("the zero prefix was accepted")
	}
}

func FuzzClient(f *testing.F) {
	for _, seed := range []string{"", "10.0.0.2, 192.0.2.1", "[::1]:1,,", "[", "::ffff:10.0.0.1%z"} {
		f.Add(seed, seed)
	}
	p := proxies(f)
	proxy, caller := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("198.51.100.1")
	f.Fuzz(func(t *testing.T, first, second string) {
		if got := p.Client(proxy, clientip.ForwardedFor, []string{first, second}); !got.IsValid() || got.Is4In6() || got.Zone() != "" && got != clientip.Local {
			t.Errorf("%v is not a canonical address", got)
		}
		if got := p.Client(proxy, clientip.ForwardedFor, []string{first, second + ", " + caller.String()}); got != caller {
			t.Errorf("text left of the proxy's own hop made the caller %v", got)
		}
		if got := p.Client(caller, clientip.ForwardedFor, []string{first, second}); got != caller {
			t.Errorf("an untrusted peer passed for %v", got)
		}
	})
}
