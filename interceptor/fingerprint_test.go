package interceptor_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/engine/answer"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func (r result) reused() result {
	r.t.Helper()
	return r.refused(codes.InvalidArgument, interceptor.ReasonIdempotencyKeyReused, "idempotency")
}

func (r result) inProgress() result {
	r.t.Helper()
	return r.refused(codes.Aborted, interceptor.ReasonIdempotencyInProgress, "idempotency")
}

const (
	wholeRequest = ``
	byAmount     = `fingerprint: "request.n"`
	byPayee      = `fingerprint: ["request.n", "request.phone"]`
)

// deploy starts a replica whose handler does what request.phone says.
func deploy(t *testing.T, store idempotency.Store, options string) *rig {
	t.Helper()
	r := start(t, `idempotency: {key: "request.id" store: "own" wait: "0s" `+options+`}`,
		interceptor.WithIdempotencyStore("own", store), interceptor.WithMaxResultSize(100), interceptor.WithCloseTimeout(time.Millisecond))
	r.handle = func(ctx context.Context, req *request) (*response, error) {
		switch req.GetPhone() {
		case "panics":
			panic("boom")
		case "hangs":
			<-ctx.Done()
		case "overflows":
			return &response{Text: strings.Repeat("x", 100)}, nil
		}
		return &response{Text: "paid"}, nil
	}
	return r
}

// versionlessRecords is a store that knows nothing of fingerprint versions.
type versionlessRecords struct{ idempotency.Store }

func (s versionlessRecords) Claim(ctx context.Context, t idempotency.Ticket) (idempotency.Record, bool, error) {
	t.FingerprintVersion = 0
	return s.Store.Claim(ctx, t)
}

func (s versionlessRecords) Finish(ctx context.Context, t idempotency.Ticket, end idempotency.Ending) (bool, error) {
	t.FingerprintVersion = 0
	return s.Store.Finish(ctx, t, end)
}

// earlierRelease writes no version into the answer either.
type earlierRelease struct{ versionlessRecords }

func (s earlierRelease) Finish(ctx context.Context, t idempotency.Ticket, end idempotency.Ending) (bool, error) {
	if a, err := answer.Decode(end.Result, &response{}); err == nil {
		a.FingerprintVersion = 0
		end.Result, _ = a.Encode()
	}
	return s.versionlessRecords.Finish(ctx, t, end)
}

func redisRecords(t *testing.T) *idempotency.RedisStore {
	t.Helper()
	store, err := idempotency.NewRedisStore(redistest.Start(t).Client(t), idempotency.RedisOptions{Timeout: 20 * time.Second})
	expect.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	return store
}

func TestRetryAcrossAChangeOfFingerprint(t *testing.T) {
	postgres, _ := postgresStore(t, pgtest.Start(t))
	for name, store := range map[string]idempotency.Store{
		"redis":    redisRecords(t),
		"postgres": postgres,
		"own":      versionlessRecords{idempotency.NewMemoryStore(idempotency.MemoryOptions{})},
	} {
		t.Run(name, func(t *testing.T) {
			replicas := map[string]*rig{}
			for _, rule := range []string{wholeRequest, byAmount, byPayee} {
				replicas[rule] = deploy(t, store, rule)
			}
			for before, old := range replicas {
				for after, next := range replicas {
					id := fmt.Sprint(before, " to ", after)
					paid, large := &request{Id: id, N: 1}, &request{Id: id + " large", Phone: "overflows"}
					old.call(paid).says("paid")
					old.call(large).ok()
					runs := next.runs.Load()
					if before == after || before == wholeRequest {
						next.call(paid).says("paid").replayed()
						next.call(large).refused(codes.FailedPrecondition, interceptor.ReasonIdempotencyResultNotStored, "idempotency")
					} else {
						next.call(paid).unknown()
						next.call(large).unknown()
					}
					if different := next.call(&request{Id: id, N: 2}); before == after {
						different.reused()
					} else {
						different.unknown()
					}
					expect.Equal(t, id+": runs", next.runs.Load(), runs)
				}
			}
		})
	}
}

func TestUnfinishedCallAcrossAChangeOfFingerprint(t *testing.T) {
	store := redisRecords(t)
	for _, before := range []string{wholeRequest, byAmount} {
		old := deploy(t, store, before)
		running, abandoned := &request{Id: "running " + before, Phone: "hangs"}, &request{Id: "abandoned " + before, Phone: "panics"}
		old.background(running)
		old.awaitRuns(1)
		old.call(abandoned).fails(codes.Unknown)
		old.call(&request{Id: running.GetId(), N: 1}).reused()
		old.call(&request{Id: abandoned.GetId(), N: 1}).reused()

		for _, after := range []string{wholeRequest, byAmount, byPayee} {
			if after == before {
				continue
			}
			next := deploy(t, store, after+` rerun_abandoned: true`)
			next.call(abandoned).unknown()
			if got := next.call(running); before == wholeRequest {
				got.inProgress()
			} else {
				got.unknown()
			}
			expect.Equal(t, "runs", next.runs.Load(), 0)
		}
	}
}

func TestRecordsWithoutAFingerprintVersion(t *testing.T) {
	store := redisRecords(t)
	earlier := earlierRelease{versionlessRecords{store}}
	whole, narrow := deploy(t, store, wholeRequest), deploy(t, store, byAmount)

	deploy(t, earlier, wholeRequest).call(&request{Id: "whole"}).ok()
	whole.call(&request{Id: "whole"}).replayed()
	whole.call(&request{Id: "whole", N: 1}).reused()
	narrow.call(&request{Id: "whole"}).replayed()

	old := deploy(t, earlier, byAmount)
	old.background(&request{Id: "running", Phone: "hangs"})
	old.awaitRuns(1)
	old.call(&request{Id: "narrow"}).ok()
	old.call(&request{Id: "abandoned", Phone: "panics"}).fails(codes.Unknown)
	narrow.call(&request{Id: "narrow"}).replayed()
	deploy(t, store, byPayee).call(&request{Id: "narrow"}).unknown()
	whole.call(&request{Id: "running", Phone: "hangs"}).inProgress()
	whole.call(&request{Id: "abandoned", Phone: "panics"}).unknown()
	expect.Equal(t, "runs", whole.runs.Load()+narrow.runs.Load(), 0)
}

func TestSpellingOutTheDefaultFingerprintChangesNothing(t *testing.T) {
	store := idempotency.NewMemoryStore(idempotency.MemoryOptions{})
	deploy(t, store, `fingerprint: "request"`).call(&request{Id: "1"}).ok()
	next := deploy(t, store, wholeRequest)
	next.call(&request{Id: "1"}).replayed()
	next.call(&request{Id: "1", N: 1}).reused()
}

// claimHook calls after whenever a claim has been refused.
type claimHook struct {
	idempotency.Store
	after func()
}

func (s claimHook) Claim(ctx context.Context, t idempotency.Ticket) (idempotency.Record, bool, error) {
	record, granted, err := s.Store.Claim(ctx, t)
	if !granted {
		s.after()
	}
	return record, granted, err
}

func TestKeyFreedDuringTheComparisonRunsUnderTheNewRule(t *testing.T) {
	store := idempotency.NewMemoryStore(idempotency.MemoryOptions{})
	old := deploy(t, store, wholeRequest)
	old.call(&request{Id: "1"}).ok()
	next := deploy(t, claimHook{store, func() {
		expect.Equal(t, "deleting the record", old.guard.Admin().DeleteRecord(t.Context(), admin.RecordKey{Method: "Call", Key: []string{"1"}}), nil)
	}}, byAmount)
	next.call(&request{Id: "1"}).inProgress()
	next.call(&request{Id: "1"}).says("paid").trails("idempotency-replayed", "")
	expect.Equal(t, "runs", next.runs.Load(), 1)
}
