// Package telemetry reports what the engine decides: to OpenTelemetry, to the log and
// to the user's hooks.
package telemetry

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/protoguard/protoguard/internal/limiter"
)

// A Decision is one rule's verdict. interceptor.Decision documents its fields.
type Decision struct {
	Method, Rule, Result, Reason string
	Shadow, Degraded             bool
	Waited                       time.Duration
	Err                          error
}

// The results of a [Decision].
const (
	Allowed  = "allowed"
	Refused  = "refused"
	Replayed = "replayed"
	// Skipped is only for a trial, and means that it could not judge the call.
	Skipped = "skipped"
)

// Config says where reports go.
type Config struct {
	Logger         *slog.Logger
	Meters         metric.MeterProvider
	Hooks          []func(context.Context, Decision)
	ThresholdHooks []func(context.Context, ThresholdEvent)
	UsageHooks     []func(context.Context, UsageEvent)
}

// A Reporter is safe for concurrent use. No label holds a value from a caller, so
// the number of rules bounds the size of its maps.
type Reporter struct {
	config Config
	meter  metric.Meter
	scopes scopes
	// first has the first scope's instruments. If they are disabled, so are the others'.
	first              *ruleInstruments
	shed, storeErrors  metric.Int64Counter
	queueTime, latency metric.Float64Histogram

	mu     sync.RWMutex
	labels map[Decision]*series
	logged map[[3]string]time.Time
}

// New creates the instruments.
func New(c Config) (*Reporter, error) {
	t := &Reporter{config: c, meter: c.Meters.Meter(scopeName), labels: map[Decision]*series{}, logged: map[[3]string]time.Time{}}
	first, err := newRuleInstruments(t.meter)
	t.first, t.scopes = first, scopes{provider: c.Meters, latest: first, series: map[attribute.Distinct]*series{}}
	m := instrumentMaker{meter: t.meter}
	t.shed = m.counter("protoguard.store.shed", "{operation}", "Operations that waited too long for a Redis that is up.")
	t.storeErrors = m.counter("protoguard.store.errors", "{error}", "Round trips to Redis that failed.")
	t.queueTime = m.seconds("protoguard.store.queue.duration", "Time that the oldest operation of each batch waited to be sent to Redis.",
		.0001, .001, .005, .025, .1, .25, .5, 1, 2.5, 5)
	t.latency = m.seconds("protoguard.store.duration", "Duration of round trips to Redis.",
		.0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, 1)
	return t, errors.Join(err, m.err)
}

// Wanted reports whether anyone listens to the decisions on a call.
func (t *Reporter) Wanted(ctx context.Context) bool {
	return len(t.config.Hooks) > 0 || t.first.decisions.Enabled(ctx) || trace.SpanFromContext(ctx).IsRecording()
}

// Decided reports a verdict on the call that has ctx. Ask [Reporter.Wanted] first.
func (t *Reporter) Decided(ctx context.Context, d Decision) {
	s := t.labelsOf(d)
	s.decisions.Add(ctx, 1, s.labelled)
	if d.Waited > 0 {
		s.waits.Record(ctx, d.Waited.Seconds(), s.labelled)
	}
	if span := trace.SpanFromContext(ctx); span.IsRecording() {
		span.AddEvent("protoguard.decision",
			trace.WithAttributes(append(s.labels.ToSlice(), attribute.Float64("waited", d.Waited.Seconds()))...))
	}
	for _, hook := range t.config.Hooks {
		hook(ctx, d)
	}
}

func (t *Reporter) labelsOf(d Decision) *series {
	d.Waited, d.Err = 0, nil
	t.mu.RLock()
	labels, ok := t.labels[d]
	t.mu.RUnlock()
	if ok {
		return labels
	}
	labels = t.scopes.seriesOf(
		attribute.String("method", d.Method),
		attribute.String("rule", d.Rule),
		attribute.String("result", d.Result),
		attribute.String("reason", d.Reason),
		attribute.Bool("shadow", d.Shadow),
		attribute.Bool("degraded", d.Degraded),
	)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.labels[d] = labels
	return labels
}

// Tried counts a trial's verdict. It reaches no span or hook, since the call may be over.
func (t *Reporter) Tried(method, rule, result, reason string) {
	if ctx := context.Background(); t.first.trialDecisions.Enabled(ctx) {
		s := t.scopes.seriesOf(attribute.String("method", method), attribute.String("rule", rule),
			attribute.String("result", result), attribute.String("reason", reason))
		s.trialDecisions.Add(ctx, 1, s.labelled)
	}
}

// Prefetched counts an event of the limiter. A shared rule has no method.
func (t *Reporter) Prefetched(e limiter.PrefetchEvent) {
	ctx := context.Background()
	s := t.scopes.seriesOf(attribute.String("method", e.Rule.Scope), attribute.String("rule", e.Rule.Name))
	switch {
	case e.Err != nil:
		t.Incident(ctx, SettleFailed, e.Rule.Scope, e.Rule.Name, e.Err)
	case e.Fetched > 0:
		s.fetched.Add(ctx, e.Fetched, s.labelled)
	default:
		s.returned.Add(ctx, e.Returned, s.labelled)
	}
}
