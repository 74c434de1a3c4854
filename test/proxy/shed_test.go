package proxy_test

import (
	"context"
	"testing"

	"google.golang.org/grpc"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

const shed = "SERVER_OVERLOADED"

func TestAShedCallReachesNoUpstreamAndIsFree(t *testing.T) {
	t.Parallel()
	const oneSlot = `shed: {name: "gpu" min: 1 max: 1 wait: "0s"}`
	f := start(t, rig.Methods{"Get": oneSlot, "Pay": oneSlot + oneAnHour + anonymous, "Stream": oneSlot})
	holder := f.Go("Get", &request{}, "hold", "1")
	f.AwaitRuns(t, 1)
	refused := f.Call("Pay", &request{}, key, "k").Is(shed).By("gpu")
	expect.Equal(t, "it says when to retry", refused.RetryAfter > 0, true)
	r, _ := f.Stream(t.Context(), "Stream", &request{}, 9)
	r.Is(shed)
	expect.Equal(t, "calls that got through", f.calls(), 1)
	f.Release(t)
	holder().Is(rig.OK)
	f.Call("Pay", &request{}, key, "k").Is(rig.OK)

	// A stream gives up its slot with its first message.
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	f.handleWith(func(s grpc.ServerStream) error {
		err := s.SendMsg(&response{})
		if method, _ := grpc.MethodFromServerStream(s); method == rig.FullMethod("Stream") {
			<-s.Context().Done()
		}
		return err
	})
	s := open(t, ctx, f.Conn, rig.FullMethod("Stream"))
	expect.NoError(t, s.SendMsg(&request{}))
	expect.NoError(t, s.CloseSend())
	expect.NoError(t, s.RecvMsg(new(response)))
	f.Call("Get", &request{}).Is(rig.OK)
}

func TestPriorityReadsVarsAndTheRequest(t *testing.T) {
	t.Parallel()
	f := start(t, rig.Methods{"Get": `shed: {name: "gpu" min: 1 max: 1 wait: "1m" priority: "int(vars.rank) + size(request.id)"}`}, "--identify", "upstream")
	f.identifyWith(func(q *question) (*identity, error) {
		return &identity{Vars: map[string]string{"rank": q.GetHeaders()[auth]}}, nil
	})
	holder := f.Go("Get", &request{}, auth, "0", "hold", "1")
	f.AwaitRuns(t, 1)
	queue := func(n float64, id, rank string) func() rig.Result {
		call := f.Go("Get", &request{Id: id}, auth, rank)
		expect.Await(t, "the call to queue", func() bool { return f.proxy.Metric(`protoguard_shed_queued{rule="gpu",shadow="false"}`) == n })
		return call
	}
	low, middle, high := queue(1, "", "0"), queue(2, "", "1"), queue(3, "abc", "0")
	f.Release(t)
	holder().Is(rig.OK)
	high().Is(rig.OK).Says("run 2")
	middle().Is(rig.OK).Says("run 3")
	low().Is(rig.OK).Says("run 4")
}
