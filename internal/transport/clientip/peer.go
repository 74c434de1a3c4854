package clientip

import (
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/protoguard/protoguard/internal/ground/ipaddr"
)

// Local stands for a peer on this machine that has no IP address: one on a Unix
// socket, or in this process. Its zone keeps it apart from every [ipaddr.Canonical] address.
var Local = netip.IPv6Loopback().WithZone("local")

// localHop is how a proxy reports such a peer. The spelling is nginx's.
const localHop = "unix:"

// inProcess holds the names that net.Pipe, bufconn and their like give to their networks and addresses.
var inProcess = []string{"pipe", "bufconn", "inproc", "memory"}

// Of returns the peer of a connection with this remote address. It is zero for a
// network that has no IP addresses and may reach other machines.
func Of(addr net.Addr) netip.Addr {
	switch addr := addr.(type) {
	case nil:
		return netip.Addr{}
	case *net.TCPAddr:
		return ipaddr.Canonical(addr.AddrPort().Addr())
	case *net.UnixAddr:
		return Local
	}
	if slices.Contains(inProcess, addr.Network()) {
		return Local
	}
	return OfText(addr.String())
}

// OfText is [Of] for an HTTP request's RemoteAddr. On a Unix socket that is "@", a
// path or empty, and it is empty for a request that was made in this process.
func OfText(remoteAddr string) netip.Addr {
	if remoteAddr == "" || strings.HasPrefix(remoteAddr, "@") || strings.HasPrefix(remoteAddr, "/") || slices.Contains(inProcess, remoteAddr) {
		return Local
	}
	return Parse(remoteAddr)
}

// Hop returns what a proxy appends to x-forwarded-for for its peer.
func Hop(peer netip.Addr) string {
	switch {
	case peer == Local:
		return localHop
	case peer.IsValid():
		return peer.String()
	}
	return "unknown"
}
