package engine

import (
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/expr"
)

// keepArrival saves the inputs that expressions will read after the handler, which may change its
// request and, over HTTP, its headers. sharesRequest is false if the handler gets a copy of the
// request anyway.
func (c *call) keepArrival(sharesRequest bool) {
	if !c.method.holds {
		return
	}
	needsRequest := false
	for _, ch := range [...]*charge{&c.admitted, c.afterRead, c.reserved} {
		if !ch.granted() {
			continue
		}
		for _, l := range ch.limits {
			// on_reject is given the request, and runs after the handler if a Spend was refused.
			needsRequest = c.keep(&l.ReadLate) || l.Metered && l.OnReject != "" || needsRequest
		}
	}
	if c.claim != nil {
		// on_reject also runs after the handler if its commit has failed.
		needsRequest = c.keep(&c.method.storeIfInputs) || c.method.inTx && c.method.Idempotency.OnReject != "" || needsRequest
	}
	if needsRequest && sharesRequest {
		c.request = proto.Clone(c.request)
	}
}

// keep saves the inputs other than the request, and reports whether that is needed too.
func (c *call) keep(in *expr.Inputs) (needsRequest bool) {
	if in.ClientIP {
		c.ClientIP()
	}
	if in.User {
		c.User()
	}
	for _, name := range in.Headers {
		c.caller.headers = append(c.caller.headers, variable{name: name, value: c.Header(name)})
	}
	return in.Request || slices.ContainsFunc(in.Vars, func(name string) bool { return !c.caller.hasVar(name) })
}

// hasVar reports whether a variable is computed, so that its function has no more use for the request.
func (c *caller) hasVar(name string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.ContainsFunc(c.vars, func(v variable) bool { return v.name == name })
}
