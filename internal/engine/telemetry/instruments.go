package telemetry

import (
	"errors"
	"sync"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
)

const scopeName = "github.com/protoguard/protoguard/interceptor"

// OpenTelemetry's SDK folds an instrument's series beyond 2,000 into one without labels.
// Those would be the series that appear late, such as an outage's. So a large API spreads its
// series over several scopes, with instruments of the same names. Two guards may share a scope.
const seriesPerScope = 900

// ruleInstruments are one scope's instruments that have a method and a rule among their labels.
type ruleInstruments struct {
	decisions, trialDecisions, incidents    metric.Int64Counter
	spent, spendRefusals, fetched, returned metric.Int64Counter
	waits                                   metric.Float64Histogram
}

func newRuleInstruments(meter metric.Meter) (*ruleInstruments, error) {
	m := instrumentMaker{meter: meter}
	all := &ruleInstruments{
		decisions:      m.counter("protoguard.decisions", "{decision}", "Verdicts of rules on calls."),
		trialDecisions: m.counter("protoguard.trial.decisions", "{decision}", "Verdicts that limits on trial would have given."),
		incidents:      m.counter("protoguard.incidents", "{incident}", "Lost leases and other failures that callers do not see."),
		spent:          m.counter("protoguard.meter.spent", "{unit}", "Units that handlers have spent on metered rules."),
		spendRefusals:  m.counter("protoguard.meter.refusals", "{refusal}", "Spends that were refused."),
		fetched:        m.counter("protoguard.prefetch.fetched", "{unit}", "Units that were charged ahead of calls."),
		returned:       m.counter("protoguard.prefetch.returned", "{unit}", "Prefetched units that were not used."),
		waits:          m.seconds("protoguard.wait.duration", "Time that calls waited for a rule.", .001, .005, .025, .1, .25, .5, 1, 2.5, 5, 10, 30),
	}
	return all, m.err
}

// An instrumentMaker collects the errors of making instruments.
type instrumentMaker struct {
	meter metric.Meter
	err   error
}

func (m *instrumentMaker) counter(name, unit, description string) metric.Int64Counter {
	c, err := m.meter.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(description))
	m.err = errors.Join(m.err, err)
	return c
}

func (m *instrumentMaker) seconds(name, description string, bounds ...float64) metric.Float64Histogram {
	h, err := m.meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description),
		metric.WithExplicitBucketBoundaries(bounds...))
	m.err = errors.Join(m.err, err)
	return h
}

// A series is a set of labels, and the instruments that record under it.
type series struct {
	*ruleInstruments
	labels   attribute.Set
	labelled metric.MeasurementOption
}

// scopes gives each set of labels its scope, for good.
type scopes struct {
	provider metric.MeterProvider
	mu       sync.RWMutex
	latest   *ruleInstruments
	series   map[attribute.Distinct]*series
}

func (s *scopes) seriesOf(labels ...attribute.KeyValue) *series {
	set := attribute.NewSet(labels...)
	s.mu.RLock()
	found := s.series[set.Equivalent()]
	s.mu.RUnlock()
	if found != nil {
		return found
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if found = s.series[set.Equivalent()]; found != nil {
		return found
	}
	if n := len(s.series); n > 0 && n%seriesPerScope == 0 {
		meter := s.provider.Meter(scopeName, metric.WithInstrumentationAttributes(attribute.Int("part", n/seriesPerScope)))
		if next, err := newRuleInstruments(meter); err == nil { // the same instruments were made at start-up
			s.latest = next
		}
	}
	found = &series{s.latest, set, metric.WithAttributeSet(set)}
	s.series[set.Equivalent()] = found
	return found
}
