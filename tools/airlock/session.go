package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
)

// endingSignals leaves out those that we were started to ignore, as by nohup.
var endingSignals = slices.DeleteFunc([]os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT}, signal.Ignored)

func statusOf(sig os.Signal) exitStatus { return exitStatus(128 + sig.(syscall.Signal)) }

func catchSignals() chan os.Signal {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, append(endingSignals, syscall.SIGWINCH)...)
	return signals
}

// session ties our standard streams, terminal and signals to a process.
type session struct {
	client  *client.Client
	sandbox string
	input   bool
	// temporary is set if the sandbox ends with the process.
	temporary bool
	// forwardSignals passes the first signal on to the process, and has the
	// second kill it. Without it a signal ends only us.
	forwardSignals bool
	// signals is from catchSignals, if the caller has had to catch them earlier.
	signals chan os.Signal
}

func (s *session) run(ctx context.Context, follow func(context.Context, client.Streams) (*airlockv1.Exit, error)) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if s.signals == nil {
		s.signals = catchSignals()
	}
	defer signal.Stop(s.signals)
	// A closed pipe then comes as an error, and leaves time to clean up.
	signal.Ignore(syscall.SIGPIPE)

	var process atomic.Pointer[airlockv1.Process]
	var keyboard rawMode
	var refusals []*airlockv1.Refusal
	started := make(chan *airlockv1.Process, 1)
	streams := client.Streams{
		Stdout: os.Stdout, Stderr: os.Stderr,
		Gap:     func(n int64) { fmt.Fprintf(os.Stderr, "airlock: %d bytes of output are no longer kept\n", n) },
		Refused: func(r []*airlockv1.Refusal) { refusals = r },
		Started: func(p *airlockv1.Process) {
			if process.Store(p); p.Terminal && s.input {
				keyboard.enter()
			}
			started <- p
		},
	}
	if s.input {
		streams.Stdin = os.Stdin
	}
	go s.relaySignals(ctx, started, cancel)
	// In the background, since it may be stuck writing to a reader that has stalled.
	var exit *airlockv1.Exit
	ended := make(chan error, 1)
	go func() {
		var err error
		exit, err = follow(ctx, streams)
		ended <- err
	}()
	var err error
	select {
	case err = <-ended:
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	keyboard.leave()
	if err != nil {
		return s.explainCut(ctx, process.Load(), err)
	}
	if s.temporary {
		explainRefusals("", refusals)
	} else {
		explainRefusals(s.sandbox, refusals)
	}
	if exit.TimedOut {
		complain(errors.New("the command timed out, and was killed"))
	} else if exit.OomKilled {
		complain(errors.New("the sandbox ran out of memory, and a process was killed; create one with more --memory"))
	}
	// A guest could claim a status that wraps to zero.
	if code := exit.ExitCode; code < 0 || code > 255 {
		return fmt.Errorf("the sandbox reported the impossible status %d", code)
	}
	return exitStatus(exit.ExitCode)
}

func (s *session) explainCut(ctx context.Context, p *airlockv1.Process, err error) error {
	if errors.Is(err, syscall.EPIPE) {
		if s.forwardSignals {
			s.signal(ctx, p, syscall.SIGPIPE)
		}
		return statusOf(syscall.SIGPIPE)
	}
	if _, bySignal := errors.AsType[exitStatus](err); bySignal || p == nil || apierr.SandboxEnded.Has(err) {
		return err
	}
	return fmt.Errorf("%w\nThe command may still be running: airlock attach %s %s", err, s.sandbox, p.Id)
}

func (s *session) relaySignals(ctx context.Context, started <-chan *airlockv1.Process, leave context.CancelCauseFunc) {
	var p *airlockv1.Process
	var pending os.Signal
	for count := 0; ; {
		select {
		case <-ctx.Done():
			return
		case p = <-started:
			s.resize(ctx, p)
		case sig := <-s.signals:
			if sig == syscall.SIGWINCH {
				s.resize(ctx, p)
				continue
			}
			if count++; !s.forwardSignals || count > 1 {
				if s.forwardSignals {
					s.signal(ctx, p, syscall.SIGKILL)
				}
				leave(statusOf(sig))
				return
			}
			pending = sig
		}
		if p != nil && pending != nil {
			s.signal(ctx, p, pending.(syscall.Signal))
			pending = nil
		}
	}
}

// signal goes by name, since the numbers differ between systems.
func (s *session) signal(ctx context.Context, p *airlockv1.Process, sig syscall.Signal) {
	if p == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	// If the server is gone, the stream says so.
	_, _ = s.client.SignalProcess(ctx, &airlockv1.SignalProcessRequest{SandboxId: s.sandbox, ProcessId: p.Id, Signal: unix.SignalName(sig)})
}

func (s *session) resize(ctx context.Context, p *airlockv1.Process) {
	if p.GetTerminal() && (s.input || s.forwardSignals) && (isTerminal(os.Stdin) || isTerminal(os.Stdout)) {
		ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
		defer cancel()
		// It fails only when the process has ended, which the stream will say.
		_, _ = s.client.ResizeTerminal(ctx, &airlockv1.ResizeTerminalRequest{SandboxId: s.sandbox, ProcessId: p.Id, Size: terminalSize()})
	}
}
