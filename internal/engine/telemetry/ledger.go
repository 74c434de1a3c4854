package telemetry

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/metric"

	"github.com/protoguard/protoguard/internal/journal"
)

type ledgerInstruments struct {
	duration       metric.Float64Histogram
	rows, failures metric.Int64Counter
}

// ObserveLedger reports the ledger's commits, and its waiting rows until unregistered.
func (t *Reporter) ObserveLedger(l *journal.Ledger) (metric.Registration, error) {
	duration, durationErr := t.meter.Float64Histogram("protoguard.ledger.commit.duration", metric.WithUnit("s"),
		metric.WithDescription("Time that a commit to the ledger takes."),
		metric.WithExplicitBucketBoundaries(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5))
	rows, rowsErr := t.meter.Int64Counter("protoguard.ledger.rows", metric.WithUnit("{row}"),
		metric.WithDescription("Rows committed to the ledger."))
	failures, failuresErr := t.meter.Int64Counter("protoguard.ledger.errors", metric.WithUnit("{commit}"),
		metric.WithDescription("Commits to the ledger that failed or timed out."))
	depth, depthErr := t.meter.Int64ObservableUpDownCounter("protoguard.ledger.queue.depth", metric.WithUnit("{row}"),
		metric.WithDescription("Rows that are waiting to be committed to the ledger."))
	age, ageErr := t.meter.Float64ObservableGauge("protoguard.ledger.queue.age", metric.WithUnit("s"),
		metric.WithDescription("Time for which the oldest row has been waiting."))
	if err := errors.Join(durationErr, rowsErr, failuresErr, depthErr, ageErr); err != nil {
		return nil, err
	}
	failures.Add(context.Background(), 0) // so that the first failure shows as an increase
	l.Observe(&ledgerInstruments{duration, rows, failures})
	return t.meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		waiting, longest := l.Waiting()
		o.ObserveInt64(depth, int64(waiting))
		o.ObserveFloat64(age, longest.Seconds())
		return nil
	}, depth, age)
}

// Committed implements [journal.Observer].
func (i *ledgerInstruments) Committed(rows int, took time.Duration, err error) {
	i.duration.Record(context.Background(), took.Seconds())
	if err != nil {
		i.failures.Add(context.Background(), 1)
		return
	}
	i.rows.Add(context.Background(), int64(rows))
}
