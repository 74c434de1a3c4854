package telemetry

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/protoguard/protoguard/internal/engine/shed"
)

// ObserveShedders reports the state of each shed rule, by its name, until unregistered.
func (t *Reporter) ObserveShedders(shedders map[string]*shed.Shedder) (metric.Registration, error) {
	var errs error
	gauge := func(name, description string) metric.Int64ObservableGauge {
		g, err := t.meter.Int64ObservableGauge(name, metric.WithUnit("{call}"), metric.WithDescription(description))
		errs = errors.Join(errs, err)
		return g
	}
	limit := gauge("protoguard.shed.limit", "Calls that a shed rule lets run at once. Absent while there is no limit.")
	running := gauge("protoguard.shed.running", "Calls that are running under a shed rule.")
	queued := gauge("protoguard.shed.queued", "Calls that are waiting in a shed rule's queue.")
	if errs != nil {
		return nil, errs
	}
	return t.meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		for name, shedder := range shedders {
			stats := shedder.Stats()
			labels := metric.WithAttributes(attribute.String("rule", name), attribute.Bool("shadow", stats.Shadow))
			if stats.Limit != shed.Unlimited {
				o.ObserveInt64(limit, int64(stats.Limit), labels)
			}
			o.ObserveInt64(running, int64(stats.Running), labels)
			o.ObserveInt64(queued, int64(stats.Queued), labels)
		}
		return nil
	}, limit, running, queued)
}
