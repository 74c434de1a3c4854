package clientip

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/protoguard/protoguard/internal/transport/relay"
)

// Find returns the caller's address as the header reports it for a call from peer.
// It returns false if peer is no proxy, or reports nothing.
func (p Proxies) Find(peer netip.Addr, header string, md relay.Metadata) (client netip.Addr, found bool) {
	if !p.Trusts(peer) {
		return client, false
	}
	lines := md(header)
	if header != ForwardedFor && md.FromGateway() {
		return p.behindGateway(header, lines, md), true
	}
	return p.Client(peer, header, lines), len(lines) > 0
}

// behindGateway believes the header only if the gateway's own peer is a proxy too.
// That peer is the last hop in x-forwarded-for.
func (p Proxies) behindGateway(header string, lines []string, md relay.Metadata) netip.Addr {
	_, peer, _ := LastHop(ForwardedFor, strings.Join(md(ForwardedFor), ","))
	relayed := md(relay.Prefix + header)
	// The header has also come under its own name. Either the gateway's header matcher has passed on
	// what may be a forgery, or a caller poses as a gateway and a real proxy has added the header.
	// The two cannot be told apart, so the call has an address only if both readings agree.
	if len(lines) > 0 && (!p.Trusts(peer) || !slices.Equal(relayed, []string{strings.Join(lines, ", ")})) {
		return netip.Addr{}
	}
	return p.Client(peer, header, relayed)
}
