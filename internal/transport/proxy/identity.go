package proxy

import (
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	identityv1 "github.com/protoguard/protoguard/proto/protoguard/identity/v1"
)

// An identity is who is calling.
type identity struct {
	user string
	vars map[string]string
}

type identityKey struct{}

// User is the function for interceptor.WithUser.
func User(ctx context.Context) string { return ctx.Value(identityKey{}).(*identity).user }

// Var returns the function for interceptor.WithVar.
func Var(name string) func(context.Context, proto.Message) (string, error) {
	return func(ctx context.Context, _ proto.Message) (string, error) {
		value, ok := ctx.Value(identityKey{}).(*identity).vars[name]
		if !ok {
			return "", fmt.Errorf("the answer of IdentityService has no var %q", name)
		}
		return value, nil
	}
}

// identify comes before all rules, as authentication does in a Go server. A caller
// that it refuses can thus neither get a replay nor use up what is another's.
func (c *call) identify(ctx context.Context) error {
	p := c.proxy
	if p.identity == nil {
		users := c.header[p.config.UserHeader] // none, unless from a trusted proxy
		if len(users) > 1 {                    // that proxy has added its value to the caller's
			return p.telemetry.refused(ctx, "ambiguous_request", status.Errorf(codes.InvalidArgument, "the header %s must have a single value", p.config.UserHeader))
		}
		c.identity.user = strings.TrimSpace(first(users))
		c.forwarding.Unverified = c.identity.user == ""
		return nil
	}
	answer, err := p.identity.ask(ctx, c.identifyRequest(ctx))
	if err != nil {
		return err
	}
	if refusal := answer.GetRefusal(); refusal != nil {
		code := codes.Code(refusal.GetCode())
		if code == codes.OK || code > codes.Unauthenticated {
			code = codes.Unauthenticated
		}
		return p.telemetry.refused(ctx, "identity_refused", status.Error(code, cmp.Or(refusal.GetMessage(), "the caller was refused")))
	}
	c.identity = identity{answer.GetUser(), answer.GetVars()}
	return nil
}

func (c *call) identifyRequest(ctx context.Context) *identityv1.IdentifyRequest {
	req := &identityv1.IdentifyRequest{Method: c.path, Headers: make(map[string]string, len(c.header))}
	for name, values := range c.header {
		// The service must judge what the upstream will get.
		values = slices.DeleteFunc(slices.Clone(values), func(value string) bool { return !sendable(name, value) })
		separator := ", "
		if name == "cookie" {
			separator = "; "
		} else if strings.HasSuffix(name, "-bin") {
			for i, value := range values {
				values[i] = base64.StdEncoding.EncodeToString([]byte(value))
			}
		}
		if len(values) > 0 {
			req.Headers[name] = strings.Join(values, separator)
		}
	}
	if addr := c.proxy.guard.Engine.Callers().ClientIP(ctx, peerOf{c}); addr.IsValid() {
		req.ClientIp = addr.String()
	}
	if p, ok := peer.FromContext(ctx); ok {
		if info, ok := p.AuthInfo.(credentials.TLSInfo); ok && len(info.State.VerifiedChains) > 0 {
			req.ClientCertificate = info.State.VerifiedChains[0][0].Raw
		}
	}
	return req
}

// peerOf is a call as an [engine.Caller], with the headers that the rules see.
type peerOf struct{ call *call }

func (p peerOf) Addr(context.Context) (peer, resolved netip.Addr) { return p.call.peer(), resolved }
func (peerOf) WithHeaders(ctx context.Context) context.Context    { return ctx }

func (p peerOf) PeerHeader(ctx context.Context, name string) []string { return p.Header(ctx, name) }

func (peerOf) Header(ctx context.Context, name string) []string {
	return metadata.ValueFromIncomingContext(ctx, name)
}

// An identityClient asks an IdentityService, unless it remembers the answer.
type identityClient struct {
	conn      watched
	timeout   time.Duration
	cache     *identityCache
	telemetry *telemetry
	// checked says that the service has passed check, and has shown no mistake since.
	checked atomic.Bool
}

func newIdentityClient(server Server, timeout time.Duration, t *telemetry) (*identityClient, error) {
	conn, err := server.Dial()
	if err != nil {
		return nil, err
	}
	conn.Connect()
	return &identityClient{conn: watched{ClientConn: conn}, timeout: timeout, cache: newIdentityCache(maxIdentities), telemetry: t}, nil
}

func (i *identityClient) ask(ctx context.Context, req *identityv1.IdentifyRequest) (*identityv1.IdentifyResponse, error) {
	asked := time.Now()
	if answer := i.cache.get(req, asked); answer != nil {
		i.telemetry.identified(ctx, "cached")
		return answer, nil
	}
	answer, err := i.call(ctx, req)
	if err != nil && ctx.Err() != nil {
		return nil, status.FromContextError(ctx.Err()).Err()
	} else if err != nil {
		if mistake := setupMistake(err); mistake != nil {
			err = mistake
			i.checked.Store(false)
		}
		i.telemetry.identityFailed(ctx, err)
		return nil, status.Error(codes.Unavailable, "the caller could not be identified")
	}
	i.cache.put(req, answer, asked)
	i.telemetry.identified(ctx, "answered")
	return answer, nil
}

func (i *identityClient) call(ctx context.Context, req *identityv1.IdentifyRequest) (*identityv1.IdentifyResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, i.timeout)
	defer cancel()
	return identityv1.NewIdentityServiceClient(i.conn.ClientConn).Identify(ctx, req)
}

// check asks about a call of method without headers, until the service has answered once.
func (i *identityClient) check(ctx context.Context, method string) error {
	if i.checked.Load() {
		return nil
	}
	_, err := i.call(ctx, &identityv1.IdentifyRequest{Method: method})
	code, mistake := status.Code(err), setupMistake(err)
	i.checked.Store(mistake == nil && code != codes.Unavailable && code != codes.DeadlineExceeded && code != codes.Canceled)
	return mistake
}

// setupMistake explains an error of the service that waiting will not mend, and is nil for any other.
func setupMistake(err error) error {
	switch status.Code(err) {
	case codes.Unimplemented:
		return fmt.Errorf("the server does not implement %s: %w", identityv1.IdentityService_Identify_FullMethodName, err)
	case codes.Unauthenticated, codes.PermissionDenied:
		return fmt.Errorf("the server has refused the proxy itself: exempt %s from its authentication, and refuse a caller with the field refusal, not with an error: %w",
			identityv1.IdentityService_Identify_FullMethodName, err)
	default:
		return nil
	}
}
