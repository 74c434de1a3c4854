package adapt

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/ground/ipaddr"
	"github.com/protoguard/protoguard/internal/transport/clientip"
	"github.com/protoguard/protoguard/internal/transport/relay"
)

// Callers is the [engine.Callers] of a server.
type Callers struct {
	Proxies clientip.Proxies
	// IPHeader is in lower case. Empty means x-forwarded-for.
	IPHeader string
}

// ClientIPHeader implements [engine.Callers].
func (s *Callers) ClientIPHeader() string { return cmp.Or(s.IPHeader, clientip.ForwardedFor) }

// ClientIP implements [engine.Callers]. It prefers its own reading of the header to that of
// middleware: realip sees only the header's first line, which is the one that a caller can write.
func (s *Callers) ClientIP(ctx context.Context, c engine.Caller) netip.Addr {
	peer, resolved := c.Addr(ctx)
	if peer != clientip.Local {
		peer = ipaddr.Canonical(peer)
	}
	addr, found := s.Proxies.Find(peer, s.ClientIPHeader(), func(name string) []string { return c.PeerHeader(ctx, name) })
	if !found {
		addr = cmp.Or(ipaddr.Canonical(resolved), peer)
	}
	if addr == clientip.Local { // as loopback, an allowlist would match everyone behind a local proxy
		return netip.Addr{}
	}
	return addr
}

// UnnamedProxy implements [engine.Callers]. A peer on the internet may send any header, so that says nothing.
func (s *Callers) UnnamedProxy(ctx context.Context, c engine.Caller) (string, bool) {
	peer, resolved := c.Addr(ctx)
	if peer != clientip.Local {
		peer = ipaddr.Canonical(peer)
	}
	near := peer.IsLoopback() || peer.IsPrivate()
	return clientip.Hop(peer), near && !resolved.IsValid() && !s.Proxies.Trusts(peer) && len(c.PeerHeader(ctx, s.ClientIPHeader())) > 0
}

// Header implements [engine.Callers].
func (*Callers) Header(ctx context.Context, c engine.Caller, name string) []string {
	return relay.Metadata(func(name string) []string { return c.Header(ctx, name) }).Header(name)
}

// CheckHeaders implements [engine.Callers].
func (*Callers) CheckHeaders(ctx context.Context, c engine.Caller, names []string) error {
	name := relay.Metadata(func(name string) []string { return c.Header(ctx, name) }).Dropped(names)
	if name == "" {
		return nil
	}
	return fmt.Errorf("a rule reads the header %[1]s, which the gateway did not pass on: "+
		"its value must be printable ASCII, and the gateway needs gateway.WithHeaders(%[1]q)", name)
}
