package sshserver

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/rawtext"
)

const (
	// failedStatus is what ssh itself exits with when it fails.
	failedStatus = 255
	// callPatience bounds the calls beside a session's own.
	callPatience = 10 * time.Second
	// maxSide is the API's bound on a terminal's columns and rows.
	maxSide = 10_000
	// goHome starts a command where sshd would, and so where scp, rsync and git expect relative paths to begin.
	goHome = "cd 2>/dev/null; "
)

// session is one command. The names of its requests, and their fields, are those of RFC 4254.
type session struct {
	*server
	channel ssh.Channel
	req     *airlockv1.StreamExecRequest
	// begun is set once a command has been asked for. started is closed once it runs, or never will.
	begun   bool
	started chan struct{}
	process atomic.Pointer[airlockv1.Process]
	exited  atomic.Bool
}

func (s *server) serveSession(ctx context.Context, asked ssh.NewChannel) {
	channel, requests, err := asked.Accept()
	if err != nil {
		return
	}
	defer channel.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	one := &session{
		server:  s,
		channel: channel,
		req:     &airlockv1.StreamExecRequest{SandboxId: s.sandbox, User: s.user, Env: map[string]string{}},
		started: make(chan struct{}),
	}
	for request := range requests {
		wasBegun := one.begun
		_ = request.Reply(one.obey(ctx, request), nil) // If the channel has closed, the loop ends.
		if one.begun && !wasBegun {
			go one.run(ctx)
		}
	}
	// As when a terminal closes. What it has detached, such as tmux, goes on.
	if one.begun && !one.exited.Load() {
		one.signal(context.WithoutCancel(ctx), "SIGHUP")
	}
}

// obey reports whether a request was granted.
func (s *session) obey(ctx context.Context, request *ssh.Request) bool {
	var text struct{ Text string }
	hasText := ssh.Unmarshal(request.Payload, &text) == nil
	switch {
	case request.Type == "window-change":
		return s.resize(ctx, request.Payload)
	case request.Type == "signal" && hasText && s.begun:
		s.signal(ctx, "SIG"+text.Text)
		return true
	case s.begun:
		return false
	case request.Type == "pty-req":
		return s.setTerminal(request.Payload)
	case request.Type == "env":
		return s.setVariable(request.Payload)
	case request.Type == "shell":
		s.req.Command = goHome + `exec "$0" -l`
	case request.Type == "exec" && hasText:
		s.req.Command = goHome + cmp.Or(rawtext.Encode(text.Text), ":")
	case request.Type == "subsystem" && text.Text == "sftp":
		s.req.Argv = []string{guest.AgentProgram, guest.SFTPCommand}
	default:
		return false // Among these is the forwarding of an agent, whose keys must stay out of the sandbox.
	}
	s.begun = true
	return true
}

func sizeOf(columns, rows uint32) *airlockv1.TerminalSize {
	return &airlockv1.TerminalSize{
		Columns: int32(min(cmp.Or(columns, 80), maxSide)),
		Rows:    int32(min(cmp.Or(rows, 24), maxSide)),
	}
}

func (s *session) setTerminal(payload []byte) bool {
	var terminal struct {
		Term                         string
		Columns, Rows, Width, Height uint32
		Modes                        string
	}
	if ssh.Unmarshal(payload, &terminal) != nil {
		return false
	}
	s.req.Terminal = sizeOf(terminal.Columns, terminal.Rows)
	if terminal.Term != "" {
		s.req.Env["TERM"] = rawtext.Encode(terminal.Term)
	}
	return true
}

// setVariable refuses a locale, which ssh sends unasked and the guest is unlikely to have.
func (s *session) setVariable(payload []byte) bool {
	var variable struct{ Name, Value string }
	if ssh.Unmarshal(payload, &variable) != nil || variable.Name == "LANG" || strings.HasPrefix(variable.Name, "LC_") {
		return false
	}
	s.req.Env[rawtext.Encode(variable.Name)] = rawtext.Encode(variable.Value)
	return true
}

func (s *session) resize(ctx context.Context, payload []byte) bool {
	var window struct{ Columns, Rows, Width, Height uint32 }
	if ssh.Unmarshal(payload, &window) != nil || s.req.Terminal == nil {
		return false
	}
	size := sizeOf(window.Columns, window.Rows)
	if !s.begun {
		s.req.Terminal = size
		return true
	}
	return s.callProcess(ctx, func(ctx context.Context, id string) error {
		_, err := s.api.ResizeTerminal(ctx, &airlockv1.ResizeTerminalRequest{SandboxId: s.sandbox, ProcessId: id, Size: size})
		return err
	})
}

// signal reaches the first process alone, as with sshd. A shell passes a hang-up on to its jobs.
func (s *session) signal(ctx context.Context, name string) {
	s.callProcess(ctx, func(ctx context.Context, id string) error {
		_, err := s.api.SignalProcess(ctx, &airlockv1.SignalProcessRequest{
			SandboxId: s.sandbox, ProcessId: id, Signal: name, MainOnly: true,
		})
		return err
	})
}

// callProcess waits for the command to have started, and reports whether the call succeeded.
func (s *session) callProcess(ctx context.Context, call func(ctx context.Context, id string) error) bool {
	<-s.started
	p := s.process.Load()
	if p == nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, callPatience)
	defer cancel()
	return call(ctx, p.Id) == nil
}

// run relays the command's streams, says how it ended, and closes the channel.
func (s *session) run(ctx context.Context) {
	defer s.channel.Close()
	markStarted := sync.OnceFunc(func() { close(s.started) })
	defer markStarted()
	exit, err := s.api.Run(ctx, s.req, client.Streams{
		Stdin: s.channel, Stdout: s.channel, Stderr: s.channel.Stderr(),
		Started: func(p *airlockv1.Process) {
			s.process.Store(p)
			markStarted()
		},
	})
	s.exited.Store(err == nil)
	if err == nil && exit.ExitCode == lacksProgram && len(s.req.Argv) > 0 {
		err = s.errOldAgent()
	}
	// A guest could claim a status that wraps to zero.
	status := uint32(failedStatus)
	if err == nil && exit.ExitCode >= 0 && exit.ExitCode <= failedStatus {
		status = uint32(exit.ExitCode)
	}
	if err != nil && ctx.Err() == nil && !errors.Is(err, io.EOF) {
		s.complain(err)
	}
	_ = s.channel.CloseWrite() // If the client has left, there is no one to tell.
	_, _ = s.channel.SendRequest("exit-status", false, ssh.Marshal(struct{ Status uint32 }{status}))
}
