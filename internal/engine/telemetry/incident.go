package telemetry

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
)

// An Incident is a failure that no caller is told of.
type Incident struct{ label, message string }

// The incidents.
var (
	LeaseLost        = Incident{"lease_lost", "a lease ran out while its handler was running"}
	ExpressionFailed = Incident{"expression_failed", "an expression failed"}
	SettleFailed     = Incident{"settle_failed", "a reservation or a refund could not be settled"}
	ResultNotStored  = Incident{"result_not_stored", "a result could not be stored"}
	ResultUnreadable = Incident{"result_unreadable", "a stored result could not be read"}
	BadRejectHandler = Incident{"bad_reject_handler", "an on_reject handler gave no usable answer"}
	UsageHookFailed  = Incident{"usage_hook_failed", "a usage event may not have been recorded"}
	ThresholdDelayed = Incident{"threshold_delayed", "a threshold is announced only at the key's next charge"}
	LedgersDiffer    = Incident{"ledgers_differ", "servers of this namespace write to different ledgers, so each lacks part of the invoice"}
	CountsNotStored  = Incident{"counts_not_stored", "counts for top or for a trial may have been lost"}
	UploadNotKept    = Incident{"upload_not_kept", "a request's body could not be kept"}
)

// An incident is logged once in this time for each rule, and always counted.
const logInterval = time.Minute

// Incident counts a failure, adds it to the span in ctx, and logs it unless it was logged lately.
func (t *Reporter) Incident(ctx context.Context, what Incident, method, rule string, cause error) {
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
