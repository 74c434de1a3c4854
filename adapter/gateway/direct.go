package gateway

import (
	"context"
	"net/http"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/grpclog"
	"google.golang.org/grpc/status"
)

// A directCall is the name of a method that the gateway was about to call past all interceptors.
type directCall string

func (method directCall) String() string {
	return "protoguard: " + string(method) + " was registered with Register...HandlerServer, which skips the guard: " +
		"use Register...Handler, with a connection to the gRPC server"
}

// stopDirectCall panics on a route of RegisterXHandlerServer. A metadata annotator is
// all that runs between such a route's start and its handler, and it can return no error.
func stopDirectCall(ctx context.Context) {
	if _, direct := grpc.ServerTransportStreamFromContext(ctx).(*runtime.ServerTransportStream); direct {
		method, _ := runtime.RPCMethod(ctx)
		panic(directCall(method))
	}
}

// refuseDirectCalls turns the panic of [stopDirectCall] into an answer.
func refuseDirectCalls(mux *runtime.ServeMux) runtime.Middleware {
	return func(next runtime.HandlerFunc) runtime.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request, params map[string]string) {
			defer func() {
				switch cause := recover().(type) {
				case nil:
				case directCall:
					grpclog.Error(cause)
					refuse(mux, w, r, status.Error(codes.Internal, cause.String()))
				default:
					panic(cause)
				}
			}()
			next(w, r, params)
		}
	}
}
