// Package export sends a service's traces and metrics over OTLP, offers its
// metrics to Prometheus, and sets up its log.
package export

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetricgrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetrichttp"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	"go.opentelemetry.io/otel/sdk/trace"
	"golang.org/x/time/rate"

	"github.com/airlock/airlock/pkg/telemetry"
)

// Start sets a process up from its environment. stop sends what is left.
func Start(ctx context.Context, service string) (stop func(), err error) {
	if err := startLog(); err != nil {
		return nil, err
	}
	rarely := rate.Sometimes{Interval: time.Minute}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { rarely.Do(func() { slog.Warn("telemetry was not sent", "error", err) }) }))
	self, err := resource.New(ctx, resource.WithHost(), resource.WithAttributes(
		attribute.String("service.name", "airlock-"+service), attribute.String("service.instance.id", rand.Text()),
	), resource.WithFromEnv())
	if err != nil {
		return nil, fmt.Errorf("OTEL_RESOURCE_ATTRIBUTES: %w", err)
	}
	traces, err1 := newTraces(ctx, self)
	metrics, err2 := newMetrics(ctx, self)
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}
	return func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
		defer cancel()
		if err := errors.Join(traces.Shutdown(ctx), metrics.Shutdown(ctx)); err != nil {
			otel.Handle(err)
		}
	}, nil
}

func startLog() error {
	var handler slog.Handler
	switch format := os.Getenv("AIRLOCK_LOG_FORMAT"); format {
	case "", "text":
		handler = slog.NewTextHandler(os.Stderr, nil)
	case "json":
		handler = slog.NewJSONHandler(os.Stderr, nil)
	default:
		return fmt.Errorf("AIRLOCK_LOG_FORMAT=%s: want text or json", format)
	}
	slog.SetDefault(slog.New(telemetry.LogHandler{Handler: handler}))
	return nil
}

const overGRPC, overHTTP = "grpc", "http/protobuf"

// protocol says how a signal is to be sent. It is empty if no endpoint is set.
func protocol(signal string) (string, error) {
	setting := func(name string) string {
		return cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_"+signal+"_"+name), os.Getenv("OTEL_EXPORTER_OTLP_"+name))
	}
	if setting("ENDPOINT") == "" || os.Getenv("OTEL_"+signal+"_EXPORTER") == "none" {
		return "", nil
	}
	name := cmp.Or(setting("PROTOCOL"), overHTTP)
	if name != overGRPC && name != overHTTP {
		return "", fmt.Errorf("OTEL_EXPORTER_OTLP_PROTOCOL=%s: want %s or %s", name, overHTTP, overGRPC)
	}
	return name, nil
}

// newTraces makes ids for the logs even where no span is sent.
func newTraces(ctx context.Context, self *resource.Resource) (*trace.TracerProvider, error) {
	var exporter trace.SpanExporter
	name, err := protocol("TRACES")
	switch name {
	case overGRPC:
		exporter, err = otlptracegrpc.New(ctx)
	case overHTTP:
		exporter, err = otlptracehttp.New(ctx)
	}
	if err != nil {
		return nil, err
	}
	option := trace.WithSampler(trace.NeverSample())
	if exporter != nil {
		option = trace.WithBatcher(exporter)
	}
	provider := trace.NewTracerProvider(trace.WithResource(self), option)
	otel.SetTracerProvider(provider)
	return provider, nil
}

func newMetrics(ctx context.Context, self *resource.Resource) (*metric.MeterProvider, error) {
	var exporter metric.Exporter
	name, err := protocol("METRICS")
	switch name {
	case overGRPC:
		exporter, err = otlpmetricgrpc.New(ctx)
	case overHTTP:
		exporter, err = otlpmetrichttp.New(ctx)
	}
	if err != nil {
		return nil, err
	}
	options := []metric.Option{metric.WithResource(self)}
	if exporter != nil {
		options = append(options, metric.WithReader(metric.NewPeriodicReader(exporter)))
	}
	if address := os.Getenv("AIRLOCK_METRICS_LISTEN"); address != "" {
		reader, err := servePrometheus(ctx, address)
		if err != nil {
			return nil, fmt.Errorf("AIRLOCK_METRICS_LISTEN: %w", err)
		}
		options = append(options, metric.WithReader(reader))
	}
	provider := metric.NewMeterProvider(options...)
	otel.SetMeterProvider(provider)
	return provider, nil
}
