package main

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"
	sdk "go.opentelemetry.io/otel/sdk/metric"
)

// A monitor serves the proxy's metrics and probes.
type monitor struct{ meters metric.MeterProvider }

func newMonitor(served bool) (*monitor, error) {
	if !served {
		return &monitor{noop.NewMeterProvider()}, nil
	}
	exporter, err := prometheus.New(prometheus.WithoutScopeInfo())
	if err != nil {
		return nil, fmt.Errorf("creating metrics: %w", err)
	}
	return &monitor{sdk.NewMeterProvider(sdk.WithReader(exporter))}, nil
}

// serve leaves Redis out of readiness. Each rule says what it does without Redis, and
// all replicas would leave the load balancer together.
func (*monitor) serve(listener net.Listener, stopping *atomic.Bool, ready func(context.Context) error) error {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.Handler())
	mux.HandleFunc("GET /livez", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		if stopping.Load() {
			http.Error(w, "the proxy is stopping", http.StatusServiceUnavailable)
		} else if err := ready(r.Context()); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		} else {
			fmt.Fprintln(w, "ok")
		}
	})
	return (&http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}).Serve(listener)
}
