package bench

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/adapter/gateway"
	"github.com/protoguard/protoguard/adapter/nethttp"
	"github.com/protoguard/protoguard/interceptor"
)

// BenchmarkFeatures times the other ways to meet a limit, each with 256 callers.
func BenchmarkFeatures(b *testing.B) {
	t := newTable("features")
	against := func(name, title string, us func(*testing.B, setting) work) {
		b.Run(name, func(b *testing.B) {
			s := single(b)
			r := s.race(b, callers, *turn, append([]contender{ours(us(b, s))}, s.limiters(b, manyKeys, onePeriod...)...)...)
			t.speed(title, r, 0, anyPeer...)
		})
	}
	against("spend", "`Spend` of one unit, in calls of 1,000", spending)
	against("messages", "`each_message`, for each message", eachMessage)
	against("peek", "`Peek`", func(b *testing.B, s setting) work {
		g := newGuard(b, oneLimit, interceptor.WithRedis(s.connect(b)))
		return func(ctx context.Context, _, n int) error {
			_, err := g.Peek(ctx, method, manyKeys[n%len(manyKeys)])
			return err
		}
	})
	against("observed", "A month, with metrics and a usage hook on", func(b *testing.B, s setting) work {
		var billed atomic.Int64
		return through(guard(b, rateLimit("r", key, monthly), interceptor.WithRedis(s.connect(b)),
			interceptor.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))),
			interceptor.WithUsageHook(func(_ context.Context, e interceptor.UsageEvent) { billed.Add(e.Units) })), manyKeys, answer)
	})
	b.Run("http", func(b *testing.B) { realHTTP(b, single(b), t) })
	b.Run("gateway", func(b *testing.B) { realGateway(b, single(b), t) })
}

// inCalls has each caller do its work in a call that stays open for so many steps. call runs one,
// and gives step to the caller meanwhile.
func inCalls(b *testing.B, steps int, call func(n int, run func(step func() error) error) error) work {
	type open struct {
		step func() error
		left int
		end  chan struct{}
		err  chan error
	}
	calls := make([]open, callers)
	finish := func(c *open) error {
		if c.step == nil {
			return nil
		}
		close(c.end)
		c.step = nil
		return <-c.err
	}
	b.Cleanup(func() {
		for i := range calls {
			must(b, finish(&calls[i]))
		}
	})
	return func(_ context.Context, caller, n int) error {
		c := &calls[caller]
		if c.step == nil {
			began, end, failure := make(chan func() error), make(chan struct{}), make(chan error, 1)
			go func() {
				failure <- call(n, func(step func() error) error {
					began <- step
					<-end
					return nil
				})
			}()
			select {
			case step := <-began:
				*c = open{step, steps, end, failure}
			case err := <-failure:
				return err
			}
		}
		err := c.step()
		if c.left--; c.left == 0 && err == nil {
			err = finish(c)
		}
		return err
	}
}

func spending(b *testing.B, s setting) work {
	intercept := s.guard(b, rateLimit("tokens", key, `metered: true cost: "100" `+monthly))
	return inCalls(b, 1000, func(n int, run func(func() error) error) error {
		_, err := intercept(context.Background(), manyKeys[n%len(manyKeys)], callInfo, func(ctx context.Context, _ any) (any, error) {
			return response, run(func() error { return interceptor.Spend(ctx, "tokens", 1) })
		})
		return err
	})
}

// An endlessStream receives the same message for ever.
type endlessStream struct {
	grpc.ServerStream
	text string
}

func (endlessStream) Context() context.Context { return context.Background() }
func (endlessStream) SetTrailer(metadata.MD)   {}

func (s endlessStream) RecvMsg(m any) error {
	m.(*message).Service = s.text
	return nil
}

func eachMessage(b *testing.B, s setting) work {
	intercept := newGuardFor(b, "stream ", rateLimit("r", key, "each_message: true", "1h"), interceptor.WithRedis(s.connect(b))).StreamServerInterceptor()
	info := &grpc.StreamServerInfo{FullMethod: method, IsClientStream: true}
	return inCalls(b, 1000, func(n int, run func(func() error) error) error {
		return intercept(nil, endlessStream{text: manyKeys[n%len(manyKeys)].GetService()}, info, func(_ any, stream grpc.ServerStream) error {
			received := new(message)
			return run(func() error { return stream.RecvMsg(received) })
		})
	})
}

// overHTTP makes requests to a real server on loopback, each caller on a connection of its own.
func overHTTP(b *testing.B, handler http.Handler) work {
	b.Helper()
	server := httptest.NewServer(handler)
	b.Cleanup(server.Close)
	transport := &http.Transport{MaxIdleConnsPerHost: callers}
	b.Cleanup(transport.CloseIdleConnections)
	return func(ctx context.Context, _, n int) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, server.URL+"/"+manyKeys[n%len(manyKeys)].GetService(), nil)
		if err != nil {
			return err
		}
		res, err := transport.RoundTrip(req)
		if err != nil {
			return err
		}
		defer res.Body.Close()
		if _, err := io.Copy(io.Discard, res.Body); err != nil || res.StatusCode != http.StatusOK {
			return fmt.Errorf("%s: %w", res.Status, err)
		}
		return nil
	}
}

func pathOf(r *http.Request) string { return strings.TrimPrefix(r.URL.Path, "/") }

func realHTTP(b *testing.B, s setting, t *table) {
	b.Helper()
	bare := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, response.GetService()) })
	guarded, err := nethttp.Middleware(newGuard(b, oneLimit, interceptor.WithRedis(s.connect(b))), method,
		func(r *http.Request) (proto.Message, error) { return newMessage(pathOf(r)), nil })
	must(b, err)
	check := s.valkeyCheck(b, onePeriod[0])
	withPeer := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := check(r.Context(), pathOf(r)); err != nil {
			w.WriteHeader(http.StatusTooManyRequests)
			return
		}
		bare(w, r)
	})
	r := s.race(b, callers, *turn, ours(overHTTP(b, guarded(bare))),
		contender{"bare server", "bare", overHTTP(b, bare)}, contender{"valkey-go script", script, overHTTP(b, withPeer)})
	t.speed("Over real `net/http`", r, 0, "bare")
	t.speed("", r, 0, script)
}

// gatewayTo does for one route what generated code does.
func gatewayTo(b *testing.B, conn *grpc.ClientConn, opts ...runtime.ServeMuxOption) http.Handler {
	b.Helper()
	mux := runtime.NewServeMux(opts...)
	must(b, mux.HandlePath(http.MethodGet, "/{key}", func(w http.ResponseWriter, r *http.Request, path map[string]string) {
		_, marshaler := runtime.MarshalerForRequest(mux, r)
		var md runtime.ServerMetadata
		res := new(message)
		ctx, err := runtime.AnnotateContext(r.Context(), mux, r, method)
		if err == nil {
			err = conn.Invoke(ctx, method, newMessage(path["key"]), res, grpc.Header(&md.HeaderMD), grpc.Trailer(&md.TrailerMD))
		}
		if err != nil {
			runtime.HTTPError(r.Context(), mux, marshaler, w, r, err)
			return
		}
		runtime.ForwardResponseMessage(runtime.NewServerMetadataContext(ctx, md), mux, marshaler, w, r, res, mux.GetForwardResponseOptions()...)
	}))
	return mux
}

func realGateway(b *testing.B, s setting, t *table) {
	b.Helper()
	r := s.race(b, callers, *turn,
		ours(overHTTP(b, gatewayTo(b, dial(b, serveGRPC(b, s.guard(b, oneLimit))), gateway.Options()...))),
		contender{"bare gateway", "bare", overHTTP(b, gatewayTo(b, dial(b, serveGRPC(b, nil))))})
	t.speed("Through a real gateway", r, 0, "bare")
}
