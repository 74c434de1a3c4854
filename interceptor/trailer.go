package interceptor

import (
	"context"
	"net/url"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/transport/adapt"
	"github.com/protoguard/protoguard/internal/transport/httpapi"
)

const pushbackTrailer = adapt.PushbackTrailer

// trailer returns our own metadata for a reply. None of it is sent as a header,
// because gRPC retries only a call that has received no header.
func trailer(ctx context.Context, r engine.Reply, quotas []rate.Quota) metadata.MD {
	md, values := metadata.MD{}, new([5]string) // one allocation for as many as a reply can have
	set := func(name, value string) {
		i := len(md)
		values[i], md[name] = value, values[i:i+1:i+1]
	}
	adapt.Metadata(r, quotas, set)
	if r.Refusal != nil && r.Err != nil && !hasPushback(ctx) {
		set(pushbackTrailer, adapt.Pushback(ctx, r.Refusal.RetryAfter))
	}
	return md
}

// reportToGateway adds the HTTP headers of a reply to md, if a gateway has asked for them.
func reportToGateway(ctx context.Context, md metadata.MD, r engine.Reply, quotas []rate.Quota) metadata.MD {
	if len(metadata.ValueFromIncomingContext(ctx, httpapi.GatewayMetadata)) > 0 {
		md.Set(httpapi.GatewayMetadata, url.Values(adapt.Headers(r, quotas)).Encode())
	}
	return md
}

// hasPushback reports whether other code has set the trailer. A second value
// would be appended, and a client that sees two gives up.
func hasPushback(ctx context.Context) bool {
	s, ok := grpc.ServerTransportStreamFromContext(ctx).(interface{ Trailer() metadata.MD })
	return ok && len(s.Trailer()[pushbackTrailer]) > 0
}
