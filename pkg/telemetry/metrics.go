package telemetry

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
)

// Count adds to a number, under a value of its one label.
type Count func(label string, n int64)

// Counter makes a number that only grows. Labels must come from a small set.
func Counter(name, label, description string) Count {
	counter, _ := meter.Int64Counter(name, metric.WithDescription(description))
	return func(value string, n int64) {
		counter.Add(context.Background(), n, metric.WithAttributes(attribute.String(label, value)))
	}
}

// Gauge has measure called whenever the metrics are read.
func Gauge(name, label, description string, measure func(context.Context) map[string]int64) {
	_, _ = meter.Int64ObservableGauge(name, metric.WithDescription(description), metric.WithInt64Callback(func(ctx context.Context, o metric.Int64Observer) error {
		for value, n := range measure(ctx) {
			o.Observe(n, metric.WithAttributes(attribute.String(label, value)))
		}
		return nil
	}))
}
