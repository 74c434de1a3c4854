package telemetry

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
)

// A UsageEvent is a final charge. interceptor.UsageEvent documents its fields.
type UsageEvent struct {
	ID, Method, Rule string
	Key              []string
	Units            int64
	PeriodEnd, Time  time.Time
	Overage          int64
	Labels           map[string]string
}

// WantsUsage reports whether the user has a usage hook.
func (t *Reporter) WantsUsage() bool { return len(t.config.UsageHooks) > 0 }

// Usage hands e to the user's hooks. Each gets its own copy of the key and the labels.
func (t *Reporter) Usage(ctx context.Context, e UsageEvent) {
	for _, hook := range t.config.UsageHooks {
		own := e
		own.Key, own.Labels = slices.Clone(e.Key), maps.Clone(e.Labels)
		t.callHook(ctx, e.Method, e.Rule, func(ctx context.Context) { hook(ctx, own) })
	}
}

// callHook survives a panic, or the call's other events would be lost too.
func (t *Reporter) callHook(ctx context.Context, method, rule string, hook func(context.Context)) {
	defer func() {
		if failure := recover(); failure != nil {
			t.Incident(ctx, UsageHookFailed, method, rule, fmt.Errorf("panic: %v", failure))
		}
	}()
	hook(context.WithoutCancel(ctx))
}

// A ThresholdEvent says that usage has reached a share. interceptor.ThresholdEvent documents its fields.
type ThresholdEvent struct {
	Method, Rule   string
	Key            []string
	Percent        int
	Used, Included int64
	PeriodEnd      time.Time
}

// Threshold hands e to the user's hooks or, without any, to the log. That gets no key, which may be a secret.
func (t *Reporter) Threshold(ctx context.Context, e ThresholdEvent) {
	if len(t.config.ThresholdHooks) == 0 {
		t.config.Logger.WarnContext(ctx, "protoguard: a key has reached a share in notify_at, and no hook was given with WithThresholdHook",
			"method", e.Method, "rule", e.Rule, "percent", e.Percent)
	}
	for _, hook := range t.config.ThresholdHooks {
		own := e
		own.Key = slices.Clone(e.Key)
		t.callHook(ctx, e.Method, e.Rule, func(ctx context.Context) { hook(ctx, own) })
	}
}

// Spending counts the units that handlers spend on one metered rule.
type Spending struct {
	counter metric.Int64Counter
	labels  []metric.AddOption // kept as a slice, so that Add allocates nothing
}

// Spending returns the counter of a metered rule.
func (t *Reporter) Spending(method, rule string, shadow bool) Spending {
	s := t.scopes.seriesOf(attribute.String("method", method), attribute.String("rule", rule), attribute.Bool("shadow", shadow))
	return Spending{s.spent, []metric.AddOption{s.labelled}}
}

// Add counts units as spent.
func (s Spending) Add(ctx context.Context, units int64) {
	if s.counter.Enabled(ctx) {
		s.counter.Add(ctx, units, s.labels...)
	}
}

// SpendRefused counts a Spend that a rule has refused.
func (t *Reporter) SpendRefused(ctx context.Context, method, rule, reason string) {
	s := t.scopes.seriesOf(attribute.String("method", method), attribute.String("rule", rule), attribute.String("reason", reason))
	s.spendRefusals.Add(ctx, 1, s.labelled)
}
