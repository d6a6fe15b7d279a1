package sshserver

import (
	"context"
	"fmt"
	"io"
	"math"
	"net"
	"slices"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/rawtext"
)

// forward serves one connection of -L, -D or -W. It is made from inside the sandbox, and so under its rules.
func (s *server) forward(ctx context.Context, asked ssh.NewChannel) {
	var to struct {
		Host       string
		Port       uint32
		Origin     string
		OriginPort uint32
	}
	if ssh.Unmarshal(asked.ExtraData(), &to) != nil || to.Port == 0 || to.Port > math.MaxUint16 {
		_ = asked.Reject(ssh.ConnectionFailed, "that is no port")
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if slices.Contains([]string{"localhost", "127.0.0.1", "::1"}, to.Host) {
		s.forwardToPort(ctx, cancel, asked, int32(to.Port))
	} else {
		s.forwardToHost(ctx, cancel, asked, net.JoinHostPort(to.Host, fmt.Sprint(to.Port)))
	}
}

// accept calls closed once the client has closed the channel.
func accept(asked ssh.NewChannel, closed func()) (ssh.Channel, error) {
	channel, requests, err := asked.Accept()
	if err != nil {
		return nil, err
	}
	go func() {
		ssh.DiscardRequests(requests)
		closed()
	}()
	return channel, nil
}

func (s *server) forwardToPort(ctx context.Context, cancel func(), asked ssh.NewChannel, port int32) {
	conn, err := s.api.DialPort(ctx, s.sandbox, port)
	if err != nil {
		_ = asked.Reject(ssh.ConnectionFailed, apierr.Message(err))
		return
	}
	sent := make(chan struct{})
	channel, err := accept(asked, func() {
		<-sent // What the client wrote before it closed must still go out.
		time.AfterFunc(callPatience, cancel)
	})
	if err != nil {
		return
	}
	defer channel.Close()
	go func() {
		defer close(sent)
		_, _ = io.Copy(conn, channel) // Reading says if the connection has broken.
		_ = conn.CloseWrite()
	}()
	if _, err := io.Copy(channel, conn); err == nil {
		_ = channel.CloseWrite()
		_ = conn.Wait() // The answer is whole.
	}
}

// forwardToHost has the agent's program connect, whose first byte says that it has.
func (s *server) forwardToHost(ctx context.Context, cancel func(), asked ssh.NewChannel, address string) {
	input, toInput := io.Pipe()
	fromOutput, output := io.Pipe()
	defer toInput.Close()
	defer fromOutput.Close()
	go func() { output.CloseWithError(s.dial(ctx, address, input, output)) }()
	if _, err := io.ReadFull(fromOutput, make([]byte, 1)); err != nil {
		_ = asked.Reject(ssh.ConnectionFailed, apierr.Message(err))
		return
	}
	channel, err := accept(asked, func() { time.AfterFunc(callPatience, cancel) })
	if err != nil {
		return
	}
	defer channel.Close()
	go func() {
		_, _ = io.Copy(toInput, channel) // Reading says if the connection has broken.
		toInput.Close()
	}()
	_, _ = io.Copy(channel, fromOutput) // However it ends, the channel closes.
	_ = channel.CloseWrite()
}

// dial returns when the connection has ended, and leaves no process behind.
func (s *server) dial(ctx context.Context, address string, input io.Reader, output io.Writer) error {
	req := &airlockv1.StreamExecRequest{
		SandboxId: s.sandbox, User: s.user, Argv: []string{guest.AgentProgram, guest.DialCommand, rawtext.Encode(address)},
	}
	var id string
	exit, err := s.api.Run(ctx, req, client.Streams{
		Stdin: input, Stdout: output, Started: func(p *airlockv1.Process) { id = p.Id },
	})
	switch {
	case err != nil && id != "":
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callPatience)
		defer cancel()
		// It fails only if the process or its sandbox has gone.
		_, _ = s.api.SignalProcess(ctx, &airlockv1.SignalProcessRequest{SandboxId: s.sandbox, ProcessId: id, Signal: "SIGKILL"})
		return err
	case err != nil:
		return err
	case exit.ExitCode == lacksProgram:
		return s.errOldAgent()
	case exit.ExitCode != 0:
		return fmt.Errorf("the sandbox cannot reach %s; `airlock egress log` says if its rules refused that", address)
	}
	return nil
}
