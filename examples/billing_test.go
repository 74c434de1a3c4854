package examples_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/admin"
	pb "github.com/protoguard/protoguard/examples/internal/recipesv1"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

// fakeModel makes max_tokens tokens, ten to a message. Then it ends, fails or stalls, as the prompt says.
func fakeModel(ctx context.Context, req *pb.CompleteRequest) iter.Seq2[*pb.CompleteResponse, error] {
	return func(yield func(*pb.CompleteResponse, error) bool) {
		for range req.GetMaxTokens() / 10 {
			if !yield(&pb.CompleteResponse{Text: "la la", Tokens: 10}, nil) {
				return
			}
		}
		switch req.GetPrompt() {
		case "fail":
			yield(nil, status.Error(codes.Internal, "the model crashed"))
		case "stall":
			<-ctx.Done()
			yield(nil, ctx.Err())
		}
	}
}

// A business is two replicas of the model API on one Redis and one PostgreSQL, and one of its customers.
type business struct {
	t        *testing.T
	db       *sql.DB
	redis    *redistest.Server
	replicas [2]*modelAPI
	clients  [2]pb.ModelServiceClient
	warnings *sync.Map // by organisation, a channel of percentages

	organisation string
	periodEnd    time.Time
}

func openBusiness(t *testing.T) *business {
	t.Helper()
	b := &business{t: t, db: pgtest.Open(t, pgtest.Start(t).NewDatabase(t)), redis: redistest.Start(t), warnings: new(sync.Map)}
	must(b.db.ExecContext(t.Context(), billingSchema))
	for i := range b.replicas {
		m := &modelAPI{db: b.db, generate: fakeModel, warn: func(organisation string, percent int) { b.warningsOf(organisation) <- percent }}
		s := start(&pb.ModelService_ServiceDesc, m,
			append(must(m.guardOptions(t.Context())), interceptor.WithRedis(b.redis.Client(t)), interceptor.WithStoreTimeout(time.Minute))...)
		t.Cleanup(s.stop)
		m.guard, b.replicas[i], b.clients[i] = s.guard, m, pb.NewModelServiceClient(s.conn)
	}
	return b
}

func (b *business) warningsOf(organisation string) chan int {
	warnings, _ := b.warnings.LoadOrStore(organisation, make(chan int, 10))
	return warnings.(chan int)
}

// subscribe puts the organisation on a plan for a month, with a large project and a small one.
func (b *business) subscribe(plan string, start time.Time) {
	start = start.Truncate(time.Second)
	b.periodEnd = start.AddDate(0, 1, 0)
	must(b.db.ExecContext(b.t.Context(), `INSERT INTO organisations VALUES ($1, $2, $3, $4)
		ON CONFLICT (name) DO UPDATE SET plan = $2, period_start = $3, period_end = $4`, b.organisation, plan, start, b.periodEnd))
	must(b.db.ExecContext(b.t.Context(), `INSERT INTO projects VALUES ($1, 'shop', 100000), ($1, 'demo', 100) ON CONFLICT DO NOTHING`, b.organisation))
}

// ask returns a request for the large project and the model that the plan includes.
func ask(tokens uint32, prompt string) *pb.CompleteRequest {
	return &pb.CompleteRequest{Project: "shop", Model: "small", MaxTokens: tokens, Prompt: prompt}
}

// completes reads a stream to its end or, if the model stalls, until leave is called.
func (b *business) completes(replica int, req *pb.CompleteRequest, want string) (leave func()) {
	b.t.Helper()
	ctx, leave := context.WithCancel(as(b.organisation))
	b.t.Cleanup(leave)
	stream, ending, tokens := must(b.clients[replica].Complete(ctx, req)), "open", int64(0)
	for req.GetPrompt() != "stall" || tokens < int64(req.GetMaxTokens()) {
		piece, err := stream.Recv()
		if tokens += piece.GetTokens(); errors.Is(err, io.EOF) {
			ending = "OK"
			break
		} else if err != nil {
			ending, _, _ = strings.Cut(outcome(err), ",") // without the hint, which follows Redis's clock
			break
		}
	}
	got := fmt.Sprintf("%d tokens, %s", tokens, ending)
	b.t.Logf("replica %d is asked for %d of %s in %s: %s", replica, req.GetMaxTokens(), req.GetModel(), req.GetProject(), got)
	expect.Equal(b.t, "the stream", got, want)
	return leave
}

// awaitBooks waits until no stream is open, and the balance and the invoice are as given. Redis must then equal the ledger.
func (b *business) awaitBooks(want string) {
	b.t.Helper()
	m := b.replicas[0]
	expect.NoError(b.t, expect.Retry("the books", func(ctx context.Context) error {
		billed, overage, err := m.invoice(ctx, b.organisation, b.periodEnd)
		expect.NoError(b.t, err)
		left := must(b.clients[1].GetBalance(as(b.organisation), &pb.GetBalanceRequest{Project: "demo"}))
		open := len(must(m.guard.Admin().Lock(ctx, admin.Target{Rule: "streams", Key: []string{b.organisation}})).Holders)
		got := fmt.Sprintf("billed %d with %d overage; left %d, for demo %d, in the wallet %d",
			billed, overage, left.GetOrganisationTokens(), left.GetProjectTokens(), left.GetWallet())
		if got != want || open > 0 || left.GetOverageTokens() != overage {
			return fmt.Errorf("%s; %d shown as overage, and %d streams open. Want %s", got, left.GetOverageTokens(), open, want)
		}
		return nil
	}))
	b.t.Log(want)
	expect.Equal(b.t, "differences", len(must(m.guard.Admin().CheckLedger(b.t.Context(), admin.Target{Key: []string{b.organisation}})).Differences), 0)
}

func (b *business) deliver(replica int, payment string, want int) {
	b.t.Helper()
	reply := httptest.NewRecorder()
	b.replicas[replica].topUp(reply, httptest.NewRequestWithContext(b.t.Context(), http.MethodPost, "/top-up", strings.NewReader(payment)))
	b.t.Logf("replica %d gets %s: %s", replica, payment, http.StatusText(reply.Code))
	expect.Equal(b.t, "status", reply.Code, want)
}

func TestPaidModelAPI(t *testing.T) {
	b, yesterday := openBusiness(t), time.Now().AddDate(0, 0, -1)
	scene := func(name, organisation, plan string, play func(*business)) {
		t.Run(name, func(t *testing.T) {
			b := *b
			b.t, b.organisation = t, organisation
			b.subscribe(plan, yesterday)
			play(&b)
		})
	}

	scene("a stream is billed for what it sent, however it ends", "hobby", "free", func(b *business) {
		b.completes(0, ask(250, ""), "250 tokens, OK")
		leave := b.completes(1, ask(40, "stall"), "40 tokens, open")
		leave()
		b.awaitBooks("billed 290 with 0 overage; left 710, for demo 100, in the wallet 0")
		b.completes(0, ask(130, "fail"), "130 tokens, Internal")
		b.awaitBooks("billed 420 with 0 overage; left 580, for demo 100, in the wallet 0")
	})

	scene("a spent project costs its organisation nothing more", "agency", "pro", func(b *business) {
		demo := &pb.CompleteRequest{Project: "demo", Model: "small", MaxTokens: 500}
		b.completes(0, demo, "100 tokens, RATE_LIMITED by project")
		for i := range 10 {
			b.completes(i%2, demo, "0 tokens, RATE_LIMITED by project")
		}
		b.completes(1, ask(50, ""), "50 tokens, OK")
		b.completes(1, &pb.CompleteRequest{Project: "made up", Model: "small"}, "0 tokens, NotFound")
		b.awaitBooks("billed 150 with 0 overage; left 4850, for demo 0, in the wallet 0")
	})

	scene("the wallet pays for the large model, also after Redis has forgotten", "writer", "pro", func(b *business) {
		large := &pb.CompleteRequest{Project: "shop", Model: "large", MaxTokens: 1500}
		b.completes(0, large, "0 tokens, COST_EXCEEDS_LIMIT by wallet")
		const payment = `{"id": "pay_1", "organisation": "writer", "cents": 3}`
		b.deliver(0, payment, http.StatusCreated)
		b.deliver(1, payment, http.StatusOK)
		b.deliver(1, `{"organisation": "writer", "cents": 3}`, http.StatusBadRequest)
		b.completes(1, large, "1500 tokens, OK")

		expect.NoError(b.t, b.redis.Client(b.t).FlushAll(b.t.Context()).Err())
		b.deliver(0, payment, http.StatusOK)
		expect.Equal(b.t, "left for the project", must(b.clients[0].GetBalance(as("writer"), &pb.GetBalanceRequest{Project: "shop"})).GetProjectTokens(), 98500)
		b.awaitBooks("billed 1500 with 0 overage; left 3500, for demo 100, in the wallet 7500")
		b.completes(0, large, "500 tokens, COST_EXCEEDS_LIMIT by wallet")
		b.awaitBooks("billed 2000 with 0 overage; left 3000, for demo 100, in the wallet 0")
	})

	scene("a plan warns, and then serves overage", "grower", "pro", func(b *business) {
		b.completes(0, ask(4500, ""), "4500 tokens, OK")
		b.completes(1, ask(5000, ""), "2500 tokens, RATE_LIMITED by organisation")
		b.awaitBooks("billed 7000 with 2000 overage; left 0, for demo 100, in the wallet 0")
		warnings := b.warningsOf(b.organisation)
		expect.Equal(b.t, "the warnings", []int{<-warnings, <-warnings, len(warnings)}, []int{80, 100, 0})
	})

	scene("an upgrade starts a new period at once", "trial", "free", func(b *business) {
		b.completes(0, ask(5000, ""), "1000 tokens, RATE_LIMITED by organisation")
		b.awaitBooks("billed 1000 with 0 overage; left 0, for demo 100, in the wallet 0")
		b.subscribe("pro", time.Now().Add(-time.Minute))
		b.completes(1, ask(100, ""), "100 tokens, OK")
		b.awaitBooks("billed 100 with 0 overage; left 4900, for demo 100, in the wallet 0")
	})

	scene("the plan sets the open streams", "student", "free", func(b *business) {
		leave := b.completes(0, ask(10, "stall"), "10 tokens, open")
		b.completes(1, ask(10, "stall"), "0 tokens, LOCK_BUSY by streams")
		leave()
		b.awaitBooks("billed 10 with 0 overage; left 990, for demo 100, in the wallet 0")
		b.subscribe("pro", yesterday)
		for i := range 3 {
			b.completes(i%2, ask(10, "stall"), "10 tokens, open")
		}
		b.completes(1, ask(10, "stall"), "0 tokens, LOCK_BUSY by streams")
	})

	scene("the plan sets the requests a minute", "script", "free", func(b *business) {
		for i := range 10 {
			b.completes(i%2, ask(10, ""), "10 tokens, OK")
		}
		b.completes(0, ask(10, ""), "0 tokens, RATE_LIMITED by requests")
		b.awaitBooks("billed 100 with 0 overage; left 900, for demo 100, in the wallet 0")
	})
}
