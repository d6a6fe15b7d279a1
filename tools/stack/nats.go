package stack

import (
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/airlock/airlock/pkg/limits"
)

// startNATS runs a server in this process, on loopback. Its URL holds a random
// token, which keeps the machine's other users out.
func (p *plan) startNATS() (url string, err error) {
	token := rand.Text()
	s, err := server.NewServer(&server.Options{
		Host: "127.0.0.1", Port: server.RANDOM_PORT, Authorization: token, AuthTimeout: 30,
		MaxPayload: limits.RequestBytes, NoSigs: true, NoLog: true,
	})
	if err != nil {
		return "", fmt.Errorf("start NATS: %w", err)
	}
	s.Start()
	p.undo = append(p.undo, s.Shutdown)
	if !s.ReadyForConnections(30 * time.Second) {
		return "", errors.New("NATS did not start")
	}
	return fmt.Sprintf("nats://%s@%s", token, s.Addr()), nil
}
