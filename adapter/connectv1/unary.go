package connectv1

import (
	"context"
	"net/http"

	"connectrpc.com/connect"

	"github.com/protoguard/protoguard/internal/engine"
)

func (g *guarded) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
		if req.Spec().IsClient {
			return next(ctx, req)
		}
		// An interceptor further out may have replaced the request, or else the context.
		var e exchange = bareRequest{req}
		if info, ok := connect.CallInfoForHandlerContext(ctx); ok {
			e = info
		}
		ctx, c, m := g.begin(ctx, e)
		if m == nil {
			res, err := next(ctx, req)
			return res, c.FromHandler(err)
		}
		var res connect.AnyResponse
		answer, err := c.Unary(ctx, c, m, req.Any(), func(ctx context.Context, record bool) (r engine.Reply) {
			if res, r.Err = next(ctx, req); r.Err != nil {
				res = nil
			} else if res != nil {
				r.Response = res.Any()
			}
			if record {
				r.Header, r.Trailer = metadataOf(res, r.Err)
			}
			return r
		})
		switch {
		case err != nil:
			return nil, err
		case c.replay != nil:
			c.replay.message = answer
			return c.replay, nil
		case res == nil || res.Any() != answer:
			return &response{message: answer}, nil
		}
		return res, nil
	}
}

// A bareRequest is an exchange that has no way to write metadata.
type bareRequest struct{ connect.AnyRequest }

func (r bareRequest) RequestHeader() http.Header { return r.Header() }
func (bareRequest) ResponseHeader() http.Header  { return http.Header{} }
func (bareRequest) ResponseTrailer() http.Header { return http.Header{} }

// A response holds a replay or the answer of on_reject, whose Go type is not known here.
type response struct {
	connect.Response[struct{}]
	message any
}

func (r *response) Any() any { return r.message }
