// Package natsserver runs a NATS server in this process.
package natsserver

import (
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats-server/v2/server"
)

// AnyPort has Start choose a port.
const AnyPort = server.RANDOM_PORT

// Start serves on loopback, with a configuration as in a server's file.
func Start(config string, port int) (*server.Server, error) {
	options := &server.Options{Host: "127.0.0.1", Port: port, NoSigs: true, NoLog: true}
	if err := options.ProcessConfigString(config); err != nil {
		return nil, fmt.Errorf("configure NATS: %w", err)
	}
	s, err := server.NewServer(options)
	if err != nil {
		return nil, fmt.Errorf("start NATS: %w", err)
	}
	if s.Start(); !s.ReadyForConnections(30 * time.Second) {
		s.Shutdown()
		return nil, errors.New("NATS did not start")
	}
	return s, nil
}
