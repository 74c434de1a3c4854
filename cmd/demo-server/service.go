package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/cmd/demo-server/internal/demov1"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/lock"
)

// accountService has no code for counting, deduplicating or locking: the guard
// has done that before a handler runs. Its SMS gateway, bank, rate provider and
// model are make-believe.
type accountService struct {
	demov1.UnimplementedAccountServiceServer
	guard  *interceptor.Guard // for balances and top-ups
	ledger *ledger
	rate   atomic.Pointer[demov1.GetRateResponse] // the provider's latest
}

func newAccountService() *accountService {
	return &accountService{ledger: newLedger()}
}

// The limit counts by the text of the number, so each number must have one spelling.
var e164 = regexp.MustCompile(`^\+[1-9][0-9]{6,14}$`)

func (*accountService) SendCode(_ context.Context, req *demov1.SendCodeRequest) (*demov1.SendCodeResponse, error) {
	if !e164.MatchString(req.GetPhone()) {
		return nil, status.Error(codes.InvalidArgument, "phone must be a + and digits only, such as +15550100")
	}
	return &demov1.SendCodeResponse{Sent: !strings.HasSuffix(req.GetPhone(), "0000")}, nil
}

func (*accountService) Login(_ context.Context, req *demov1.LoginRequest) (*demov1.LoginResponse, error) {
	user, known := users[req.GetUsername()]
	if !sameSecret(req.GetPassword(), user.password) || !known {
		return nil, status.Error(codes.Unauthenticated, "wrong username or password")
	}
	return &demov1.LoginResponse{Token: user.token}, nil
}

const bankDelay = 200 * time.Millisecond

func (s *accountService) Transfer(ctx context.Context, req *demov1.TransferRequest) (*demov1.TransferResponse, error) {
	from, to, cents := req.GetFrom(), req.GetTo(), req.GetCents()
	_, known := users[to]
	switch {
	case from != userOf(ctx):
		return nil, interceptor.NoEffect(status.Error(codes.PermissionDenied, "from must be your own account"))
	case !known || to == from:
		return nil, status.Error(codes.InvalidArgument, "to must be another user's account")
	case cents <= 0:
		return nil, status.Error(codes.InvalidArgument, "cents must be above zero")
	}

	// Only the lock keeps this check true until the money moves.
	token, _ := lock.TokenFor(ctx, "account", from)
	if s.ledger.balance(from, token) < cents {
		return nil, status.Error(codes.FailedPrecondition, "insufficient funds")
	}
	// NoEffect tells the guard that nothing happened, so a retry runs afresh.
	select {
	case <-time.After(bankDelay):
	case <-ctx.Done():
		return nil, interceptor.NoEffect(status.Error(codes.Aborted, "interrupted before any money moved"))
	}
	left, ok := s.ledger.move(from, to, cents, token)
	if !ok {
		return nil, interceptor.NoEffect(status.Error(codes.Aborted, "overtaken by another transfer before any money moved"))
	}
	return &demov1.TransferResponse{TransferId: "tr_" + rand.Text()[:10], BalanceCents: left}, nil
}

func (s *accountService) GetRate(context.Context, *demov1.GetRateRequest) (*demov1.GetRateResponse, error) {
	rate := &demov1.GetRateResponse{UsdPerEur: float64(1080+time.Now().Minute()) / 1000}
	s.rate.Store(rate)
	return rate, nil
}

// lastRate answers in place of GetRate's refusals, if this replica knows a rate.
func (s *accountService) lastRate(_ context.Context, r interceptor.Rejection) (proto.Message, error) {
	if rate := s.rate.Load(); rate != nil {
		return &demov1.GetRateResponse{UsdPerEur: rate.GetUsdPerEur(), Cached: true}, nil
	}
	return r.Response, r.Err
}

// Complete repeats the prompt, at one token a word.
func (*accountService) Complete(_ context.Context, req *demov1.CompleteRequest) (*demov1.CompleteResponse, error) {
	if req.GetMaxTokens() == 0 {
		return nil, status.Error(codes.InvalidArgument, "max_tokens must be above zero")
	}
	words := strings.Fields(req.GetPrompt())
	used := min(uint32(len(words)), req.GetMaxTokens())
	return &demov1.CompleteResponse{Text: strings.Join(words[:used], " "), UsedTokens: used}, nil
}

func (*accountService) Chat(stream demov1.AccountService_ChatServer) error {
	user := userOf(stream.Context())
	for {
		req, err := stream.Recv() // waits for the message's turn
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		text := fmt.Sprintf("%s in %s: %s", user, req.GetRoom(), req.GetText())
		if err := stream.Send(&demov1.ChatResponse{Text: text}); err != nil {
			return err
		}
	}
}

func (*accountService) Ping(context.Context, *demov1.PingRequest) (*demov1.PingResponse, error) {
	return &demov1.PingResponse{}, nil
}
