package main

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"runtime/debug"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/cmd/demo-server/internal/demov1"
	"github.com/protoguard/protoguard/interceptor"
)

// drainTimeout is how long running calls get to finish at shutdown.
const drainTimeout = 10 * time.Second

// serve runs the service until ctx ends. Shutdown goes from the outside in:
// the servers, then the guard, then Redis.
func serve(ctx context.Context, c config, listener net.Listener, logger *slog.Logger) error {
	rdb, closeRedis, err := openRedis(c.redisURL)
	if err != nil {
		return err
	}
	defer closeRedis()
	// The guard would start without Redis, but a mistyped URL is better found now.
	if err := rdb.Ping(ctx).Err(); err != nil {
		return fmt.Errorf("cannot use Redis: %w", err)
	}

	accounts := newAccountService()
	options := []interceptor.Option{
		interceptor.WithRedis(rdb),
		interceptor.WithNamespace(c.namespace),
		interceptor.WithTrustedProxies(), // none: callers connect directly
		interceptor.WithUser(userOf),
		interceptor.WithVar("plan", planOf),
		interceptor.WithRejectHandler("last-rate", accounts.lastRate),
		interceptor.WithQuotaTrailers(),
		interceptor.WithLogger(logger),
	}
	if c.storeTimeout > 0 {
		options = append(options, interceptor.WithStoreTimeout(c.storeTimeout))
	}
	if c.metrics != "" {
		provider, stopMetrics, err := serveMetrics(c.metrics, logger)
		if err != nil {
			return fmt.Errorf("-metrics: %w", err)
		}
		defer stopMetrics()
		options = append(options, interceptor.WithMeterProvider(provider))
	}
	guard, err := interceptor.New(options...)
	if err != nil {
		return err
	}
	defer func() {
		if err := guard.Close(); err != nil {
			logger.Warn("closing the guard", "error", err)
		}
	}()

	accounts.guard = guard
	if c.connect != "" {
		stopConnect, err := serveConnect(c.connect, accounts, logger)
		if err != nil {
			return fmt.Errorf("-connect: %w", err)
		}
		defer stopConnect()
	}
	server := newServer(guard, logger)
	demov1.RegisterAccountServiceServer(server, accounts)
	healthServer := health.NewServer()
	healthServer.SetServingStatus(demov1.AccountService_ServiceDesc.ServiceName, grpc_health_v1.HealthCheckResponse_SERVING)
	grpc_health_v1.RegisterHealthServer(server, healthServer)
	reflection.Register(server)

	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	logger.Info("serving gRPC", "addr", listener.Addr(), "embedded_redis", c.redisURL == "", "namespace", c.namespace)
	select {
	case err = <-failed:
	case <-ctx.Done():
	}

	logger.Info("shutting down")
	healthServer.Shutdown()
	defer time.AfterFunc(drainTimeout, server.Stop).Stop()
	server.GracefulStop()
	return err
}

// newServer chains the interceptors. Logging is first, to see every answer.
// Recovery covers all that follows. The guard is last: it needs the user, and
// must see a handler's panic as one, not as an error to store and replay.
func newServer(guard *interceptor.Guard, logger *slog.Logger) *grpc.Server {
	log := logging.LoggerFunc(func(ctx context.Context, level logging.Level, msg string, fields ...any) {
		logger.Log(ctx, slog.Level(level), msg, fields...)
	})
	logOptions := []logging.Option{
		logging.WithLogOnEvents(logging.FinishCall),
		logging.WithLevels(levelOf),
	}
	onPanic := recovery.WithRecoveryHandlerContext(func(ctx context.Context, p any) error {
		logger.ErrorContext(ctx, "handler panicked", "panic", p, "stack", string(debug.Stack()))
		return status.Error(codes.Internal, "internal error")
	})
	return grpc.NewServer(
		grpc.ChainUnaryInterceptor(
			logging.UnaryServerInterceptor(log, logOptions...),
			recovery.UnaryServerInterceptor(onPanic),
			auth.UnaryServerInterceptor(authenticate),
			guard.UnaryServerInterceptor(),
		),
		grpc.ChainStreamInterceptor(
			logging.StreamServerInterceptor(log, logOptions...),
			recovery.StreamServerInterceptor(onPanic),
			auth.StreamServerInterceptor(authenticate),
			guard.StreamServerInterceptor(),
		),
	)
}

// levelOf logs refusals as routine, where the default would warn of each.
func levelOf(code codes.Code) logging.Level {
	if code == codes.ResourceExhausted || code == codes.Aborted || code == codes.FailedPrecondition {
		return logging.LevelInfo
	}
	return logging.DefaultServerCodeToLevel(code)
}
