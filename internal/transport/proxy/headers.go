package proxy

import (
	"context"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/locking"
	"github.com/protoguard/protoguard/internal/transport/clientip"
)

// What the upstream is told. Only the proxy writes headers with this prefix.
const (
	ownPrefix     = "protoguard-"
	userHeader    = ownPrefix + "user"
	keyHeader     = ownPrefix + "idempotency-key"
	attemptHeader = ownPrefix + "idempotency-attempt"
	tokensHeader  = ownPrefix + "lock-tokens"
	quotaHeader   = ownPrefix + "remaining"
	// userAgentHeader has the caller's user-agent, which grpc-go replaces with its own.
	userAgentHeader = ownPrefix + "user-agent"
	// noEffectTrailer, with "true", is how the upstream says that its error has changed nothing.
	noEffectTrailer = ownPrefix + "no-effect"
)

func (c *call) peer() netip.Addr {
	if p, ok := peer.FromContext(c.caller.Context()); ok {
		return clientip.Of(p.Addr)
	}
	return netip.Addr{}
}

// dropForgeries removes the headers that the upstream must be able to believe.
func (c *call) dropForgeries() {
	for name := range c.header {
		if strings.HasPrefix(name, ownPrefix) || strings.HasPrefix(name, "protoguard_") { // some frameworks read _ as -
			delete(c.header, name)
		}
	}
	if config := &c.proxy.config; config.UserHeader != "" && !config.TrustedProxies.Trusts(c.peer()) {
		delete(c.header, config.UserHeader)
	}
}

// checkUnambiguous refuses a call that the rules and the upstream might read differently. A rule
// reads the first value of a header, and servers take the first, the last or all.
func (c *call) checkUnambiguous() error {
	for _, name := range c.route.Headers {
		values := c.header[name]
		if name == "cookie" || name == clientip.ForwardedFor { // proxies send these in several lines
			continue
		}
		if slices.ContainsFunc(values, func(value string) bool { return value != values[0] || !sendable(name, value) }) {
			return status.Errorf(codes.InvalidArgument, "the header %s must have a single value, in printable ASCII", name)
		}
	}
	decodes := c.route.readsFirst || c.route.readsResponses
	if name := c.codecName(); decodes && name != "" && name != "proto" || len(c.header["content-type"]) > 1 {
		return status.Error(codes.Unimplemented, "the rules of this method need the content type application/grpc+proto")
	}
	return nil
}

// sendable reports whether gRPC allows a header. It lets a server drop any other.
func sendable(name, value string) bool {
	badInName := func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < '0' || r > '9') && r != '-' && r != '_' && r != '.'
	}
	badInValue := func(r rune) bool { return r < ' ' || r > '~' }
	return !strings.ContainsFunc(strings.TrimPrefix(name, ":"), badInName) &&
		(strings.HasSuffix(name, "-bin") || !strings.ContainsFunc(value, badInValue))
}

func dropUnsendable(md metadata.MD) {
	for name, values := range md {
		if kept := slices.DeleteFunc(values, func(value string) bool { return !sendable(name, value) }); len(kept) == 0 {
			delete(md, name)
		} else if len(kept) < len(values) {
			md[name] = kept
		}
	}
}

// upstreamHeader returns the metadata to forward. ctx is the handler's.
func (c *call) upstreamHeader(ctx context.Context) metadata.MD {
	md := c.header
	delete(md, "grpc-accept-encoding") // it is for one hop
	// One line, for servers that read only one. A caller's unsendable bytes must not take with
	// them the address that a proxy has appended.
	hops := strings.Join(append(md[clientip.ForwardedFor], clientip.Hop(c.peer())), ", ")
	md[clientip.ForwardedFor] = []string{strings.Map(printable, hops)}
	if agent := md["user-agent"]; agent != nil {
		md[userAgentHeader] = agent
	}
	dropUnsendable(md)
	if c.route != nil {
		c.addGuardHeaders(ctx, md)
	}
	return md
}

func printable(r rune) rune {
	if r < ' ' || r > '~' {
		return '?'
	}
	return r
}

// addGuardHeaders adds what a handler in Go would read from ctx.
func (c *call) addGuardHeaders(ctx context.Context, md metadata.MD) {
	if c.identity.user != "" {
		md[userHeader] = []string{escape(c.identity.user)}
	}
	if attempt := claims.Attempt(ctx); attempt > 0 {
		md[keyHeader], md[attemptHeader] = []string{escape(claims.Key(ctx))}, []string{strconv.Itoa(attempt)}
	}
	var tokens, remaining, rules []string
	locking.EachToken(ctx, func(name, label string, token int64) {
		if c.route.locksEach(name) {
			name += "/" + label
		}
		tokens = append(tokens, escape(name)+"="+strconv.FormatInt(token, 10))
	})
	for _, q := range engine.Quotas(ctx, nil) { // a rule's tightest limit comes first
		if !slices.Contains(rules, q.Rule) {
			rules, remaining = append(rules, q.Rule), append(remaining, escape(q.Rule)+"="+strconv.FormatInt(q.Remaining, 10))
		}
	}
	if tokens != nil {
		md[tokensHeader] = []string{strings.Join(tokens, "&")}
	}
	if remaining != nil {
		md[quotaHeader] = []string{strings.Join(remaining, "&")}
	}
}

// escape encodes text so that decoders of paths and of queries both read it.
func escape(text string) string { return strings.ReplaceAll(url.QueryEscape(text), "+", "%20") }

// forCaller removes from the upstream's header or trailer what belongs to that hop alone.
func forCaller(md metadata.MD) metadata.MD {
	delete(md, "content-type")
	delete(md, "grpc-accept-encoding")
	delete(md, noEffectTrailer)
	dropUnsendable(md)
	return md
}
