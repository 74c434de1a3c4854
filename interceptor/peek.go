package interceptor

import (
	"context"

	"google.golang.org/protobuf/proto"
)

// Peek returns the limits that a call of a method such as "/shop.v1.Orders/Create"
// would meet, the one with the least remaining first. It charges nothing, starts no
// ban and reports no [Decision]. Shadow rules are left out, and so are limits from
// which the call is exempt.
//
// The rules read the caller from ctx, which is usually that of another method's
// handler, or comes from [ContextWithCaller]. A nil request stands for the empty one.
//
// If an expression or a store fails, the error is what a call would get, usually a
// [*Refusal], and a handler may return it. on_store_error and on_reject do not apply.
// An unknown method or a request of another type is a plain error.
func (g *Guard) Peek(ctx context.Context, fullMethod string, request proto.Message) (quotas []Quota, _ error) {
	found, err := g.engine().Peek(ctx, local{Caller: callerOf(ctx)}, fullMethod, request)
	for _, q := range found {
		quotas = append(quotas, Quota(q))
	}
	return quotas, err
}
