package client_test

import (
	"context"
	"database/sql"
	"errors"
	"io"
	"log/slog"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/protoguard/protoguard/client"
	"github.com/protoguard/protoguard/guardtest"
	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func TestMain(m *testing.M) { redistest.Main(m) }

// A guarded is a real server behind a guard, with one client connection.
type guarded struct {
	conn           *grpc.ClientConn
	request        *dynamicpb.Message
	socket         atomic.Pointer[net.Conn] // the client's latest
	arrivals, runs atomic.Int32
}

type handler func(ctx context.Context, g *guarded) error

func succeed(context.Context, *guarded) error { return nil }

// cutOnce breaks the connection after the first run has had its effect.
func cutOnce(_ context.Context, g *guarded) error {
	if g.runs.Load() == 1 {
		return (*g.socket.Load()).Close()
	}
	return nil
}

// unconfirmedCommits is a database whose commits go through, but whose replies are lost.
type unconfirmedCommits struct{ idempotency.Store }

func (unconfirmedCommits) Tx(idempotency.Ticket) *sql.Tx { return new(sql.Tx) }

func (s unconfirmedCommits) Finish(ctx context.Context, t idempotency.Ticket, end idempotency.Ending) (bool, error) {
	_, err := s.Store.Finish(ctx, t, end)
	return false, errors.Join(err, io.ErrUnexpectedEOF)
}

// serve dials with our interceptor, unless other options are given.
func serve(t *testing.T, methodOptions string, handle handler, dial ...grpc.DialOption) *guarded {
	t.Helper()
	files := bank(t, "", "", methodOptions)
	g := &guarded{request: prototest.Message(t, files, "test.v1.Request", "number: 7")}
	guard, err := interceptor.New(interceptor.WithFiles(files), interceptor.WithNamespace(redistest.Namespace(t)),
		interceptor.WithRedis(redistest.Shared(t, "miniredis").Client(t)), interceptor.WithStoreTimeout(time.Minute),
		interceptor.WithIdempotencyStore("ledger", unconfirmedCommits{idempotency.NewMemoryStore(idempotency.MemoryOptions{})}),
		interceptor.WithTrustedProxies(),
		interceptor.WithUser(func(context.Context) string { return "ann" }), interceptor.WithLogger(slog.New(slog.DiscardHandler)))
	expect.NoError(t, err)
	t.Cleanup(func() { _ = guard.Close() })

	server := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()))
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "test.v1.Bank", Methods: []grpc.MethodDesc{{
		MethodName: "Pay",
		Handler: func(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
			g.arrivals.Add(1)
			req := g.request.New().Interface()
			if err := decode(req); err != nil {
				return nil, err
			}
			return intercept(ctx, req, &grpc.UnaryServerInfo{FullMethod: pay}, func(ctx context.Context, req any) (any, error) {
				g.runs.Add(1)
				return req, handle(ctx, g)
			})
		},
	}}}, nil)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	if dial == nil {
		dial = append(dial, grpc.WithUnaryInterceptor(client.UnaryClientInterceptor(client.WithFiles(files))))
	}
	g.conn, err = grpc.NewClient(listener.Addr().String(), append(dial,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
			socket, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
			g.socket.Store(&socket)
			return socket, err
		}))...)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = g.conn.Close() })
	return g
}

func (g *guarded) pay(ctx context.Context) (proto.Message, error) {
	reply := g.request.New().Interface()
	return reply, g.conn.Invoke(ctx, pay, g.request, reply)
}

func (g *guarded) want(t *testing.T, code codes.Code, arrivals, runs int32) {
	t.Helper()
	reply, err := g.pay(t.Context())
	if status.Code(err) != code || g.arrivals.Load() != arrivals || g.runs.Load() != runs {
		t.Fatalf("got %v after %d arrivals and %d runs; want %v, %d and %d", err, g.arrivals.Load(), g.runs.Load(), code, arrivals, runs)
	}
	if number := g.request.Descriptor().Fields().ByName("number"); err == nil && reply.ProtoReflect().Get(number).Int() != 7 {
		t.Fatalf("the reply is %v", reply)
	}
}

func oneCallPer(per string) string {
	return option("method", `rate_limit {name: "calls" limit {count: 1 per: "`+per+`"}}`)
}

func TestALostResponseIsReplayedOrReported(t *testing.T) {
	for name, c := range map[string]struct {
		options        string
		code           codes.Code
		arrivals, runs int32
	}{
		"key in a header":   {rule("required: true"), codes.OK, 2, 1},
		"key in a field":    {rule(`required: true key: "request.request_id"`), codes.OK, 2, 1},
		"the whole request": {rule(`key: "request"`), codes.OK, 2, 1},
		"idempotent":        {"option idempotency_level = IDEMPOTENT;", codes.OK, 2, 2},
		"rule is skipped":   {rule(`when: "request.number > 100"`), codes.Unavailable, 1, 1},
		"no rule":           {"", codes.Unavailable, 1, 1},
	} {
		t.Run(name, func(t *testing.T) { serve(t, c.options, cutOnce).want(t, c.code, c.arrivals, c.runs) })
	}
}

func TestAnUnconfirmedCommitIsNotTakenForARefusal(t *testing.T) {
	for name, c := range map[string]struct {
		policy   string
		code     codes.Code
		arrivals int32
	}{
		"the retry is replayed": {`idempotency {store: "ledger"}`, codes.OK, 2},
		// "Rate limited" would say that nothing was paid.
		"the retry is refused": {`idempotency {store: "ledger"} rate_limit {name: "calls" limit {count: 1 per: "1h"}}`, codes.Unavailable, 2},
		"the key may change":   {`idempotency {store: "ledger" scope: "client_ip"}`, codes.Unavailable, 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			serve(t, option("method", c.policy), succeed).want(t, c.code, c.arrivals, 1)
		})
	}
}

func TestOneRetryGetsPastARateLimit(t *testing.T) {
	page, err := os.ReadFile("../docs/clients.md")
	expect.NoError(t, err)
	_, policy, _ := strings.Cut(string(page), "```json")
	policy, _, _ = strings.Cut(strings.ReplaceAll(policy, "shop.v1.Orders", "test.v1.Bank"), "```")
	for name, dial := range map[string][]grpc.DialOption{
		"our interceptor":       nil,
		"the documented policy": {grpc.WithDefaultServiceConfig(policy)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			g := serve(t, oneCallPer("2s"), succeed, dial...)
			g.want(t, codes.OK, 1, 1)
			g.want(t, codes.OK, 3, 2)
		})
	}
}

func TestAWaitPastTheDeadlineIsNotBegun(t *testing.T) {
	g := serve(t, oneCallPer("1h"), succeed)
	g.want(t, codes.OK, 1, 1)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if _, err := g.pay(ctx); status.Code(err) != codes.ResourceExhausted || g.arrivals.Load() != 2 {
		t.Errorf("got %v after %d arrivals", err, g.arrivals.Load())
	}
}

func TestARefusalFromDownstreamDoesNotRepeatTheHandler(t *testing.T) {
	downstream := serve(t, oneCallPer("30s"), succeed, grpc.WithDisableRetry())
	downstream.want(t, codes.OK, 1, 1)
	// The two methods even have one name, so only the trailer tells them apart.
	serve(t, oneCallPer("1ms"), func(ctx context.Context, _ *guarded) error {
		_, err := downstream.pay(ctx)
		return err
	}).want(t, codes.ResourceExhausted, 1, 1)
}

func TestAHandlersUnavailableRunsAgainOnlyIfItHadNoEffect(t *testing.T) {
	flaky := func(err error) handler {
		return func(_ context.Context, g *guarded) error {
			if g.runs.Load() < 3 {
				return err
			}
			return nil
		}
	}
	down := status.Error(codes.Unavailable, "the bank is down")
	serve(t, rule(""), flaky(interceptor.NoEffect(down))).want(t, codes.OK, 3, 3)
	serve(t, rule(`store_if: "status.code == OK"`), flaky(down)).want(t, codes.OK, 3, 3)
	serve(t, rule(`rerun_abandoned: true`), flaky(down)).want(t, codes.OK, 3, 3)
	serve(t, rule(`store_if: "true"`), flaky(down)).want(t, codes.Unavailable, 2, 1)

	g := serve(t, rule(""), flaky(down))
	g.want(t, codes.FailedPrecondition, 2, 1)
	_, err := g.pay(t.Context())
	expect.Equal(t, "the reason", guardtest.RefusalOf(err).Reason, interceptor.ReasonIdempotencyOutcomeUnknown)
	if !strings.Contains(err.Error(), "Unavailable: the bank is down") {
		t.Errorf("the first attempt's error is lost: %v", err)
	}
}

func TestARefusedSpendDoesNotRepeatTheHandler(t *testing.T) {
	g := serve(t, option("method", `rate_limit {name: "units" metered: true limit {count: 10 per: "30s"}}`), func(ctx context.Context, _ *guarded) error {
		return errors.Join(interceptor.Spend(ctx, "units", 8), interceptor.Spend(ctx, "units", 8))
	})
	g.want(t, codes.ResourceExhausted, 1, 1)
}
