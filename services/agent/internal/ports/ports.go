// Package ports carries connections from outside to the sandbox's servers.
package ports

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"iter"
	"net"
	"strconv"
	"time"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/chunks"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/services/agent/internal/sockets"
)

const (
	dialPatience = 10 * time.Second
	// bufferBytes is small, since a sandbox may have hundreds of connections.
	bufferBytes = 32 << 10
)

// Service implements airlockv1.PortServiceServer.
type Service struct {
	airlockv1.UnimplementedPortServiceServer
}

// ConnectPort implements airlockv1.PortServiceServer.
func (Service) ConnectPort(stream grpc.BidiStreamingServer[airlockv1.ConnectPortRequest, airlockv1.ConnectPortResponse]) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	conn, err := dial(stream.Context(), first.Port)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(stream.Context(), func() { conn.Close() })()
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		defer daemon.Recover(stream.Context(), "write to a port", nil)
		if _, err := chunks.NewReader(first, stream.Recv).WriteTo(conn); err == nil {
			_ = conn.CloseWrite() // The server may have left.
		}
	}()
	err = stream.Send(&airlockv1.ConnectPortResponse{})
	for buf := make([]byte, bufferBytes); err == nil; {
		var n int
		if n, err = conn.Read(buf); n > 0 {
			err = cmp.Or(stream.Send(&airlockv1.ConnectPortResponse{Data: bytes.Clone(buf[:n])}), err)
		}
	}
	if errors.Is(err, io.EOF) {
		if err = stream.Send(&airlockv1.ConnectPortResponse{Finished: true}); err == nil {
			<-sent // A server that takes no more has answered in full all the same.
			return nil
		}
	}
	return apierr.Partly(apierr.PortClosed.New("the connection to port %d broke: %v", first.Port, errors.Unwrap(err)))
}

func dial(ctx context.Context, port int32) (*net.TCPConn, error) {
	if port == 0 {
		return nil, apierr.Invalid.New("port: value is required")
	}
	ctx, cancel := context.WithTimeout(ctx, dialPatience)
	defer cancel()
	for host := range hostsOf(uint16(port)) {
		if conn, err := new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(host, strconv.Itoa(int(port)))); err == nil {
			return conn.(*net.TCPConn), nil
		}
	}
	return nil, apierr.PortClosed.New("nothing in the sandbox takes connections on port %d; start its server first", port)
}

// hostsOf yields the usual addresses of a server, and only then looks where one listens.
func hostsOf(port uint16) iter.Seq[string] {
	usual := []string{"127.0.0.1", "::1", guest.Workload.Guest.String()}
	return func(yield func(string) bool) {
		for _, host := range usual {
			if !yield(host) {
				return
			}
		}
		for _, s := range sockets.Read() {
			if s.State == sockets.Listening && s.Local.Port() == port && !yield(s.Local.Addr().String()) {
				return
			}
		}
	}
}
