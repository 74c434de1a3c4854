package engine

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/ratelimit"
)

// A Decision is one rule's verdict. interceptor.Decision documents its fields.
type Decision struct {
	Method, Rule, Result, Reason string
	Shadow, Degraded             bool
	Waited                       time.Duration
	Err                          error
}

const resultAllowed, resultRefused, resultReplayed = "allowed", "refused", "replayed"

// resultSkipped is a trial's, for a call that it could not judge.
const resultSkipped = "skipped"

// An incident is a failure that no caller is told of.
type incident struct{ label, message string }

var (
	leaseLost        = incident{"lease_lost", "a lease ran out while its handler was running"}
	expressionFailed = incident{"expression_failed", "an expression failed"}
	settleFailed     = incident{"settle_failed", "a reservation or a refund could not be settled"}
	resultNotStored  = incident{"result_not_stored", "a result could not be stored"}
	resultUnreadable = incident{"result_unreadable", "a stored result could not be read"}
	badRejectHandler = incident{"bad_reject_handler", "an on_reject handler gave no usable answer"}
	usageHookFailed  = incident{"usage_hook_failed", "a usage event may not have been recorded"}
	countsNotStored  = incident{"counts_not_stored", "counts for top or for a trial may have been lost"}
)

// An incident is logged once in this time for each rule, and always counted.
const logInterval = time.Minute

// telemetry reports to OpenTelemetry, the log and the user's hooks. Its maps
// are bounded by the rules, since nothing of a caller's is a label.
type telemetry struct {
	config *Config
	meter  metric.Meter
	scopes scopes
	// first tells whether anyone listens, which is the same in every scope.
	first              *ruleInstruments
	shed, storeErrors  metric.Int64Counter
	queueTime, latency metric.Float64Histogram

	mu     sync.RWMutex
	labels map[Decision]*series
	logged map[[3]string]time.Time
}

func newTelemetry(c *Config) (*telemetry, error) {
	t := &telemetry{config: c, meter: c.Meters.Meter(scopeName), labels: map[Decision]*series{}, logged: map[[3]string]time.Time{}}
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

// wanted reports whether anyone listens to the decisions on a call.
func (t *telemetry) wanted(ctx context.Context) bool {
	return len(t.config.Hooks) > 0 || t.first.decisions.Enabled(ctx) || trace.SpanFromContext(ctx).IsRecording()
}

func (c *call) decided(d Decision) {
	t, ctx := c.method.engine.telemetry, c.Context
	if c.peeking || !t.wanted(ctx) {
		return
	}
	d.Method = c.method.FullMethod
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

func (t *telemetry) labelsOf(d Decision) *series {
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

func (c *call) incident(what incident, rule string, cause error) {
	c.method.engine.telemetry.incident(c.Context, what, c.method.FullMethod, rule, cause)
}

func (t *telemetry) incident(ctx context.Context, what incident, method, rule string, cause error) {
	s := t.scopes.seriesOf(attribute.String("method", method), attribute.String("rule", rule), attribute.String("incident", what.label))
	s.incidents.Add(ctx, 1, s.labelled)
	trace.SpanFromContext(ctx).AddEvent("protoguard.incident", trace.WithAttributes(s.labels.ToSlice()...))

	key := [...]string{what.label, method, rule}
	t.mu.Lock()
	due := time.Since(t.logged[key]) >= logInterval
	if due {
		t.logged[key] = time.Now()
	}
	t.mu.Unlock()
	if due {
		t.config.Logger.WarnContext(ctx, "protoguard: "+what.message, "method", method, "rule", rule, "error", cause)
	}
}

// tried counts a trial's verdict. It reaches no span or hook, since the call may be over.
func (t *telemetry) tried(method, rule, result, reason string) {
	if ctx := context.Background(); t.first.trialDecisions.Enabled(ctx) {
		s := t.scopes.seriesOf(attribute.String("method", method), attribute.String("rule", rule),
			attribute.String("result", result), attribute.String("reason", reason))
		s.trialDecisions.Add(ctx, 1, s.labelled)
	}
}

// prefetched counts an event of the limiter. A shared rule has no method.
func (t *telemetry) prefetched(e ratelimit.PrefetchEvent) {
	ctx := context.Background()
	s := t.scopes.seriesOf(attribute.String("method", e.Rule.Scope), attribute.String("rule", e.Rule.Name))
	switch {
	case e.Err != nil:
		t.incident(ctx, settleFailed, e.Rule.Scope, e.Rule.Name, e.Err)
	case e.Fetched > 0:
		s.fetched.Add(ctx, e.Fetched, s.labelled)
	default:
		s.returned.Add(ctx, e.Returned, s.labelled)
	}
}

// observe makes t the [redislink.Observer] of link, and reports its queue until unregistered.
func (t *telemetry) observe(link *redislink.Link) (metric.Registration, error) {
	link.Observe(t)
	depth, err := t.meter.Int64ObservableUpDownCounter("protoguard.store.queue.depth",
		metric.WithUnit("{operation}"), metric.WithDescription("Operations that are waiting to be sent to Redis."))
	if err != nil {
		return nil, err
	}
	return t.meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		o.ObserveInt64(depth, int64(link.QueueDepth()))
		return nil
	}, depth)
}

func (t *telemetry) RoundTrip(took time.Duration, err error) {
	t.latency.Record(context.Background(), took.Seconds())
	if err != nil {
		t.storeErrors.Add(context.Background(), 1)
	}
}

func (t *telemetry) Queued(waited time.Duration) {
	t.queueTime.Record(context.Background(), waited.Seconds())
}

func (t *telemetry) Shed() { t.shed.Add(context.Background(), 1) }
