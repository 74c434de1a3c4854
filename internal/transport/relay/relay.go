// Package relay is how adapter/gateway tells a guarded server of an HTTP request's
// headers. Any caller can send the same metadata, so none of it may give a caller
// more than it has without.
package relay

import (
	"slices"
	"strings"
)

const (
	// Mark is the metadata that a gateway adds to every call. It lists the names of
	// the request's headers, with commas between them.
	Mark = "protoguard-http"
	// Prefix is what grpc-gateway puts before the names of HTTP's standard headers. Under
	// it, a header cannot be taken for metadata that the gateway's own code vouches for.
	Prefix = "grpcgateway-"
)

// CallerHeaders are the headers that a gateway passes on under [Prefix]. Any caller may write
// these anyway, so it gains nothing by sending the prefixed name itself. It would gain for a
// header that a proxy sets or strips, so all other headers must come under their own names.
var CallerHeaders = []string{"x-api-key", "x-request-id", "cookie", "user-agent", "origin", "referer", "accept-language"}

// Metadata returns a call's values for a name in lower case.
type Metadata func(name string) []string

// FromGateway reports whether the call says that it came through a gateway.
func (md Metadata) FromGateway() bool { return len(md(Mark)) > 0 }

// Header returns the values of a header, however the call came. Metadata of the very
// name wins, except for user-agent, where it describes the gateway.
func (md Metadata) Header(name string) []string {
	values := md(name)
	if (len(values) == 0 || name == "user-agent") && slices.Contains(CallerHeaders, name) && md.FromGateway() {
		return md(Prefix + name)
	}
	return values
}

// Dropped returns one of names that a gateway received and did not pass on, or "".
func (md Metadata) Dropped(names []string) string {
	for _, list := range md(Mark) {
		for name := range strings.SplitSeq(list, ",") {
			if slices.Contains(names, name) && len(md.Header(name)) == 0 {
				return name
			}
		}
	}
	return ""
}
