// Package clientip finds a caller's address behind trusted proxies.
package clientip

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/protoguard/protoguard/internal/ground/ipaddr"
)

// Proxies are the networks whose word on a caller's address is believed.
type Proxies []netip.Prefix

// NewProxies checks the prefixes, and unmaps those written as IPv4-mapped IPv6,
// which would otherwise match nothing.
func NewProxies(prefixes []netip.Prefix) (Proxies, error) {
	proxies := make(Proxies, len(prefixes))
	for i, p := range prefixes {
		if !p.IsValid() {
			return nil, fmt.Errorf("trusted proxy %d is not a valid prefix", i+1)
		}
		if p.Addr().Is4In6() && p.Bits() >= 96 {
			p = netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96)
		}
		proxies[i] = p
	}
	return proxies, nil
}

// Trusts reports whether addr is one of the proxies. [Local] is one if loopback is.
func (p Proxies) Trusts(addr netip.Addr) bool {
	if addr == Local {
		return p.Trusts(netip.AddrFrom4([4]byte{127, 0, 0, 1})) || p.Trusts(netip.IPv6Loopback())
	}
	return slices.ContainsFunc(p, func(prefix netip.Prefix) bool { return prefix.Contains(addr) })
}

// Client walks back from peer through all lines of the header, and returns
// the first address that is not a proxy. Whatever lies further left is the
// caller's own invention. An unreadable hop ends the walk at the proxy that
// reported it, so that nonsense never buys a fresh counter.
func (p Proxies) Client(peer netip.Addr, header string, lines []string) netip.Addr {
	client := peer
	for _, line := range slices.Backward(lines) {
		for line != "" {
			if !p.Trusts(client) {
				return client
			}
			rest, addr, found := LastHop(header, line)
			if line = rest; !found {
				continue
			}
			if !addr.IsValid() {
				return client
			}
			client = addr
		}
	}
	return client
}

// Parse reads an address with or without a port and brackets, or returns the zero Addr.
func Parse(text string) netip.Addr {
	if withPort, err := netip.ParseAddrPort(text); err == nil {
		return ipaddr.Canonical(withPort.Addr())
	}
	if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
		text = text[1 : len(text)-1]
	}
	addr, _ := netip.ParseAddr(text)
	return ipaddr.Canonical(addr)
}
