package guardtest_test

import (
	"context"
	"fmt"
	"net/netip"
	"runtime"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/guardtest"
	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	pb "github.com/protoguard/protoguard/internal/testing/testservice"
)

type smsServer struct {
	pb.UnimplementedSmsServiceServer
}

func (smsServer) Send(context.Context, *pb.Request) (*pb.Response, error) { return &pb.Response{}, nil }

func register(s *grpc.Server) { pb.RegisterSmsServiceServer(s, smsServer{}) }

func TestTwoCodesADay(t *testing.T) {
	guard := guardtest.New(t)
	client := pb.NewSmsServiceClient(guard.Serve(register))
	send := func() error {
		_, err := client.Send(t.Context(), &pb.Request{Phone: "+15550100"})
		return err
	}
	for range 2 {
		if err := send(); err != nil {
			t.Fatal(err)
		}
	}
	guard.Advance(23 * time.Hour)
	want := guardtest.Refusal{Reason: interceptor.ReasonRateLimited, Rule: "per-phone", RetryAfter: time.Hour}
	if got := guardtest.RefusalOf(send()); got != want {
		t.Fatalf("got %+v, want %+v", got, want)
	}
	guard.Advance(time.Hour)
	if err := send(); err != nil {
		t.Fatal(err)
	}
}

func keyedBy(t *testing.T, key string) interceptor.Option {
	t.Helper()
	return interceptor.WithFiles(prototest.File(t, `message M {} service SmsService { rpc Send(M) returns (M) {
		option (protoguard.v1.method).rate_limit = {name: "a" key: "`+key+`" limit: {count: 1, per: "1s"}}; } }`))
}

func TestFromIP(t *testing.T) {
	client := pb.NewSmsServiceClient(guardtest.New(t, keyedBy(t, "client_ip")).Serve(register))
	for i, ip := range []string{"192.0.2.1", "192.0.2.2", "192.0.2.1"} {
		_, err := client.Send(guardtest.FromIP(t.Context(), netip.MustParseAddr(ip)), &pb.Request{})
		if refused := guardtest.RefusalOf(err) != (guardtest.Refusal{}); refused != (i == 2) {
			t.Errorf("call %d: %v", i, err)
		}
	}
}

func TestAMonthsEndAndARenewal(t *testing.T) {
	lastHour := time.Date(2020, time.January, 31, 23, 0, 0, 0, time.UTC)
	for _, period := range []string{`calendar: CALENDAR_MONTH`, `resets_at: "vars.period_end"`} {
		var guard *guardtest.Guard
		guard = guardtest.NewAt(t, lastHour,
			interceptor.WithVar("period_end", func(context.Context, proto.Message) (string, error) {
				return time.Date(2020, guard.Now().Month()+1, 1, 0, 0, 0, 0, time.UTC).Format(time.RFC3339), nil
			}),
			interceptor.WithFiles(prototest.File(t, `message M {} service SmsService { rpc Send(M) returns (M) {
				option (protoguard.v1.method).rate_limit = {name: "a" limit: {count: 1, `+period+`}}; } }`)))
		client := pb.NewSmsServiceClient(guard.Serve(register))
		for _, left := range []time.Duration{time.Hour, 29 * 24 * time.Hour} {
			for _, want := range []guardtest.Refusal{{}, {Reason: interceptor.ReasonRateLimited, Rule: "a", RetryAfter: left}} {
				if _, err := client.Send(t.Context(), &pb.Request{}); guardtest.RefusalOf(err) != want {
					t.Errorf("%s, at %v: got %v, want %+v", period, guard.Now(), err, want)
				}
			}
			guard.Advance(left)
		}
	}
}

type failure struct {
	testing.TB
	text chan string
}

func (f failure) Fatal(args ...any) {
	f.text <- fmt.Sprint(args...)
	runtime.Goexit()
}

func TestMistakesFailTheTest(t *testing.T) {
	rdb := redistest.Start(t).Client(t)
	for want, option := range map[string]interceptor.Option{
		`no field "missing"`:  keyedBy(t, "request.missing"),
		"leave out WithRedis": interceptor.WithRedis(rdb),
	} {
		f := failure{t, make(chan string, 2)}
		go func() {
			guardtest.New(f, option)
			f.text <- "no failure"
		}()
		if text := <-f.text; !strings.Contains(text, want) {
			t.Errorf("got %q, want %q", text, want)
		}
	}
}

func TestAdvanceEndsAResult(t *testing.T) {
	for _, store := range []string{"memory", "ledger"} {
		var guard *guardtest.Guard
		ledger := idempotency.NewMemoryStore(idempotency.MemoryOptions{Now: func() time.Time { return guard.Now() }})
		guard = guardtest.New(t, interceptor.WithIdempotencyStore("ledger", ledger),
			interceptor.WithFiles(prototest.File(t, `message Request {} message Response {} service SmsService { rpc Send(Request) returns (Response) {
				option (protoguard.v1.method).idempotency = {key: "method" scope: "''" store: "`+store+`"}; } }`)))
		client := pb.NewSmsServiceClient(guard.Serve(register))
		for i, replays := range []int{0, 1, 0} {
			var trailer metadata.MD
			_, err := client.Send(t.Context(), &pb.Request{}, grpc.Trailer(&trailer))
			if err != nil || len(trailer.Get("idempotency-replayed")) != replays {
				t.Errorf("%s, after %d hours: %v, %v", store, 13*i, trailer, err)
			}
			guard.Advance(13 * time.Hour)
		}
	}
}
