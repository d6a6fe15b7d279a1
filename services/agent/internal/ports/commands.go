package ports

import (
	"context"
	"io"
	"net"
	"os"

	portrange "github.com/airlock/airlock/pkg/ports"
)

// Probe succeeds if a port takes a connection.
func Probe(text string) error {
	port, err := portrange.Parse(text)
	if err != nil {
		return err
	}
	conn, err := dial(context.Background(), port)
	if err != nil {
		return err
	}
	return conn.Close()
}

// Relay connects standard input and output to HOST:PORT. It first writes one byte, to say that the connection is open.
func Relay(address string) error {
	conn, err := net.DialTimeout("tcp", address, dialPatience)
	if err != nil {
		return err
	}
	if _, err := os.Stdout.Write([]byte{0}); err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(conn, os.Stdin) // Reading says if the connection has broken.
		_ = conn.(*net.TCPConn).CloseWrite()
	}()
	_, err = io.Copy(os.Stdout, conn)
	return err
}
