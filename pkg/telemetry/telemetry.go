// Package telemetry is how services trace, count and log their work, in
// OpenTelemetry's terms. Package export, below it, sends that somewhere.
package telemetry

import (
	"cmp"
	"context"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/airlock/airlock/pkg/apierr"
)

const scope = "airlock"

// Header is the W3C trace context's name, in HTTP and in gRPC.
const Header = "traceparent"

var (
	tracer = otel.Tracer(scope)
	meter  = otel.Meter(scope)

	// Making an instrument fails only for a malformed name.
	phases, _ = meter.Float64Histogram("airlock.phase.duration", metric.WithUnit("s"), metric.WithDescription("How long each phase of the work took"),
		metric.WithExplicitBucketBoundaries(.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300))
)

// Outcome is "OK", or an error's reason.
func Outcome(err error) string {
	if err == nil {
		return "OK"
	}
	kind, _ := apierr.KindOf(err)
	return cmp.Or(kind.Reason, "FAILED")
}

// Phase begins a span, whose length is also counted under its name. Errors give
// only their reason, since their text may quote a user's.
func Phase(ctx context.Context, name string) (_ context.Context, end func(error)) {
	began := time.Now()
	ctx, span := tracer.Start(ctx, name)
	if id := sandboxOf(ctx); id != "" {
		span.SetAttributes(attribute.String(sandboxAttribute, id))
	}
	return ctx, func(err error) {
		outcome := Outcome(err)
		if err != nil {
			span.SetStatus(codes.Error, outcome)
		}
		span.End()
		phases.Record(ctx, time.Since(began).Seconds(), metric.WithAttributes(attribute.String("phase", name), attribute.String("outcome", outcome)))
	}
}

// Timed runs one phase.
func Timed(ctx context.Context, name string, run func(context.Context) error) error {
	ctx, end := Phase(ctx, name)
	err := run(ctx)
	end(err)
	return err
}

// Parent names ctx's span for another process, or is empty.
func Parent(ctx context.Context) string {
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	return carrier[Header]
}

// Continue undoes Parent.
func Continue(ctx context.Context, parent string) context.Context {
	return propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{Header: parent})
}

// Carry gives ctx the span of a call that its work will outlast.
func Carry(ctx, call context.Context) context.Context {
	return trace.ContextWithSpanContext(ctx, trace.SpanContextFromContext(call))
}

// TraceID is that of ctx's trace, or empty.
func TraceID(ctx context.Context) string {
	if span := trace.SpanContextFromContext(ctx); span.HasTraceID() {
		return span.TraceID().String()
	}
	return ""
}
