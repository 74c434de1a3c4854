package ipaddr_test

import (
	"net/netip"
	"testing"

	"github.com/protoguard/protoguard/internal/ground/ipaddr"
)

func TestAppendKey(t *testing.T) {
	for _, tc := range []struct {
		name, addr string
		bits       int
		want       string
	}{
		{"IPv4", "192.0.2.1", 8, "192.0.2.1"},
		{"mapped", "::ffff:192.0.2.1", 64, "192.0.2.1"},
		{"IPv6", "2001:db8::1", 64, "2001:db8::/64"},
		{"whole IPv6", "fe80::1%eth0", 128, "fe80::1"},
		{"NAT64", "64:ff9b::192.0.2.1", 64, "192.0.2.1"},
		{"NAT64 with a zone", "64:ff9b::192.0.2.1%eth0", 128, "192.0.2.1"},
		{"NAT64 in a private network", "64:ff9b::10.0.0.1", 64, "10.0.0.1"},
		{"beside NAT64", "64:ff9b::1:192.0.2.1", 64, "64:ff9b::/64"},
		{"local NAT64 of 96 bits", "64:ff9b:1::192.0.2.1", 64, "64:ff9b:1::c000:201"},
		{"local NAT64 of 48 bits", "64:ff9b:1:c000:2:100::", 48, "64:ff9b:1:c000:2:100::"},
		{"translated", "::ffff:0:192.0.2.1", 64, "192.0.2.1"},
		{"compatible", "::192.0.2.1", 64, "192.0.2.1"},
		{"loopback", "::1", 64, "::/64"},
		{"6to4", "2002:c000:201::1", 64, "192.0.2.1"},
		{"another subnet of 6to4", "2002:c000:201:ffff::198.51.100.7", 64, "192.0.2.1"},
		{"6to4 of a private address", "2002:a00:1::1", 64, "2002:a00:1::/64"},
		{"6to4 of loopback", "2002:7f00:1::1", 64, "2002:7f00:1::/64"},
		{"Teredo", "2001:0:cb00:7101:8000:63bf:3fff:fdfe", 64, "192.0.2.1"},
		{"another server and port of Teredo", "2001:0:c633:6407:0:1:3fff:fdfe", 64, "192.0.2.1"},
		{"Teredo of a private address", "2001:0:cb00:7101:0:1:f5ff:fffe", 64, "2001:0:cb00:7101::/64"},
		{"ISATAP", "2001:db8::200:5efe:192.0.2.1", 64, "2001:db8::/64"},
	} {
		if got := string(ipaddr.AppendKey(nil, netip.MustParseAddr(tc.addr), tc.bits)); got != tc.want {
			t.Errorf("%s: got %s, want %s", tc.name, got, tc.want)
		}
	}
	if got := ipaddr.AppendKey(nil, netip.Addr{}, 64); len(got) > 0 {
		t.Errorf("no address gives %q", got)
	}
}
