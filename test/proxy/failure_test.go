package proxy_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proctest"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

const lockedQuota = `
	rate_limit: {name: "quota" limit: {count: 1 calendar: CALENDAR_YEAR}}
	lock: {name: "l" key: "method" wait: "0s"}`

// everyCharge has one unit of each kind of limit, and a lock.
const everyCharge = oneAnHour + lockedQuota + `
	rate_limit: {name: "outcome" count_if: "status.code != NOT_FOUND" limit: {count: 1 per: "1h"} wait: "0s"}`

func TestACallThatFindsNoUpstreamIsFree(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string][]string{"memory": nil, "redis": onRedis(t, redistest.Namespace(t))} {
		t.Run(name, func(t *testing.T) {
			addr := proctest.Address(proctest.Port(t))
			p := proxytest.Start(t, binary, append(flags, "--upstream", addr,
				"--image", image(t, rig.Methods{"Pay": everyCharge + anonymous, "Get": oneAnHour, "Stream": everyCharge, "StreamPlain": oneAnHour,
					"Quota": lockedQuota, "PayQuota": lockedQuota + anonymous, "StreamQuota": lockedQuota}))...)
			c := rig.Dial(t, p.Addr)
			callAll := func(outcome string) {
				t.Helper()
				c.Call("Pay", &request{}, key, "k").Is(outcome)
				c.Call("Get", &request{}).Is(outcome)
				c.Call("Quota", &request{}).Is(outcome)
				c.Call("PayQuota", &request{}, key, outcome).Is(outcome)
				for _, method := range []string{"Stream", "StreamPlain", "StreamQuota"} {
					r, _ := c.Stream(t.Context(), method, &request{}, 9)
					r.Is(outcome)
				}
			}
			callAll("Unavailable")
			callAll("Unavailable")
			_, err := p.Get("/readyz")
			contains(t, err.Error(), "503", "upstream")
			expect.Equal(t, "failures", p.Metric(`protoguard_proxy_upstream_failures_total{outcome="not_delivered"}`), 14)
			message := finish(open(t, t.Context(), c.Conn, "/free.S/M")).Message()
			expect.Equal(t, "the caller learns the upstream's address", strings.Contains(message, addr), false)

			newUpstream(t).serve(proxytest.ListenAt(t, addr))
			p.AwaitReady()
			callAll(rig.OK)
			callAll(rig.Limited)
		})
	}
}

// The rules would free the key and the unit if the error were the upstream's own.
const trusting = `idempotency: {scope: "''" store_if: "status.code == OK"}
	rate_limit: {name: "ok" count_if: "status.code == OK" limit: {count: 1 per: "1h"} wait: "0s"}`

func wantUnknownOutcome(t *testing.T, c *rig.Client) {
	t.Helper()
	c.Call("Pay", &request{}, key, "k").Is(unknown)
	c.Call("Pay", &request{}, key, "other").Is(rig.Limited)
}

func TestABrokenConnectionLeavesTheOutcomeUnknown(t *testing.T) {
	t.Parallel()
	f := start(t, rig.Methods{"Pay": trusting})
	for range 2 {
		f.Call("Pay", &request{N: int64(codes.Unavailable)}, key, "own").Is("Unavailable")
	}
	first := f.Go("Pay", &request{}, key, "k", "hold", "1")
	f.AwaitRuns(t, 3)
	f.listener.Break()
	first().Is("Unavailable")
	wantUnknownOutcome(t, f.Client)
	expect.Equal(t, "calls", f.calls(), 3)
	expect.Equal(t, "failures", f.proxy.Metric(`protoguard_proxy_upstream_failures_total{outcome="unknown"}`), 1)
}

func TestAnAnswerThatCannotBeForwardedLeavesTheOutcomeUnknown(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		responses []*response
		outcome   string
	}{
		"too large": {[]*response{{Text: strings.Repeat("x", 2000)}}, "ResourceExhausted"},
		"none":      {nil, "Internal"},
		"two":       {[]*response{{}, {}}, "Internal"},
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, rig.Methods{"Pay": trusting}, "--max-message-size", "1000")
			f.handleWith(func(s grpc.ServerStream) error {
				for _, res := range c.responses {
					_ = s.SendMsg(res)
				}
				return nil
			})
			f.Call("Pay", &request{}, key, "k").Is(c.outcome)
			wantUnknownOutcome(t, f.Client)
		})
	}
}

func TestWhatHTTP2SaysOfACall(t *testing.T) {
	t.Parallel()
	reset := func(code http2.ErrCode) func(*http2.Framer, uint32) {
		return func(f *http2.Framer, stream uint32) { _ = f.WriteRSTStream(stream, code) }
	}
	for name, c := range map[string]struct {
		answer  func(*http2.Framer, uint32)
		outcome string
		free    bool
	}{
		"refused": {reset(http2.ErrCodeRefusedStream), "Unavailable", true},
		"goaway":  {func(f *http2.Framer, _ uint32) { _ = f.WriteGoAway(0, http2.ErrCodeNo, nil) }, "Unavailable", true},
		"reset":   {reset(http2.ErrCodeInternal), "Internal", false},
		"bad gateway": {func(f *http2.Framer, stream uint32) {
			_ = f.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, EndHeaders: true, EndStream: true, BlockFragment: headerBlock(":status", "502")})
		}, "Unavailable", false},
	} {
		t.Run(name, func(t *testing.T) {
			server := serveFrames(t, c.answer)
			p := proxytest.Start(t, binary, "--upstream", server.addr, "--image", image(t, rig.Methods{"Pay": trusting, "Stream": oneAnHour}))
			client := rig.Dial(t, p.Addr)
			client.Call("Pay", &request{}, key, "k").Is(c.outcome)
			if !c.free {
				expect.Equal(t, "times sent", server.requests.Load(), 1)
				wantUnknownOutcome(t, client)
				return
			}
			client.Call("Pay", &request{}, key, "k").Is(c.outcome)
			for range 2 {
				r, _ := client.Stream(t.Context(), "Stream", &request{}, 1)
				r.Is(c.outcome)
			}
			expect.Equal(t, "two attempts at most for each call", server.requests.Load() <= 8, true)
		})
	}
}

// turnAwayFirst serves one connection. Once a request's first bytes have come, it calls prepare and sends GOAWAY.
func turnAwayFirst(listener net.Listener, prepare func()) {
	conn, err := listener.Accept()
	if err != nil {
		return
	}
	new(frameServer).serve(conn, func(f *http2.Framer, _ uint32) {
		for frame, err := f.ReadFrame(); err == nil && frame.Header().Type != http2.FrameData; {
			frame, err = f.ReadFrame()
		}
		prepare()
		_ = f.WriteGoAway(0, http2.ErrCodeNo, nil)
	})
}

func TestACallBeyondAGoAwayMovesToANewConnection(t *testing.T) {
	t.Parallel()
	rules := image(t, rig.Methods{"Pay": lockedQuota + anonymous, "Stream": oneAnHour, "Free": ""})
	for _, method := range []string{"Pay", "Stream", "Free"} {
		for _, size := range []int{1, 1 << 20} { // by default, gRPC keeps 256 KiB for another attempt
			u, listener := newUpstream(t), proxytest.Listen(t)
			go turnAwayFirst(listener, func() { u.serve(listener) })
			var received atomic.Int64
			u.handleWith(func(s grpc.ServerStream) error {
				req := new(request)
				err := s.RecvMsg(req)
				received.Add(int64(len(req.GetId())))
				return errors.Join(err, s.SendMsg(new(response)))
			})
			c := rig.Dial(t, proxytest.Start(t, binary, "--image", rules, "--upstream", listener.Addr().String()).Addr)
			c.Call(method, &request{Id: strings.Repeat("x", size)}, key, "k").Is(rig.OK)
			expect.Equal(t, "calls", u.calls(), 1)
			expect.Equal(t, "the request's size", received.Load(), int64(size))
		}
	}
}

func TestACallBeyondTheGoAwayOfAStoppedUpstreamIsFree(t *testing.T) {
	t.Parallel()
	listener := proxytest.Listen(t)
	go turnAwayFirst(listener, func() { _ = listener.Close() })
	p := proxytest.Start(t, binary, "--image", image(t, rig.Methods{"Pay": everyCharge + anonymous}), "--upstream", listener.Addr().String())
	c := rig.Dial(t, p.Addr)
	for range 2 {
		c.Call("Pay", &request{}, key, "k").Is("Unavailable")
	}
	expect.Equal(t, "failures", p.Metric(`protoguard_proxy_upstream_failures_total{outcome="not_delivered"}`), 2)
}

func TestReadinessOutlastsAConnection(t *testing.T) {
	t.Parallel()
	u := newUpstream(t, grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionAge: 50 * time.Millisecond}))
	p := proxytest.Start(t, binary, "--image", image(t, rig.Methods{"Get": plenty}), "--upstream", u.serve(proxytest.Listen(t)), "--identify", "upstream")
	p.AwaitReady()
	for range 20 {
		time.Sleep(20 * time.Millisecond)
		_, err := p.Get("/readyz")
		expect.NoError(t, err)
	}
	u.server.Stop()
	expect.Await(t, "readiness to fail", func() bool {
		_, err := p.Get("/readyz")
		return err != nil
	})
}

func TestTheUpstreamCanSayThatNothingHappened(t *testing.T) {
	t.Parallel()
	f := start(t, rig.Methods{"Pay": anonymous})
	f.handleWith(func(s grpc.ServerStream) error {
		s.SetTrailer(metadata.Pairs("protoguard-no-effect", "true"))
		return status.Error(codes.NotFound, "no such bank")
	})
	for range 2 {
		s := open(t, metadata.AppendToOutgoingContext(t.Context(), key, "k"), f.Conn, rig.FullMethod("Pay"))
		expect.Equal(t, "the message", finish(s, &request{}).Message(), "no such bank")
		expect.Equal(t, "the caller's trailer", s.Trailer().Get("protoguard-no-effect"), nil)
	}
	expect.Equal(t, "calls", f.calls(), 2)
}

func TestACallerCannotFreeALockByLeaving(t *testing.T) {
	t.Parallel()
	f := start(t, rig.Methods{"Edit": `lock: {name: "l" wait: "0s"}`})
	ctx, leave := context.WithCancel(t.Context())
	go func() {
		f.AwaitRuns(t, 1)
		leave()
	}()
	f.CallContext(ctx, "Edit", &request{}, "hold", "1").Is("Canceled")
	for range 10 {
		f.Call("Edit", &request{}).Is(rig.Busy)
		time.Sleep(10 * time.Millisecond)
	}
	f.Release(t)
	expect.Await(t, "the lock", func() bool { return f.Call("Edit", &request{}).Outcome == rig.OK })
}
