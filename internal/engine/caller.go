package engine

import (
	"cmp"
	"net/netip"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/transport/clientip"
)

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
	if values := c.headers(name); len(values) > 0 {
		return values[0]
	}
	return ""
}

func (c *call) ClientIP() netip.Addr {
	c.caller.mu.Lock()
	defer c.caller.mu.Unlock()
	if !c.caller.hasIP {
		c.caller.ip, c.caller.hasIP = c.findClientIP(), true
	}
	return c.caller.ip
}

// findClientIP prefers its own reading of the header to middleware's. realip
// sees only the header's first line: the one that a caller can write.
func (c *call) findClientIP() netip.Addr {
	peer, resolved := c.transport.Addr(c.Context)
	if peer != clientip.Local {
		peer = clientip.Canonical(peer)
	}
	e := c.method.engine
	addr, found := e.config.Proxies.Find(peer, e.ClientIPHeader(), func(name string) []string {
		return c.transport.PeerHeader(c.Context, name)
	})
	if !found {
		addr = cmp.Or(clientip.Canonical(resolved), peer)
	}
	if addr == clientip.Local { // not loopback, or an allowlist would take in all behind a proxy
		return netip.Addr{}
	}
	return addr
}

// ClientIPHeader returns the header in which proxies report a caller's address, in lower case.
func (e *Engine) ClientIPHeader() string {
	return cmp.Or(e.config.ClientIPHeader, clientip.ForwardedFor)
}

func (c *call) User() string {
	c.caller.mu.Lock()
	defer c.caller.mu.Unlock()
	if user := c.method.engine.config.User; user != nil && !c.caller.hasUser {
		c.caller.user, c.caller.hasUser = user(c.transport.WithHeaders(c.Context)), true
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
	c.caller.vars = append(c.caller.vars, variable{name, value, err})
	return value, err
}
