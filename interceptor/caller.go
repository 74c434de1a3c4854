package interceptor

import (
	"context"
	"maps"
	"net/http"
	"net/netip"

	"google.golang.org/grpc/metadata"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/ground/ipaddr"
	"github.com/protoguard/protoguard/internal/transport/adapt"
	"github.com/protoguard/protoguard/internal/transport/httpapi"
)

// A Caller tells [Guard.Do] and [Guard.Peek] what a server would read from a request.
// Inside another call's handler, what it leaves out is taken from that call, except
// for the idempotency key.
type Caller struct {
	// Addr is client_ip. If it is a trusted proxy, x-forwarded-for in Header is followed,
	// or the header of [WithClientIPHeader].
	Addr netip.Addr
	// Header is what rules, and the functions of WithUser and WithVar, read as metadata.
	// Names may be in any case, and values are as in HTTP, so an [http.Header] will do.
	Header map[string][]string
	// IdempotencyKey is metadata["idempotency-key"], as it stands. It overrides that of Header.
	IdempotencyKey string
}

// ContextWithCaller returns a context that carries c.
func ContextWithCaller(ctx context.Context, c Caller) context.Context {
	given := &givenCaller{outer: callerOf(ctx), addr: ipaddr.Canonical(c.Addr), key: c.IdempotencyKey}
	header := http.Header{}
	for name, values := range c.Header {
		for _, value := range values {
			header.Add(name, value)
		}
	}
	given.request = adapt.Request{Host: header.Get(":authority"), Fields: adapt.Header(header)}
	if outer, ok := given.outer.(*givenCaller); ok && given.key == "" && len(header.Values(httpapi.KeyHeader)) == 0 {
		given.key, header[http.CanonicalHeaderKey(httpapi.KeyHeader)] = outer.key, outer.keyLines() // given to the same Do
	}
	return engine.WithCaller(ctx, given)
}

// callerOf returns the caller of the innermost call or [Caller] in ctx.
func callerOf(ctx context.Context) engine.Caller {
	if c := engine.CallerOf(ctx); c != nil {
		return c
	}
	return transport{}
}

// A givenCaller is a [Caller], laid over the caller that its context had.
type givenCaller struct {
	outer   engine.Caller
	addr    netip.Addr
	key     string
	request adapt.Request
}

// keyLines returns the Idempotency-Key header, unless the key overrides it.
func (c *givenCaller) keyLines() []string {
	if c.key != "" {
		return nil
	}
	return c.request.Fields.Values(httpapi.KeyHeader)
}

func (c *givenCaller) Addr(ctx context.Context) (peer, resolved netip.Addr) {
	if c.addr.IsValid() {
		return c.addr, resolved
	}
	return c.outer.Addr(ctx)
}

func (c *givenCaller) Header(ctx context.Context, name string) []string {
	switch {
	case name == httpapi.KeyHeader && c.key != "":
		return []string{c.key}
	case name == httpapi.KeyHeader, name == "x-forwarded-for" && c.addr.IsValid(), len(c.request.Fields.Values(name)) > 0:
		return c.request.Header(ctx, name)
	}
	return c.outer.Header(ctx, name)
}

func (c *givenCaller) PeerHeader(ctx context.Context, name string) []string {
	if c.addr.IsValid() {
		return c.request.PeerHeader(ctx, name)
	}
	return c.outer.PeerHeader(ctx, name)
}

func (c *givenCaller) WithHeaders(ctx context.Context) context.Context {
	ctx = c.outer.WithHeaders(ctx)
	outer, _ := metadata.FromIncomingContext(ctx)
	md := metadata.Join(outer) // never nil
	maps.Copy(md, c.request.Metadata(ctx))
	if md.Delete(httpapi.KeyHeader); c.key != "" || len(c.keyLines()) > 0 {
		md.Set(httpapi.KeyHeader, c.Header(ctx, httpapi.KeyHeader)...)
	}
	return metadata.NewIncomingContext(ctx, md)
}

// keyless is a caller without its idempotency key. A key stands for one piece of work. If Do
// inherited it, a handler's second Do would get the first one's answer.
type keyless struct{ engine.Caller }

func (c keyless) Header(ctx context.Context, name string) []string {
	if name == httpapi.KeyHeader {
		return nil
	}
	return c.Caller.Header(ctx, name)
}

func (c keyless) WithHeaders(ctx context.Context) context.Context {
	ctx = c.Caller.WithHeaders(ctx)
	md, _ := metadata.FromIncomingContext(ctx) // a copy
	md.Delete(httpapi.KeyHeader)
	return metadata.NewIncomingContext(ctx, md)
}
