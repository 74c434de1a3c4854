package interceptor_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/lock"
)

func (r result) unknown() result {
	r.t.Helper()
	return r.refused(codes.FailedPrecondition, interceptor.ReasonIdempotencyOutcomeUnknown, "idempotency")
}

// failOnceCancelled is a handler that ends with the code request.n when its context does.
func failOnceCancelled(ctx context.Context, req *request) (*response, error) {
	<-ctx.Done()
	return failWithN(ctx, req)
}

// forgetfulRecords loses every claim at its first renewal.
type forgetfulRecords struct{ idempotency.Store }

func (forgetfulRecords) Renew(context.Context, idempotency.Ticket) (bool, error) { return false, nil }

func TestErrorAfterALostLeaseIsAnUnknownOutcome(t *testing.T) {
	for name, policy := range map[string]string{
		"lock":  `idempotency: {key: "request.id" store: "sound" %s} lock: {name: "l" key: "request.id" lease: "600ms" store: "forgetful"}`,
		"claim": `idempotency: {key: "request.id" store: "forgetful" lease: "1s" %s}`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			records := idempotency.NewMemoryStore(idempotency.MemoryOptions{})
			opts := []interceptor.Option{
				interceptor.WithIdempotencyStore("sound", records),
				interceptor.WithIdempotencyStore("forgetful", forgetfulRecords{records}),
				interceptor.WithLockStore("forgetful", forgetfulLocks{lock.NewMemoryStore(lock.MemoryOptions{})}),
			}
			first := rig{service: rpc(unary, fmt.Sprintf(policy, "")), opts: opts, handle: failOnceCancelled}.start(t)
			rerun := start(t, `idempotency: {key: "request.id" store: "sound" rerun_abandoned: true}`, opts...)
			for _, code := range []codes.Code{codes.Canceled, codes.Internal, codes.Unavailable} {
				req := &request{Id: code.String(), N: int64(code)}
				first.call(req).fails(code)
				first.call(req).unknown()
			}
			expect.Equal(t, "runs", first.runs.Load(), 3)
			rerun.call(&request{Id: codes.Canceled.String(), N: int64(codes.Canceled)}).says("run 1")
		})
	}
}

func TestHandlerThatCloseGaveUpHasAnUnknownOutcome(t *testing.T) {
	// The store outlives the guard, so that the last write always reaches it.
	records := redisRecords(t)
	replica := rig{service: rpc(unary, `idempotency: {key: "request.id" store: "own"}`), handle: failOnceCancelled, opts: []interceptor.Option{
		interceptor.WithIdempotencyStore("own", records), interceptor.WithCloseTimeout(time.Millisecond),
	}}
	closing, survivor := replica.start(t), replica.start(t)
	cancelled, paid := &request{Id: "1", N: int64(codes.Canceled)}, &request{Id: "2"}
	first, second := closing.background(cancelled), closing.background(paid)
	closing.awaitRuns(2)
	expect.Equal(t, "Close gave up", closing.guard.Close() != nil, true)
	first().fails(codes.Canceled)
	second().ok()
	survivor.call(cancelled).unknown()
	survivor.call(paid).ok().replayed()
}

func TestTheRulesOwnDeadlineIsNotReplayed(t *testing.T) {
	r := rig{service: rpc(unary, `idempotency: {key: "request.id" timeout: "500ms"}`), handle: failOnceCancelled}.start(t)
	late, declined := &request{Id: "1", N: int64(codes.DeadlineExceeded)}, &request{Id: "2", N: int64(codes.NotFound)}
	for _, code := range []codes.Code{codes.DeadlineExceeded, codes.Canceled, codes.Unknown, codes.Internal} {
		stopped := &request{Id: code.String(), N: int64(code)}
		r.call(stopped).fails(code)
		r.call(stopped).unknown()
	}
	r.call(declined).fails(codes.NotFound)
	r.call(declined).fails(codes.NotFound).replayed()

	r = rig{service: rpc(unary, byID), handle: failWithN}.start(t) // a deadline of the handler's own
	r.call(late).fails(codes.DeadlineExceeded)
	r.call(late).fails(codes.DeadlineExceeded).replayed()
}

// observedRecords calls ended each time that a claim has ended.
type observedRecords struct {
	idempotency.Store
	ended func()
}

func (s observedRecords) Finish(ctx context.Context, t idempotency.Ticket, end idempotency.Ending) (bool, error) {
	defer s.ended()
	return s.Store.Finish(ctx, t, end)
}

// retryWhenTheKeyIsFree fails a call, and retries it before the store has
// returned from ending that call's claim.
func retryWhenTheKeyIsFree(t *testing.T, policy string, observe func(ended func()) idempotency.Store, fail func() error) {
	t.Helper()
	var server atomic.Pointer[rig]
	var retried atomic.Bool
	retry := make(chan result, 1)
	r := start(t, policy, interceptor.WithIdempotencyStore("own", observe(func() {
		if !retried.Swap(true) {
			retry <- server.Load().call(&request{Id: "1"})
		}
	})))
	r.handle = func(context.Context, *request) (*response, error) {
		if r.runs.Load() == 1 {
			return nil, fail()
		}
		return &response{Text: "paid"}, nil
	}
	server.Store(r)
	expect.Equal(t, "the first call failed", r.call(&request{Id: "1"}).err != nil, true)
	(<-retry).says("paid")
}

const lockWithoutWait = `lock: {name: "l" wait: "0s"}`

func TestTheKeyIsFreedLast(t *testing.T) {
	const policy = `idempotency: {key: "request.id" store: "own" rerun_abandoned: true}`
	observe := func(ended func()) idempotency.Store {
		return observedRecords{idempotency.NewMemoryStore(idempotency.MemoryOptions{}), ended}
	}
	noEffect := func() error { return interceptor.NoEffect(status.Error(codes.Unavailable, "nothing happened")) }
	t.Run("after the lock", func(t *testing.T) { retryWhenTheKeyIsFree(t, policy+lockWithoutWait, observe, noEffect) })
	t.Run("after the reservation", func(t *testing.T) {
		retryWhenTheKeyIsFree(t, policy+limit("a", `count_if: "status.code == OK" wait: "0s"`+onceAMinute), observe, noEffect)
	})
	t.Run("after a panic", func(t *testing.T) {
		retryWhenTheKeyIsFree(t, policy+lockWithoutWait, observe, func() error { panic("boom") })
	})
}
