package interceptor

import (
	"context"

	"google.golang.org/grpc/metadata"

	"github.com/protoguard/protoguard/internal/transport/relay"
)

// withRelayedHeaders gives the headers that a gateway has renamed their own names
// again, so that the functions of WithUser and WithVar find what rules do.
func withRelayedHeaders(ctx context.Context) context.Context {
	incoming := relay.Metadata(func(name string) []string { return metadata.ValueFromIncomingContext(ctx, name) })
	if !incoming.FromGateway() {
		return ctx
	}
	md, _ := metadata.FromIncomingContext(ctx) // a copy
	for _, name := range relay.CallerHeaders {
		md.Set(name, incoming.Header(name)...)
	}
	return metadata.NewIncomingContext(ctx, md)
}
