// Package adapt holds what the transports have in common: reading the caller of an
// HTTP request, writing a reply's metadata, and all that Connect's two versions share.
package adapt

import (
	"context"
	"crypto/tls"
	"iter"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/transport/clientip"
	"github.com/protoguard/protoguard/internal/transport/httpapi"
)

// Fields are the headers or the trailers of an HTTP message.
type Fields interface {
	Values(name string) []string
	Add(name, value string)
	Set(name, value string)
	Del(name string)
	All() iter.Seq2[string, []string]
}

// Header makes [Fields] of an [http.Header].
type Header http.Header

// Values implements [Fields].
func (h Header) Values(name string) []string { return http.Header(h).Values(name) }

// Add implements [Fields].
func (h Header) Add(name, value string) { http.Header(h).Add(name, value) }

// Set implements [Fields].
func (h Header) Set(name, value string) { http.Header(h).Set(name, value) }

// Del implements [Fields].
func (h Header) Del(name string) { http.Header(h).Del(name) }

// All implements [Fields].
func (h Header) All() iter.Seq2[string, []string] { return maps.All(h) }

// A Request is the [engine.Caller] of an HTTP request. Rules read it as they would
// the same call over gRPC, so that both reach the same keys.
type Request struct {
	RemoteAddr, Host string
	Fields           Fields
	// TLS is nil without TLS, and where the transport does not tell.
	TLS *tls.ConnectionState
}

// Connection returns TLS, for [Callers.Credentials].
func (r *Request) Connection() *tls.ConnectionState { return r.TLS }

// Addr implements [engine.Caller].
func (r *Request) Addr(context.Context) (peer, resolved netip.Addr) {
	return clientip.OfText(r.RemoteAddr), resolved
}

// PeerHeader implements [engine.Caller].
func (r *Request) PeerHeader(_ context.Context, name string) []string { return r.Fields.Values(name) }

// Header implements [engine.Caller].
func (r *Request) Header(_ context.Context, name string) []string {
	if name == ":authority" {
		return []string{r.Host}
	}
	values := r.Fields.Values(name)
	if name == httpapi.KeyHeader {
		if key, err := httpapi.ParseKey(values); err == nil && len(values) > 0 {
			return []string{key}
		}
	}
	return httpapi.Decode(name, values)
}

// WithHeaders implements [engine.Caller] with gRPC's incoming metadata. It leaves any
// that middleware has put there, which may be verified where the headers are not.
func (r *Request) WithHeaders(ctx context.Context) context.Context {
	if _, ok := metadata.FromIncomingContext(ctx); ok {
		return ctx
	}
	return metadata.NewIncomingContext(ctx, r.Metadata(ctx))
}

// Metadata returns all the headers, as [Request.Header] reads them.
func (r *Request) Metadata(ctx context.Context) metadata.MD {
	md := metadata.MD{}
	if r.Host != "" {
		md.Set(":authority", r.Host)
	}
	for name := range r.Fields.All() {
		name = strings.ToLower(name)
		md.Set(name, r.Header(ctx, name)...)
	}
	return md
}

// CheckKey returns an error for the caller if the lines of Idempotency-Key are
// malformed, and m takes its key from them.
func CheckKey(m *engine.Method, lines []string) error {
	_, err := httpapi.ParseKey(lines)
	if err == nil || m.Idempotency == nil || !slices.ContainsFunc(m.Idempotency.KeySource, readsKeyHeader) {
		return nil
	}
	return status.Error(codes.InvalidArgument, err.Error())
}

func readsKeyHeader(expression string) bool {
	return strings.Contains(strings.ToLower(expression), httpapi.KeyHeader)
}
