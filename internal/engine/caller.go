package engine

import (
	"context"
	"net/netip"
	"sync"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/engine/answer"
)

// A Caller is whoever made a call. Each method is given the call's context, so a transport that
// keeps its calls in their contexts needs only one Caller.
type Caller interface {
	// Addr returns the address of the connection's peer, and the client's if
	// middleware has resolved it. Either may be zero, and peer may be clientip.Local.
	Addr(ctx context.Context) (peer, resolved netip.Addr)
	// Header returns the values of a request header. The name is in lower case.
	Header(ctx context.Context, name string) []string
	// PeerHeader is Header for what proxies report. It never mixes in the headers
	// of a request that came from another peer than that of Addr.
	PeerHeader(ctx context.Context, name string) []string
	// WithHeaders returns the context for the functions behind user and vars. They
	// serve every transport, so they must find the headers in the same place on each.
	WithHeaders(ctx context.Context) context.Context
}

type callerKey struct{}

// WithCaller leaves c in a handler's context, for the rules that the handler peeks at or runs.
func WithCaller(ctx context.Context, c Caller) context.Context {
	return context.WithValue(ctx, callerKey{}, c)
}

// CallerOf returns the innermost Caller in ctx, or nil.
func CallerOf(ctx context.Context) Caller {
	c, _ := ctx.Value(callerKey{}).(Caller)
	return c
}

// Callers reads a [Caller] past the proxies and gateways that stand before the server.
// That takes knowledge of HTTP and gRPC, which the engine does not have.
type Callers interface {
	// ClientIP returns the address that rules see. It may be zero.
	ClientIP(ctx context.Context, c Caller) netip.Addr
	// ClientIPHeader returns the header in which proxies report that address, in lower case.
	ClientIPHeader() string
	// UnnamedProxy reports whether the peer looks like a proxy of the server's own, yet is not trusted.
	UnnamedProxy(ctx context.Context, c Caller) (peer string, _ bool)
	// Header returns the values of a request header, even if a gateway has renamed it.
	Header(ctx context.Context, c Caller, name string) []string
	// CheckHeaders fails if a gateway has dropped one of these headers. The caller sees the error's text.
	CheckHeaders(ctx context.Context, c Caller, names []string) error
	// Credentials returns what the caller has presented to say who it is.
	Credentials(ctx context.Context, c Caller) answer.Credentials
}

// Callers returns those of the Engine's [Config].
func (e *Engine) Callers() Callers { return e.config.Callers }

// A caller caches what expressions have read about who is calling.
type caller struct {
	// A stream may receive in one goroutine while it is settled in another.
	mu             sync.Mutex
	hasIP, hasUser bool
	ip             netip.Addr
	user           string
	vars           []variable
	// headers are as they arrived. They are set before the handler starts, and need no lock.
	headers []variable
}

type variable struct {
	name, value string
	err         error
}

func (c *call) Header(name string) string {
	for _, kept := range c.caller.headers {
		if kept.name == name {
			return kept.value
		}
	}
	if values := c.method.engine.config.Callers.Header(c.Context, c.transport, name); len(values) > 0 {
		return values[0]
	}
	return ""
}

func (c *call) ClientIP() netip.Addr {
	c.caller.mu.Lock()
	defer c.caller.mu.Unlock()
	if !c.caller.hasIP {
		c.caller.ip, c.caller.hasIP = c.method.engine.config.Callers.ClientIP(c.Context, c.transport), true
		c.suspectProxy()
	}
	return c.caller.ip
}

// suspectProxy warns once if all callers behind a proxy seem to count as one. To refuse their
// calls would let any neighbour stop the service with a header.
func (c *call) suspectProxy() {
	e := c.method.engine
	if !e.unnamedProxy.Open() {
		return
	}
	if peer, unnamed := e.config.Callers.UnnamedProxy(c.Context, c.transport); unnamed && e.unnamedProxy.Close() {
		e.config.Logger.WarnContext(c.Context, "protoguard: a peer reports its callers' addresses, but is not trusted, so they all count as one. "+
			"If it is your proxy or gateway, name it in WithTrustedProxies", "method", c.method.FullMethod, "peer", peer)
	}
}

// suspectOrder warns once if the guard seems to stand before authentication. Any call with a user disproves that.
func (c *call) suspectOrder() {
	e := c.method.engine
	switch {
	case !e.beforeAuthentication.Open():
	case c.caller.user != "":
		e.beforeAuthentication.Close()
	case len(e.config.Callers.Credentials(c.Context, c.transport).Others) > 0 && e.beforeAuthentication.Close():
		e.config.Logger.WarnContext(c.Context, "protoguard: a call has credentials, but WithUser finds no user, and all such calls count as one user. "+
			"Check that authentication runs before the guard", "method", c.method.FullMethod)
	}
}

func (c *call) User() string {
	c.caller.mu.Lock()
	defer c.caller.mu.Unlock()
	if user := c.method.engine.config.User; user != nil && !c.caller.hasUser {
		c.caller.user, c.caller.hasUser = user(c.transport.WithHeaders(c.Context)), true
		c.suspectOrder()
	}
	return c.caller.user
}

func (c *call) Var(name string) (string, error) { return c.varFor(name, c.request) }

func (c *call) varFor(name string, request proto.Message) (string, error) {
	c.caller.mu.Lock()
	defer c.caller.mu.Unlock()
	for _, v := range c.caller.vars {
		if v.name == name {
			return v.value, v.err
		}
	}
	if request == nil {
		request = c.method.input.New().Interface()
	}
	value, err := c.method.engine.config.Vars[name](c.transport.WithHeaders(c.Context), request)
	if c.caller.vars == nil {
		c.caller.vars = make([]variable, 0, len(c.method.Vars))
	}
	c.caller.vars = append(c.caller.vars, variable{name, value, err})
	return value, err
}

// checkHeaders ends the call if a gateway has dropped a header that its rules read.
// The rules would take all such callers for one, or find no idempotency key.
func (c *call) checkHeaders() error {
	if len(c.method.Headers) == 0 {
		return nil
	}
	if err := c.method.engine.config.Callers.CheckHeaders(c.Context, c.transport, c.method.Headers); err != nil {
		return c.newError(code.Code_FAILED_PRECONDITION, err.Error())
	}
	return nil
}

// newAnonymous reads the caller's credentials. Call it before the handler, which may remove them.
func (c *call) newAnonymous(req claims.Request) *answer.Anonymous {
	return answer.NewAnonymous(req.Name, req.Key, c.method.engine.config.Callers.Credentials(c.Context, c.transport))
}
