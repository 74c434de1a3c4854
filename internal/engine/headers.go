package engine

import (
	"fmt"

	"google.golang.org/genproto/googleapis/rpc/code"

	"github.com/protoguard/protoguard/internal/transport/relay"
)

// headers returns the values of a request header, also of one that a gateway has renamed.
func (c *call) headers(name string) []string { return relay.Metadata(c.metadata).Header(name) }

func (c *call) metadata(name string) []string { return c.transport.Header(c.Context, name) }

// checkHeaders ends a call that has lost, at a gateway, a header which its rules read.
// They would take all such callers for one, or find no idempotency key.
func (c *call) checkHeaders() error {
	if len(c.method.Headers) == 0 {
		return nil
	}
	name := relay.Metadata(c.metadata).Dropped(c.method.Headers)
	if name == "" {
		return nil
	}
	return c.newError(code.Code_FAILED_PRECONDITION, fmt.Sprintf("a rule reads the header %[1]s, which the gateway did not pass on: "+
		"its value must be printable ASCII, and the gateway needs gateway.WithHeaders(%[1]q)", name))
}
