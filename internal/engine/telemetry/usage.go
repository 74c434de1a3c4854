package telemetry

import (
	"context"
	"fmt"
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
}

// WantsUsage reports whether the user has a usage hook.
func (t *Reporter) WantsUsage() bool { return len(t.config.UsageHooks) > 0 }

// Usage hands e to the user's hooks. Each gets its own copy of the key.
func (t *Reporter) Usage(ctx context.Context, e UsageEvent) {
	ctx, key := context.WithoutCancel(ctx), e.Key
	for _, hook := range t.config.UsageHooks {
		func() {
			defer func() { // or the call's other events would be lost too
				if failure := recover(); failure != nil {
					t.Incident(ctx, UsageHookFailed, e.Method, e.Rule, fmt.Errorf("panic: %v", failure))
				}
			}()
			e.Key = slices.Clone(key)
			hook(ctx, e)
		}()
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
