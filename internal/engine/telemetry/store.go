package telemetry

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/metric"

	"github.com/protoguard/protoguard/internal/redislink"
)

// Observe makes t the [redislink.Observer] of link, and reports its queue until unregistered.
func (t *Reporter) Observe(link *redislink.Link) (metric.Registration, error) {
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

// RoundTrip implements [redislink.Observer].
func (t *Reporter) RoundTrip(took time.Duration, err error) {
	t.latency.Record(context.Background(), took.Seconds())
	if err != nil {
		t.storeErrors.Add(context.Background(), 1)
	}
}

// Queued implements [redislink.Observer].
func (t *Reporter) Queued(waited time.Duration) {
	t.queueTime.Record(context.Background(), waited.Seconds())
}

// Shed implements [redislink.Observer].
func (t *Reporter) Shed() { t.shed.Add(context.Background(), 1) }
