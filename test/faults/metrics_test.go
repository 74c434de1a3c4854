package faults_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

func TestAnOutageShowsInTheMetricsOfALargeAPI(t *testing.T) {
	t.Parallel()
	const size = 700
	methods := rig.Methods{}
	for i := range size {
		methods[fmt.Sprint("Call", i)] = hourly("a", 10, "") + hourly("b", 10, "") + hourly(fmt.Sprint("own", i), 10, "")
	}
	var options []metric.Option
	registries := []*prometheus.Registry{prometheus.NewRegistry(), prometheus.NewRegistry()}
	for i, opts := range [][]exporter.Option{nil, {exporter.WithoutScopeInfo()}} {
		reader, err := exporter.New(append(opts, exporter.WithRegisterer(registries[i]))...)
		expect.NoError(t, err)
		options = append(options, metric.WithReader(reader))
	}
	server := redistest.Start(t)
	r := start(t, server.Client(t), methods, done, interceptor.WithMeterProvider(metric.NewMeterProvider(options...)),
		interceptor.WithStoreTimeout(storeTimeout)) // Close waits that long to repay the fallback's counts
	callAll := func() {
		for name := range methods {
			expect.Equal(t, name, r.Direct(t.Context(), name, id(1)).Outcome, rig.OK)
		}
	}
	callAll()
	server.Stop(t)
	callAll()

	for _, registry := range registries {
		families, err := registry.Gather()
		expect.NoError(t, err)
		byDegraded := map[string]int{}
		for _, family := range families {
			for _, series := range family.GetMetric() {
				for _, label := range series.GetLabel() {
					if family.GetName() == "protoguard_decisions_total" && label.GetName() == "degraded" {
						byDegraded[label.GetValue()]++
					}
				}
			}
		}
		expect.Equal(t, "series", byDegraded, map[string]int{"false": 3 * size, "true": 3 * size})
	}
}

// An alert needs the counter to go on rising, although no call is sent once the outage is known.
func TestStoreErrorsRiseThroughoutAnOutage(t *testing.T) {
	t.Parallel()
	registry, server, logged := prometheus.NewRegistry(), redistest.Start(t), &journal{}
	reader, err := exporter.New(exporter.WithRegisterer(registry))
	expect.NoError(t, err)
	r := start(t, server.Client(t), rig.Methods{"Call": hourly("a", 10, "")}, done, logged.option(),
		interceptor.WithMeterProvider(metric.NewMeterProvider(metric.WithReader(reader))))
	r.Call("Call", id(1)).Is(rig.OK)
	server.Stop(t)
	expect.Await(t, "the outage", func() bool { return slices.Contains(logged.lines(), "protoguard: Redis is unavailable") })
	storeErrors := func() (n float64) {
		families, err := registry.Gather()
		expect.NoError(t, err)
		for _, family := range families {
			if family.GetName() == "protoguard_store_errors_total" {
				n = family.GetMetric()[0].GetCounter().GetValue()
			}
		}
		return n
	}
	known := storeErrors()
	expect.Await(t, "more errors", func() bool { return storeErrors() > known+2 })
}
