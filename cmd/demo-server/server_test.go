package main

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/cmd/demo-server/internal/demov1"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func wantCode(t *testing.T, err error, want codes.Code) {
	t.Helper()
	if status.Code(err) != want {
		t.Errorf("got %v, want %v", err, want)
	}
}

func TestRefusalReachesMetricsAndLog(t *testing.T) {
	t.Parallel()
	p, conn := startServer(t, "-metrics", "127.0.0.1:0")
	for _, want := range []codes.Code{codes.OK, codes.ResourceExhausted} {
		_, err := demov1.NewAccountServiceClient(conn).SendCode(t.Context(), &demov1.SendCodeRequest{Phone: "+15550100"})
		wantCode(t, err, want)
	}
	p.await(t, `protoguard.rule=per-phone`)

	resp, err := http.Get(p.await(t, `"serving metrics" url=(\S+)\n`))
	expect.NoError(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	expect.NoError(t, err)
	for _, want := range []string{
		`protoguard_decisions_total\{.*reason="RATE_LIMITED",result="refused",rule="per-phone".*\} 1\n`,
		`protoguard_store_duration_seconds_count [1-9]`,
	} {
		if !regexp.MustCompile(want).Match(body) {
			t.Errorf("nothing matches %s in:\n%s", want, body)
		}
	}
}

func TestSIGTERMLetsCallsFinish(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows has no SIGTERM")
	}
	t.Parallel()
	p, conn := startServer(t)
	chat, err := demov1.NewAccountServiceClient(conn).Chat(as(t, "alice"))
	expect.NoError(t, err)
	exchange := func() {
		t.Helper()
		expect.NoError(t, chat.Send(&demov1.ChatRequest{Room: "lobby", Text: "hi"}))
		_, err := chat.Recv()
		expect.NoError(t, err)
	}
	ctx, stopWatching := context.WithCancel(t.Context())
	defer stopWatching()
	watch, err := grpc_health_v1.NewHealthClient(conn).Watch(ctx, &grpc_health_v1.HealthCheckRequest{Service: "demo.v1.AccountService"})
	expect.NoError(t, err)
	wantHealth := func(want grpc_health_v1.HealthCheckResponse_ServingStatus) {
		t.Helper()
		if got, err := watch.Recv(); got.GetStatus() != want {
			t.Fatalf("health = %v, %v; want %v", got, err, want)
		}
	}
	wantHealth(grpc_health_v1.HealthCheckResponse_SERVING)
	exchange()

	expect.NoError(t, p.cmd.Process.Signal(syscall.SIGTERM))
	wantHealth(grpc_health_v1.HealthCheckResponse_NOT_SERVING)
	stopWatching()
	exchange()
	expect.NoError(t, chat.CloseSend())
	if _, err := chat.Recv(); !errors.Is(err, io.EOF) {
		t.Errorf("the stream ended with %v", err)
	}
	p.wantExit(t, 0, "shutting down")
	if strings.Contains(p.String(), "level=WARN") {
		t.Errorf("the shutdown was not clean:\n%s", p)
	}
}

func TestAccessAndBadRequests(t *testing.T) {
	t.Parallel()
	_, conn := startServer(t)
	client := demov1.NewAccountServiceClient(conn)

	reflection, err := grpc_reflection_v1.NewServerReflectionClient(conn).ServerReflectionInfo(t.Context())
	expect.NoError(t, err)
	expect.NoError(t, reflection.Send(&grpc_reflection_v1.ServerReflectionRequest{MessageRequest: &grpc_reflection_v1.ServerReflectionRequest_ListServices{}}))
	if services, err := reflection.Recv(); !strings.Contains(services.String(), "demo.v1.AccountService") {
		t.Errorf("reflection lists %v, %v", services, err)
	}
	_, err = client.Ping(t.Context(), &demov1.PingRequest{})
	wantCode(t, err, codes.OK)
	_, err = client.GetRate(t.Context(), &demov1.GetRateRequest{})
	wantCode(t, err, codes.Unauthenticated)
	chat, err := client.Chat(as(t, "nobody"))
	expect.NoError(t, err)
	_, err = chat.Recv()
	wantCode(t, err, codes.Unauthenticated)
	_, err = client.Login(t.Context(), &demov1.LoginRequest{Username: "nobody"})
	wantCode(t, err, codes.Unauthenticated)
	_, err = client.SendCode(t.Context(), &demov1.SendCodeRequest{Phone: "+1 555 0100"})
	wantCode(t, err, codes.InvalidArgument)
	_, err = client.TopUp(as(t, "alice"), &demov1.TopUpRequest{})
	wantCode(t, err, codes.InvalidArgument)

	for req, want := range map[*demov1.TransferRequest]codes.Code{
		{From: "alice", To: "bob", Cents: 1}:                    codes.InvalidArgument,
		{RequestId: "1", From: "bob", To: "alice", Cents: 1}:    codes.PermissionDenied,
		{RequestId: "2", From: "alice", To: "alice", Cents: 1}:  codes.InvalidArgument,
		{RequestId: "3", From: "alice", To: "nobody", Cents: 1}: codes.InvalidArgument,
		{RequestId: "4", From: "alice", To: "bob", Cents: -1}:   codes.InvalidArgument,
	} {
		_, err = client.Transfer(as(t, "alice"), req)
		wantCode(t, err, want)
	}
}

type panicking struct{ *accountService }

func (panicking) Transfer(context.Context, *demov1.TransferRequest) (*demov1.TransferResponse, error) {
	panic("halfway through")
}

func newGuard(t *testing.T, accounts *accountService) *interceptor.Guard {
	t.Helper()
	guard, err := interceptor.New(interceptor.WithTrustedProxies(), interceptor.WithUser(userOf), interceptor.WithVar("plan", planOf),
		interceptor.WithRejectHandler("last-rate", accounts.lastRate), interceptor.WithLogger(slog.New(slog.DiscardHandler)))
	expect.NoError(t, err)
	t.Cleanup(func() { guard.Close() })
	return guard
}

func TestPanicPassesTheGuardBeforeRecovery(t *testing.T) {
	t.Parallel()
	accounts := newAccountService()
	server := newServer(newGuard(t, accounts), slog.New(slog.DiscardHandler))
	demov1.RegisterAccountServiceServer(server, panicking{accounts})
	client := demov1.NewAccountServiceClient(dial(t, listen(t, server)))

	// The retry learns that the outcome is unknown, not that the transfer failed.
	for _, want := range []codes.Code{codes.Internal, codes.FailedPrecondition} {
		_, err := client.Transfer(as(t, "alice"), &demov1.TransferRequest{RequestId: "1", From: "alice", To: "bob", Cents: 1})
		wantCode(t, err, want)
	}
}

func TestEmbeddedKeysExpire(t *testing.T) {
	t.Parallel()
	client, closeAll, err := openRedis("")
	expect.NoError(t, err)
	defer closeAll()
	expect.NoError(t, client.Set(t.Context(), "key", "value", time.Millisecond).Err())
	time.Sleep(5 * time.Millisecond)
	if n, err := client.Exists(t.Context(), "key").Result(); n != 0 || err != nil {
		t.Errorf("EXISTS = %d, %v", n, err)
	}
}

func TestLedgerRefusesAnOvertakenHolder(t *testing.T) {
	l := newLedger()
	l.balance("alice", 1)
	l.balance("alice", 2)
	if _, ok := l.move("alice", "bob", 100, 1); ok {
		t.Error("the earlier holder moved money")
	}
	if left, ok := l.move("alice", "bob", 100, 2); !ok || left != openingCents-100 {
		t.Errorf("move = %d, %t", left, ok)
	}
}
