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

// Listen opens host:port or "unix:PATH", or takes over the listening descriptor "fd:N". A
// supervisor that keeps the socket lets callers wait through a restart.
func Listen(ctx context.Context, address string) (net.Listener, error) {
	if path, ok := strings.CutPrefix(address, "unix:"); ok {
		return listenUnix(path)
	}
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

// listenUnix makes a socket for our own user and root, in place of any that we left.
func listenUnix(path string) (net.Listener, error) {
	if info, err := os.Lstat(path); err == nil && info.Mode()&os.ModeSocket != 0 {
		os.Remove(path)
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	return listener, os.Chmod(path, 0o600)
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
