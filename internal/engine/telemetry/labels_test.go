package telemetry

import (
	"errors"
	"testing"
	"time"

	"go.opentelemetry.io/otel/metric/noop"
)

func TestLabelsAreBoundedByTheRules(t *testing.T) {
	reporter, err := New(Config{Meters: noop.NewMeterProvider()})
	if err != nil {
		t.Fatal(err)
	}
	for waited := range time.Duration(3) {
		reporter.labelsOf(Decision{Rule: "a", Waited: waited, Err: errors.New("a caller's value")})
	}
	if n := len(reporter.labels); n != 1 {
		t.Errorf("%d sets of labels for one verdict", n)
	}
}
