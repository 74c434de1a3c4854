package proxy

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"golang.org/x/time/rate"

	"github.com/protoguard/protoguard/internal/engine"
)

// telemetry reports what happens outside the rules. No metric has the method as
// a label, since callers can invent methods.
type telemetry struct {
	logger                         *slog.Logger
	refusals, failures, identities metric.Int64Counter
	gauge                          metric.Registration
	upstreamLog, identityLog       rate.Sometimes
}

func newTelemetry(logger *slog.Logger, provider metric.MeterProvider, open func() int64) (*telemetry, error) {
	const logEvery = 10 * time.Second
	t := &telemetry{logger: logger, upstreamLog: rate.Sometimes{Interval: logEvery}, identityLog: rate.Sometimes{Interval: logEvery}}
	meter := provider.Meter("github.com/protoguard/protoguard/proxy")
	var errs error
	counter := func(name, description string) metric.Int64Counter {
		c, err := meter.Int64Counter(name, metric.WithDescription(description))
		errs = errors.Join(errs, err)
		return c
	}
	t.refusals = counter("protoguard.proxy.refusals", "Calls that the proxy refused before any rule saw them.")
	t.failures = counter("protoguard.proxy.upstream_failures", "Calls that got no answer from the upstream.")
	t.identities = counter("protoguard.proxy.identifications", "Questions for the identity service.")
	calls, err := meter.Int64ObservableGauge("protoguard.proxy.open_calls", metric.WithDescription("Calls and streams that are open."))
	if err := errors.Join(errs, err); err != nil {
		return nil, err
	}
	t.gauge, err = meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		o.ObserveInt64(calls, open())
		return nil
	}, calls)
	return t, err
}

func (t *telemetry) close() error { return t.gauge.Unregister() }

// refused counts err, and returns it.
func (t *telemetry) refused(ctx context.Context, reason string, err error) error {
	t.refusals.Add(ctx, 1, metric.WithAttributes(attribute.String("reason", reason)))
	return err
}

func (t *telemetry) upstreamFailed(ctx context.Context, delivery engine.Delivery, cause error) {
	outcome := "unknown"
	if delivery == engine.NotDelivered {
		outcome = "not_delivered"
	}
	t.failures.Add(ctx, 1, metric.WithAttributes(attribute.String("outcome", outcome)))
	t.upstreamLog.Do(func() {
		t.logger.WarnContext(ctx, "a call got no answer from the upstream", "outcome", outcome, "error", cause)
	})
}

func (t *telemetry) identified(ctx context.Context, result string) {
	t.identities.Add(ctx, 1, metric.WithAttributes(attribute.String("result", result)))
}

func (t *telemetry) identityFailed(ctx context.Context, cause error) {
	t.identified(ctx, "failed")
	t.identityLog.Do(func() { t.logger.WarnContext(ctx, "the identity service failed, so calls are refused", "error", cause) })
}
