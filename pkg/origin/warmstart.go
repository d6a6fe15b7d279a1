package origin

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/rpcmeta"
)

const (
	defaultReadyTimeout = 2 * time.Minute
	checkInterval       = 200 * time.Millisecond
	// shownBytes of each output fit into an error.
	shownBytes = 1500
	// answerPatience is how long a guest may take over what should be instant.
	answerPatience = 30 * time.Second
)

// Starts reports whether there is anything to run after a boot.
func Starts(w *airlockv1.WarmStart) bool { return hasCommand(w) || w.GetSystemd() }

func hasCommand(w *airlockv1.WarmStart) bool { return w.GetCommand() != "" || len(w.GetArgv()) > 0 }

// Network gives a machine that is no sandbox a way out, until the function that it returns is called.
type Network func(m *machine.Machine, policy *fleetv1.Policy) (end func(), err error)

// SetNetwork must come before any origin is made. Without it, start commands have no network.
func (s *Store) SetNetwork(network Network) { s.network = network }

// warmStart runs what a template starts with, under the rules of its build.
func (s *Store) warmStart(ctx context.Context, m *machine.Machine, t *Stored) error {
	w := t.WarmStart
	if !Starts(w) {
		return nil
	}
	if s.network != nil && len(w.Egress.GetAllow()) > 0 {
		end, err := s.network(m, &fleetv1.Policy{Version: 1, Tenant: t.Tenant, Rules: w.Egress, Cap: t.EgressCap})
		if err != nil {
			return err
		}
		defer end()
	}
	if w.Systemd {
		starting, cancel := context.WithTimeout(ctx, answerPatience)
		defer cancel()
		if err := m.StartSystemd(starting); err != nil {
			return err
		}
	}
	return AwaitStart(ctx, m, w)
}

// systemdBooted succeeds once systemd has started all that it will, whether or not a unit has failed.
const systemdBooted = `state=$(systemctl is-system-running --wait 2>&1); echo "$state"
[ "$state" = running ] || [ "$state" = degraded ]`

// AwaitStart waits for a guest's systemd, which must have been started, runs the
// start command, and waits until that is ready. A repeat joins the same command.
func AwaitStart(ctx context.Context, m *machine.Machine, w *airlockv1.WarmStart) error {
	timeout := cmp.Or(w.Timeout.AsDuration(), defaultReadyTimeout)
	deadline := time.Now().Add(timeout)
	ctx, cancel := context.WithTimeout(ctx, timeout+answerPatience)
	defer cancel()
	var checks []*airlockv1.ExecRequest
	if w.ReadyPort != 0 {
		probe := []string{guest.AgentProgram, guest.ProbeCommand, strconv.Itoa(int(w.ReadyPort))}
		checks = append(checks, &airlockv1.ExecRequest{Argv: probe, User: "0:0"})
	}
	if w.ReadyCommand != "" {
		checks = append(checks, &airlockv1.ExecRequest{Command: w.ReadyCommand})
	}
	if w.Systemd {
		first := []*airlockv1.ExecRequest{{Command: systemdBooted, User: "0:0"}}
		if !hasCommand(w) {
			first = append(first, checks...)
		}
		if err := awaitSystemd(ctx, m, first, timeout, deadline); err != nil {
			return err
		}
	}
	if !hasCommand(w) {
		return nil
	}
	return runStartCommand(ctx, m, w, checks, timeout, deadline)
}

func awaitSystemd(
	ctx context.Context, m *machine.Machine, checks []*airlockv1.ExecRequest, timeout time.Duration, deadline time.Time,
) error {
	for {
		lacking, err := check(ctx, m, checks, deadline)
		switch {
		case err != nil:
			return apierr.StartFailed.New("the guest did not answer while systemd was starting: %s", apierr.Message(err))
		case lacking == "":
			return nil
		case time.Now().After(deadline) || !daemon.Sleep(ctx, checkInterval):
			return apierr.StartFailed.New("systemd was not ready within %s: %s", timeout, lacking)
		}
	}
}

func runStartCommand(
	ctx context.Context, m *machine.Machine, w *airlockv1.WarmStart,
	checks []*airlockv1.ExecRequest, timeout time.Duration, deadline time.Time,
) error {
	agent := airlockv1.NewProcessServiceClient(m.Agent())
	once := metadata.AppendToOutgoingContext(ctx, rpcmeta.IdempotencyKey, "the template's start command")
	p, err := agent.StartProcess(once, &airlockv1.StartProcessRequest{Command: w.Command, Argv: w.Argv})
	if err != nil {
		return apierr.StartFailed.New("the start command did not start: %s", apierr.Message(err))
	}
	for id := p.Id; ; {
		lacking, err := check(ctx, m, checks, deadline)
		if err == nil {
			p, err = agent.GetProcess(ctx, &airlockv1.GetProcessRequest{ProcessId: id})
		}
		if len(checks) == 0 && p.GetExit() == nil {
			lacking = "it has not exited; a server needs a readiness check (--ready or --ready-port)"
		}
		switch {
		case err != nil:
			return apierr.StartFailed.New("the guest did not answer while it was starting: %s", apierr.Message(err))
		case p.Exit.GetOomKilled():
			return apierr.StartFailed.New("the start command ran out of memory; give the template more%s", outputOf(ctx, agent, p))
		case p.Exit.GetExitCode() != 0:
			return apierr.StartFailed.New("the start command exited with %d%s", p.Exit.ExitCode, outputOf(ctx, agent, p))
		case lacking == "":
			return nil
		case time.Now().After(deadline) || !daemon.Sleep(ctx, checkInterval):
			return apierr.StartFailed.New("the start command was not ready within %s: %s%s", timeout, lacking, outputOf(ctx, agent, p))
		}
	}
}

// check says what is lacking, if anything.
func check(ctx context.Context, m *machine.Machine, checks []*airlockv1.ExecRequest, deadline time.Time) (string, error) {
	for _, req := range checks {
		req.Timeout, req.MaxOutputBytes = durationpb.New(max(time.Until(deadline), 2*time.Second)), new(int32(shownBytes/4))
		resp, err := m.Try(ctx, req)
		if err != nil {
			return "", err
		}
		if resp.ExitCode != 0 {
			return fmt.Sprintf("its check exited with %d, and said %.400q", resp.ExitCode, strings.TrimSpace(resp.Stdout+resp.Stderr)), nil
		}
	}
	return "", nil
}

func outputOf(ctx context.Context, agent airlockv1.ProcessServiceClient, p *airlockv1.Process) string {
	end := p.OutputEnd.GetOffset()
	if end <= 0 {
		return ""
	}
	ctx, cancel := context.WithTimeout(ctx, answerPatience)
	defer cancel()
	var text []byte
	events, err := agent.AttachProcess(ctx, &airlockv1.AttachProcessRequest{ProcessId: p.Id, Offset: max(0, end-shownBytes)})
	for event := new(airlockv1.ProcessEvent); err == nil && event.Next.GetOffset() < end && len(text) < shownBytes; {
		event, err = events.Recv()
		text = append(append(text, event.GetStdout().GetData()...), event.GetStderr().GetData()...)
	}
	return "; its output ends:\n" + string(text[max(0, len(text)-shownBytes):])
}
