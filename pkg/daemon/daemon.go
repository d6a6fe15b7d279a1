// Package daemon holds what every service does alike: listening and stopping.
package daemon

import (
	"context"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
)

// Listen opens host:port, or takes over the listening descriptor "fd:N". A
// supervisor that keeps the socket lets callers wait through a restart.
func Listen(ctx context.Context, address string) (net.Listener, error) {
	number, inherited := strings.CutPrefix(address, "fd:")
	if !inherited {
		return new(net.ListenConfig).Listen(ctx, "tcp", address)
	}
	fd, err := strconv.ParseUint(number, 10, 16)
	if err != nil {
		return nil, fmt.Errorf("listen on %s: %w", address, err)
	}
	file := os.NewFile(uintptr(fd), address)
	defer file.Close()
	return net.FileListener(file)
}

// Grace is how long calls may go on once a service has been told to stop.
const Grace = 2 * time.Second

// Serve runs server until ctx ends.
func Serve(ctx context.Context, server *grpc.Server, listener net.Listener) error {
	defer context.AfterFunc(ctx, func() {
		defer time.AfterFunc(Grace, server.Stop).Stop()
		server.GracefulStop()
	})()
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil
}

// Sleep waits for d, and reports whether ctx is still live.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Nudge wakes a loop. Nudges that come while one is pending count as one.
type Nudge chan struct{}

// NewNudge makes a Nudge.
func NewNudge() Nudge { return make(Nudge, 1) }

// Send never blocks.
func (n Nudge) Send() {
	select {
	case n <- struct{}{}:
	default:
	}
}
