package doors_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// replicas starts two servers on one Redis.
func replicas(t *testing.T, policy string) (a, b *server) {
	redis, namespace := redistest.Shared(t, "redis"), interceptor.WithNamespace(redistest.Namespace(t))
	return startWith(t, policy, interceptor.WithRedis(redis.Client(t)), namespace), startWith(t, policy, interceptor.WithRedis(redis.Client(t)), namespace)
}

func TestDoorsShareACounter(t *testing.T) {
	a, b := replicas(t, `rate_limit: {name: "r" algorithm: ALGORITHM_SLIDING_WINDOW limit: {count: 30 per: "1d"}}`)
	doors := append(a.doors(), b.doors()...)
	expect.Equal(t, "outcomes", rig.Flood(96, func(i int) rig.Result {
		r := doors[i%len(doors)].ask(t, &request{})
		return rig.Result{Outcome: r.status.Code().String()}
	}), rig.Tally{"OK": 30, "ResourceExhausted": 66})
}

func TestDoorsShareALock(t *testing.T) {
	a, b := replicas(t, `lock: {name: "l" key: "request.id" wait: "0s"}`)
	others := b.doors()
	a.handle = func(_ context.Context, req *request, _, _ metadata.MD) (*response, error) {
		for _, d := range others {
			if r := d.ask(t, req).is(t, rig.Busy); d.plain {
				expect.Equal(t, "the status", r.httpStatus, http.StatusConflict)
			}
		}
		return &response{}, nil
	}
	a.each(func(t *testing.T, holder door) {
		holder.ask(t, &request{Id: holder.name}).is(t, "OK")
		expect.Equal(t, "runs beside the holder", b.ran(holder.name), 0)
	})
}

func TestARecordInAnotherFormatCountsAsARefusal(t *testing.T) {
	var decisions []string
	s := start(t, idempotent, interceptor.WithDecisionHook(func(_ context.Context, d interceptor.Decision) {
		decisions = append(decisions, fmt.Sprint(d.Result, " ", d.Reason))
	}))
	serveOnce(s.route("Call", func(http.ResponseWriter, *http.Request) {}), "/", "", "{}", headers(key, "k"))
	s.doDoor().ask(t, &request{}, key, "k").is(t, notStored)
	expect.Equal(t, "the decisions", decisions, []string{"allowed ", "refused " + notStored})
}

func TestDoorsReplayEachOther(t *testing.T) {
	a, b := replicas(t, idempotent)
	failed, err := status.New(codes.NotFound, "no such order").WithDetails(&errdetails.ResourceInfo{ResourceName: "orders/7"})
	expect.NoError(t, err)
	a.handle = func(_ context.Context, req *request, header, trailer metadata.MD) (*response, error) {
		header.Append("receipt", "one", "two")
		header.Append("receipt-bin", "\x00\xff,")
		trailer.Append("cost-bin", "\xfe\n")
		if req.GetN() != 0 {
			return nil, failed.Err()
		}
		return &response{Text: req.GetId()}, nil
	}
	seconds := b.doors()
	a.each(func(t *testing.T, first door) {
		for n, outcome := range []string{"OK", "NotFound"} {
			req := &request{Id: first.name + outcome, N: int64(n)}
			first.ask(t, req, key, req.GetId()).is(t, outcome)
			for _, second := range seconds {
				t.Run(outcome+"/"+second.name, func(t *testing.T) {
					spelling := `"` + req.GetId() + `"`
					if second.speaksGRPC() {
						spelling = req.GetId()
					}
					r := second.ask(t, req, key, spelling)
					switch fromRoute, toRoute := first.name == "route", second.name == "route"; {
					case outcome == "OK" && fromRoute != toRoute:
						r.is(t, notStored).has(t, "idempotency-replayed", "", "receipt", "")
						return
					case outcome == "OK":
						r.is(t, outcome).says(t, req.GetId())
					case fromRoute || toRoute:
						r.is(t, outcome)
					default:
						expect.Equal(t, "the status is the same", proto.Equal(r.status.Proto(), failed.Proto()), true)
					}
					if first.name != "route" && (second.speaksGRPC() || strings.HasPrefix(second.name, "v")) {
						r.has(t, "idempotency-replayed", "true")
						expect.Equal(t, "the header", r.header["receipt"], []string{"one", "two"})
						expect.Equal(t, "the binary header", r.header["receipt-bin"], []string{"\x00\xff,"})
						expect.Equal(t, "the trailer", r.trailer["cost-bin"], []string{"\xfe\n"})
					}
				})
			}
			expect.Equal(t, "runs", a.ran(req.GetId())+b.ran(req.GetId()), 1)
		}
	})
}

func TestAProtocolsOwnFieldsAreNotReplayedInAnother(t *testing.T) {
	s := start(t, idempotent)
	s.handle = func(_ context.Context, _ *request, header, _ metadata.MD) (*response, error) {
		header.Append("keep-alive", "timeout=5")
		header.Append("connect-accept-encoding", "none")
		header.Append("content-encoding", "identity")
		header.Append("receipt", "kept")
		return &response{Text: "done"}, nil
	}
	grpc := s.grpcDoor()
	for _, d := range s.connectDoors() {
		for i, pair := range [][2]door{{grpc, d}, {d, grpc}} {
			k := d.name + strings.Repeat("!", i)
			pair[0].ask(t, &request{}, key, k).is(t, "OK")
			r := pair[1].ask(t, &request{}, key, k).says(t, "done").has(t, "receipt", "kept", "keep-alive", "", "connect-accept-encoding", "")
			expect.Equal(t, "the encoding is replayed", r.field("content-encoding") == "identity", false)
		}
	}
}

func TestAHeaderWithControlCharactersIsReplayedOverGRPC(t *testing.T) {
	s := start(t, idempotent)
	s.handle = func(_ context.Context, _ *request, header, _ metadata.MD) (*response, error) {
		header.Append("file", "a\x00b\r\nc\x7fd")
		header.Append("no name", "dropped")
		return &response{Text: "done"}, nil
	}
	for _, d := range s.connectDoors() {
		d.ask(t, &request{}, key, d.name)
		s.grpcDoor().ask(t, &request{}, key, d.name).is(t, "OK").has(t, "idempotency-replayed", "true", "file", "a b  c d")
	}
}
