// Package sshserver is the far end of an SSH connection to a sandbox. It runs on the user's own
// machine, as ssh's ProxyCommand, and turns each channel into calls of the API. So a guest needs
// no sshd, no port opens, and API keys, tenancy and the audit log apply.
package sshserver

import (
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

// DefaultUser stands for the template's user.
const DefaultUser = "default"

// server is one connection.
type server struct {
	api     *client.Client
	sandbox string
	// user is empty for the template's.
	user string
	// complain shows an error to the user, where no channel can.
	complain func(error)
}

// Serve speaks SSH on a pair of streams, until the client leaves. It asks for no proof,
// since whoever holds the streams has started this process with its API key.
func Serve(ctx context.Context, api *client.Client, sandbox string, in, out *os.File, complain func(error)) error {
	config, err := newConfig()
	if err != nil {
		return err
	}
	conn, channels, requests, err := ssh.NewServerConn(pipes{in, out}, config)
	if err != nil {
		return fmt.Errorf("greet ssh: %w", err)
	}
	// This refuses forwarding from the sandbox to here, which would be a way round its rules.
	go ssh.DiscardRequests(requests)
	s := &server{api: api, sandbox: sandbox, complain: complain}
	if conn.User() != DefaultUser {
		s.user = rawtext.Encode(conn.User())
	}
	ctx, cancel := context.WithCancel(ctx)
	var open sync.WaitGroup
	for asked := range channels {
		switch asked.ChannelType() {
		case "session":
			open.Go(func() { s.serveSession(ctx, asked) })
		case "direct-tcpip":
			open.Go(func() { s.forward(ctx, asked) })
		default:
			_ = asked.Reject(ssh.UnknownChannelType, "only sessions and TCP forwarding are served")
		}
	}
	cancel()
	open.Wait()
	return nil
}

func newConfig() (*ssh.ServerConfig, error) {
	_, key, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	signer, err := ssh.NewSignerFromKey(key)
	if err != nil {
		return nil, err
	}
	config := &ssh.ServerConfig{NoClientAuth: true}
	// ssh would choose ChaCha20, which is several times slower where the CPU has AES.
	config.Ciphers = []string{ssh.CipherAES128GCM, ssh.CipherAES256GCM, ssh.CipherAES128CTR}
	config.AddHostKey(signer)
	return config, nil
}

// pipes is a net.Conn with no addresses and no deadlines, of which package ssh needs none.
type pipes struct{ in, out *os.File }

func (p pipes) Read(data []byte) (int, error)  { return p.in.Read(data) }
func (p pipes) Write(data []byte) (int, error) { return p.out.Write(data) }
func (p pipes) Close() error                   { return p.out.Close() }

func (pipes) LocalAddr() net.Addr              { return new(net.UnixAddr) }
func (pipes) RemoteAddr() net.Addr             { return new(net.UnixAddr) }
func (pipes) SetDeadline(time.Time) error      { return errors.ErrUnsupported }
func (pipes) SetReadDeadline(time.Time) error  { return errors.ErrUnsupported }
func (pipes) SetWriteDeadline(time.Time) error { return errors.ErrUnsupported }

// lacksProgram is the status of a command that is not there, such as the agent's in a guest of the first release.
const lacksProgram = 127

func (s *server) errOldAgent() error {
	return fmt.Errorf("sandbox %s carries on from a release that could not do this; "+
		"`airlock restart %[1]s` boots it with the present one", s.sandbox)
}
