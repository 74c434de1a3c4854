package doors_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

func TestNoCodeFreesTheKey(t *testing.T) {
	s := start(t, idempotent)
	s.each(func(t *testing.T, d door) {
		for _, code := range []codes.Code{codes.Unavailable, codes.Aborted, codes.ResourceExhausted, codes.Unauthenticated, codes.PermissionDenied} {
			req := &request{Id: d.name + code.String(), N: int64(code)}
			d.ask(t, req, key, req.GetId()).is(t, code.String())
			d.ask(t, req, key, req.GetId()).is(t, "IDEMPOTENCY_OUTCOME_UNKNOWN")
			expect.Equal(t, "runs after "+code.String(), s.ran(req.GetId()), 1)
		}
	})
}

func TestNoEffectFreesTheKeyAndChangesNoAnswer(t *testing.T) {
	st, err := status.New(codes.NotFound, "no such bank").WithDetails(&errdetails.ResourceInfo{ResourceName: "bank"})
	expect.NoError(t, err)
	s := start(t, idempotent)
	s.handle = func(_ context.Context, req *request, _, _ metadata.MD) (*response, error) {
		err := st.Err()
		if strings.HasPrefix(req.GetId(), "v1") {
			err = asV1(err)
		} else if strings.HasPrefix(req.GetId(), "v2") {
			err = asV2(err)
		}
		return nil, interceptor.NoEffect(err)
	}
	s.each(func(t *testing.T, d door) {
		req := &request{Id: d.name}
		for _, got := range []result{d.ask(t, req, key, d.name), d.ask(t, req, key, d.name), d.call(t.Context(), "Free", req, headers())} {
			if !proto.Equal(got.status.Proto(), st.Proto()) {
				t.Errorf("the caller got %v", got.status.Proto())
			}
		}
		expect.Equal(t, "runs", s.ran(d.name), 3)
	}, s.routeDoor().name) // which has no error to wrap
}

func TestAnInnerCallsNoEffectFreesOnlyItsOwnKey(t *testing.T) {
	down := status.Error(codes.Unavailable, "down")
	runner := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryOptions{}), idempotency.Options{})
	defer runner.Close()
	s := start(t, idempotent)
	inner := map[string]func(context.Context) error{
		"Guard": func(ctx context.Context) error {
			_, err := s.guard.Do(ctx, rig.FullMethod("Free"), &request{}, func(context.Context) (proto.Message, error) { return nil, interceptor.NoEffect(down) })
			expect.Equal(t, "the message", status.Convert(err).Message(), "down")
			return err
		},
		"Runner": func(ctx context.Context) error {
			_, err := runner.Do(ctx, idempotency.Request{Key: "k"}, func(context.Context) ([]byte, error) { return nil, errors.Join(down, idempotency.ErrNoEffect) })
			return err
		},
	}
	s.handle = func(ctx context.Context, req *request, _, _ metadata.MD) (*response, error) {
		err := inner[req.GetPhone()](ctx)
		expect.Equal(t, "errors.Is", errors.Is(err, idempotency.ErrNoEffect), true)
		if req.GetN() == 2 {
			return nil, fmt.Errorf("%w: %w", err, idempotency.ErrNoEffect)
		}
		return nil, err
	}
	d := s.grpcDoor()
	for name := range inner {
		for runs := 1; runs <= 2; runs++ {
			req := &request{Id: fmt.Sprint(name, runs), Phone: name, N: int64(runs)}
			d.ask(t, req, key, req.GetId()).is(t, "Unavailable")
			d.ask(t, req, key, req.GetId())
			expect.Equal(t, "runs of "+req.GetId(), s.ran(req.GetId()), runs)
		}
	}
}
