package daemon

import (
	"log/slog"
	"sync/atomic"
)

var (
	ready       atomic.Bool
	healthCheck atomic.Pointer[func() string]
)

// Ready says that this process's service has started.
func Ready(attributes ...any) {
	ready.Store(true)
	slog.Info("serving", attributes...)
}

// IsReady reports whether Ready has been called.
func IsReady() bool { return ready.Load() }

// CheckHealthWith names the function that says why the service cannot do its job, or "" if it can.
func CheckHealthWith(check func() string) { healthCheck.Store(&check) }

// Problem says why this process's service cannot do its job. It is empty if it can.
func Problem() string {
	if !IsReady() {
		return "starting"
	}
	if check := healthCheck.Load(); check != nil {
		return (*check)()
	}
	return ""
}
