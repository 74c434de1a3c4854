package interceptor

import (
	"net/netip"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/protoguard/protoguard/internal/transport/clientip"
)

// WithTrustedProxies names the networks of your own proxies. For a call from one
// of them, client_ip is the right-most address in x-forwarded-for that lies
// outside them all. From other peers the header is ignored. A peer on a Unix socket
// or in this process is trusted if 127.0.0.1 or ::1 is.
//
// A rule that reads client_ip needs this option, since all callers behind a proxy
// that is not named would count as one. Pass no networks if callers connect directly.
func WithTrustedProxies(prefixes ...netip.Prefix) Option {
	return func(c *config) {
		proxies, err := clientip.NewProxies(prefixes)
		c.require(err == nil, "WithTrustedProxies: %w", err)
		c.callers.Proxies = append(c.callers.Proxies, proxies...)
		c.proxiesNamed = true
	}
}

// WithClientIPHeader takes client_ip from this header in place of x-forwarded-for:
// "Forwarded" (RFC 7239), or one that holds an address or a list of them, such as
// "CF-Connecting-IP" or "X-Real-IP". It is believed only from the peers of
// [WithTrustedProxies], which must set it or append to it on every request.
func WithClientIPHeader(name string) Option {
	return func(c *config) {
		header := strings.ToLower(strings.TrimSpace(name))
		if c.require(httpguts.ValidHeaderFieldName(header), `WithClientIPHeader: %q is not a header's name, such as "X-Real-IP"`, name) {
			c.require(c.callers.IPHeader == "" || c.callers.IPHeader == header,
				"WithClientIPHeader: both %q and %q are given: keep the one that your proxy writes", c.callers.IPHeader, header)
			c.callers.IPHeader = header
		}
	}
}

// WithIPv6Prefix sets how many leading bits of an IPv6 client_ip count in a key.
// The default is 64, since one subscriber has at least that whole network.
func WithIPv6Prefix(bits int) Option {
	return func(c *config) {
		if c.require(bits >= 1 && bits <= 128, "WithIPv6Prefix: %d is not between 1 and 128", bits) {
			c.ipv6Prefix = bits
		}
	}
}

// checkAddressOptions looks at what shows only once all options are known.
func (c *config) checkAddressOptions() {
	c.require(c.callers.IPHeader == "" || len(c.callers.Proxies) > 0,
		"WithClientIPHeader: no peer is trusted to send %s: name the networks of the proxies that set it in WithTrustedProxies", c.callers.IPHeader)
}
