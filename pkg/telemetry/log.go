package telemetry

import (
	"context"
	"log/slog"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
)

const sandboxAttribute = "airlock.sandbox"

type sandboxKey struct{}

// WithSandbox names a sandbox in ctx's span, in those below it, and in its log lines.
func WithSandbox(ctx context.Context, id string) context.Context {
	id = id[:min(len(id), 64)] // It may be a caller's, and not yet checked.
	trace.SpanFromContext(ctx).SetAttributes(attribute.String(sandboxAttribute, id))
	return context.WithValue(ctx, sandboxKey{}, id)
}

func sandboxOf(ctx context.Context) string {
	id, _ := ctx.Value(sandboxKey{}).(string)
	return id
}

// LogHandler adds the trace and the sandbox of each line's context.
type LogHandler struct{ slog.Handler }

// Handle implements slog.Handler.
func (h LogHandler) Handle(ctx context.Context, r slog.Record) error {
	if id := sandboxOf(ctx); id != "" {
		r.AddAttrs(slog.String("sandbox", id))
	}
	if id := TraceID(ctx); id != "" {
		r.AddAttrs(slog.String("trace_id", id))
	}
	return h.Handler.Handle(ctx, r)
}

// WithAttrs implements slog.Handler.
func (h LogHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return LogHandler{h.Handler.WithAttrs(attrs)}
}

// WithGroup implements slog.Handler.
func (h LogHandler) WithGroup(name string) slog.Handler { return LogHandler{h.Handler.WithGroup(name)} }
