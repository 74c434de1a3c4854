package adapt

import (
	"context"
	"crypto/tls"
	"slices"
	"strings"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/answer"
)

// Services name their credentials as they like, so a header counts as one if its name contains one
// of these words. A header that is wrongly counted only withholds a replay. One that is wrongly
// left out gives the replay to a stranger.
var (
	credentialWords = []string{
		"account", "assertion", "auth", "cert", "cookie", "credential", "identity", "jwt", "key",
		"oidc", "password", "principal", "secret", "session", "tenant", "token", "user",
	}
	// Headers with these words are no credentials: they differ between one caller's attempts, or
	// doors.
	otherWords = []string{"authority", "captcha", "idempotency", "user-agent"}
)

func isCredential(name string) bool {
	has := func(word string) bool { return strings.Contains(name, word) }
	return slices.ContainsFunc(credentialWords, has) && !slices.ContainsFunc(otherWords, has)
}

// Credentials implements [engine.Callers]. They have one form, whichever door they came through.
func (*Callers) Credentials(ctx context.Context, caller engine.Caller) (c answer.Credentials) {
	// Metadata that middleware has put in ctx hides an HTTP request's headers, so read the caller
	// both with and without ctx.
	for _, from := range []context.Context{ctx, context.Background()} {
		md, _ := metadata.FromIncomingContext(caller.WithHeaders(from)) //nolint:contextcheck // see above
		for name, values := range md {
			if name = strings.TrimPrefix(name, "grpcgateway-"); !isCredential(name) {
				continue
			}
			for _, value := range values {
				if name == "cookie" { // HTTP/2 may split the header, and HTTP/1 may not
					c.Cookies = appendNamed(c.Cookies, name, strings.Split(value, ";")...)
				} else {
					c.Others = appendNamed(c.Others, name, value)
				}
			}
		}
	}
	if state := connectionOf(ctx, caller); state != nil && len(state.PeerCertificates) > 0 {
		c.Others = append(c.Others, string(state.PeerCertificates[0].Raw))
	}
	slices.Sort(c.Cookies)
	slices.Sort(c.Others)
	c.Cookies, c.Others = slices.Compact(c.Cookies), slices.Compact(c.Others)
	return c
}

// connectionOf returns the state of the caller's TLS connection, or nil.
func connectionOf(ctx context.Context, caller engine.Caller) *tls.ConnectionState {
	for _, c := range []engine.Caller{caller, engine.CallerOf(ctx)} {
		if r, ok := c.(interface{ Connection() *tls.ConnectionState }); ok {
			return r.Connection()
		}
	}
	if p, ok := peer.FromContext(ctx); ok {
		if info, ok := p.AuthInfo.(credentials.TLSInfo); ok {
			return &info.State
		}
	}
	return nil
}

func appendNamed(list []string, name string, values ...string) []string {
	for _, value := range values {
		if value = strings.TrimSpace(value); value != "" {
			list = append(list, name+": "+value)
		}
	}
	return list
}
