package interceptor_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func hasHeader(ctx context.Context, name string) bool {
	return len(metadata.ValueFromIncomingContext(ctx, name)) > 0
}

// lines collects text from the server's goroutines.
type lines struct {
	mu   sync.Mutex
	seen []string
}

func (l *lines) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.seen = append(l.seen, strings.Join(strings.Fields(string(p)), " "))
	return len(p), nil
}

func (l *lines) take() (seen []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	seen, l.seen = l.seen, nil
	return seen
}

type decisions struct{ lines }

func (s *decisions) option() interceptor.Option {
	return interceptor.WithDecisionHook(func(_ context.Context, d interceptor.Decision) {
		_, _ = fmt.Fprintln(s, d.Rule, d.Result, d.Reason,
			map[bool]string{true: "shadow"}[d.Shadow], map[bool]string{true: "degraded"}[d.Degraded])
	})
}

type metrics struct{ *sdkmetric.ManualReader }

func newMetrics() metrics { return metrics{sdkmetric.NewManualReader()} }

func (m metrics) option() interceptor.Option {
	return interceptor.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(m)))
}

// text has a line for each series, with a counter's sum or a histogram's count.
func (m metrics) text(t *testing.T) string {
	t.Helper()
	var all metricdata.ResourceMetrics
	expect.NoError(t, m.Collect(t.Context(), &all))
	var text strings.Builder
	for _, metric := range all.ScopeMetrics[0].Metrics {
		switch data := metric.Data.(type) {
		case metricdata.Sum[int64]:
			for _, p := range data.DataPoints {
				fmt.Fprintf(&text, "%s{%s} %d\n", metric.Name, p.Attributes.Encoded(attribute.DefaultEncoder()), p.Value)
			}
		case metricdata.Gauge[int64]:
			for _, p := range data.DataPoints {
				fmt.Fprintf(&text, "%s{%s} %d\n", metric.Name, p.Attributes.Encoded(attribute.DefaultEncoder()), p.Value)
			}
		case metricdata.Histogram[float64]:
			for _, p := range data.DataPoints {
				fmt.Fprintf(&text, "%s{%s} %d\n", metric.Name, p.Attributes.Encoded(attribute.DefaultEncoder()), p.Count)
			}
		}
	}
	return text.String()
}

const allKinds = byID + `lock: {name: "l" key: "request.phone"} rate_limit: {name: "a" key: "request.phone" limit: {count: 2, per: "1m"}}`

func TestMetricsAndHook(t *testing.T) {
	var seen decisions
	metrics := newMetrics()
	r := start(t, allKinds, metrics.option(), seen.option())
	for range 4 {
		r.call(&request{Id: "secret", Phone: "secret"}, "user", "secret")
	}
	expect.Equal(t, "decisions", seen.take(), []string{
		"a allowed", "idempotency allowed", "l allowed", "a allowed", "idempotency replayed", "a refused RATE_LIMITED", "a refused RATE_LIMITED",
	})
	const labels = "{degraded=false,method=/test.v1.S/Call,"
	contains(t, metrics.text(t),
		"protoguard.decisions"+labels+"reason=RATE_LIMITED,result=refused,rule=a,shadow=false} 2",
		"protoguard.decisions"+labels+"reason=,result=replayed,rule=idempotency,shadow=false} 1",
		"protoguard.wait.duration"+labels+"reason=,result=allowed,rule=l,shadow=false} 1")
	expect.Equal(t, "a caller's value is a label", strings.Contains(metrics.text(t), "secret"), false)
}

func TestShadowAndDegradedAreLabels(t *testing.T) {
	metrics, proxy := newMetrics(), redistest.NewProxy(t, redistest.Start(t).Addr)
	proxy.Refuse()
	r := start(t, limit("a", `shadow: true store: "memory"`+onceAMinute)+limit("b", `limit: {count: 9, per: "1m"}`),
		metrics.option(), interceptor.WithRedis(proxy.Client(t)), interceptor.WithStoreTimeout(100*time.Millisecond))
	r.call(&request{}).ok()
	r.call(&request{}).ok()
	contains(t, metrics.text(t),
		"{degraded=false,method=/test.v1.S/Call,reason=RATE_LIMITED,result=refused,rule=a,shadow=true} 1",
		"{degraded=true,method=/test.v1.S/Call,reason=,result=allowed,rule=b,shadow=false} 2")
}

func TestSpanEvents(t *testing.T) {
	spans := tracetest.NewSpanRecorder()
	tracer := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)).Tracer("test")
	trace := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		ctx, span := tracer.Start(ctx, "call")
		defer span.End()
		return next(ctx, req)
	}
	r := rig{service: rpc(unary, limit("a", `count_if: "1 / response.used == 7"`+onceAMinute)), server: []grpc.ServerOption{grpc.ChainUnaryInterceptor(trace)}}.start(t)
	r.call(&request{}).ok()
	r.call(&request{}).limited("a")
	expect.Equal(t, "the first call's second event", spans.Ended()[0].Events()[1].Name, "protoguard.incident")
	event := spans.Ended()[1].Events()[0]
	labels := attribute.NewSet(event.Attributes...)
	contains(t, event.Name+" "+labels.Encoded(attribute.DefaultEncoder()), "protoguard.decision", "reason=RATE_LIMITED,result=refused,rule=a")
}

func TestLogFields(t *testing.T) {
	for _, signature := range []string{unary, bidiStream} {
		var log lines
		logger := logging.LoggerFunc(func(_ context.Context, _ logging.Level, _ string, fields ...any) {
			_, _ = fmt.Fprintln(&log, fields...)
		})
		atEnd := logging.WithLogOnEvents(logging.FinishCall)
		r := rig{service: rpc(signature, limit("a", onceAMinute)), stream: echo, server: []grpc.ServerOption{
			grpc.ChainUnaryInterceptor(logging.UnaryServerInterceptor(logger, atEnd)),
			grpc.ChainStreamInterceptor(logging.StreamServerInterceptor(logger, atEnd)),
		}}.start(t)
		r.converse(&request{}).ok()
		r.converse(&request{}).limited("a")
		logged := log.take()
		expect.Equal(t, "an admitted call has our fields", strings.Contains(logged[0], "protoguard."), false)
		contains(t, logged[1], "protoguard.rule a", "protoguard.reason RATE_LIMITED")
	}
}

func TestIncidentsAreLoggedOnceAndCountedAlways(t *testing.T) {
	var log lines
	metrics := newMetrics()
	r := start(t, limit("a", `count_if: "1 / response.used == 7" limit: {count: 9, per: "1m"}`),
		metrics.option(), interceptor.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	for range 3 {
		r.call(&request{}).ok()
	}
	logged := log.take()
	expect.Equal(t, "lines", len(logged), 1)
	contains(t, logged[0], "an expression failed", "count_if")
	contains(t, metrics.text(t), "incident=expression_failed,method=/test.v1.S/Call,rule=a} 3")
}
