package daemon

import (
	"context"
	"log/slog"
	"runtime/debug"

	"github.com/airlock/airlock/pkg/apierr"
)

// Recover keeps a panic in one call from ending the service. It must be deferred
// directly. It logs the panic, and if err is not nil, sets it to an error for the caller.
func Recover(ctx context.Context, what string, err *error) {
	cause := recover()
	if cause == nil {
		return
	}
	slog.ErrorContext(ctx, "recovered from a panic", "in", what, "panic", cause, "stack", string(debug.Stack()))
	if err != nil {
		*err = apierr.Internal.New("the call met a bug in Airlock; the service's log has the details")
	}
}
