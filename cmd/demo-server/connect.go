package main

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/adapter/connectv1"
	"github.com/protoguard/protoguard/cmd/demo-server/internal/demov1"
	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
)

// serveConnect serves the same service, under the same guard, until stop is called.
func serveConnect(addr string, accounts *accountService, logger *slog.Logger) (stop func(), _ error) {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, err
	}
	server := &http.Server{Handler: newConnectMux(accounts), ReadHeaderTimeout: 10 * time.Second, Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true) // for streams
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			logger.Error("serving Connect failed", "error", err)
		}
	}()
	logger.Info("serving Connect", "url", "http://"+listener.Addr().String())
	return func() {
		ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
		defer cancel()
		if server.Shutdown(ctx) != nil {
			_ = server.Close()
		}
	}, nil
}

// newConnectMux routes by hand, to reuse the gRPC handlers. With generated code,
// pass opts to its NewAccountServiceHandler.
func newConnectMux(s *accountService) *http.ServeMux {
	opts := connect.WithHandlerOptions(
		connect.WithReadMaxBytes(4<<20), // as gRPC does
		connect.WithRequestGate(authenticateConnect),
		connect.WithInterceptors(connectv1.NewInterceptor(s.guard)),
	)
	mux := http.NewServeMux()
	unary(mux, demov1.AccountService_SendCode_FullMethodName, s.SendCode, opts)
	unary(mux, demov1.AccountService_Login_FullMethodName, s.Login, opts)
	unary(mux, demov1.AccountService_Transfer_FullMethodName, s.Transfer, opts)
	unary(mux, demov1.AccountService_GetRate_FullMethodName, s.GetRate, opts)
	unary(mux, demov1.AccountService_Complete_FullMethodName, s.Complete, opts)
	unary(mux, demov1.AccountService_GetBalance_FullMethodName, s.GetBalance, opts)
	unary(mux, demov1.AccountService_TopUp_FullMethodName, s.TopUp, opts)
	unary(mux, demov1.AccountService_Ping_FullMethodName, s.Ping, opts)
	bidi(mux, demov1.AccountService_Translate_FullMethodName, s.Translate, opts)
	bidi(mux, demov1.AccountService_Chat_FullMethodName, s.Chat, opts)
	return mux
}

func authenticateConnect(ctx context.Context, spec connect.Spec, _ connect.Peer, header http.Header) (context.Context, error) {
	ctx, err := authenticateFor(metadata.NewIncomingContext(ctx, metadata.MD{"authorization": header.Values("Authorization")}), spec.Procedure)
	return ctx, asConnectError(err)
}

// asConnectError gives Connect the code of a gRPC handler's status, which it would otherwise
// send as unknown. A refusal is left to the guard's interceptor, which also keeps its details.
func asConnectError(err error) error {
	st, isStatus := status.FromError(err)
	if _, refused := errors.AsType[*interceptor.Refusal](err); err == nil || !isStatus || refused {
		return err
	}
	converted := connect.NewError(connect.Code(st.Code()), errors.New(st.Message()))
	if errors.Is(err, idempotency.ErrNoEffect) {
		return interceptor.NoEffect(converted)
	}
	return converted
}

func unary[Req, Res any](mux *http.ServeMux, method string, handler func(context.Context, *Req) (*Res, error), opts connect.HandlerOption) {
	mux.Handle(method, connect.NewUnaryHandlerSimple(method, func(ctx context.Context, req *Req) (*Res, error) {
		res, err := handler(ctx, req)
		return res, asConnectError(err)
	}, opts))
}

func bidi[Req, Res any](mux *http.ServeMux, method string, handler func(grpc.BidiStreamingServer[Req, Res]) error, opts connect.HandlerOption) {
	mux.Handle(method, connect.NewBidiStreamHandler(method, func(ctx context.Context, stream *connect.BidiStream[Req, Res]) error {
		return asConnectError(handler(bidiStream[Req, Res]{ctx: ctx, stream: stream}))
	}, opts))
}

// A bidiStream has as much of a gRPC stream as the demo's handlers use.
type bidiStream[Req, Res any] struct {
	grpc.ServerStream
	ctx    context.Context
	stream *connect.BidiStream[Req, Res]
}

func (s bidiStream[Req, Res]) Context() context.Context { return s.ctx }
func (s bidiStream[Req, Res]) Recv() (*Req, error)      { return s.stream.Receive() }
func (s bidiStream[Req, Res]) Send(res *Res) error      { return s.stream.Send(res) }
