// Package gateway gives grpc-gateway HTTP's conventions for a guarded gRPC server:
// Idempotency-Key, Retry-After, the RateLimit headers, and the caller's address and headers.
//
// The rules are enforced by that server, so register the gateway with a connection to
// it. RegisterXHandlerServer would call the handlers past all interceptors, so its
// routes answer 500.
package gateway

import (
	"context"
	"net/http"
	"net/url"
	"slices"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/transport/httpapi"
)

// Options returns the options for [runtime.NewServeMux]. They leave your header matchers
// and stream error handler alone. For an error handler of your own, see [ErrorHandler].
//
// Rules, WithUser and WithVar see Authorization, Idempotency-Key, X-Api-Key, X-Request-Id,
// Cookie, User-Agent, Origin, Referer and Accept-Language. Name others in [WithHeaders].
//
// The server must name the gateway's address in its WithTrustedProxies.
func Options() []runtime.ServeMuxOption {
	return []runtime.ServeMuxOption{
		func(mux *runtime.ServeMux) { runtime.WithMiddlewares(checkKey(mux), refuseDirectCalls(mux))(mux) },
		runtime.WithMetadata(annotate),
		runtime.WithForwardResponseOption(func(ctx context.Context, w http.ResponseWriter, _ proto.Message) error {
			setHeaders(ctx, w.Header())
			return nil
		}),
		runtime.WithErrorHandler(ErrorHandler(runtime.DefaultHTTPErrorHandler)),
	}
}

// ErrorHandler adds a refusal's headers and status to the answers of next. A mux has
// one error handler, so pass the result to [runtime.WithErrorHandler] after [Options].
func ErrorHandler(next runtime.ErrorHandlerFunc) runtime.ErrorHandlerFunc {
	return func(ctx context.Context, mux *runtime.ServeMux, m runtime.Marshaler, w http.ResponseWriter, r *http.Request, err error) {
		setHeaders(ctx, w.Header())
		if httpapi.Status(status.Convert(err)) == http.StatusUnprocessableEntity {
			w = reusedKeyWriter{w}
		}
		next(ctx, mux, m, w, r, err)
	}
}

// A reusedKeyWriter corrects the status that the gateway gives to INVALID_ARGUMENT.
type reusedKeyWriter struct{ http.ResponseWriter }

func (w reusedKeyWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w reusedKeyWriter) WriteHeader(code int) {
	if code == http.StatusBadRequest {
		code = http.StatusUnprocessableEntity
	}
	w.ResponseWriter.WriteHeader(code)
}

// checkKey turns away a request whose key cannot be passed on, and which would otherwise run without one.
func checkKey(mux *runtime.ServeMux) runtime.Middleware {
	return func(next runtime.HandlerFunc) runtime.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request, params map[string]string) {
			if _, err := httpapi.ParseKey(r.Header.Values(httpapi.KeyHeader)); err != nil {
				refuse(mux, w, r, status.Error(codes.InvalidArgument, err.Error()))
				return
			}
			next(w, r, params)
		}
	}
}

func refuse(mux *runtime.ServeMux, w http.ResponseWriter, r *http.Request, err error) {
	_, marshaler := runtime.MarshalerForRequest(mux, r)
	runtime.HTTPError(r.Context(), mux, marshaler, w, r, err)
}

// annotate returns metadata that replaces whatever the caller has sent under the same names.
func annotate(ctx context.Context, r *http.Request) metadata.MD {
	stopDirectCall(ctx)
	return headerMetadata(r)
}

// setHeaders copies the server's report to h, once. A stream has it in its header
// metadata, since the gateway never reads a stream's trailers.
func setHeaders(ctx context.Context, h http.Header) {
	md, _ := runtime.ServerMetadataFromContext(ctx)
	reports := slices.Concat(md.HeaderMD[httpapi.GatewayMetadata], md.TrailerMD[httpapi.GatewayMetadata])
	if len(reports) == 0 {
		return
	}
	delete(md.HeaderMD, httpapi.GatewayMetadata)
	delete(md.TrailerMD, httpapi.GatewayMetadata)
	h.Del(runtime.MetadataHeaderPrefix + httpapi.GatewayMetadata)
	latest, _ := url.ParseQuery(reports[len(reports)-1])
	for _, name := range httpapi.Fields {
		if value := http.Header(latest).Get(name); value != "" {
			h.Set(name, value)
		}
	}
}
