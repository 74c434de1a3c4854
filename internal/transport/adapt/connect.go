package adapt

import (
	"context"
	"slices"
	"strings"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/transport/httpapi"
)

// In a record's header, these list the fields from which the handler removed what
// interceptors further out had set. No transport sends these names.
const (
	replacedHeaders  = ":replaced-headers"
	replacedTrailers = ":replaced-trailers"
)

// A ConnectCall is the [engine.Transport] of one call to a Connect handler.
type ConnectCall struct {
	Request
	Engine  *engine.Engine
	Version ConnectVersion
	// Protocol is "connect", "grpc" or "grpcweb".
	Protocol                        string
	ResponseHeader, ResponseTrailer Fields

	streaming bool
}

// Unary runs handler under the rules of m. The engine's Reply gets the metadata that
// handler has set on the call, beside any that it returns.
func (c *ConnectCall) Unary(ctx context.Context, t engine.Transport, m *engine.Method, request any, handler func(ctx context.Context, record bool) engine.Reply) (any, error) {
	if err := CheckKey(m, c.Fields.Values(httpapi.KeyHeader)); err != nil {
		return nil, c.Convert(err)
	}
	response, err := m.Unary(ctx, t, request, func(ctx context.Context, record bool) engine.Reply {
		var header, trailer map[string][]string
		if record { // interceptors further out run again for a replay, so theirs is not kept
			header, trailer = snapshot(c.ResponseHeader), snapshot(c.ResponseTrailer)
		}
		r := handler(ctx, record)
		if record {
			var removed [2][]string
			r.Header, removed[0] = since(header, c.ResponseHeader, r.Header)
			r.Trailer, removed[1] = since(trailer, c.ResponseTrailer, r.Trailer)
			r.Header[replacedHeaders], r.Header[replacedTrailers] = removed[0], removed[1]
		}
		r.Err = c.asSent(r.Err)
		if hidden, ok := r.Err.(*sentError); ok { //nolint:errorlint // asSent returns it bare
			r.Sent = hidden.sent
		}
		return r
	})
	return response, c.Convert(err)
}

// Stream runs handler under the rules of m.
func (c *ConnectCall) Stream(ctx context.Context, m *engine.Method, conn engine.Conn, handler func(*engine.Stream) error) error {
	c.streaming = true
	return c.Convert(m.Stream(ctx, c, conn, func(s *engine.Stream) error {
		if quotas := m.ReportedQuotas(s.Context()); len(quotas) > 0 { // headers leave with the first message
			c.setHeaders(engine.Reply{}, quotas)
		}
		return c.asSent(handler(s))
	}))
}

func snapshot(f Fields) map[string][]string {
	copied := map[string][]string{}
	for name, values := range f.All() {
		copied[name] = slices.Clone(values)
	}
	return copied
}

// since returns what has been added to f, followed by more, as metadata. It also
// names the fields that have lost values.
func since(before map[string][]string, f Fields, more map[string][]string) (md map[string][]string, replaced []string) {
	md = map[string][]string{}
	for name, values := range f.All() {
		added, _ := httpapi.Added(before[name], values)
		httpapi.AddMetadata(md, name, added)
	}
	for name, values := range more {
		md[name] = append(md[name], values...)
	}
	for name, values := range before {
		if _, lost := httpapi.Added(values, f.Values(name)); lost {
			replaced = append(replaced, strings.ToLower(name))
		}
	}
	return md, replaced
}

// Rejected implements [engine.Transport].
func (c *ConnectCall) Rejected(_ context.Context, r engine.Reply) {
	for _, name := range r.Header[replacedHeaders] {
		c.ResponseHeader.Del(name)
	}
	for _, name := range r.Header[replacedTrailers] {
		c.ResponseTrailer.Del(name)
	}
	httpapi.AddFields(c.ResponseHeader, r.Header)
	httpapi.AddFields(c.ResponseTrailer, r.Trailer)
}

// Report writes gRPC's trailers wherever the outcome travels in trailers: in gRPC,
// in gRPC-Web and at the end of a stream. The Connect protocol gets HTTP's headers.
func (c *ConnectCall) Report(ctx context.Context, r engine.Reply, quotas []rate.Quota) {
	c.setHeaders(r, quotas)
	if c.streaming || !c.plainHTTP() {
		Metadata(r, quotas, c.ResponseTrailer.Set)
	}
	if !c.plainHTTP() && r.Refusal != nil && r.Err != nil && len(c.ResponseTrailer.Values(PushbackTrailer)) == 0 {
		c.ResponseTrailer.Set(PushbackTrailer, Pushback(ctx, r.Refusal.RetryAfter))
	}
}

func (c *ConnectCall) plainHTTP() bool { return c.Protocol != "grpc" && c.Protocol != "grpcweb" }

func (c *ConnectCall) setHeaders(r engine.Reply, quotas []rate.Quota) {
	if !c.plainHTTP() {
		return
	}
	if c.streaming && r.Refusal != nil { // the quotas of its opening are out of date
		for _, name := range httpapi.Fields {
			c.ResponseHeader.Del(name)
		}
	}
	for name, values := range Headers(r, quotas) {
		c.ResponseHeader.Set(name, values[0])
	}
}
