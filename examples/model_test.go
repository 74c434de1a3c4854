package examples_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"iter"
	"net/http"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/admin"
	pb "github.com/protoguard/protoguard/examples/internal/recipesv1"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/ledger"
)

const billingSchema = `
CREATE TABLE organisations (name text PRIMARY KEY, plan text NOT NULL, period_start timestamptz NOT NULL, period_end timestamptz NOT NULL);
CREATE TABLE projects (organisation text REFERENCES organisations, name text, budget bigint NOT NULL, PRIMARY KEY (organisation, name))`

// The wallet counts millionths of a dollar.
const unitsPerCent = 10_000

// prices has what a token of each model takes from the wallet.
var prices = map[string]string{"small": "0", "large": "15"}

// A modelAPI is one replica of the paid service. billing_test.go runs two.
type modelAPI struct {
	pb.UnimplementedModelServiceServer
	guard    *interceptor.Guard
	db       *sql.DB
	generate func(context.Context, *pb.CompleteRequest) iter.Seq2[*pb.CompleteResponse, error]
	warn     func(organisation string, percent int)
}

func (m *modelAPI) guardOptions(ctx context.Context) ([]interceptor.Option, error) {
	book, err := ledger.NewPostgres(m.db, ledger.Options{})
	if err != nil {
		return nil, err
	}
	if err := book.Migrate(ctx); err != nil {
		return nil, err
	}
	return []interceptor.Option{
		interceptor.WithLedger(book),
		interceptor.WithUser(userOf), // the organisation
		interceptor.WithVar("plan", m.column(`plan`)),
		interceptor.WithVar("period_start", m.column(`to_json(period_start) #>> '{}'`)),
		interceptor.WithVar("period_end", m.column(`to_json(period_end) #>> '{}'`)),
		interceptor.WithVar("project_budget", m.projectBudget),
		interceptor.WithVar("price", price),
		interceptor.WithThresholdHook(func(_ context.Context, e interceptor.ThresholdEvent) { m.warn(e.Key[0], e.Percent) }),
	}, nil
}

// A variable is read for each call, and each second of a stream. A busy service would cache the rows.
func (m *modelAPI) column(expression string) func(context.Context, proto.Message) (string, error) {
	return func(ctx context.Context, _ proto.Message) (value string, err error) {
		err = m.db.QueryRowContext(ctx, `SELECT `+expression+` FROM organisations WHERE name = $1`, userOf(ctx)).Scan(&value)
		return value, err
	}
}

func (m *modelAPI) projectBudget(ctx context.Context, req proto.Message) (budget string, err error) {
	err = m.db.QueryRowContext(ctx, `SELECT budget FROM projects WHERE organisation = $1 AND name = $2`,
		userOf(ctx), req.(*pb.CompleteRequest).GetProject()).Scan(&budget)
	if errors.Is(err, sql.ErrNoRows) {
		return "", status.Error(codes.NotFound, "there is no such project")
	}
	return budget, err
}

func price(_ context.Context, req proto.Message) (string, error) {
	if units, known := prices[req.(*pb.CompleteRequest).GetModel()]; known {
		return units, nil
	}
	return "", status.Error(codes.NotFound, "there is no such model")
}

// Complete has no code for billing. Send spends each message's tokens first, or fails with the refusal.
func (m *modelAPI) Complete(req *pb.CompleteRequest, stream pb.ModelService_CompleteServer) error {
	for piece, err := range m.generate(stream.Context(), req) {
		if err != nil {
			return err
		}
		if err := stream.Send(piece); err != nil {
			return err
		}
	}
	return nil
}

func (m *modelAPI) GetBalance(ctx context.Context, req *pb.GetBalanceRequest) (*pb.GetBalanceResponse, error) {
	quotas, err := m.guard.Peek(ctx, pb.ModelService_Complete_FullMethodName, &pb.CompleteRequest{Project: req.GetProject(), Model: "large"})
	if err != nil {
		return nil, err
	}
	balance := &pb.GetBalanceResponse{}
	for _, q := range quotas {
		switch q.Rule {
		case "organisation":
			balance.OrganisationTokens, balance.OverageTokens = q.Remaining, q.Overage
		case "project":
			balance.ProjectTokens = q.Remaining
		case "wallet":
			balance.Wallet = q.Remaining
		}
	}
	return balance, nil
}

// topUp is the payment provider's webhook. Mount it behind a check of their signature.
func (m *modelAPI) topUp(w http.ResponseWriter, r *http.Request) {
	var paid struct {
		ID, Organisation string
		Cents            int32
	}
	if err := json.NewDecoder(r.Body).Decode(&paid); err != nil || paid.Organisation == "" {
		http.Error(w, "not a payment", http.StatusBadRequest)
		return
	}
	granted, err := m.guard.Admin().Grant(r.Context(),
		admin.Target{Rule: "wallet", Key: []string{paid.Organisation}},
		admin.Adjustment{ID: paid.ID, Units: int64(paid.Cents) * unitsPerCent, UntilUsed: true})
	switch {
	case errors.Is(err, admin.ErrInvalid):
		http.Error(w, err.Error(), http.StatusBadRequest)
	case err != nil:
		http.Error(w, "deliver it again", http.StatusServiceUnavailable)
	case !granted.Duplicate:
		w.WriteHeader(http.StatusCreated)
	}
}

// invoice returns an organisation's tokens in a period, and how many of them to charge as overage.
func (m *modelAPI) invoice(ctx context.Context, organisation string, periodEnd time.Time) (tokens, overage int64, err error) {
	err = m.db.QueryRowContext(ctx, `
		SELECT coalesce(sum(units), 0), coalesce(sum(overage), 0) FROM protoguard_usage
		WHERE rule = 'organisation' AND key[1] = $1 AND period_end = $2`, organisation, periodEnd).Scan(&tokens, &overage)
	return tokens, overage, err
}
