// Package ipaddr gives an IP address one spelling, and the text under which its caller is counted.
package ipaddr

import (
	"net/netip"
)

var (
	nat64      = netip.MustParsePrefix("64:ff9b::/96")    // RFC 6052
	localNAT64 = netip.MustParsePrefix("64:ff9b:1::/48")  // RFC 8215
	translated = netip.MustParsePrefix("::ffff:0:0:0/96") // RFC 2765
	compatible = netip.MustParsePrefix("::/96")           // RFC 4291
	sixToFour  = netip.MustParsePrefix("2002::/16")       // RFC 3056
	teredo     = netip.MustParsePrefix("2001::/32")       // RFC 4380
)

// Canonical gives every spelling of one address the same value.
func Canonical(addr netip.Addr) netip.Addr {
	return addr.Unmap().WithZone("")
}

// AppendKey appends the text under which a caller is counted: an IPv4 address,
// or the network of an IPv6 address, of which a subscriber controls every host.
//
// It is not for deciding whom to trust. An allowlist or a list of proxies means
// the addresses that it names, and not a tunnel's claim to one of them.
func AppendKey(b []byte, addr netip.Addr, ipv6Bits int) []byte {
	addr = Canonical(addr)
	if !addr.Is6() {
		return addr.AppendTo(b)
	}
	if v4, ok := embeddedIPv4(addr); ok {
		return v4.AppendTo(b)
	}
	// A local translator may put the IPv4 address in any of several places. It
	// chooses all the bits itself, so the whole address stands for one caller.
	if localNAT64.Contains(addr) {
		return addr.AppendTo(b)
	}
	return AppendNetwork(b, addr, ipv6Bits)
}

// AppendNetwork appends an IPv4 address, or the network of any IPv6 address.
func AppendNetwork(b []byte, addr netip.Addr, ipv6Bits int) []byte {
	if addr = Canonical(addr); !addr.Is6() || ipv6Bits == addr.BitLen() {
		return addr.AppendTo(b)
	}
	return netip.PrefixFrom(addr, ipv6Bits).Masked().AppendTo(b)
}

// embeddedIPv4 returns the IPv4 address to which replies to addr are delivered.
// Only a reserved prefix vouches for that. ISATAP has none: it lies in the host's
// half of an ordinary address, where a caller can write anything.
func embeddedIPv4(addr netip.Addr) (_ netip.Addr, ok bool) {
	b := addr.As16()
	var v4 netip.Addr
	switch {
	case nat64.Contains(addr), translated.Contains(addr), compatible.Contains(addr):
		return netip.AddrFrom4([4]byte(b[12:])), b[12] != 0 // not :: or ::1
	case sixToFour.Contains(addr):
		v4 = netip.AddrFrom4([4]byte(b[2:6]))
	case teredo.Contains(addr): // the client's address; the server's, before it, is its choice
		v4 = netip.AddrFrom4([4]byte{^b[12], ^b[13], ^b[14], ^b[15]})
	}
	// A tunnel ends at a public address, so it must not share a private one's counter.
	return v4, v4.IsGlobalUnicast() && !v4.IsPrivate()
}
