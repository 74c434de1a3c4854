package gateway

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/grpc/metadata"

	"github.com/protoguard/protoguard/internal/transport/clientip"
	"github.com/protoguard/protoguard/internal/transport/httpapi"
	"github.com/protoguard/protoguard/internal/transport/relay"
)

// WithHeaders passes these headers on as metadata of the same name. Name those that
// rules, WithUser and WithVar read, unless [Options] passes them already. Callers can
// write them, so name none that your server takes on the gateway's word.
//
// It is the mux's incoming header matcher. If you have your own, let that pass them
// instead. It panics if a name is not that of a header.
func WithHeaders(names ...string) runtime.ServeMuxOption {
	passed := map[string]bool{}
	for _, name := range names {
		name = strings.ToLower(strings.TrimSpace(name))
		if !isMetadataName(name) {
			panic(fmt.Sprintf("gateway.WithHeaders: gRPC cannot carry a header named %q", name))
		}
		passed[name] = name != "authorization" // which the gateway always passes, and would repeat
	}
	return runtime.WithIncomingHeaderMatcher(func(name string) (string, bool) {
		if passed[strings.ToLower(name)] {
			return name, true
		}
		return runtime.DefaultHeaderMatcher(name)
	})
}

func isMetadataName(name string) bool {
	return httpguts.ValidHeaderFieldName(name) && !strings.ContainsAny(name, "!#$%&'*+^`|~") && !httpapi.PerResponse(name)
}

// headerMetadata returns what a guarded server needs of a request's headers.
func headerMetadata(r *http.Request) metadata.MD {
	md := metadata.Pairs(clientip.ForwardedFor, forwardedFor(r))
	names := make([]string, 0, len(r.Header))
	for name, lines := range r.Header {
		if name = strings.ToLower(name); len(lines) == 0 || !isMetadataName(name) {
			continue
		}
		if name == httpapi.KeyHeader { // not listed, since Guard.Do hides the key on purpose
			key, _ := httpapi.ParseKey(lines) // checkKey has seen them
			md.Set(name, key)
			continue
		}
		names = append(names, name)
		switch {
		case slices.Contains(relay.CallerHeaders, name):
			if !slices.ContainsFunc(lines, hasUnprintable) {
				md.Set(relay.Prefix+name, lines...)
			}
		case name != clientip.ForwardedFor && endsInAddress(name, lines): // the server may take client_ip from it
			md.Set(relay.Prefix+name, printable(lines))
		}
	}
	md.Set(relay.Mark, strings.Join(names, ","))
	return md
}

func endsInAddress(name string, lines []string) bool {
	_, addr, _ := clientip.LastHop(name, lines[len(lines)-1])
	return addr.IsValid()
}

// forwardedFor keeps every hop, and always ends with the gateway's own peer. Left to
// itself, the gateway drops a line in which a caller has put an unprintable byte, with
// the hop that a load balancer added to it, and appends no peer that lacks a port.
func forwardedFor(r *http.Request) string {
	return printable(slices.Concat(r.Header.Values(clientip.ForwardedFor), []string{clientip.Hop(clientip.OfText(r.RemoteAddr))}))
}

func hasUnprintable(line string) bool { return strings.ContainsFunc(line, httpapi.Unprintable) }

// printable joins the lines of a list into one that gRPC can carry.
func printable(lines []string) string {
	return strings.Map(func(c rune) rune {
		switch {
		case c == '\t':
			return ' '
		case httpapi.Unprintable(c):
			return '?'
		}
		return c
	}, strings.Join(lines, ", "))
}
